"""All that an analysis found, and the same in plain words."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from difftumor.report.page import cell_text
from difftumor.studies.xenograft.arms import Stratum, join_names
from difftumor.studies.xenograft.claims import NET_GROWTH
from difftumor.studies.xenograft.comparisons import Comparisons
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.features import GROWTH_FOLD, SHRINKAGE_FOLD, ArmFit
from difftumor.studies.xenograft.planning import DoseSeries

NAMES = {
    NET_GROWTH: "net growth rate",
    "regression_rate": "regression rate",
    "regression_days": "day of the nadir",
    "nadir_volume": "nadir volume",
    "regrowth_rate": "(re)growth rate",
    "p_regression": "regressing",
    "p_no_regrowth": "never regrowing",
    "delay_days": "delay of the response",
    "early_growth_rate": "early growth rate",
}
OUTCOMES = {
    "regression": "Most tumors shrank in {}.",
    "stable": f"Disease was stable in {{}}: most tumors neither shrank by {1 - SHRINKAGE_FOLD:.0%} "
    f"nor grew by {GROWTH_FOLD - 1:.0%}.",
    "pause": "Most tumors paused or shrank a little in {}.",
    "mixed": "Some tumors paused or shrank in {}.",
    "growth": "No clear regression was seen in {}.",
}


@dataclass(frozen=True)
class Findings:
    """The objects behind a xenograft result.

    Attributes:
        fits: By arm; its `fit` is a `Fit` of the arm's Problem.
        borrowing: The groups of arms that borrowed from each other.
    """

    data: Experiment
    strata: Sequence[Stratum]
    fits: Mapping[str, ArmFit]
    comparisons: Comparisons
    dose_series: Sequence[DoseSeries]
    tables: Mapping[str, pd.DataFrame]
    level: float
    borrowing: list[tuple[str, ...]]

    @property
    def percent(self) -> str:
        return f"{100 * self.level:g}%"

    @property
    def controls(self) -> dict[str, str | None]:
        """Each arm's control."""
        return {arm: stratum.control for stratum in self.strata for arm in stratum.arms}

    def build_answer(self) -> list[str]:
        outcomes = self.tables["shapes"].groupby("outcome")["arm"].agg(list)
        sentences = [
            template.format(join_names(outcomes[name], len(self.fits)))
            for name, template in OUTCOMES.items()
            if name in outcomes
        ]
        sentences += self._describe_cures()
        for stratum in self.strata:
            if stratum.control is not None and len(stratum.arms) > 1:
                sentences += [self._describe_inhibition(stratum), self._describe_growth(stratum)]
        return [
            *sentences,
            *self._describe_doses(),
            *self._describe_power(),
            self.describe_shapes(),
        ]

    def describe_shapes(self) -> str:
        table = self.tables["shapes"]
        delayed, was_chosen = (
            table["arm"][table["pieces"] == 3],
            table["three_piece_gain"].count() > 0,
        )
        if delayed.empty:
            reason = ", as three did not predict clearly better" if was_chosen else ""
            return f"The curves have two pieces (regression, then regrowth){reason}."
        others = ", and two pieces in the other arms" if len(delayed) < len(table) else ""
        reason = ", where that predicts better" if was_chosen else ""
        arms = join_names(delayed) if others else "all arms"
        shape = "three pieces (growth, regression, regrowth)"
        return f"The curves have {shape} in {arms}{reason}{others}."

    def _describe_cures(self) -> Iterator[str]:
        rows = self.tables["tumors"].query("feature == 'p_no_regrowth' and mean >= 0.9")
        counts = rows.groupby("arm", sort=False).size()
        items = [f"{n} of {len(self.fits[str(arm)].tumors)} in {arm}" for arm, n in counts.items()]
        if items:
            listing = join_names(items, len(items))
            yield f"Tumors that shrank or stalled, and did not regrow: {listing}."

    def _describe_inhibition(self, stratum: Stratum) -> str:
        table = self.tables["arm_endpoints"]
        treated = table[table["arm"].isin(stratum.arms[1:])].sort_values("t_over_c")
        claimed = treated[treated["different"]]
        less, more = claimed[claimed["t_over_c"] < 100], claimed[claimed["t_over_c"] > 100]
        day, control = f"By day {stratum.until:g}", stratum.control
        if claimed.empty:
            return f"{day}, no arm's change in tumor size differed clearly from that of {control}."
        sentences = []
        if len(less):
            best = less.iloc[0]
            value, lower, upper = _round_bounds(
                best[["t_over_c", "t_over_c_lower", "t_over_c_upper"]]
            )
            arms = best["arm"]
            if len(treated) > 1:
                arms = f"{len(less)} of {len(treated)} arms. The lowest estimate was for {arms}"
            sentences.append(
                f"{day}, tumors had grown clearly less than those of {control} in {arms}, which "
                f"held them to {value}% of the control's size ({self.percent} range {lower}% to "
                f"{upper}%)."
            )
        if len(more):
            sentences.append(
                f"{day}, tumors had grown clearly more than those of {control} in "
                f"{join_names(more['arm'])}."
            )
        return " ".join(sentences)

    def _describe_growth(self, stratum: Stratum) -> str:
        """Net growth for the arms without regression, and regrowth for the others."""
        table = self.tables["contrasts"]
        claimed = table[table["different"] & (table["versus"] == stratum.control)]
        regressing = [arm for arm, fit in self.fits.items() if "regression_rate" in fit.features]
        sentences = []
        for feature, subject in (
            (NET_GROWTH, "Over the days that both were followed, net growth was"),
            ("regrowth_rate", "Once tumors grew back, they were"),
        ):
            rows = claimed[claimed["feature"] == feature]
            rows = rows if feature == NET_GROWTH else rows[rows["arm"].isin(regressing)]
            groups = {
                "slower": rows["arm"][rows["median"] < 0],
                "faster": rows["arm"][rows["median"] > 0],
            }
            items = [f"{word} in {join_names(arms)}" for word, arms in groups.items() if len(arms)]
            if items:
                sentences.append(
                    f"{subject} clearly {', and '.join(items)} than in {stratum.control}."
                )
        return " ".join(sentences) or (
            f"No arm's growth rate differed clearly from that of {stratum.control}."
        )

    def _describe_doses(self) -> Iterator[str]:
        if "dose_response" in self.tables:
            for _, row in self.tables["dose_response"].dropna().iterrows():
                value, lower, upper = _round_bounds(row[["ed50", "lower", "upper"]])
                yield (
                    "Half of the greatest effect on growth (ED50) is reached at "
                    f"{value.join(row['series'].rsplit('#', 1))} ({self.percent} range {lower} to "
                    f"{upper})."
                )

    def _describe_power(self) -> Iterator[str]:
        if (table := self.tables.get("power")) is None:
            return
        endpoint = NET_GROWTH if (table["endpoint"] == NET_GROWTH).any() else "t_over_c"
        rows = table[(table["endpoint"] == endpoint) & (table["power"] == table["power"].min())]
        items = [
            f"{row['mice_per_arm']} for {row['reduction_percent']:g}%"
            + (f" in {row['stratum']}" if "stratum" in row else "")
            for row in rows.dropna(subset="mice_per_arm").to_dict("records")
        ]
        if items:
            yield (
                f"Mice per arm that a single test needs to detect a reduction in "
                f"{NAMES.get(endpoint, 'tumor size')} with {table['power'].min():.0%} power: "
                f"{join_names(items)}. More arms and endpoints need more; see power.csv."
            )


def classify_outcome(fit: ArmFit) -> str:
    """The key in `OUTCOMES` for what most of an arm's fitted curves do while they are followed."""
    course, last_days = fit.course, fit.last_days
    days = 0, course.delay, course.nadir_day, last_days
    start, peak, nadir, end = (course.at(np.clip(day, 0, last_days)) for day in days)
    shrinks = np.minimum(nadir, end) - peak < np.log2(SHRINKAGE_FOLD)
    grows = np.maximum(peak, end) - start > np.log2(GROWTH_FOLD)
    has_regression = "regression_rate" in fit.features
    if has_regression and shrinks.mean() > 0.5:
        return "regression"
    if (~shrinks & ~grows).mean() > 0.5:
        return "stable"
    return "growth" if not has_regression else "pause" if fit.regresses.mean() > 0.5 else "mixed"


def format_estimate(row: pd.Series, name: str = "") -> str:
    """`1.2 [0.9 to 1.5]`, from the columns of `name`, or from `median`, `lower` and `upper`."""
    keys = [name, f"{name}_lower", f"{name}_upper"] if name else ["median", "lower", "upper"]
    if pd.isna(row[keys[1]]):
        return cell_text(row[keys[0]])
    return "{} [{}\xa0to\xa0{}]".format(*_round_bounds(row[keys]))


def _round_bounds(numbers: Iterable[float]) -> list[str]:
    """An estimate and its interval's bounds, to two digits of the interval's width."""
    value, lower, upper = numbers
    size = min(upper - lower, 10 * abs(value) if lower > 0 else np.inf)
    decimals = int(np.clip(1 - np.floor(np.log10(size or 1)), 0, 6))
    return [f"{x:z,.{decimals}f}".replace("-", "−") for x in (value, lower, upper)]

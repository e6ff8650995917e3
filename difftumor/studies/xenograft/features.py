"""The features of arms and tumors, and their highest-density intervals."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from difftumor.core.diagnostics import r_hat_and_ess
from difftumor.core.fit import Fit
from difftumor.methods.changepoint.sampler import ArmDraws
from difftumor.models.changepoint import Course, Fate
from difftumor.statistics.intervals import compute_hpd

UNITS = {
    "regression_rate": "halvings/day",
    "regression_days": "days",
    "nadir_volume": "mm³",
    "regrowth_rate": "doublings/day",
    "p_regression": "share of tumors",
    "p_no_regrowth": "share of tumors",
    "delay_days": "days",
    "early_growth_rate": "doublings/day",
}
SUMMARY_COLUMNS = ["mean", "lower", "upper", "median"]
# Between these fold changes a tumor is stable.
SHRINKAGE_FOLD, GROWTH_FOLD = 0.7, 1.2
# An arm gets a phase's features if some tumor went through the phase with this probability.
_PHASE_PROBABILITY = 0.9


@dataclass(frozen=True)
class ArmPosterior:
    """What an arm's draws say about its phases. Arrays are shaped (draw, tumor)."""

    draws: ArmDraws

    @property
    def model(self) -> Any:
        return self.draws.model

    @cached_property
    def last_days(self) -> np.ndarray:
        """Each tumor's last day of measurement."""
        return self.draws.last_days[~np.isnan(self.draws.last_days)]

    @property
    def mouse_count(self) -> int:
        return int((~np.isnan(self.draws.last_days)).any(1).sum())

    @cached_property
    def course(self) -> Course:
        is_present = ~np.isnan(self.draws.last_days)
        return Course(*(np.concatenate(x[:, :, is_present]) for x in self.draws.course))

    @property
    def regresses(self) -> np.ndarray:
        """Whether the tumor shrinks or pauses."""
        return (self.course.fate != Fate.GROWS) & (self.course.nadir_day > 0)

    @property
    def turns(self) -> np.ndarray:
        """Whether it passes its nadir while it is followed."""
        in_time = self.course.nadir_day < self.last_days
        return in_time & (self.course.fate != Fate.VANISHES)

    @property
    def grows(self) -> np.ndarray:
        """Whether it grows by `GROWTH_FOLD` while it is followed, from day 0 or its nadir."""
        duration = (self.last_days - self.course.nadir_day.clip(0)).clip(0)
        return self.course.late_rate * duration >= np.log2(GROWTH_FOLD)

    @cached_property
    def features(self) -> dict[str, np.ndarray]:
        """Draws (chain, draw) of the features that the arm's data bear on."""
        draws: Any = self.draws.params
        early = {}
        if self.model.paper:
            days, probabilities = draws["regression_time"], {}
            regression = compute_hpd(days, _PHASE_PROBABILITY)[0] > 0
        else:
            if self.model.pieces == 3:
                early = {"delay_days": np.exp(draws["log_delay"])}
                early |= {"early_growth_rate": np.exp(draws["log_early_rate"])}
            days = np.exp(draws["regression_time"]) + early.get("delay_days", 0)
            probabilities = {"p_regression": draws["p_regression"]}
            probabilities |= {"p_no_regrowth": draws["p_regression"] * draws["p_lasting"]}
            regression = self.regresses.any(1).mean() >= _PHASE_PROBABILITY
        features = {}
        if regression:
            features |= early | {"regression_rate": np.exp(draws["log_regression_rate"])}
            features |= {"regression_days": days, "nadir_volume": 2 ** draws["nadir"]}
        # The paper's model has no probabilities, and every arm needs a feature.
        if not (features or probabilities) or self.grows.any(1).mean() >= _PHASE_PROBABILITY:
            features["regrowth_rate"] = np.exp(draws["log_regrowth_rate"])
        return {
            name: (features | probabilities)[name]
            for name in UNITS
            if name in features | probabilities
        }

    def count_tumors(self, feature: str) -> float:
        """The expected number of tumors that went through the phase which `feature` describes."""
        if feature.startswith("p_"):
            return len(self.last_days)
        return float(self.get_phase_mask(feature).sum(1).mean())

    def get_phase_mask(self, feature: str) -> np.ndarray:
        """Whether the tumor was measured in the phase which `feature` describes."""
        if feature == "regrowth_rate":
            return self.grows
        at_nadir = feature in ("regression_days", "nadir_volume")
        return self.regresses & self.turns if at_nadir else self.regresses


@dataclass(frozen=True)
class ArmFit(ArmPosterior):
    """An arm's posterior, with its Fit, and the `subject` and `tumor` of each of its `tumors`."""

    fit: Fit
    tumors: pd.DataFrame

    @cached_property
    def diagnostics(self) -> tuple[np.ndarray, np.ndarray]:
        """R-hat and the effective sample size of each of the `features`."""
        return r_hat_and_ess(np.stack(list(self.features.values()), -1))

    def summarize_tumors(self, level: float) -> list[dict[str, Any]]:
        """Each tumor's features, for the phases that it more likely than not went through."""
        course = self.course
        values = {
            "regression_rate": course.regression_rate,
            "regression_days": course.nadir_day,
            "nadir_volume": 2**course.nadir,
            "regrowth_rate": course.late_rate,
        }
        if self.model.pieces == 3:
            values |= {"delay_days": course.delay, "early_growth_rate": course.early_rate}
        phases = {name: self.get_phase_mask(name) for name in values}
        indicators = {"p_regression": self.regresses, "p_no_regrowth": course.fate >= Fate.STAYS}
        rows = []
        for i, names in enumerate(self.tumors.to_dict("records")):
            draws = {name: values[name][mask[:, i], i] for name, mask in phases.items()}
            likely = {name: x for name, x in draws.items() if 2 * len(x) > len(course.fate)}
            rows += [
                {**names, "feature": n, **summarize_draws(x, level)} for n, x in likely.items()
            ]
            rows += [{**names, "feature": n, "mean": x[:, i].mean()} for n, x in indicators.items()]
        return rows


def summarize_draws(
    draws: np.ndarray, level: float, *, is_probability: bool = False
) -> dict[str, float]:
    """The mean, HPD interval and median. The interval of a probability may end at 0 or 1."""
    lower, upper = compute_hpd(draws, level)
    if is_probability:
        # Where the density peaks at a bound, draws come close to it but never reach it.
        candidates = (0.0, np.quantile(draws, level)), (np.quantile(draws, 1 - level), 1.0)
        shortest = min(candidates, key=lambda pair: pair[1] - pair[0])
        if shortest[1] - shortest[0] < 1.02 * (upper - lower):
            lower, upper = shortest
    return dict(
        zip(
            SUMMARY_COLUMNS, map(float, (draws.mean(), lower, upper, np.median(draws))), strict=True
        )
    )


def build_arm_table(fits: Mapping[str, ArmFit], level: float) -> pd.DataFrame:
    rows = [
        {
            "arm": arm,
            "feature": name,
            **summarize_draws(draws, level, is_probability=name.startswith("p_")),
        }
        | {"r_hat": r_hat, "ess": ess, "unit": UNITS[name], "tumors": fit.count_tumors(name)}
        for arm, fit in fits.items()
        for (name, draws), r_hat, ess in zip(fit.features.items(), *fit.diagnostics, strict=True)
    ]
    first = ["arm", "feature", "mean", "lower", "upper", "r_hat", "ess"]
    return pd.DataFrame(rows, columns=[*first, "median", "unit", "tumors"])


def build_tumor_table(fits: Mapping[str, ArmFit], level: float) -> pd.DataFrame:
    rows = [{"arm": arm, **row} for arm, fit in fits.items() for row in fit.summarize_tumors(level)]
    table = pd.DataFrame(rows, columns=["arm", "subject", "tumor", "feature", *SUMMARY_COLUMNS])
    return table.assign(unit=table["feature"].map(UNITS).replace("share of tumors", "probability"))


def build_sensitivity_table(
    fits: Mapping[str, ArmFit], vague: Mapping[str, ArmFit], level: float
) -> pd.DataFrame:
    """How far vaguer priors move each feature, in widths of its interval."""
    default, other = (
        build_arm_table(x, level).set_index(["arm", "feature"])[SUMMARY_COLUMNS]
        for x in (fits, vague)
    )
    table = default.join(other.add_prefix("vague_"))
    width = table["upper"] - table["lower"]
    table["shift"] = (table["vague_median"] - table["median"]) / width
    table["widening"] = (table["vague_upper"] - table["vague_lower"]) / width
    is_stable = (table["shift"].abs() <= 0.12) & (table["widening"] <= 1.25)
    return table.assign(sensitive=~is_stable).reset_index()

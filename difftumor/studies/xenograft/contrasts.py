"""Differences between arms in the fitted features and in net growth, with their p-values."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from difftumor.io.volumes import TUMOR_KEYS
from difftumor.statistics.means import Estimate
from difftumor.studies.xenograft.arms import Stratum
from difftumor.studies.xenograft.claims import ALPHA, NET_GROWTH
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.features import SUMMARY_COLUMNS, UNITS, ArmFit, summarize_draws
from difftumor.studies.xenograft.windows import CommonWindows

COLUMNS = [
    *("arm", "versus", "feature", *SUMMARY_COLUMNS),
    *("probability_greater", "different", "with_control", "unit", "p_adjusted"),
]


def compute_contrasts(
    data: Experiment, stratum: Stratum, fits: Mapping[str, ArmFit], until: float, level: float
) -> list[dict[str, Any]]:
    """`arm` minus `versus` in net growth up to `until`, and in each feature that both have.

    `test` is empty for the `regrowth_rate` of two arms without regression: that is the same
    hypothesis as their net growth rate. See `link_growth_claims`.
    """
    windows = CommonWindows(data, data.get_rows(*stratum.arms), until)
    growing = [a for a in stratum.arms if a in fits and "regrowth_rate" in fits[a].features]

    @functools.cache
    def get_regrowth_windows() -> CommonWindows:
        return CommonWindows(data, pd.concat([_select_growth(data, a, fits[a]) for a in growing]))

    @functools.cache
    def get_variance(arm: str, feature: str) -> tuple[float, float]:
        return _approximate_posterior(fits[arm], feature)

    rows = []
    for arm, versus in stratum.pairs:
        pair = {"arm": arm, "versus": versus, "with_control": versus == stratum.control}
        pair["kind"] = "control" if pair["with_control"] else "treated"
        estimate, p = windows.compare(arm, versus, "slope")
        value, lower, upper = estimate.get_interval(level) / np.log(2)
        greater = np.nan if np.isnan(lower) else abs((value > 0) - estimate.p_value / 2)
        rows.append(
            pair
            | {"feature": NET_GROWTH, "test": NET_GROWTH, "unit": UNITS["regrowth_rate"], "p": p}
            | {"mean": value, "lower": lower, "upper": upper, "median": value}
            | {"probability_greater": greater}
        )
        first, second = (fits[name].features if name in fits else {} for name in (arm, versus))
        for name in (name for name in first if name in second):
            difference = first[name] - second[name]
            summary, greater = summarize_draws(difference, level), (difference > 0).mean()
            # Draws cannot resolve the far tail that an adjusted test needs; a t distribution can.
            a, b = (np.median(_transform_draws(name, x[name])) for x in (first, second))
            terms = zip(get_variance(arm, name), get_variance(versus, name), strict=True)
            p = max(Estimate.from_terms(a - b, *terms).p_value, 2 * min(greater, 1 - greater))
            test = name
            if name == "regrowth_rate" and "regression_rate" in first | second:
                estimate, window_p = get_regrowth_windows().compare(arm, versus, "slope")
                p = max(p, window_p) if estimate.value * summary["median"] > 0 else 1.0
            elif name == "regrowth_rate":
                test = ""
            row = {"feature": name, "test": test, "unit": UNITS[name], "p": p}
            rows.append(pair | row | summary | {"probability_greater": greater})
    return rows


def link_growth_claims(contrasts: pd.DataFrame) -> pd.DataFrame:
    """Claim the rows without a `test` only where net growth is claimed in the same direction."""
    by_pair = contrasts.groupby(["arm", "versus"], sort=False)[["median", "p_adjusted"]]
    net = by_pair.transform("first")  # net growth is each pair's first row
    is_concordant = net["median"] * contrasts["median"] > 0
    linked = np.where(is_concordant, np.maximum(net["p_adjusted"], contrasts["p"]), 1.0)
    p_adjusted = contrasts["p_adjusted"].where(contrasts["test"] != "", linked)
    return contrasts.assign(p_adjusted=p_adjusted, different=p_adjusted <= ALPHA)[COLUMNS]


def _transform_draws(feature: str, draws: np.ndarray) -> np.ndarray:
    return draws if feature.startswith("p_") or draws.min() <= 0 else np.log(draws)


def _approximate_posterior(fit: ArmFit, feature: str) -> tuple[float, float]:
    """The squared scale and the degrees of freedom of a t distribution with the same 80% range."""
    mouse_count = min(fit.mouse_count, fit.count_tumors(feature))
    degrees_of_freedom = max(mouse_count - 1, 1)
    lower, upper = np.quantile(_transform_draws(feature, fit.features[feature]), [0.1, 0.9])
    return ((upper - lower) / 2 / special.stdtrit(degrees_of_freedom, 0.9)) ** 2, degrees_of_freedom


def _select_growth(data: Experiment, arm: str, fit: ArmFit) -> pd.DataFrame:
    """The measured volumes of growing tumors from their nadir on, with days counted from there."""
    nadir_days = np.where(fit.grows.mean(0) > 0.5, np.median(fit.course.nadir_day, 0), np.inf)
    rows = data.get_rows(arm).merge(fit.tumors.assign(nadir_day=nadir_days), how="left")
    rows = rows[(rows["day"] >= rows["nadir_day"]) & ~rows["below"]]
    return rows.assign(day=rows["day"] - rows.groupby(TUMOR_KEYS)["day"].transform("min"))

"""The scores of a back-test, from its table of forecasts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy

from difftumor.core.fit import interval

BASELINES = ("last_value", "cohort_change")
_RESAMPLES = 4000


def score_cases(forecasts: pd.DataFrame, level: float) -> pd.DataFrame:
    """For each method, patient and origin: the RMSE in % of the starting volume, and sums."""
    observed, lower, upper = (forecasts[name] for name in ("observed", "lower", "upper"))
    error, percent = forecasts["predicted"] - observed, 100 / forecasts["start_volume"]
    miss = (lower - observed).clip(lower=0) + (observed - upper).clip(lower=0)
    sums = forecasts.assign(
        forecasts=1,
        squared=(percent * error) ** 2,
        absolute=error.abs(),
        covered=(miss == 0).astype(float).where(miss.notna()),
        interval_score=percent * (upper - lower + 2 * miss / (1 - level)),
    ).groupby(["method", "patient", "origin_day", "scans_seen"], sort=False)
    names = ["forecasts", "squared", "absolute", "covered", "interval_score"]
    cases = _sum_groups(sums[names]).reset_index()
    return cases.assign(score=np.sqrt(cases["squared"] / cases["forecasts"]))


def summarize_scores(cases: pd.DataFrame, by: Sequence[str] = ("method",)) -> pd.DataFrame:
    """The mean `score` per patient and origin; the other columns are means per forecast."""
    groups = cases.groupby(list(by), sort=False)
    sums = _sum_groups(groups[["forecasts", "absolute", "covered", "interval_score"]])
    return pd.DataFrame(
        {
            "patients": groups["patient"].nunique(),
            "forecasts": sums["forecasts"],
            "score": groups["score"].mean(),
            "mean_absolute_error": sums["absolute"] / sums["forecasts"],
            "coverage": sums["covered"] / sums["forecasts"],
            "interval_score": sums["interval_score"] / sums["forecasts"],
        }
    ).reset_index()


def bootstrap_differences(
    cases: pd.DataFrame, people: pd.Series, level: float, seed: int
) -> pd.DataFrame:
    """Each method minus each baseline, with intervals from resampling whole patients."""
    cases = cases.assign(person=cases["patient"].map(people), cases=1)
    methods = list(cases["method"].unique())
    sums = cases.pivot_table(["score", "cases", "absolute", "forecasts"], "person", "method", "sum")
    rng, count = np.random.default_rng(seed), len(sums)
    table = sums.to_numpy(float)
    picks = (
        np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
    )
    totals = pd.DataFrame([table.sum(0), *(pick @ table for pick in picks)], columns=sums.columns)
    metrics = {
        "score": totals["score"] / totals["cases"],
        "mean_absolute_error": totals["absolute"] / totals["forecasts"],
    }
    pairs = [(m, b) for m in methods if m not in BASELINES for b in BASELINES]
    pairs += [("default", "map")] * ("map" in methods)
    rows = []
    for metric, means in metrics.items():
        for method, other in pairs:
            gaps = np.asarray(means[method] - means[other])
            rows.append((metric, method, other, gaps[0], *interval(gaps[1:], level)))
    return pd.DataFrame(
        rows, columns=["metric", "method", "versus", "difference", "lower", "upper"]
    )


def _sum_groups(groups: DataFrameGroupBy) -> pd.DataFrame:
    """Each group's sums; NaN where a term is missing."""
    return groups.sum().where(groups.count().eq(groups.size(), axis=0))

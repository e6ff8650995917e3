"""The forecast study's tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from difftumor.core.fit import interval
from difftumor.models.glioma import Glioma
from difftumor.studies.forecast import pace
from difftumor.studies.forecast.prediction import Ensemble, Forecast
from difftumor.studies.forecast.series import Series


def all_tables(
    series: Series, forecasts: list[Forecast], level: float, *, baselines: bool, seed: int
) -> dict[str, pd.DataFrame]:
    rows = pd.DataFrame([row for f in forecasts for row in _rows(series, f, level, baselines)])
    rows = rows.sort_values("method", kind="stable", ignore_index=True)
    rows["error"] = rows.predicted / rows.observed.where(rows.observed > 0) - 1
    misses = (rows.lower - rows.observed).clip(lower=0) + (rows.observed - rows.upper).clip(lower=0)
    rows["interval_score"] = rows.upper - rows.lower + 2 / (1 - level) * misses
    last = forecasts[-1].ensemble
    found = {
        "forecasts": rows,
        "parameters": _parameters(last, level, seed),
        "models": _models(last),
        "visits": pd.DataFrame({"day": series.days, "observed": series.sizes}),
    }
    return found | ({"scores": scores(rows)} if baselines else {})


def scores(rows: pd.DataFrame) -> pd.DataFrame:
    """Each method's means over its forecasts, and how many of its intervals hold the truth."""
    covered = (rows.lower <= rows.observed) & (rows.observed <= rows.upper)
    rows = rows.assign(error=rows.error.abs(), covered=covered.astype(float).where(rows.lower >= 0))
    means = {name: (name, "mean") for name in ("dice", "interval_score")}
    grouped = rows.groupby("method")
    table = grouped.agg(forecasts=("day", "size"), mean_absolute_error=("error", "mean"), **means)
    return table.assign(covered=grouped.covered.sum(min_count=1)).reset_index()


def dice(first: np.ndarray, second: np.ndarray) -> float:
    total = first.sum() + second.sum()
    return float(2 * np.sum(first & second) / total) if total else 1.0


def _rows(
    series: Series, forecast: Forecast, level: float, baselines: bool
) -> Iterator[dict[str, Any]]:
    earlier, day = forecast.ensemble.series, forecast.day
    truth = series.images[series.days == day][0] > 0 if day in series.days else None

    def row(method: str, size: float, ends: Any, outline: np.ndarray | None) -> dict[str, Any]:
        return {
            "method": method,
            "origin_day": earlier.days[-1],
            "day": day,
            "observed": np.nan if truth is None else truth.sum() * series.voxel_size,
            "predicted": size,
            "lower": ends[0],
            "upper": ends[1],
            "dice": np.nan if truth is None or outline is None else dice(outline, truth),
        }

    size = forecast.probability.sum() * series.voxel_size
    yield row("default", size, interval(forecast.sizes, level), forecast.probability > 0.5)
    if baselines:
        no_interval, slope = (np.nan, np.nan), np.polyfit(earlier.days, earlier.sizes, 1)[0]
        yield row("last_image", earlier.sizes[-1], no_interval, earlier.images[-1] > 0)
        trend = max(earlier.sizes[-1] + slope * (day - earlier.days[-1]), 0)
        yield row("linear_trend", trend, no_interval, None)


def _models(ensemble: Ensemble) -> pd.DataFrame:
    members = zip(ensemble.calibrations, ensemble.outlooks, ensemble.plausibilities, strict=True)
    return pd.DataFrame(
        {
            "model": each.model.name,
            "front": law,
            "plausibility": plausibility * share,
            "correlated_voxels": each.correlated[0],
        }
        for each, ahead, plausibility in members
        for law, share in zip(pace.LAWS, ahead.law_plausibilities, strict=True)
    )


def _parameters(ensemble: Ensemble, level: float, seed: int) -> pd.DataFrame:
    rows = []
    for each, ahead in zip(ensemble.calibrations, ensemble.outlooks, strict=True):
        draws = each.reported_draws(seed)
        draws |= {"pace_scatter": ahead.scatters, "slowing_exponent": ahead.exponents}
        own = Glioma(each.model.name).parameters
        units = each.fit.problem.units | {name: own[name].unit for name in own}
        for name, values in draws.items():
            lower, upper = interval(values, level)
            summary = {"estimate": np.median(values), "lower": lower, "upper": upper}
            rows.append(
                {
                    "model": each.model.name,
                    "parameter": name,
                    **summary,
                    "unit": units.get(name, ""),
                }
            )
    return pd.DataFrame(rows)

"""The forecast study: from visits to probability maps, size intervals and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, check_level
from difftumor.errors import InputError
from difftumor.io.images import Image, ImageSource
from difftumor.io.tissue import GREY_RATIO, relative_diffusivity
from difftumor.io.visits import Visits, VisitSource, read_visits
from difftumor.models.glioma import Glioma
from difftumor.studies.forecast import report, tables
from difftumor.studies.forecast.prediction import Forecast, fit_ensemble, predict
from difftumor.studies.forecast.series import Series, background_level, require_tumor
from difftumor.studies.result import Result, study

_FIRST_BACKTEST = 3  # visits before it
_MAX_HORIZON = 10  # times the days observed


@dataclass(frozen=True)
class ForecastDetails:
    """The images as they were used, and each forecast with its probability map and its fits."""

    series: Series
    forecasts: list[Forecast]


@study("forecast")
def run_forecast(
    visits: VisitSource,
    brain: ImageSource,
    *,
    day: float | Sequence[float] | None = None,
    backtest: bool = False,
    tissue: ImageSource | None = None,
    grey_ratio: float = GREY_RATIO,
    models: Sequence[str] | None = None,
    threshold: float | None = None,
    spacing: Any = None,
    columns: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[ForecastDetails]:
    """Calibrate on the voxels of the visits before each day, and forecast that day.

    Args:
        visits: A table of days and images, or a mapping from days to images.
        day: One or more days to forecast. One that has a visit is scored against it.
        backtest: Forecast each visit from the fourth on, beside two baselines.
        tissue: Labels: 1 cerebrospinal fluid, 2 grey matter, 3 white matter.
        grey_ratio: The diffusivity in grey matter over that in white.
        models: The glioma models to average by plausibility; RD01 by default.
        threshold: The density up to which a voxel is no tumor. By default 0, unless the images
            have a faint background.
        spacing: Voxel size in mm, for images given as arrays.
    """
    check_level(level)
    codes = list(dict.fromkeys(Glioma(code).code for code in models or ["RD01"]))
    if threshold is not None and not 0 <= threshold < 1:
        raise InputError(f"The threshold is a density from 0 to below 1; not {threshold}.")
    seen = read_visits(visits, brain, tissue=tissue, columns=columns, spacing=spacing)
    days = _days_to_forecast(seen, day, backtest)
    floor = background_level(seen, days[0]) if threshold is None else threshold
    series = Series.of(seen, seen.tissue and relative_diffusivity(seen.tissue, grey_ratio), floor)
    require_tumor(series.before(days[-1]), seen.name)

    forecasts, ensembles = [], {}
    for target in days:
        earlier = series.before(target)
        if (origin := earlier.days[-1]) not in ensembles:
            ensembles[origin] = fit_ensemble(earlier, codes, seed)
        forecasts.append(predict(ensembles[origin], target, seed))
    progress.status("Scoring")
    last = forecasts[-1].ensemble
    found = tables.all_tables(series, forecasts, level, baselines=backtest, seed=seed)
    fits = [each.fit for ensemble in ensembles.values() for each in ensemble.calibrations]
    best = last.calibrations[int(last.plausibilities.argmax())]
    draws = {name: values[None] for name, values in best.reported_draws(seed).items()}
    failures = [failure for ensemble in ensembles.values() for failure in ensemble.failures]
    failures += [
        f"the solve for day {each.day:g} failed; forecast a nearer day"
        for each in forecasts
        if np.isnan(each.sizes).any()
    ]
    return Result(
        answer=report.answer(series, found, level),
        tables=found,
        page=partial(report.page, series, forecasts, found, level),
        details=ForecastDetails(series, forecasts),
        inputs=seen.inputs,
        failures=failures,
        cautions=[
            *seen.warnings,
            *report.cautions(last.series, days[-1], floor if threshold is None else 0),
        ],
        diagnostics={
            "laplace_misfit": max(f.diagnostics.get("laplace_misfit", np.nan) for f in fits)
        },
        posterior=replace(best.fit, draws=draws).to_arviz() if best.fit.draws else None,
        files={
            f"probability_day{each.day:g}.nii.gz": partial(_write, seen.brain, each.probability)
            for each in forecasts
        },
        settings={"models": codes, "threshold": floor},
    )


def _days_to_forecast(seen: Visits, day: Any, backtest: bool) -> list[float]:
    if backtest == (day is not None):
        raise InputError("Give either the day to forecast (--day), or --backtest.")
    if len(seen.days) <= (_FIRST_BACKTEST if backtest else 1):
        need = f"A backtest needs {_FIRST_BACKTEST + 1}" if backtest else "A forecast needs 2"
        raise InputError(f"{need} or more visits; {seen.name} has {len(seen.days)}.")
    if backtest:
        return list(seen.days[_FIRST_BACKTEST:])
    days, (first, second), last = np.unique(np.asarray(day, float)), seen.days[:2], seen.days[-1]
    latest = last + _MAX_HORIZON * (last - first)
    if not (days.size and np.all((second < days) & (days <= latest))):
        raise InputError(
            f"The day to forecast must come after the second visit, day {second:g}, and be day "
            f"{latest:g} at the latest; not {day}. Count it as the days in {seen.name} are counted."
        )
    return days.tolist()


def _write(grid: Image, probability: np.ndarray, path: Path) -> None:
    grid.like_input(probability.astype(np.float32)).to_filename(path)

"""Forecast the rest of each patient's course."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from difftumor.core import runtime
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.errors import InputError
from difftumor.io.courses import Cohort, build_cohort, read_cohort
from difftumor.io.doses import USUAL_GY
from difftumor.io.tables import TableSource
from difftumor.io.volumes import Duplicates
from difftumor.models.radiotherapy import GrowthLaw
from difftumor.studies.radiotherapy import pages
from difftumor.studies.radiotherapy.population import (
    MIN_PATIENTS,
    Laws,
    Population,
    fit_populations,
    forecast_cases,
    load_laws,
    name_tumors,
    require_patients,
    sample_parameters,
    select_models,
)
from difftumor.studies.radiotherapy.storage import PopulationSource, open_population
from difftumor.studies.result import Input, Result, study

_WEEKS_AHEAD = 4


@study("radiotherapy")
def run_radiotherapy_forecast(
    volumes: TableSource,
    doses: TableSource | None = None,
    *,
    population: PopulationSource | None = None,
    days: Sequence[float] | None = None,
    patients: Sequence[str] | None = None,
    gy: float | None = None,
    laws: Laws = None,
    compartments: int = 2,
    alpha_beta: float = 10.0,
    columns: Mapping[str, str] | None = None,
    duplicates: Duplicates = "refuse",
    sheet: str | None = None,
    where: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[Population]:
    """Forecast from each patient's last scan. Other arguments are as for the fit.

    Args:
        doses: Fractions given and planned.
        population: A fitted one, or its file; by default one is fitted to `volumes`.
        days: When to forecast. By default weekly up to the last fraction or, after the last
            week of treatment, for four weeks.
        patients: Whom to forecast; all by default.
    """
    check_level(level)
    cohort = read_cohort(
        volumes, doses, gy=gy, columns=columns, duplicates=duplicates, sheet=sheet, where=where
    )
    cases, is_ahead = _build_cases(cohort.select_patients(patients), days)
    fitted, inputs = obtain_population(cohort, population, laws, compartments, alpha_beta, seed)
    cautions = [*cohort.notes, *fitted.check_cohort(cases, cases.days[:, 1:][is_ahead].max())]
    skipped = cases.names[~is_ahead.any(1)]
    cautions += name_tumors("Not forecast, as their scans reach past the days asked", skipped)
    forecasts = forecast_cases([fitted] * len(cases), cases, level, seed)
    table = build_forecast_table(cases, is_ahead, forecasts.volumes, cases.last_days)
    return Result(
        answer=pages.describe_forecasts(table, cases, level),
        tables={"forecasts": table, "parameters": _summarize_cases(cases, forecasts.fits, level)},
        page=lambda: pages.build_forecast_page(table, cases, fitted, level),
        details=fitted,
        inputs=inputs,
        failures=fitted.failures + forecasts.failures,
        cautions=cautions,
        diagnostics=forecasts.diagnostics,
    )


def forecast_patient(
    population: Population,
    days: ArrayLike,
    volumes: ArrayLike,
    fraction_days: ArrayLike | None = None,
    doses: ArrayLike = USUAL_GY,
    *,
    at: Sequence[float] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> pd.DataFrame:
    """One patient's forecast from arrays, without a report. Cautions are in its `attrs`.

    A forecast that should not be trusted also gives a `RuntimeWarning`.

    Args:
        days, fraction_days: Of the scans and the fractions, from any one origin.
        at: When to forecast, in days from the first fraction, as in the result.
    """
    runtime.configure_once()
    check_level(level)
    cases, is_ahead = _build_cases(build_cohort(days, volumes, fraction_days, doses), at)
    cautions = population.check_cohort(cases, cases.days.max())
    forecasts = forecast_cases([population], cases, level, seed)
    lower, _, predicted, _, upper = forecasts.volumes["default"][:, is_ahead]
    columns = {"predicted": predicted, "lower": lower, "upper": upper}
    table = pd.DataFrame({"day": cases.days[:, 1:][is_ahead], **columns})
    table.attrs = {"cautions": cautions, "failures": population.failures + forecasts.failures}
    for failure in table.attrs["failures"]:
        warnings.warn(f"Not converged: {failure}.", RuntimeWarning, stacklevel=2)
    return table


def obtain_population(
    cohort: Cohort,
    population: PopulationSource | None,
    laws: Laws,
    compartments: int,
    alpha_beta: float,
    seed: int,
) -> tuple[Population, list[Input]]:
    """Open `population`, or fit one to `cohort`. Return it with all input files."""
    if population is None:
        require_patients(cohort, MIN_PATIENTS, "Give a fitted population with --population.")
        models, law_files = select_models(cohort.treated, laws, compartments, alpha_beta)
        return fit_populations(models, [cohort], seed)[0], [*cohort.inputs, *law_files]
    laws, law_files = load_laws(laws)
    custom_laws = [law for law in laws if isinstance(law, GrowthLaw)]
    if len(custom_laws) < len(laws) or (compartments, alpha_beta) != (2, 10.0):
        raise InputError(
            "A fitted population keeps its own laws, compartments and α/β. Leave these "
            "options out, or fit it again with them."
        )
    fitted, files = open_population(population, custom_laws)
    return fitted, [*cohort.inputs, *law_files, *files]


def build_forecast_table(
    cases: Cohort,
    is_ahead: np.ndarray,
    volumes: Mapping[str, np.ndarray],
    origins: np.ndarray,
    observed: np.ndarray | None = None,
) -> pd.DataFrame:
    """One row per method and scan ahead. `volumes` has each method's values, or five quantiles."""
    rows, tables = np.nonzero(is_ahead)[0], []
    for method, values in volumes.items():
        quantiles = np.full((5, len(rows)), np.nan)
        quantiles[slice(None) if values.ndim == 3 else 2] = values[..., is_ahead]
        names = "predicted", "lower", "upper", "lower_quartile", "upper_quartile"
        columns = {
            "patient": cases.names[rows],
            "method": method,
            "origin_day": origins[rows],
            "day": cases.days[:, 1:][is_ahead],
            "observed": np.nan if observed is None else observed[is_ahead],
            **dict(zip(names, quantiles[[2, 0, 4, 1, 3]], strict=True)),
            "scans_seen": cases.counts[rows] + 1,
            "start_volume": cases.volumes[rows, 0],
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _build_cases(cohort: Cohort, days: Sequence[float] | None) -> tuple[Cohort, np.ndarray]:
    """Return the cohort with the days to forecast, and the mask of those days."""
    if days is None:
        ends = cohort.fraction_days[:, -1] if cohort.treated else cohort.last_days
        weeks = 7.0 * np.arange(1, _WEEKS_AHEAD + 1)
        future = [
            np.append(np.arange(last + 7, end, 7), end) if end >= last + 7 else last + weeks
            for last, end in zip(cohort.last_days, ends, strict=True)
        ]
    else:
        unique = np.unique(np.asarray(days, float))
        if not (unique.size and np.isfinite(unique).all() and unique[-1] > cohort.last_days.min()):
            raise InputError(
                f"No day to forecast comes after the last scan, on day {cohort.last_days.min():g}. "
                f"Give finite {cohort.day_label}."
            )
        future = [unique[unique > last] for last in cohort.last_days]
    cases = cohort.append_days(future)
    return cases, cases.hide_scans(cases.counts + list(map(len, future))).seen & ~cases.seen


def _summarize_cases(cases: Cohort, fits: list[list[Fit]], level: float) -> pd.DataFrame:
    rows = []
    for patient, *patient_fits in zip(cases.names, *fits, strict=True):
        for fit in patient_fits:
            curve, draws = vars(fit.problem.model)["curve"], sample_parameters(fit)
            for name, parameter in curve.parameters.items():
                numbers = np.median(draws[name]), *interval(draws[name], level)
                rows.append((patient, curve.name, name, *numbers, parameter.unit))
    columns = ["patient", "model", "parameter", "estimate", "lower", "upper", "unit"]
    return pd.DataFrame(rows, columns=columns)

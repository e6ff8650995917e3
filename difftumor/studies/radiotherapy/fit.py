"""Fit models to each patient, compare them, and fit the population."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.io.courses import read_cohort
from difftumor.io.population_files import FILE_NAME
from difftumor.io.tables import TableSource
from difftumor.io.volumes import Duplicates
from difftumor.models.radiotherapy import Exponential, Logistic, Radiotherapy
from difftumor.studies.radiotherapy import pages, paper
from difftumor.studies.radiotherapy.population import (
    MIN_PATIENTS,
    Laws,
    Population,
    fit_populations,
    name_tumors,
    require_patients,
    select_models,
)
from difftumor.studies.radiotherapy.storage import save_population
from difftumor.studies.result import Result, study

_NOISE_UNITS = {
    **dict.fromkeys(("noise_sd", "noise_offset"), "× starting volume"),
    "noise_walk_sd": "× starting volume/√day",
    "noise_hold_time": "day",
}


@study("radiotherapy")
def run_radiotherapy_fit(
    volumes: TableSource,
    doses: TableSource | None = None,
    *,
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
) -> Result[Population | None]:
    """Fit each patient by least squares, and the cohort jointly. `details` is the population.

    Args:
        doses: The fractions; without them, growth laws alone are compared.
        gy: The dose of fractions that state none; 2 by default.
        laws: Names, FILE.py:CLASS or `GrowthLaw`s. By default exponential with doses, and all
            four without. With doses, the paper's four models are fitted to each patient as well.
        compartments: 2 keeps killed volume until it is cleared; 1 does not.
        alpha_beta: α/β of the tumor, in Gy.
        sheet, where: The sheet of `volumes`, and the values of its columns whose rows to keep.
    """
    check_level(level)
    cohort = read_cohort(
        volumes, doses, gy=gy, columns=columns, duplicates=duplicates, sheet=sheet, where=where
    )
    selected, law_files = select_models(cohort.treated, laws, compartments, alpha_beta)
    require_patients(cohort, 1, "Add later scans, and check that all days share one origin.")
    in_paper = [
        Radiotherapy(law(), n, alpha_beta) for n in (1, 2) for law in (Exponential, Logistic)
    ]
    models = {model.name: model for model in [*in_paper * cohort.treated, *selected]}
    fits = {name: paper.fit_patients(model, cohort) for name, model in models.items()}
    table = pd.concat([paper.build_fits_table(models[name], cohort, fits[name]) for name in models])
    table = table.sort_index(kind="stable").reset_index(drop=True)
    tables = {"fits": table, "models": _compare_models(table)}

    missing, unconverged = (
        table["patient"][x] for x in (table["aic"].isna(), table["status"] == "not settled")
    )
    cautions = [
        *cohort.notes,
        *name_tumors("Too few scans for the AIC of every model, for", missing, 3),
    ]
    cautions += name_tumors("A least-squares fit did not settle, for", unconverged, 3)
    population = None
    if cohort.followed_patient_count < MIN_PATIENTS:
        cautions.append(f"No population was fitted: that takes {MIN_PATIENTS} patients.")
    else:
        (population,) = fit_populations(selected, [cohort], seed)
        tables["population"] = _summarize_population(population, level)
        evidence = {fit.problem.model.name: fit.log_evidence for fit in population.fits}
        tables["models"]["population_log_evidence"] = tables["models"]["model"].map(evidence)
        cautions += population.cautions
    return Result(
        answer=pages.describe_fit(tables, population),
        tables=tables,
        page=lambda: pages.build_fit_page(tables, cohort, models, fits, population, level),
        details=population,
        inputs=[*cohort.inputs, *law_files],
        failures=population.failures if population else [],
        cautions=cautions,
        posterior=_build_posterior(population.fits[population.best]) if population else None,
        files={FILE_NAME: partial(save_population, population)} if population else {},
    )


def _compare_models(fits: pd.DataFrame) -> pd.DataFrame:
    """Over the patients for whom every model has an AIC, or else over all."""
    complete = fits["aic"].notna().groupby(fits["patient"]).transform("all")
    fits = fits[complete] if complete.any() else fits
    lowest = fits["aic"] <= fits.groupby("patient")["aic"].transform("min") + 1e-6
    groups = fits.assign(lowest=lowest, bound=fits["on_bound"] != "").groupby("model", sort=False)
    return groups.agg(
        patients=("rmse_percent", "count"),
        median_rmse_percent=("rmse_percent", "median"),
        median_aic=("aic", "median"),
        lowest_aic=("lowest", "sum"),
        on_bound=("bound", "sum"),
    ).reset_index()


def _list_population_draws(fit: Fit) -> dict[str, np.ndarray]:
    """Return the draws without the random effects, which describe single patients."""
    return {name: values for name, values in fit.samples.items() if values.ndim == 1}


def _summarize_population(population: Population, level: float) -> pd.DataFrame:
    rows = [
        (
            model,
            name,
            np.median(values),
            *interval(values, level),
            _NOISE_UNITS.get(name, fit.problem.units[name]),
        )
        for model, fit in zip(population.names, population.fits, strict=True)
        for name, values in _list_population_draws(fit).items()
    ]
    return pd.DataFrame(rows, columns=["model", "parameter", "estimate", "lower", "upper", "unit"])


def _build_posterior(fit: Fit) -> xr.DataTree:
    posterior = fit.to_arviz()["posterior"].to_dataset()[list(_list_population_draws(fit))]
    return xr.DataTree.from_dict({"posterior": posterior})

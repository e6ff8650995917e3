"""Fit each model to the population, and tabulate the fits."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.core.hierarchy_problem import require_population
from difftumor.core.model import Model
from difftumor.errors import InputError
from difftumor.io.growth_tables import read_growth_table
from difftumor.io.tables import TableSource
from difftumor.methods.checks import leave_one_out
from difftumor.methods.entry import fit_with_fallback
from difftumor.methods.population.mixed_effects import fit_mixed_effects
from difftumor.methods.population.subjects import summarize_subjects
from difftumor.studies.growth import backtest as backtesting
from difftumor.studies.growth import page
from difftumor.studies.growth.problems import (
    Cohort,
    Settings,
    build_cohort,
    build_problem,
    select_models,
    uses_doses,
)
from difftumor.studies.result import Result, study

_MAX_GROUP_COUNT = 12


class GrowthDetails(NamedTuple):
    """Each model's population Fit, by name and best first, and the table as read."""

    fits: dict[str, Fit]
    cohort: Cohort


@study("growth")
def run_growth(
    table: TableSource,
    *,
    models: Sequence[str | Model] | None = None,
    backtest: bool = False,
    priors: Mapping[str, Any] | None = None,
    random_effects: Sequence[str] | None = None,
    covariance: Literal["full", "diagonal"] | None = None,
    noise: Literal["walk", "independent"] = "independent",
    start_day: float | None = None,
    compartment: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    where: Mapping[str, Any] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[GrowthDetails]:
    """Fit and compare population models of a table of sizes over time, with or without doses.

    Args:
        models: Names, `FILE.py:CLASS` or Models; by default the built-in ones that suit the table.
        backtest: Whether to forecast each subject's later visits from its first three.
        priors: Priors or fixed values, for each model that has the parameter.
        random_effects: The parameters that vary between subjects; by default most of them.
        covariance: Of the random effects; by default "full" for up to three without doses.
        noise: Both are normal in log size. "walk" adds a random walk to the independent errors.
        start_day: The day of the initial state. By default each subject's first day; 0 for
            your own model.
        compartment: The state of your ODE that receives the doses; by default the one that CMT
            counts, or the first.
        where: For some columns, the value or values of the rows to read.
    """
    check_level(level)
    if noise not in ("walk", "independent"):
        raise InputError(f'noise must be "walk" or "independent"; got {noise!r}.')
    source = read_growth_table(table, columns=columns, sheet=sheet, where=where)
    cohort = build_cohort(source, start_day)
    selected, files = select_models(cohort, models)
    settings = Settings(priors or {}, random_effects, covariance, noise, compartment, start_day)
    problems = {model.name: build_problem(cohort, model, settings) for model in selected}
    known = {name for problem in problems.values() for name in (*problem.names, *problem.fixed)}
    if unknown := sorted({*settings.priors, *(random_effects or ())} - known):
        raise InputError(f"No model has {unknown[0]!r}. They have: {', '.join(sorted(known))}.")
    if backtest:
        backtesting.require_later_visits(cohort)

    fits = {}
    for name, problem in problems.items():
        progress.note(f"Fitting {name} to {len(cohort.subjects)} subjects.")
        # Only a closed form can afford four times the draws.
        is_solved = hasattr(problem.subject_model, "compute_solution")
        longer = partial(fit_mixed_effects, min_ess=2400, max_solves=2**17)
        methods = [fit_mixed_effects] if is_solved else [fit_mixed_effects, longer]
        fits[name] = fit_with_fallback(problem, methods, seed=seed)
    ranking, subject_scores = _rank_models(fits)
    fits = {name: fits[name] for name in ranking["model"]}
    failures = [f"{name}: {failure}" for name, fit in fits.items() for failure in fit.failures]
    usable = {name: fit for name, fit in fits.items() if fit.converged} or fits
    tables = {
        "models": ranking,
        "parameters": pd.concat([_summarize_fit(*item, level) for item in usable.items()]),
        "subjects": pd.concat({n: summarize_subjects(f, level) for n, f in usable.items()})
        .rename_axis(["model", None])
        .reset_index("model"),
        "volumes": cohort.observations.filter(["subject", "arm", "day", "volume", "censoring"]),
    }
    if len(cohort.doses):
        tables["doses"] = cohort.doses
    if backtest:
        forecasts, problems = backtesting.forecast_subjects(
            cohort, usable, subject_scores, level, seed
        )
        tables |= {"forecasts": forecasts, "scores": backtesting.score_forecasts(forecasts)}
        failures += problems
    tables = {name: frame.reset_index(drop=True) for name, frame in tables.items()}
    best = next(iter(usable.values()))
    report = page.Report(cohort, best, tables, settings, level, seed)
    return Result(
        report.summarize(),
        tables,
        report.build_page,
        GrowthDetails(fits, cohort),
        [source.table, *files],
        failures,
        [*source.cautions, *_list_unmodelled_data(cohort, selected), *best.warnings],
        {"min_ess": best.diagnostics["min_ess"]},
        best.to_arviz() if best.draws else None,
        settings={"models": list(fits)},
    )


def _rank_models(fits: Mapping[str, Fit]) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The models, best first, and each one's log predictive density of each left-out subject."""
    with warnings.catch_warnings(action="ignore"):  # `uncertain_subjects` holds ArviZ's warning.
        results = {name: leave_one_out(fit) for name, fit in fits.items() if fit.converged}
    scores = {name: result.elpd_i.to_numpy() for name, result in results.items()}
    table = pd.DataFrame(
        [(n, f.log_evidence, f.log_evidence_se, f.converged) for n, f in fits.items()],
        columns=["model", "log_evidence", "log_evidence_se", "converged"],
    ).astype({"log_evidence": float, "log_evidence_se": float})
    table["elpd"] = table["model"].map({n: x.sum() for n, x in scores.items()}).astype(float)
    table = table.sort_values("elpd", ascending=False, ignore_index=True)
    gaps = {name: values - scores[table["model"][0]] for name, values in scores.items()}
    for column, values in {
        "elpd_difference": {name: gap.sum() for name, gap in gaps.items()},
        "elpd_difference_se": {
            name: gap.std(ddof=1) * len(gap) ** 0.5 for name, gap in gaps.items()
        },
        "uncertain_subjects": {n: int((r.pareto_k > r.good_k).sum()) for n, r in results.items()},
    }.items():
        table[column] = table["model"].map(values).astype(float)
    return table, scores


def _summarize_fit(name: str, fit: Fit, level: float) -> pd.DataFrame:
    """The median and interval of each parameter of the population."""
    problem, samples, rows = require_population(fit.problem, "run_growth"), fit.samples, []
    for parameter in problem.population_names:
        for index in np.ndindex(samples[parameter].shape[1:]):
            values = samples[parameter][:, *index]
            bounds = interval(values, level) if fit.draws else (np.nan, np.nan)
            label = f"{parameter}{list(index) or ''}"
            rows.append((name, label, np.median(values), *bounds, problem.units[parameter]))
    return pd.DataFrame(rows, columns=["model", "parameter", "estimate", "lower", "upper", "unit"])


def _list_unmodelled_data(cohort: Cohort, models: Sequence[Model]) -> list[str]:
    cautions = []
    if len(cohort.doses) and (names := [model.name for model in models if not uses_doses(model)]):
        cautions.append(f"The table's doses have no effect in {', '.join(names)}.")
    counts = cohort.source.covariates.nunique()
    groups = counts[counts.between(2, min(_MAX_GROUP_COUNT, len(cohort.subjects) // 2))]
    if len(groups):
        cautions.append(
            f"The subjects are fitted as one population, although they differ in "
            f"{', '.join(map(repr, groups.index))}. --where COLUMN=VALUE selects a group."
        )
    return cautions

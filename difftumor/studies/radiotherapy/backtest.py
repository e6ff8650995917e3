"""Forecast scans that are already known, beside the paper's methods and two rules of thumb."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from difftumor.core.fit import DEFAULT_LEVEL, check_level
from difftumor.errors import InputError
from difftumor.io.courses import Cohort, read_cohort
from difftumor.io.tables import TableSource
from difftumor.io.volumes import Duplicates
from difftumor.methods.two_stage import EmpiricalPrior, estimate_prior, predict_rows
from difftumor.models.radiotherapy import Course, Radiotherapy
from difftumor.statistics.forecast_scores import (
    bootstrap_differences,
    score_cases,
    summarize_scores,
)
from difftumor.studies.radiotherapy import backtest_page, paper
from difftumor.studies.radiotherapy.forecast import build_forecast_table
from difftumor.studies.radiotherapy.population import (
    MIN_PATIENTS,
    Laws,
    Population,
    VolumeModel,
    fit_populations,
    forecast_cases,
    name_tumors,
    require_patients,
    select_models,
)
from difftumor.studies.result import Result, study

ORIGINS = (9.0, 16.0, 23.0, 30.0)
_DRAWS = 1024
_HOLD_OUT, _SCANS_TO_FIT = 2, 4
_MAX_LEAVE_ONE_OUT, _FOLDS = 60, 10


class _Design(NamedTuple):
    """What to forecast from what. A case is a tumor (its row) with some of its scans seen.

    Attributes:
        training: The scans that populations may see.
        groups: The rows of `training` behind each population.
        group_indices: The population of each tumor.
        scored: The cases that the scores count, each with its entry in `origins`.
    """

    training: Cohort
    groups: list[np.ndarray]
    group_indices: np.ndarray
    rows: np.ndarray
    counts: np.ndarray
    scored: np.ndarray
    origins: np.ndarray
    description: str


@study("radiotherapy")
def run_radiotherapy_backtest(
    volumes: TableSource,
    doses: TableSource | None = None,
    *,
    origins: Sequence[float] | None = None,
    hold_out: int | None = None,
    min_scans: int | None = None,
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
) -> Result[list[Population]]:
    """Score forecasts of later scans from earlier ones. Other arguments are as for the fit.

    Args:
        origins: Days to forecast from, with each patient left out of its own population.
            With doses the default is 9, 16, 23 and 30.
        hold_out: Instead, hide the last so many scans of everybody. Without doses the default is 2.
        min_scans: With `hold_out`, the fewest scans that a tumor needs; by default 4 more.
    """
    check_level(level)
    cohort = read_cohort(
        volumes, doses, gy=gy, columns=columns, duplicates=duplicates, sheet=sheet, where=where
    )
    models, law_files = select_models(cohort.treated, laws, compartments, alpha_beta)
    require_patients(cohort, MIN_PATIENTS + 1, "Add patients.")
    design = _select_design(cohort, origins, hold_out, min_scans)
    complete = cohort[design.rows]
    cases, group_indices = complete.hide_scans(design.counts), design.group_indices[design.rows]

    cohorts = [design.training[group] for group in design.groups]
    populations = fit_populations(models, cohorts, seed)
    forecasts = forecast_cases([populations[i] for i in group_indices], cases, level, seed, _DRAWS)
    methods = {"population_" * (n != "default") + n: x for n, x in forecasts.volumes.items()}
    methods |= _predict_two_stage(cohort, design, cases, models, alpha_beta)
    methods["cohort_change"] = paper.predict_cohort_change(cases, cohorts, group_indices)
    methods["last_value"] = paper.predict_last_value(cases)

    def build_table(rows: np.ndarray, days: np.ndarray) -> pd.DataFrame:
        is_ahead, observed = complete.seen & ~cases.seen, complete.volumes[:, 1:]
        selected = {name: values[..., rows, :] for name, values in methods.items()}
        return build_forecast_table(cases[rows], is_ahead[rows], selected, days, observed[rows])

    by_origin = build_table(design.scored, design.origins)
    scores = summarize_scores(score_cases(by_origin, level))
    by_origin, by_scan = (
        table[table["method"] != "fit_to_all"].reset_index(drop=True)
        for table in (by_origin, build_table(np.arange(len(cases)), cases.last_days))
    )
    people = pd.Series(cohort.people, cohort.names)
    tables = {
        "forecasts": by_origin,
        "scores": scores.sort_values(
            "method", key=lambda x: x == "fit_to_all", kind="stable", ignore_index=True
        ),
        "differences": bootstrap_differences(score_cases(by_origin, level), people, level, seed),
        "forecasts_by_scan": by_scan,
        "scores_by_scan": summarize_scores(score_cases(by_scan, level), ["method", "scans_seen"]),
    }
    unscored = np.delete(cohort.names, design.rows[design.scored])
    text = f"{len(unscored)} of {len(cohort)} tumors have too few scans for this backtest"
    cautions = [*cohort.notes, *name_tumors(f"{text}, and are not scored", unscored, 3)]
    return Result(
        answer=backtest_page.describe_scores(tables, cohort, level),
        tables=tables,
        page=lambda: backtest_page.build_page(
            tables, cohort, populations[0], design.description, level
        ),
        details=populations,
        inputs=[*cohort.inputs, *law_files],
        failures=[*dict.fromkeys(f for p in populations for f in p.failures), *forecasts.failures],
        cautions=cautions + populations[0].cautions,
        diagnostics=forecasts.diagnostics,
        settings={"design": design.description},
    )


def _select_design(
    cohort: Cohort, origins: Sequence[float] | None, hold_out: int | None, min_scans: int | None
) -> _Design:
    if origins is None and (hold_out is not None or not cohort.treated):
        hold_out = _HOLD_OUT if hold_out is None else hold_out
        return _split_last_scans(cohort, hold_out, min_scans or hold_out + _SCANS_TO_FIT)
    if hold_out is not None or min_scans is not None:
        raise InputError("Give --origins, or --hold-out with its --min-scans; not both.")
    return _split_at_origins(
        cohort, np.unique(np.asarray(ORIGINS if origins is None else origins, float))
    )


def _split_at_origins(cohort: Cohort, origins: np.ndarray) -> _Design:
    if not (origins.size and np.all((origins >= 0) & np.isfinite(origins))):
        raise InputError(f"Origins are {cohort.day_label}: 0 or later.")
    rows, counts = np.nonzero(cohort.seen)
    seen = np.sum((cohort.days[:, None, 1:] <= origins[:, None]) & cohort.seen[:, None], axis=2)
    tumor, origin = np.nonzero(seen < cohort.counts[:, None])
    if not tumor.size:
        raise InputError(
            f"No scan comes after day {origins[0]:g}, the first origin: the latest is on day "
            f"{cohort.last_days.max():g}. Choose earlier days with --origins."
        )
    scored = (np.cumsum(cohort.counts) - cohort.counts)[tumor] + seen[tumor, origin]
    people = np.unique(cohort.people[cohort.counts > 0])
    folds = len(people) if len(people) <= _MAX_LEAVE_ONE_OUT else _FOLDS
    group_indices = np.searchsorted(people, cohort.people) % folds
    groups = [np.flatnonzero(group_indices != fold) for fold in range(folds)]
    left_out = "that patient" if folds == len(people) else "that patient's tenth of the cohort"
    description = (
        f"From days {', '.join(f'{day:g}' for day in origins)}, every later scan of a patient was "
        f"forecast from the scans up to that day, with {left_out} left out of the population."
    )
    return _Design(
        cohort, groups, group_indices, rows, counts, scored, origins[origin], description
    )


def _split_last_scans(cohort: Cohort, hold_out: int, min_scans: int) -> _Design:
    if not 0 < hold_out <= min_scans - 2:
        raise InputError("--hold-out must be at least 1, and --min-scans at least 2 more than it.")
    rows = np.flatnonzero(cohort.counts + 1 >= min_scans)
    if len(np.unique(cohort.people[rows])) < MIN_PATIENTS:
        raise InputError(
            f"Only {len(rows)} tumors have {min_scans} or more scans. Lower --min-scans, or hold "
            "out fewer scans with --hold-out."
        )
    training = cohort.hide_scans(np.maximum(cohort.counts - hold_out, 0))
    description = (
        f"In each tumor with {min_scans} or more scans, the last {hold_out} were forecast from the "
        "earlier ones. No method saw the held-out scans of any tumor."
    )
    cases = training.counts[rows], np.arange(len(rows)), training.last_days[rows]
    return _Design(training, [rows], np.zeros(len(cohort), int), rows, *cases, description)


def _predict_two_stage(
    cohort: Cohort, design: _Design, cases: Cohort, models: Sequence[VolumeModel], alpha_beta: float
) -> dict[str, np.ndarray]:
    """Forecast from fits to single patients. `fit_to_all` sees all scans, so is no forecast."""
    starts = cases.volumes[:, :1]
    if not cohort.treated:
        return {
            f"least_squares_{m.name}": paper.fit_patients(m, cases).predicted * starts
            for m in models
        }
    model = Radiotherapy(alpha_beta=alpha_beta)
    fits = paper.fit_patients(model, design.training)
    priors = zip(
        *(estimate_prior(fits, design.training.counts, x) for x in design.groups), strict=True
    )
    prior = EmpiricalPrior(*(np.array(x)[design.group_indices[design.rows]] for x in priors))
    from_prior = predict_rows(model, np.exp(prior.log_mean), Course(*cases.courses))
    from_scans = paper.fit_patients(model, cases).predicted
    return {
        "map": paper.fit_patients(model, cases, prior).predicted * starts,
        # The starting scan alone has no likelihood to maximise.
        "maximum_likelihood": np.where(cases.counts[:, None] > 0, from_scans, from_prior) * starts,
        "prior": from_prior * starts,
        "fit_to_all": paper.fit_patients(model, cohort).predicted[design.rows] * starts,
    }

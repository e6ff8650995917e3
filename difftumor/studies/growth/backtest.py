"""Forecast each subject's later visits from its first three and the other subjects."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import softmax

from difftumor.core.arrays import replace_fields
from difftumor.core.fit import Fit, interval
from difftumor.core.hierarchy_problem import require_population
from difftumor.errors import InputError
from difftumor.methods.population.mixed_effects import fit_mixed_effects
from difftumor.methods.population.new_subjects import fit_new_subject, fit_new_subjects
from difftumor.studies.growth.problems import Cohort

KNOWN_VISITS = 3
BASELINES = ("last_value", "log_linear")
_DRAWS = 1024


def _find_targets(cohort: Cohort) -> pd.Series:
    """Whether each observation is forecast: it is uncensored, and after the known visits."""
    visits = cohort.observations.groupby("subject")["day"].rank(method="dense")
    return (visits > KNOWN_VISITS) & (cohort.observations["censoring"] == 0)


def require_later_visits(cohort: Cohort) -> None:
    if not _find_targets(cohort).any():
        name = cohort.source.table.name
        raise InputError(f"{name}: a back-test needs a subject with over {KNOWN_VISITS} visits.")


def forecast_subjects(
    cohort: Cohort,
    fits: Mapping[str, Fit],
    subject_scores: Mapping[str, np.ndarray],
    level: float,
    seed: int,
) -> tuple[pd.DataFrame, list[str]]:
    """The table of forecasts, and the failures of their fits.

    The method `default` weights each model by its predictive density of all but the hidden visits.
    """
    series = cohort.split_by_subject(cohort.observations.assign(is_target=_find_targets(cohort)))
    indices = [index for index, rows in enumerate(series) if rows["is_target"].any()]
    origins = [series[index]["day"].unique()[KNOWN_VISITS - 1] for index in indices]
    counts = [
        (series[index]["day"] <= day).sum() for index, day in zip(indices, origins, strict=True)
    ]
    subject_fits = {
        name: _fit_first_visits(fit, indices, counts, seed) for name, fit in fits.items()
    }
    score_rows = np.cumsum([len(rows) > 0 for rows in series]) - 1
    rng, tables, failures = np.random.default_rng(seed), [], []
    for number, (index, count) in enumerate(zip(indices, counts, strict=True)):
        rows, draws, log_weights = series[index], {}, []
        columns = np.flatnonzero(rows["is_target"])
        for name in fits:
            subject_fit = subject_fits[name][number]
            failures += [f"{name}, {cohort.subjects[index]}: {x}" for x in subject_fit.failures]
            draws[name] = subject_fit.predict(noise=True, count=_DRAWS, seed=seed + number)[
                :, columns
            ]
            scores = subject_scores.get(name, np.zeros(len(series)))
            others_score = scores.sum() - scores[score_rows[index]]
            log_weights.append(others_score + (subject_fit.log_evidence or 0))
        stacked = np.stack(list(draws.values()))
        choices = rng.choice(len(draws), stacked.shape[1], p=softmax(log_weights))
        draws = {"default": stacked[choices, np.arange(len(choices))], **draws}
        known, targets = rows[:count], rows[rows["is_target"]]
        line = np.polynomial.Polynomial.fit(known["day"], np.log(known["volume"]), 1)
        last_value = known["volume"][known["day"] == origins[number]].mean()
        forecasts = {name: (np.median(x, 0), *interval(x, level)) for name, x in draws.items()}
        for name, values in zip(BASELINES, (last_value, np.exp(line(targets["day"]))), strict=True):
            forecasts[name] = values, np.nan, np.nan
        for method, (predicted, lower, upper) in forecasts.items():
            table = {
                "subject": cohort.subjects[index],
                "method": method,
                "origin_day": origins[number],
            }
            table |= {"day": targets["day"], "observed": targets["volume"], "predicted": predicted}
            tables.append(pd.DataFrame(table | {"lower": lower, "upper": upper}))
    return pd.concat(tables), failures


def _fit_first_visits(fit: Fit, indices: list[int], counts: list[int], seed: int) -> list[Fit]:
    """Fit the first `counts` measurements of the subjects, each in the population without it."""
    problem = require_population(fit.problem, "run_growth")
    observed = np.array(problem.observed)[indices]
    observed[np.arange(observed.shape[1]) >= np.array(counts)[:, None]] = np.nan
    designs = [problem.design.get_subject_design(index) for index in indices]
    subjects = [problem.subjects[index] for index in indices]
    noises = problem.subject_noises
    noise = None if noises is None else [noises.get_row(index) for index in indices]
    fits = fit_new_subjects(fit, designs, list(observed), noise, leave_out=subjects, seed=seed)
    for number, index in enumerate(indices):
        if fits[number].converged or not fit.converged:
            continue
        # Importance weights cannot remove a subject that moves the population far.
        without = np.array(problem.observed)
        without[index] = np.nan
        refit = fit_mixed_effects(replace_fields(problem, observed=without), start=fit, seed=seed)
        if refit.converged:
            data = designs[number], observed[number], noise and noise[number]
            fits[number] = fit_new_subject(refit, *data, seed=seed)
    return fits


def score_forecasts(forecasts: pd.DataFrame) -> pd.DataFrame:
    """Each method's mean errors in size and in log size, and its intervals' coverage."""
    observed, predicted = forecasts["observed"], forecasts["predicted"]
    is_covered = observed.between(forecasts["lower"], forecasts["upper"]).astype(float)
    cases = {
        "mean_absolute_log_error": abs(np.log(predicted / observed)),
        "mean_absolute_error": (predicted - observed).abs(),
        "coverage": is_covered.where(forecasts["lower"].notna()),
    }
    groups = pd.DataFrame(cases).groupby(forecasts["method"].to_numpy(), sort=False)
    return groups.mean().assign(forecasts=groups.size()).rename_axis("method").reset_index()

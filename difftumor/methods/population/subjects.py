"""The subjects of a fitted population: their parameters, simulations and likelihoods."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, PRNGKeyArray, PyTree

from difftumor.core.arrays import replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import DEFAULT_LEVEL, Fit, as_matrix, interval
from difftumor.core.hierarchy_design import Labels
from difftumor.core.hierarchy_problem import PopulationProblem, require_population
from difftumor.core.model import Params
from difftumor.core.tracing import freeze_user_code
from difftumor.methods.population.centered import CenteredReference, can_center
from difftumor.methods.population.modes import find_subject_modes
from difftumor.methods.population.reference import Reference, emulate_model
from difftumor.methods.population.solves import SubjectSolver

_LOO_BIAS = 0.3  # of the sum of all subjects' log predictive densities


def get_subject_draws(fit: Fit) -> dict[str, np.ndarray]:
    """Each parameter that varies, for each of a population's `samples`: (draw, subject, ...)."""
    problem = require_population(fit.problem, "get_subject_draws")
    draws = batch_map(problem.remove_model().compute_subject_parameters, fit.samples)
    return {name: draws[name] for name in problem.hierarchy.varying_names}


def summarize_subjects(fit: Fit, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
    """The posterior mean, SD and interval of each subject's value of each parameter that varies."""
    problem, draws = require_population(fit.problem, "summarize_subjects"), get_subject_draws(fit)
    labels = [f"{n}{list(i) or ''}" for n, x in draws.items() for i in np.ndindex(x.shape[2:])]
    values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in draws.values()], -1)
    values = values.reshape(len(values), -1)
    varied = values if fit.draws else np.full((2, values.shape[1]), np.nan)
    lower, upper = interval(varied, level)
    columns = {
        "subject": [subject for subject in problem.subjects for _ in labels],
        "parameter": labels * len(problem.subjects),
        "estimate": values.mean(0),
        "sd": varied.std(0, ddof=1),
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(columns)


def simulate_subjects(
    fit: Fit, design: Any = None, *, noise: bool = True, count: int = 500, seed: int = 0
) -> PyTree:
    """Simulate new cohorts, shaped (draw, subject, ...), as for a visual predictive check.

    Each has one draw of the population's parameters, new random effects at all levels, and the
    covariates and the designs of the fitted subjects, or `design`.
    """
    problem = require_population(fit.problem, "simulate_subjects")
    design = problem.design if design is None else design
    if noise:
        problem.check_noise_applies_to(design)
    samples = {
        name: fit.samples[name][select_rows(fit, count)] for name in problem.population_names
    }
    keys = jax.random.split(jax.random.key(seed), count)
    return batch_map(_simulate_cohort, (keys, samples), problem, design, noise)


def _simulate_cohort(
    item: tuple[PRNGKeyArray, Params], problem: PopulationProblem, design: Any, noise: bool
) -> PyTree[Array]:
    key, params = item
    names = [name for name in problem.names if name not in params]
    key, *keys = jax.random.split(key, len(names) + 1)
    params = {**params, **{n: problem.priors[n].sample(keys[i]) for i, n in enumerate(names)}}
    return problem.simulate(key, params, design) if noise else problem.predict(params, design)


def select_rows(fit: Fit, count: int) -> np.ndarray:
    """Select `count` evenly spaced rows of `fit.samples`, with repeats if there are fewer."""
    available = len(next(iter(fit.samples.values())))
    return np.arange(count) * available // count


def separate_subjects(problem: PopulationProblem) -> PopulationProblem:
    """Give each subject its own unit at every level."""
    levels, subjects = problem.hierarchy.levels, problem.subjects
    design = replace_fields(
        problem.design,
        parents=(np.arange(len(subjects)),) * (len(levels) - 1),
        labels=Labels({level.name: subjects for level in levels}),
    )
    return replace_fields(problem, design=design)


def condition_on_groups(
    fit: Fit, problem: PopulationProblem, known: dict[str, np.ndarray], rows: np.ndarray
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return population draws with each subject's group effects, their median, and group masks."""
    samples, masks = fit.samples, {}
    params = {name: samples[name][rows] for name in problem.population_names}
    for level in problem.hierarchy.levels[1:]:
        if level.effects and (known[level.name] >= 0).any():
            params[level.effects_name] = samples[level.effects_name][rows][:, known[level.name]]
            masks[level.name] = known[level.name] >= 0
    return params, {name: np.median(x, 0, keepdims=True) for name, x in params.items()}, masks


@freeze_user_code()
def estimate_subject_log_likelihoods(fit: Fit) -> np.ndarray:
    """Estimate each subject's log likelihood, with its own effects integrated out.

    Returns:
        One row for each of `fit.samples`, given the effects of the subject's groups.
    """
    problem = require_population(fit.problem, "leave_one_out")
    units, known = np.arange(len(problem.subjects)), {}
    for level, parents in zip(problem.hierarchy.levels[1:], problem.design.parents, strict=True):
        known[level.name] = units = parents[units]
    # Resampled draws repeat.
    table = as_matrix({name: x for name, x in fit.samples.items() if name != "subject_effects"})
    _, rows, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
    solver = SubjectSolver(separate_subjects(problem))
    params, center, masks = condition_on_groups(fit, problem, known, rows)
    approximation = find_subject_modes(solver, center, masks)
    rng, subject_count = np.random.default_rng(0), len(problem.subjects)
    emulate_model(solver, approximation, params, rng)
    reference = Reference(solver, approximation, center, rng)
    # Noise in an estimate biases its reciprocal, so noisy subjects get more replicates.
    pilot = {name: x[rng.integers(len(x), size=256)] for name, x in params.items()}
    estimates = reference.estimate_log_likelihoods(pilot, np.full(subject_count, 4))
    if solver.can_emulate:
        solver.fit_emulator(pilot, estimates.coordinates, is_final=True)
    variances = estimates.variances.mean(0)
    reference = None
    if not solver.is_costly and can_center(solver, center):
        anchors = {name: values[:64] for name, values in pilot.items()}
        centered = CenteredReference(solver, approximation, center, anchors, 2048, rng, True)
        remaining = centered.estimate_log_likelihoods(pilot, np.full(subject_count, 2)).variances
        if centered.block_variances.mean() < _LOO_BIAS and remaining.mean() <= variances.mean():
            reference, variances = centered, remaining.mean(0)
    reference = reference or Reference(solver, approximation, center, rng, variances, MIN_ESS)
    counts = np.ceil(np.sqrt(variances) * np.sqrt(variances).sum() / _LOO_BIAS).clip(1, 64)
    counts = np.where(variances > 0.02, np.maximum(counts, 8), counts).astype(int)
    return reference.estimate_log_likelihoods(params, counts).log_likelihoods[inverse]

"""A population's posterior, by Laplace's method over its subjects and importance sampling."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from difftumor.core.arrays import are_equal
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit
from difftumor.core.hierarchy import format_subjects
from difftumor.core.hierarchy_problem import PopulationProblem, require_population
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods import particles
from difftumor.methods.entry import inference_method
from difftumor.methods.population.adaptation import select_systematically
from difftumor.methods.population.modes import find_population_mode, select_initial_position
from difftumor.methods.population.sampling import LARGE_WEIGHT, Batch, Sampler
from difftumor.methods.population.solves import SubjectSolver
from difftumor.methods.population.units import MAX_FAILED_FRACTION
from difftumor.methods.student import Proposal, compute_moments

_MAX_DIMENSION = 60
_DRAWS = 2048
_MIN_UNIT_ESS = 20
_MAX_SHARED_ERROR = 0.2  # in posterior SDs
_MAX_TAIL_SHAPE = 0.7


@inference_method
def fit_mixed_effects(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    min_ess: float = 600,
    max_solves: int = 2**15,
) -> Fit:
    """Posterior draws and the evidence of a population, in time proportional to its subjects.

    Laplace's method integrates out the random effects of the linearized model. That only proposes
    draws: importance weights from the full model correct them, so that the posterior is exact up to
    sampling error. `laplace_shift` is the largest correction of a mean, in posterior SDs. The
    estimates of the population's parameters are medians, since those of SDs are skewed.

    Args:
        problem: From `HierarchicalModel.build_problem`.
        start: A fit of the same parameters to similar data, where the search for the mode starts.
        min_ess: The target for the effective number of draws.
        max_solves: Per subject; sampling stops there.
    """
    problem = require_population(problem, "fit_mixed_effects")
    problem.require_gradients("fit_mixed_effects")
    solver, rng = SubjectSolver(problem), np.random.default_rng(seed)
    _validate_problem(problem, solver.problem.dimension)
    if start is None:
        position = select_initial_position(solver, rng)
    else:
        position = np.median(particles.get_start_positions(solver.problem, start), axis=0)
    approximation, position, curvature = find_population_mode(solver, position)
    sampler = Sampler(solver, approximation, Proposal.from_curvature(position, curvature), rng)
    batch = sampler.run(min_ess, max_solves * len(problem.subjects))

    weights = special.softmax(batch.log_weights)
    ess = 1 / np.sum(weights**2)
    rows = rng.permutation(select_systematically(weights * max(_DRAWS, int(ess)), rng))
    draws = dict(batch.params)
    for level, effects in zip(problem.hierarchy.levels, batch.estimates.effects, strict=True):
        draws[level.effects_name] = effects
    mean, covariance = compute_moments(batch.positions, weights)
    variance = 1 / ess + sum(sample.variance.sum() for sample in sampler.reference.samples)
    diagnostics = {
        "min_ess": ess,
        "pareto_k": particles.estimate_pareto_k(np.log(weights + 1e-300)),
        "min_subject_ess": min(sample.ess.min() for sample in sampler.reference.samples),
        "laplace_shift": np.max(abs(mean - sampler.laplace_mean) / np.diag(covariance) ** 0.5),
        "solves": solver.solve_count,
        **_compute_shrinkages(solver.problem, batch, weights),
    }
    fit = Fit.from_draws(
        problem,
        "mixed effects",
        {name: draws[name][None, rows] for name in problem.names},
        log_evidence=float(np.logaddexp.reduce(batch.log_weights)) if problem.is_proper else None,
        log_evidence_se=float(np.sqrt(variance)) if problem.is_proper else None,
        diagnostics={name: float(value) for name, value in diagnostics.items()},
        failures=_list_failures(sampler, diagnostics, weights.max()),
    )
    medians = {name: np.median(fit.samples[name], axis=0) for name in problem.population_names}
    return dataclasses.replace(fit, estimate=fit.estimate | medians)


def _validate_problem(problem: PopulationProblem, dimension: int) -> None:
    for level in problem.hierarchy.levels:
        prior = problem.priors.get(level.effects_name)
        expected = problem.model.parameters.get(level.effects_name)
        if expected and not are_equal(prior, expected.prior):
            raise InputError(f"fit_mixed_effects needs the default prior of {level.effects_name}.")
    if not dimension:
        raise InputError("All of the population's parameters are fixed. Give one a prior.")
    if dimension > _MAX_DIMENSION:
        raise InputError(
            f"fit_mixed_effects takes at most {_MAX_DIMENSION} population parameters; got "
            f'{dimension}. Use covariance="diagonal", fewer effects, or nuts.'
        )


def _compute_shrinkages(problem: PopulationProblem, batch: Batch, weights: Any) -> dict[str, float]:
    """For each effect, 1 − the SD of its posterior means over the SD of its posterior draws."""
    hierarchy, shrinkages, has_data = problem.hierarchy, {}, problem.measurement_counts > 0
    parts = (
        hierarchy.levels,
        batch.estimates.effects,
        batch.estimates.factors,
        [*problem.design.parents, None],
    )
    for level, effects, factors, parents in zip(*parts, strict=True):
        if level.effects and has_data.any():
            deviations = (
                effects[:, has_data] @ factors[:, 0, hierarchy.list_effect_indices(level)].mT
            )
            between = np.mean(np.tensordot(weights, deviations, 1) ** 2, 0)
            total = weights @ np.mean(deviations**2, 1)
            suffix = "" if level.name == "subject" else f" ({level.name})"
            labels = [f"shrinkage: {name}{suffix}" for name in hierarchy.list_effect_labels(level)]
            shrinkages |= dict(
                zip(labels, 1 - np.sqrt(between / np.fmax(total, 1e-300)), strict=True)
            )
        has_data = has_data if parents is None else np.bincount(parents, has_data) > 0
    return shrinkages


def _list_failures(
    sampler: Sampler, diagnostics: dict[str, Any], max_weight: float
) -> tuple[str, ...]:
    ess, shape, failures = diagnostics["min_ess"], diagnostics["pareto_k"], []
    if not ess >= MIN_ESS:
        failures.append(
            f"the draws are worth {ess:.0f} independent ones, under {MIN_ESS}; raise min_ess "
            "and max_solves, or use nuts"
        )
    if shape > _MAX_TAIL_SHAPE and max_weight > LARGE_WEIGHT:
        failures.append(f"a few draws carry the weight (Pareto k = {shape:.2f}); use nuts")
    if (error := sampler.estimate_shared_error()) > _MAX_SHARED_ERROR:
        failures.append(
            f"the integrals over the subjects may shift the estimates by {error:.1f} posterior "
            "SDs; use nuts"
        )
    if sampler.failed_fraction > MAX_FAILED_FRACTION:
        failures.append(
            f"a solve failed (NaN) in {sampler.failed_fraction:.0%} of the draws; bound the priors "
            "to where the model is finite"
        )
    labels = sampler.solver.problem.design.labels.by_level
    for (level, names), sample in zip(labels.items(), sampler.reference.samples, strict=True):
        checks = {
            f"the effects of {{}} have under {_MIN_UNIT_ESS} effective draws; use nuts": (
                sample.ess < _MIN_UNIT_ESS
            ),
            "solves failed (NaN) near the fit of {}; bound the priors to where the model is "
            "finite": sample.failed_fraction > MAX_FAILED_FRACTION,
        }
        for template, is_failed in checks.items():
            if units := [names[index] for index in np.flatnonzero(is_failed)]:
                failures.append(template.format(format_subjects(units, level)))
    return tuple(failures)

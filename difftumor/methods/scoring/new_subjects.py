"""New subjects, each under its own population, by importance sampling in one program."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import special

from difftumor.core.arrays import replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit
from difftumor.core.hierarchy_design import Stack
from difftumor.core.model import Params
from difftumor.methods.entry import inference_method
from difftumor.methods.scoring.population import validate_problem
from difftumor.methods.scoring.subject import Subject, SubjectProposal, draw_points

_MIN_ESS = 100
_BLOCK_SIZE, _MAX_BLOCK_COUNT = 1024, 512
_DRAW_MULTIPLES = (1, 16, 128)  # for the subjects whose ESS is too low
_RELAXATIONS = np.linspace(0.9, 0.3, 20)


@inference_method
def sample_new_subjects(
    fits: Sequence[Fit],
    designs: Sequence[Any],
    observed: np.ndarray,
    covariates: np.ndarray,
    *,
    draws: int = 1024,
    seed: int = 0,
) -> list[Fit]:
    """Like `fit_new_subjects`, for one level of effects and dependent noise, and much faster.

    Args:
        fits: The population of each subject, with equally many draws.
        designs: Of one shape.
        observed: Shaped (subject, measurement).
        covariates: Centered, shaped (subject, covariate), in the order of `Hierarchy.columns`.
        draws: A power of 2, from 1,024.
    """
    problem: Any = fits[0].problem
    validate_problem(problem)
    hierarchy = problem.hierarchy
    distinct = {id(fit): fit.samples for fit in fits}
    indices = np.array([list(distinct).index(id(fit)) for fit in fits])
    samples = {n: np.stack([x[n] for x in distinct.values()]) for n in problem.population_names}
    subject = problem.build_subject_problem(problem.subject_model, None, None, problem.noise)
    template = replace_fields(subject, priors={}, names=(), fixed=problem.fixed)
    stack, dimension = Stack.build(designs), len(hierarchy.list_effect_indices(hierarchy.levels[0]))
    shared = samples, stack.select_rows(0), template, template.model, hierarchy, subject.names
    pending, results = list(range(len(fits))), {}
    for multiple in _DRAW_MULTIPLES:
        points = draw_points(draws * multiple, dimension, seed).reshape(
            -1, _BLOCK_SIZE, dimension + 1
        )
        group_size = max(_MAX_BLOCK_COUNT // len(points), 1)
        for group in itertools.batched(pending, group_size, strict=False):
            rows = np.repeat(group, len(points))
            items = jax.tree.map(
                lambda x, i=rows: x[i], (indices, stack.rows, observed, covariates)
            )
            items = *items, np.tile(points, (len(group), 1, 1))
            weighted = batch_map(_sample_block, items, *shared, chunk=1)
            for row, index in enumerate(group):
                blocks = slice(row * len(points), (row + 1) * len(points))
                problem = replace_fields(subject, design=designs[index], observed=observed[index])
                params, log_weights = jax.tree.map(
                    lambda x, i=blocks: np.concatenate(x[i]), weighted
                )
                results[index] = _resample(problem, params, log_weights, draws)
        pending = [index for index in pending if not results[index].converged]
    return list(results.values())


def _resample(problem: Any, params: Params, log_weights: np.ndarray, count: int) -> Fit:
    weights = special.softmax(np.fmax(log_weights, -1e30))
    rows = np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) / count)
    ess = float(1 / np.sum(weights**2)) if np.isfinite(log_weights).any() else 0.0
    return Fit.from_draws(
        problem,
        "population prior",
        {name: values[None, rows] for name, values in params.items()},
        diagnostics={"min_ess": ess},
        failures=()
        if ess >= _MIN_ESS
        else (f"the draws are worth only {ess:.0f} independent ones",),
        is_posterior=False,
    )


def _sample_block(
    item: tuple,
    samples: Params,
    designs: Stack,
    template: Any,
    model: Any,
    hierarchy: Any,
    names: tuple[str, ...],
) -> tuple[Params, Array]:
    """Return draws, each with its own population, and their log weights."""
    index, design, observed, covariates, points = item
    problem = replace_fields(
        template, model=model, design=designs.assemble(design), observed=observed
    )
    samples = {name: values[index] for name, values in samples.items()}

    def build_subject(params: Params) -> Subject:
        return Subject.build(problem, hierarchy, {**template.fixed, **params}, covariates)

    typical = build_subject({name: values.mean(0) for name, values in samples.items()})

    def update_proposal(
        proposal: SubjectProposal, relaxation: Array
    ) -> tuple[SubjectProposal, Any]:
        linearization = typical.linearize(proposal, typical.solve_probes(proposal))
        filtered = typical.run_filter(linearization)
        return typical.update_proposal(proposal, filtered, relaxation), linearization

    proposal, steps = jax.lax.scan(update_proposal, typical.prior, jnp.asarray(_RELAXATIONS))

    def draw_once(row: Array, point: Array) -> tuple[Params, Array]:
        subject = build_subject({name: x[row % len(x)] for name, x in samples.items()})
        linearization = jax.tree.map(lambda values: values[-1], steps)
        if template.model.parameters.keys() - hierarchy.priors:  # The population moves the plane.
            linearization = subject.linearize(proposal, subject.solve_probes(proposal))
        draws = subject.draw_effects(subject.run_filter(linearization), point[None])
        params = subject.constrain(draws.values[0])
        return {name: params[name] for name in names}, subject.compute_log_weights(draws)[0]

    # Consecutive Sobol points, of the populations and of the effects, must not pair up.
    rows = np.random.default_rng(0).permutation(len(points))
    return jax.vmap(draw_once)(jnp.asarray(rows), points)

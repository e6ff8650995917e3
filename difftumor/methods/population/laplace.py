"""Laplace's method over the random effects, with linearized predictions and the exact noise.

Each subject's log likelihood is then quadratic in its coordinates, and the levels are integrated
out one after another, at a cost that is linear in the number of subjects. No model is solved here.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from difftumor.core.arrays import replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.hierarchy_effects import Hierarchy
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.core.model import Params
from difftumor.core.problem import Problem
from difftumor.core.trees import sum_leaves
from difftumor.methods.population.solves import Linearization

_CURVATURE_RATIOS = 0.15, 1.5
_PRECISION_UPDATES = 4  # for Student t effects
_SUBJECTS_PER_CHUNK, _MAX_CHUNK = 2048, 128


class Conditionals(NamedTuple):
    """The Gaussian approximation of all effects given the data, with one row per population.

    The lists have one entry per level. A unit's effects deviate from their means by
    whiteningᵀ (u − coupling · x), where u is standard normal and x is the deviation that the outer
    levels give its coordinates.

    Attributes:
        coordinates, effects: The means, of the subjects' coordinates and the standardized effects.
        factors: From effects to coordinates; (row, 1 or unit, coordinate, effect).
        log_likelihoods: Of the data in each outermost group, with its effects integrated out.
        distances: Each subject's squared distance from its linearization, in standard errors.
    """

    coordinates: Any
    effects: list[Any]
    factors: list[Any]
    whitenings: list[Any]
    couplings: list[Any]  # None for the outermost level
    log_likelihoods: Any
    distances: Any


class _Quadratic(NamedTuple):
    """value + gradient · x − x · curvature · x / 2, where x is the sum of the random effects."""

    value: Array
    gradient: Array
    curvature: Array


class _Conditional(NamedTuple):
    whitening: Array
    shift: Array
    coupling: Array


class Approximation(eqx.Module):
    """The Laplace approximation of a population's random effects, for any of its parameters.

    Attributes:
        problem: That of a `SubjectSolver`.
        known_units: By level, the units whose effects are not integrated out but are in `params`.
    """

    problem: PopulationProblem
    linearization: Linearization
    known_units: dict[str, Any]

    @property
    def _chunk(self) -> int:
        size = _SUBJECTS_PER_CHUNK >> (len(self.problem.subjects) - 1).bit_length()
        return min(max(size, 1), _MAX_CHUNK)

    def compute_log_densities(self, positions: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the log posterior density and the parameters at each of `positions`."""
        counts = self.problem.design.unit_counts
        return batch_map(_compute_log_density, positions, self, counts, chunk=self._chunk)

    def compute_conditionals(self, params: Params) -> Conditionals:
        """Approximate the effects under each row of `params`."""
        counts = self.problem.design.unit_counts
        return batch_map(_integrate, params, self, counts, chunk=self._chunk)


def _compute_log_density(
    position: Array, approximation: Approximation, unit_counts: tuple[int, ...]
) -> tuple[Array, Params]:
    problem = approximation.problem
    params = problem.constrain(position)
    log_likelihood = _integrate(params, approximation, unit_counts).log_likelihoods.sum()
    log_density = problem.log_prior_density(position) + log_likelihood
    return jnp.where(jnp.isfinite(log_density), log_density, -jnp.inf), params


def _integrate(
    params: Params, approximation: Approximation, unit_counts: tuple[int, ...]
) -> Conditionals:
    problem, linearization = approximation.problem, approximation.linearization
    hierarchy, df = problem.hierarchy, problem.hierarchy.degrees_of_freedom
    params = {**problem.fixed, **params}
    means = hierarchy.compute_means(params, problem.design.covariates)
    factors = []
    for level in hierarchy.levels:
        factor = hierarchy.compute_factor(level, params)[None]
        if (is_known := approximation.known_units.get(level.name)) is not None:
            means += is_known[:, None] * _multiply(factor, params[level.effects_name])
            factor *= ~is_known[:, None, None]
        # A level without effects gets one that moves nothing.
        factors.append(factor if level.effects else jnp.zeros((*factor.shape[:2], 1)))
    sites = problem.map_subjects(
        lambda subject, row, mean: _expand(subject, hierarchy, params, row, mean),
        linearization,
        means,
    )
    parents = problem.design.parents

    def pass_messages(precisions: list[Array]) -> Conditionals:
        quadratic, units = sites, []
        for index, count in enumerate(unit_counts):
            if index:
                quadratic = _sum_by_parent(quadratic, parents[index - 1], count)
            factor = jnp.broadcast_to(factors[index], (count, *factors[index].shape[1:]))
            conditional, quadratic = jax.vmap(_eliminate)(quadratic, factor, precisions[index])
            units.append(conditional)
        total, effects = jnp.zeros((unit_counts[-1], means.shape[1])), []
        for index, (whitening, shift, coupling) in reversed(list(enumerate(units))):
            if index < len(parents):
                total = total[parents[index]]
                shift -= _multiply(coupling, total)
            effects.insert(0, _multiply(whitening.mT, shift))
            total += _multiply(factors[index], effects[0])
        offsets = means + total - linearization.coordinates
        distances = jnp.sum(offsets * _multiply(sites.curvature, offsets), 1)
        whitenings, couplings = [x.whitening for x in units], [x.coupling for x in units[:-1]]
        parts = effects, factors, whitenings, [*couplings, None], quadratic.value, distances
        return Conditionals(means + total, *parts)

    precisions = [jnp.ones(count) for count in unit_counts]
    if df is None:
        return pass_messages(precisions)

    # A Student t is a normal with a random precision, which is set to its variational mean.
    def update_precisions(state: tuple[list[Array], Any], _: None) -> tuple[Any, None]:
        result, penalty = pass_messages(state[0]), 0.0
        for index, precision in enumerate(state[0]):
            if index:
                penalty = _sum_by_parent(penalty, parents[index - 1], unit_counts[index])
            penalty += (df * jnp.log(precision) - (df - 2) * precision) / 2
        precisions = [
            (df + mean.shape[1]) / (df - 2 + (mean**2).sum(1) + (whitening**2).sum((1, 2)))
            for mean, whitening in zip(result.effects, result.whitenings, strict=True)
        ]
        return (precisions, result._replace(log_likelihoods=result.log_likelihoods + penalty)), None

    state = precisions, jax.tree.map(jnp.zeros_like, jax.eval_shape(pass_messages, precisions))
    return lax.scan(update_precisions, state, length=_PRECISION_UPDATES)[0][1]


def _expand(
    subject: Problem,
    hierarchy: Hierarchy,
    params: Params,
    linearization: Linearization,
    mean: Array,
) -> _Quadratic:
    """Expand one subject's log likelihood to second order, and center the result on `mean`."""
    coordinates, predicted, jacobian, is_near_mode = linearization
    zero, observed = jnp.zeros_like(coordinates), subject.observed

    def evaluate(prediction_step: Array, parameter_step: Array, observed: PyTree) -> Array:
        moved = jax.tree.map(lambda f, j: f + jnp.sum(j * prediction_step, -1), predicted, jacobian)
        own = {**params, **hierarchy.constrain(coordinates + parameter_step)}
        local = replace_fields(subject, observed=observed)
        return sum_leaves(local.pointwise_log_likelihood(own, moved))

    value, gradient = jax.value_and_grad(lambda step: evaluate(step, step, observed))(zero)
    # The curvature at zero residuals is positive, like the Fisher information. For noise with heavy
    # tails it is too large, so near the mode it is scaled to the real one along a stiff direction.
    exact = observed
    if jax.tree.map(jnp.shape, predicted) == jax.tree.map(jnp.shape, observed):
        exact = jax.tree.map(lambda y, f: jnp.where(jnp.isnan(y), y, f), observed, predicted)
    curvature = -jax.hessian(evaluate)(zero, zero, exact)
    diagonal = jnp.diag(curvature)
    direction = jnp.sign(curvature[diagonal.argmax()]) * lax.rsqrt(diagonal + 1)
    real = -jax.jacfwd(jax.jacfwd(lambda t: evaluate(t * direction, zero, observed)))(0.0)
    ratio = real / jnp.sum(direction * _multiply(curvature, direction))
    curvature *= jnp.where(is_near_mode & jnp.isfinite(ratio), ratio.clip(*_CURVATURE_RATIOS), 1)
    # This part is zero unless the noise reads a parameter that is among the coordinates.
    direct = -jnp.diag(jax.hessian(evaluate, 1)(zero, zero, observed))
    # A floor limits the gain that the quadratic promises where the likelihood is not concave.
    curvature += jnp.diag(jnp.maximum(direct, abs(jax.grad(evaluate, 1)(zero, zero, observed))))
    if any(name in hierarchy.priors for _, name in subject.noise_names):
        # Less noise also shrinks the posterior's volume. Without that term the noise would go to 0.
        def compute_log_volume(step: Array) -> Array:
            information = np.eye(len(zero)) - jax.hessian(evaluate)(zero, step, exact)
            return -jnp.linalg.slogdet(information)[1] / 2

        gradient += jax.grad(compute_log_volume)(zero)
    is_finite = jnp.isfinite(gradient.sum() + curvature.sum())
    gradient, curvature = jnp.where(is_finite, gradient, 0), jnp.where(is_finite, curvature, 0)
    offset = mean - coordinates
    change = _multiply(curvature, offset)
    return _Quadratic(
        value + jnp.sum(offset * (gradient - change / 2)), gradient - change, curvature
    )


def _eliminate(
    site: _Quadratic, factor: Array, precision: Array
) -> tuple[_Conditional, _Quadratic]:
    """Integrate out one unit's effects, by Gaussian elimination on a small matrix."""
    count, indices = factor.shape[1], jnp.arange(factor.shape[1])
    coupling = jnp.sum(factor.T[:, :, None] * site.curvature, 1)
    information = _multiply(factor.T, coupling) + precision * np.eye(count)
    shift = _multiply(factor.T, site.gradient)
    matrix = jnp.hstack([information, np.eye(count), shift[:, None], coupling])

    def eliminate_row(matrix: Array, index: Array) -> tuple[Array, Array]:
        # A pivot is below the prior's precision only where the likelihood is not concave.
        scale = lax.rsqrt(jnp.maximum(matrix[index, index], precision))
        row = matrix[index] * scale
        return matrix - jnp.where(indices > index, row[:count], 0)[:, None] * row, row[count:]

    rows = lax.scan(eliminate_row, matrix, indices)[1]
    whitening, shift, coupling = rows[:, :count], rows[:, count], rows[:, count + 1 :]
    log_volume = jnp.log(jnp.diag(whitening) * jnp.sqrt(precision)).sum()
    return _Conditional(whitening, shift, coupling), _Quadratic(
        site.value + jnp.sum(shift**2) / 2 + log_volume,
        site.gradient - _multiply(coupling.T, shift),
        site.curvature - jnp.sum(coupling[:, :, None] * coupling[:, None], 0),
    )


def _multiply(matrix: Array, vectors: Array) -> Array:
    """Multiply small matrices by vectors, elementwise: XLA fuses that, unlike a matrix product."""
    return jnp.sum(matrix * vectors[..., None, :], -1)


def _sum_by_parent(tree: PyTree, parents: Array, count: int) -> PyTree:
    return jax.tree.map(lambda values: jax.ops.segment_sum(values, parents, count), tree)

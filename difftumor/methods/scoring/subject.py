"""One subject under given population parameters: its linearization and its exact likelihood.

The linearization is the plane that fits the model best over the subject's proposal. Repeating it
from its own result is iterated posterior linearization. Unlike a tangent plane, it allows for the
model's curvature where the subject's parameters are uncertain.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.linalg import helmert
from scipy.stats import qmc

from difftumor.core.hierarchy_effects import Hierarchy
from difftumor.core.model import Params
from difftumor.core.problem import Problem
from difftumor.methods.student import log_student, standard_draws

_PROPOSAL_DF = 5
_PRIOR_FRACTION = 0.25  # of the draws come from the population, in case the linearization errs
_NORMAL_DF = 1e4  # stands for a normal distribution


class SubjectProposal(NamedTuple):
    """The center of a subject's unconstrained parameters, and their lower Cholesky factor."""

    center: Any
    factor: Any

    def compute_log_density(self, values: Array, df: Any) -> Array:
        """Return the log density of a Student t at each row of `values`."""
        squares = jnp.sum(_multiply(_invert(self.factor), values - self.center) ** 2, -1)
        return log_student(squares, len(self.center), df) - jnp.log(jnp.diag(self.factor)).sum()


class Linearization(NamedTuple):
    """The standardized residuals as `residuals` − `slopes` @ (parameters − `center`).

    Attributes:
        misfit: What the plane misses, as the loadings of further standard normal errors.
        df: Of the noise.
    """

    center: Array
    residuals: Array
    slopes: Array
    misfit: Array
    log_sds: Array
    measurement_count: Array
    df: Any


class Filtered(NamedTuple):
    """The linearized subject, with its effects and errors taken as jointly Student t.

    Attributes:
        innovations, log_sds: Of each measurement given those before it; 0 where one is missing.
        scale: The ratio of the subject's apparent scale to the population's.
    """

    innovations: Array
    log_sds: Array
    df: Array  # The prior's, plus the number of measurements.
    scale: Array
    posterior: SubjectProposal

    def compute_information(self, d_innovations: Array, d_log_sds: Array) -> Array:
        """Return the Fisher information, from the Jacobians of `innovations` and `log_sds`."""
        d_means, d_total = d_innovations + self.innovations[:, None] * d_log_sds, d_log_sds.sum(0)
        normal = d_means.T @ d_means / self.scale**2 + 2 * d_log_sds.T @ d_log_sds
        return (self.df * normal - 2 * jnp.outer(d_total, d_total)) / (self.df + 2)


class Draws(NamedTuple):
    """Unconstrained parameters, the predictions there, and the log density of proposing them."""

    values: Array
    predicted: Array
    log_densities: Array


class Subject(NamedTuple):
    """A subject's Problem and its `prior`, a Student t, under the population's `params`."""

    problem: Problem
    hierarchy: Hierarchy
    params: Params
    prior: SubjectProposal

    @classmethod
    def build(
        cls, problem: Problem, hierarchy: Hierarchy, params: Params, covariates: Array
    ) -> Subject:
        level, df = hierarchy.levels[0], hierarchy.degrees_of_freedom or _NORMAL_DF
        indices = hierarchy.list_effect_indices(level)  # In this order the factor is triangular.
        center = hierarchy.compute_means(params, covariates[None])[0, indices]
        factor = hierarchy.compute_factor(level, params)[indices] * np.sqrt(1 - 2 / df)
        return cls(problem, hierarchy, params, SubjectProposal(center, factor))

    @property
    def _df(self) -> float:
        return self.hierarchy.degrees_of_freedom or _NORMAL_DF

    def constrain(self, values: Array) -> Params:
        order = np.argsort(self.hierarchy.list_effect_indices(self.hierarchy.levels[0]))
        return {**self.params, **self.hierarchy.constrain(values[order])}

    def _predict(self, values: Array) -> Array:
        return jax.vmap(lambda row: self.problem.predict(self.constrain(row)))(values)

    def initialize_proposal(self, proposal: SubjectProposal) -> SubjectProposal:
        """Return `proposal`, or one near the prior if its center is NaN."""
        initial, is_new = (
            self.prior._replace(factor=0.6 * self.prior.factor),
            jnp.isnan(proposal.center[0]),
        )
        return jax.tree.map(lambda a, b: jnp.where(is_new, a, b), initial, proposal)

    def solve_probes(self, proposal: SubjectProposal) -> Array:
        """Predict on both sides of the center of `proposal`, along each of its axes."""
        steps = np.sqrt(len(proposal.center)) * proposal.factor.T
        return self._predict(proposal.center + jnp.vstack([steps, -steps]))

    def linearize(self, proposal: SubjectProposal, probes: Array) -> Linearization:
        """Fit a plane to the standardized residuals of the `probes` of `proposal`."""
        size, params = len(proposal.center), self.constrain(proposal.center)

        def standardize(predicted: Array) -> tuple[Any, Any]:
            (leaf,) = self.problem.pair_leaves(params, predicted)
            distribution: Any = leaf.mask_missing()[0]
            return distribution.standardize(leaf.observed), distribution.df

        (residuals, log_sds, is_used), df = jax.vmap(standardize)(probes)
        residuals = residuals.reshape(2, size, -1)
        slopes = (residuals[1] - residuals[0]).T @ _invert(proposal.factor) / (2 * np.sqrt(size))
        misfit = residuals.mean(0).T @ helmert(size).T / np.sqrt(size)
        noise = log_sds.mean(0), is_used[0].sum(), _NORMAL_DF if df is None else df[0, 0]
        return Linearization(proposal.center, residuals.mean((0, 1)), slopes, misfit, *noise)

    def run_filter(self, linearization: Linearization) -> Filtered:
        """Condition the effects on one measurement after another."""
        center, residuals, slopes, misfit, log_sds, count, df = linearization
        errors, size = residuals - _multiply(slopes, self.prior.center - center), len(center)
        loadings = jnp.hstack([_multiply(self.prior.factor.T, slopes), misfit])

        def update(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple, tuple]:
            (mean, covariance), (error, loading) = state, row
            shared = _multiply(covariance, loading)
            error, variance = error - jnp.sum(loading * mean), 1 + jnp.sum(loading * shared)
            state = (
                mean + shared * error / variance,
                covariance - jnp.outer(shared, shared) / variance,
            )
            return state, (error / jnp.sqrt(variance), jnp.log(variance) / 2)

        state = jnp.zeros(2 * size - 1), jnp.eye(2 * size - 1)
        (mean, covariance), (innovations, log_gains) = jax.lax.scan(
            update, state, (errors, loadings)
        )
        total_df = df + count
        scale = jnp.sqrt((df + innovations @ innovations) / total_df)
        ridge = 100 * jnp.finfo(mean.dtype).eps * jnp.eye(size)
        root = scale * jnp.linalg.cholesky(covariance[:size, :size] + ridge)
        center = self.prior.center + _multiply(self.prior.factor, mean[:size])
        posterior = SubjectProposal(center, self.prior.factor @ root)
        return Filtered(innovations, log_sds + log_gains, total_df, scale, posterior)

    def update_proposal(
        self, proposal: SubjectProposal, filtered: Filtered, relaxation: Array
    ) -> SubjectProposal:
        """Move `proposal` towards the filter's posterior, or towards the prior if that failed."""
        target, units = filtered.posterior, self.hierarchy.levels[0].effects
        scales = jnp.hstack([self.hierarchy.get_unit_scale(name) for name in units])
        relaxation /= jnp.maximum(1, jnp.max(abs(target.center - proposal.center) / scales))
        moved = jax.tree.map(lambda old, new: old + relaxation * (new - old), proposal, target)
        is_finite = jnp.isfinite(moved.center.sum() + moved.factor.sum())
        retreat = SubjectProposal(
            0.9 * proposal.center + 0.1 * self.prior.center, proposal.factor / 2
        )
        return jax.tree.map(lambda a, b: jnp.where(is_finite, a, b), moved, retreat)

    def draw_effects(self, filtered: Filtered, points: Array) -> Draws:
        """Draw one row for each of `points`: a uniform number, then a standard Student t vector."""
        parts = filtered.posterior, self.prior._replace(factor=self.prior.factor * filtered.scale)
        near, wide = (part.center + _multiply(part.factor, points[:, 1:]) for part in parts)
        values = jnp.where(points[:, :1] < _PRIOR_FRACTION, wide, near)
        near, wide = (part.compute_log_density(values, _PROPOSAL_DF) for part in parts)
        log_densities = jnp.logaddexp(
            near + np.log1p(-_PRIOR_FRACTION), wide + np.log(_PRIOR_FRACTION)
        )
        predicted = self._predict(values)
        # A failed solve gets no weight, and values that keep gradients finite.
        is_finite = jnp.isfinite(predicted.sum(1) + log_densities)
        return Draws(
            jnp.where(is_finite[:, None], values, self.prior.center),
            jnp.where(is_finite[:, None], predicted, 1),
            jnp.where(is_finite, log_densities, jnp.inf),
        )

    def compute_log_weights(self, draws: Draws) -> Array:
        """Return the log importance weight of each of `draws`."""

        def compute_log_likelihood(values: Array, predicted: Array) -> Array:
            return self.problem.pointwise_log_likelihood(self.constrain(values), predicted).sum()

        log_weights = jax.vmap(compute_log_likelihood)(draws.values, draws.predicted)
        return (
            log_weights
            + self.prior.compute_log_density(draws.values, self._df)
            - draws.log_densities
        )

    def integrate(self, draws: Draws) -> Array:
        """Return the log likelihood, with the subject's effects integrated out."""
        return jax.nn.logsumexp(self.compute_log_weights(draws)) - np.log(len(draws.values))


@functools.lru_cache(maxsize=8)
def draw_points(count: int, dimension: int, seed: int) -> np.ndarray:
    """Return Sobol points for `Subject.draw_effects`. Each aligned block of them is even too."""
    cube = qmc.Sobol(dimension + 2, bits=52, rng=seed).random(count)
    return np.column_stack([cube[:, 0], standard_draws(cube[:, 1:], _PROPOSAL_DF)])


def _multiply(matrix: Array, vectors: Array) -> Array:
    return jnp.sum(matrix * vectors[..., None, :], -1)


def _invert(factor: Array) -> Array:
    """Invert a small lower triangular matrix, where a call to LAPACK would dominate."""
    rows = []
    for index, unit in enumerate(np.eye(len(factor))):
        known = sum(factor[index, column] * row for column, row in enumerate(rows))
        rows.append((unit - known) / factor[index, index])
    return jnp.stack(rows)

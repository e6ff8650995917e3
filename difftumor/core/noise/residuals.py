"""The joint distribution of measurements with dependent errors."""

import copy
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions.transforms import Transform
from scipy.stats import qmc

from difftumor.core.noise.kernels import Covariance, Kernel, solve_lower
from difftumor.errors import InputError

_SAMPLE_POINT_COUNT = 256  # Proposals for one draw of a series' censored values.
_MIN_TAIL_Z = -12.0  # The normal CDF does not underflow above it, in single precision either.


class DependentResiduals(dist.Distribution):
    """`transform(loc + errors)`, where the errors are jointly normal or Student t in each series.

    All measurements are one event. NaN marks a missing value, which is marginalized.
    """

    support: Any = dist.constraints.real  # pyright: ignore[reportIncompatibleMethodOverride]
    pytree_data_fields = ("loc", "covariance", "df", "transform", "limits")
    pytree_aux_fields = ("point_count",)

    def __init__(
        self,
        loc: Array,
        covariance: Covariance,
        df: Array | None,
        transform: Transform,
    ) -> None:
        self.loc, self.covariance, self.df = loc, covariance, df
        self.transform, self.point_count = transform, 0
        self.limits: tuple[Array, Array] | None = None
        super().__init__((), loc.shape, validate_args=False)

    def add_kernel(self, kernel: Kernel) -> Self:
        result = copy.copy(self)
        result.covariance = Covariance(self.covariance.scale, (*self.covariance.kernels, kernel))
        return result

    def add_limits(self, lower: Array, upper: Array, point_count: int) -> Self:
        result = copy.copy(self)
        result.limits, result.point_count = (lower, upper), point_count
        return result

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        events = jnp.reshape(value, (-1, *self.loc.shape))
        totals = jax.vmap(lambda event: self.compute_log_terms(event).sum())(events)
        return totals.reshape(jnp.shape(value)[: -self.loc.ndim])

    def compute_log_terms(self, observed: Array) -> Array:
        """Return one term per measurement, 0 if it is missing. Their sum is the log likelihood."""
        residuals, is_present, sides, log_jacobian = self._compute_residuals(observed)
        covariance = self.covariance
        is_measured = is_present & (sides == 0)
        innovations, log_sds = covariance.compute_innovations(
            jnp.where(is_measured, residuals, 0), is_measured
        )
        counts, squares = covariance.to_series(is_measured).astype(float), innovations**2
        earlier = (jnp.cumsum(x, 1) - x for x in (counts, squares))
        terms = self._score_innovations(innovations, *earlier) - log_sds
        if self.limits is not None:
            series = covariance.to_series((self.df, residuals, is_measured, sides))
            compute_tails = functools.partial(_compute_censored_terms, point_count=self.point_count)
            tails = jax.vmap(compute_tails)(covariance.build_matrices(is_present), *series)
            terms = jnp.where(counts, terms, tails)
        return jnp.where(is_present, covariance.from_series(terms) - log_jacobian, 0.0)

    def compute_leave_one_out_terms(self, observed: Array) -> Array:
        """Return log p(value | all other values) for each measurement, 0 if it is missing."""
        if self.limits is not None:

            def omit_value(index: Array) -> Array:
                series = self.covariance.to_series(observed).at[:, index].set(jnp.nan)
                terms = self.compute_log_terms(self.covariance.from_series(series))
                return self.covariance.to_series(terms).sum(1)

            terms = self.covariance.to_series(self.compute_log_terms(observed))
            others = jax.lax.map(omit_value, jnp.arange(terms.shape[1])).T
            return self.covariance.from_series(terms.sum(1, keepdims=True) - others)
        residuals, is_present, _, log_jacobian = self._compute_residuals(observed)
        precisions = jnp.linalg.inv(self.covariance.build_matrices(is_present))
        residuals, counts = self.covariance.to_series((residuals, is_present))
        weighted = jnp.sum(precisions * residuals[:, None], 2)
        diagonal = jnp.diagonal(precisions, axis1=1, axis2=2)
        innovations = weighted / jnp.sqrt(diagonal)
        other_squares = jnp.sum(weighted * residuals, 1, keepdims=True) - innovations**2
        other_counts = jnp.maximum(counts.sum(1, keepdims=True) - 1, 0)
        terms = self._score_innovations(innovations, other_counts, other_squares)
        terms = self.covariance.from_series(terms + jnp.log(diagonal) / 2)
        return jnp.where(is_present, terms - log_jacobian, 0.0)

    def whiten(self, observed: Array) -> tuple[Array, Array]:
        """Return each residual standardized given the earlier ones, and the log of that SD.

        Both are on the scale before `transform`, and 0 where a value is missing.
        """
        if self.limits is not None:
            raise NotImplementedError("Censored values have no residuals.")
        innovations = self.covariance.compute_innovations(*self._compute_residuals(observed)[:2])
        return jax.tree.map(self.covariance.from_series, innovations)

    def standardize(self, observed: Array) -> tuple[Array, Array, Array]:
        """Like `whiten` on the scale of `observed`, to first order; and the mask of present values.

        A censored value is taken to lie at its limit.
        """
        residuals, is_present, _, log_jacobian = self._compute_residuals(observed)
        innovations = self.covariance.compute_innovations(residuals, is_present)
        innovations, log_sds = jax.tree.map(self.covariance.from_series, innovations)
        return innovations, jnp.where(is_present, log_sds + log_jacobian, 0), is_present

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def sample_once(key: PRNGKeyArray) -> Array:
            zeros, is_new = jnp.zeros_like(self.loc), jnp.ones(self.loc.shape, bool)
            errors = _sample_errors(key, self.covariance, self.df, zeros, ~is_new, is_new, None)
            return self._add_errors(errors)

        samples = jax.vmap(sample_once)(jax.random.split(key, int(np.prod(sample_shape))))
        return samples.reshape(self.shape(sample_shape))

    def sample_conditional(
        self, key: PRNGKeyArray, earlier: DependentResiduals, observed: Array
    ) -> Array:
        """Draw further measurements of the series whose `earlier` values were `observed`.

        They share the correlated part of the errors; the independent part is new. Errors that are
        correlated in space only are new as a whole.
        """
        axes = {kernel.axis for kernel in self.covariance.kernels if kernel.is_temporal}
        if not axes:
            return self.sample(key)
        axis, shapes = min(axes), (earlier.loc.shape, self.loc.shape)
        if len({(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}) > 1:
            raise InputError(
                f"Predictions of shape {shapes[1]} cannot continue the observed series, of shape "
                f"{shapes[0]}: only the length of axis {axis} may differ."
            )
        residuals, is_present, sides, _ = earlier._compute_residuals(observed)
        zeros = jnp.zeros_like(self.loc)
        covariance, df, residuals, is_present, is_new, sides = jax.tree.map(
            lambda *parts: jnp.concatenate(parts, axis),
            (earlier.covariance, earlier.df, residuals, is_present, is_present & False, sides),
            (self.covariance, self.df, zeros, zeros != 0, zeros == 0, zeros),
        )
        sides = None if self.limits is None else sides
        errors = _sample_errors(key, covariance, df, residuals, is_present, is_new, sides)
        return self._add_errors(jax.lax.slice_in_dim(errors, shapes[0][axis], None, axis=axis))

    def _add_errors(self, errors: Array) -> Array:
        values = jnp.asarray(self.transform(self.loc + errors))
        return values if self.limits is None else jnp.clip(values, *self.limits)

    def _compute_residuals(self, observed: Array) -> tuple[Array, Array, Array, Array]:
        """Return the residuals, the present mask, the censored sides and the log Jacobians.

        A side is −1 or 1 for a value censored below or above, whose residual is that of the limit.
        """
        is_present, sides = ~jnp.isnan(observed), jnp.zeros_like(self.loc)
        if self.limits is not None:
            lower, upper = self.limits
            sides = sides + (observed >= upper) - (observed <= lower)
            observed = jnp.clip(observed, lower, upper)
        observed = jnp.where(is_present, observed, 1.0)
        values = self.transform.inv(observed)
        log_jacobian = jnp.where(sides, 0, self.transform.log_abs_det_jacobian(values, observed))
        return jnp.where(is_present, values - self.loc, 0.0), is_present, sides, log_jacobian

    def _score_innovations(self, innovations: Array, counts: Array, squares: Array) -> Array:
        """Return the log density given the `counts` and summed `squares` of other innovations."""
        if self.df is None:
            return jax.scipy.stats.norm.logpdf(innovations)
        df = self.covariance.to_series(self.df)[:, :1]
        # A table over the counts is shared by a batch, where lgamma of each count would dominate.
        log_gammas = special.gammaln((df + np.arange(innovations.shape[1] + 1)) / 2)
        log_norms = jnp.take_along_axis(jnp.diff(log_gammas), counts.astype(int), 1, mode="clip")
        log_kernels = (df + counts + 1) * jnp.log1p(innovations**2 / (df + squares))
        return log_norms - (jnp.log(np.pi * (df + squares)) + log_kernels) / 2


def _sample_errors(
    key: PRNGKeyArray,
    covariance: Covariance,
    df: Array | None,
    residuals: Array,
    is_present: Array,
    is_new: Array,
    sides: Array | None,
) -> Array:
    """Draw the errors where `is_new`, given the `residuals` before them, where `is_present`."""

    def sample_series(key: PRNGKeyArray, matrix: Array, series: tuple) -> Array:
        df, residuals, is_present, is_new, sides = series
        draw_key, scale_key, point_key, choice_key = jax.random.split(key, 4)
        is_censored = jnp.zeros_like(is_new) if sides is None else sides != 0
        order = jnp.argsort(2 * is_new + is_censored)
        factor = jnp.linalg.cholesky(matrix[order][:, order])
        is_measured, residuals = (is_present & ~is_censored)[order], residuals[order]
        innovations = jnp.where(is_measured, solve_lower(factor, residuals), 0)
        if sides is not None:  # Sampling-importance-resampling of the censored values.
            scales, shape = 1.0, (len(order), _SAMPLE_POINT_COUNT)
            if df is not None:
                chi_squares = jax.random.chisquare(scale_key, df[0] + is_measured.sum(), shape[1:])
                scales = jnp.sqrt((df[0] + innovations @ innovations) / chi_squares)
            points = jax.random.uniform(point_key, shape, minval=1e-12)
            paths, log_weights = _simulate_tails(factor, residuals, sides[order], points, scales)
            index = jax.random.categorical(choice_key, log_weights.sum(0))
            innovations = jnp.where(is_present[order], paths[:, index], 0)
        draws = _sample_innovations(draw_key, df, innovations, is_present.sum(), is_new[order])
        return (factor @ jnp.where(is_new[order], draws, innovations))[jnp.argsort(order)]

    # A failed solve or a NaN time makes its own draw NaN, and not the whole series.
    is_finite = jnp.isfinite(sum(jax.tree.leaves(covariance)))
    matrices = covariance.build_matrices(is_present | (is_new & is_finite))
    series = covariance.to_series((df, residuals, is_present, is_new, sides))
    errors = jax.vmap(sample_series)(jax.random.split(key, len(matrices)), matrices, series)
    return jnp.where(is_finite, covariance.from_series(errors), jnp.nan)


def _sample_innovations(
    key: PRNGKeyArray, df: Array | None, earlier: Array, earlier_count: Array, is_new: Array
) -> Array:
    """Draw the innovations of one series that follow the `earlier` ones."""
    if df is None:
        return jax.random.normal(key, is_new.shape)
    # Each is Student t given those before it. Bailey's (1994) polar form needs no rejection loop.
    radii, angles = jax.random.uniform(key, (2, *is_new.shape))
    dfs = df[0] + earlier_count + jnp.cumsum(is_new) - is_new
    ratios = is_new * jnp.sqrt(jnp.expm1(-2 * jnp.log1p(-radii) / dfs)) * jnp.cos(np.pi * angles)
    growth = jnp.cumprod(1 + ratios**2) / (1 + ratios**2)
    return ratios * jnp.sqrt((df[0] + earlier @ earlier) * growth)


def _compute_censored_terms(
    matrix: Array,
    df: Array | None,
    residuals: Array,
    is_measured: Array,
    sides: Array,
    point_count: int,
) -> Array:
    """Return the chain-rule terms of one series' censored values, given its measured ones."""
    order = jnp.argsort(sides != 0)
    factor = jnp.linalg.cholesky(matrix[order][:, order])
    points = qmc.Sobol(len(order) + 1, scramble=False).random(point_count).T + 0.5 / point_count
    # The censored values take the first Sobol dimensions, whatever else is present.
    tail_points = jnp.roll(points[1:], jnp.sum(sides == 0), 0)
    scales = 1.0
    if df is not None:  # Quantiles of the series' scale, by the Wilson–Hilferty formula.
        innovations = jnp.where(is_measured[order], solve_lower(factor, residuals[order]), 0)
        total_df = df[0] + is_measured.sum()
        root = 1 - 2 / (9 * total_df) + special.ndtri(points[0]) * jnp.sqrt(2 / (9 * total_df))
        chi_squares = total_df * jnp.maximum(root, 0.01) ** 3
        scales = jnp.sqrt((df[0] + innovations @ innovations) / chi_squares)
    log_weights = _simulate_tails(factor, residuals[order], sides[order], tail_points, scales)[1]
    totals = special.logsumexp(jnp.cumsum(log_weights, 0), 1) - np.log(point_count)
    return jnp.diff(totals, prepend=0.0)[jnp.argsort(order)]


def _simulate_tails(
    factor: Array, residuals: Array, sides: Array, points: Array, scales: Any
) -> tuple[Array, Array]:
    """Run the GHK simulator: return innovations and log weights, shaped (measurement, point).

    A censored value has its tail probability as weight, and the quantile of that tail at `points`
    as innovation. At each point the innovations have the standard deviation `scales`.
    """

    def step(paths: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        index, row, residual, side, point = inputs
        z = (residual - row @ paths) / row[index]
        bound = -side * z / scales
        clipped = jnp.maximum(bound, _MIN_TAIL_Z)
        tail = -side * scales * (special.ndtri(point * special.ndtr(clipped)) + bound - clipped)
        log_weights = jnp.where(side, special.log_ndtr(bound), 0)
        return paths.at[index].set(jnp.where(side, tail, z)), log_weights

    inputs = jnp.arange(len(factor)), factor, residuals, sides, points
    return jax.lax.scan(step, jnp.zeros(points.shape), inputs)

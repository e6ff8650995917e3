"""The covariance of dependent errors. Each array here has one entry per measurement."""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difftumor.errors import InputError

MAX_DENSE_SIZE = 4096  # measurements in one covariance matrix


class Kernel(eqx.Module):
    """The covariance function of a Gaussian process along one `axis` of the observations."""

    coordinates: tuple[Array, ...]
    axis: int = eqx.field(static=True)
    is_temporal: bool = eqx.field(static=True)

    @abc.abstractmethod
    def compute_covariance(self, other: Self) -> Array:
        """Return the covariance of each entry with the same entry of `other`."""

    @property
    @abc.abstractmethod
    def is_markov(self) -> bool:
        """Whether the process has a scalar state along one coordinate."""


class ExponentialKernel(Kernel):
    """An Ornstein–Uhlenbeck process that holds a `fraction` of the variance of the errors."""

    scale: Array
    fraction: Array

    def compute_covariance(self, other: Any) -> Array:
        pairs = zip(self.coordinates, other.coordinates, strict=True)
        distance = jnp.sqrt(sum((first - second) ** 2 for first, second in pairs))
        # The independent part keeps a covariance matrix positive definite at repeated times.
        fraction = (self.fraction + other.fraction) / 2 * (1 - 100 * jnp.finfo(distance.dtype).eps)
        return fraction * jnp.exp(-2 * distance / (self.scale + other.scale))

    @property
    def is_markov(self) -> bool:
        return len(self.coordinates) == 1


class WalkKernel(Kernel):
    """Brownian motion plus integrated Brownian motion, in both directions from time 0."""

    sd: Array | None
    rate_sd: Array | None

    def compute_covariance(self, other: Any) -> Array:
        (first,), (second,) = self.coordinates, other.coordinates
        shorter = jnp.where(first * second < 0, 0, jnp.minimum(abs(first), abs(second)))
        longer = jnp.maximum(abs(first), abs(second))
        total = jnp.zeros_like(shorter)
        if self.sd is not None:
            total += self.sd * other.sd * shorter
        if self.rate_sd is not None:
            total += self.rate_sd * other.rate_sd * shorter**2 * (3 * longer - shorter) / 6
        return total

    @property
    def is_markov(self) -> bool:
        return self.rate_sd is None


class Covariance(eqx.Module):
    """Errors with standard deviation `scale`, correlated by the exponential kernels, plus walks.

    A series is a set of measurements that differ only along the axes of the kernels. Different
    series are independent.
    """

    scale: Array
    kernels: tuple[Kernel, ...] = ()

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted({kernel.axis for kernel in self.kernels}))

    def to_series(self, tree: Any) -> Any:
        """Reshape each array from the shape of the observations to (series, measurement)."""
        size = math.prod(self.scale.shape[axis] for axis in self.axes)
        last_axes = range(-len(self.axes), 0)
        return jax.tree.map(lambda x: jnp.moveaxis(x, self.axes, last_axes).reshape(-1, size), tree)

    def from_series(self, values: Array) -> Array:
        """Invert `to_series`."""
        last_axes = range(-len(self.axes), 0)
        shape = jnp.moveaxis(self.scale, self.axes, last_axes).shape
        return jnp.moveaxis(values.reshape(shape), last_axes, self.axes)

    def build_matrices(self, is_present: Array) -> Array:
        """Return the covariance matrix of each series, with the identity for missing values."""
        series, is_present = self._mask_series(is_present)
        if (size := is_present.shape[1]) > MAX_DENSE_SIZE:
            raise InputError(
                f"The noise joins {size} measurements in one covariance matrix, and the limit is "
                f"{MAX_DENSE_SIZE}. Average the data over bins, or correlate along one axis only."
            )
        indices = np.unravel_index(np.arange(size), [self.scale.shape[a] for a in self.axes])
        is_same = {axis: x[:, None] == x for axis, x in zip(self.axes, indices, strict=True)}
        rows = jax.tree.map(lambda x: x[:, :, None], series)
        columns = jax.tree.map(lambda x: x[:, None, :], series)
        correlations: dict[int, Any] = dict(is_same)
        walks = 0.0
        for row, column in zip(rows.kernels, columns.kernels, strict=True):
            values = row.compute_covariance(column)
            if isinstance(row, WalkKernel):
                walks += math.prod([is_same[a] for a in self.axes if a != row.axis], start=values)
            else:
                previous = correlations[row.axis]
                values = values if previous is is_same[row.axis] else previous * values
                correlations[row.axis] = jnp.where(is_same[row.axis], 1.0, values)
        matrices = math.prod(correlations.values(), start=rows.scale * columns.scale) + walks
        return jnp.where(is_present[:, :, None] & is_present[:, None, :], matrices, np.eye(size))

    def compute_innovations(self, residuals: Array, is_present: Array) -> tuple[Array, Array]:
        """Return each residual standardized given those before it, and the log of that SD.

        Both are shaped (series, measurement), and are 0 where a value is missing.
        """
        if len(self.kernels) == 1 and self.kernels[0].is_markov:
            return self._run_kalman_filter(self.to_series(residuals), is_present)
        factors = jnp.linalg.cholesky(self.build_matrices(is_present))
        innovations = solve_lower(factors, self.to_series(residuals))
        return innovations, jnp.log(jnp.diagonal(factors, axis1=1, axis2=2))

    def _mask_series(self, is_present: Array) -> tuple[Self, Array]:
        """Replace the settings of missing values, which may be NaN, and reshape to series."""
        masked = jax.tree.map(lambda x: jnp.where(is_present, x, 1.0), self)
        return self.to_series((masked, is_present))

    def _run_kalman_filter(self, residuals: Array, is_present: Array) -> tuple[Array, Array]:
        series, is_present = self._mask_series(is_present)
        order = jnp.argsort(jnp.where(is_present, series.kernels[0].coordinates[0], jnp.inf))
        series, residuals, is_present = jax.tree.map(
            lambda x: jnp.take_along_axis(x, order, 1).T, (series, residuals, is_present)
        )
        (kernel,), scale = series.kernels, series.scale
        variance = kernel.compute_covariance(kernel)
        lagged = kernel.compute_covariance(jax.tree.map(lambda x: jnp.roll(x, 1, 0), kernel))
        lagged = jnp.where(is_present, lagged, 0.0).at[0].set(0.0)
        transition = lagged / jnp.roll(jnp.where(variance > 0, variance, 1.0), 1, 0)
        is_walk = isinstance(kernel, WalkKernel)
        loading = jnp.ones_like(scale) if is_walk else scale
        white_variance = scale**2 if is_walk else scale**2 * (1 - variance)

        def update(state: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple, tuple]:
            residual, transition, step_variance, loading, white_variance = inputs
            mean, variance = transition * state[0], transition**2 * state[1] + step_variance
            error, total = residual - loading * mean, loading**2 * variance + white_variance
            state = mean + variance * loading * error / total, variance * white_variance / total
            return state, (error, total)

        inputs = residuals, transition, variance - transition * lagged, loading, white_variance
        zeros = jnp.zeros_like(residuals[0])
        errors, totals = jax.lax.scan(update, (zeros, zeros), inputs)[1]
        innovations, log_sds = (
            jnp.take_along_axis(jnp.where(is_present, x, 0.0).T, jnp.argsort(order), 1)
            for x in (errors / jnp.sqrt(totals), jnp.log(totals) / 2)
        )
        return innovations, log_sds


def solve_lower(factors: Array, vectors: Array) -> Array:
    """Solve a batch of lower triangular systems."""
    return jax.scipy.linalg.solve_triangular(factors, vectors[..., None], lower=True)[..., 0]

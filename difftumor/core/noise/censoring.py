"""Censoring of any noise model at a lower or an upper limit.

NumPyro's censored distributions do not serve: their samples are not censored, and their log
probability is clipped in the tail, where its gradient vanishes.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special
from jaxtyping import Array, ArrayLike

from difftumor.core.model import Params
from difftumor.core.noise.base import (
    NoiseWrapper,
    Setting,
    has_location_and_scale,
    list_layers,
    split_transform,
)
from difftumor.core.noise.independent import LogStudentT, StudentT
from difftumor.core.noise.residuals import DependentResiduals
from difftumor.errors import InputError


class Censored(NoiseWrapper):
    """`noise` with limits of quantitation: of a value at or beyond a limit, only that fact counts.

    Simulated values are clipped to the limits. To flag single measurements, pass an array of
    limits that is infinite for the others. With dependent errors, the joint probability of a
    series' censored values is integrated on `point_count` Sobol points, a power of 2.
    """

    lower: Setting = -np.inf
    upper: Setting = np.inf
    point_count: int = eqx.field(default=256, static=True, kw_only=True)

    def __check_init__(self) -> None:
        limits = self.lower, self.upper
        if any(isinstance(limit, dist.Distribution) for limit in limits):
            raise InputError("The limits of Censored must be known values, not priors.")
        is_concrete = all(isinstance(x, int | float | list | np.ndarray) for x in limits)
        if is_concrete and np.any(np.greater_equal(*limits)):  # pyright: ignore
            raise InputError(f"Censored needs lower < upper; got {self.lower}, {self.upper}.")
        core = list_layers(self)[-1]
        if isinstance(core, StudentT | LogStudentT) and isinstance(core.df, dist.Distribution):
            raise InputError("Censored Student t noise has no gradient in df. Give df a value.")

    def __call__(self, params: Params, predicted: Any) -> dist.Distribution:
        distribution = self.noise(params, predicted)
        lower, upper = self.setting("lower", params), self.setting("upper", params)
        if isinstance(distribution, DependentResiduals):
            return distribution.add_limits(lower, upper, self.point_count)
        return _Clipped(distribution, lower, upper)


def log_tail_probability(
    distribution: dist.Distribution, limit: ArrayLike, upper: ArrayLike = False
) -> Array:
    """Return log P(value ≤ `limit`), or log P(value ≥ `limit`) where `upper`."""
    base, transform = split_transform(distribution)
    limit = jnp.asarray(transform.inv(limit), float)
    if has_location_and_scale(base):
        z = jnp.where(upper, -1, 1) * (limit - base.loc) / base.scale
        if isinstance(base, dist.Normal):
            return special.log_ndtr(z)
        # The incomplete beta function has an infinite derivative at z = 0.
        is_central = jnp.abs(z) < 1e-3
        square = jnp.where(is_central, 1.0, z**2)
        tail = special.betainc(base.df / 2, 0.5, base.df / (base.df + square)) / 2
        central = 0.5 + z * jnp.exp(dist.StudentT(base.df).log_prob(0.0))
        return jnp.log(jnp.where(is_central, central, jnp.where(z < 0, tail, 1 - tail)))
    if isinstance(base, dist.Gamma):
        arguments = jnp.asarray(base.concentration), jnp.asarray(base.rate) * limit
        return jnp.log(
            jnp.where(upper, special.gammaincc(*arguments), special.gammainc(*arguments))
        )
    if base.is_discrete:
        limit = jnp.where(upper, jnp.ceil(limit) - 1, jnp.floor(limit))
    probability = base.cdf(limit)
    return jnp.log(jnp.where(upper, 1 - probability, probability))


class _Clipped(dist.Distribution):
    """The distribution of `clip(value, lower, upper)`, which has point masses at the limits."""

    pytree_data_fields = ("base", "lower", "upper")

    def __init__(self, base: dist.Distribution, lower: Array, upper: Array) -> None:
        self.base, self.lower, self.upper = base, lower, upper
        shape = jnp.broadcast_shapes(base.shape(), lower.shape, upper.shape)
        super().__init__(shape, validate_args=False)

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.support

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        values = self.base.expand(self.batch_shape).sample(key, sample_shape)
        return jnp.clip(jnp.asarray(values, float), self.lower, self.upper)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        is_above = value >= self.upper
        is_censored = is_above | (value <= self.lower)
        limit = jnp.where(is_above, self.upper, self.lower)

        point = jnp.where(is_censored, limit, value)
        # Where the tail is unused it is evaluated at the center, where its gradient is finite.
        base, transform = split_transform(self.base)
        center = jax.lax.stop_gradient(
            transform(base.loc) if has_location_and_scale(base) else base.mean
        )
        tail = log_tail_probability(self.base, jnp.where(is_censored, point, center), is_above)
        return jnp.where(is_censored, tail, self.base.log_prob(point))

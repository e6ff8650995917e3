"""Validation of priors, and the transforms between their supports and unitless positions."""

from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import special, stats
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints, transforms

from difftumor.core.model import get_support_bounds, is_improper
from difftumor.core.trees import TreeLayout
from difftumor.errors import InputError

_TRUNCATED_TYPES = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)
_TAIL_START = 4.0  # In SDs. NumPyro's truncated normal loses precision, then underflows, past it.
_NEWTON_STEPS = 6


def validate_prior(name: str, prior: Any) -> Any:
    """Return a prior or fixed value in a form that is safe to compute with, or raise InputError."""
    if isinstance(prior, dist.Delta):
        prior = prior.v
    if isinstance(prior, Distribution) and prior.is_discrete:
        raise InputError(
            f"The prior of {name} is discrete. Give it a continuous one, or fix it at "
            "each value in turn and compare the fits by `plausibilities`."
        )
    leaves = jax.tree.leaves(prior)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return prior
    if any(np.isnan(leaf).any() for leaf in leaves if isinstance(leaf, float | np.ndarray | Array)):
        raise InputError(f"The prior or fixed value of {name} contains NaN.")
    if not isinstance(prior, Distribution):
        return prior
    lower, upper = get_support_bounds(prior)
    if lower is not None and upper is not None and np.any(np.greater_equal(lower, upper)):
        raise InputError(
            f"The prior of {name} has lower bound {lower} and upper bound {upper}. Give the "
            "smaller one first, or give one number to fix the parameter."
        )
    if any(map(_is_truncated, jax.tree.leaves(prior, _is_truncated))):
        prior = jax.tree.map(_stabilize_truncation, prior, is_leaf=_is_truncated)
    if any(bound is not None and np.isinf(bound).any() for bound in get_support_bounds(prior)):
        raise InputError(f"The prior of {name} has an infinite bound. Give it a proper prior.")
    return prior


def expand_prior(name: str, prior: Any, like: Any) -> tuple[Any, TreeLayout | None]:
    """Give a validated prior or fixed value the shape of `like`, and return that one's layout.

    If `like` is a pytree, the shape is that of its vector. If it is an array, it has no layout.
    """
    layout = None if eqx.is_array_like(like) else TreeLayout.build(name, like)
    shape = np.shape(like) if layout is None else (layout.size,)
    if not isinstance(prior, Distribution):
        if layout is not None and not eqx.is_array_like(prior):
            layout = TreeLayout.build(name, prior, layout)  # It keeps the value's constants.
            return layout.flatten(prior), layout
        prior = jnp.asarray(prior, float)
    given_shape = prior.shape() if isinstance(prior, Distribution) else prior.shape
    if given_shape == shape:
        return prior, layout
    if given_shape:
        raise InputError(
            f"The prior or fixed value of {name} must be scalar or have shape {shape}, to match "
            f"its `like`; got {given_shape}."
        )
    return prior.expand(shape) if isinstance(prior, Distribution) else jnp.full(
        shape, prior
    ), layout


def find_supported_values(prior: Distribution, values: np.ndarray) -> np.ndarray:
    """Mark the `values` that are finite, and within or on the bounds of `prior`."""
    lower, upper = get_support_bounds(prior)
    is_supported = np.isfinite(values) & (values >= np.asarray(-np.inf if lower is None else lower))
    return is_supported & (values <= np.asarray(np.inf if upper is None else upper))


def is_unbounded(prior: Distribution) -> bool:
    """Whether each value of `prior` can be any real number."""
    return getattr(prior.support, "base_constraint", prior.support) == constraints.real


def build_transform(prior: Distribution) -> Any:
    """Build the bijection from positions to the support of `prior`.

    A change of the parameter's unit leaves positions unchanged, or shifts them all alike.
    """
    if is_unbounded(prior):
        return transforms.AffineTransform(*_compute_location_and_scale(prior))
    return dist.biject_to(prior.support)


def _compute_location_and_scale(prior: Any) -> tuple[Any, Any]:
    if isinstance(prior, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
        return _compute_location_and_scale(prior.base_dist)
    if hasattr(prior, "loc") and hasattr(prior, "scale"):
        return prior.loc, prior.scale
    if hasattr(prior, "loc") and hasattr(prior, "scale_tril"):
        return prior.loc, jnp.linalg.norm(prior.scale_tril, axis=-1)
    if is_improper(prior):
        return 0.0, 1.0
    # Quantiles exist for every prior, unlike moments.
    draws = prior.sample(jax.random.key(0), (32,))
    low, median, high = jnp.quantile(draws, jnp.array([0.16, 0.5, 0.84]), axis=0)
    return median, (high - low) / 2


def _is_truncated(node: Any) -> bool:
    return isinstance(node, _TRUNCATED_TYPES)


def _stabilize_truncation(prior: Any) -> Any:
    """Drop infinite bounds, and compute a normal distribution's far tail in log space."""
    if not _is_truncated(prior):
        return prior
    base, low, high = (
        prior.base_dist,
        getattr(prior, "low", -np.inf),
        getattr(prior, "high", np.inf),
    )
    bounds = [None if np.isinf(bound).all() else bound for bound in (low, high)]
    distance = np.maximum(np.subtract(low, base.loc), np.subtract(base.loc, high))
    if isinstance(base, dist.Normal) and np.any(distance / np.asarray(base.scale) > _TAIL_START):
        return _NormalTail(base.loc, base.scale, *bounds)
    if np.isinf(low).all() or np.isinf(high).all():
        return dist.TruncatedDistribution(base, *bounds)
    return prior


class _NormalTail(Distribution):
    """A truncated normal distribution that is exact at any distance from `loc`."""

    pytree_data_fields = ("loc", "scale", "low", "high")

    def __init__(self, loc: Any, scale: Any, low: Any, high: Any) -> None:
        self.loc, self.scale, self.low, self.high = loc, scale, low, high
        super().__init__(np.broadcast_shapes(*map(np.shape, (loc, scale, low, high))))

    @property
    def support(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        if self.low is None:
            return constraints.less_than(self.high)
        if self.high is None:
            return constraints.greater_than(self.low)
        return constraints.interval(self.low, self.high)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return stats.norm.logpdf(value, self.loc, self.scale) - self._reflect_to_lower_tail()[2]

    def icdf(self, q: Any) -> Array:
        sign, log_cdf_low, log_mass = self._reflect_to_lower_tail()
        target = jnp.logaddexp(log_cdf_low, jnp.log(jnp.where(sign > 0, q, 1 - q)) + log_mass)
        z = jnp.where(target > -30, special.ndtri(jnp.exp(target)), -jnp.sqrt(-2 * target))
        for _ in range(_NEWTON_STEPS):
            log_cdf = special.log_ndtr(z)
            z -= (log_cdf - target) * jnp.exp(log_cdf - stats.norm.logpdf(z))
        return jnp.clip(self.loc + sign * self.scale * z, self.low, self.high)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape = sample_shape + self.batch_shape
        return self.icdf(
            jax.random.uniform(key, shape, minval=jnp.finfo(jnp.result_type(float)).tiny)
        )

    def _reflect_to_lower_tail(self) -> tuple[Array, Array, Array]:
        """Return the reflection's sign, then the log CDF at the lower bound and the log mass."""
        low = -jnp.inf if self.low is None else (self.low - self.loc) / self.scale
        high = jnp.inf if self.high is None else (self.high - self.loc) / self.scale
        sign = jnp.where(low > 0, -1.0, 1.0)
        log_cdf_low = special.log_ndtr(jnp.minimum(sign * low, sign * high))
        log_cdf_high = special.log_ndtr(jnp.maximum(sign * low, sign * high))
        return sign, log_cdf_low, log_cdf_high + jnp.log(-jnp.expm1(log_cdf_low - log_cdf_high))

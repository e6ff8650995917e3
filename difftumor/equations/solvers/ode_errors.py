"""The error norm of an ODE step. It has no absolute tolerance, so units do not matter.

All functions take augmented states: the state, and then its sensitivities.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

# Below this fraction of its maximum so far, a decaying component no longer limits the step.
DECAY_FLOOR = 1e-20
# A component that grows from 0 as a high power of time has no small relative error at any step
# size. Its error counts once it has reached this fraction of the largest component.
_ONSET_FLOOR = 1e-30
_TIME_ULPS = 1000
_STATE_ULPS = 100
_MAX_ROUNDING_ULPS = 1e4  # of a component's maximum
_SENSITIVITY_TOLERANCE_FACTOR = 10
# A sensitivity that is 0 by cancellation consists of rounding errors of the state.
_SENSITIVITY_FLOOR = 1e-4


def build_probe_vector(size: int) -> Array:
    """Fixed entries of irregular sign and size, which no linear combination is likely to cancel."""
    indices = np.arange(size)
    return jnp.asarray((-1) ** indices * (1 + np.cos(indices**2) / 2), float)


def estimate_rounding_errors(
    compute_increment: Callable[[Array], Array], y: Array, maxima: Array, tolerance: float
) -> Array:
    """How far rounding of `y` moves an Euler increment. No step size reduces an error below it.

    It matters for a component that settles at 0 as a difference of large terms.
    """
    eps = float(jnp.finfo(y.dtype).eps)
    change = jax.jvp(compute_increment, (y,), (y * build_probe_vector(len(y)),))[1]
    limit = min(_MAX_ROUNDING_ULPS * eps, tolerance) * maxima
    return jnp.minimum(_STATE_ULPS * eps * jnp.where(jnp.isfinite(change), abs(change), 0), limit)


def compute_tolerances(
    y: Array, y_next: Array, maxima: Array, tolerance: float, decay_floor: Array
) -> Array:
    """The error that each component of the state may have in a step from `y` to `y_next`."""
    onset_floor = _ONSET_FLOOR * maxima.max()
    floor = jnp.where(jnp.abs(y_next) <= jnp.abs(y), decay_floor * maxima, 0)
    floor = jnp.where(maxima <= onset_floor, onset_floor, floor)
    magnitude = jnp.maximum(jnp.abs(y), jnp.abs(y_next)) + floor
    return tolerance * magnitude + jnp.finfo(y.dtype).tiny ** 0.9


def compute_error_ratio(
    state: list[Array],
    candidate: list[Array],
    errors: list[Array],
    maxima: list[Array],
    tolerance: float,
    decay_floor: Array,
    onset_weights: Array,
    rounding_errors: Array,
) -> Array:
    """The largest ratio of an error to its tolerance; infinite if the state is not finite.

    Args:
        maxima: The largest magnitudes so far.
        onset_weights: Time over step size for components that were 0 at the last event, else 0.
            A source that switches on cannot be located more exactly than time is resolved.
    """
    y, y_next, precision = state[0], candidate[0], jnp.finfo(state[0].dtype)
    allowed = compute_tolerances(y, y_next, maxima[0], tolerance, decay_floor) + rounding_errors
    time_errors = _TIME_ULPS * precision.eps * onset_weights
    ratios = jnp.abs(errors[0]) / (allowed + time_errors * jnp.abs(y_next - y))
    ratio = jnp.where(jnp.isfinite(ratios) & jnp.isfinite(y_next), ratios, jnp.inf).max()
    for value, error, maximum in zip(candidate[1:], errors[1:], maxima[1:], strict=True):
        shape = (-1,) + (1,) * (value.ndim - 1)
        floor = _SENSITIVITY_FLOOR * jnp.abs(y_next).reshape(shape) + _ONSET_FLOOR * maximum.max(0)
        magnitude = jnp.maximum(jnp.abs(value), maximum) + floor
        relative = _SENSITIVITY_TOLERANCE_FACTOR * tolerance + time_errors.reshape(shape)
        ratios = jnp.abs(error) / (relative * magnitude + precision.tiny**0.9)
        # A sensitivity that is NaN stays so, and does not fail the solve.
        ratio = jnp.maximum(ratio, jnp.where(jnp.isnan(ratios), 0, ratios).max())
    return ratio

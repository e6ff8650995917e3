"""The design of an ODE: observation times, and doses as boluses or infusions."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from difftumor.errors import InputError


class DosingRegimen(eqx.Module):
    """When an ODE is observed and dosed. Times may be in any order, and may repeat.

    An observation comes before the doses at its time, and simultaneous doses apply in the given
    order. All numbers are pytree leaves: they can be traced, batched and differentiated.

    Args:
        dose_amounts: One for all doses, or one per dose along the first axis. Further axes
            broadcast against an array-valued compartment.
        compartment: The state that receives the doses, or one name per dose. It is optional if
            the model has one state or overrides `apply_dose`.
        dose_durations: One for all doses, or one per dose. A positive duration makes the dose an
            infusion at the rate amount / duration; 0 is a bolus.
        initial_time: The time of the initial state. No observation or dose may precede it.
    """

    observation_times: Any
    dose_times: Any
    dose_amounts: Any
    dose_durations: Any
    initial_time: Any
    compartment_indices: Any  # of each dose, in `compartments`
    compartments: tuple[str | None, ...] = eqx.field(static=True)

    def __init__(
        self,
        observation_times: Any,
        dose_times: Any = (),
        dose_amounts: Any = None,
        compartment: str | Sequence[str] | None = None,
        *,
        dose_durations: Any = None,
        initial_time: Any = 0.0,
    ) -> None:
        self.observation_times = _convert_array("observation_times", observation_times, 1)
        self.dose_times = _convert_array("dose_times", dose_times, 1)
        self.initial_time = _convert_array("initial_time", initial_time, 0)
        dose_count = len(self.dose_times)
        if not len(self.observation_times):
            raise InputError("observation_times is empty. Give at least one time.")
        if dose_count and dose_amounts is None:
            raise InputError(f"dose_amounts is missing for the {dose_count} dose_times.")
        if not dose_count and np.size(dose_amounts) and dose_amounts is not None:
            raise InputError("dose_amounts is given, but dose_times is empty.")
        amounts = _convert_array("dose_amounts", () if dose_amounts is None else dose_amounts)
        self.dose_amounts = _broadcast_to_doses("dose_amounts", amounts, dose_count)
        self.dose_durations = None
        if dose_durations is not None and dose_count:
            durations = _convert_array("dose_durations", dose_durations, 0, 1)
            self.dose_durations = _broadcast_to_doses("dose_durations", durations, dose_count)
        names = _broadcast_to_doses("compartment", np.asarray(compartment, object), dose_count)
        self.compartments = tuple(sorted(set(names), key=str))
        self.compartment_indices = np.array([self.compartments.index(n) for n in names], np.int32)
        self._validate_times()

    def _validate_times(self) -> None:
        """Reject concrete invalid times. Traced ones give `Status.invalid_times`."""
        for name in ("observation_times", "dose_times"):
            times = getattr(self, name)
            is_concrete = not _is_traced((times, self.initial_time))
            if is_concrete and np.any(times < self.initial_time):
                raise InputError(
                    f"{name} has the time {times.min():g}, which precedes initial_time="
                    f"{self.initial_time:g}. Pass an earlier initial_time to DosingRegimen."
                )
        if isinstance(self.dose_durations, np.ndarray) and np.any(self.dose_durations < 0):
            raise InputError(f"dose_durations must be >= 0; got {self.dose_durations.min():g}.")

    @property
    def event_times(self) -> Array:
        """The times of the observations, of the doses, and of the ends of infusions, if any."""
        ends = [] if self.dose_durations is None else [self.dose_times + self.dose_durations]
        return jnp.concatenate([self.observation_times, self.dose_times, *ends])

    @property
    def has_valid_times(self) -> Bool[Array, ""]:
        """Whether all times are finite and from `initial_time` on, and no duration is negative."""
        elapsed = self.event_times - self.initial_time
        is_valid = jnp.all(jnp.isfinite(elapsed) & (elapsed >= 0))
        if self.dose_durations is None:
            return is_valid
        return is_valid & jnp.all(self.dose_durations >= 0)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _convert_array(name: str, value: Any, *allowed_ndims: int) -> Any:
    """Convert to floats. Concrete values become NumPy arrays, which can be validated in `jit`."""
    try:
        array = jnp.asarray(value, float) if _is_traced(value) else np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numeric; got {type(value).__name__}: {error}") from None
    if allowed_ndims and array.ndim not in allowed_ndims:
        expected = " or ".join(("a scalar", "a 1-D array")[ndim] for ndim in allowed_ndims)
        raise InputError(f"{name} must be {expected}; got shape {array.shape}.")
    if isinstance(array, np.ndarray) and not np.isfinite(array).all():
        raise InputError(f"{name} must be finite; got {array[~np.isfinite(array)][0]}.")
    return array


def _broadcast_to_doses(name: str, values: Any, dose_count: int) -> Any:
    if values.ndim == 0:
        return values[None].repeat(dose_count)
    if len(values) != dose_count:
        raise InputError(f"{name} has {len(values)} entries, but dose_times has {dose_count}.")
    return values

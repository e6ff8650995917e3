"""The designs that a PDE runs on."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike

from difftumor.core.model import Params
from difftumor.equations.solution import Status
from difftumor.equations.solvers.elasticity import build_body
from difftumor.equations.solvers.grid import ImageGrid
from difftumor.equations.solvers.strain import ClampedBody
from difftumor.errors import InputError

type Images = dict[str, Array]


class AbstractSpatialDesign(eqx.Module):
    """A design for any PDE. A subclass can add effects of its own, such as a treatment's."""

    grid: ImageGrid

    @abc.abstractmethod
    def to_spatial_design(self, model: Any) -> SpatialDesign:
        """The domain, initial state and times for `model`."""

    def apply_jump(self, model: Any, params: Params, state: Images, amount: Array) -> Images:
        """The species that change at a jump, with their new values."""
        return model.apply_jump(params, state, amount)

    def compute_exposures(
        self, model: Any, params: Params, t: Array, interval_start: Array
    ) -> dict[str, Array]:
        """For each species that the design removes, the integral of the loss rate up to `t`.

        The rate is the same in all voxels, and may change abruptly only at the `jump_times`.
        """
        return {}

    def check_state(self, state: Array, status: Status) -> Status:
        """Update `status` with what the design forbids in a state, shaped (species, cells)."""
        return status

    def measure_state(self, state: Images) -> Any:
        """The default observable: the integral of all species."""
        return sum(map(self.integrate, state.values()))

    def integrate(self, image: ArrayLike) -> Array:
        """The integral of an image over the domain."""
        return self.grid.integrate(self.grid.to_field(image))


class SpatialDesign(AbstractSpatialDesign):
    """The domain, initial state and times of a PDE. All but `spacing` may be traced.

    Args:
        mask: True in the domain; 1-D, 2-D or 3-D.
        initial_state: The image or number for each species at time 0; others start at 0. For one
            species, the image alone. Values outside the mask are ignored.
        spacing: The voxel size, one number or one per axis.
        observation_times: From 0 on, in any order. An observation precedes that moment's jump.
        tissue: An image that multiplies all transport. Nothing enters or leaves a voxel of 0.
        jump_times: When the model's `apply_jump` changes the state.
        jump_amounts: Its `amount`: one number, or a row per jump.
        mechanics: Whether to prepare for `solve_elasticity`, which needs a concrete mask. True
            factorises the problem if the grid is small enough; "iterative" never does.
    """

    elasticity: ClampedBody | None
    initial_state: Images | Array
    observation_times: Array
    tissue: Array | None
    jump_times: Array
    jump_amounts: Array

    def __init__(
        self,
        mask: ArrayLike | ImageGrid,
        initial_state: Mapping[str, ArrayLike] | ArrayLike,
        spacing: float | Sequence[float],
        observation_times: ArrayLike | Sequence[float],
        *,
        tissue: ArrayLike | None = None,
        jump_times: ArrayLike | Sequence[float] = (),
        jump_amounts: ArrayLike | Sequence[float] = 1.0,
        mechanics: bool | Literal["iterative"] = False,
    ) -> None:
        self.grid = mask if isinstance(mask, ImageGrid) else ImageGrid(mask, spacing)
        self.elasticity = build_body(self.grid, mechanics)
        if isinstance(initial_state, Mapping):
            self.initial_state = {
                name: self._convert_image(f"initial_state[{name!r}]", image)
                for name, image in initial_state.items()
            }
        else:
            self.initial_state = self._convert_image("initial_state", initial_state)
        self.tissue = None if tissue is None else self._convert_image("tissue", tissue, 0.0)
        self.observation_times = _convert_times("observation_times", observation_times)
        if not self.observation_times.size:
            raise InputError("observation_times is empty. Give at least one time.")
        self.jump_times = _convert_times("jump_times", jump_times)
        amounts, jump_count = jnp.array(jump_amounts, float), len(self.jump_times)
        if amounts.ndim and len(amounts) != jump_count:
            raise InputError(f"jump_amounts has {len(amounts)} rows; expected {jump_count}.")
        self.jump_amounts = amounts if amounts.ndim else jnp.full(jump_count, amounts)

    @property
    def mask(self) -> Array:
        """True in the domain."""
        return self.grid.to_image(self.grid.inside) > 0

    @property
    def spacing(self) -> tuple[float, ...]:
        """The voxel size along each axis."""
        return self.grid.spacing

    def to_spatial_design(self, model: Any) -> SpatialDesign:
        return self

    def _convert_image(self, name: str, image: Any, minimum: float = -np.inf) -> Array:
        shape = self.grid.image_shape
        if np.shape(image) not in ((), shape):
            raise InputError(f"{name} has shape {np.shape(image)}, but the mask has {shape}.")
        image = self.grid.to_image(self.grid.to_field(image))
        if not isinstance(image, Tracer) and not np.all(np.isfinite(image) & (image >= minimum)):
            raise InputError(f"{name} has a value that is NaN, infinite or below {minimum:g}.")
        return image


def convert_rising_times(name: str, times: Any) -> Array:
    """Convert report times, which must rise from 0 or later; `name` is used in the error."""
    times = jnp.array(list(times) if isinstance(times, range) else times, float, ndmin=1)
    if not isinstance(times, Tracer):
        values = np.asarray(times)
        if not (values.size and values[0] >= 0 and np.all(np.diff([*values, np.inf]) > 0)):
            raise InputError(f"{name} must rise from 0 or later; these do not: {values.tolist()}.")
    return times


def _convert_times(name: str, times: Any) -> Array:
    times = jnp.array(times, float, ndmin=1)
    is_valid = isinstance(times, Tracer) or np.all(np.isfinite(times) & (np.asarray(times) >= 0))
    if times.ndim != 1 or not is_valid:
        raise InputError(f"{name} must be a vector of finite times from 0 on; got {times}.")
    return times

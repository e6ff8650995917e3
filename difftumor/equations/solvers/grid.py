"""A masked Cartesian grid in any dimension."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from difftumor.core.runtime import active_devices, configure_once, free_memory
from difftumor.errors import InputError

type Field = Float[Array, " cells"]
type Padded = Float[Array, " padded_cells"]

# XLA splits a field of this size among threads, at a third of the speed unless it divides evenly.
_THREADED_CELLS = 2**16
_MIN_CROPPED_CELLS, _CROP_UNIT = 2**12, 8
_EVEN_SPLIT = {1: (96,), 2: (12, 8), 3: (3, 4, 8)}


class Grid(eqx.Module):
    """The cells of an image that lie inside a mask.

    A field is a flat vector over the mask's bounding box, with an outside layer before each
    axis. Every neighbour is then a contiguous slice, which compiles to vector instructions. The
    face between a cell and its next neighbour along an axis is stored with the cell.

    Args:
        mask: True inside the domain.
        spacing: Cell size, one number or one per axis.
        window: The part of the image to hold; by default the mask's bounding box.
    """

    inside: Field
    open_faces: tuple[Field, ...]
    spacing: tuple[float, ...] = eqx.field(static=True)
    image_shape: tuple[int, ...] = eqx.field(static=True)
    box: tuple[tuple[int, int], ...] = eqx.field(static=True)

    def __init__(
        self, mask: ArrayLike, spacing: float | Sequence[float], *, window: Sequence[slice] = ()
    ) -> None:
        configure_once()
        mask = _validate_mask(mask)
        self.spacing = _validate_spacing(spacing, mask.ndim)
        self.image_shape = mask.shape
        window = tuple(window) or bounding_box(mask)
        self.box = tuple((part.start, part.stop) for part in window)
        inside = np.pad(mask[window], self._layers)
        self.inside = jnp.asarray(inside.ravel(), float)
        self.open_faces = tuple(
            jnp.asarray((inside & np.roll(inside, -1, axis)).ravel(), float)
            for axis in range(mask.ndim)
        )

    @property
    def ndim(self) -> int:
        return len(self.box)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a field is flattened from."""
        least = [stop - start + 1 for start, stop in self.box]
        if math.prod(least) < _THREADED_CELLS:
            return tuple(least)
        return tuple(n + -n % unit for n, unit in zip(least, _EVEN_SPLIT[self.ndim], strict=True))

    @property
    def strides(self) -> tuple[int, ...]:
        """How far apart neighbours along each axis lie in a field."""
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim))

    @property
    def laplacian_radius(self) -> float:
        """A bound on the size of the Laplacian's eigenvalues."""
        return sum(4 / step**2 for step in self.spacing)

    def to_field(self, image: ArrayLike) -> Field:
        """An image as a field, zero outside the mask."""
        if np.shape(image) != self.image_shape:
            raise InputError(f"The image has shape {np.shape(image)}, the mask {self.image_shape}.")
        if isinstance(image, Array):
            # The barrier keeps reverse mode from fusing other work into a pad of the whole image.
            values = jnp.pad(lax.optimization_barrier(image[self.window]), self._layers)
        else:
            values = np.pad(np.asarray(image)[self.window], self._layers)
        values = jnp.asarray(values.ravel(), float)
        return jnp.where(self.inside > 0, values, 0.0)

    def to_image(self, field: Field) -> Array:
        """A field as an image."""
        values = field.reshape(self.shape)[
            *(slice(1, 1 + stop - start) for start, stop in self.box)
        ]
        margins = [(a, size - b) for (a, b), size in zip(self.box, self.image_shape, strict=True)]
        return jnp.pad(values, margins)

    def integrate(self, field: Field) -> Float[Array, ""]:
        """The integral of a field that is zero outside the mask."""
        return field.sum() * math.prod(self.spacing)

    def pad(self, field: Field) -> Padded:
        """A field with room to look at neighbours through `get_shifted`."""
        # `jnp.pad`, or fusing the padding into a stencil, costs a bounds check for every cell.
        halo = jnp.zeros(2 * self.halo_width, field.dtype)
        return lax.optimization_barrier(jnp.concatenate([halo, field, halo]))

    def get_shifted(self, padded: Padded, offset: int, margin: int = 0) -> Field:
        """For each cell, the value `offset` places on: a sum of `strides`, each at most once.

        `margin` adds that many places at both ends, up to `halo_width`.
        """
        start = (padded.size - self.inside.size) // 2 + offset
        return padded[start - margin : start + self.inside.size + margin]

    @property
    def halo_width(self) -> int:
        """At least the distance to any neighbour, in whole vector registers for each thread."""
        unit = 8 if self.inside.size < _THREADED_CELLS else _EVEN_SPLIT[1][0] // 2
        return unit * math.ceil(self.strides[0] / unit)

    @property
    def window(self) -> tuple[slice, ...]:
        return tuple(slice(*ends) for ends in self.box)

    @property
    def _layers(self) -> list[tuple[int, int]]:
        """The outside layers before and after each axis."""
        return [
            (1, n - 1 - stop + start) for n, (start, stop) in zip(self.shape, self.box, strict=True)
        ]


@jax.custom_jvp
def compute_max_norm(values: Array) -> Array:
    """The largest magnitude. As integers, which vectorise, NaN is the largest of all."""
    bits = lax.bitcast_convert_type(abs(values), f"int{8 * values.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.max(), values.dtype)


@compute_max_norm.defjvp
def _differentiate_max_norm(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, norm = primals[0], compute_max_norm(primals[0])
    signs = jnp.where(abs(values) == norm, jnp.sign(values), 0)
    return norm, jnp.vdot(signs, tangents[0]) / jnp.maximum(abs(signs).sum(), 1)


def bounding_box(mask: np.ndarray, margin: ArrayLike = 0) -> tuple[slice, ...]:
    """The slices that hold all of a mask, and `margin` cells more where the image has them."""
    window = []
    for axis, extra in enumerate(np.broadcast_to(margin, mask.ndim).tolist()):
        (at,) = mask.any(tuple(other for other in range(mask.ndim) if other != axis)).nonzero()
        stop = min(int(at[-1]) + 1 + extra, mask.shape[axis])
        window.append(slice(max(int(at[0]) - extra, 0), stop))
    return tuple(window)


def radius_of(size: np.ndarray, dimensions: int) -> np.ndarray:
    """Of the disc with this area, or the ball with this volume."""
    return (size / (np.pi if dimensions == 2 else 4 * np.pi / 3)) ** (1 / dimensions)


def require_memory(
    shape: Sequence[int], fields: float, remedy: str = "Use larger voxels or a smaller domain."
) -> None:
    """Refuse a computation that holds more `fields` of this shape at once than fit in memory."""
    needed = math.prod(shape) * fields * jnp.result_type(float).itemsize
    devices = active_devices()
    free = free_memory() * (len(devices) if devices[0].platform == "cpu" else 1)
    if needed > free:
        raise InputError(
            f"A grid of {' × '.join(map(str, shape))} cells needs about {needed / 2**30:,.1f} GB "
            f"of memory, and {free / 2**30:,.1f} GB are free. {remedy}"
        )


class ImageGrid(Grid):
    """A Grid without outside layers, so that an uncropped field is just its flattened image.

    Closed faces part the rows. The mask may be traced. A large, concrete one is cropped to its
    bounding box, rounded up to a few sizes, unless `tight` is False.
    """

    def __init__(
        self, mask: ArrayLike, spacing: float | Sequence[float], tight: bool = True
    ) -> None:
        configure_once()
        self.image_shape = shape = np.shape(mask)
        if not 1 <= len(shape) <= 3:
            raise InputError(f"mask must have 1, 2 or 3 dimensions; got shape {shape}.")
        self.spacing = _validate_spacing(spacing, len(shape))
        self.box = tuple((0, size) for size in shape)
        if not isinstance(mask, Tracer):
            mask = _validate_mask(mask)
            if tight and mask.size >= _MIN_CROPPED_CELLS:
                self.box = tuple(map(_round_up_range, bounding_box(mask), shape, strict=True))
        xp: Any = jnp if isinstance(mask, Tracer) else np
        inside = xp.asarray(mask, bool)[self.window]
        self.inside = jnp.asarray(inside.ravel(), float)
        self.open_faces = tuple(
            jnp.asarray((inside & xp.roll(inside, -1, axis) & (index < size - 1)).ravel(), float)
            for axis, (index, size) in enumerate(
                zip(np.indices(self.shape, sparse=True), self.shape, strict=True)
            )
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    def to_field(self, image: ArrayLike) -> Field:
        """An image or a number as a field, zero outside the mask."""
        if np.shape(image) not in ((), self.image_shape):
            raise InputError(f"The image has shape {np.shape(image)}, the mask {self.image_shape}.")
        if np.ndim(image):
            image = (image if isinstance(image, Array) else np.asarray(image))[self.window].ravel()
        return jnp.where(self.inside > 0, jnp.asarray(image, float), 0)

    def to_image(self, field: Field) -> Array:
        margins = [(a, size - b) for (a, b), size in zip(self.box, self.image_shape, strict=True)]
        return jnp.pad(field.reshape(self.shape), margins)

    def to_box_grid(self) -> ImageGrid:
        """A grid with the same fields, whose images are only the box."""
        grid = copy.copy(self)
        object.__setattr__(grid, "image_shape", self.shape)
        object.__setattr__(grid, "box", tuple((0, size) for size in self.shape))
        return grid


def _validate_mask(mask: ArrayLike) -> np.ndarray:
    if not np.any(mask):
        raise InputError("The mask is empty. It must mark at least one cell.")
    return np.asarray(mask, bool)


def _validate_spacing(spacing: float | Sequence[float], ndim: int) -> tuple[float, ...]:
    if np.size(spacing) not in (1, ndim) or not np.all(np.asarray(spacing) > 0):
        raise InputError(f"Give one positive spacing, or {ndim}; not {spacing}.")
    return tuple(np.broadcast_to(np.asarray(spacing, float), ndim).tolist())


def _round_up_range(indices: slice, size: int) -> tuple[int, int]:
    return indices.start - indices.start % _CROP_UNIT, min(
        indices.stop + -indices.stop % _CROP_UNIT, size
    )

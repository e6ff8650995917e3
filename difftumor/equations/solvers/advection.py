"""Transport along a velocity: conservative, of second order where smooth, and never negative."""

import jax.numpy as jnp
from jaxtyping import Array

from difftumor.equations.solvers.grid import Field, Grid, Padded

type Speeds = tuple[Padded, ...]

_TINY = 1e-15  # its square is still a normal float32, which derivatives of quotients need


def advect(grid: Grid, density: Field, speeds: Speeds, step: Array | float) -> Field:
    """One MUSCL–Hancock step of ∂u/∂t = −∇·(u v), with van Leer's limiter.

    No cell gives more than it holds. That keeps any step stable, but the step is accurate only
    while nothing moves further than one cell in it.
    """
    padded, sides = grid.pad(density), []
    for faces, speed, stride in zip(grid.open_faces, speeds, grid.strides, strict=True):
        ahead = faces * (grid.get_shifted(padded, stride) - density)
        behind = jnp.roll(faces, stride) * (density - grid.get_shifted(padded, -stride))
        half_slope = jnp.maximum(ahead * behind, 0) / _replace_zeros(ahead + behind)
        # For each of a cell's two faces: the outward Courant number, and the reach of the slope.
        sides += [
            (step * grid.get_shifted(speed, 0), half_slope),
            (-step * grid.get_shifted(speed, -stride), -half_slope),
        ]
    midway = (
        density - sum(courant * (density + slope_offset) for courant, slope_offset in sides) / 2
    )
    outflows = [
        jnp.maximum(c, 0) * jnp.maximum(midway + slope_offset, 0) for c, slope_offset in sides
    ]
    leaving = sum(outflows)
    content = jnp.maximum(density, 0)
    outflow_fraction = jnp.where(leaving > content, content / (leaving + _TINY), 1.0)
    result = density - jnp.minimum(leaving, content)
    offsets = [offset for stride in grid.strides for offset in (-stride, stride)]
    for outflow, offset in zip(outflows, offsets, strict=True):
        result += grid.get_shifted(grid.pad(outflow_fraction * outflow), offset)
    return result


def _replace_zeros(values: Field) -> Field:
    return jnp.where(jnp.abs(values) < _TINY, 1.0, values)

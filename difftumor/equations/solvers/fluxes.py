"""Conservative finite volumes: what leaves a cell through a face enters its neighbour."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import ArrayLike

from difftumor.equations.solvers.grid import Field, Grid, Padded

type Conductance = tuple[Padded, ...]


def compute_conductance(grid: Grid, coefficient: ArrayLike = 1.0) -> Conductance:
    """Per axis, the face mean of a number or field over the squared spacing; 0 at the edge."""
    cells = grid.pad(grid.inside * coefficient)
    return tuple(
        grid.pad(
            faces * (grid.get_shifted(cells, 0) + grid.get_shifted(cells, stride)) / (2 * step**2)
        )
        for faces, stride, step in zip(grid.open_faces, grid.strides, grid.spacing, strict=True)
    )


def build_face_mobility(
    grid: Grid, field: Field, law: Callable[[Field], Field]
) -> Callable[[int], Field]:
    """`law` at the face mean of `field`, as a function of the offset to the neighbour."""
    padded = grid.pad(field)
    return lambda offset: law((grid.get_shifted(padded, 0) + grid.get_shifted(padded, offset)) / 2)


def compute_diffusion(
    grid: Grid,
    potential: Field,
    conductances: Conductance,
    mobility: Callable[[int], Field] | None = None,
) -> Field:
    """∇·(K m ∇potential), for K from `compute_conductance` and m from `build_face_mobility`."""
    return compute_padded_diffusion(grid, grid.pad(potential), conductances, mobility)


def compute_padded_diffusion(
    grid: Grid,
    padded: Padded,
    conductances: Conductance,
    mobility: Callable[[int], Field] | None = None,
    margin: int = 0,
) -> Field:
    """`compute_diffusion` of a potential that has been padded, with `margin` zeros at both ends."""
    centre = grid.get_shifted(padded, 0, margin)
    total = jnp.zeros_like(centre)
    # Computing each flux from both sides costs less than storing it, and gives the same number.
    for faces, stride in zip(conductances, grid.strides, strict=True):
        for offset in (stride, -stride):
            rise = grid.get_shifted(padded, offset, margin) - centre
            inflow = grid.get_shifted(faces, min(offset, 0), margin) * rise
            total += inflow if mobility is None else mobility(offset) * inflow
    return total

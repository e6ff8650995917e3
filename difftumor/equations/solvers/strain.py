"""Strain on a staggered grid that is clamped at the mask's edge.

Each component of a displacement lives on the faces that it crosses, stretches live in the cells,
and shears on the edges between four cells.
"""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from difftumor.equations.solvers.grid import Field, Grid

type Displacement = Float[Array, "axes cells"]

_SMOOTHING = 1e-12  # under the root of the von Mises stress, whose slope is infinite at 0


class Strain(NamedTuple):
    """ε_aa for each axis, and 2ε_ab for each pair of axes."""

    stretches: list[Field]
    shears: dict[tuple[int, int], Field]


class ClampedBody(eqx.Module):
    """The geometry that every elasticity solver needs. Two dimensions are in plane strain."""

    grid: Grid
    wall_factors: Float[Array, "axes axes cells"]

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        inside = np.asarray(grid.inside).reshape(grid.shape) > 0
        self.wall_factors = jnp.asarray(_compute_wall_factors(inside), float)

    def strain(self, displacement: Displacement) -> Strain:
        grid, (strides, spacing) = self.grid, (self.grid.strides, self.grid.spacing)
        w = [grid.pad(component) for component in displacement]

        def compute_gradient(component: int, axis: int) -> Field:
            change = grid.get_shifted(w[component], strides[axis]) - grid.get_shifted(
                w[component], 0
            )
            return self.wall_factors[component, axis] * change / spacing[axis]

        stretches = [
            (grid.get_shifted(w[axis], 0) - grid.get_shifted(w[axis], -strides[axis]))
            / spacing[axis]
            for axis in range(grid.ndim)
        ]
        pairs = itertools.combinations(range(grid.ndim), 2)
        return Strain(
            stretches, {(a, b): compute_gradient(a, b) + compute_gradient(b, a) for a, b in pairs}
        )

    def mean_of_four(self, values: Field, axes: tuple[int, int], direction: int) -> Field:
        """From cells to edges if `direction` is 1; from edges to cells if it is −1."""
        padded = self.grid.pad(values)
        first, second = (direction * self.grid.strides[axis] for axis in axes)
        around = [self.grid.get_shifted(padded, at) for at in (0, first, second, first + second)]
        return sum(around[1:], around[0]) / 4

    def equivalent_stress(self, strain: Strain) -> Field:
        """The von Mises stress, from the strain times the shear modulus."""
        squared = 6 * sum(part**2 for part in strain.stretches) - 2 * sum(strain.stretches) ** 2
        for axes, shear in strain.shears.items():
            squared += 3 * self.mean_of_four(shear, axes, -1) ** 2
        return self.grid.inside * jnp.sqrt(jnp.maximum(squared, 0) + _SMOOTHING)


def _compute_wall_factors(inside: np.ndarray) -> np.ndarray:
    """2 where a component's next sample lies beyond the wall, which is half a cell away; else 1."""
    factors = np.ones((inside.ndim, inside.ndim, inside.size))
    for component, axis in itertools.permutations(range(inside.ndim), 2):
        beyond = ~inside & ~np.roll(inside, -1, component)
        factors[component, axis] += (beyond | np.roll(beyond, -1, axis)).ravel()
    return factors

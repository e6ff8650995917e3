"""The quasi-static stress of a tissue in which one species swells."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from difftumor.equations.solvers.elasticity import Elasticity
from difftumor.equations.solvers.grid import Field
from difftumor.equations.solvers.iterative_elasticity import (
    Material,
    compute_elastic_energy,
    solve_equilibrium,
    von_mises,
)
from difftumor.errors import InputError


class Stress(NamedTuple):
    """Two images, in the unit of the moduli.

    Attributes:
        potential: The derivative of the elastic energy in φ, which is −λ∇·u in a uniform tissue.
        von_mises: The von Mises stress.
    """

    potential: Array
    von_mises: Array


def solve_elasticity(
    design: Any,
    fraction: Array,
    growth_stress: ArrayLike,
    young_modulus: ArrayLike,
    poisson_ratio: ArrayLike,
    inclusion: tuple[ArrayLike, ArrayLike] | None = None,
) -> Stress:
    """Solve ∇·(Cε − λφI) = 0, clamped at the mask's edge. Two dimensions are in plane strain.

    Args:
        design: A `SpatialDesign` or `Scenario` that was made with `mechanics=True`.
        fraction: φ, an image.
        growth_stress: λ.
        inclusion: Young's modulus and Poisson's ratio where φ = 1, if they differ. C then passes
            from the tissue's to theirs with φ²(3 − 2φ).
    """
    if (body := getattr(design, "elasticity", None)) is None:
        raise InputError("Elasticity needs a Scenario or SpatialDesign made with mechanics=True.")
    source, to_image = body.grid.to_field(fraction), body.grid.to_image
    shear_modulus = young_modulus / (2 * (1 + poisson_ratio))
    energy_scale = growth_stress**2 / shear_modulus

    def build_material(source: Field) -> Material:
        tissue = Material.of(young_modulus / shear_modulus, poisson_ratio)
        if inclusion is None:
            return tissue
        weight = jnp.clip(source, 0, 1)
        weight = weight**2 * (3 - 2 * weight)
        included = Material.of(inclusion[0] / shear_modulus, inclusion[1])
        return jax.tree.map(lambda a, b: a + weight * (b - a), tissue, included)

    if isinstance(body, Elasticity) and inclusion is None:
        potential = -body.dilation(source, poisson_ratio)
        stress = body.von_mises(source, poisson_ratio)
    else:
        w = solve_equilibrium(body, build_material(source), source)
        potential = jax.grad(lambda phi: compute_elastic_energy(body, build_material(phi), phi, w))(
            source
        )
        stress = von_mises(body, build_material(source), w)
    return Stress(to_image(energy_scale * potential), to_image(growth_stress * stress))

"""A phase-field flux that several species share, such as the states of a tumor's cells."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from difftumor.equations.solvers.fluxes import build_face_mobility, compute_diffusion
from difftumor.equations.solvers.grid import Field, Padded, compute_max_norm
from difftumor.equations.terms import Medium, PhaseField, Term


class SharedPhaseField(PhaseField):
    """The flux −M u(1 − φ) m(φ)∇μ of a part u of the volume fraction φ; μ = `potential` − ε²Δφ.

    Give the same term to every part. On a face, u is that of the upwind cell and 1 − φ that of the
    downwind cell, so nothing leaves an empty cell or enters a full one.

    Args:
        mobility: M, a number or an image.
        potential: The derivative of the bulk energy in φ, an image.
        interface_scale: ε.
        degeneracy: m, a function of φ that is evaluated on the faces; 1 by default.
        total: φ, the sum of the parts, an image.
    """

    total: Any = eqx.field(kw_only=True)

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        return self.discretize(medium).compute_rate(medium, field)

    def discretize(self, medium: Medium) -> Term:
        grid, total = medium.grid, medium.to_field("The total", self.total)
        curvature = self.interface_scale**2 * compute_diffusion(grid, total, medium.plain_faces)
        potential = grid.pad(medium.to_field("The potential", self.potential) - curvature)
        means, padded = medium.average_on_faces("The mobility", self.mobility), grid.pad(total)
        degeneracy, forward, backward = self.degeneracy or jnp.ones_like, [], []
        for faces, stride in zip(medium.faces, grid.strides, strict=True):
            neighbor = grid.get_shifted(padded, stride)
            mobility = (
                grid.get_shifted(faces, 0) * means(stride) * degeneracy((total + neighbor) / 2)
            )
            speed = mobility * (
                grid.get_shifted(potential, 0) - grid.get_shifted(potential, stride)
            )
            forward.append(grid.pad(jnp.where(speed > 0, speed * (1 - neighbor), 0)))
            backward.append(grid.pad(jnp.where(speed > 0, 0, -speed * (1 - total))))
        return _UpwindTransfer(forward, backward)

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        flux = super().compute_flux(self.total, differentiate)
        return image * (1 - self.total) * flux

    def estimate_stiffness(self, medium: Medium, field: Field, slopes: Any) -> Array:
        grid, total = medium.grid, medium.to_field("The total", self.total)
        padded, factors = (
            grid.pad(total),
            build_face_mobility(grid, total, self.degeneracy or jnp.ones_like),
        )
        weights = []
        for is_open, stride in zip(grid.open_faces, grid.strides, strict=True):
            neighbor = grid.get_shifted(padded, stride)
            weights.append(
                is_open * factors(stride) * (jnp.maximum(total, neighbor) - total * neighbor)
            )
        mobility = compute_max_norm(jax.tree.reduce(jnp.maximum, weights))
        mobility *= medium.compute_max_norm("The mobility", self.mobility)
        # `slopes` holds derivatives along all parts at once; their ratio is the derivative in φ.
        slope, part_count = (
            medium.compute_max_norm("The potential", 0.0 if value is None else value)
            for value in (slopes.potential, slopes.total)
        )
        curvature = self.interface_scale**2 * grid.laplacian_radius
        return mobility * medium.radius * (slope / jnp.maximum(part_count, 1) + curvature)


class _UpwindTransfer(Term):
    """Per axis, the rates at which a cell's content moves to the next cell, and back from it."""

    forward: list[Padded]
    backward: list[Padded]

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        grid, padded, rate = medium.grid, medium.grid.pad(field), jnp.zeros_like(field)
        for forward, backward, stride in zip(
            self.forward, self.backward, grid.strides, strict=True
        ):
            rate += grid.get_shifted(forward, -stride) * grid.get_shifted(padded, -stride)
            rate += grid.get_shifted(backward, 0) * grid.get_shifted(padded, stride)
            rate -= (grid.get_shifted(forward, 0) + grid.get_shifted(backward, -stride)) * field
        return rate

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        raise NotImplementedError("The transfer rates exist only on the grid's faces.")

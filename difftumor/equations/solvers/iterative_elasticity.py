"""Elasticity with a stiffness that varies, on grids of any size, by conjugate gradients.

The displacement u solves ∇·(Cε − λφI) = 0. As in `elasticity`, all is in terms of w = Gu/λ, for a
reference shear modulus G. Gradients are implicit: one more solve, and no stored iterations.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg
from jaxtyping import Array, ArrayLike
from scipy.fft import next_fast_len

from difftumor.equations.solvers.grid import Field, Grid
from difftumor.equations.solvers.loops import mark_varying
from difftumor.equations.solvers.strain import ClampedBody, Displacement, Strain

type Operator = Callable[[Displacement], Displacement]

MAX_ITERATIONS = 2000


class Material(NamedTuple):
    """The shear modulus and Lamé's first parameter over G: numbers or fields, nowhere 0."""

    shear: Array
    lame: Array

    @classmethod
    def of(cls, young_modulus: ArrayLike, poisson_ratio: ArrayLike) -> Material:
        """From Young's modulus over G."""
        shear = jnp.asarray(young_modulus / (2 * (1 + poisson_ratio)))
        return cls(shear, shear * 2 * poisson_ratio / (1 - 2 * poisson_ratio))


def solve_equilibrium(body: ClampedBody, material: Material, source: Field) -> Displacement:
    """w for the swelling φ = `source`; NaN if the iteration does not converge."""
    grid, edges = body.grid, _compute_edge_shears(body, material)
    tolerance = max(1e-8, 200 * float(jnp.finfo(source.dtype).eps))
    free = jnp.stack(grid.open_faces)

    def apply_stiffness(w: Displacement) -> Displacement:
        stretches, shears = body.strain(free * w)
        pressure = material.lame * sum(stretches)
        normal = [2 * material.shear * stretch + pressure for stretch in stretches]
        return -_compute_divergence(
            grid, normal, {axes: edges[axes] * shears[axes] for axes in shears}
        )

    def solve(operator: Operator, forces: Displacement) -> Displacement:
        size = jnp.linalg.norm(free * forces)
        forces = free * forces / jnp.where(size > 0, size, 1)
        guess = _build_preconditioner(grid, 1 + jnp.mean(material.lame / material.shear))
        w, _ = cg(operator, forces, M=guess, tol=tolerance, maxiter=MAX_ITERATIONS)
        residual = jnp.linalg.norm(operator(w) - forces)
        return jnp.where(residual <= 10 * tolerance, size * w, jnp.nan)

    forces = -_compute_divergence(grid, [mark_varying(source)] * grid.ndim, {})
    return lax.custom_linear_solve(apply_stiffness, forces, solve, symmetric=True)


def compute_elastic_energy(
    body: ClampedBody, material: Material, source: Field, w: Displacement
) -> Array:
    """½ε:Cε − λφ∇·u over λ²/G, summed over the cells. `solve_equilibrium` makes it least."""
    stretches, shears = body.strain(w)
    dilation = sum(stretches)
    density = material.shear * sum(stretch**2 for stretch in stretches)
    density += (material.lame * dilation / 2 - source) * dilation
    for (a, b), modulus in _compute_edge_shears(body, material).items():
        # Half of the room around an edge on the wall is outside.
        inside_weight = 1 / jnp.maximum(body.wall_factors[a, b], body.wall_factors[b, a])
        density += inside_weight * modulus * shears[a, b] ** 2 / 2
    return jnp.sum(density)


def von_mises(body: ClampedBody, material: Material, w: Displacement) -> Field:
    """The von Mises stress over λ."""
    (stretches, shears), edges = body.strain(w), _compute_edge_shears(body, material)
    normal = [material.shear * stretch for stretch in stretches]
    return body.equivalent_stress(Strain(normal, {at: edges[at] * shears[at] for at in shears}))


def _compute_edge_shears(body: ClampedBody, material: Material) -> dict[tuple[int, int], Field]:
    """Harmonic means over the cells inside: layers under shear act in series."""
    inside, moduli = body.grid.inside, {}
    for axes in ((a, b) for b in range(body.grid.ndim) for a in range(b)):
        inside_fraction = body.mean_of_four(inside, axes, 1)
        compliance = body.mean_of_four(inside / material.shear, axes, 1)
        moduli[axes] = inside_fraction / jnp.where(inside_fraction > 0, compliance, 1)
    return moduli


def _compute_divergence(
    grid: Grid, normal: list[Field], shear: dict[tuple[int, int], Field]
) -> Displacement:
    """The force of a stress on each open face."""

    def gradient(padded: Array, axis: int, direction: int) -> Field:
        change = grid.get_shifted(padded, direction * grid.strides[axis]) - grid.get_shifted(
            padded, 0
        )
        return direction * change / grid.spacing[axis]

    forces = [gradient(grid.pad(stress), axis, 1) for axis, stress in enumerate(normal)]
    for (a, b), stress in shear.items():
        padded = grid.pad(stress)
        forces[a] += gradient(padded, b, -1)
        forces[b] += gradient(padded, a, -1)
    return jnp.stack([faces * force for faces, force in zip(grid.open_faces, forces, strict=True)])


def _build_preconditioner(grid: Grid, beta: Array) -> Operator:
    """The preconditioner: the solution for a uniform material in a periodic box, by FFT."""
    shape: Any = [next_fast_len(n, real=True) for n in grid.shape]
    axes = range(1, grid.ndim + 1)
    frequencies = [*map(jnp.fft.fftfreq, shape[:-1]), jnp.fft.rfftfreq(shape[-1])]
    gradients = [
        (jnp.exp(2j * np.pi * frequency) - 1) / step
        for frequency, step in zip(
            jnp.meshgrid(*frequencies, indexing="ij", sparse=True), grid.spacing, strict=True
        )
    ]
    laplacian = sum(jnp.abs(gradient) ** 2 for gradient in gradients)
    # The lowest eigenvalue of a clamped box stands in for the walls.
    lifted = laplacian + np.sum((np.pi / np.multiply(grid.shape, grid.spacing)) ** 2).item()

    def apply(forces: Displacement) -> Displacement:
        waves = jnp.fft.rfftn(forces.reshape(-1, *grid.shape), shape, axes)
        along = sum(gradient.conj() * wave for gradient, wave in zip(gradients, waves, strict=True))
        along *= beta / (lifted + beta * laplacian)
        waves = [
            (wave - gradient * along) / lifted
            for gradient, wave in zip(gradients, waves, strict=True)
        ]
        w = jnp.fft.irfftn(jnp.stack(waves), shape, axes)[:, *map(slice, grid.shape)]
        return jnp.stack(grid.open_faces) * w.reshape(forces.shape)

    return apply

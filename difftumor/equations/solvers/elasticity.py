"""Quasi-static linear elasticity of a uniform tissue that swells, clamped at the mask's edge.

The displacement u solves GΔu + βG∇(∇·u) = λ∇φ with β = 1/(1−2ν), on a staggered grid. All here is
in terms of w = Gu/λ, which depends on ν alone. With S = div Δ⁻¹ grad, ∇·w = (I + βS)⁻¹Sφ. S is the
identity but for about one mode per edge cell, so one factorisation serves every material.
"""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu

from difftumor.equations.solvers.grid import Field, Grid
from difftumor.equations.solvers.loops import scan
from difftumor.equations.solvers.strain import ClampedBody
from difftumor.errors import InputError

MAX_FACTOR_BYTES = 2**29
_MODE_COUNT_UNIT = 32  # so that similar masks share a compiled program


def build_body(grid: Grid, mechanics: bool | Literal["iterative"]) -> ClampedBody | None:
    """Prepare the elasticity on `grid`'s mask and box, as a design's `mechanics` asks."""
    if not mechanics:
        return None
    window = tuple(slice(*bounds) for bounds in grid.box)
    layered = Grid(np.asarray(grid.to_image(grid.inside)) > 0, grid.spacing, window=window)
    is_direct = mechanics != "iterative" and can_factorise(layered)
    return (Elasticity if is_direct else ClampedBody)(layered)


class Elasticity(ClampedBody):
    """The factorised elasticity problem of one grid. Two dimensions are in plane strain."""

    modes: Float[Array, "cells modes"]
    eigenvalues: Float[Array, " modes"]
    inverse_blocks: Float[Array, "slices axes slice slice"]
    couplings: Float[Array, "slices axes slice"]

    def __init__(self, grid: Grid) -> None:
        if not can_factorise(grid):
            raise InputError(
                f"Elasticity on {' × '.join(str(b - a) for a, b in grid.box)} voxels needs "
                f"{_count_factor_bytes(grid) / 2**30:.1f} GB of factors; the limit is "
                f"{MAX_FACTOR_BYTES / 2**30:.1f} GB. Use coarser images, or the iterative solver."
            )
        super().__init__(grid)
        edge, wall_factors = _find_edge_cells(grid), np.asarray(self.wall_factors, float)
        laplacians = [
            _build_negative_laplacian(grid, wall_factors, axis) for axis in range(grid.ndim)
        ]
        eigenvalues, modes = _compute_edge_modes(grid, laplacians, np.flatnonzero(edge))
        blocks, couplings = zip(
            *(_factorize_blocks(grid, matrix) for matrix in laplacians), strict=True
        )
        padding = 0, -len(eigenvalues) % _MODE_COUNT_UNIT
        self.modes = jnp.asarray(np.pad(modes, [(0, 0), padding]))
        self.eigenvalues = jnp.asarray(np.pad(eigenvalues, padding))
        self.inverse_blocks = jnp.asarray(np.stack(blocks, 1))
        self.couplings = jnp.asarray(np.stack(couplings, 1))

    def dilation(self, source: Field, poisson_ratio: ArrayLike) -> Field:
        """∇·w for the swelling φ = `source`."""
        beta = 1 / (1 - 2 * poisson_ratio)
        correction = self.eigenvalues / (1 + beta * self.eigenvalues) - 1 / (1 + beta)
        return source / (1 + beta) + self.modes @ (correction * (source @ self.modes))

    def displacement(self, source: Field, poisson_ratio: ArrayLike) -> Float[Array, "axes cells"]:
        """w, each component on the faces that it crosses."""
        grid = self.grid
        pressure = source - self.dilation(source, poisson_ratio) / (1 - 2 * poisson_ratio)
        padded = grid.pad(pressure)
        forces = [
            faces * (pressure - grid.get_shifted(padded, stride)) / step
            for faces, stride, step in zip(grid.open_faces, grid.strides, grid.spacing, strict=True)
        ]
        return self._solve_laplacian(jnp.stack(forces))

    def von_mises(self, source: Field, poisson_ratio: ArrayLike) -> Field:
        """The von Mises stress over λ. It does not depend on the stiffness."""
        return self.equivalent_stress(self.strain(self.displacement(source, poisson_ratio)))

    def _solve_laplacian(self, forces: Float[Array, "axes cells"]) -> Float[Array, "axes cells"]:
        """Block-tridiagonal elimination, slice by slice along the longest axis."""
        shape, axis = self.grid.shape, _find_longest_axis(self.grid) + 1
        sliced = jnp.moveaxis(forces.reshape(-1, *shape), axis, 0)

        def multiply_blocks(blocks: Array, vectors: Array) -> Array:
            return jnp.stack([v @ block for v, block in zip(vectors, blocks, strict=True)])

        def eliminate(passed: Array, data: tuple[Array, ...]) -> tuple[Array, Array]:
            blocks, coupling, force = data
            partial = multiply_blocks(blocks, force - passed)
            return coupling * partial, partial

        def substitute(later: Array, data: tuple[Array, ...]) -> tuple[Array, Array]:
            blocks, coupling, partial = data
            solved = partial - multiply_blocks(blocks, coupling * later)
            return solved, solved

        factors = self.inverse_blocks, self.couplings
        zero = jnp.zeros_like(forces, shape=self.couplings.shape[1:])
        partial = scan(eliminate, zero, (*factors, sliced.reshape(self.couplings.shape)))[1]
        solved = scan(substitute, zero, (*factors, partial), reverse=True)[1]
        return jnp.moveaxis(solved.reshape(sliced.shape), 0, axis).reshape(forces.shape)


def _find_longest_axis(grid: Grid) -> int:
    return int(np.argmax(grid.shape))


def can_factorise(grid: Grid) -> bool:
    """Whether the factors of `Elasticity` stay within their limit of memory."""
    return _count_factor_bytes(grid) <= MAX_FACTOR_BYTES


def _count_factor_bytes(grid: Grid) -> int:
    cells = math.prod(grid.shape)
    return 8 * cells * (int(_find_edge_cells(grid).sum()) + grid.ndim * cells // max(grid.shape))


def _find_edge_cells(grid: Grid) -> np.ndarray:
    inside = np.asarray(grid.inside).reshape(grid.shape) > 0
    return inside > ndimage.binary_erosion(inside, np.ones((3,) * grid.ndim))


def _build_difference_matrix(grid: Grid, axis: int) -> sparse.csr_array:
    size = grid.inside.size
    forward = sparse.eye_array(size, k=grid.strides[axis]) - sparse.eye_array(size)
    return sparse.csr_array(forward / grid.spacing[axis])


def _build_negative_laplacian(
    grid: Grid, wall_factors: np.ndarray, component: int
) -> sparse.csr_array:
    """For one component of the displacement; the identity on faces where it is held at 0."""
    free = np.asarray(grid.open_faces[component], float)
    matrix = sparse.diags_array(1 - free)
    for axis in range(grid.ndim):
        slope = _build_difference_matrix(grid, axis) @ sparse.diags_array(free)
        matrix += slope.T @ sparse.diags_array(wall_factors[component, axis]) @ slope
    return sparse.csr_array(matrix)


def _compute_edge_modes(
    grid: Grid, laplacians: list[sparse.csr_array], edge: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The eigenpairs of S that differ from 1. What I − S does to the edge cells spans them."""
    gradients = [
        sparse.diags_array(np.asarray(faces, float)) @ _build_difference_matrix(grid, axis)
        for axis, faces in enumerate(grid.open_faces)
    ]
    solvers = [splu(matrix.tocsc(), permc_spec="MMD_AT_PLUS_A") for matrix in laplacians]

    def apply_complement(fields: np.ndarray) -> np.ndarray:
        pairs = zip(gradients, solvers, strict=True)
        return fields - sum(gradient.T @ lu.solve(gradient @ fields) for gradient, lu in pairs)

    impulses = np.zeros((grid.inside.size, len(edge)))
    impulses[edge, np.arange(len(edge))] = 1
    # I − S is positive and these columns span it, so it equals root × rootᵀ (Nyström's formula).
    columns = apply_complement(impulses)
    sizes, axes = _compute_positive_eigenpairs(columns[edge])
    root = columns @ (axes / np.sqrt(sizes))
    shortfall, rotation = _compute_positive_eigenpairs(root.T @ root)
    return 1 - shortfall, root @ (rotation / np.sqrt(shortfall))


def _compute_positive_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues above rounding, and their vectors."""
    values, vectors = np.linalg.eigh(matrix)
    return values[values > 1e-11], vectors[:, values > 1e-11]


def _factorize_blocks(grid: Grid, matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """The inverse Schur complement of each slice, and each slice's coupling to the next."""
    cells = np.moveaxis(
        np.arange(grid.inside.size).reshape(grid.shape), _find_longest_axis(grid), 0
    )
    slices = cells.reshape(len(cells), -1)
    couplings = np.zeros(slices.shape)
    couplings[:-1] = matrix[slices[:-1].ravel(), slices[1:].ravel()].reshape(len(slices) - 1, -1)
    inverses, passed = [], 0.0
    for members, coupling in zip(slices, couplings, strict=True):
        inverses.append(np.linalg.inv(matrix[members][:, members].toarray() - passed))
        passed = coupling[:, None] * inverses[-1] * coupling
    return np.stack(inverses), couplings

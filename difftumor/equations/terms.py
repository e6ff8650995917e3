"""The transport terms of a PDE, in conservative finite volumes.

Each coefficient is a number or an image, and may be computed from the state and the time.
"""

import abc
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from difftumor.equations.solution import Status
from difftumor.equations.solvers.fluxes import (
    Conductance,
    build_face_mobility,
    compute_conductance,
    compute_diffusion,
)
from difftumor.equations.solvers.grid import Field, ImageGrid, compute_max_norm
from difftumor.equations.solvers.legendre import Polynomial, compute_diffusion_change
from difftumor.errors import InputError

_ROUNDING_FRACTION = 1e-3  # A diffusivity such as u may dip below 0 by this much of its maximum.
_CROSS_FLUX_RATIO = 3.0


class Medium(NamedTuple):
    """The grid, and its faces' conductances with the tissue (`faces`) and without."""

    grid: ImageGrid
    faces: Conductance
    plain_faces: Conductance
    radius: Array  # a bound on the eigenvalues of diffusion with a diffusivity of 1

    @classmethod
    def build(cls, grid: ImageGrid, tissue: Field | None) -> Medium:
        if tissue is None:
            return cls(
                grid, faces := compute_conductance(grid), faces, jnp.asarray(grid.laplacian_radius)
            )
        padded, faces = grid.pad(tissue), []
        for plain, stride in zip(compute_conductance(grid), grid.strides, strict=True):
            ahead = grid.get_shifted(padded, stride)
            factor = (tissue > 0) * (ahead > 0) * (tissue + ahead) / 2
            faces.append(grid.pad(grid.get_shifted(plain, 0) * factor))
        return cls(
            grid,
            tuple(faces),
            compute_conductance(grid),
            grid.laplacian_radius * compute_max_norm(tissue),
        )

    def to_field(self, name: str, value: ArrayLike) -> Field:
        """Convert a number or an image; `name` describes it in the error for any other shape."""
        if np.shape(value) not in ((), self.grid.image_shape):
            raise InputError(
                f"{name} has shape {np.shape(value)}; expected a number or an image of shape "
                f"{self.grid.image_shape}."
            )
        return self.grid.to_field(value)

    def compute_max_norm(self, name: str, value: ArrayLike) -> Array:
        """The largest magnitude of a coefficient inside the mask."""
        return compute_max_norm(self.to_field(name, value)) if np.ndim(value) else jnp.abs(value)

    def average_on_faces(self, name: str, value: ArrayLike) -> Callable[[int], Any]:
        """The mean of a coefficient on the faces, as a function of the neighbour's offset."""
        if np.ndim(value) == 0:
            return lambda _: value
        return build_face_mobility(self.grid, self.to_field(name, value), lambda mean: mean)

    def compute_differences(self, field: Field) -> list[Field]:
        """Per axis, the difference to the next cell; 0 across a closed face."""
        grid, padded = self.grid, self.grid.pad(field)
        return [
            (grid.get_shifted(faces, 0) > 0) * (grid.get_shifted(padded, stride) - field)
            for faces, stride in zip(self.faces, grid.strides, strict=True)
        ]

    def sum_inflows(self, outflows: Sequence[Field]) -> Field:
        """The rate of change from each axis's flow into the next cell."""
        grid = self.grid
        terms = [
            grid.get_shifted(grid.pad(outflow), -stride) - outflow
            for outflow, stride in zip(outflows, grid.strides, strict=True)
        ]
        return sum(terms[1:], terms[0])


class Term(eqx.Module):
    """A part of one species' transport."""

    @abc.abstractmethod
    def compute_rate(self, medium: Medium, field: Field) -> Field:
        """The negative divergence of the flux of `field`."""

    @abc.abstractmethod
    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        """The flux at the nodes of data. `differentiate` gives a gradient, as (axis, *image)."""

    def discretize(self, medium: Medium) -> Term:
        """A term with the same rate, in which the work that several species share is done."""
        return self

    def estimate_stiffness(self, medium: Medium, field: Field, slopes: Any) -> Array:
        """A bound on the eigenvalues of the rate's Jacobian, which `SplittingSolver` needs.

        `slopes` is this term with each coefficient's derivative in `field`; None if that is 0.
        """
        raise InputError(f"SplittingSolver needs {type(self).__name__}.estimate_stiffness.")

    def compute_courant_rate(self, medium: Medium) -> Any:
        """How many cells the flow crosses per unit of time; negative for diffusion, which damps."""
        return 0.0

    def list_checks(self, medium: Medium) -> list[tuple[Array, Status]]:
        """Whether each of the term's conditions is violated, with the status for that case."""
        return []


class Diffusion(Term):
    """The flux −D∇u, or −T∇u.

    Args:
        diffusivity: D, a number or an image.
        tensor: T, shaped (d, d) or (*image, d, d), along the image's axes; positive definite, or 0
            in a voxel.
        offset: An image that is added to u under the gradient.
    """

    diffusivity: Any = None
    tensor: Any = eqx.field(default=None, kw_only=True)
    offset: Any = eqx.field(default=None, kw_only=True)

    def __check_init__(self) -> None:
        if (self.diffusivity is None) == (self.tensor is None):
            raise InputError("Give Diffusion either a diffusivity or a tensor.")

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        field = self._add_offset(medium, field)
        if self.tensor is not None:
            return self._compute_tensor_rate(medium, field)
        if np.ndim(self.diffusivity) == 0:
            return self.diffusivity * compute_diffusion(medium.grid, field, medium.faces)
        means = medium.average_on_faces("The diffusivity", jnp.maximum(self.diffusivity, 0))
        return compute_diffusion(medium.grid, field, medium.faces, means)

    def compute_change(self, medium: Medium, field: Field, polynomial: Polynomial) -> Field:
        """The change of `field` in one step, with the diffusivity held fixed."""
        grid, faces = medium.grid, medium.faces
        if np.ndim(self.diffusivity):
            means = medium.average_on_faces("The diffusivity", jnp.maximum(self.diffusivity, 0))
            axes = zip(faces, grid.strides, strict=True)
            faces = tuple(grid.pad(grid.get_shifted(k, 0) * means(stride)) for k, stride in axes)
        else:
            polynomial = polynomial._replace(scaled_step=self.diffusivity * polynomial.scaled_step)
        return compute_diffusion_change(grid, self._add_offset(medium, field), faces, polynomial)

    def estimate_stiffness(self, medium: Medium, field: Field, slopes: Any) -> Array:
        if self.tensor is None:
            return medium.radius * medium.compute_max_norm("The diffusivity", self.diffusivity)
        row_sums = [sum(map(abs, row)) for row in self._get_components(medium)]
        return medium.radius * jnp.array([medium.compute_max_norm("", s) for s in row_sums]).max()

    def _add_offset(self, medium: Medium, field: Field) -> Field:
        return field if self.offset is None else field + medium.to_field("The offset", self.offset)

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        image = image if self.offset is None else image + self.offset
        if self.tensor is None:
            return -self.diffusivity * differentiate(image)
        return -jnp.einsum("...ij,j...->i...", jnp.asarray(self.tensor), differentiate(image))

    def compute_courant_rate(self, medium: Medium) -> Any:
        if self.tensor is not None:
            return 0.0
        return -jnp.min(jnp.asarray(self.diffusivity)) * medium.grid.laplacian_radius / 4

    def list_checks(self, medium: Medium) -> list[tuple[Array, Status]]:
        if self.tensor is None:
            return [_check_nonnegative(medium, "The diffusivity", self.diffusivity)]
        rows = self._get_components(medium)
        tensors = jnp.stack(
            [jnp.stack([medium.grid.to_field(t) for t in row], -1) for row in rows], -2
        )
        sizes = jnp.max(abs(tensors), (1, 2), keepdims=True)
        tensors = jnp.where(sizes > 0, tensors / sizes, jnp.eye(len(rows)))
        minors = jnp.stack([jnp.linalg.det(tensors[:, :n, :n]) for n in range(1, len(rows) + 1)])
        is_valid = jnp.all(minors > 0) & jnp.all(abs(tensors - tensors.mT) < 1e-5)
        return [(~is_valid, Status.indefinite_tensor)]

    def _get_components(self, medium: Medium) -> list[list[Array]]:
        tensor, ndim = jnp.asarray(self.tensor, float), medium.grid.ndim
        shapes = (ndim, ndim), (*medium.grid.image_shape, ndim, ndim)
        if tensor.shape not in shapes:
            raise InputError(
                f"The tensor has shape {tensor.shape}; expected {shapes[0]} or {shapes[1]}."
            )
        return [[tensor[..., row, column] for column in range(ndim)] for row in range(ndim)]

    def _compute_tensor_rate(self, medium: Medium, field: Field) -> Field:
        grid, tensor = medium.grid, self._get_components(medium)
        differences, padded = medium.compute_differences(field), grid.pad(abs(field))
        centered = [
            grid.pad((difference + grid.get_shifted(grid.pad(difference), -stride)) / (2 * spacing))
            for difference, stride, spacing in zip(
                differences, grid.strides, grid.spacing, strict=True
            )
        ]
        outflows = []
        for axis, stride in enumerate(grid.strides):
            row = [medium.average_on_faces("The tensor", t)(stride) for t in tensor[axis]]
            cross = jnp.zeros_like(field)
            for other in set(range(grid.ndim)) - {axis}:
                gradient = (
                    grid.get_shifted(centered[other], 0) + grid.get_shifted(centered[other], stride)
                ) / 2
                cross -= row[other] * gradient * grid.spacing[axis]
            # No cell that is empty gives anything. The bounds act only in unresolved tails.
            here, ahead = (row[axis] * grid.get_shifted(padded, offset) for offset in (0, stride))
            cross = jnp.clip(
                cross, -here - _CROSS_FLUX_RATIO * ahead, ahead + _CROSS_FLUX_RATIO * here
            )
            outflows.append(
                grid.get_shifted(medium.faces[axis], 0) * (cross - row[axis] * differences[axis])
            )
        return medium.sum_inflows(outflows)


class Drift(Term):
    """Transport along a velocity, upwinded with Koren's limiter."""

    @abc.abstractmethod
    def compute_speeds(self, medium: Medium) -> list[Field]:
        """Per axis, the velocity on the face to the next cell, in cells per unit of time."""

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        grid, padded, outflows = medium.grid, medium.grid.pad(field), []
        speeds, differences = self.compute_speeds(medium), medium.compute_differences(field)
        for speed, across, stride in zip(speeds, differences, grid.strides, strict=True):
            neighbors, is_forward = grid.pad(across), speed > 0
            behind = jnp.where(
                is_forward, *(grid.get_shifted(neighbors, s) for s in (-stride, stride))
            )
            magnitude = jnp.minimum(
                jnp.minimum(abs(behind), abs(across)), abs(behind + 2 * across) / 6
            )
            half_slope = jnp.where((behind > 0) == (across > 0), jnp.sign(across) * magnitude, 0)
            upwind = jnp.where(
                is_forward, field + half_slope, grid.get_shifted(padded, stride) - half_slope
            )
            outflows.append(speed * upwind)
        return medium.sum_inflows(outflows)

    def compute_courant_rate(self, medium: Medium) -> Any:
        return sum(map(compute_max_norm, self.compute_speeds(medium)))


class Taxis(Drift):
    """The flux χu∇s, up the gradient of a signal.

    Args:
        sensitivity: χ, a number or an image; negative for repulsion.
        signal: s, an image, such as another species.
    """

    sensitivity: Any
    signal: Any

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        return self.sensitivity * image * differentiate(self.signal)

    def compute_speeds(self, medium: Medium) -> list[Field]:
        grid, means = medium.grid, medium.average_on_faces("The sensitivity", self.sensitivity)
        padded = grid.pad(signal := medium.to_field("The signal", self.signal))
        return [
            means(stride) * grid.get_shifted(faces, 0) * (grid.get_shifted(padded, stride) - signal)
            for faces, stride in zip(medium.faces, grid.strides, strict=True)
        ]


class Advection(Drift):
    """The flux vu.

    Args:
        velocity: v, as one number or image per axis, or as an array shaped (*image, d).
    """

    velocity: Any

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        return jnp.stack([component * image for component in self._get_components(image.shape)])

    def _get_components(self, shape: tuple[int, ...]) -> Any:
        velocity = self.velocity
        if not isinstance(velocity, Sequence):
            if len(shape) == 1 and np.shape(velocity) in ((), shape):
                return [velocity]
            is_interleaved = np.shape(velocity) == (*shape, len(shape))
            velocity = jnp.moveaxis(jnp.atleast_1d(velocity), -1 if is_interleaved else 0, 0)
        if len(velocity) != len(shape):
            raise InputError(f"The velocity has {len(velocity)} components; expected {len(shape)}.")
        return velocity

    def compute_speeds(self, medium: Medium) -> list[Field]:
        grid, velocity = medium.grid, self._get_components(medium.grid.image_shape)
        return [
            medium.average_on_faces("The velocity", component)(stride)
            * spacing
            * grid.get_shifted(faces, 0)
            for component, faces, stride, spacing in zip(
                velocity, medium.faces, grid.strides, grid.spacing, strict=True
            )
        ]


class PhaseField(Term):
    """The flux −M m(u)∇μ, with the potential μ = `potential` − ε²Δu.

    Args:
        mobility: M, a number or an image.
        potential: The derivative of the bulk energy, an image.
        interface_scale: ε.
        degeneracy: m, a function of u that is evaluated on the faces; 1 by default.
    """

    mobility: Any
    potential: Any
    interface_scale: Any
    degeneracy: Callable[[Array], Array] | None = None

    def compute_rate(self, medium: Medium, field: Field) -> Field:
        grid, means = medium.grid, medium.average_on_faces("The mobility", self.mobility)
        laplacian = compute_diffusion(grid, field, medium.plain_faces)
        potential = (
            medium.to_field("The potential", self.potential) - self.interface_scale**2 * laplacian
        )
        factors = build_face_mobility(grid, field, self.degeneracy or jnp.ones_like)
        return compute_diffusion(
            grid, potential, medium.faces, lambda offset: means(offset) * factors(offset)
        )

    def compute_flux(self, image: Array, differentiate: Callable[[Array], Array]) -> Array:
        laplacian = jnp.trace(jax.vmap(differentiate)(differentiate(image)))
        potential = self.potential - self.interface_scale**2 * laplacian
        return -self.mobility * (self.degeneracy or jnp.ones_like)(image) * differentiate(potential)

    def estimate_stiffness(self, medium: Medium, field: Field, slopes: Any) -> Array:
        lowest, highest = (compute_max_norm(jnp.maximum(sign * field, 0)) for sign in (-1, 1))
        factors = (self.degeneracy or jnp.ones_like)(jnp.linspace(-lowest, highest, 17))
        mobility = abs(factors).max() * medium.compute_max_norm("The mobility", self.mobility)
        slope = 0.0 if slopes.potential is None else slopes.potential
        curvature = self.interface_scale**2 * medium.grid.laplacian_radius
        return (
            mobility * medium.radius * (medium.compute_max_norm("The potential", slope) + curvature)
        )

    def list_checks(self, medium: Medium) -> list[tuple[Array, Status]]:
        return [_check_nonnegative(medium, "The mobility", self.mobility)]


class FixedValue(eqx.Module):
    """Holds a species at `value`, a number or an image.

    Args:
        region: An image that is True in the cells to hold. By default the value holds on the
            mask's boundary instead, through which the species' `Diffusion` then flows.
    """

    value: Any
    region: Any = None

    def compute_boundary_rate(self, medium: Medium, field: Field, terms: Sequence[Any]) -> Field:
        """The diffusive flow through the boundary, which lies half a cell from the centres."""
        grid, diffusions = medium.grid, [term for term in terms if isinstance(term, Diffusion)]
        if not diffusions or any(term.tensor is not None for term in diffusions):
            raise InputError("FixedValue needs a region, or a Diffusion that has no tensor.")
        axes = zip(medium.plain_faces, grid.strides, grid.spacing, strict=True)
        weights = sum(
            2 / spacing**2 * (grid.get_shifted(faces, -side * stride) == 0)
            for (faces, stride, spacing), side in itertools.product(axes, (0, 1))
        )
        diffusivity = sum(
            medium.to_field("The diffusivity", term.diffusivity) for term in diffusions
        )
        return weights * diffusivity * (medium.to_field("The fixed value", self.value) - field)


def _check_nonnegative(medium: Medium, name: str, value: Any) -> tuple[Array, Status]:
    lowest = medium.compute_max_norm(name, jnp.minimum(value, 0))
    is_negative = lowest > _ROUNDING_FRACTION * medium.compute_max_norm(name, value)
    return is_negative, Status.negative_diffusivity

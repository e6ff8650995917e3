"""Second-order Runge–Kutta–Legendre steps (Meyer, Balsara and Aslam, 2014) of transport alone.

For a linear rate A, the step is 1 + b(Pₛ(1 + wA) − 1) with the Legendre polynomial Pₛ, so Bonnet's
recurrence computes it from two arrays. A blend of Pₛ and Pₛ₋₁ stands for a fractional s, which
makes the step continuous in its stiffness.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from difftumor.equations.solvers.adjoints import iterate, with_adjoint
from difftumor.equations.solvers.fluxes import (
    Conductance,
    compute_diffusion,
    compute_padded_diffusion,
)
from difftumor.equations.solvers.grid import Field, Grid, Padded
from difftumor.equations.solvers.loops import repeat

MAX_STAGES = 256
MAX_NONLINEAR_STAGES = 32
SAVED_STAGES = 7  # in reverse mode
_SEQUENTIAL_CELLS = 1024


def compute_stable_span(stage_count: Any) -> Any:
    """The largest product of step size and spectral radius at which a step is stable."""
    return (stage_count**2 + stage_count - 2) / 2


def compute_stage_count(span: Array) -> Array:
    """The inverse of `compute_stable_span`, from 2 to `MAX_STAGES`."""
    return jnp.clip(jnp.nan_to_num((jnp.sqrt(9 + 8 * span) - 1) / 2), 2, MAX_STAGES)


class Polynomial(NamedTuple):
    """A step changes y by `gain` × (`blend` Pₛ + (1 − `blend`) Pₛ₋₁ − 1)(1 + `scaled_step` A) y."""

    stage_count: Array
    blend: Array
    scaled_step: Array
    gain: Array

    @classmethod
    def build(cls, step: Array, stiffness: Array, max_stages: int) -> Polynomial:
        """The cheapest one that is stable for eigenvalues down to −`stiffness`."""
        fractional_count = jnp.minimum(compute_stage_count(step * stiffness), max_stages)
        s = jnp.ceil(fractional_count)
        blend = fractional_count - s + 1
        slope = s * (s - 1 + 2 * blend) / 2
        curvature = (s - 1) * s * (s + 1) * (s - 2 + 4 * blend) / 8
        return cls(s.astype(int), blend, step * slope / curvature, curvature / slope**2)

    def compute_change(self, field: Field, last: Field, before: Field) -> Field:
        return self.gain * (before - field + self.blend * (last - before))


def compute_nonlinear_change(
    compute_rates: Callable[[PyTree, PyTree], PyTree],
    arguments: PyTree,
    fields: PyTree,
    polynomial: Polynomial,
) -> PyTree:
    """The change of `fields` in one step of y′ = `compute_rates(arguments, y)`."""

    def run_stage(inputs: tuple, index: Array, pair: tuple) -> tuple:
        (arguments, scaled_step, stage_count), (last, before) = inputs, pair
        is_active = index < stage_count
        momentum, push = _compute_weights(is_active * (index + 1), scaled_step.dtype)
        rates = compute_rates(arguments, last)
        new = jax.tree.map(
            lambda y, old, rate: y + momentum * (y - old) + push * scaled_step * rate,
            last,
            before,
            rates,
        )
        return new, jax.tree.map(partial(jnp.where, is_active), last, before)

    pair = iterate(
        run_stage,
        lambda inputs, index, _: index < inputs[2],
        (arguments, polynomial.scaled_step, polynomial.stage_count),
        (fields, fields),
        2 * SAVED_STAGES,
        is_sequential=jax.tree.leaves(fields)[0].size >= _SEQUENTIAL_CELLS,
    )
    return jax.tree.map(polynomial.compute_change, fields, *pair)


def compute_diffusion_change(
    grid: Grid, field: Field, conductances: Conductance, polynomial: Polynomial
) -> Field:
    """The change of `field` in one step of ∂u/∂t = ∇·(K∇u). Its adjoint stores no stage."""
    arguments = grid, field, conductances, polynomial.scaled_step, polynomial.stage_count
    is_sequential = field.size >= _SEQUENTIAL_CELLS
    ends, _ = with_adjoint(_run_stages, _reverse_stages, *arguments, is_sequential=is_sequential)
    return polynomial.compute_change(field, *ends)


def _compute_weights(j: Array, dtype: Any) -> tuple[Array, Array]:
    """Stage j's weights on the last change and on the rate; 0 before the first stage."""
    momentum = 1 - 1 / jnp.maximum(j, 1).astype(dtype)
    return momentum, (j > 0) * (1 + momentum)


class _Weights(NamedTuple):
    """A stage gives last + `ahead` × last − `behind` × before + `push` × ∇·(K∇last)."""

    ahead: Any
    behind: Any
    push: Any


class _Pair(NamedTuple):
    """The last two terms of a recurrence. `before` has a margin of the grid's `halo_width`."""

    last: Field
    before: Padded

    @classmethod
    def build(cls, grid: Grid, last: Field, before: Field | None = None) -> _Pair:
        if before is None:
            return cls(last, jnp.zeros(last.size + 2 * grid.halo_width, last.dtype))
        return cls(last, grid.get_shifted(grid.pad(before), 0, grid.halo_width))

    def advance(self, grid: Grid, conductances: Conductance, weights: list[_Weights]) -> _Pair:
        """Run two stages. The first keeps a margin, so the second needs no padded copy."""

        def run_stage(last: Padded, before: Padded, weights: _Weights, margin: int = 0) -> Padded:
            center = grid.get_shifted(last, 0, margin)
            change = weights.ahead * center - weights.behind * grid.get_shifted(before, 0, margin)
            flow = compute_padded_diffusion(grid, last, conductances, margin=margin)
            return center + change + weights.push * flow

        # Without the barriers, XLA computes a stencil once more for each use of it.
        between = run_stage(grid.pad(self.last), self.before, weights[0], grid.halo_width)
        between = lax.optimization_barrier(between)
        return _Pair(lax.optimization_barrier(run_stage(between, self.last, weights[1])), between)


def _run_stages(
    saves: bool,
    grid: Grid,
    field: Field,
    conductances: Conductance,
    step: Array,
    stage_count: Array,
) -> tuple:
    """Return the last two polynomials, and for reverse mode the derivative of the lower one.

    All members of a batch end together, so some start late.
    """
    pair_count = (eqxi.unvmap_max(stage_count) + 1) // 2

    def run_two_stages(index: Array, carry: tuple[_Pair, Any]) -> tuple[_Pair, Any]:
        (pair, derivative), degree = carry, stage_count - 2 * (pair_count - index)
        if saves:  # P′ₛ₋₁ is the sum of (2k + 1) Pₖ over k = s − 2, s − 4, ...
            derivative += jnp.maximum(2 * degree + 1, 0) * pair.last
        rows = (_compute_weights(degree + j, field.dtype) for j in (1, 2))
        weights = [_Weights(m, m, step * push) for m, push in rows]
        return pair.advance(grid, conductances, weights), derivative

    initial = _Pair.build(grid, field), jnp.zeros_like(field) if saves else None
    ends, derivative = repeat(run_two_stages, initial, 0, pair_count)
    ends = [grid.get_shifted(end, 0) for end in ends]
    return ends, (), (ends, derivative)


def _reverse_stages(
    cotangents: list[Field],
    requires_gradient: tuple,
    saved: tuple[list[Field], Field],
    grid: Grid,
    field: Field,
    conductances: Conductance,
    step: Array,
    stage_count: Array,
) -> tuple:
    """Diffusion is symmetric, so the adjoint runs the same stencil; JAX's own would scatter.

    Between −1 and 1 the recurrence is as stable backward as forward, so no stage is stored. Only
    the conductances' cotangent needs the stages.
    """
    (ends, derivative), needs_stages = saved, any(requires_gradient[2])

    def compute_rise(padded: Padded, stride: int) -> Field:
        return grid.get_shifted(padded, stride) - grid.get_shifted(padded, 0)

    def reverse_two_stages(index: Array, carry: tuple) -> tuple:
        (*pairs, totals), undoing, pulling, pushes = carry, [], [], []
        for j in stage_count - 2 * index, stage_count - 2 * index - 1:
            momentum, push = _compute_weights(j, field.dtype)
            inverse = (j > 1) / jnp.maximum(momentum, 0.5)
            later_momentum = jnp.where(j < stage_count, _compute_weights(j + 1, field.dtype)[0], 1)
            undoing.append(_Weights(inverse, inverse, step * push * inverse))
            pulling.append(_Weights(momentum, later_momentum, step * push))
            pushes.append(push)
        after = [
            pair.advance(grid, conductances, weights)
            for pair, weights in zip(pairs, (pulling, undoing), strict=False)
        ]
        if not needs_stages:
            return *after, totals
        terms = [grid.pad(pair.last) for pair in pairs], [pair.before for pair in after]
        for push, (adjoint, state) in zip(pushes, terms, strict=True):
            totals = [
                total - push * compute_rise(state, stride) * compute_rise(adjoint, stride)
                for total, stride in zip(totals, grid.strides, strict=True)
            ]
        return *after, totals

    adjoint = _Pair.build(grid, cotangents[0], -cotangents[1])
    initial = adjoint, []
    if needs_stages:
        initial = adjoint, _Pair.build(grid, *ends[::-1]), [jnp.zeros_like(field)] * grid.ndim
    adjoint, *_, totals = repeat(reverse_two_stages, initial, 0, (stage_count + 1) // 2)
    if needs_stages:
        faces = (grid.get_shifted(k, 0) for k in conductances)
        of_step = sum(k @ total for k, total in zip(faces, totals, strict=True))
        conductances = tuple(grid.pad(step * total) for total in totals)
    else:  # by P′ₛ = x P′ₛ₋₁ + s Pₛ₋₁
        lower = compute_diffusion(grid, derivative, conductances)
        upper = lower + compute_diffusion(grid, step * lower + stage_count * ends[1], conductances)
        of_step = cotangents[0] @ upper + cotangents[1] @ lower
    return grid, adjoint.last, conductances, of_step, stage_count

"""Least squares within bounds, for many small problems at once under `batch_map`.

Levenberg–Marquardt with an active set. Optimistix has no bounds, and a transform that hides them
converges slowly to the optima that lie on one, as most do here.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float
from scipy.stats import qmc

_CANDIDATES_PER_START = 8
_SCOUTING_STEPS = 20
_MAX_DAMPING = 1e8


class Optimum(NamedTuple):
    point: Array
    sum_of_squares: Array
    converged: Array


class _State(NamedTuple):
    point: Array
    cost: Array
    slope: Array
    curvature: Array
    damping: Array
    done: Array
    steps: Array


def bounded_least_squares(
    residuals: Callable[[Array], Array],
    lower: Float[Array, " size"],
    upper: Float[Array, " size"],
    *,
    starts: int = 8,
    max_steps: int = 300,
) -> Optimum:
    """The best of several descents, each from the best of its own quasi-random points.

    Most settle within a few steps; after that, only the lowest goes on.
    """

    def in_cube(share: Array) -> Array:
        return residuals(lower + (upper - lower) * share)

    size = len(lower)
    count = starts * _CANDIDATES_PER_START
    points = qmc.Halton(size, rng=0).random(count)
    # Each start has a slab of the cube to itself, so that the starts stay apart.
    candidates = jnp.asarray(points[points[:, -1].argsort()].reshape(starts, -1, size))
    costs = jax.vmap(jax.vmap(lambda share: jnp.sum(in_cube(share) ** 2)))(candidates)
    first = candidates[jnp.arange(starts), jnp.nan_to_num(costs, nan=jnp.inf).argmin(1)]
    scouts = jax.vmap(lambda share: _descend(in_cube, _begin(share), _SCOUTING_STEPS))(first)
    leader = jax.tree.map(lambda part: part[scouts.cost.argmin()], scouts)
    end = _descend(in_cube, leader, max_steps)
    return Optimum(lower + (upper - lower) * end.point, end.cost, end.done & jnp.isfinite(end.cost))


def _begin(point: Array) -> _State:
    """With no slope yet, the first step only evaluates the point."""
    flat = jnp.zeros(len(point)), jnp.zeros((len(point), len(point)))
    return _State(point, jnp.array(jnp.inf), *flat, jnp.array(0.1), jnp.array(False), jnp.array(0))


def _descend(residuals: Callable[[Array], Array], state: _State, max_steps: int) -> _State:
    size, tolerance = len(state.point), max(1e-11, 10 * float(jnp.finfo(state.cost.dtype).eps))

    def step(state: _State) -> _State:
        move = _move(state)
        trial = jnp.clip(state.point + move, 0, 1)
        values, linear = jax.linearize(residuals, trial)
        rows = jax.vmap(linear)(jnp.eye(size))
        cost = values @ values

        move = trial - state.point
        promised = -2 * state.slope @ move - move @ state.curvature @ move
        gain, better = state.cost - cost, cost < state.cost
        quality = jnp.clip(gain / jnp.maximum(promised, 1e-30), 0, 1)
        factor = jnp.where(better, jnp.maximum(0.2, 1 - (2 * quality - 1) ** 3), 4.0)
        settled = jnp.maximum(jnp.abs(gain), jnp.abs(promised)) <= tolerance * (cost + 1e-6)
        old = state.point, state.cost, state.slope, state.curvature
        new = trial, cost, rows @ values, rows @ rows.T
        return _State(
            *(jnp.where(better, a, b) for a, b in zip(new, old, strict=True)),
            damping=jnp.maximum(state.damping * factor, tolerance),
            done=settled | (state.damping > _MAX_DAMPING),
            steps=state.steps + 1,
        )

    return lax.while_loop(lambda state: ~state.done & (state.steps < max_steps), step, state)


def _move(state: _State) -> Array:
    """The damped Gauss–Newton step of the coordinates that no bound holds back."""
    point, slope, identity = state.point, state.slope, jnp.eye(len(state.point))
    damped = state.curvature + identity * (state.damping * jnp.diag(state.curvature).mean() + 1e-30)

    def solve(held: Array, held_move: Array) -> Array:
        matrix = jnp.where(held[:, None], identity, damped)
        return jnp.linalg.solve(matrix, jnp.where(held, held_move, -slope))

    held = ((point <= 0) & (slope > 0)) | ((point >= 1) & (slope < 0))
    move = solve(held, jnp.zeros_like(point))
    # Coordinates that would cross a bound stop on it, and the others adapt to that.
    allowed = jnp.clip(point + move, 0, 1)
    return solve(held | (allowed != point + move), allowed - point)

"""Share out a budget by projected gradient descent, under `jit` and `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from difftumor.core.batching import batch_map

_BISECTIONS = 50


def allocate(
    cost: Callable[[Array], Array],
    start: Float[Array, " size"],
    upper: Float[Array, " size"],
    budget: ArrayLike,
    steps: int = 150,
) -> Array:
    """A local minimum of `cost` over amounts from 0 to `upper` whose sum is at most `budget`."""
    cost_and_slope = jax.value_and_grad(cost)

    def step(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        amounts, height, slope, length = state
        direction = slope / (jnp.abs(slope).max() + 1e-30)
        trial = _project(amounts - length * upper.max() * direction, upper, budget)
        new = trial, *cost_and_slope(trial)
        better = new[1] < height
        kept = (jnp.where(better, a, b) for a, b in zip(new, state, strict=False))
        return *kept, jnp.where(better, jnp.minimum(1.5 * length, 100), length / 3)

    first = _project(start, upper, budget)
    return lax.fori_loop(0, steps, step, (first, *cost_and_slope(first), jnp.array(0.1)))[0]


def allocate_rows(
    cost: Callable[..., Array], start: Any, upper: Any, budget: Any, items: Any, *shared: Any
) -> np.ndarray:
    """`allocate` for each row of the arguments, with the cost `cost(amounts, item, *shared)`."""
    return batch_map(_allocate_row, (start, upper, budget, items), cost, shared)


def _allocate_row(row: tuple, cost: Callable[..., Array], shared: tuple) -> Array:
    start, upper, budget, item = row
    return allocate(lambda amounts: cost(amounts, item, *shared), start, upper, budget)


def _project(amounts: Array, upper: Array, budget: ArrayLike) -> Array:
    """The nearest allowed amounts: all are lowered alike, by the least that meets the budget."""

    def halve(_: int, ends: Array) -> Array:
        middle = ends.mean()
        over = jnp.clip(amounts - middle, 0, upper).sum() > budget
        return ends.at[jnp.where(over, 0, 1)].set(middle)

    ends = lax.fori_loop(0, _BISECTIONS, halve, jnp.array([0.0, jnp.maximum(amounts.max(), 0)]))
    return jnp.clip(amounts - ends[1], 0, upper)

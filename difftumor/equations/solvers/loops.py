"""Loops that also run inside a user's `jax.shard_map`, and reverse mode for traced counts."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def mark_varying(tree: PyTree) -> PyTree:
    """Under `shard_map`, `tree` marked as differing between devices."""
    axes = jax.sharding.get_abstract_mesh().manual_axes

    def mark_leaf(leaf: Array) -> Array:
        same = tuple(axis for axis in axes if axis not in jax.typeof(leaf).mat.varying)
        return jax.lax.pcast(leaf, same, to="varying") if same else leaf

    return jax.tree.map(mark_leaf, tree) if axes else tree


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], start: Any, *rest: Any, **options: Any
) -> Any:
    """`lax.scan`, for a start that is the same on all devices although the steps are not."""
    return jax.lax.scan(step, mark_varying(start), *rest, **options)


def repeat(step: Callable[[Array, PyTree], PyTree], state: PyTree, start: Any, stop: Any) -> PyTree:
    """`lax.fori_loop` to the largest `stop` of a `vmap`; `step` must ignore any index past its own.

    A loop with a count per batch member would copy its whole state in each iteration.
    """
    return jax.lax.fori_loop(
        start, eqxi.unvmap_max(stop), lambda *args: mark_varying(step(*args)), mark_varying(state)
    )


def allocate_history(state: PyTree, capacity: int) -> PyTree:
    """Buffers for `capacity` states."""
    return jax.tree.map(lambda x: jax.lax.empty((capacity, *x.shape), x.dtype), state)


def record_state(history: PyTree, index: Array | int, state: PyTree) -> PyTree:
    """Store `state` in row `index` of `history`, clamped to its rows."""
    return jax.tree.map(
        lambda rows, x: jax.lax.dynamic_update_index_in_dim(
            rows, x, jnp.clip(index, 0, len(rows) - 1), 0
        ),
        history,
        state,
    )


def backpropagate(
    step: Callable[[PyTree, Array, PyTree], PyTree],
    arguments: PyTree,
    requires_gradient: PyTree,
    initial_state: PyTree,
    count: Array,
    cotangent: PyTree,
    capacity: int,
) -> tuple[PyTree, PyTree]:
    """Reverse mode of `count` calls of `step(arguments, index, state)`, for a traced `count`.

    The states are recomputed in blocks of `capacity`, the last block first. That first pass leaves
    checkpoints, from which the earlier blocks start.

    Returns:
        The cotangents of `initial_state` and of `arguments`; the latter only where required.
    """
    active, inactive = eqx.partition(arguments, requires_gradient)
    count, checkpoint_count = eqxi.unvmap_max(count), 1 + capacity // 4
    block_count = -(-count // capacity)
    spacing = capacity * -(-block_count // checkpoint_count)

    def reverse_block(number: Array, carry: tuple) -> tuple:
        cotangents, history, checkpoints = carry
        first = (block_count - 1 - number) * capacity
        stop = jnp.minimum(first + capacity, count)

        def recompute(index: Array, carry: tuple) -> tuple:
            state = step(arguments, index, carry[0])
            history = record_state(carry[1], index + 1 - first, state)
            return state, history, record_state(carry[2], index // spacing + 1, state)

        row = jnp.where(number == 0, 0, first // spacing)
        state = jax.tree.map(lambda rows: rows[row], checkpoints)
        buffers = record_state(history, 0, state), checkpoints
        _, history, checkpoints = repeat(recompute, (state, *buffers), row * spacing, stop - 1)

        def reverse_step(offset: Array, cotangents: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            index = stop - 1 - offset
            state = jax.tree.map(lambda rows: rows[index - first], history)
            _, pull = jax.vjp(lambda y, a: step(eqx.combine(a, inactive), index, y), state, active)
            of_state, of_arguments = pull(cotangents[0])
            return of_state, jax.tree.map(jnp.add, cotangents[1], of_arguments)

        return repeat(reverse_step, cotangents, 0, stop - first), history, checkpoints

    # One more row absorbs the states past the last checkpoint.
    checkpoints = record_state(
        allocate_history(initial_state, checkpoint_count + 1), 0, initial_state
    )
    cotangents = cotangent, jax.tree.map(jnp.zeros_like, active)
    carry = cotangents, allocate_history(initial_state, capacity), checkpoints
    of_state, of_arguments = repeat(reverse_block, carry, 0, block_count)[0]
    return of_state, eqx.combine(of_arguments, inactive)

"""Autonomous ODEs with a closed-form solution, whose state jumps at given times."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from difftumor.equations.solvers.loops import scan


def solve_with_jumps(
    flow: Callable[[PyTree, Array], PyTree],
    jump: Callable[[PyTree, Array], PyTree],
    start: PyTree,
    start_time: ArrayLike,
    event_times: Float[ArrayLike, " events"],
    event_sizes: Float[ArrayLike, " events"],
    times: Float[ArrayLike, " times"],
) -> PyTree:
    """The state at each of `times`, just before any event at that very time.

    Times and events may come in any order. Those before `start_time` give NaN.

    Args:
        flow: `flow(state, duration)` is the state after a stretch without events.
        jump: `jump(state, size)` is the state after an event.
    """
    event_times, times = jnp.asarray(event_times, float), jnp.asarray(times, float)
    order = jnp.argsort(event_times)
    marks = jnp.append(jnp.asarray(start_time, float), event_times[order])

    def flow_forward(state: PyTree, duration: Array) -> PyTree:
        after = flow(state, jnp.where(duration < 0, 0.0, duration))
        return jax.tree.map(lambda part: jnp.where(duration < 0, jnp.nan, part), after)

    def pass_event(state: PyTree, event: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
        wait, size = event
        return jump(flow_forward(state, wait), size), state

    events = jnp.diff(marks), jnp.asarray(event_sizes, float)[order]
    last, earlier = scan(pass_event, start, events)
    passed = jnp.sum(event_times < times[:, None], axis=1)
    latest = jax.tree.map(lambda a, b: jnp.concatenate([a, b[None]])[passed], earlier, last)
    return jax.vmap(flow_forward)(latest, times - marks[passed])

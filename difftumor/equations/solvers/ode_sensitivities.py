"""Derivatives of any order of an adaptive solve, from its forward sensitivities.

The solver carries the sensitivities beside the state, so their error is controlled too. JAX sees
a product with the Jacobian, which it can transpose; reverse mode therefore needs no stored steps.

An augmented state is a list of arrays, which doubles in length with each order. The second half
holds the derivatives of the first half, along a new last axis.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

type Arrays = list[Array]
type StateFunction = Callable[[Arrays, Arrays], Arrays]


class Perturbation(NamedTuple):
    """One order of differentiation: the indices of its inputs, and a scale for each number.

    A scale is the input's magnitude, so that a sensitivity has the unit of its state.
    """

    indices: tuple[int, ...]
    scales: Array


def augment(function: StateFunction, perturbations: Sequence[Perturbation]) -> StateFunction:
    """Extend `function(inputs, state)` to an augmented state."""
    if not perturbations:
        return function
    lower_order = augment(function, perturbations[:-1])
    indices, scales = perturbations[-1]

    def augmented(inputs: Arrays, state: Arrays) -> Arrays:
        perturbed, half = [inputs[index] for index in indices], len(state) // 2
        unravel = ravel_pytree(perturbed)[1]

        def evaluate(perturbed: Arrays, state: Arrays) -> Arrays:
            replacements = dict(zip(indices, perturbed, strict=True))
            return lower_order([replacements.get(i, x) for i, x in enumerate(inputs)], state)

        def push_forward(direction: Array, tangents: Arrays) -> tuple[Arrays, Arrays]:
            return jax.jvp(evaluate, (perturbed, state[:half]), (unravel(direction), tangents))

        values, tangents = jax.vmap(push_forward, -1, (None, -1))(jnp.diag(scales), state[half:])
        return values + tangents

    return augmented


def solve_differentiably(
    solve: Callable[[Arrays, list[Perturbation]], tuple[Arrays, PyTree]],
    inputs: Arrays,
    orders: tuple[tuple[int, ...], ...] = (),
) -> tuple[Arrays, PyTree]:
    """Call `solve`, which returns an augmented result and a status, with a derivative rule.

    Args:
        orders: For each order of differentiation so far, the indices of its inputs.
    """

    @jax.custom_jvp
    @_batch_sequentially_on_cpu
    def call(*inputs: Array) -> tuple[Arrays, PyTree]:
        perturbations = [_build_perturbation(inputs, indices) for indices in orders]
        results, status = solve(list(inputs), perturbations)
        divisors = [jnp.ones(())]
        for perturbation in perturbations:
            divisors += [divisor[..., None] * perturbation.scales for divisor in divisors]
        return [result / d for result, d in zip(results, divisors, strict=True)], status

    @partial(call.defjvp, symbolic_zeros=True)
    def _(inputs: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        indices = tuple(
            index
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        )
        results, status = solve_differentiably(solve, list(inputs), (*orders, indices))
        half, direction = len(results) // 2, ravel_pytree([tangents[i] for i in indices])[0]
        status_tangent = jax.tree.map(
            lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), status
        )
        result_tangents = [jnp.sum(jacobian * direction, -1) for jacobian in results[half:]]
        return (results[:half], status), (result_tangents, status_tangent)

    return call(*inputs)


def _build_perturbation(inputs: Sequence[Array], indices: tuple[int, ...]) -> Perturbation:
    magnitudes = jnp.abs(ravel_pytree([inputs[index] for index in indices])[0])
    # Products of several scales must not underflow.
    is_usable = magnitudes > jnp.finfo(magnitudes.dtype).tiny ** 0.25
    return Perturbation(indices, jnp.where(is_usable, magnitudes, 1))


def _batch_sequentially_on_cpu(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Under `vmap` on a CPU, loop over the items, so that none waits for the slowest."""
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def _(axis_size: int, is_batched: list[bool], *inputs: Array) -> tuple[PyTree, PyTree]:
        rows = [x if batched else None for x, batched in zip(inputs, is_batched, strict=True)]

        def merge(row: list[Any]) -> Arrays:
            return [x if item is None else item for x, item in zip(inputs, row, strict=True)]

        def loop() -> PyTree:
            return jax.lax.map(lambda row: wrapped(*merge(row)), rows)

        def vectorize() -> PyTree:
            return jax.vmap(lambda row: function(*merge(row)))(rows)

        if jax.default_backend() == "cpu":  # This saves a trace.
            result = loop()
        else:
            result = jax.lax.platform_dependent(cpu=loop, default=vectorize)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *inputs: wrapped(*inputs)

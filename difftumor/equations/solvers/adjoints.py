"""A hand-written reverse mode that, unlike `jax.custom_vjp`, leaves forward mode working."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive, unmapped_aval
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree

from difftumor.equations.solvers.loops import backpropagate, mark_varying


def iterate(
    step: Callable[[PyTree, Array, PyTree], PyTree],
    is_unfinished: Callable[[PyTree, Array, PyTree], Array],
    arguments: PyTree,
    state: PyTree,
    capacity: int,
    *,
    is_sequential: bool = False,
) -> PyTree:
    """A while loop with forward and reverse mode. Both functions take `(arguments, index, state)`.

    `state` holds floats. Under `vmap` all members step until the last has finished, so `step` must
    leave a finished state unchanged. Reverse mode recomputes the states, and holds `capacity` of
    them at a time. For `is_sequential`, see `with_adjoint`.
    """
    arrays, static = eqx.partition(arguments, eqx.is_array)

    @jax.jit  # One trace serves the loop, its recomputation and its derivatives.
    def run_step(arrays: PyTree, index: Array, state: PyTree) -> PyTree:
        return mark_varying(step(eqx.combine(arrays, static), index, state))

    def run_loop(_: bool, arrays: PyTree, state: PyTree) -> tuple:
        count, state = jax.lax.while_loop(
            lambda carry: eqxi.unvmap_any(is_unfinished(eqx.combine(arrays, static), *carry)),
            lambda carry: (carry[0] + 1, run_step(arrays, *carry)),
            (jnp.zeros((), int), state),
        )
        return state, (), count

    def reverse(
        cotangent: PyTree, required: tuple, count: Array, arrays: PyTree, state: PyTree
    ) -> tuple:
        return backpropagate(run_step, arrays, required[0], state, count, cotangent, capacity)[::-1]

    return with_adjoint(run_loop, reverse, arrays, state, is_sequential=is_sequential)[0]


def map_sequentially(function: Callable) -> Callable:
    """`function`, of which a CPU computes the members of a `vmap` in turn. It has no reverse mode.

    That suits a loop over large arrays, which then stay in the cache and wait for no other member.
    """
    return sequential_vmap(function) if jax.default_backend() == "cpu" else function


def with_adjoint(
    function: Callable[..., tuple[PyTree, PyTree, PyTree]],
    adjoint: Callable[..., PyTree],
    *arguments: PyTree,
    is_sequential: bool = False,
) -> tuple[PyTree, PyTree]:
    """Return `value` and `auxiliary` of `function(saves, *arguments)`, with a custom reverse mode.

    `function` returns `(value, auxiliary, saved)`. `auxiliary` holds floats without derivatives,
    and `saved` is used only if `saves` is True. Reverse mode calls
    `adjoint(cotangent, requires_gradient, saved, *arguments)`, where `requires_gradient` has the
    structure of `arguments`. It returns the cotangents in that structure, with any value where none
    is required. Neither function may close over a traced value.

    With `is_sequential`, the value and the adjoint go through `map_sequentially`.
    """
    leaves, structure = jax.tree.flatten(mark_varying(arguments))
    vectorize: Callable = map_sequentially if is_sequential else lambda function: function

    @jax.custom_jvp
    def call(*leaves: Array) -> tuple[PyTree, PyTree]:
        def compute(*leaves: Array) -> tuple[PyTree, PyTree]:
            return function(False, *structure.unflatten(leaves))[:2]

        return vectorize(compute)(*leaves)

    @partial(call.defjvp, symbolic_zeros=True)
    def _(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        is_active = [
            not isinstance(tangent, SymbolicZero) and jnp.issubdtype(primal.dtype, jnp.floating)
            for primal, tangent in zip(primals, tangents, strict=True)
        ]
        active, count = [i for i, flag in enumerate(is_active) if flag], len(primals)
        value, auxiliary, saved = vectorize(partial(function, True))(*structure.unflatten(primals))
        saved, saved_structure = jax.tree.flatten(saved)
        known_count, (results, value_structure) = count + len(saved), jax.tree.flatten(value)

        def push(*operands: Array) -> list[Array]:
            def call_with(*values: Array) -> list[Array]:
                given = dict(enumerate(operands[:count])) | dict(zip(active, values, strict=True))
                return jax.tree.leaves(function(False, *structure.unflatten(given.values()))[0])

            return jax.jvp(call_with, [operands[i] for i in active], list(operands[known_count:]))[
                1
            ]

        def pull(of_results: list[Array], *known: Array) -> list[Array]:
            cotangent = value_structure.unflatten(of_results)
            given = saved_structure.unflatten(known[count:]), *structure.unflatten(known[:count])
            cotangents = adjoint(cotangent, structure.unflatten(is_active), *given)
            return [structure.flatten_up_to(cotangents)[i] for i in active]

        operands = *primals, *saved, *(tangents[i] for i in active)
        types = tuple(map(jax.typeof, results))
        tangent = value_structure.unflatten(
            _tangent.bind(
                *operands, push=push, pull=vectorize(pull), known_count=known_count, types=types
            )
        )
        return (value, auxiliary), (tangent, jax.tree.map(jnp.zeros_like, auxiliary))

    return call(*leaves)


def _push(*operands: Array, push: Callable, **_: Any) -> list[Array]:
    return push(*operands)


def _pull(cotangent: Any, *operands: Any, pull: Callable, known_count: int, **_: Any) -> list[Any]:
    cotangents = pull(list(map(ad.instantiate_zeros, cotangent)), *operands[:known_count])
    return [None] * known_count + [
        value if ad.is_undefined_primal(operand) else None
        for value, operand in zip(cotangents, operands[known_count:], strict=True)
    ]


def _jvp(primals: Any, tangents: Any, *, push: Callable, **_: Any) -> tuple[Any, Any]:
    return jax.jvp(push, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _batch(
    operands: Any, axes: Any, *, push: Callable, pull: Callable, known_count: int, types: Any
) -> tuple[list[Array], list[int]]:
    """Batch both directions. All tangents get a leading axis, so that `pull` need not sum any."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    tangents = [
        jnp.broadcast_to(x, (size, *jnp.shape(x))) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands[known_count:], axes[known_count:], strict=True)
    ]
    known_axes = tuple(axes[:known_count])
    batched = _tangent.bind(
        *operands[:known_count],
        *tangents,
        push=jax.vmap(push, (*known_axes, *[0] * len(tangents))),
        pull=jax.vmap(pull, (0, *known_axes)),
        known_count=known_count,
        types=tuple(unmapped_aval(size, 0, aval) for aval in types),
    )
    return batched, [0] * len(batched)


# The tangent map as one operation, so that its transpose can be given.
_tangent = Primitive("tangent")
_tangent.multiple_results = True
_tangent.def_impl(_push)
_tangent.def_abstract_eval(lambda *operands, types, **_: types)
mlir.register_lowering(_tangent, mlir.lower_fun(_push, multiple_results=True))
ad.primitive_jvps[_tangent] = _jvp
ad.primitive_transposes[_tangent] = _pull
batching.primitive_batchers[_tangent] = _batch

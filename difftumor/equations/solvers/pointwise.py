"""What the trace of a function of images shows: its inputs, and whether it is pointwise."""

import itertools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array, PyTree

from difftumor.core.tracing import iterate_equations

_POINTWISE_PRIMITIVES = frozenset(
    "abs add and broadcast_in_dim clamp convert_element_type custom_jvp_call div eq exp expm1 ge "  # noqa: SIM905
    "gt integer_pow jit le log log1p logistic lt max min mul ne neg not or pow rsqrt select_n sign "
    "sqrt square sub tanh".split()
)


def list_inputs(
    function: Callable[[dict[str, Array]], PyTree], arrays: dict[str, Array]
) -> list[str]:
    """The names of the `arrays` on which the result of `function` depends."""
    jaxpr = jax.make_jaxpr(lambda x: eqx.filter(function(x), eqx.is_array))(arrays).jaxpr
    return list(itertools.compress(sorted(arrays), dce_jaxpr(jaxpr, True)[1][-len(arrays) :]))


def is_image(value: Any, shape: tuple[int, ...]) -> bool:
    """Whether the leading axes of `value` are those of an image of `shape`."""
    return getattr(value, "shape", ())[: len(shape)] == shape


def is_pointwise(
    function: Callable[..., PyTree], shape: tuple[int, ...], *arguments: PyTree
) -> bool:
    """Whether `function` holds no image of `shape` itself, and combines no two voxels."""
    arrays, static = eqx.partition(arguments, eqx.is_array)

    def call(arrays: PyTree) -> PyTree:
        return eqx.filter(function(*eqx.combine(arrays, static)), eqx.is_array)

    jaxpr = jax.make_jaxpr(call)(arrays).jaxpr
    constants = [*jaxpr.constvars, *(v for v in jaxpr.outvars if isinstance(v, Literal))]
    for equation in iterate_equations(jaxpr):
        constants += [value for value in equation.invars if isinstance(value, Literal)]
        constants += getattr(equation.params.get("jaxpr"), "consts", [])
        types = [value.aval for value in (*equation.invars, *equation.outvars)]
        if any(is_image(aval, shape) for aval in types) and not (
            equation.primitive.name in _POINTWISE_PRIMITIVES
            and all(aval.shape in ((), shape) for aval in types)
        ):
            return False
    return not any(is_image(getattr(value, "aval", value), shape) for value in constants)

"""Detection of edits to user code, so that no cached trace or program outlives one.

A global, a helper or a closed-over array can change while the function that reads it keeps its
identity. User code is therefore traced again at each top-level call, and the cached programs are
keyed on a digest of that trace.
"""

import enum
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any
from uuid import uuid4

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from difftumor.core.checkpoint import compute_key

_LIBRARIES = frozenset(
    {"builtins", "difftumor", "blackjax", "diffrax", "equinox", "jax", "lineax", "numpy", "numpyro"}
    | {"jaxlib", "optax", "optimistix", "types"}
)
_DATA_TYPES = (str, bytes, int, float, enum.Enum, np.ndarray, np.generic, np.dtype, jax.Array)

# Part of the key of all of JAX's trace caches, such as those of `jit` helpers and `scan` bodies.
code_version = jax.make_user_context(None)

_versions: ContextVar[dict[Any, str] | None] = ContextVar("versions", default=None)


@contextmanager
def freeze_user_code() -> Iterator[None]:
    """Assume that user code is not edited inside the block."""
    token = _versions.set(get_known_versions())
    try:
        yield
    finally:
        _versions.reset(token)


def is_top_level() -> bool:
    """Whether the caller is the user, and not a method or study."""
    return _versions.get() is None


def get_known_versions() -> dict[Any, str]:
    """Return the code versions of the enclosing `freeze_user_code` block; empty outside one."""
    versions = _versions.get()
    return {} if versions is None else versions


def has_user_code(root: object, get_children: Callable[[Any], Any] = gc.get_referents) -> bool:
    """Whether `root` refers to a function or class that is defined outside the libraries."""
    pending, visited = [root], {}
    while pending:
        value = pending.pop()
        if id(value) in visited or isinstance(value, _DATA_TYPES):
            continue
        visited[id(value)] = value
        definition = value if isinstance(value, type | FunctionType) else type(value)
        if str(definition.__module__).partition(".")[0] not in _LIBRARIES:
            return True
        if isinstance(value, FunctionType):
            pending.extend(value.__closure__ or ())
        elif not isinstance(value, type):
            pending.extend(get_children(value))
    return False


def compute_code_version(function: Callable[..., Any], *argument_types: Any) -> str:
    """Trace `function` past all caches and return its digest; a unique one if it cannot have any.

    The trace does not show the code of a callback or of a custom derivative.
    """
    with code_version(unique_version := uuid4().hex):
        traced = jax.jit(lambda *args: function(*args), keep_unused=True).trace(*argument_types)
        jaxpr = traced.jaxpr.jaxpr
        if has_callback(jaxpr) or any(map(_is_user_derivative, iterate_equations(jaxpr))):
            return unique_version
        return compute_program_digest(traced.lower())


def compute_program_digest(lowered: Any) -> str:
    """Hash a lowered program with its constants, of which the text omits the large ones."""
    constants = map(to_numpy, lowered._lowering.const_args)
    return compute_key([jax.__version__, lowered.as_text(), *constants])


def has_callback(jaxpr: Jaxpr) -> bool:
    """Whether results come from Python code on the host, other than Equinox's error reports."""
    return any(
        getattr(equation.params["callback"].callback_func, "__module__", "") != "equinox._errors"
        for equation in iterate_equations(jaxpr)
        if equation.primitive.name in ("pure_callback", "io_callback")
    )


def iterate_equations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Yield the equations of `jaxpr` and of all jaxprs nested in it."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def is_key(leaf: Any) -> bool:
    """Whether `leaf` is an array of typed random keys."""
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def to_numpy(leaf: Any) -> np.ndarray:
    """Copy an array to the host; random keys become their data."""
    return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)


def _is_user_derivative(equation: Any) -> bool:
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return False
    source_path = Path(equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or "")
    directories = [
        path for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ())
    ]
    return not any(map(source_path.is_relative_to, directories))

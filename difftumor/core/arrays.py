"""Conversion and comparison of the arrays that a Problem is given."""

import copy
import operator
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
import pandas as pd

from difftumor.core.tracing import to_numpy
from difftumor.errors import InputError

_MIN_RESOLVED_STEPS = 1e3  # between an array's extremes, in units of its last place


def are_equal(first: Any, second: Any) -> bool:
    """Whether two pytrees have the same structure and values, with NaN equal to NaN."""
    (leaves, structure), (other_leaves, other_structure) = map(jax.tree.flatten, (first, second))

    def are_leaves_equal(leaf: Any, other: Any) -> bool:
        if eqx.is_array_like(leaf) and eqx.is_array_like(other):
            return np.array_equal(to_numpy(leaf), to_numpy(other), equal_nan=True)
        return leaf == other

    return structure == other_structure and all(
        leaf is other or are_leaves_equal(leaf, other)
        for leaf, other in zip(leaves, other_leaves, strict=True)
    )


def copy_arrays(tree: Any) -> Any:
    """Copy the arrays that the caller could still edit, and promote floats to the precision."""
    float_type = jnp.result_type(float)

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = leaf.copy()
        elif isinstance(leaf, pd.Series | pd.Index):
            leaf = np.array(leaf)
        is_float = eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
        if is_float and leaf.dtype.itemsize < float_type.itemsize:
            _check_resolution(leaf)
            return leaf.astype(float_type)
        return leaf

    leaves, structure = jax.tree.flatten(tree)
    copies = list(map(copy_leaf, leaves))
    is_unchanged = all(map(operator.is_, leaves, copies, strict=True))
    return tree if is_unchanged else structure.unflatten(copies)


def _check_resolution(values: Any) -> None:
    if isinstance(values, jax.core.Tracer) or not np.isfinite(values).any():
        return
    finite = np.asarray(values)[np.isfinite(values)]
    if 0 < np.ptp(finite) < _MIN_RESOLVED_STEPS * np.spacing(abs(finite).max()):
        raise InputError(
            f"An array from {finite.min():.10g} to {finite.max():.10g} is {finite.dtype}, which "
            "has rounded its differences. Create it with NumPy, or after configure()."
        )


def convert_lists(noise: Any) -> Any:
    """Convert the noise settings that are lists of numbers to arrays."""

    def is_list(node: Any) -> bool:
        is_sequence = isinstance(node, list | tuple) and len(node) > 0
        return is_sequence and all(isinstance(x, int | float) or is_list(x) for x in node)

    if not any(map(is_list, jax.tree.leaves(noise, is_list))):
        return noise
    return jax.tree.map(lambda x: np.array(x) if is_list(x) else x, noise, is_leaf=is_list)


def replace_fields[T](module: T, **fields: Any) -> T:
    """Copy a module with other fields, static ones included, without running `__init__`."""
    module = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(module, name, value)
    return module

"""Pytrees at the boundary of a Problem: their keys, and parameters as flat vectors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from difftumor.errors import InputError


def flatten_by_key(
    tree: PyTree, is_leaf: Callable[[str, Any], bool] = lambda key, node: False
) -> tuple[dict[str, Any], Any]:
    """Return the leaves by key, such as `layers.0.weight`, and the structure; the root is ""."""

    def format_key(path: Any) -> str:
        return jax.tree_util.keystr(path, simple=True, separator=".")

    items, structure = jax.tree.flatten_with_path(
        tree, lambda path, node: is_leaf(format_key(path), node), is_leaf_takes_path=True
    )
    leaves = {format_key(path): leaf for path, leaf in items}
    if len(leaves) < len(items):
        raise InputError(f"Two leaves of a pytree have the same key, among {list(leaves)}.")
    return leaves, structure


def join_key(name: str, key: str) -> str:
    """Qualify `name` with the key of a leaf, unless that is the root."""
    return f"{name}.{key}" if key else name


def check_keys(subject: str, keys: Sequence[str], reference: str, expected: Sequence[str]) -> None:
    """Raise InputError unless the `keys` of `subject` are the `expected` ones of `reference`."""
    if list(keys) == [""] != list(expected):
        problem = f"{subject} is a single value, but {reference} has the keys {list(expected)}"
    elif list(expected) == [""] != list(keys):
        problem = f"{subject} has the keys {list(keys)}, but {reference} is a single array"
    elif missing := [key for key in expected if key not in keys]:
        problem = f"{subject} lacks the key {missing[0]!r} of {reference}; it has {list(keys)}"
    elif extra := [key for key in keys if key not in expected]:
        problem = f"{subject} has the key {extra[0]!r}, which {reference} lacks"
    else:
        return
    raise InputError(f"{problem}. Give both the same structure.")


def sum_leaves(tree: PyTree) -> Array:
    """Sum all entries of all leaves."""
    first, *others = map(jnp.sum, jax.tree.leaves(tree))
    return sum(others, first)


def ravel_leaves(tree: PyTree) -> Array:
    """Concatenate all entries of all leaves into one vector."""
    return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(tree)])


class TreeLayout(eqx.Module):
    """The map between a pytree and the vector of its floating-point leaves."""

    name: str = eqx.field(static=True)
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = eqx.field(static=True)  # by key
    structure: Any = eqx.field(static=True)
    keys: tuple[str, ...] = eqx.field(static=True)
    # The leaves outside the vector, such as index arrays and activation functions; None elsewhere.
    constant_arrays: tuple[Any, ...]
    constant_objects: tuple[Any, ...] = eqx.field(static=True)

    @classmethod
    def build(cls, name: str, tree: PyTree, like: TreeLayout | None = None) -> Self:
        """Build the layout of the parameter `name`; its vector must match that of `like`."""
        expected = {} if like is None else dict(like.shapes)
        leaves, structure = flatten_by_key(tree, lambda key, _: key in expected)
        shapes = {
            key: np.shape(leaf)
            for key, leaf in leaves.items()
            if key in expected or eqx.is_inexact_array_like(leaf)
        }
        if like is not None:
            check_keys(f"The value of {name}", list(shapes), "its `like`", list(expected))
            for key, shape in expected.items():
                if shapes[key] != shape:
                    raise InputError(
                        f"{join_key(name, key)} must have shape {shape}; got {shapes[key]}."
                    )
        elif not shapes:
            raise InputError(f"The `like` of {name} has no floating-point leaf. Write 0.0, not 0.")
        constants = tuple(None if key in shapes else leaf for key, leaf in leaves.items())
        arrays, objects = eqx.partition(constants, eqx.is_array)
        ordered_shapes = tuple((expected or shapes).items())
        return cls(name, ordered_shapes, structure, tuple(leaves), arrays, objects)

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(shape) for _, shape in self.shapes)

    def flatten(self, value: Any) -> Any:
        """Convert a pytree to its vector. An array is returned as it is."""
        if eqx.is_array_like(value):
            return value
        self.build(self.name, value, self)  # validates the keys and shapes
        shapes = dict(self.shapes)
        leaves = flatten_by_key(value, lambda key, _: key in shapes)[0]
        return ravel_leaves([jnp.asarray(leaves[key], float) for key in shapes])

    def unflatten(self, value: Any) -> PyTree:
        """Convert vectors, with any leading axes, to the pytree. A pytree is returned as it is."""
        if not eqx.is_array(value):
            return value
        if value.shape[-1:] != (self.size,):
            raise InputError(
                f"{self.name} must be a pytree or a vector of length {self.size}; got shape "
                f"{value.shape}."
            )
        constants = eqx.combine(self.constant_arrays, self.constant_objects)
        leaves, offset = dict(zip(self.keys, constants, strict=True)), 0
        for key, shape in self.shapes:
            size = math.prod(shape)
            leaves[key] = value[..., offset : offset + size].reshape(value.shape[:-1] + shape)
            offset += size
        return self.structure.unflatten(leaves.values())


def unflatten_parameters(
    layouts: Mapping[str, TreeLayout], params: Mapping[str, Any]
) -> dict[str, Any]:
    """Convert each of `params` that has a layout to its pytree."""
    return {n: layouts[n].unflatten(x) if n in layouts else x for n, x in params.items()}

"""The designs of many subjects, padded to common shapes and stacked."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Int, PyTree

from difftumor.core.arrays import replace_fields
from difftumor.core.trees import flatten_by_key
from difftumor.errors import InputError

# The fields of events (doses or jumps) in a design: their times, then what scales their effect.
_EVENT_FIELDS = (
    ("dose_times", "dose_amounts", "dose_durations", "compartment_indices"),
    ("jump_times", "jump_amounts"),
)


class Labels:
    """The names of the units of each level. All instances are equal, so names never recompile."""

    def __init__(self, by_level: dict[str, tuple[Hashable, ...]]) -> None:
        self.by_level = by_level

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Labels)

    def __hash__(self) -> int:
        return 0


class Stack(eqx.Module):
    """Pytrees of one structure: the leaves that differ by row, and those that all rows share."""

    rows: PyTree
    shared: PyTree

    @classmethod
    def build(cls, trees: Sequence[PyTree], is_leaf: Callable[[Any], bool] | None = None) -> Stack:
        """Stack the arrays and floats, and the integers that differ."""

        def stack_leaves(*leaves: Any) -> Any:
            is_constant = isinstance(leaves[0], int) and len(set(leaves)) == 1
            return np.stack(leaves) if eqx.is_array_like(leaves[0]) and not is_constant else None

        rows = jax.tree.map(stack_leaves, *trees, is_leaf=is_leaf)
        is_stacked = jax.tree.map(lambda _, row: row is not None, trees[0], rows, is_leaf=is_leaf)
        return cls(rows, eqx.filter(trees[0], is_stacked, inverse=True))

    def assemble(self, row: PyTree) -> PyTree:
        """Build the pytree of one row of `rows`."""
        return eqx.combine(row, self.shared)

    def get_row(self, index: Any) -> PyTree:
        """Return the pytree at `index`, which may be traced."""
        return self.assemble(jax.tree.map(lambda rows: rows[index], self.rows))

    def select_rows(self, indices: Any) -> Stack:
        """Return the stack of the rows at `indices`."""
        return Stack(jax.tree.map(lambda rows: rows[indices], self.rows), self.shared)


class PopulationDesign(eqx.Module):
    """The design of a HierarchicalModel. Build it with `PopulationProblem.build_design`.

    Attributes:
        batches: For each shape of design, the indices of its subjects and their stacked designs.
        covariates: Centered.
        parents: For each level but the last, the index of each unit in the next level.
    """

    batches: tuple[tuple[Int[Array, " rows"], Stack], ...]
    covariates: Any  # shaped (subject, covariate)
    parents: tuple[Any, ...]
    labels: Labels = eqx.field(static=True)

    @property
    def unit_counts(self) -> tuple[int, ...]:
        """The number of units of each level. Compiled code must receive it as an argument."""
        return tuple(map(len, self.labels.by_level.values()))

    def get_subject_design(self, index: int) -> Any:
        """Return the padded design of one subject."""
        indices, stack = next(batch for batch in self.batches if index in np.asarray(batch[0]))
        return stack.get_row(int(np.searchsorted(indices, index)))

    def map_subjects(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Compute `function(design, *rows)` for each subject; `arguments` have a row for each."""
        results = []
        for indices, stack in self.batches:

            def compute(index: Array, row: PyTree, stack: Stack = stack) -> PyTree:
                rows = jax.tree.map(lambda values: jnp.asarray(values)[index], arguments)
                return function(stack.assemble(row), *rows)

            results.append(jax.vmap(compute)(indices, stack.rows))
        if len(results) == 1:
            return results[0]
        order = jnp.argsort(jnp.concatenate([indices for indices, _ in self.batches]))
        return jax.tree.map(lambda *parts: _concatenate_padded(parts)[order], *results)


def _concatenate_padded(parts: Sequence[Array]) -> Array:
    shape = np.max([part.shape for part in parts], axis=0)
    widths = [[(0, 0), *((0, n) for n in (shape - part.shape)[1:])] for part in parts]
    return jnp.concatenate([jnp.pad(x, w, "edge") for x, w in zip(parts, widths, strict=True)])


def convert_sequences(tree: PyTree) -> PyTree:
    """Convert the lists of numbers, the ranges and the pandas columns of `tree` to arrays."""

    def is_sequence(node: Any) -> bool:
        if type(node) is list or (type(node) is tuple and node is tree):
            return all(isinstance(x, int | float | np.number) for x in node)
        return isinstance(node, range | pd.Series | pd.Index)

    def convert_leaf(node: Any) -> Any:
        return np.array(node, float) if is_sequence(node) else node

    return jax.tree.map(convert_leaf, tree, is_leaf=is_sequence)


def stack_designs(designs: Sequence[Any]) -> tuple[tuple[Any, Stack], ...]:
    """Group designs by structure and shapes, and stack each group."""
    groups: dict[Any, list[int]] = {}
    for index, design in enumerate(designs):
        leaves, structure = jax.tree.flatten(design)
        signature = tuple(np.shape(leaf) if eqx.is_array_like(leaf) else leaf for leaf in leaves)
        groups.setdefault((structure, signature), []).append(index)
    return tuple(
        (np.array(indices), Stack.build([designs[index] for index in indices]))
        for indices in groups.values()
    )


def pad_array(values: Any, length: int, fill: Any = None) -> np.ndarray:
    """Extend the first axis to `length`, with `fill` or else the last entry."""
    values = np.asarray(values)
    fill = values[-1] if fill is None else fill
    padding = np.broadcast_to(fill, (length - len(values), *values.shape[1:]))
    return np.concatenate([values, padding.astype(values.dtype)])


def pad_visits(
    trees: Sequence[PyTree], counts: Sequence[Sequence[int]], lengths: Sequence[int]
) -> list[PyTree]:
    """Pad the leaves of each subject's pytree that have one entry per measurement.

    Args:
        counts: For each array of observations, its length in each subject.
        lengths: For each array of observations, its padded length.
    """
    flattened = [flatten_by_key(tree) for tree in trees]
    # Where a design names its observation times, an equal length of another field is chance.
    arrays = [
        {"observation_times": leaves["observation_times"]}
        if "observation_times" in leaves
        else leaves
        for leaves, _ in flattened
    ]
    for key in {key for leaves in arrays for key in leaves}:
        sizes = {i: len(x[key]) for i, x in enumerate(arrays) if np.ndim(x.get(key, 0))}
        for count, length in zip(counts, lengths, strict=True):
            matches = [size == count[index] for index, size in sizes.items() if count[index]]
            if all(matches) and (matches or (sizes and not any(sizes.values()))):
                longest = arrays[max(sizes, key=sizes.__getitem__)][key]
                for index, size in sizes.items():
                    values = arrays[index][key] if size else longest if len(longest) else [1.0]
                    flattened[index][0][key] = pad_array(values[:length], length)
                break
    return [structure.unflatten(leaves.values()) for leaves, structure in flattened]


def count_visits(design: Any) -> int | None:
    """Return the number of observation times, if the design is an array or has that field."""
    times = getattr(design, "observation_times", design)
    return len(times) if eqx.is_array(times) and np.ndim(times) == 1 else None


def pad_events(designs: Sequence[Any], like: Any = None) -> list[Any]:
    """Give all designs one number of doses or jumps.

    The added ones have the amount 0, at the last observation time, which they follow. Among
    dosing regimens, an array of times is a regimen without doses. With `like`, a further design,
    the number is rounded up by `round_length`.
    """
    design_count = len(designs)
    designs = _unify_regimens([*designs, like] if isinstance(like, eqx.Module) else designs)
    for fields in _EVENT_FIELDS:
        owners = [i for i, x in enumerate(designs) if _has_fields(x, "observation_times", *fields)]
        counts = [len(getattr(designs[index], fields[0])) for index in owners]
        if not any(counts):
            continue
        length = max(counts) if like is None else round_length(max(counts), counts[-1])
        longest = designs[owners[np.argmax(counts)]]
        for index, count in zip(owners, counts, strict=True):
            design, padded = designs[index], {}
            for field in fields:
                values = getattr(design if count else longest, field)
                fill = np.max(design.observation_times) if field == fields[0] else 0
                padded[field] = None if values is None else pad_array(values[:count], length, fill)
            designs[index] = replace_fields(design, **padded)
    return designs[:design_count]


def pad_designs(designs: Sequence[Any]) -> list[Any]:
    """Pad designs that have no observations, by their observation times."""
    designs = list(map(convert_sequences, designs))
    counts = [count_visits(design) or 0 for design in designs]
    return pad_events(pad_visits(designs, [counts], [max(*counts, 1)]))


def round_length(length: int, preferred: int) -> int:
    """Return `preferred` if it is at least `length`, or else the next power of 2."""
    return preferred if length <= preferred else 1 << (length - 1).bit_length()


def _unify_regimens(designs: Sequence[Any]) -> list[Any]:
    """Give all dosing regimens the same compartments, and durations if one has them."""
    regimens = [design for design in designs if _has_fields(design, *_EVENT_FIELDS[0])]
    if not regimens:
        return list(designs)
    names = tuple(sorted({name for regimen in regimens for name in regimen.compartments}, key=str))
    has_durations = any(regimen.dose_durations is not None for regimen in regimens)

    def unify_regimen(design: Any) -> Any:
        if eqx.is_array(design):
            design = type(regimens[0])(design if len(design) else [0.0])
        if not _has_fields(design, *_EVENT_FIELDS[0]):
            raise InputError(f"designs mixes dosing regimens with a {type(design).__name__}.")
        indices = np.array([names.index(name) for name in design.compartments], np.int32)
        durations = design.dose_durations
        if durations is None and has_durations:
            durations = np.zeros(len(design.dose_times))
        return replace_fields(
            design,
            compartments=names,
            compartment_indices=indices[np.asarray(design.compartment_indices)],
            dose_durations=durations,
        )

    return list(map(unify_regimen, designs))


def _has_fields(design: Any, *names: str) -> bool:
    return isinstance(design, eqx.Module) and all(hasattr(design, name) for name in names)

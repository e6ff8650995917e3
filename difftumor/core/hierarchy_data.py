"""Validation and stacking of the ragged data of a population."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import PyTree
from numpyro.distributions import Distribution

from difftumor.core.arrays import are_equal, convert_lists, copy_arrays
from difftumor.core.hierarchy_design import (
    Stack,
    convert_sequences,
    count_visits,
    pad_array,
    pad_events,
    pad_visits,
    round_length,
    stack_designs,
)
from difftumor.core.model import Model
from difftumor.core.observations import convert_observations, get_noise_parameters
from difftumor.core.priors import build_transform, expand_prior, validate_prior
from difftumor.core.trees import check_keys, flatten_by_key, unflatten_parameters
from difftumor.errors import InputError


class SubjectData(NamedTuple):
    """The stacked designs, observations and noise models of all subjects."""

    batches: tuple[tuple[Any, Stack], ...]
    observed: PyTree
    noise: PyTree  # of the first subject
    noises: Stack | None


def stack_subjects(
    model: Model,
    designs: Sequence[Any],
    observed: Sequence[PyTree],
    noise: Any,
    subjects: Sequence[Hashable],
    like: tuple[Any, PyTree] | None = None,
) -> SubjectData:
    """Validate the data of `subjects`, pad them to common shapes, and stack them.

    Args:
        like: A design and its observations. Lengths are rounded up to theirs, or else to a power
            of 2, so that other subjects reuse the compiled programs.
    """
    noises = [convert_lists(x) for x in noise] if isinstance(noise, list) else None
    for name, entries in {"designs": designs, "covariates": subjects, "noise": noises}.items():
        if entries is not None and len(entries) != len(observed):
            raise InputError(
                f"{name} has {len(entries)} entries, but observed has {len(observed)}. Give each "
                "one entry per subject."
            )
    if not len(observed):
        raise InputError("observed is empty. Give one entry per subject.")
    if isinstance(observed, Mapping | pd.DataFrame) or isinstance(designs, Mapping | pd.DataFrame):
        raise InputError("designs and observed must be lists with one entry per subject.")
    noise = noises[0] if noises else noise
    designs = [copy_arrays(convert_sequences(design)) for design in designs]
    columns, structure = _convert_observations(observed, noise, subjects)
    counts = [[len(values) for values in column] for column in columns if column[0].ndim]
    minimums = (
        [len(x) for x in jax.tree.leaves(like[1]) if np.ndim(x)] if like else [0] * len(counts)
    )
    if len(minimums) != len(counts):
        raise InputError("observed must have the structure of one subject of the population.")
    lengths = [
        max(*count, 1) if like is None else round_length(max(count), minimum)
        for count, minimum in zip(counts, minimums, strict=True)
    ]
    for index, design in enumerate(designs if len(counts) == 1 else ()):
        is_ragged = set(counts[0]) != {lengths[0]} or hasattr(design, "observation_times")
        is_ragged &= like is None or count_visits(like[0]) == minimums[0]
        if not counts[0][index] and (visit_count := count_visits(design)):
            counts[0][index], lengths[0] = visit_count, max(lengths[0], visit_count)
        elif is_ragged and count_visits(design) not in (None, counts[0][index]):
            raise InputError(
                f"Subject {subjects[index]!r} has {count_visits(design)} times in its design, but "
                f"{counts[0][index]} measurements. Give one value per time; NaN if missing."
            )
    if like is None:
        padded = pad_events(pad_visits(designs, counts, lengths))
    else:  # A second example tells more reliably which fields have one entry per measurement.
        extended = [[*count, minimum] for count, minimum in zip(counts, minimums, strict=True)]
        padded = pad_events(pad_visits([*designs, like[0]], extended, lengths)[:-1], like[0])
    for leaf_index, length in enumerate(lengths):
        if (shortest := _find_shortest(counts[leaf_index], length)) is not None:
            _check_padding(model, designs[shortest], padded[shortest])
    remaining = iter(lengths)
    stacked = [_stack_column(x, next(remaining)) if x[0].ndim else np.stack(x) for x in columns]
    if noises is None:
        return SubjectData(stack_designs(padded), structure.unflatten(stacked), noise, None)
    noises = pad_visits(noises, counts, lengths)
    priors = [get_noise_parameters(model) for model in noises]
    if len(stack_designs(noises)) > 1 or not all(are_equal(p, priors[0]) for p in priors):
        raise InputError(
            "The subjects' noise models may differ only in their numbers and in arrays with one "
            "value per measurement. Give all the same kind, priors and functions."
        )
    stack = Stack.build(noises, lambda node: isinstance(node, Distribution))
    return SubjectData(stack_designs(padded), structure.unflatten(stacked), noises[0], stack)


def _convert_observations(
    observed: Sequence[PyTree], noise: Any, subjects: Sequence[Hashable]
) -> tuple[list[list[np.ndarray]], Any]:
    """Return each array of observations for all subjects, and the structure of one subject's."""
    columns: dict[str, list[np.ndarray]] = {}
    structure = None
    for subject, values in zip(subjects, observed, strict=True):
        try:
            leaves, structure = flatten_by_key(convert_observations(values, noise))
            check_keys("observed", list(leaves), "the first subject's", list(columns or leaves))
        except InputError as error:
            raise InputError(f"Subject {subject!r}: {error}") from None
        for key, leaf in leaves.items():
            columns.setdefault(key, []).append(np.asarray(leaf))
    for column in columns.values():
        shapes = {(values.ndim, values.shape[1:]): values.shape for values in column if values.size}
        if len(shapes) > 1:
            raise InputError(
                f"Subjects have observations of the shapes {list(shapes.values())}. Only the "
                "length of the first axis may differ."
            )
    return list(columns.values()), structure


def _stack_column(column: Sequence[np.ndarray], length: int) -> np.ndarray:
    trailing = max(column, key=np.size).shape[1:]
    return np.stack([pad_array(x.reshape(len(x), *trailing), length, np.nan) for x in column])


def _find_shortest(counts: Sequence[int], length: int) -> int | None:
    padded = [index for index, count in enumerate(counts) if 0 < count < length]
    # A model that normalizes over its times can hide that where all times are equal.
    return min(padded, key=lambda index: (counts[index] < 3, counts[index]), default=None)


def _check_padding(model: Model, design: Any, padded: Any) -> None:
    """Reject a model whose predictions change when the last visit is repeated."""
    if hasattr(model, "compute_solution") and count_visits(design) is not None:
        return  # ODEs and PDEs allow repeated observation times.
    params, layouts = {}, {}
    for name, parameter in model.parameters.items():
        prior = validate_prior(name, parameter.prior)
        if parameter.like is not None:
            prior, layout = expand_prior(name, prior, parameter.like)
            layouts |= {} if layout is None else {name: layout}
        params[name] = prior
    arguments = model, params, layouts
    expected, actual = (jax.tree.leaves(_predict_example(*arguments, x)) for x in (design, padded))
    for short, long in zip(jax.device_get(expected), jax.device_get(actual), strict=True):
        if not np.allclose(short, long[*map(slice, short.shape)], 1e-4, 0, equal_nan=True):
            raise InputError(
                f"The predictions of {model.name} change when a design's last visit is repeated, "
                "so designs cannot be padded. Give all one length, with NaN for missing values."
            )


@eqx.filter_jit
def _predict_example(model: Model, priors: Mapping[str, Any], layouts: Any, design: Any) -> PyTree:
    def select_value(prior: Any) -> Any:
        if not isinstance(prior, Distribution):
            return jnp.asarray(prior, float)
        transform = build_transform(prior)
        return transform(jnp.full(transform.inverse_shape(prior.shape()), -0.5))

    params = {name: select_value(prior) for name, prior in priors.items()}
    return model(unflatten_parameters(layouts, params), design)


def read_covariates(
    frame: pd.DataFrame, columns: Sequence[str], centers: Mapping[str, Any]
) -> tuple[np.ndarray, dict[str, Any], dict[str, Any]]:
    """Return the centered `columns` as a matrix, their centers and their SDs."""
    matrix, centers, sds = np.zeros((len(frame), len(columns))), dict(centers), {}
    for index, name in enumerate(columns):
        column = _get_column(frame, name)
        values = np.asarray(pd.to_numeric(column.astype(object), errors="coerce"), float)
        if not np.isfinite(values).all():
            row = np.isfinite(values).argmin()
            raise InputError(
                f"The covariate {name!r} of subject {frame.index.tolist()[row]!r} is "
                f"{column.tolist()[row]!r}, not a finite number. Encode categories as columns of "
                "0 and 1, with pandas.get_dummies(drop_first=True)."
            )
        is_indicator = np.isin(values, (0, 1)).all()
        # Arrays, unlike Python numbers, do not key the compiled programs.
        centers[name] = np.float64(centers.get(name, 0.0 if is_indicator else values.mean()))
        sds[name] = np.float64(1.0 if is_indicator or not np.ptp(values) else values.std())
        matrix[:, index] = values - centers[name]
    return matrix, centers, sds


def read_groups(
    frame: pd.DataFrame, levels: Sequence[str]
) -> tuple[tuple[np.ndarray, ...], dict[str, tuple[Hashable, ...]]]:
    """Return the parent of each unit of each level, and the names of all units.

    A group is named by its own label and those of the groups around it, since labels may repeat:
    mouse 1 of arm A is not mouse 1 of arm B.
    """
    parents, labels = [], {"subject": tuple(frame.index.tolist())}
    first_rows = np.arange(len(frame))
    for index, name in enumerate(levels):
        codes, groups = pd.factorize(np.array(list_group_paths(frame, levels[index:]), object))
        parents.append(codes[first_rows])
        labels[name], first_rows = tuple(groups), np.unique(codes, return_index=True)[1]
    return tuple(parents), labels


def list_group_paths(frame: pd.DataFrame, levels: Sequence[str]) -> list[str]:
    """Name each subject's group in the first of `levels`, outermost label first: `A/1`."""
    columns = [_get_column(frame, name).tolist() for name in reversed(levels)]

    def format_label(label: Any) -> str:
        return str(int(label) if isinstance(label, float) and label.is_integer() else label)

    return ["/".join(map(format_label, path)) for path in zip(*columns, strict=True)]


def _get_column(frame: pd.DataFrame, name: str) -> Any:
    if name not in frame.columns:
        raise InputError(f"covariates needs the column {name!r}. It has: {frame.columns.tolist()}.")
    column: Any = frame[name]
    if column.isna().any():
        subject = frame.index[column.isna()].tolist()[0]
        raise InputError(f"Subject {subject!r} has no value of {name!r} in covariates.")
    return column

"""Many independent Problems of one model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from difftumor import progress
from difftumor.core.arrays import are_equal, replace_fields
from difftumor.core.fit import Fit
from difftumor.core.hierarchy_data import stack_subjects
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods.entry import add_model_warnings, inference_method


@inference_method
def fit_problems(
    problems: Sequence[Problem], method: Callable[..., Fit], **options: Any
) -> list[Fit]:
    """Fit each of `problems` by `method` with the same `options`, compiling only once.

    Designs and observations of different lengths are padded, as those of a population are.
    """
    if invalid := [problem for problem in problems if not isinstance(problem, Problem)]:
        raise InputError(f"problems must hold Problems; got a {type(invalid[0]).__name__}.")
    fits = []
    for index, (problem, padded) in enumerate(zip(problems, _pad_problems(problems), strict=True)):
        progress.status(f"Fitting problem {index + 1} of {len(problems)}")
        try:
            fit = method(padded, **options)
        except InputError as error:
            raise InputError(f"problems[{index}]: {error}") from None
        fits.append(add_model_warnings(dataclasses.replace(fit, problem=problem)))
    return fits


def _pad_problems(problems: Sequence[Problem]) -> list[Problem]:
    """Give plain Problems of one model common shapes; return any others as they are."""
    padded = list(problems)
    if len(problems) < 2 or not all(
        type(problem) is Problem
        and problem.earlier is None
        and are_equal(problem.model, problems[0].model)
        for problem in problems
    ):
        return padded
    designs, observed, noises = (
        [getattr(p, name) for p in problems] for name in ("design", "observed", "noise")
    )
    try:
        data = stack_subjects(problems[0].model, designs, observed, noises, range(len(problems)))
    except InputError:  # They cannot be padded, so each shape is compiled.
        return padded
    assert data.noises is not None
    for indices, stack in data.batches:
        for row, index in enumerate(indices):
            values = jax.tree.map(lambda rows, index=index: jnp.asarray(rows[index]), data.observed)
            fields = {"design": stack.get_row(row), "noise": data.noises.get_row(index)}
            padded[index] = replace_fields(problems[index], observed=values, **fields)
    return padded

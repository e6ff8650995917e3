"""What happens around every call of a method on a Problem."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from difftumor.core.fit import Fit
from difftumor.core.model import Model
from difftumor.core.problem import Problem
from difftumor.core.runtime import require_precision, run_on_host
from difftumor.core.tracing import freeze_user_code, is_top_level
from difftumor.errors import InputError
from difftumor.methods.particles import get_likelihood_version


def inference_method[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Check the precision, trace user code once per call, and issue the Fit's warnings."""

    @functools.wraps(method)
    def run_method(*args: P.args, **kwargs: P.kwargs) -> Any:
        require_precision()
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Problem):
                _check_precision(argument)
        is_user_call = is_top_level()
        with freeze_user_code(), run_on_host():
            result: Any = method(*args, **kwargs)
            if isinstance(result, Fit) and result.is_posterior and result.draws:
                result = replace(result, code_version=get_likelihood_version(result.problem))
            if is_user_call and isinstance(result, Fit):
                result = add_model_warnings(result)
        if is_user_call and isinstance(result, Fit):
            for message in result.warnings:
                warnings.warn(message, stacklevel=2)
        return result

    return run_method


def fit_with_fallback(
    problem: Problem, methods: Sequence[Callable[..., Fit]], **options: Any
) -> Fit:
    """Call each of `methods` with `options` until a Fit has converged; else return the last."""
    for method in methods[:-1]:
        if (fit := method(problem, **options)).converged:
            return fit
    return methods[-1](problem, **options)


def add_model_warnings(fit: Fit) -> Fit:
    """Return `fit` with the messages of `Model.list_warnings`, at the median of its samples."""
    problem = fit.problem
    if not fit.uses_solver or type(problem.model).list_warnings is Model.list_warnings:
        return fit
    medians = {name: np.asarray(np.median(x, axis=0)) for name, x in fit.samples.items()}
    params = problem.complete_parameters(medians)
    messages = (problem.model.list_warnings(params, data.design) for data in problem.datasets)
    distinct = dict.fromkeys(message for group in messages for message in group)
    return replace(fit, model_warnings=tuple(distinct))


def _check_precision(problem: Problem) -> None:
    float_type = jnp.result_type(float)
    observed = [dataset.observed for dataset in problem.datasets]
    for data_type in (leaf.dtype for leaf in jax.tree.leaves(observed)):
        if data_type.itemsize < float_type.itemsize:
            raise InputError(
                f"This Problem holds {data_type} data, but the precision is now {float_type}. "
                "Build it again after configure()."
            )

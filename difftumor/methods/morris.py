"""Screening by elementary effects (Morris, 1991; Campolongo, Cariboni and Saltelli, 2007)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, PyTree

from difftumor.core.batching import batch_map
from difftumor.core.fit import DEFAULT_LEVEL, interval
from difftumor.core.model import Model, Params, bounds, quantiles
from difftumor.core.problem import Problem
from difftumor.core.trees import TreeLayout, unflatten_parameters
from difftumor.errors import InputError
from difftumor.methods.entry import inference_method

_BOOTSTRAPS = 1000
_TAIL = 0.01  # of a prior without bounds, left out at each open end


@dataclass(frozen=True, repr=False)
class Screening:
    """What each parameter does to one output, in the output's unit per whole prior range.

    Attributes:
        table: Per parameter: `mu_star` (mean size of the effect) with a bootstrap interval, `mu`
            (mean effect) and `sigma` (its spread, from curvature or interaction).
        points: The trajectories in the unit cube, shaped (trajectory, step, parameter).
        outputs: The output at each point.
        failed_solves: Outputs that were not finite. Effects that need one are left out.
    """

    table: pd.DataFrame
    points: np.ndarray
    outputs: np.ndarray
    failed_solves: int

    def __repr__(self) -> str:
        failed = f"\n{self.failed_solves} solves failed" if self.failed_solves else ""
        return self.table.to_string(index=False, float_format="{:.4g}".format) + failed


def final_value(prediction: PyTree[Array]) -> Array:
    """The last entry of a prediction; of a dict, that under the last key in sorted order."""
    return jnp.ravel(jax.tree.leaves(prediction)[-1])[-1]


@inference_method
def morris(
    problem: Problem,
    *,
    design: Any = None,
    output: Callable[[Any], Array] = final_value,
    trajectories: int = 50,
    levels: int = 4,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Screening:
    """Screen the model's free parameters, on a grid of their priors' quantiles.

    Args:
        design: What to predict; by default the problem's design.
        output: Makes one number of a prediction.
        levels: Grid points per parameter, an even number.
        level: Of the interval for `mu_star`.
    """
    if levels < 2 or levels % 2 or trajectories < 2:
        raise InputError(
            "Morris screening needs an even number of levels and 2 or more trajectories."
        )
    problem.require_proper_priors()
    rng = np.random.default_rng(seed)
    shapes = {n: problem.priors[n].shape() for n in problem.names if n in problem.model.parameters}
    if not shapes:
        raise InputError(f"Every parameter of {problem.model.name} is fixed, so none is screened.")
    entries = [(name, index) for name, shape in shapes.items() for index in np.ndindex(shape)]
    steps = _trajectories(rng, trajectories, len(entries), levels)

    grids = {name: _quantile_grid(problem.priors[name], levels) for name in shapes}
    params = {name: np.empty((steps[..., 0].size, *shape)) for name, shape in shapes.items()}
    for column, (name, index) in enumerate(entries):
        params[name][:, *index] = grids[name][steps[..., column].ravel(), *index]
    design = problem.design if design is None else design
    outputs = batch_map(
        _output, params, problem.model, problem.fixed, problem.layouts, design, output
    )
    outputs = outputs.reshape(steps.shape[:2])
    outputs = np.where(np.isfinite(outputs), outputs, np.nan)

    points = steps / (levels - 1)
    moves = np.diff(points, axis=1)
    by_step = np.diff(outputs, axis=1) / moves.sum(2)
    effects = np.take_along_axis(by_step, np.abs(moves).argmax(1), axis=1)
    resampled = rng.integers(trajectories, size=(_BOOTSTRAPS, trajectories))
    lower, upper = interval(np.array([np.nanmean(abs(effects[r]), 0) for r in resampled]), level)
    table = {
        "parameter": [label for name in shapes for label in problem.list_labels(name)],
        "mu_star": np.nanmean(abs(effects), 0),
        "sigma": np.nanstd(effects, 0, ddof=1),
        "mu": np.nanmean(effects, 0),
        "mu_star_lower": lower,
        "mu_star_upper": upper,
    }
    return Screening(pd.DataFrame(table), points, outputs, int(np.isnan(outputs).sum()))


def _trajectories(rng: np.random.Generator, count: int, size: int, levels: int) -> np.ndarray:
    """Grid indices; each parameter moves once, by half the levels, in a random order."""
    # Using every level equally often, as a Latin hypercube does, steadies the means.
    offsets = rng.integers(levels, size=size)
    first = rng.permuted((np.arange(count)[:, None] + offsets) % levels, axis=0)
    turn = rng.permuted(np.tile(np.arange(size), (count, 1)), axis=1)
    moved = turn[:, None, :] < np.arange(size + 1)[None, :, None]
    return (first[:, None, :] + moved * (levels // 2)) % levels


def _quantile_grid(prior: Any, levels: int) -> np.ndarray:
    tail = 0.0 if bounds(prior) else _TAIL
    return quantiles(prior, np.linspace(tail, 1 - tail, levels))


def _output(
    params: Params,
    model: Model,
    fixed: Params,
    layouts: dict[str, TreeLayout],
    design: Any,
    output: Callable,
) -> Array:
    return output(model(unflatten_parameters(layouts, {**fixed, **params}), design))

"""The defaults of a fit to profiles: one record per built-in PDE, and one for any other."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist

from difftumor.core.model import bounds
from difftumor.equations.pde import PDE
from difftumor.models.invasion import Fisher, Haptotaxis

_TAIL_EXTENT = 8  # in multiples of the usual range's upper end


class DataScales(NamedTuple):
    """The longest side of the box, the time from the start to the end, and the largest value."""

    length: float
    duration: float
    level: float


def build_range_prior(low: float, high: float) -> dist.Distribution:
    """A prior with about 90% of its mass in the usual range, and tails that data can overrule."""
    center = 0.0 if low < high / 10 else (low + high) / 2
    base = dist.Logistic(center, (high - center) / 3)
    return dist.TruncatedDistribution(base, low=0.0, high=_TAIL_EXTENT * high)


def _get_declared_priors(model: PDE, scales: DataScales) -> dict[str, Any]:
    return {name: parameter.prior for name, parameter in model.parameters.items()}


def _build_haptotaxis_priors(model: PDE, scales: DataScales) -> dict[str, Any]:
    declared = _get_declared_priors(model, scales)
    return {name: build_range_prior(*bounds(prior) or ()) for name, prior in declared.items()}


def _build_fisher_priors(model: PDE, scales: DataScales) -> dict[str, Any]:
    return {
        "D": build_range_prior(0.0, 0.1 * scales.length**2 / scales.duration),
        "lambda": build_range_prior(0.0, 16 / scales.duration),
        "K": dist.LogUniform(scales.level / 8, 160 * scales.level),
    }


def _complete_haptotaxis_state(state: dict[str, Any]) -> dict[str, Any]:
    if "n" in state or "m" in state:
        cells = state["n"] if "n" in state else 2 * state["m"]
    else:
        cells = jnp.maximum(2 * (1 - state["f"]), 0)
    return {"n": cells, "f": jnp.maximum(1 - cells / 2, 0), "m": cells / 2} | state


class ModelDefaults(NamedTuple):
    """What a fit to profiles assumes about a PDE.

    Attributes:
        description: Of the equations, for a methods paragraph; `{name}` is the model's.
        column_groups: Alternative sets of columns that hold the species; by default their names.
        labels: The plain name of each species and parameter.
        units: Of parameters, with the table's units in braces; by default the declared ones.
        is_dimensionless: Whether the equations and priors expect the paper's scales.
        complete_state, completion: The function that adds unmeasured species to an initial
            state, and its formula. Without one they start at 0.
    """

    description: str = "the PDE {name}"
    column_groups: Sequence[Sequence[str]] = ()
    labels: Mapping[str, str] = {}
    units: Mapping[str, str] = {}
    is_dimensionless: bool = False
    has_paper_start: bool = False
    build_priors: Callable[[PDE, DataScales], dict[str, Any]] = _get_declared_priors
    complete_state: Callable[[dict[str, Any]], dict[str, Any]] = dict
    completion: str = ""


_BUILT_IN_DEFAULTS: dict[type, ModelDefaults] = {
    Haptotaxis: ModelDefaults(
        "the haptotaxis model of Xiao, Thomas and Chaplain (2021) for cells, matrix and enzyme",
        labels={
            "n": "cells n",
            "f": "matrix f",
            "m": "enzyme m",
            "dn": "cell diffusivity",
            "gamma": "haptotaxis",
            "r": "cell growth rate",
            "eta": "matrix degradation",
            "dm": "enzyme diffusivity",
            "alpha": "enzyme production",
            "beta": "enzyme decay",
        },
        is_dimensionless=True,
        has_paper_start=True,
        build_priors=_build_haptotaxis_priors,
        complete_state=_complete_haptotaxis_state,
        completion="f = 1 − n/2 and m = n/2, as in the paper",
    ),
    Fisher: ModelDefaults(
        "the Fisher equation, ∂u/∂t = D∇²u + λu(1 − u/K),",
        column_groups=[Fisher.species, ("n",)],
        labels={"D": "cell diffusivity", "lambda": "growth rate", "K": "carrying capacity"},
        units={"D": "{position}²/{time}", "lambda": "1/{time}", "K": "{density}"},
        build_priors=_build_fisher_priors,
    ),
}


def get_model_defaults(model: PDE) -> ModelDefaults:
    """Return the record of `model`. A subclass of a built-in model counts as any other PDE."""
    return _BUILT_IN_DEFAULTS.get(type(model), ModelDefaults())

"""A model's parameter values from a configuration, with defaults from its priors."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from numpyro.distributions import LogUniform, Uniform

from difftumor.core.model import Model, Parameter, quantiles
from difftumor.io.configs import Config

_CAPACITIES = ("capacity", "K")


def read_parameter_values(
    config: Config, given: Mapping[str, float], model: Model, seed: int = 0
) -> dict[str, Any]:
    """Validate the `given` values; add each other prior's median, or a draw if it is an array."""
    declared, params = model.parameters, {}
    scalars = {name.lower(): name for name, p in declared.items() if not p.prior.shape()}
    for key in given.keys() - scalars:
        raise config.unknown(f"parameters.{key}", key, scalars.values(), f"{model.name} parameter")
    for key, value in given.items():
        if violation := _describe_violation(scalars[key], value, declared[scalars[key]]):
            raise config.refusal(f"parameters.{scalars[key]}", f"cannot be {value:g}: {violation}.")
    for index, (name, (prior, *_)) in enumerate(declared.items()):
        if name.lower() in given:
            params[name] = given[name.lower()]
        elif prior.shape():
            params[name] = prior.sample(jax.random.fold_in(jax.random.key(seed), index))
        else:
            params[name] = float(f"{quantiles(prior, np.array([0.5]))[0]:.3g}")
    return params


def _describe_violation(name: str, value: float, parameter: Parameter) -> str | None:
    """The bounds of a uniform prior say only what is likely; any other's, what is valid."""
    prior, (low, high) = parameter.prior, parameter.possible
    if isinstance(prior, Uniform | LogUniform):
        low = max(low, 0)
    else:
        low = max(low, getattr(prior.support, "lower_bound", low))
        high = min(high, getattr(prior.support, "upper_bound", high))
    if name in _CAPACITIES or 0 < low < 1e-9:
        return None if value > low else "it should be above 0"
    span = f"{low:g} or more" if high == np.inf else f"from {low:g} to {high:g}"
    return None if low <= value <= high else f"it should be {span}"

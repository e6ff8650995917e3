"""Priors and noise for the growth models, on the scales of a table."""

from typing import Any, NamedTuple

import numpy as np
from numpyro.distributions import Distribution, HalfNormal, LogNormal, Normal

from difftumor.core import noise
from difftumor.core.model import Model
from difftumor.equations.dosing import DosingRegimen
from difftumor.models.growth import ExponentialGrowth, GompertzGrowth


class Scales(NamedTuple):
    """Orders of magnitude of a table, in its own units.

    Attributes:
        duration: The usual follow-up.
        rate: The usual magnitude of the change in log size per day.
        total_dose: Of a usual treated subject; 1 without doses.
        dose_interval: The usual time between doses.
        is_shrinking: Whether some tumors shrink although the table has no doses.
    """

    initial_volume: float
    max_volume: float
    duration: float
    rate: float
    total_dose: float
    dose_interval: float
    is_shrinking: bool


def build_priors(model: Model, scales: Scales) -> dict[str, Distribution | float]:
    """Log-normal priors, whose 95% ranges are the table's scale times or over 7 to 20."""
    rate, duration = scales.rate, scales.duration
    rows = {
        "initial_volume": (scales.initial_volume, 1.5),
        "growth_rate": (rate, 1.0),
        "decay_rate": (1 / duration, 1.0),
        "capacity": (2 * scales.max_volume, 1.5),
        "linear_rate": (scales.max_volume / duration, 1.5),
        "kill_rate": (rate, 1.5),
        "resistance_rate": (1 / duration, 1.0),
        "potency": (1 / scales.total_dose, 1.5),
        "transit_rate": (10 / duration, 1.0),
    }
    priors: dict[str, Distribution | float] = {
        name: LogNormal(np.log(median), log_sd)
        for name, (median, log_sd) in rows.items()
        if name in model.parameters
    }
    if "elimination_rate" in model.parameters:  # Sizes alone hardly determine it.
        priors["elimination_rate"] = float(2 * np.log(2) / scales.dose_interval)
    if scales.is_shrinking and isinstance(model, ExponentialGrowth | GompertzGrowth):
        priors["growth_rate"] = Normal(0.0, 3 * rate)
    return priors


def build_noise(kind: str, scales: Scales) -> noise.Noise:
    """Noise that is normal in log size; for "walk", plus a random walk from the start."""
    independent = noise.LogNormal(HalfNormal(0.5))
    if kind == "independent":
        return independent
    walk_sd = HalfNormal(0.5 / np.sqrt(scales.duration))
    return noise.RandomWalk(independent, walk_sd, times=_compute_elapsed_times)


def _compute_elapsed_times(design: Any) -> Any:
    if isinstance(design, DosingRegimen):
        return design.observation_times - design.initial_time
    return design - design.min().clip(max=0)

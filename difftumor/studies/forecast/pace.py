"""How fast the next interval will go, from the fitted pace of the earlier ones.

The logarithm of the growth rate in an interval is m − a ln(radius) + τε. A "steady" front has
a = 0. A "slowing" one has a between 0 and the number of dimensions; at a = 1 an area grows
linearly. The scatter τ is what no voxel can foretell, and it makes most of a forecast's interval.
"""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

LAWS = ("steady", "slowing")
_SCATTERS = stats.lognorm(0.6, scale=0.2).ppf((np.arange(40) + 0.5) / 40)
_EXPONENTS = (np.arange(24) + 0.5) / 24


class Outlook(NamedTuple):
    """Draws for the time after the last visit.

    Attributes:
        log_rates: Of the growth rate at the last visit's radius.
        exponents: a.
        scatters: τ.
        weights: What each earlier interval counts for in the forecast.
        law_plausibilities: Of each of `LAWS`.
    """

    log_rates: np.ndarray
    exponents: np.ndarray
    scatters: np.ndarray
    weights: np.ndarray
    law_plausibilities: np.ndarray


def outlook(
    log_rates: np.ndarray,
    covariance: np.ndarray,
    radii: np.ndarray,
    dimensions: int,
    rng: np.random.Generator,
    count: int,
) -> Outlook:
    """By quadrature over a and τ, from estimates of the log rates and their covariance."""
    exponents = np.append(0, dimensions * _EXPONENTS)
    log_prior = np.log(np.append(1, np.full(len(_EXPONENTS), 1 / len(_EXPONENTS))) / 2)
    earlier = np.log((radii[1:] + radii[:-1]) / 2 / radii[-1])
    adjusted = log_rates + exponents[:, None] * earlier  # each rate, had it been at the last radius
    precision = np.linalg.inv(covariance + _SCATTERS[:, None, None] ** 2 * np.eye(len(earlier)))
    information = precision.sum((1, 2))
    weights = precision.sum(1) / information[:, None]
    means = adjusted @ weights.T
    misfit = adjusted[:, None] - means[..., None]
    # The likelihood with m integrated out, for each a and τ.
    log_posterior = -np.einsum("ati,tij,atj->at", misfit, precision, misfit) / 2
    log_posterior += (np.linalg.slogdet(precision)[1] - np.log(information)) / 2
    log_posterior += log_prior[:, None]
    posterior = special.softmax(log_posterior)
    a, t = np.unravel_index(rng.choice(posterior.size, count, p=posterior.ravel()), posterior.shape)
    spread = np.sqrt(_SCATTERS[t] ** 2 + 1 / information[t])
    return Outlook(
        means[a, t] + spread * rng.standard_normal(count),
        exponents[a],
        _SCATTERS[t],
        posterior.sum(0) @ weights,
        np.array([posterior[0].sum(), posterior[1:].sum()]),
    )


def growth_times(ahead: Outlook, days: float, relative_advance: float) -> np.ndarray:
    """Draws of ∫k dt over the next `days`, while the front slows as its radius grows.

    Args:
        relative_advance: The growth of the radius per unit of ∫k dt, over the last radius.
    """
    steady, power = np.exp(ahead.log_rates) * days, 1 + ahead.exponents
    growth = max(relative_advance, 1e-9) * steady
    return steady * np.expm1(np.log1p(power * growth) / power) / growth

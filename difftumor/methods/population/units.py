"""Importance sampling of many small densities, one for each subject or group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

from difftumor.methods.population.adaptation import IMPOSSIBLE, fit_proposal, select_systematically
from difftumor.methods.student import Proposal

MAX_FAILED_FRACTION = 0.02
_DEGREES_OF_FREEDOM = 8
_PRIOR_FRACTION = 1 / 8  # of the draws, for modes and tails that the approximation lacks
_REPLICATES = 4


class UnitSample(NamedTuple):
    """Equally weighted draws, shaped (draw, unit, ...), and statistics of each unit.

    Attributes:
        rows: The row of `evaluate`'s argument that each draw came from.
        variance: Of `log_integral`.
        failed_fraction: The mass of the Laplace approximation at which solves failed.
    """

    standard: Any
    rows: Any
    log_density: Any
    log_integral: Any
    variance: Any
    ess: Any
    failed_fraction: Any


def sample_units(
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    priors: tuple[np.ndarray, np.ndarray],
    counts: Sequence[int],
    min_ess: Any,
    draw_count: int,
    rng: np.random.Generator,
    exponents: Any = 1.0,
    min_count: int = 0,
) -> UnitSample:
    """Sample densities that are near the standard normal, adapting where the ESS is too low.

    Args:
        evaluate: Maps draws shaped (row, unit, dimension), and the indices of their units, to log
            densities shaped (row, unit).
        priors: For each unit, the center and the Cholesky factor of a broad distribution.
        counts: The number of rows in each round.
        min_count: A round with fewer rows only adapts the proposals.
        min_ess: A number, or one for each unit.
        exponents: Of the weights. Below 1, the draws, `log_density` and `log_integral` are those of
            a density between the proposal and the target.
    """
    unit_count, dimension = priors[0].shape
    min_ess, exponents = (np.broadcast_to(x, unit_count) for x in (min_ess, exponents))

    def build_proposal(unit: int) -> Proposal:
        centers = np.stack([np.zeros(dimension), priors[0][unit]])
        factors = np.stack([np.eye(dimension), priors[1][unit]])
        fractions = np.array([1 - _PRIOR_FRACTION, _PRIOR_FRACTION])
        return Proposal(centers, factors, fractions, _DEGREES_OF_FREEDOM)

    proposals, results = {unit: build_proposal(unit) for unit in range(unit_count)}, {}
    for count in counts:
        points = qmc.Sobol(dimension + 2, bits=52, rng=rng).random(count // _REPLICATES)
        units, draws = list(proposals), []
        for proposal in proposals.values():
            shifted = (points + rng.random((_REPLICATES, 1, dimension + 2))) % 1
            draws.append(proposal.from_unit_cube(shifted.reshape(count, -1)))
        log_densities = evaluate(np.stack(draws, 1), np.array(units)).T
        for unit, standard, log_density in zip(units, draws, log_densities, strict=True):
            log_proposal = proposals.pop(unit).log_density(standard)
            results[unit], log_weights = _resample(
                standard, log_density, log_proposal, exponents[unit], draw_count, rng
            )
            if results[unit].ess < min_ess[unit] or count < min_count:
                parts = [fit_proposal(standard, log_weights, rng), build_proposal(unit)]
                proposals[unit] = Proposal.join(parts, [0.75, 0.25])
        if not proposals:
            break
    columns = zip(*(results[unit] for unit in range(unit_count)), strict=True)
    return UnitSample(*(np.stack(parts, min(np.ndim(parts[0]), 1)) for parts in columns))


def _resample(
    draws: np.ndarray,
    log_density: np.ndarray,
    log_proposal: Any,
    exponent: float,
    count: int,
    rng: Any,
) -> tuple[UnitSample, np.ndarray]:
    is_failed = ~(log_density < np.inf)
    log_weights = np.fmax(np.where(is_failed, -np.inf, log_density) - log_proposal, IMPOSSIBLE)
    weights = np.exp(log_weights - log_weights.max())
    total, replicates = weights.sum(), weights.reshape(_REPLICATES, -1).sum(1)
    tempered = weights**exponent
    rows = rng.permutation(select_systematically(tempered * count / tempered.sum(), rng))
    normal = (
        special.softmax(-np.sum(draws**2, 1) / 2 - log_proposal) if is_failed.any() else weights
    )
    sample = UnitSample(
        draws[rows],
        rows,
        log_proposal[rows] + exponent * log_weights[rows],
        log_integral=exponent * log_weights.max() + np.log(tempered.mean()),
        variance=_REPLICATES * np.var(replicates / total, ddof=1),
        ess=total**2 / np.sum(weights**2) if log_weights.max() > IMPOSSIBLE else 0.0,
        failed_fraction=normal[is_failed].sum(),
    )
    return sample, log_weights

"""A proposal that adapts to the draws of its recent rounds (Cornuet et al., 2012)."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special
from scipy.stats import qmc

from difftumor.methods import particles
from difftumor.methods.student import Proposal

IMPOSSIBLE = -1e300  # a log weight; unlike −∞ it survives tempering
_ROUNDS = 5
_MAX_COMPONENTS, _MAX_FITTED_POINTS = 3, 2048


class AdaptiveProposal:
    """Draws quasi-random points from `current`, and refits it to the evaluated ones."""

    def __init__(self, current: Proposal, rng: np.random.Generator) -> None:
        self.current, self.rng = current, rng
        self._rounds: deque[tuple[Proposal, np.ndarray, np.ndarray]] = deque(maxlen=_ROUNDS)

    def draw_positions(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` positions and their log densities."""
        engine = qmc.Sobol(self.current.centers.shape[1] + 2, bits=52, rng=self.rng)
        positions = self.current.from_unit_cube(
            engine.random_base2((count - 1).bit_length())[:count]
        )
        return positions, self.current.log_density(positions)

    def add_round(self, positions: np.ndarray, log_densities: np.ndarray) -> None:
        """Record the target's log density at draws from `current`."""
        self._rounds.append((self.current, positions, log_densities))

    def refit(self, correct: Callable[[np.ndarray], Any] = lambda _: 0.0) -> float:
        """Fit the recorded densities plus `correct(positions)`; return their effective size."""
        proposals, positions, log_densities = zip(*self._rounds, strict=True)
        counts, positions = np.array(list(map(len, positions))), np.concatenate(positions)
        mixture = Proposal.join(proposals, counts / counts.sum())
        log_weights = np.concatenate(log_densities) + correct(positions)
        log_weights = np.fmax(log_weights - mixture.log_density(positions), IMPOSSIBLE)
        self.current = fit_proposal(positions, log_weights, self.rng)
        return particles.effective_size(log_weights)


def fit_proposal(points: np.ndarray, log_weights: np.ndarray, rng: np.random.Generator) -> Proposal:
    """Fit weighted points. If too few carry the weight for a covariance, temper the weights."""
    # A covariance estimated from n draws in d dimensions adds d² / 2n to a log weight's variance.
    dimension, exponent = points.shape[1], 1.0
    min_size = min(dimension**2 + 20, len(points) / 5)
    log_weights = np.fmax(log_weights - log_weights.max(), -1e12)
    while (size := particles.effective_size(exponent * log_weights)) < min_size:
        exponent *= 0.7
    component_count = int(np.clip(size / (2 * dimension**2 + 20), 1, _MAX_COMPONENTS))
    log_weights = exponent * log_weights
    if component_count > 1 and len(points) > _MAX_FITTED_POINTS:
        rows = select_systematically(special.softmax(log_weights) * _MAX_FITTED_POINTS, rng)
        rows, copies = np.unique(rows, return_counts=True)
        points, log_weights = points[rows], np.log(copies)
    fitted = Proposal.fit(points, log_weights, component_count, rng)
    # Tempered weights keep the tails of the old proposal, whose variance exceeds its scale matrix.
    shrinkage = np.sqrt(1 - 2 * (1 - exponent) / fitted.degrees_of_freedom)
    return Proposal(fitted.centers, fitted.factors * shrinkage, fitted.fractions)


def select_systematically(expected_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Select each index `expected_counts` times on average; their sum must be an integer."""
    edges = np.cumsum(expected_counts)
    points = np.arange(round(edges[-1])) + rng.random()
    return np.searchsorted(edges * (len(points) / edges[-1]), points).clip(max=len(edges) - 1)


def select_distinct(
    scores: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Select `count` indices with probabilities that are proportional to `scores`, or else 1.

    Returns:
        The indices and their probabilities.
    """
    count, descending = min(count, int(np.sum(scores > 1e-200))), np.sort(scores)[::-1]
    multipliers = (count - np.arange(count)) / np.cumsum(descending[::-1])[::-1][:count]
    multiplier = multipliers[np.argmax(multipliers * descending[:count] <= 1 + 1e-12)]
    probabilities = np.minimum(scores * multiplier, 1)
    rows = select_systematically(probabilities, rng)
    return rows, probabilities[rows]

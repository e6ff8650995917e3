"""The sigmoid Emax curve by least squares, with a profile interval for its ED50."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

MIN_DOSE_COUNT = 4  # one for each parameter
_HILL_GRID = np.geomspace(0.5, 8, 25)
_ED50_GRID_SIZE, _ED50_GRID_MARGIN = 600, 30.0  # the factor beyond the positive doses


class DoseResponse(NamedTuple):
    """The curve `baseline` + `max_effect` / (1 + (`ed50` / dose)^`hill`).

    `lower` and `upper` bound the ED50. They are 0 and infinity where the data set no bound.
    """

    baseline: float
    max_effect: float
    hill: float
    ed50: float
    lower: float
    upper: float

    def predict(self, doses: ArrayLike) -> np.ndarray:
        return self.baseline + self.max_effect * _compute_occupancy(doses, self.ed50, self.hill)


def fit_dose_response(doses: np.ndarray, responses: np.ndarray, level: float) -> DoseResponse:
    """Fit independent `responses` of equal variance, at `MIN_DOSE_COUNT` or more distinct doses."""
    levels, indices, counts = np.unique(doses, return_inverse=True, return_counts=True)
    smallest, largest = levels[levels > 0][[0, -1]]
    ed50 = np.geomspace(smallest / _ED50_GRID_MARGIN, largest * _ED50_GRID_MARGIN, _ED50_GRID_SIZE)
    # Given the ED50 and the Hill coefficient, the other two parameters are a linear regression.
    x = _compute_occupancy(levels, ed50[:, None, None], _HILL_GRID[:, None])
    x_mean, centered = x @ counts / len(doses), responses - responses.mean()
    x -= x_mean[..., None]
    covariance = x @ np.bincount(indices, centered)
    max_effect = covariance / (x**2 @ counts).clip(np.finfo(float).tiny)
    squares = (centered @ centered - max_effect * covariance).clip(0)
    best = np.unravel_index(squares.argmin(), squares.shape)
    degrees_of_freedom = len(doses) - MIN_DOSE_COUNT
    threshold = np.inf
    if degrees_of_freedom > 0:
        threshold = squares[best] * (
            1 + stats.f.ppf(level, 1, degrees_of_freedom) / degrees_of_freedom
        )
    first, last = np.flatnonzero(squares.min(1) <= threshold)[[0, -1]]
    bounds = np.concatenate([[0], ed50, [np.inf]])[[first, last + 2]]
    baseline = responses.mean() - max_effect[best] * x_mean[best]
    return DoseResponse(baseline, max_effect[best], _HILL_GRID[best[1]], ed50[best[0]], *bounds)


def _compute_occupancy(doses: ArrayLike, ed50: ArrayLike, hill: ArrayLike) -> np.ndarray:
    ratio = np.divide(doses, ed50) ** hill
    return ratio / (1 + ratio)

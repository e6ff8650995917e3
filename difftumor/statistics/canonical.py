"""Canonical correlation of two sets of variables, with Wilks' test."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, stats

# Columns that sum to a constant do so only up to their rounding, and that is no signal.
ROUNDING = 1e-3


class Canonical(NamedTuple):
    """The first canonical correlation, and the test of all of them by Rao's F."""

    rho: float
    wilks_lambda: float
    f: float
    df1: float
    df2: float
    p: float


def canonical_correlation(
    first: np.ndarray, second: np.ndarray, tolerance: float = ROUNDING
) -> Canonical:
    """For matrices with one complete row per subject; NaN if the rows are too few or constant.

    Args:
        tolerance: Directions whose spread is below this share of the greatest are left out.
    """
    left, right = _compute_basis(first, tolerance), _compute_basis(second, tolerance)
    rows, p, q = len(first), left.shape[1], right.shape[1]
    if min(p, q) == 0 or rows <= p + q:
        return Canonical(*[np.nan] * 6)
    rhos = np.minimum(linalg.svdvals(left.T @ right), 1.0)
    wilks = float(np.prod(1 - rhos**2))
    power = np.sqrt((p**2 * q**2 - 4) / (p**2 + q**2 - 5)) if p * q > 2 else 1.0
    df1, df2 = p * q, (rows - 1.5 - (p + q) / 2) * power - p * q / 2 + 1
    f = (wilks ** (-1 / power) - 1) * df2 / df1 if wilks else np.inf
    return Canonical(float(rhos[0]), wilks, f, df1, df2, float(stats.f.sf(f, df1, df2)))


def _compute_basis(matrix: np.ndarray, tolerance: float) -> np.ndarray:
    varying = matrix[:, (matrix != matrix[:1]).any(0)]
    return linalg.orth(stats.zscore(varying), tolerance) if varying.size else varying

"""Intervals from draws."""

import numpy as np

from difftumor.core.runtime import import_library


def compute_hpd(draws: np.ndarray, level: float) -> tuple[float, float]:
    """The shortest interval that holds `level` of the draws."""
    array_stats = import_library("arviz_stats.base.array").array_stats
    lower, upper = array_stats.hdi(draws.ravel(), prob=level)
    return float(lower), float(upper)

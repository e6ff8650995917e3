"""Sample sizes for the two-sided t test of two groups of equal size."""

import bisect

import numpy as np
from scipy import stats

MAX_GROUP_SIZE = 100_000


def compute_power(effect_size: float, group_size: int, alpha: float) -> float:
    """The probability of detecting a difference of `effect_size` SDs, in its true direction."""
    degrees_of_freedom = 2 * group_size - 2
    critical_value = stats.t.isf(alpha / 2, degrees_of_freedom)
    noncentrality = abs(effect_size) * np.sqrt(group_size / 2)
    return float(stats.nct.sf(critical_value, degrees_of_freedom, noncentrality))


def find_group_size(effect_size: float, alpha: float, power: float) -> int | None:
    """The smallest group size that reaches `power`; None if it is over `MAX_GROUP_SIZE`."""
    sizes = range(2, MAX_GROUP_SIZE + 1)
    index = bisect.bisect_left(sizes, power, key=lambda n: compute_power(effect_size, n, alpha))
    return sizes[index] if index < len(sizes) else None

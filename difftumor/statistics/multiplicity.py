"""Control of the family-wise error rate."""

import numpy as np
from numpy.typing import ArrayLike


def adjust_p_values(p_values: ArrayLike, weights: ArrayLike) -> np.ndarray:
    """Holm's step-down adjustment with positive `weights`, valid under any dependence.

    Rejecting where the result is at most α makes any false rejection with probability at most α.
    """
    p_values, weights = np.broadcast_arrays(p_values, weights)
    order = np.argsort(p_values / weights)
    remaining_weights = np.cumsum(weights[order][::-1])[::-1]
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate((p_values / weights)[order] * remaining_weights)
    return adjusted.clip(None, 1)

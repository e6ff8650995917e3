"""A brain made of ellipsoids, for the examples."""

import numpy as np

_HALF_AXES = (66.0, 82.0, 58.0)  # mm


def brain_labels(spacing: float, dimensions: int) -> np.ndarray:
    """3 in white matter, 2 in a folded cortex and between the halves, 1 in two ventricles."""
    half_axes = _HALF_AXES[:dimensions]
    places = np.meshgrid(*(np.arange(-a - 2, a + 3, spacing) for a in half_axes), indexing="ij")
    x, y, *z = places
    radius = np.sqrt(sum((at / a) ** 2 for at, a in zip(places, half_axes, strict=True)))
    white = (radius < 0.8 + 0.07 * np.cos(14 * np.arctan2(y, x))) & ((abs(x) > 3) | (abs(y) < 32))
    ventricles = ((abs(x) - 10) / 5) ** 2 + (y / 20) ** 2 + sum((at / 9) ** 2 for at in z) < 1
    return np.select([ventricles, white, radius < 1], [1, 3, 2]).astype(np.uint8)

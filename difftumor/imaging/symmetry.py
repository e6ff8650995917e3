"""The midsagittal plane of a brain mask, and rotations that make it normal to the first axis."""

from typing import Any

import numpy as np
from scipy import ndimage

_STRIDE = 3
_MIN_OVERLAP_GAIN = 0.02  # below this, the image is not worth interpolating


def find_upright_rotation(brain: np.ndarray) -> np.ndarray | None:
    """Return a matrix whose first column is the left-right axis, or None if axis 0 already is.

    The normal of a symmetry plane is a principal axis. `brain` has isotropic voxels.
    """
    points = np.argwhere(brain[::_STRIDE, ::_STRIDE, ::_STRIDE]) * _STRIDE
    if len(points) < 100:
        return None
    offsets = points - points.mean(axis=0)
    axes = np.linalg.eigh(offsets.T @ offsets).eigenvectors

    def compute_overlap(normal: np.ndarray) -> float:
        reflected = points - 2 * np.outer(offsets @ normal, normal)
        return float(ndimage.map_coordinates(brain.view(np.uint8), reflected.T, order=0).mean())

    overlaps = [compute_overlap(axis) for axis in axes.T]
    if max(overlaps) < compute_overlap(np.eye(3)[0]) + _MIN_OVERLAP_GAIN:
        return None
    return np.roll(axes, -int(np.argmax(overlaps)), axis=1)


def rotate_image(
    values: np.ndarray, rotation: np.ndarray, shape: tuple[int, ...] | None = None
) -> np.ndarray:
    """Sample `values` along the columns of `rotation`, about the center; by default uncropped."""
    shape = shape or tuple(np.ceil(abs(rotation.T) @ values.shape).astype(int).tolist())
    offset: Any = (np.subtract(values.shape, 1) - rotation @ np.subtract(shape, 1)) / 2
    # Nearest neighbor, since interpolation would darken the brain's surface.
    return ndimage.affine_transform(values, rotation, offset, shape, order=0, mode="grid-constant")

"""The sub-regions of a glioma, and what is done with masks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

NET, ED, ET = 1, 2, 4
UNDIVIDED = 5  # tumor in a mask that has no sub-regions
REGIONS = {"WT": (NET, ED, ET, UNDIVIDED), "TC": (NET, ET), "ET": (ET,), "NET": (NET,), "ED": (ED,)}
REGION_NAMES = {
    "WT": "whole tumor",
    "TC": "tumor core",
    "ET": "enhancing tumor",
    "NET": "necrosis and non-enhancing tumor",
    "ED": "edema",
}
_MAX_BRAIN_MM3 = 2.3e6


def region_masks(labels: np.ndarray) -> dict[str, np.ndarray]:
    """The mask of each region that the labels tell apart."""
    names = ["WT"] if (labels == UNDIVIDED).any() else REGIONS
    return {name: np.any([labels == label for label in REGIONS[name]], axis=0) for name in names}


def dice(first: np.ndarray, second: np.ndarray) -> float:
    """The overlap of two masks, from 0 to 1; NaN if both are empty."""
    total = np.count_nonzero(first) + np.count_nonzero(second)
    return 2 * np.count_nonzero(first & second) / total if total else np.nan


def box(mask: np.ndarray, margin: int | Sequence[int] = 0) -> tuple[slice, ...]:
    """The smallest box around a mask that is not empty, widened by `margin` voxels."""
    (tight,) = ndimage.find_objects(mask.astype(np.uint8))
    margins = np.broadcast_to(margin, mask.ndim)
    return tuple(
        slice(max(side.start - extra, 0), side.stop + extra)
        for side, extra in zip(tight, margins, strict=True)
    )


def resampled(
    values: np.ndarray, scale: np.ndarray, shape: Sequence[int] | None = None
) -> np.ndarray:
    """`values` in voxels `scale` times as long, about the same centre.

    Floats are interpolated linearly. Masks and labels take the nearest voxel's value.
    """
    shape = shape or [max(round(n / s), 1) for n, s in zip(values.shape, scale, strict=True)]
    if np.allclose(scale, 1) and tuple(shape) == values.shape:
        return values
    offset: Any = (np.subtract(values.shape, 1) - scale * np.subtract(shape, 1)) / 2
    order = int(values.dtype.kind == "f")
    return ndimage.affine_transform(
        values, scale, offset, tuple(shape), order=order, mode="nearest"
    )


def estimate_center_and_scale(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the median and a robust SD along the last axis, which a tumor hardly moves."""
    sample = values[..., ::7]
    center = np.median(sample, axis=-1, keepdims=True)
    scale = 1.4826 * np.median(abs(sample - center), axis=-1, keepdims=True)
    return center, np.maximum(scale, sample.std(axis=-1, keepdims=True) / 4 + 1e-30)


def compute_z_scores(scans: np.ndarray, brain: np.ndarray) -> np.ndarray:
    """Return the robust z-scores of stacked `scans` within `brain`, and 0 outside."""
    center, scale = estimate_center_and_scale(scans[:, brain])
    return (scans - center[..., None, None]) / scale[..., None, None] * brain


def has_skull(scan: np.ndarray, signal: np.ndarray, spacing: Sequence[float]) -> bool:
    """Whether the `signal` voxels are too many for a brain, or hold dark bone under the scalp."""
    if signal.sum() * np.prod(spacing) > _MAX_BRAIN_MM3:
        return True
    window, scale = box(signal), 2 / np.asarray(spacing)
    scan, signal = resampled(scan[window], scale), resampled(signal[window], scale)
    head = ndimage.binary_fill_holes(np.pad(signal, 1))
    depth = np.round(np.asarray(ndimage.distance_transform_edt(head))[1:-1, 1:-1, 1:-1])
    if depth.max() < 12:
        return False
    scalp_to_brain = (
        np.array([np.median(scan[depth == layer]) for layer in range(1, 13)]) - scan.min()
    )
    bone = scalp_to_brain[2:9].argmin() + 2
    return bool(scalp_to_brain[bone] < 0.6 * min(scalp_to_brain[:bone].max(), scalp_to_brain[-1]))

"""A region's voxels, counted in shells from the inside outward."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from difftumor.imaging.regions import box, region_masks, resampled

_MAX_BORDER_FRACTION = 0.3  # a ball that is cut at this cross-section loses 2% of its volume


class Shells(NamedTuple):
    """Voxel counts up to the last shell that holds any, and the count inside the first shell.

    `is_complete` says that the shells beyond the last were imaged, and are empty.
    """

    counts: np.ndarray
    inside: int = 0
    is_complete: bool = False


def count_shells(labels: np.ndarray, spacing: Sequence[float], width: float) -> dict[str, Shells]:
    """Each region's shells, `width` mm thick.

    Those of WT and ED start at the core. Those of the others, and of a tumor that lacks core or
    edema, start at the region's deepest voxel.
    """
    masks = region_masks(np.pad(labels[box(labels > 0)], 1) if labels.any() else labels)
    shells = {}
    for name, mask in masks.items():
        if not mask.any():
            shells[name] = Shells(np.zeros(0, int))
        elif name in ("WT", "ED") and "TC" in masks and masks["TC"].any() and masks["ED"].any():
            distances = _depth(~masks["TC"], spacing)[masks["ED"]]
            shells[name] = Shells(_count(distances, width), int((mask & masks["TC"]).sum()))
        else:
            centre = np.unravel_index(_depth(mask, spacing).argmax(), mask.shape)
            distances = np.linalg.norm((np.argwhere(mask) - centre) * spacing, axis=1)
            shells[name] = Shells(_count(distances, width))
    return shells


def count_image_shells(
    labels: np.ndarray, spacing: Sequence[float], width: float
) -> dict[str, Shells]:
    """`count_shells` in cubic voxels, with each region that no border cuts marked as complete."""
    # The margin is empty, so a region touches the border of the crop only at that of the image.
    labels = labels[box(labels > 0, 1)]
    side, masks = min(1.0, width), region_masks(labels)  # thick slices would leave shells empty
    shells = count_shells(resampled(labels, side / np.asarray(spacing)), (side,) * 3, width)
    return {n: x._replace(is_complete=not is_truncated(masks[n])) for n, x in shells.items()}


def is_truncated(mask: np.ndarray) -> bool:
    """Whether the array's border cuts `mask`. Contact, as after a tight crop, is no cut."""
    areas = (np.count_nonzero(mask, axis=axes) for axes in ((1, 2), (0, 2), (0, 1)))
    return any(max(area[0], area[-1]) > _MAX_BORDER_FRACTION * area.max() for area in areas)


def _depth(mask: np.ndarray, spacing: Sequence[float]) -> np.ndarray:
    return np.asarray(ndimage.distance_transform_edt(mask, spacing))


def _count(distances: np.ndarray, width: float) -> np.ndarray:
    return np.bincount(np.maximum(np.ceil(distances / width - 1e-6), 1).astype(int))[1:]

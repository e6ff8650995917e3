"""Where a tumor lies in an atlas."""

from typing import Any

import numpy as np

from difftumor.errors import InputError
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import Image, ImageSource, read_image

_MAX_ATLAS_LABELS = 1000


def read_atlas(source: ImageSource, spacing: Any) -> Image:
    atlas = read_image(source, "atlas", spacing)
    values = np.unique(atlas.values)
    if len(values) > _MAX_ATLAS_LABELS or np.any(values % 1) or atlas.values.ndim != 3:
        raise InputError(f"{atlas.name} is no atlas. Give a 3-D image of whole-number labels.")
    return atlas


def locate_tumor(labels: Image, atlas: Image) -> tuple[dict[str, float], list[str]]:
    """Return the percentage of the whole tumor in each atlas label, 0 included; and warnings."""
    (labels, atlas), warnings = unify_geometry([labels, atlas])
    parcels = atlas.on_grid_of(labels, labels=True)[labels.values > 0]
    if (outside := np.mean(parcels == 0)) > 0.5:
        raise InputError(
            f"{outside:.0%} of the tumor lies outside the labels of {atlas.name}. "
            "Register the atlas and the case to one space."
        )
    values = np.union1d(atlas.values, 0)
    return {f"SPATIAL_{v:g}": 100 * float(np.mean(parcels == v)) for v in values}, warnings

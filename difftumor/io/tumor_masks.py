"""Which labels of a mask are tumor, and whether a mask is a tumor mask at all."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from difftumor.io.images import Image
from difftumor.io.label_tables import classify_label_name

# The first match wins: "tumor cavity" is a cavity, and "white matter edema" is edema.
_REGION_PATTERNS = {
    "cavity": r"cavity|resect|rc\b",
    "background": r"background|non? ?(tumou?r|lesion)",
    "ED": r"o?edema|ed\b|snfh|flair|peritumou?ral",
    "NET": r"necro|non ?enhanc|cyst|(net|netc|ncr)\b",
    "ET": r"enhanc|et\b",
    "tumor": r"tumou?r|lesion|gli(oma|oblastoma)|metasta|gtv",
    "healthy": r"healthy|normal|brain|gr[ae]y|white|cort[ei]|cerebr|ventric|skull|(gm|wm|csf)\b",
}
NON_TUMOR_REGIONS = ("cavity", "background", "healthy")
# Time points from 100 are the post-treatment scans of BraTS 2024.
_POST_TREATMENT_FILE_NAME = re.compile(r"BraTS[-_]GLI[-_]\d{5}[-_]1\d\d(?!\d)", re.IGNORECASE)
_POST_TREATMENT_LABELS = {1: "NETC", 2: "SNFH", 3: "ET", 4: "resection cavity"}
_MAX_TUMOR_MM3 = 7e5  # twice a very large glioma with its edema, and half an adult brain
_MAX_BRAIN_FRACTION = 0.8


def get_label_names(mask: Image) -> Mapping[int, str]:
    """Return the names in the mask's lookup table, or those of its data set's convention."""
    is_post_treatment = _POST_TREATMENT_FILE_NAME.search(Path(mask.name).name)
    return mask.label_names or (_POST_TREATMENT_LABELS if is_post_treatment else {})


def classify_labels(mask: Image) -> dict[int, str | None]:
    """Return the region of each named label, or None where the name is not recognized."""
    names = get_label_names(mask)
    return {value: classify_label_name(name, _REGION_PATTERNS) for value, name in names.items()}


def remove_non_tumor_labels(mask: Image) -> tuple[Image, list[str]]:
    """Set the labels that are named as a cavity or as healthy tissue to 0; return a warning."""
    excluded = [
        value
        for value, region in classify_labels(mask).items()
        if value and region in NON_TUMOR_REGIONS and (mask.values == value).any()
    ]
    if not excluded:
        return mask, []
    names = get_label_names(mask)
    description = ", ".join(f"{value} ({names[value]})" for value in excluded)
    values = np.where(np.isin(mask.values, excluded), 0, mask.values)
    return replace(mask, values=values), [f"Labels not counted as tumor: {description}."]


def select_tumor_labels(masks: Sequence[Image]) -> tuple[list[Image], list[str]]:
    """Return one patient's masks without non-tumor labels, and warnings about those labels."""
    results = [remove_non_tumor_labels(mask) for mask in masks]
    warnings = list(dict.fromkeys(text for _, texts in results for text in texts))
    unnamed = [mask for mask in masks if not get_label_names(mask)]
    for mask in unnamed:
        if mask.values.max() == 4 and (
            not (mask.values == 1).any() or any((other.values == 3).any() for other in masks)
        ):
            warnings.append(
                f"Label 4 of {mask.name} is counted as tumor. If it is a resection cavity, as in "
                "BraTS 2024, set it to 0 or name it in a lookup table beside the image."
            )
            break
    return [mask for mask, _ in results], warnings


def is_brain_mask(region: np.ndarray, grid: Image, brain: np.ndarray | None = None) -> bool:
    """Whether `region` is too large for a tumor, in mm³ or as a fraction of `brain`.

    A `brain` that fills its whole image is a field of view, so it gives no fraction.
    """
    voxel_count = np.count_nonzero(region if brain is None else region & brain)
    if region.ndim == 3 and voxel_count * grid.voxel_size > _MAX_TUMOR_MM3:
        return True
    if brain is None or brain.all():
        return False
    return bool(voxel_count > _MAX_BRAIN_FRACTION * np.count_nonzero(brain))

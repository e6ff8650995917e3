"""Tissue labels, as a map of how freely tumor cells move."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from difftumor.errors import InputError
from difftumor.io.images import Image
from difftumor.io.label_tables import classify_label_name

GREY_RATIO = 0.1

_LABEL_VALUES = {"outside": 0, "fluid": 1, "grey": 2, "white": 3}
_TISSUE_PATTERNS = {
    "outside": r"background|outside|non ?brain|skull|bone|scalp|soft tissue|air\b",
    "white": r"white|wm\b|corpus callosum",
    "grey": r"gr[ae]y|cortex|[cs]?gm\b",
    "fluid": r"csf\b|fluid|cerebro ?spinal|ventric|cavity",
}
_CONVENTION = "Use 0 outside the brain, 1 for cerebrospinal fluid, 2 for grey matter, 3 for white"
_REMEDY = f"{_CONVENTION}; or name the values in a BIDS lookup table (dseg.tsv) beside the image."
_MIN_TISSUE_FRACTION = 0.05  # of the brain, for a label to enter the check of the label order
_MIN_LABELLED_FRACTION = 0.25  # of the brain mask


def standardize_tissue_labels(labels: Image) -> Image:
    """Return validated labels 0 to 3, converted through the image's lookup table if it has one."""
    values = np.round(labels.values)
    is_valid = np.isin(values, [0, *(labels.label_names or range(4))])
    if (invalid := ~is_valid | (abs(labels.values - values) > 1e-3)).any():
        absent = ", which is not in its lookup table" * bool(labels.label_names)
        raise InputError(
            f"{labels.name} has the label {labels.values[invalid][0]:g}{absent}. {_REMEDY}"
        )
    standard = np.zeros_like(values) if labels.label_names else values
    for value, name in labels.label_names.items():
        if (voxels := values == value).any():
            tissue = classify_label_name(name, _TISSUE_PATTERNS)
            if value and tissue is None:
                raise InputError(
                    f"The lookup table (dseg.tsv) of {labels.name} names label {value} {name!r}. "
                    "Name each label as grey matter, white matter, CSF or background."
                )
            standard[voxels] = _LABEL_VALUES[tissue or "outside"]
    if not (standard >= 2).any():
        raise InputError(f"{labels.name} marks no grey or white matter. {_REMEDY}")
    return replace(labels, values=standard, label_names={})


def check_tissue_labels(labels: Image, brain: Image | None = None) -> list[str]:
    """Validate `labels` against the anatomy and the `brain` mask; return warnings."""
    values = standardize_tissue_labels(labels).values
    if brain is not None and not (inside := brain.values > 0).all():
        fraction = np.mean(values[inside] > 0)
        if fraction < _MIN_LABELLED_FRACTION:
            raise InputError(
                f"{labels.name} labels only {fraction:.0%} of the brain in {brain.name}, as a "
                "tumor mask would. Give tissue labels for the whole brain."
            )
    if labels.label_names or not _is_label_order_implausible(values):
        return []
    cause = (
        f"The tissue labels of {labels.name} seem to be in another order: label 3, read as white "
        "matter, is not deeper in the brain than label 2, read as grey matter."
    )
    if "dseg" in Path(labels.name).name:  # the default order of BIDS is grey, white, fluid
        raise InputError(f"{cause} {_REMEDY}")
    return [f"{cause} {_REMEDY}"]


def _is_label_order_implausible(values: np.ndarray) -> bool:
    """Whether a label-3 voxel is on the brain's surface twice as often as a label-2 voxel."""
    from scipy import ndimage  # slow to import

    brain, labels = values > 0, values.astype(np.uint8)
    surface = brain & np.logical_not(ndimage.binary_erosion(brain, border_value=1))
    counts, surface_counts = (np.bincount(labels[mask], minlength=4) for mask in (brain, surface))
    if counts[2:].min() < _MIN_TISSUE_FRACTION * counts.sum() or not counts[1]:
        return False
    return bool(surface_counts[3] / counts[3] > 2 * surface_counts[2] / counts[2])


def relative_diffusivity(labels: Image, grey_ratio: float = GREY_RATIO) -> np.ndarray:
    """1 in white matter, `grey_ratio` in grey matter, and 0 in fluid and outside the brain."""
    if not 0 < grey_ratio <= 1:
        raise InputError(f"grey_ratio must be above 0 and at most 1, not {grey_ratio}.")
    values = standardize_tissue_labels(labels).values
    return np.array([0, 0, grey_ratio, 1])[values.astype(np.uint8)]

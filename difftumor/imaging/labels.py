"""A case's sub-region labels, from its own mask or from a segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from difftumor.errors import InputError
from difftumor.imaging import regions
from difftumor.io import tumor_masks
from difftumor.io.cases import MASK, MODALITIES, Case, Scans, read_scans
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import Image

type LabelNames = Mapping[Any, str]
type LabelMapping = Mapping[int, int]

_BRATS = {1: regions.NET, 2: regions.ED, 3: regions.ET, 4: regions.ET}
_REGION_LABELS = {"NET": regions.NET, "ED": regions.ED, "ET": regions.ET, "NONE": 0}
_HINT = "Say what each value is, as in --label 1=NET --label 2=ED --label 4=ET, or 4=none."
_MAX_FLUID_Z = -1.5  # in T1Gd or FLAIR
_MIN_ENHANCEMENT_Z = 0.5


class LabelRecord(NamedTuple):
    """The name and digest of each image that the labels came from, and warnings."""

    inputs: list[tuple[str, str]]
    notes: list[str]


def parse_label_names(names: LabelNames | None) -> dict[int, int] | None:
    """Validate the user's region names, and return the internal label of each mask value."""
    mapping = {}
    for value, name in (names or {}).items():
        if not str(value).isdecimal() or name.upper() not in _REGION_LABELS:
            raise InputError(f"--label {value}={name}: write a number, then NET, ED, ET or none.")
        mapping[int(value)] = _REGION_LABELS[name.upper()]
    return mapping or None


def read_checked_scans(case: Case) -> Scans:
    """Read a case's scans, and reject or warn about duplicated or swapped modalities."""
    from difftumor.imaging.modalities import detect_swap, find_duplicate  # slow to import

    scans = read_scans(case)
    names = {kind: image.name for kind, image in zip(scans.values, scans.images, strict=True)}
    brain = np.all(list(scans.signal.values()), axis=0)
    if duplicate := find_duplicate(scans.values, brain):
        scans.notes.append(
            f"The {' and '.join(duplicate)} images are identical up to their scale, so one looks "
            "like a copy of the other. Results that depend on it are not valid."
        )
    elif swap := detect_swap(scans.values, brain):
        details = "; ".join(
            f"{names[kind]}, given as {kind}, looks like {apparent}"
            for kind, apparent in swap.apparent_modalities.items()
        )
        message = f"Modalities seem to be swapped: {details}. Check the file names."
        if swap.is_certain:
            raise InputError(message)
        scans.notes.append(message)
    return scans


def select_tumor_mask(
    case: Case, masks: Sequence[Image], mapping: LabelMapping | None, scans: Scans | None
) -> tuple[Image | None, list[str]]:
    """Return the one of `masks` that is no brain mask, if there is one, and warnings."""
    candidates, warnings = [], []
    for mask in masks:
        if _covers_brain(mask, mapping, scans):
            warnings.append(f"{mask.name} covers most of a brain, so it is no tumor mask.")
        else:
            candidates.append(mask)
    if len(candidates) > 1:
        raise InputError(
            f"{candidates[0].name} and {candidates[1].name} could both be the mask "
            f"of {case.name}. Move one out of the folder."
        )
    if warnings and not candidates and not all(map(case.has, MODALITIES)):
        raise InputError(f"{warnings[0]} Give a tumor mask, or all four modalities to segment.")
    return next(iter(candidates), None), [f"{text} It was ignored." for text in warnings]


def _covers_brain(mask: Image, mapping: LabelMapping | None, scans: Scans | None) -> bool:
    values = mask.on_grid_of(scans.grid, labels=True) if scans else mask.values
    grid, brain = (scans.grid, scans.signal[next(iter(scans.signal))]) if scans else (mask, None)
    if not tumor_masks.is_brain_mask(values > 0, grid, brain):
        return False
    # One image may label both healthy tissue and tumor.
    excluded = [value for value, label in (mapping or _map_named_labels(mask)).items() if not label]
    tumor = (values > 0) & ~np.isin(values, excluded)
    return not tumor.any() or tumor_masks.is_brain_mask(tumor, grid, brain)


def _map_named_labels(mask: Image) -> dict[int, int]:
    labels = _REGION_LABELS | {"tumor": regions.UNDIVIDED}
    labels |= dict.fromkeys(tumor_masks.NON_TUMOR_REGIONS, 0)
    named = tumor_masks.classify_labels(mask)
    return {value: labels[region] for value, region in named.items() if region}


def convert_mask(
    mask: Image, mapping: LabelMapping | None, scans: Scans | None
) -> tuple[np.ndarray, list[str]]:
    """Return `mask` on its own grid in the labels of `imaging.regions`, and warnings."""
    values = np.unique(mask.values[mask.values != 0])
    if np.any(abs(values - values.round()) > 1e-3) or len(values) > 256:
        raise InputError(
            f"{mask.name} is no label mask: it has {len(values)} values up to {values.max():g}. "
            "Give whole-number labels, resampled by nearest neighbour."
        )
    present, warnings = {int(value) for value in values.round()} - {0}, []
    if mapping is None:
        mapping, warnings = _infer_mapping(mask, present, scans)
    if unknown := sorted(present - set(mapping)):
        raise InputError(f"{mask.name} has the unknown label values {unknown[:8]}. {_HINT}")
    labels, rounded = np.zeros_like(mask.values, np.uint8), mask.values.round()
    for value in present:
        labels[rounded == value] = mapping[value]
    return labels, warnings


def _infer_mapping(
    mask: Image, present: set[int], scans: Scans | None
) -> tuple[LabelMapping, list[str]]:
    """Take the labels from a lookup table, or else from BraTS, where 4 is ET or a cavity."""
    if mask.label_names:
        return _map_named_labels(mask), tumor_masks.remove_non_tumor_labels(mask)[1]
    if present in ({1}, {255}):
        warning = "The mask has one label, so it counts as whole tumor without sub-regions."
        return dict.fromkeys(present, regions.UNDIVIDED), [warning]
    if 4 not in present:
        return _BRATS, []
    z_scores = _compute_label_z_scores(mask, 4, scans)
    enhancement = z_scores.get("T1Gd", np.nan) - z_scores.get("T1", 0)
    is_fluid = min(z_scores.get("T1Gd", 0), z_scores.get("FLAIR", 0)) < _MAX_FLUID_Z
    if named := _map_named_labels(mask):
        if enhancement > 1 and z_scores["T1Gd"] > 1:
            raise InputError(
                f"By its file name, label 4 of {mask.name} is a resection cavity, but it enhances "
                f"with contrast. {_HINT}"
            )
        return named, tumor_masks.remove_non_tumor_labels(mask)[1]
    if 3 in present:
        raise InputError(
            f"{mask.name} has labels 3 and 4, and either could be ET; in BraTS 2024, 4 is the "
            f"resection cavity. {_HINT}"
        )
    # Label 1 is enclosed by enhancing tumor, so without label 3 it implies that 4 is ET.
    if is_fluid or (1 not in present and enhancement < _MIN_ENHANCEMENT_Z):
        raise InputError(
            f"Label 4 of {mask.name} lacks the signal of enhancing tumor, so it may be a "
            f"resection cavity, as in BraTS 2024. {_HINT}"
        )
    warning = (
        "Label 4 is read as ET. If it is a resection cavity, as in BraTS 2024, give --label 4=none "
        "and the other labels."
    )
    return _BRATS, [warning] * (1 not in present and bool(np.isnan(enhancement)))


def _compute_label_z_scores(mask: Image, value: int, scans: Scans | None) -> dict[str, float]:
    """Return the median z-score of label `value` in each modality that covers it."""
    if scans is None:
        return {}
    region, z_scores = mask.on_grid_of(scans.grid, labels=True).round() == value, {}
    for kind, scan in scans.values.items():
        if (inside := scan[region & scans.signal[kind]]).size:
            center, scale = regions.estimate_center_and_scale(scan[scans.signal[kind]])
            z_scores[kind] = ((np.median(inside) - center) / scale).item()
    return z_scores


def read_mask_labels(
    case: Case, scans: Scans, mapping: LabelMapping | None
) -> tuple[np.ndarray | None, list[str]]:
    """Return the case's tumor mask on the grid of `scans`, or None; and warnings."""
    mask, warnings = select_tumor_mask(case, scans.masks, mapping, scans)
    if mask is None:
        return None, warnings
    stored, label_warnings = convert_mask(mask, mapping, scans)
    labels = mask.with_values(stored).on_grid_of(scans.grid, labels=True)
    inside = np.any([signal[labels > 0] for signal in scans.signal.values()], axis=0)
    if inside.sum() * scans.grid.voxel_size < 0.8 * np.count_nonzero(stored) * mask.voxel_size:
        raise InputError(
            f"Much of the tumor in {mask.name} lies outside the brain in {scans.grid.name}. "
            "Register the mask to the images."
        )
    if labels is not stored:
        warnings.append("The mask was on another grid, and was resampled to that of the images.")
    return labels, label_warnings + warnings


def segment_scans(scans: Scans, method: str, seed: int) -> tuple[np.ndarray, list[str]]:
    """Return the labels from the four modalities alone, and warnings."""
    from difftumor.imaging import segmentation  # slow to import, and most cases bring a mask

    if method not in segmentation.METHODS:
        raise InputError(f"There is no method {method!r}. Use {' or '.join(segmentation.METHODS)}.")
    if detect_skull(scans):
        raise InputError(
            f"{scans.images[0].name} seems to hold the skull or background noise. Strip the skull "
            "from all four modalities first, with a tool such as HD-BET or SynthStrip."
        )
    brain = np.all(list(scans.signal.values()), axis=0)
    if brain.sum() * scans.grid.voxel_size < 1000:
        raise InputError(f"{scans.grid.name} and the others share under 1 mL. Register them.")
    modalities = [scans.values[kind] for kind in MODALITIES]
    return segmentation.segment(modalities, brain, scans.grid.spacing, method, seed)


def detect_skull(scans: Scans) -> bool:
    signal = np.any(list(scans.signal.values()), axis=0)
    return regions.has_skull(next(iter(scans.values.values())), signal, scans.grid.spacing)


def read_or_segment_labels(
    case: Case, scans: Scans, mapping: LabelMapping | None, seed: int
) -> tuple[np.ndarray, LabelRecord]:
    """Return the case's mask, or else a segmentation, on the grid of `scans`; and its record."""
    labels, warnings = read_mask_labels(case, scans, mapping)
    if labels is None:
        case.require_modalities()
        labels, segmentation_warnings = segment_scans(scans, "mixture", seed)
        warnings.append(
            "It has no mask, so it was segmented without training; check it with `segment`."
        )
        warnings += segmentation_warnings
    inputs = [(image.name, image.digest) for image in (*scans.images, *scans.masks)]
    return labels, LabelRecord(inputs, scans.notes + warnings)


def read_native_labels(
    case: Case, mapping: LabelMapping | None, seed: int
) -> tuple[Image, LabelRecord]:
    """Return the case's mask on its own grid, or else a segmentation; and its record.

    With a mask, at most two scans are read, and only to validate it.
    """
    if case.has(MASK):
        scans = None
        try:
            if modalities := [kind for kind in ("T1Gd", "T1", "FLAIR", "T2") if case.has(kind)][:2]:
                scans = read_scans(case, modalities)
        except InputError:  # the mask's volumes do not depend on the scans
            pass
        masks, warnings = (
            (scans.masks, scans.geometry_notes) if scans else unify_geometry(case.read_masks())
        )
        mask, mask_warnings = select_tumor_mask(case, masks, mapping, scans)
        if mask is not None:
            labels, label_warnings = convert_mask(mask, mapping, scans)
            warnings = warnings + mask_warnings + label_warnings
            return mask.with_values(labels), LabelRecord([(mask.name, mask.digest)], warnings)
    case.require_modalities()
    scans = read_checked_scans(case)
    labels, record = read_or_segment_labels(case, scans, mapping, seed)
    return scans.grid.with_values(labels), record

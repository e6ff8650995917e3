"""One case's sub-regions, their volumes, and their overlap with a reference."""

from collections.abc import Mapping
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor import progress
from difftumor.imaging import regions
from difftumor.imaging.labels import (
    LabelNames,
    parse_label_names,
    read_checked_scans,
    read_mask_labels,
    segment_scans,
)
from difftumor.io.cases import CaseSource, Scans, find_case
from difftumor.io.images import ImageSource
from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.report.slices import Plane
from difftumor.studies.result import Result, study

# The core's edge often is that of the enhancing tumor, so it is dotted, and drawn over it.
_OUTLINES = {"WT": (plots.SKY, "-"), "ET": (plots.ORANGE, "-"), "TC": (plots.BLUE, ":")}
_METHODS = {
    "mixture": (
        "The lesion was outlined at half of its T2 and FLAIR contrast against the whole brain and "
        "the mirrored hemisphere, and refined by two rounds of competition between Gaussian "
        "mixtures of tumor and healthy tissue."
    ),
    "k-means": (
        "Voxels were grouped by k-means (k = 6), and the cluster brightest in FLAIR was cleaned by "
        "morphological opening and closing (after Das et al., 2023)."
    ),
}


@study("glioblastoma")
def run_glioblastoma_segment(
    case: CaseSource | None = None,
    *,
    images: Mapping[str, ImageSource] | None = None,
    method: str = "mixture",
    labels: LabelNames | None = None,
    spacing: Any = None,
    seed: int = 0,
) -> Result[nib.Nifti1Image]:
    """Segment a glioma from T1, T1 with contrast, T2 and FLAIR. `details` is the label image.

    Args:
        case: A folder of NIfTI files, or a mapping from t1, t1ce, t2, flair and mask to images.
            A mask is only compared with; it has no part in the segmentation.
        images: Such a mapping, whose images take the place of the folder's.
        method: "mixture" or "k-means".
        labels: The region (NET, ED, ET or none) of each value in the mask, if not as in BraTS.
        spacing: The voxel size in mm, for arrays.
    """
    source, mapping = find_case(case, spacing, images), parse_label_names(labels)
    source.require_modalities()
    progress.status("Reading the images")
    scans = read_checked_scans(source)
    reference, notes = read_mask_labels(source, scans, mapping)
    progress.status("Segmenting")
    result, warnings = segment_scans(scans, method.lower().replace("kmeans", "k-means"), seed)
    volumes = _tabulate_volumes(result, reference, scans.grid.voxel_size)
    image = scans.grid.like_input(result)
    return Result(
        _write_summary(source.name, volumes),
        {"volumes": volumes},
        lambda: _build_page(source.name, scans, result, reference, volumes, method.lower()),
        image,
        inputs=[*scans.images, *scans.masks],
        cautions=scans.notes + notes + warnings,
        files={"segmentation.nii.gz": image.to_filename},
    )


def _tabulate_volumes(
    labels: np.ndarray, reference: np.ndarray | None, voxel_size: float
) -> pd.DataFrame:
    reference_masks = {} if reference is None else regions.region_masks(reference)
    rows = []
    for region, mask in regions.region_masks(labels).items():
        row: dict[str, Any] = {"region": region, "name": regions.REGION_NAMES[region]}
        row |= {"volume": np.count_nonzero(mask) * voxel_size, "unit": "mm3"}
        if region in reference_masks:
            row["reference_volume"] = np.count_nonzero(reference_masks[region]) * voxel_size
            row["dice"] = regions.dice(mask, reference_masks[region])
        rows.append(row)
    return pd.DataFrame(rows)


def _write_summary(name: str, volumes: pd.DataFrame) -> list[str]:
    millilitres = volumes.set_index("region")["volume"] / 1000
    answer = [
        f"The whole tumor of {name} measures {millilitres['WT']:.1f} mL: "
        f"{millilitres['ET']:.1f} mL enhancing, {millilitres['NET']:.1f} mL necrotic or "
        f"non-enhancing, and {millilitres['ED']:.1f} mL edema."
    ]
    if "dice" in volumes and len(scored := volumes.head(3).dropna(subset="dice")):
        scores = ", ".join(f"{row['region']} {row['dice']:.2f}" for _, row in scored.iterrows())
        answer.append(f"Dice overlap with the reference mask: {scores}.")
    return [*answer, "The method is not trained. Look at the overlays before you use the mask."]


def _build_page(
    name: str,
    scans: Scans,
    labels: np.ndarray,
    reference: np.ndarray | None,
    volumes: pd.DataFrame,
    method: str,
) -> Page:
    headings = {"region": "region", "name": "name", "volume": "volume (mm³)"}
    if reference is not None:
        headings |= {"reference_volume": "reference (mm³)", "dice": "Dice"}
    caption = "The slices that hold most tumor. " + (
        "x runs to the patient's right, y forward and z upward."
        if scans.grid.is_oriented
        else "The images have no orientation, so x, y and z are their stored axes."
    )
    overlays = Plot("overlays", _plot_overlays(scans, labels, reference), caption)
    methods = (
        "Four co-registered, skull-stripped MRI modalities were resampled to 1 mm and turned into "
        f"robust z-scores. {_METHODS.get(method, _METHODS['k-means'])} Voxels that gained signal "
        "with contrast, by Otsu's threshold, were labelled enhancing tumor, what they enclosed "
        "non-enhancing tumor, and the rest edema."
    )
    sections = [Section("Overlays", [overlays]), Section("Volumes", [Listing(volumes, headings)])]
    return Page(f"Tumor sub-regions of {name}", sections, methods)


def _plot_overlays(scans: Scans, labels: np.ndarray, reference: np.ndarray | None) -> Figure:
    rows = [("FLAIR", "found", labels), ("T1Gd", "found", labels)]
    rows += [] if reference is None else [("FLAIR", "reference", reference)]
    figure, axes = plots.panels(3 * len(rows), height=2.9)
    brain = scans.signal["T1Gd"]
    target = labels > 0 if labels.any() else brain
    planes = {
        view: Plane.through(target, brain, scans.grid.spacing, axis)
        for view, axis in (("axial", 2), ("coronal", 1), ("sagittal", 0))
    }
    for row, (modality, origin, row_labels) in enumerate(rows):
        scan, masks = scans.values[modality], regions.region_masks(row_labels)
        top = np.quantile(scan[scans.signal[modality]], 0.998)
        for panel, (view, plane) in zip(axes[3 * row :], planes.items(), strict=False):
            plane.show(panel, scan, cmap="gray", vmax=top)
            for region in (region for region in _OUTLINES if region in masks):
                name = regions.REGION_NAMES[region]
                plane.outline(panel, masks[region], name, *_OUTLINES[region])
            panel.set_title(f"{origin}, on {view} {modality}")
    plots.legend_above(figure, axes[0])
    return figure

"""A series of tumor images with their days, and the brain that they lie in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import Image, ImageSource, read_image
from difftumor.io.paths import named_file
from difftumor.io.tables import TIME_NAMES, Table, TableSource, read_table
from difftumor.io.tissue import check_tissue_labels
from difftumor.io.tumor_masks import is_brain_mask, select_tumor_labels

type VisitSource = TableSource | Mapping[float, ImageSource]

MAX_VISITS = 200
MAX_SERIES_VOXELS = 2_000_000_000  # all visits are held in memory
_MAX_LABELS = 32
_ROLES = {
    "time": TIME_NAMES,
    "image": ("images", "file", "file_name", "path", "image_file", "image_path", "mask", "scan"),
}


@dataclass(frozen=True)
class Visits:
    """Images on the grid of `brain`, in the order of their `days`.

    Attributes:
        name: What messages call the series.
        inputs: All that was read.
        tissue: The tissue labels, if given.
        warnings: What was assumed about orientations and labels.
    """

    name: str
    days: tuple[float, ...]
    images: tuple[Image, ...]
    brain: Image
    inputs: tuple[Table | Image, ...]
    tissue: Image | None = None
    warnings: tuple[str, ...] = ()

    def tumor(self, day: float) -> np.ndarray:
        """True in the tumor's voxels: those above 0."""
        return self.images[self.days.index(day)].values > 0

    def density(self, day: float) -> np.ndarray:
        """The image if it holds densities; 1 in the tumor if it holds labels."""
        return np.minimum(self.images[self.days.index(day)].values, 1)

    def size(self, day: float) -> float:
        """The tumor's volume in mm³, or in a single slice its area in mm²."""
        return float(self.tumor(day).sum() * self.brain.voxel_size)

    def domain(self, until: float) -> np.ndarray:
        """The brain, joined with all tumor seen up to a day: a tumor can bulge past the outline."""
        seen = [self.tumor(day) for day in self.days if day <= until]
        return np.any([self.brain.values > 0, *seen], axis=0)


def read_visits(
    source: VisitSource,
    brain: ImageSource,
    *,
    tissue: ImageSource | None = None,
    columns: Mapping[str, str] | None = None,
    spacing: Any = None,
) -> Visits:
    """Read a table of days and images, or a mapping from days to images.

    Image paths in a file are relative to that file. Arrays need `spacing`, in mm.
    """
    if isinstance(source, Mapping):
        source = pd.DataFrame({"day": list(source), "image": pd.Series(list(source.values()))})
    table, sources = _read_listing(source, columns)
    days = table.days()
    table.check(days.duplicated(), "time", "is the day of an earlier row. Give one image per day.")
    mask = read_image(brain, "brain mask", spacing)
    check_brain_mask(mask)
    if len(days) * mask.values.size > MAX_SERIES_VOXELS:
        raise table.refusal(
            f"its images together are over the limit of {MAX_SERIES_VOXELS:,} voxels. Crop or "
            "resample them."
        )
    days, images = days.sort_values(), []
    for row, day in days.items():
        try:
            images.append(read_image(sources[row], f"image of day {day:g}", spacing))
        except InputError as error:
            raise table.refusal(str(error), row) from error
    labels = [] if tissue is None else [read_image(tissue, "tissue labels", spacing)]
    (mask, *unified), warnings = unify_geometry([mask, *images, *labels])
    labels = unified[len(images) :]
    images, label_warnings = select_tumor_labels(unified[: len(images)])
    for row, image in zip(days.index, images, strict=True):
        try:
            _check_tumor_image(image, mask)
        except InputError as error:
            raise table.refusal(str(error), row) from error
    for image in labels:
        image.require_grid_of(mask)
        warnings += check_tissue_labels(image, mask)
    return Visits(
        table.name,
        tuple(days),
        tuple(images),
        mask,
        inputs=(table, mask, *images, *labels),
        tissue=labels[0] if labels else None,
        warnings=(*warnings, *label_warnings),
    )


def check_brain_mask(mask: Image) -> None:
    """Refuse an image that outlines nothing."""
    values, remedy = mask.values, "Mark the brain with 1, and the rest with 0."
    if not (values > 0).any():
        raise InputError(f"{mask.name} is empty, so it outlines no brain. {remedy}")
    if values.min() > 0 and not _holds_labels(values):
        raise InputError(f"{mask.name} has no 0, so it outlines no brain. {remedy}")


def check_tumor_values(image: Image) -> None:
    """Refuse an image that holds neither labels nor densities."""
    low, high = image.values.min(), image.values.max()
    if low < 0 or (high > 1 + 1e-6 and not _holds_labels(image.values)):
        raise InputError(
            f"{image.name} has values from {low:g} to {high:g}. Give a label mask or densities "
            "between 0 and 1, with 0 outside the tumor."
        )


def reject_brain_mask(image: Image, brain: np.ndarray) -> None:
    """Reject a tumor image that outlines a brain. Densities below 0.5 do not count."""
    if is_brain_mask(image.values >= 0.5, image, brain):
        raise InputError(
            f"{image.name} covers most of a brain, so it looks like a brain mask or tissue labels. "
            "Give an image that is 0 outside the tumor."
        )


def _holds_labels(values: np.ndarray) -> bool:
    found = np.unique(values[values != 0])
    return len(found) <= _MAX_LABELS and bool(np.all(found == np.round(found)))


def _read_listing(
    source: TableSource, columns: Mapping[str, str] | None
) -> tuple[Table, dict[Any, ImageSource]]:
    """The table, and each row's image."""
    objects: dict[str, ImageSource] = {}

    def as_text(cell: Any) -> Any:
        if np.ndim(cell) < 2 and not hasattr(cell, "affine"):
            return cell
        objects[name := f"<image {len(objects)}>"] = cell
        return name

    folder = Path(source).parent if isinstance(source, str | os.PathLike) else Path()
    listing = source.map(as_text) if isinstance(source, pd.DataFrame) else source
    table = read_table(listing, _ROLES, required=_ROLES, columns=columns, label="visits table")
    names = table.text("image")
    if len(names) > MAX_VISITS:
        raise table.refusal(
            f"it has {len(names)} visits, over the limit of {MAX_VISITS}. Drop some."
        )
    table.check(names == "", "image", "names no image. Name one, or delete the row.")
    return table, {
        row: objects[name] if name in objects else named_file(folder, name)
        for row, name in names.items()
    }


def _check_tumor_image(image: Image, brain: Image) -> None:
    image.require_grid_of(brain)
    check_tumor_values(image)
    tumor, inside = image.values > 0, brain.values > 0
    if tumor.any() and not (tumor & inside).any():
        raise InputError(
            f"The tumor in {image.name} lies wholly outside the brain mask. Check the mask."
        )
    if tumor[inside].all():
        raise InputError(
            f"{image.name} is above 0 in the whole brain. Set it to 0 outside the tumor."
        )
    reject_brain_mask(image, inside)

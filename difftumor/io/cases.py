"""One patient's MRI modalities and tumor mask, found by their file names and put on one grid."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from difftumor.errors import InputError
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import Image, ImageSource, read_image
from difftumor.io.label_tables import find_label_table
from difftumor.io.paths import is_file, is_folder

type CaseSource = str | os.PathLike[str] | Mapping[str, ImageSource]
type Cohort = CaseSource | Sequence[CaseSource] | Mapping[str, CaseSource]

MODALITIES = ("T1", "T1Gd", "T2", "FLAIR")
MASK = "mask"
_LABEL_TABLE = "label table"

_CONTRAST = "(ce|gd|gad|post|(post_?)?contrast)"
# How a file's name ends. The first match wins: `t1_seg` is a mask, and `t2_flair` is FLAIR.
_ENDINGS = {
    "": "(brain|skull|head|bet|tissue|wm|gm|csf|ventricles?|cavity|resection)_?"
    "(mask|d?seg|segmentation|labels?)",
    MASK: "d?seg|segmentation|(tumou?r)?mask|labels?|truth|glistrboost(_manuallycorrected)?",
    "FLAIR": "(t2w?)?flair|t2f",
    "T1Gd": f"t1w?_?({_CONTRAST}|c)|(?<!pre_)(?<!non_)(?<!no_){_CONTRAST}_?t1w?|ct1"
    "|ce_[a-z0-9]+(_.*)?_t1w",
    "T1": "t1[nw]?|t1_?pre(_?contrast)?",
    "T2": "t2w?",
}
_SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
_MIN_SHARED = 0.93  # of the smaller of two brains, which must lie inside the other
_VOXEL_MM = (0.02, 20.0)


@dataclass(frozen=True)
class Case:
    """Where a patient's images are, by modality or `mask`. Nothing has been read yet."""

    name: str
    sources: tuple[tuple[str, ImageSource], ...]
    spacing: Any = None

    def has(self, kind: str) -> bool:
        return any(own == kind for own, _ in self.sources)

    def read(self, kind: str) -> Image:
        found = [source for own, source in self.sources if own == kind]
        if len(found) > 1:
            raise InputError(
                f"{found[0]} and {found[1]} could both be the {kind} of {self.name}. "
                "Move one out of the folder."
            )
        return self._read_source(found[0], kind)

    def read_masks(self) -> list[Image]:
        """Read every image that is named as a mask; some may be brain masks."""
        return [self._read_source(source, MASK) for kind, source in self.sources if kind == MASK]

    def _read_source(self, source: ImageSource, kind: str) -> Image:
        image = read_image(source, f"{kind} of {self.name}", self.spacing)
        if image.values.ndim != 3:
            raise InputError(f"{image.name} is a single slice. Give a 3-D image.")
        if not _VOXEL_MM[0] <= min(image.spacing) <= max(image.spacing) <= _VOXEL_MM[1]:
            raise InputError(
                f"{image.name} has voxels of {max(image.spacing):g} mm by its header, which "
                "fits no MRI. Correct the header's voxel size or unit."
            )
        return image

    def require_modalities(self) -> None:
        if missing := [kind for kind in MODALITIES if not self.has(kind)]:
            raise InputError(
                f"{self.name} has no {' or '.join(missing)} image, and segmenting needs all four "
                "modalities. End the file names in t1, t1ce, t2 and flair, or in t1n, t1c, t2w "
                "and t2f, before .nii or .nii.gz."
            )


@dataclass(frozen=True)
class Scans:
    """A case's modalities on the finest of their grids.

    Attributes:
        signal: For each modality, the voxels that are not background.
        notes: What was done to get them there.
        masks: The case's masks, on their own grids in the same coordinate system.
        geometry_notes: Those of `notes` that concern orientations.
    """

    grid: Image
    values: dict[str, np.ndarray]
    signal: dict[str, np.ndarray]
    images: list[Image]
    notes: list[str]
    masks: list[Image]
    geometry_notes: list[str]


def find_case(
    source: CaseSource | None, spacing: Any = None, paths: Mapping[str, ImageSource] | None = None
) -> Case:
    """The images in a folder or a mapping, or a lone mask file; `paths` take their place."""
    name, found = "case", []
    if isinstance(source, Mapping):
        paths = {**source, **(paths or {})}
    elif source is not None and is_folder(path := Path(source)):
        name = path.resolve().name
        found = [(kind, file) for file in _images_in(path) if (kind := _kind(file.name))]
    elif source is not None:
        if not (is_file(source) and _kind(Path(source).name) not in MODALITIES):
            raise InputError(f"{source} is no folder. Give the folder that holds a case's images.")
        name, found = _SUFFIX.sub("", Path(source).name), [(MASK, Path(source))]
    given = {_kind(key): image for key, image in (paths or {}).items()}
    if "" in given:
        raise InputError(
            f"Name a case's images t1, t1ce, t2, flair or mask, not {list(paths or ())}."
        )
    sources = [*((kind, file) for kind, file in found if kind not in given), *given.items()]
    # A lookup table is a source, so that an edit to it invalidates the case's checkpoint.
    masks = [Path(s) for kind, s in sources if kind == MASK and isinstance(s, str | os.PathLike)]
    tables = [(_LABEL_TABLE, table) for table in map(find_label_table, masks) if table]
    return Case(name, (*sources, *tables), spacing)


def find_cases(cohort: Cohort, spacing: Any = None) -> list[Case]:
    """Cases from folders, folders of such folders, or a mapping from names to cases."""
    if isinstance(cohort, Mapping) and not all(map(_kind, cohort)):
        named: Any = cohort
        return [Case(str(n), find_case(case).sources, spacing) for n, case in named.items()]
    listed: Any = [cohort] if isinstance(cohort, str | os.PathLike | Mapping) else cohort
    sources = [inner for source in listed for inner in _inner_folders(source) or [source]]
    if not sources:
        raise InputError("Give at least one case.")
    cases = [find_case(source, spacing) for source in sources]
    uses = Counter(case.name for case in cases)
    for index, (case, source) in enumerate(zip(cases, sources, strict=True)):
        if uses[case.name] > 1:
            name = f"case {index + 1}" if isinstance(source, Mapping) else Path(source).as_posix()
            cases[index] = Case(name, case.sources, spacing)
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise InputError(f"The case {name} is given {count} times. Give it once.")
    return cases


def read_scans(case: Case, modalities: Sequence[str] = MODALITIES) -> Scans:
    """Read a case's masks and those `modalities` that it has, checked to cover the same space."""
    images = {kind: case.read(kind) for kind in modalities if case.has(kind)}
    if not images:
        case.require_modalities()
    unified, geometry_notes = unify_geometry([*images.values(), *case.read_masks()])
    images, masks = dict(zip(images, unified, strict=False)), unified[len(images) :]
    grid = min(images.values(), key=lambda image: round(image.voxel_size, 4))
    values, signal, notes = {}, {}, list(geometry_notes)
    for kind, image in images.items():
        if image.values.min() == image.values.max():
            raise InputError(f"{image.name} has one value in every voxel. Export it again.")
        background = _background(image.values)
        values[kind] = image.on_grid_of(grid, fill=background or 0.0)
        nearest = image.on_grid_of(grid, labels=True, fill=background or 0.0)
        signal[kind] = _foreground(nearest, background)
        if values[kind] is not image.values:
            notes.append(f"{kind} was on another grid, and was resampled to that of {grid.name}.")
    largest = max(signal, key=lambda kind: signal[kind].sum())
    for kind, own in signal.items():
        shared = np.count_nonzero(own & signal[largest])
        if not own.any() or shared < _MIN_SHARED * own.sum():
            raise InputError(
                f"{images[kind].name} and {images[largest].name} do not cover the same space: "
                f"{shared / max(own.sum(), 1):.0%} of the one lies inside the other. "
                "Register the images to one grid."
            )
        if (share := shared / signal[largest].sum()) < 0.9:
            notes.append(f"{kind} covers only {share:.0%} of what {largest} does.")
    return Scans(grid, values, signal, list(images.values()), notes, masks, geometry_notes)


def _background(values: np.ndarray) -> float | None:
    """The value that skull stripping left around the brain, if there is one."""
    border = np.concatenate([np.moveaxis(values, a, 0)[[0, -1]].ravel() for a in range(3)])
    usual = float(np.median(border))
    return usual if usual == 0 or np.mean(border == usual) > 0.8 else None


def _foreground(values: np.ndarray, background: float | None) -> np.ndarray:
    mask = np.ascontiguousarray(values != background)
    for window in ndimage.find_objects(mask.view(np.uint8)):
        # Dark fluid can be stored with the background's value. Labelling is the quick way to fill.
        outside: Any = ndimage.label(np.pad(~mask[window], 1, constant_values=True))
        mask[window] = outside[0][1:-1, 1:-1, 1:-1] != 1
    return mask


def _images_in(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(path for path in files if _SUFFIX.search(path.name))


def _inner_folders(source: CaseSource) -> list[Path]:
    if isinstance(source, Mapping) or not is_folder(source):
        return []
    if any(_kind(file.name) for file in _images_in(Path(source))):
        return []
    return sorted(p for p in Path(source).iterdir() if p.is_dir() and not p.name.startswith("."))


def _kind(name: str) -> str:
    words = re.sub(r"[\W_]+", "_", _SUFFIX.sub("", str(name)).lower())
    matches = (kind for kind, end in _ENDINGS.items() if re.search(f"(^|_)({end})$", words))
    return next(matches, "")

"""NIfTI images, brought to one orientation and to millimetres."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel import orientations
from nibabel.affines import voxel_sizes
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io.label_tables import read_label_names
from difftumor.io.paths import is_file

type ImageSource = str | os.PathLike[str] | nib.Nifti1Image | np.ndarray

MAX_VOXELS = 512**3
SPACINGS = (1e-6, 1e6)  # the least and the most for an array
_UNITS = {1: "meter", 2: "mm", 3: "micron"}
_MM_PER = {"meter": 1000.0, "micron": 0.001}
_EXTENT_MM = (1.0, 3000.0)  # of the longest side of a file's image
_RAS = orientations.axcodes2ornt("RAS")
_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


@dataclass(frozen=True)
class Image:
    """Voxel values along the axes nearest to right, anterior and superior.

    An image without an orientation keeps its stored voxel order. Pass images that are used
    together through `unify_geometry` before comparing their voxels.

    Attributes:
        name: What messages call it.
        digest: The SHA-256 of its voxels and geometry.
        values: Without axes of length 1; `shape` has all three.
        affine: From voxel indices to mm.
        stored_affine: From the file's voxel indices to its length unit.
        header: The file's geometry fields, which written images keep.
        is_array: Whether the source was an array, whose header is made from its spacing.
        label_names: The name of each value, from a lookup table beside the file.
    """

    name: str
    digest: str
    values: np.ndarray
    shape: tuple[int, ...]
    affine: np.ndarray
    stored_affine: np.ndarray
    header: Any
    is_array: bool
    label_names: Mapping[int, str]

    @property
    def is_oriented(self) -> bool:
        return not self.is_array and _has_orientation(self.header)

    @property
    def form_conflict(self) -> str:
        """A warning if the qform and the sform give incompatible orientations; else empty."""
        codes = int(self.header["qform_code"]), int(self.header["sform_code"])
        try:
            forms = self.header.get_qform(), self.header.get_sform()
            qform_axes, sform_axes = ("".join(orientations.aff2axcodes(form)) for form in forms)
        except Exception:  # an invalid form, which no program can use
            return ""
        is_mirrored = np.linalg.det(forms[0]) * np.linalg.det(forms[1]) < 0
        # Different codes are different spaces, which a rotation can relate but a reflection cannot.
        if not all(codes) or not (
            is_mirrored or (codes[0] == codes[1] and qform_axes != sform_axes)
        ):
            return ""
        return (
            f"The qform ({qform_axes}) and sform ({sform_axes}) of {self.name} give different "
            "orientations. The sform was used; check left and right."
        )

    @property
    def spacing(self) -> tuple[float, ...]:
        """Voxel size in mm along each axis of `values`."""
        sizes = voxel_sizes(self.affine)
        # Headers hold float32, in which 0.2 is 0.200000003.
        return tuple(
            float(f"{size:.7g}") for size, n in zip(sizes, self.shape, strict=True) if n > 1
        )

    @property
    def voxel_size(self) -> float:
        """A voxel's volume in mm³, or in a single slice its area in mm²."""
        return math.prod(self.spacing)

    def require_grid_of(self, other: Image) -> None:
        """Refuse an image whose voxels are not those of `other`."""
        remedy = "Register and resample the images to one grid."
        if self.shape != other.shape or not np.allclose(self.spacing, other.spacing, rtol=1e-3):
            raise InputError(
                f"{self.name} is on another grid ({self._grid}) than {other.name} "
                f"({other._grid}). {remedy}"
            )
        corners = np.array([[*index, 1] for index in np.ndindex(2, 2, 2)]) * [*self.shape, 1]
        if (gap := abs(corners @ (self.affine - other.affine).T).max()) > min(self.spacing) / 10:
            raise InputError(
                f"The grid of {self.name} is shifted or turned by up to {gap:.3g} mm from that of "
                f"{other.name}. {remedy}"
            )

    def on_grid_of(self, other: Image, *, labels: bool = False, fill: float = 0.0) -> np.ndarray:
        """The values at the voxels of `other`: interpolated linearly, or for labels the nearest."""
        if self.shape == other.shape and np.allclose(self.affine, other.affine, atol=1e-3):
            return self.values
        from scipy import ndimage  # slow to import, and seldom needed

        matrix = np.linalg.solve(self.affine, other.affine)
        moved = ndimage.affine_transform(
            self.values.reshape(self.shape),
            matrix,
            output_shape=other.shape,
            order=0 if labels else 1,
            mode="grid-constant",
            cval=fill,
        )
        return moved.squeeze()

    def with_values(self, values: np.ndarray) -> Image:
        """Return an image with this geometry and other `values`."""
        return replace(self, values=values)

    def like_input(self, values: np.ndarray) -> nib.Nifti1Image:
        """`values` on this grid, as an image with the input's voxel order, qform and sform."""
        back = orientations.ornt_transform(_RAS, orientations.io_orientation(self.stored_affine))
        stored = orientations.apply_orientation(np.reshape(values, self.shape), back)
        stored = stored.astype(np.uint8) if stored.dtype == bool else stored
        header = self.header.copy()
        header.set_data_shape(stored.shape)
        return nib.Nifti1Image(stored, header.get_best_affine(), header, dtype=stored.dtype)

    @property
    def _grid(self) -> str:
        return f"{_product(self.values.shape)} voxels of {_product(self.spacing)} mm"


def read_image(source: ImageSource, label: str = "image", spacing: Any = None) -> Image:
    """Read a 2-D or 3-D NIfTI file or nibabel image, or an array with its `spacing` in mm."""
    name = str(source) if isinstance(source, str | os.PathLike) else f"the {label}"
    image = _open(source, name, spacing)
    if math.prod(image.shape) > MAX_VOXELS:
        raise InputError(f"{name} is over the limit of {MAX_VOXELS:,} voxels. Crop or resample it.")
    shape = (*image.shape, 1, 1)[:3]
    if math.prod(image.shape[3:]) != 1 or min(shape) < 1 or sum(n > 1 for n in shape) < 2:
        raise InputError(f"{name} has shape {image.shape}. Give one 2-D or 3-D image per file.")
    if image.get_data_dtype().kind not in "biuf":
        raise InputError(f"{name} holds colours or complex numbers. Save one number per voxel.")
    header = _extract_geometry(image)
    if _has_orientation(header):
        stored = header.get_best_affine() if image.affine is None else image.affine
    else:  # nibabel's fallback affine reverses the first axis, which the NIfTI standard does not
        stored = np.diag([*abs(header["pixdim"][1:4]), 1.0])
    unit = _UNITS.get(int(image.header["xyzt_units"]) % 8, "unknown")
    _check_axes(name, stored[:3], shape)
    if isinstance(source, str | os.PathLike):
        _check_header(name, image, shape, _MM_PER.get(unit, 1.0))
    try:
        orientation = orientations.io_orientation(stored)
        with np.errstate(all="ignore"):  # what overflows is refused below
            values = orientations.apply_orientation(_voxels(image).reshape(shape), orientation)
    except Exception as error:  # a damaged file raises errors of many kinds
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name} is damaged or cut short ({cause}). Export it again.") from error
    if bad := int(np.sum(~np.isfinite(values))):
        raise InputError(
            f"{name} has {bad} NaN or infinite voxels. Set them to 0 if they are empty."
        )
    affine = stored @ orientations.inv_ornt_aff(orientation, shape)
    affine[:3] *= _MM_PER.get(unit, 1.0)
    path = source if isinstance(source, str | os.PathLike) else image.get_filename()
    label_names = read_label_names(Path(path)) if path else {}
    # NIfTI runs fastest along the first axis, so this order is the quick one to copy.
    content = values.tobytes("F") + affine.tobytes() + str(label_names or "").encode()
    digest = hashlib.sha256(content).hexdigest()
    is_array = not path and image is not source
    result = Image(
        name, digest, values.squeeze(), values.shape, affine, stored, header, is_array, label_names
    )
    if result.form_conflict:
        progress.note(result.form_conflict)
    return result


def _has_orientation(header: Any) -> bool:
    return bool(header["qform_code"] or header["sform_code"])


def _extract_geometry(image: Any) -> Any:
    """Return a header with the geometry of `image`, without its data type, scaling or intent."""
    header = nib.Nifti1Header()
    for field in _GEOMETRY_FIELDS:
        header[field] = image.header[field]
    affine = image.affine
    if affine is not None and not np.allclose(affine, image.header.get_best_affine()):
        # The affine was edited in memory. On saving, nibabel would do the same.
        header.set_sform(affine, "aligned")
        header["qform_code"], header["pixdim"][1:4] = 0, voxel_sizes(affine)
    return header


def _check_axes(name: str, affine: np.ndarray, shape: tuple[int, ...]) -> None:
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:, :3]) < 3:
        raise InputError(f"The header of {name} gives no valid voxel size. Export it again.")
    axes = affine[:, :3][:, np.greater(shape, 1)]
    axes = axes / np.linalg.norm(axes, axis=0)
    if np.linalg.det(axes.T @ axes) < 0.98:  # a voxel's volume would be 1% off
        raise InputError(f"The axes of {name} are sheared. Resample it to a right-angled grid.")


def _check_header(name: str, image: Any, shape: tuple[int, ...], mm_per_unit: float) -> None:
    """Refuse a file whose voxel size is absent, given in two ways, or in the wrong unit."""
    # On loading, nibabel puts 1 in place of a size of 0.
    with image.file_map.get("header", image.file_map["image"]).get_prepare_fileobj("rb") as file:
        header = image.header_class(file.read(image.header.sizeof_hdr), check=False)
    spanned = np.greater(shape, 1)
    stated, sizes = abs(header["pixdim"][1:4])[spanned], voxel_sizes(image.affine)[spanned]
    remedy = "Correct the header's voxel size and unit."
    if not stated.all() and not image.header["sform_code"]:
        raise InputError(f"The header of {name} gives a voxel size of 0. {remedy}")
    if stated.all() and not np.allclose(stated, sizes, rtol=0.01):
        raise InputError(
            f"The header of {name} gives two voxel sizes: {_product(stated)} in pixdim, and "
            f"{_product(sizes)} in its affine. {remedy}"
        )
    extent = mm_per_unit * max(sizes * np.array(shape)[spanned])
    if not _EXTENT_MM[0] <= extent <= _EXTENT_MM[1]:
        raise InputError(f"{name} is {extent:g} mm across by its header, as no scan is. {remedy}")


def _product(numbers: Iterable[float]) -> str:
    return " × ".join(f"{number:g}" for number in numbers)


def _round_labels(values: np.ndarray, slope: float = 1.0) -> np.ndarray:
    """Round `values` if all are integers up to the error of scaled storage with `slope`."""
    maximum = float(values.max())
    # Once loaded or saved again, the slope is lost. Above 1 no value is a density, so allow for
    # the coarsest storage, which has 255 levels.
    tolerance = min(0.51 * maximum / 255, 0.1) if maximum > 1.5 else 1e-4
    tolerance = max(tolerance, 0.51 * abs(slope) if abs(slope) < 0.1 else 0)
    for part in values.ravel("K")[::101], values:  # a sample rules most scans out quickly
        if not np.all(abs(part - part.round()) <= tolerance):
            return values
    return values.round() + 0.0 if maximum >= 0.5 else values


def _voxels(image: Any) -> np.ndarray:
    proxy = image.dataobj
    if not (isinstance(proxy, ArrayProxy) and isinstance(proxy.file_like, str)):
        return _round_labels(np.asarray(proxy, np.float32))
    layout = proxy.shape, proxy.dtype, proxy.offset, proxy.slope, proxy.inter
    with ImageOpener(proxy.file_like) as file:
        values = np.asarray(ArrayProxy(file, layout, mmap=False), np.float32)
        file.read(2**22)  # gzip compares its checksum only at the end of the file
    exact = proxy.dtype.kind != "f" and (proxy.slope, proxy.inter) == (1, 0)
    return values if exact else _round_labels(values, proxy.slope)


def _open(source: Any, name: str, spacing: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        if not is_file(source):
            raise InputError(f"The image {name} is missing. Check the file's name.")
        try:
            source = nib.load(source)
        except Exception:  # as above
            source = None
        if not isinstance(source, nib.Nifti1Pair):
            raise InputError(
                f"{name} is not a NIfTI image, or its name has the wrong ending. Save it as .nii, "
                "or compressed as .nii.gz."
            )
    if isinstance(source, nib.Nifti1Pair):
        has_geometry = _has_orientation(source.header) or set(source.header.get_zooms()) != {1}
        if has_geometry or source.affine is not None or spacing is None:
            return source
        source = np.asarray(source.dataobj)  # made with affine=None, so `spacing` applies
    array = np.asarray(np.ma.filled(source, 0) if np.ma.isMaskedArray(source) else source)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} is no path, NIfTI image or array of real numbers.")
    array = array.astype(np.float32, copy=False)
    given = np.asarray(spacing, float)
    if (
        given.size not in (1, array.ndim)
        or not SPACINGS[0] <= given.min() <= given.max() <= SPACINGS[1]
    ):
        raise InputError(f"{name} is an array, so give `spacing`: its voxel size in mm.")
    sizes = [*np.broadcast_to(given, array.ndim), 1, 1][:3]
    return nib.Nifti1Image(array, np.diag([*sizes, 1.0]))

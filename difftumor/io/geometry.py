"""A common coordinate system for images that are used together."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from nibabel import orientations

from difftumor.errors import InputError
from difftumor.io.images import Image

_TEMPLATE_CODES = (3, 4, 5)  # NIfTI xform codes: Talairach, MNI 152, other template
_AFFINE_TOLERANCE = 1e-3


def unify_geometry(images: Sequence[Image]) -> tuple[list[Image], list[str]]:
    """Return `images` in one coordinate system, and warnings that state what was assumed.

    An image without an orientation takes the header of the oriented images that have its stored
    shape, so each voxel stays paired with the voxel at the same index in their files.
    """
    images = [_copy_template_affine(image, images) for image in images]
    oriented = [image for image in images if image.is_oriented]
    for image in oriented:
        _check_form_conflict(image, oriented)
    warnings = [image.form_conflict for image in oriented if image.form_conflict][:1]
    unified, copied_names, reference_name = [], [], ""
    for image in images:
        if reference := None if image.is_oriented else _find_reference(image, oriented):
            copied_names.append(image.name)
            reference_name = reference.name
        unified.append(_copy_geometry(image, reference) if reference else image)
    if copied_names:
        others = f" and {len(copied_names) - 1} more" * (len(copied_names) > 1)
        warnings.append(
            f"No orientation is stored for {copied_names[0]}{others}, so the voxel order and the "
            f"header of {reference_name} were used."
        )
    elif uncoded := [image for image in images if not (image.is_oriented or image.is_array)]:
        sizes = " × ".join(f"{size:g}" for size in uncoded[0].spacing)
        warnings.append(
            f"{uncoded[0].name} has no orientation (qform_code = sform_code = 0), so left and "
            f"right are unknown. Its stored voxel order and a voxel size of {sizes} mm were used."
        )
    return unified, warnings


def _find_reference(image: Image, oriented: Sequence[Image]) -> Image | None:
    """Return the image whose header applies to `image`, or None if `image` needs no header."""
    matches = [other for other in oriented if _get_stored_shape(other) == image.values.shape]
    remedy = "Save it with the affine of the image that it was made from."
    if not matches:
        if other := next((other for other in oriented if not _has_index_axes(other)), None):
            raise InputError(
                f"{image.name} has no orientation, and its shape {image.values.shape} is not the "
                f"stored shape {_get_stored_shape(other)} of {other.name}. {remedy}"
            )
        return None
    reference = matches[0]
    for other in matches:
        if not _is_same_affine(other.stored_affine, reference.stored_affine):
            raise InputError(
                f"{image.name} has no orientation, and {reference.name} and {other.name} have "
                f"different affines, so its voxel order is ambiguous. {remedy}"
            )
    sizes = np.linalg.norm(reference.affine[:3, :3], axis=0)[_get_axis_order(reference)]
    sizes = sizes[np.array(reference.shape)[_get_axis_order(reference)] > 1]
    is_default_spacing = not image.is_array and set(image.spacing) == {1.0}
    if not (is_default_spacing or np.allclose(image.spacing, sizes, rtol=1e-3)):
        raise InputError(
            f"{image.name} has no orientation, and its voxel size {image.spacing} mm is not that "
            f"of {reference.name}, {tuple(sizes.round(6).tolist())} mm. {remedy}"
        )
    return reference


def _copy_geometry(image: Image, reference: Image) -> Image:
    stored_values = image.values.reshape(np.array(reference.shape)[_get_axis_order(reference)])
    orientation = orientations.io_orientation(reference.stored_affine)
    values = orientations.apply_orientation(stored_values, orientation).squeeze()
    return replace(
        reference,
        name=image.name,
        digest=image.digest,
        values=values,
        label_names=image.label_names,
    )


def _copy_template_affine(image: Image, images: Sequence[Image]) -> Image:
    """Move `image` to the template space of another image whose qform equals its affine.

    Some programs keep only the qform of a scan when they write its mask.
    """
    if not image.is_oriented or image.header["sform_code"] in _TEMPLATE_CODES:
        return image
    for other in images:
        if (
            other.header["sform_code"] in _TEMPLATE_CODES
            and other.header["qform_code"]
            and not other.form_conflict
            and _get_stored_shape(other) == _get_stored_shape(image)
            and _is_same_affine(other.header.get_qform(), image.stored_affine)
            and not _is_same_affine(other.stored_affine, image.stored_affine)
        ):
            stored_values = np.asarray(image.like_input(image.values).dataobj)
            return _copy_geometry(replace(image, values=stored_values), other)
    return image


def _check_form_conflict(image: Image, oriented: Sequence[Image]) -> None:
    """Reject a qform-sform conflict if the sform would mirror `image` relative to another."""
    axis_codes = orientations.aff2axcodes(image.stored_affine)
    for other in oriented if image.form_conflict else ():
        if orientations.aff2axcodes(other.stored_affine) != axis_codes:
            raise InputError(
                f"The qform and sform of {image.name} give different orientations, so its "
                f"position relative to {other.name} is ambiguous. Set both to the correct affine."
            )


def _get_axis_order(image: Image) -> np.ndarray:
    """Return the RAS axis of each stored axis."""
    return orientations.io_orientation(image.stored_affine)[:, 0].astype(int)


def _get_stored_shape(image: Image) -> tuple[int, ...]:
    return tuple(image.shape[axis] for axis in _get_axis_order(image) if image.shape[axis] > 1)


def _has_index_axes(image: Image) -> bool:
    """Whether the affine only scales indices, as that of an image without an orientation does."""
    return _is_same_affine(image.stored_affine, np.diag(abs(image.stored_affine.diagonal())))


def _is_same_affine(first: np.ndarray, second: np.ndarray) -> bool:
    return np.allclose(first, second, atol=_AFFINE_TOLERANCE * abs(first[:3, :3]).max())

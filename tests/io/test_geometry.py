import nibabel as nib
import numpy as np
import pytest
from nibabel.eulerangles import euler2mat

from difftumor import InputError, run_simulate
from difftumor.io.cases import find_case, read_scans
from difftumor.io.geometry import unify_geometry
from difftumor.io.images import read_image
from difftumor.io.visits import read_visits

VALUES = np.random.default_rng(0).random((6, 6, 6)).astype(np.float32)
LPS = nib.affines.from_matvec(np.diag([-2.0, -2, 2]), [5, 7, -3])
PIL = nib.affines.from_matvec(np.array([[0, 0, -3.0], [-1, 0, 0], [0, -2, 0]]), [1, 2, 3])
OBLIQUE = nib.affines.from_matvec(euler2mat(0.2, 0.1, -0.3) @ np.diag([-1, 2, 3]), [4, 5, 6])
FIELDS = ("qform_code", "sform_code", "xyzt_units")


def build_image(values, qform, qform_code, sform, sform_code, image_class=nib.Nifti1Image):
    image = image_class(values, None)
    image.set_qform(qform, qform_code)
    image.set_sform(sform, sform_code)
    return image


def assert_same_geometry(actual, expected):
    assert [actual.header[field] for field in FIELDS] == [expected.header[f] for f in FIELDS]
    np.testing.assert_allclose(actual.header.get_qform(), expected.header.get_qform(), atol=1e-4)
    np.testing.assert_allclose(actual.header.get_sform(), expected.header.get_sform(), atol=1e-4)


@pytest.mark.parametrize("affine", [LPS, PIL, OBLIQUE])
@pytest.mark.parametrize("source", [VALUES, nib.Nifti1Image(VALUES, None)], ids=["array", "image"])
def test_unoriented_image_takes_the_stored_voxel_order(affine, source):
    spacing = nib.affines.voxel_sizes(affine) if source is VALUES else None
    images = [read_image(source, spacing=spacing), read_image(nib.Nifti1Image(VALUES, affine))]
    (mask, scan), warnings = unify_geometry(images)
    mask.require_grid_of(scan)
    assert np.array_equal(mask.values, scan.values)
    assert "No orientation" in warnings[0]


def test_unoriented_image_alone_is_not_mirrored():
    (image,), warnings = unify_geometry([read_image(nib.Nifti1Image(VALUES, None))])
    assert np.array_equal(image.values, VALUES)
    assert "left and right are unknown" in warnings[0]


@pytest.mark.parametrize(
    ("values", "spacing", "affines", "cause"),
    [
        (VALUES, 2, [LPS, np.diag([2, 2, 2, 1])], "ambiguous"),
        (VALUES[1:], 2, [LPS], "stored shape"),
        (VALUES, 1, [LPS], "voxel size"),
    ],
)
def test_unoriented_image_without_one_reference_is_rejected(values, spacing, affines, cause):
    scans = [read_image(nib.Nifti1Image(VALUES, affine)) for affine in affines]
    with pytest.raises(InputError, match=cause):
        unify_geometry([read_image(values, spacing=spacing), *scans])


def test_conflicting_forms_warn_alone_and_are_rejected_beside_the_qform_orientation():
    mirrored = LPS @ np.diag([-1, 1, 1, 1])
    image = read_image(build_image(VALUES, LPS, 1, mirrored, 1))
    assert "qform (LPS) and sform (RPS)" in unify_geometry([image])[1][0]
    with pytest.raises(InputError, match="qform and sform"):
        unify_geometry([image, read_image(nib.Nifti1Image(VALUES, LPS))])


def test_mask_with_only_the_scanner_affine_is_not_shifted():
    template = nib.affines.from_matvec(np.eye(3), [4, 0, 0]) @ LPS
    images = {"t1": build_image(VALUES, LPS, 1, template, 4), "seg": nib.Nifti1Image(VALUES, LPS)}
    scans = read_scans(find_case(images))
    assert np.array_equal(scans.masks[0].on_grid_of(scans.grid), scans.values["T1"])


@pytest.mark.parametrize("codes", [(1, 4), (1, 0), (0, 2), (0, 0)])
@pytest.mark.parametrize("shape", [(6, 6, 6), (36, 1, 6), (36, 6)])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair])
def test_written_image_keeps_qform_and_sform(tmp_path, codes, shape, image_class):
    sform = nib.affines.from_matvec(np.eye(3), [8, 0, 0]) @ OBLIQUE
    source = build_image(VALUES.reshape(shape), OBLIQUE, codes[0], sform, codes[1], image_class)
    source.header.set_xyzt_units("mm", "sec")
    path = tmp_path / ("a.img" if image_class is nib.Nifti1Pair else "a.nii")
    source.to_filename(path, dtype=np.int16)
    image = read_image(path)
    image.like_input(image.values).to_filename(tmp_path / "written.nii")
    written = nib.load(tmp_path / "written.nii")
    assert_same_geometry(written, nib.load(path))
    np.testing.assert_allclose(written.get_fdata().ravel(), VALUES.ravel(), atol=1e-4)


def test_sliced_and_edited_images_keep_their_affine():
    sliced = build_image(VALUES, LPS, 1, LPS, 1).slicer[::-1, 1:]
    edited = nib.Nifti1Image(VALUES, LPS)
    edited.affine[0] *= -1
    for source in sliced, edited:
        image = read_image(source)
        assert not image.form_conflict
        np.testing.assert_allclose(image.like_input(image.values).affine, source.affine)


def test_unoriented_brain_takes_the_header_of_sagittal_visits():
    tumor = np.zeros((12, 10), np.uint8)
    tumor[1:3, 2:5] = 1
    brain = np.zeros_like(tumor)
    brain[:7, :8] = 1
    visit = build_image(tumor, PIL, 1, PIL, 1)
    visits = read_visits({0: visit}, nib.Nifti1Image(brain, None))
    assert visits.size(0) == 6 * 2
    written = visits.brain.like_input(visits.tumor(0) & (visits.brain.values > 0))
    assert np.array_equal(np.squeeze(written.dataobj), tumor)
    assert_same_geometry(written, visit)


def test_unoriented_dose_map_irradiates_its_own_side(tmp_path):
    dose = np.zeros((20, 12), np.float32)
    dose[:10] = 1
    nib.Nifti1Image(dose, None).to_filename(tmp_path / "dose.nii")
    build_image(np.ones_like(dose), LPS, 1, LPS, 4).to_filename(tmp_path / "brain.nii")
    config = {
        "model": "RD01",
        "time": {"at": [2]},
        "domain": {"mask": str(tmp_path / "brain.nii")},
        "start": {"radius": 10},
        "radiotherapy": {"days": [1], "dose": 20, "dose_map": str(tmp_path / "dose.nii")},
    }
    result = run_simulate(config)
    result.files["fields/tumor_day2.nii.gz"](tmp_path / "tumor.nii")
    written = nib.load(tmp_path / "tumor.nii")
    assert written.get_fdata()[:10].sum() < written.get_fdata()[10:].sum() / 2
    assert_same_geometry(written, nib.load(tmp_path / "brain.nii"))
    assert "No orientation" in result.cautions[0]

import gzip
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor import InputError
from difftumor.io.images import read_image

VALUES = np.random.default_rng(0).random((5, 6, 7)).astype(np.float32)
AFFINE = nib.affines.from_matvec(np.diag([0.5, 1.0, 2.0]), [-10, 20, 5])
ORIENTATIONS = st.builds(
    lambda axes, signs: np.column_stack([axes, signs]),
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("images")


@given(ORIENTATIONS, st.sampled_from([("mm", 1), ("meter", 1e-3), ("micron", 1e3)]))
def test_orientation_and_unit_do_not_matter_and_are_restored(folder, orientation, unit):
    scaled = np.diag([unit[1]] * 3 + [1]) @ AFFINE
    stored = nib.Nifti1Image(VALUES, scaled).as_reoriented(orientation)
    stored.header.set_xyzt_units(unit[0])
    stored.to_filename(folder / "turned.nii.gz")
    image = read_image(folder / "turned.nii.gz")
    assert np.array_equal(image.values, VALUES)
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-4)
    assert image.voxel_size == pytest.approx(1.0)
    written = image.like_input(image.values)
    assert np.array_equal(written.dataobj, stored.dataobj)
    np.testing.assert_allclose(written.affine, stored.affine, rtol=1e-6)
    assert written.header.get_xyzt_units()[0] == unit[0]


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image, nib.Nifti1Pair])
def test_scaled_integers_are_read_as_their_values(tmp_path, kind):
    path = tmp_path / ("scan.img" if kind is nib.Nifti1Pair else "scan.nii")
    kind(1000 * VALUES + 50, AFFINE, dtype=np.int16).to_filename(path)
    np.testing.assert_allclose(read_image(path).values, 1000 * VALUES + 50, atol=0.02)


@pytest.mark.parametrize(("dtype", "noise"), [(np.uint8, 0), (np.int16, 0), (np.float64, 1e-12)])
def test_labels_stay_whole_through_scaling_and_rounding_errors(tmp_path, dtype, noise):
    labels = np.array([0.0, 1, 2, 4])[(4 * VALUES).astype(int)]
    nib.Nifti1Image(labels + noise * VALUES, AFFINE, dtype=dtype).to_filename(tmp_path / "a.nii")
    assert np.array_equal(read_image(tmp_path / "a.nii").values, labels)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sform_code": 0, "pixdim": 0}, "a voxel size of 0"),
        ({"pixdim": 1}, "two voxel sizes: 1 × 1 × 1 in pixdim, and 0.5 × 1 × 2"),
        ({"xyzt_units": 1}, "14000 mm across"),
        ({"srow_x": [0.5, 0, 1, 0]}, "sheared"),
    ],
)
def test_a_header_that_leaves_the_voxel_size_in_doubt_is_refused(tmp_path, changes, cause):
    content = nib.Nifti1Image(VALUES, AFFINE).to_bytes()
    header = nib.Nifti1Header(content[:348])
    for field, value in changes.items():
        header[field] = value
    (tmp_path / "a.nii").write_bytes(header.binaryblock + content[348:])
    with pytest.raises(InputError, match=cause):
        read_image(tmp_path / "a.nii")


def test_axes_of_length_one_are_dropped():
    image = read_image(nib.Nifti1Image(VALUES[:, :1, :, None], AFFINE))
    assert (image.values.shape, image.spacing) == ((5, 7), (0.5, 2.0))
    assert image.like_input(image.values.astype(np.int64)).shape == (5, 1, 7)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 8))
def test_a_damaged_archive_is_refused_or_read_right(folder, where, bit):
    content = bytearray(gzip.compress(nib.Nifti1Image(VALUES, AFFINE).to_bytes(), mtime=0))
    at = int(where * len(content))
    content[at] ^= 1 << bit % 8
    (folder / "damaged.nii.gz").write_bytes(content[:at] if bit == 8 else content)
    try:
        assert np.array_equal(read_image(folder / "damaged.nii.gz").values, VALUES)
    except InputError as error:
        assert "damaged.nii.gz" in str(error)


@given(st.lists(st.tuples(st.integers(0, 347), st.integers(0, 255)), min_size=1, max_size=30))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_header_never_crashes(folder, changes):
    content = bytearray(nib.Nifti1Image(VALUES, AFFINE).to_bytes())
    for at, byte in changes:
        content[at] = byte
    (folder / "header.nii").write_bytes(content)
    try:
        assert np.isfinite(read_image(folder / "header.nii").affine).all()
    except InputError as error:
        assert "header.nii" in str(error)


@given(st.tuples(*[st.integers(513, 32767)] * 3))
def test_an_oversized_image_is_refused_from_its_header(folder, shape):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    (folder / "huge.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(1000)))
    tracemalloc.start()
    with pytest.raises(InputError, match="over the limit"):
        read_image(folder / "huge.nii.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize(
    ("source", "spacing", "cause"),
    [
        (VALUES, None, "give `spacing`"),
        (VALUES, (1, 0, 1), "give `spacing`"),
        (VALUES * np.nan, 1, "210 NaN"),
        (np.zeros((3, 3, 3, 2)), 1, "one 2-D or 3-D image"),
        (nib.Nifti1Image(VALUES * 1j, AFFINE), None, "complex"),
        ("absent.nii", None, "missing"),
        (__file__, None, "not a NIfTI"),
    ],
)
def test_refusals_name_the_cause(source, spacing, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source, spacing=spacing)


def test_another_grid_is_refused_or_interpolated_exactly():
    def ramp(shape, affine):
        positions = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return read_image(nib.Nifti1Image(positions @ [1.0, 2.0, 3.0], affine))

    inner = ramp((5, 6, 7), AFFINE)
    outer = ramp((20, 20, 20), nib.affines.from_matvec(np.diag([-1.5, 1.5, 1.5]), [0, 10, 0]))
    np.testing.assert_allclose(outer.on_grid_of(inner), inner.values, rtol=1e-5)
    with pytest.raises(InputError, match="another grid"):
        outer.require_grid_of(inner)
    with pytest.raises(InputError, match="shifted"):
        ramp((5, 6, 7), np.diag([0.5, 1, 2, 1])).require_grid_of(inner)

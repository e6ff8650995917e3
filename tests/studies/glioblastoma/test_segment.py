import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from benchmarks.glioblastoma.segmentation import dice_scores
from difftumor import InputError, load_result
from difftumor.imaging.regions import dice
from difftumor.io.visits import read_visits
from difftumor.studies.glioblastoma import run_glioblastoma_segment as segment
from difftumor.studies.glioblastoma.example import simulate_case, write_case

CASE = simulate_case(5)
SCANS = {name: values for name, values in CASE.items() if name != "seg"}


@pytest.fixture(scope="module")
def found():
    return np.asarray(segment(SCANS, spacing=2).details.dataobj)


def test_the_command_writes_a_mask_that_ignores_the_reference(cli, tmp_path, found):
    write_case(tmp_path / "case", 5)
    assert (
        cli("glioblastoma", "segment", tmp_path / "case", "--out", tmp_path / "out").exit_code == 0
    )
    path = tmp_path / "out" / "segmentation.nii.gz"
    assert np.array_equal(nib.load(path).dataobj, found)
    volumes = load_result(tmp_path / "out").tables["volumes"].set_index("region")
    assert volumes["volume"]["ET"] == 8 * np.sum(found == 4)
    assert volumes["dice"]["WT"] > 0.9
    assert volumes["dice"]["TC"] > 0.8
    visits = read_visits({0: path}, tmp_path / "case" / "case_t1.nii.gz")
    assert visits.size(0) == volumes["volume"]["WT"]


def test_orientation_and_scanner_units_do_not_matter(found):
    turn = np.array([[2, -1], [0, 1], [1, -1]])

    def turned(values):
        return nib.Nifti1Image(values, np.diag([2, 2, 2, 1])).as_reoriented(turn)

    images = {name: turned(np.float32(values) / 64 - 3) for name, values in SCANS.items()}
    assert np.mean(np.asarray(segment(images).details.dataobj) != turned(found).dataobj) < 1e-4


def test_a_modality_with_thick_slices_is_resampled(found):
    thick = nib.Nifti1Image(SCANS["t1"][:, :, ::2], np.diag([2, 2, 4, 1]))
    result = segment(SCANS | {"t1": thick}, spacing=2)
    assert "T1 was on another grid" in result.cautions[0]
    assert dice(np.asarray(result.details.dataobj) > 0, found > 0) > 0.95


def test_k_means_finds_the_tumor():
    assert segment(CASE, spacing=2, method="k-means").tables["volumes"]["dice"][0] > 0.8


def test_two_foci_are_both_found():
    def doubled(values):
        half = np.where(CASE["seg"] > 0, values, 0)[::-1, ::-1]
        return np.where(half > 0, half, values)

    result = segment({name: doubled(values) for name, values in CASE.items()}, spacing=2)
    assert result.tables["volumes"]["dice"][0] > 0.85


def test_small_second_focus_is_found():
    center = np.array([63, 75, 59]) - np.argwhere(CASE["seg"]).mean(axis=0)
    focus = np.linalg.norm(np.moveaxis(np.indices(CASE["seg"].shape), 0, -1) - center, axis=-1) < 5
    scans = {
        name: np.where(focus, values[CASE["seg"] == 2].mean(), values)
        for name, values in SCANS.items()
    }
    assert np.mean(np.asarray(segment(scans, spacing=2).details.dataobj)[focus] > 0) > 0.7


def test_a_brain_without_a_lesion_gives_an_empty_mask():
    noise = np.random.default_rng(0).normal(300, 20, (4, *CASE["seg"].shape)) * (CASE["t1"] > 0)
    result = segment(dict(zip(SCANS, noise, strict=True)), spacing=2)
    assert not result.tables["volumes"]["volume"].any()
    assert "mask is empty" in result.cautions[0]


def test_a_skull_is_refused():
    depth = ndimage.distance_transform_edt(np.pad(CASE["t1"], 8) == 0)
    head = np.select([depth == 0, depth <= 3, depth <= 6], [0, 30, 700])
    with pytest.raises(InputError, match="Strip the skull"):
        segment({name: np.pad(values, 8) + head for name, values in SCANS.items()}, spacing=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seg": 7 * (CASE["seg"] == 4) + (CASE["seg"] == 1)}, r"unknown label values \[7\]"),
        ({"seg": np.where(CASE["seg"] == 1, 3, CASE["seg"])}, "labels 3 and 4"),
        ({"seg": CASE["seg"] / 3}, "no label mask"),
        ({"seg": 2 * (CASE["t1"] == 0)}, "outside the brain"),
        ({"t2": np.roll(CASE["t2"], 9, 0)}, "do not cover the same space"),
        ({"t2": 0 * CASE["t2"]}, "one value"),
    ],
)
def test_refusals_name_the_cause(change, cause):
    with pytest.raises(InputError, match=cause):
        segment(CASE | change, spacing=2)


@pytest.mark.slow
def test_dice_on_real_cases(data):
    assert dice_scores("mixture")[:, 0].mean() >= 0.85

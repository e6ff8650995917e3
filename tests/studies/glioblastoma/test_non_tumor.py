import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from difftumor import InputError
from difftumor.imaging.labels import read_checked_scans, read_native_labels
from difftumor.imaging.regions import dice
from difftumor.io.cases import find_case, find_cases
from difftumor.studies.glioblastoma import run_glioblastoma_segment as segment
from difftumor.studies.glioblastoma.example import simulate_case

CASE = simulate_case(5)
MASK, BRAIN = CASE["seg"], CASE["t1"] > 0
SCANS = {name: values for name, values in CASE.items() if name != "seg"}
FLUID_SIGNALS = {"t1": 160, "t1ce": 160, "t2": 800, "flair": 120}
CAVITY = ndimage.binary_dilation(MASK == 1)


def build_healthy_scans():
    """Join the tumor-free hemispheres of two different simulated brains."""
    halves = []
    for case in simulate_case(1), simulate_case(2):
        side = (
            slice(32, None)
            if case["seg"][:32].sum() > case["seg"][32:].sum()
            else slice(31, None, -1)
        )
        halves.append({name: case[name][side] for name in SCANS})
    return {name: np.concatenate([halves[0][name][::-1], halves[1][name]]) for name in SCANS}


def build_post_treatment_scans():
    noise = np.random.default_rng(0).normal(0, 20, MASK.shape)
    return {name: np.where(CAVITY, FLUID_SIGNALS[name] + noise, SCANS[name]) for name in SCANS}


def tilt_head(values):
    return ndimage.rotate(np.pad(values, 6), 25, order=0, reshape=False)


def write_case(directory, images, prefix="p_"):
    for name, values in images.items():
        image = nib.Nifti1Image(np.float32(values), np.diag([2, 2, 2, 1]))
        image.to_filename(directory / f"{prefix}{name}.nii")
    return directory


def read_labels(source, mapping=None):
    image, record = read_native_labels(find_case(source, 2), mapping, 0)
    return image.values, " ".join(record.notes)


@pytest.mark.parametrize(
    ("transform", "spacing", "method"),
    [
        (np.asarray, 2, "mixture"),
        (lambda values: values[:, :, ::3], (2, 2, 6), "k-means"),
        (tilt_head, 2, "mixture"),
        (lambda values: values * np.linspace(0.75, 1.25, 76)[:, None], 2, "mixture"),
    ],
    ids=["upright", "thick slices", "tilted", "anterior bias field"],
)
def test_healthy_brain_has_no_tumor(transform, spacing, method):
    scans = {name: transform(values) for name, values in build_healthy_scans().items()}
    result = segment(scans, spacing=spacing, method=method)
    assert not result.tables["volumes"]["volume"].any()
    assert "No lesion" in result.cautions[0]


def test_tumor_in_a_tilted_head_is_found():
    result = segment({name: tilt_head(values) for name, values in CASE.items()}, spacing=2)
    assert result.tables["volumes"]["dice"][0] > 0.9
    assert not result.cautions


@pytest.mark.parametrize(
    "order",
    [(1, 0, 2, 3), (0, 1, 3, 2), (2, 1, 0, 3), (3, 1, 2, 0), (1, 2, 3, 0), (3, 0, 1, 2)],
)
def test_permuted_modalities_are_rejected(order):
    scans = dict(zip(SCANS, np.stack(list(SCANS.values()))[list(order)], strict=True))
    with pytest.raises(InputError, match="swapped"):
        read_checked_scans(find_case(scans, 2))


def test_duplicated_modality_warns_even_if_rescaled():
    for copy in SCANS["t2"], SCANS["t2"] / 7:
        scans = read_checked_scans(find_case(SCANS | {"flair": copy}, 2))
        assert "T2 and FLAIR images are identical" in scans.notes[0]


def test_real_cases_raise_no_warning_and_their_swaps_are_rejected(data):
    case = find_cases(data / "glioblastoma" / "brats")[0]
    assert not read_checked_scans(case).notes
    assert not read_native_labels(case, None, 0)[1].notes
    paths = dict(case.sources)
    for first, second in ("T1", "T1Gd"), ("T2", "FLAIR"):
        with pytest.raises(InputError, match="swapped"):
            read_checked_scans(find_case(paths | {first: paths[second], second: paths[first]}))


@pytest.mark.parametrize(
    "values",
    [BRAIN, ndimage.gaussian_filter(1.0 * BRAIN, 1), BRAIN * (SCANS["t1"] // 20)],
    ids=["binary", "probabilistic", "parcellation"],
)
def test_brain_mask_beside_the_tumor_mask_is_ignored(tmp_path, values):
    labels, notes = read_labels(write_case(tmp_path, CASE | {"t1_mask": values}))
    assert np.array_equal(labels, MASK)
    assert "p_t1_mask.nii covers most of a brain" in notes


def test_brain_mask_alone_is_rejected_or_replaced_by_a_segmentation():
    with pytest.raises(InputError, match="covers most of a brain"):
        read_labels({"mask": BRAIN})
    assert dice(read_labels(SCANS | {"mask": BRAIN})[0] > 0, MASK > 0) > 0.9


def test_cavity_label_is_identified_by_name_or_by_signal(tmp_path):
    mask = np.where(CAVITY, 4, 2 * (MASK > 0))
    images = build_post_treatment_scans() | {"seg": mask}
    with pytest.raises(InputError, match="cavity"):
        read_labels(images)
    assert "cavity" in read_labels({"seg": mask})[1]
    assert np.array_equal(read_labels(images, {2: 2, 4: 0})[0], mask * ~CAVITY)
    labels, notes = read_labels(write_case(tmp_path, images, "BraTS-GLI-02000-100-"))
    assert np.array_equal(labels, mask * ~CAVITY)
    assert "cavity" in notes


def test_cavity_label_beside_necrosis_is_identified_without_contrast():
    mask = np.where(CAVITY, 4, np.array([0, 1, 2, 0, 1])[MASK])
    scans = build_post_treatment_scans()
    with pytest.raises(InputError, match="cavity"):
        read_labels({"t2": scans["t2"], "flair": scans["flair"], "seg": mask})


def test_lookup_table_gives_the_regions_of_a_mask(tmp_path):
    mask = np.where(MASK > 0, np.array([0, 3, 4, 0, 1])[MASK], 7 * BRAIN)
    names = "1\tEnhancing tumour\n3\tNecrosis\n4\tPeritumoral oedema\n7\tHealthy brain\n"
    (tmp_path / "p_dseg.tsv").write_text(f"index\tname\n{names}")
    assert np.array_equal(read_labels(write_case(tmp_path, SCANS | {"dseg": mask}))[0], MASK)


def test_segmentation_excludes_a_fluid_filled_cavity():
    result = segment(build_post_treatment_scans(), spacing=2)
    tumor = np.asarray(result.details.dataobj) > 0
    assert tumor[CAVITY].mean() < 0.1
    assert dice(tumor, (MASK > 0) & ~CAVITY) > 0.85
    assert "cavity" in result.cautions[0]

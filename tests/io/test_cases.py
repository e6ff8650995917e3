import nibabel as nib
import numpy as np
import pytest

from difftumor import InputError
from difftumor.io.cases import find_case, find_cases, read_scans

BALL = 100.0 * (np.linalg.norm(np.indices((60, 60, 60)) - 29.5, axis=0) < 25)


@pytest.mark.parametrize(
    "names",
    [
        "B18_1_t1 B18_1_t1ce B18_1_t2 B18_1_flair B18_1_seg",
        "GLI-0-t1n GLI-0-t1c GLI-0-t2w GLI-0-t2f GLI-0-seg",
        "T1 T1Gd T2 T2_FLAIR t1_mask",
        "pre_contrast_T1 post_T1 T2 FLAIR tumorMask",
        "sub-1_T1w sub-1_ce-gad_T1w sub-1_T2w sub-1_FLAIR segmentation",
    ],
)
def test_files_are_found_by_how_their_names_end(tmp_path, names):
    files = [tmp_path / f"{name}.nii.gz" for name in names.split()]
    others = "brain_mask.nii", "brain_seg.nii", "._t1.nii", "t1.json"
    for path in [*files, *(tmp_path / name for name in others)]:
        path.touch()
    expected = zip(("T1", "T1Gd", "T2", "FLAIR", "mask"), files, strict=True)
    assert sorted(find_case(tmp_path).sources) == sorted(expected)


def test_missing_and_doubled_modalities_are_named(tmp_path):
    for name in ("a_t1", "b_t1", "t2"):
        (tmp_path / f"{name}.nii").touch()
    with pytest.raises(InputError, match="no T1Gd or FLAIR"):
        find_case(tmp_path).require_modalities()
    with pytest.raises(InputError, match=r"a_t1.nii and .*b_t1.nii"):
        find_case(tmp_path).read("T1")
    assert find_case(tmp_path, 1, {"t1": BALL}).read("T1").values.shape == BALL.shape


def test_a_cohort_is_a_folder_of_cases_with_distinct_names(tmp_path):
    for name in ("x/a", "x/b", "y/a"):
        (tmp_path / name).mkdir(parents=True)
    assert [case.name for case in find_cases(tmp_path / "x")] == ["a", "b"]
    assert len({case.name for case in find_cases([tmp_path / "x", tmp_path / "y"])}) == 3
    with pytest.raises(InputError, match="given 2 times"):
        find_cases([tmp_path / "x/a"] * 2)


def test_modalities_must_cover_the_same_space():
    def scans(shift):
        coarse = nib.affines.from_matvec(2 * np.eye(3), [shift, 0, 0])
        t2 = nib.Nifti1Image(BALL[::2, ::2, ::2] - 7, coarse)
        return read_scans(find_case({"t1": nib.Nifti1Image(BALL, np.eye(4)), "t2": t2}))

    assert "T2 was on another grid" in scans(0).notes[0]
    assert np.mean(scans(0).signal["T2"] == (BALL > 0)) > 0.97
    with pytest.raises(InputError, match="do not cover the same space"):
        scans(8)

import nibabel as nib
import numpy as np
import pytest

from difftumor import InputError
from difftumor.io import visits
from difftumor.io.visits import read_visits

BRAIN = np.pad(np.ones((4, 4), np.uint8), 1)
TUMOR = np.pad(np.ones((2, 2), np.uint8), 2)


@pytest.fixture
def read(tmp_path):
    (tmp_path / "scans").mkdir()
    nib.Nifti1Image(TUMOR, np.eye(4)).to_filename(tmp_path / "scans" / "day[1].nii.gz")

    def read(name, brain=BRAIN):
        (tmp_path / "visits.csv").write_text(f"day,image\n1,{name}\n")
        return read_visits(tmp_path / "visits.csv", brain, spacing=1)

    return read


@pytest.mark.parametrize("name", [r"Scans\DAY[1].NII.GZ", '"""./scans/day[1].nii.gz"""'])
def test_names_are_found_as_windows_finds_them(read, name):
    assert read(name).size(1) == 4


@pytest.mark.parametrize("name", ["scans", "a" * 300, "~nobody here/a.nii", "**", "../*"])
def test_a_name_of_no_file_is_refused_with_its_row(read, name):
    with pytest.raises(InputError, match=r"row 2: The image .* is missing"):
        read(name)


def test_a_scan_is_no_brain_mask(read):
    with pytest.raises(InputError, match="outlines no brain"):
        read("scans/day[1].nii.gz", BRAIN + 0.01)


def test_a_series_too_large_to_hold_is_refused_before_its_images_are_read(read, monkeypatch):
    monkeypatch.setattr(visits, "MAX_SERIES_VOXELS", 35)
    with pytest.raises(InputError, match="over the limit of 35 voxels"):
        read("absent.nii")

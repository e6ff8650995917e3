import nibabel as nib
import numpy as np
import pytest

from difftumor import InputError, run_simulate
from difftumor.io.images import read_image
from difftumor.io.tissue import check_tissue_labels, relative_diffusivity
from difftumor.io.visits import read_visits

RADIUS = np.hypot(*(np.indices((48, 48)) - 24))
BRAIN = RADIUS < 23
LAYERS = [RADIUS < 16, RADIUS < 20, BRAIN]  # white matter, grey matter, fluid
POST_TREATMENT = np.select([RADIUS < 4, RADIUS < 6, RADIUS < 8], [4, 3, 2])
BIDS_TABLE = "index\tname\n1\tGray Matter\n2\tWhite Matter\n3\tCerebrospinal Fluid\n"


def write_image(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(np.asarray(values, np.float32), np.eye(4)).to_filename(path)
    return path


def read_visit(source, brain=BRAIN, **options):
    return read_visits({0: source}, nib.Nifti1Image(np.float32(brain), np.eye(4)), **options)


@pytest.mark.parametrize("table_path", ["sub-01/anat/sub-01_dseg.tsv", "dseg.tsv"])
def test_tissue_labels_follow_their_own_or_an_inherited_table(tmp_path, table_path):
    path = write_image(tmp_path / "sub-01/anat/sub-01_dseg.nii.gz", np.select(LAYERS, [2, 1, 3]))
    (tmp_path / "dataset_description.json").touch()
    (tmp_path / "desc-aseg_dseg.tsv").write_text("index\tname\n1\tother\n")
    (tmp_path / table_path).write_text(BIDS_TABLE)
    for source in path, nib.load(path):
        expected = np.select(LAYERS, [1, 0.1, 0])
        np.testing.assert_array_equal(relative_diffusivity(read_image(source)), expected)


def test_table_saved_by_a_spreadsheet_with_left_and_right_labels(tmp_path):
    values = np.select(LAYERS, [2, 3, 24]) + 39 * (RADIUS < 20) * (np.arange(48) < 24)
    rows = {0: "Unknown", 2: "Left-Cerebral-White-Matter", 3: "Left-Cerebral-Cortex", 24: "CSF"}
    rows |= {41: "Right-Cerebral-White-Matter", 42: "Right-Cerebral-Cortex"}
    text = "".join(f'"{name}"\t{value}\t#fff\r\n' for value, name in rows.items())
    (tmp_path / "a_dseg.tsv").write_bytes(f"Name\tIndex\tcolor\r\n{text}\t\t\r\n".encode("utf-16"))
    image = read_image(write_image(tmp_path / "a_dseg.nii", values))
    np.testing.assert_array_equal(relative_diffusivity(image), np.select(LAYERS, [1, 0.1, 0]))


def test_label_order_without_a_table_is_checked_against_the_anatomy(tmp_path):
    def check(name, order):
        return check_tissue_labels(
            read_image(write_image(tmp_path / name, np.select(LAYERS, order)))
        )

    assert check("a_dseg.nii", [3, 2, 1]) == []
    assert "another order" in check("spm.nii", [2, 1, 3])[0]
    with pytest.raises(InputError, match=r"dseg\.tsv"):
        check("a_dseg.nii", [2, 1, 3])


def test_tumor_mask_is_rejected_as_tissue_labels():
    with pytest.raises(InputError, match="labels only"):
        read_visit(RADIUS < 5, tissue=np.minimum(POST_TREATMENT, 3), spacing=1)


@pytest.mark.parametrize("name", ["BraTS-GLI-02000-100-seg", "day0_dseg"])
def test_named_cavity_is_not_tumor_in_a_visit(tmp_path, name):
    (tmp_path / "day0_dseg.tsv").write_text("index\tname\n2\tedema\n3\tET\n4\tTumor cavity\n")
    visits = read_visit(write_image(tmp_path / f"{name}.nii", POST_TREATMENT))
    assert visits.size(0) == np.isin(POST_TREATMENT, [2, 3]).sum()
    assert "cavity" in visits.warnings[0]


def test_unnamed_label_4_warns_only_where_it_may_be_a_cavity(tmp_path):
    assert "cavity" in read_visit(write_image(tmp_path / "a.nii", POST_TREATMENT)).warnings[0]
    pre_treatment = np.array([0, 0, 2, 4, 1])[POST_TREATMENT]
    assert not read_visit(write_image(tmp_path / "a.nii", pre_treatment)).warnings


@pytest.mark.parametrize(
    "values",
    [RADIUS < 21.5, np.select(LAYERS, [3, 2, 0]) + (abs(RADIUS - 21) < 1), ~(RADIUS < 5) & BRAIN],
    ids=["eroded", "tissue labels", "inverted tumor"],
)
def test_brain_mask_is_rejected_as_a_visit_and_as_a_start_image(tmp_path, values):
    path = write_image(tmp_path / "a.nii", values)
    with pytest.raises(InputError, match="brain mask"):
        read_visit(path)
    config = {"model": "RD01", "time": {"at": [1]}, "start": {"image": str(path)}}
    with pytest.raises(InputError, match=r"start\.image.*brain mask"):
        run_simulate(config | {"domain": {"mask": str(write_image(tmp_path / "b.nii", BRAIN))}})


@pytest.mark.parametrize("dtype", [np.int16, np.uint8])
def test_labels_are_rounded_after_their_scaling_is_lost(tmp_path, dtype):
    nib.Nifti1Image(1.0 * POST_TREATMENT, np.eye(4), dtype=dtype).to_filename(tmp_path / "a.nii")
    inexact = nib.load(tmp_path / "a.nii").get_fdata()
    resaved = write_image(tmp_path / "b.nii", inexact)
    for source in inexact, nib.Nifti1Image(inexact, np.eye(4)), resaved:
        assert np.array_equal(read_image(source, spacing=1).values, POST_TREATMENT)

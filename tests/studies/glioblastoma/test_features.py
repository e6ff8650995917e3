import os

import numpy as np
import pytest

from benchmarks.glioblastoma.ibsi import compare
from difftumor import InputError
from difftumor.core.checkpoint import checkpoints
from difftumor.imaging import features as library
from difftumor.io.cases import Case
from difftumor.studies.glioblastoma import cohort, run_glioblastoma_features
from difftumor.studies.glioblastoma.example import write_case

needs_extra = pytest.mark.skipif(not library.library_is_installed(), reason="needs pictologics")
RADIUS = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
SCAN = np.random.default_rng(0).normal(100, 10, RADIUS.shape) * (RADIUS < 11)
MASK = np.select([RADIUS < 3, RADIUS < 5], [4, 2])


def features(cases, **options):
    return run_glioblastoma_features(cases, spacing=1, workers=1, **options)


@needs_extra
@pytest.mark.slow
def test_ibsi_phantom(data):
    passed = compare(data / "glioblastoma" / "ibsi")
    assert len(passed) > 120
    assert passed.all(), list(passed.index[~passed])


@needs_extra
def test_values_match_direct_calculation():
    atlas = 1 + (np.indices(MASK.shape)[0] >= 12)
    result = features({"t2": SCAN, "mask": MASK}, normalize=False, atlas=atlas)
    row = result.tables["features"].iloc[0]
    assert row["VOLUME_WT"] == row["MORPHOLOGY_WT_volume_voxel_counting_YEKZ"] == np.sum(MASK > 0)
    assert row["INTENSITY_ED_T2_mean_intensity_Q4LE"] == pytest.approx(SCAN[MASK == 2].mean())
    # Each of three low-pass filters has a gain of √2.
    assert row["WAVELET_ET_T2_LLL_mean_intensity_Q4LE"] == pytest.approx(100 * 2**1.5, rel=0.03)
    assert row["HISTO_WT_T2_Bin1"] == pytest.approx(
        100 * np.histogram(SCAN[MASK > 0])[0][0] / np.sum(MASK > 0)
    )
    assert (row["SPATIAL_1"], row["SPATIAL_2"], row["VOLUME_NET"]) == (50, 50, 0)


@needs_extra
def test_a_cohort_survives_bad_cases_and_degenerate_regions(tmp_path):
    speck, sheet = MASK.copy(), MASK.copy()
    speck[12, 12, 12] = sheet[10:14, 10:14, 12] = 1
    cases = {
        "plain": {"t1": SCAN, "mask": MASK},
        "newer labels, other units": {"t1": 4 * SCAN, "mask": np.minimum(MASK, 3)},
        "bad": {"t1": SCAN, "mask": 9 * MASK},
        "speck": {"t1": SCAN, "mask": speck},
        "flat sheet": {"t1": np.where(sheet == 1, 90, SCAN), "mask": sheet},
        "empty": {"t1": SCAN, "mask": 0 * MASK},
    }
    result = features(cases)
    table = result.tables["features"].set_index("case")
    assert list(table.index) == [name for name in cases if name != "bad"]
    assert "bad was left out" in result.cautions[0]
    np.testing.assert_allclose(table.iloc[0], table.iloc[1], rtol=1e-5, atol=1e-6)
    assert table["VOLUME_NET"].tolist() == [0, 0, 1, 16, 0]
    assert table.filter(like="_NET_").loc["speck"].isna().all()
    assert table["INTENSITY_NET_T1_intensity_range_2OJQ"]["flat sheet"] == 0
    assert (result.save(tmp_path / "out") / "features.csv").exists()


def test_without_the_extra_the_message_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "library_is_installed", lambda: False)
    write_case(tmp_path / "case")
    result = cli("glioblastoma", "features", tmp_path / "case", "--out", tmp_path / "out")
    assert result.exit_code == 2
    assert ".[radiomics]" in result.stderr


def test_cases_run_in_order_in_other_processes_and_only_invalid_ones_are_skipped():
    def process_case(case):
        if case.name == "-1":
            raise InputError("It is negative.")
        return cohort.CaseRows({"rows": [{"inverse": 1 / int(case.name), "process": os.getpid()}]})

    cases = [Case(name, ()) for name in ("2", "-1", "4")]
    rows = cohort.run_cases(process_case, cases, worker_count=2)
    assert rows.tables["rows"]["inverse"].tolist() == [0.5, 0.25]
    assert os.getpid() not in set(rows.tables["rows"]["process"])
    assert rows.tables["cases"]["used"].tolist() == [True, False, True]
    with pytest.raises(ZeroDivisionError):
        cohort.run_cases(process_case, [Case(name, ()) for name in "20"])


@needs_extra
def test_an_interrupted_cohort_resumes_unless_a_file_has_changed(tmp_path, monkeypatch):
    cases, calls = {name: {"mask": tmp_path / f"{name}.nii"} for name in "abc"}, []

    def extract_case(case, *_):
        calls.append(case.name)
        if calls == ["a", "b", "c"]:
            raise KeyboardInterrupt
        value = int(cases[case.name]["mask"].read_text()) / 3
        return cohort.CaseRows({"features": [{"value": value}]}, [(case.name, "")])

    monkeypatch.setattr("difftumor.studies.glioblastoma.features._extract_case", extract_case)
    for case in cases.values():
        case["mask"].write_text("1")
    with pytest.raises(KeyboardInterrupt), checkpoints(tmp_path / "kept"):
        features(cases)
    cases["b"]["mask"].write_text("2")
    with checkpoints(tmp_path / "kept"):
        result = features(cases)
    assert calls[3:] == ["b", "c"]
    assert result.tables["features"]["value"].tolist() == [1 / 3, 2 / 3, 1 / 3]
    assert [image.name for image in result.inputs] == ["a", "b", "c"]

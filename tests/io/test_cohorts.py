import numpy as np
import pandas as pd
import pytest

from difftumor import InputError
from difftumor.io.cohorts import read_counts, read_patients


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ","), ("\t", ".")])
def test_undefined_cells_are_missing_and_reported(tmp_path, separator, mark):
    text = "Title\n\nID|a|b|sex\n007|1.5|#DIV/0!|F\n\n008|Inf|-2e-3|M\n009|NaN|4|\n"
    (tmp_path / "t.csv").write_text(text.replace("|", separator).replace(".", mark))
    patients = read_patients(tmp_path / "t.csv")
    np.testing.assert_array_equal(patients.numbers, [[1.5, np.nan], [np.nan, -2e-3], [np.nan, 4]])
    assert list(patients.subjects) == ["007", "008", "009"]
    assert list(patients.texts["sex"]) == ["F", "M", ""]
    assert "2 cells such as #DIV/0! (row 4, column 'b')" in patients.notes[0]


def test_stray_text_totals_and_repeated_patients_are_refused():
    with pytest.raises(InputError, match=r"row 2, column 'b'.*'1O'"):
        read_patients(pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, "1O"]}))
    with pytest.raises(InputError, match="looks like a summary"):
        read_patients(pd.DataFrame({"ID": ["a", "b", "Total"], "b": [4, 5, 9]}))
    with pytest.raises(InputError, match="one row per patient"):
        read_patients(pd.DataFrame({"ID": ["a", "A"], "b": [4, 5]})).require_one_row_each()


@pytest.mark.parametrize(
    "text",
    [
        ",a,b\np1,5,2\np2,6,NA\n",
        "Unnamed: 0,ID,a,b\n0,p1,5%,2\n1,p2,6 %,[Not Available]\nSource: TCGA\n",
        "ID,0,1\np1,5,2\np2,6,'--\n",
        "kind,a,b\ncontrol,5.0,2\ncase,6.0,\n",
    ],
)
def test_no_patient_is_taken_for_the_header_and_no_row_number_for_a_feature(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    np.testing.assert_array_equal(read_patients(tmp_path / "t.csv").numbers, [[5, 2], [6, np.nan]])


def test_spellings_of_a_region_are_one_series():
    counts = pd.DataFrame({"region": ["WT", "wt.", "WT"], "step": [0, 1, 2], "count": [9, 4, 1]})
    assert read_counts(counts)[1]["counts", "WT"].tolist() == [9, 4, 1]
    with pytest.raises(InputError, match="looks like a summary"):
        read_counts(counts.assign(region=["WT", "WT", "Total"]))


def test_counts_are_ordered_by_step():
    _, series = read_counts(pd.DataFrame({"Step": [2, 0, 1], "Cells": [1, 9, 4]}))
    assert series["counts", "WT"].tolist() == [9, 4, 1]


@pytest.mark.parametrize(
    ("steps", "counts", "cause"),
    [([1, 2, 4], [3, 2, 1], "gap"), ([1, 2, 2], [3, 2, 1], "another row"), ([1], [-1], "no count")],
)
def test_bad_counts_are_refused(steps, counts, cause):
    with pytest.raises(InputError, match=cause):
        read_counts(pd.DataFrame({"step": steps, "count": counts}))

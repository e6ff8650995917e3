import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor import InputError
from difftumor.io.profiles import read_profiles

TABLE = pd.DataFrame({"time": [0, 0, 2, 2], "x": [1, 3, 1, 3], "f": [0.5, 1.0, 0.25, np.nan]})
TABLE["n"] = [1.0, 0.0, 0.75, 0.5]


@given(st.permutations(range(4)), st.permutations(list(TABLE)))
def test_the_order_of_rows_and_columns_does_not_matter(rows, columns):
    found = read_profiles(TABLE.loc[rows, columns])
    assert found.fields == ("n", "f")
    np.testing.assert_array_equal(found.values, [[[1, 0], [0.5, 1]], [[0.75, 0.5], [0.25, np.nan]]])


def test_replicates_in_rows_and_in_numbered_columns_agree(tmp_path):
    (tmp_path / "wide.csv").write_text(
        "Assay 3\n\nTime (h);Position (µm);Dens1;Dens2\n0;25;0,5;1,5\n12;25;2,5;\n", "utf-8"
    )
    rows = {"hours": [0, 0, 12], "x_um": 25, "well": list("ABA"), "density": [0.5, 1.5, 2.5]}
    typed = {"time": ["0", "0 h", "12 hours"], "x": "25 µm", "density": rows["density"]}
    for found in map(read_profiles, [tmp_path / "wide.csv", *map(pd.DataFrame, [rows, typed])]):
        assert found.values.ravel().tolist() == [1, 2.5] and found.counts.ravel().tolist() == [2, 1]
        assert found.times.tolist() == [0, 12]
        assert (found.units["time"], found.units["position"]) == ("h", "µm")


def test_an_empty_column_is_a_field_that_was_not_measured():
    assert read_profiles(TABLE.assign(m=np.nan)).fields == ("n", "f")


def test_n_beside_a_density_needs_a_choice():
    table = TABLE.drop(columns="f").assign(density=2.0)
    with pytest.raises(InputError, match="'n' and 'density' could both be the cells"):
        read_profiles(table)
    assert read_profiles(table, columns={"density": "density"}).fields == ("density",)


def test_what_is_merged_or_left_out_is_said():
    twice = pd.concat([TABLE, TABLE.head(1)], ignore_index=True)
    assert "taken as replicates" in read_profiles(twice).notes[0]
    named = read_profiles(twice.assign(replicate="a"))
    assert "left out: 1" in named.notes[0] and named.counts.max() == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns=["n", "f"]), "no column looks like a measured field"),
        (TABLE.assign(n=[1, 2, "high", 3]), "row 2, column 'n': 'high' is not a number"),
        (TABLE.assign(n=[1, -999, 1, 1]), "row 1, column 'n': '-999' is too far below 0"),
        (TABLE.assign(n=0), "no value above 0"),
        (TABLE.assign(x=1, replicate=1), "row 1, column 'x'.* repeats the time"),
        (pd.DataFrame({"time": range(501), "x": 0, "n": 1}), "501 times"),
    ],
)
def test_bad_tables_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        read_profiles(table)


def test_a_column_per_time_holds_the_density():
    profiles = read_profiles(pd.DataFrame({"x": [1, 3], "0 h": [4, 2], "12 h": [5, 3]}))
    assert profiles.values[:, 0].tolist() == [[4, 2], [5, 3]] and profiles.fields == ("density",)
    assert profiles.times.tolist() == [0, 12] and profiles.units["time"] == "h"

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor import InputError, load_result
from difftumor.io import folders


def write(folder, text="a"):
    folder.mkdir()
    folders.write_table(pd.DataFrame({"arm": [text], "x": [-1.5]}), folder / "arms.csv")
    folders.write_record(folder, {"text_columns": {"arms": ["arm"]}, "r_hat": float("nan")})


def test_nan_is_stored_as_null(tmp_path):
    write(tmp_path / "out")
    assert load_result(tmp_path / "out").run["r_hat"] is None


@given(st.text("=+-@'<>,\"µ 01.NAa\r\n\t\x01", min_size=1, max_size=6))
def test_any_text_comes_back_and_none_starts_a_formula(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("text") / "out"
    write(folder, text)
    assert load_result(folder).tables["arms"]["arm"][0] == text
    cell = pd.read_csv(folder / "arms.csv", dtype=str, keep_default_na=False)["arm"][0]
    assert cell[0] not in "=+-@" or set(cell[1:]) <= set("01.")


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        load_result(tmp_path)

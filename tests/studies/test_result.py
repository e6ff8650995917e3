"""`Result.save` replaces only a rerun's predecessor, and stores any text."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib as mpl
import pandas as pd
import pytest
import xarray as xr

from difftumor import InputError, load_population, load_result
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.report.plots import panels
from difftumor.studies.radiotherapy.storage import save_population
from difftumor.studies.result import Result, study


def build_result(*paths):
    inputs = [SimpleNamespace(name=str(path), digest=Path(path).read_text()) for path in paths]
    tables = {"table": pd.DataFrame({"value": [1]})}
    return Result(["Answer."], tables, lambda: Page("Title", [], ""), None, inputs)


@study("toy")
def run_toy_fit(*paths, seed=0):
    return build_result(*paths)


@study("toy")
def run_toy_forecast(*paths, day=0):
    return build_result(*paths)


@pytest.fixture(autouse=True)
def enter_project(tmp_path, monkeypatch):
    """Work in a directory with two inputs, and a result of the first in `out`."""
    monkeypatch.chdir(tmp_path)
    for name in "a.csv", "b.csv":
        Path(name).write_text(name)
    run_toy_fit("a.csv").save("out")


def assert_rejected(result, message, directory="out"):
    record = Path(directory, "run.json").read_bytes()
    with pytest.raises(InputError, match=message):
        result.save(directory)
    assert Path(directory, "run.json").read_bytes() == record


def test_a_rerun_may_change_options_and_edit_move_or_add_inputs():
    run_toy_fit("a.csv", seed=1).save("out")
    Path("a.csv").write_text("corrected")
    run_toy_fit(Path("a.csv").absolute()).save("out")
    run_toy_fit(Path("a.csv").rename("moved.csv")).save("out")
    run_toy_fit("moved.csv", "b.csv").save("out")
    assert load_result("out").run["input_paths"] == {
        "moved.csv": "../moved.csv",
        "b.csv": "../b.csv",
    }


def test_another_command_or_input_is_rejected(monkeypatch):
    assert_rejected(run_toy_forecast("a.csv"), "a result of toy-fit")
    assert_rejected(run_toy_fit("b.csv"), r"another input \(a.csv\)")
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path("a.csv").write_text("another study")
    assert_rejected(run_toy_fit("a.csv"), "another input", "../out")


def test_a_result_of_release_0_2_is_replaced_only_by_its_rerun():
    record = load_result("out").run
    del record["command"], record["input_paths"]
    Path("out/run.json").write_text(json.dumps(record))
    assert_rejected(run_toy_forecast("a.csv"), "another command")
    assert_rejected(replace(run_toy_fit("b.csv"), command="demo-toy"), "another input")
    run_toy_fit("a.csv").save("out")


@pytest.mark.parametrize("path", ["out/table.csv", "out/../out/table.csv", "link.csv"])
def test_an_input_inside_the_directory_is_kept(path):
    Path("link.csv").symlink_to("out/table.csv")
    assert_rejected(run_toy_fit("a.csv", path), "holds the input")


@pytest.mark.parametrize("name", ["notes.txt", "table.csv", "run.json"])
def test_an_added_or_edited_file_is_kept(name):
    Path("out", name).write_text("edited")
    assert_rejected(run_toy_fit("a.csv"), "would be lost")


def test_save_population_replaces_only_a_population_outside_a_result():
    population = load_population(Path(__file__).parents[1] / "stored/population_format_1.json")
    files = {"population.json": lambda path: save_population(population, path)}
    replace(run_toy_fit("a.csv"), files=files).save("out")
    for path in "a.csv", "out/population.json":
        with pytest.raises(InputError, match="Choose another path"):
            save_population(population, path)
    for _ in range(2):
        save_population(population, "copy.json")
    assert Path("copy.json").read_bytes() == Path("out/population.json").read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [("a\x01\x1b--><b>$^$", None), ("a\x00b", r"a\x00b"), ("caf\udce9", r"caf\udce9")],
)
def test_any_text_gives_well_formed_files(text, expected):
    table = pd.DataFrame({"arm": pd.Series([text], dtype=object)})

    def build_page():
        figure, (axes,) = panels()
        axes.set(title=text, xticks=[0], xticklabels=[text])
        blocks = [Plot("plot", figure, text), Listing(table, {"arm": text})]
        return Page(text, [Section(text, blocks)], text)

    posterior = xr.DataTree.from_dict({"posterior": xr.Dataset(coords={"arm": [text]})})
    result = replace(build_result(), tables={"arms": table}, page=build_page, posterior=posterior)
    stored = load_result(result.save("text"))
    ElementTree.parse("text/figures/plot.svg")
    assert Path("text/report.html").read_text("utf-8").replace("\n", "").isprintable()
    assert stored.tables["arms"]["arm"][0] == (expected or text)
    assert stored.posterior["posterior"]["arm"].item() == (expected or text)


def test_overlapping_saves_each_see_the_style_and_restore_it():
    first_started, second_started = threading.Event(), threading.Event()

    def save_result(name, started, awaited):
        def build_page():
            started.set()
            awaited.wait(0.3)
            assert not mpl.rcParams["text.parse_math"]
            return Page("Title", [], "")

        replace(build_result(), page=build_page).save(name)

    with ThreadPoolExecutor(2) as executor:
        first = executor.submit(save_result, "first", first_started, second_started)
        first_started.wait(10)
        second = executor.submit(save_result, "second", second_started, threading.Event())
    assert (first.exception(), second.exception()) == (None, None)
    assert mpl.rcParams["text.parse_math"]

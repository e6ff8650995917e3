"""Result folders written by released versions, from simulated data, still open whole."""

import csv
import tarfile
from pathlib import Path

import numpy as np
import pytest

from difftumor import forecast_patient, load_population, load_result

STUDIES = "forecast", "glioblastoma", "invasion", "radiotherapy", "simulate", "xenograft"


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    root = tmp_path_factory.mktemp("format1")
    for name, folder in ("opal", root / "opal"), ("studies", root):
        with tarfile.open(Path(__file__).parent / "stored" / f"format1-{name}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return root


@pytest.mark.parametrize("study", ["opal", *STUDIES])
def test_every_table_and_all_draws_open(format_1, study):
    folder = format_1 / study
    stored = load_result(folder)
    assert (stored.run["format_version"], stored.run["study"]) == (1, study)
    assert set(stored.tables) == {path.stem for path in folder.glob("*.csv")}
    for name, table in stored.tables.items():
        with (folder / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            header, *rows = csv.reader(file)
        assert (list(table), len(table)) == (header, len(rows))
    assert (stored.posterior is not None) == (folder / "posterior.nc").exists()


def test_the_draws_of_opal_are_those_of_its_table(format_1):
    stored = load_result(format_1 / "opal")
    assert list(stored.tables["models"].query("selected")["model"]) == [stored.run["selected"]]
    estimates = stored.tables["parameters"].query("parameter == 'growth_rate'")["estimate"]
    draws = stored.posterior["posterior"]["growth_rate"]
    assert float(draws.mean()) == pytest.approx(estimates.iloc[-1])


def test_a_name_like_a_formula_comes_back_as_typed(format_1):
    assert set(load_result(format_1 / "xenograft").tables["arms"]["arm"]) == {"=1+1"}


def test_the_population_in_a_folder_still_forecasts(format_1):
    population = load_population(format_1 / "radiotherapy")
    ahead = forecast_patient(population, [0, 7, 14], [20, 18, 15], np.arange(30), at=[28])
    assert 0 < ahead["lower"].iloc[0] < ahead["predicted"].iloc[0] < 15


def test_imports_that_the_changelog_prescribes():
    from difftumor.models.radiotherapy import Growth
    from difftumor.models.removal import Removal, removal_problem
    from difftumor.studies.radiotherapy import Population, save_population

    assert all(map(callable, [Growth, Removal, removal_problem, Population, save_population]))

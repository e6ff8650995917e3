import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import LogNormal

from difftumor import InputError, Parameter, load_result
from difftumor.io.courses import Cohort
from difftumor.models.radiotherapy import Course, GrowthLaw, Radiotherapy
from difftumor.studies.radiotherapy import (
    forecast_patient,
    load_population,
    paper,
    run_radiotherapy_forecast,
    run_radiotherapy_plan,
)
from difftumor.studies.radiotherapy.example import MEDIANS, write_example
from difftumor.studies.radiotherapy.storage import save_population

# Fitted to simulated patients by release 0.1. Never write it again: it has to open as it is.
STORED = Path(__file__).parents[2] / "stored" / "population_format_1.json"
WEEKDAYS = np.array([day for day in range(45) if day % 7 < 5], float)
PATIENT = [-12, 0, 7, 14], [18.0, 20.0, 19.0, 15.0], WEEKDAYS
VOLUMES = pd.DataFrame({"patient": "A", "day": PATIENT[0], "volume": PATIENT[1]})
DOSES = pd.DataFrame({"patient": "A", "day": WEEKDAYS, "dose": 2.0})


@pytest.fixture(scope="module")
def population():
    return load_population(STORED)


@pytest.mark.parametrize(
    ("days", "volumes", "at_release"),
    [
        (*PATIENT[:2], [[9.67, 7.78, 12.05], [6.01, 4.0, 8.78]]),
        ([0], [20], [[11.42, 5.67, 18.24], [7.78, 2.63, 15.23]]),
        ([0, 7, 14], [50, 56, 58], [[50.05, 39.39, 61.66], [41.87, 28.33, 59.58]]),
        ([0, 7, 14, 21], [8, 4, 4.5, 2], [[1.48, 0.56, 2.8], [0.62, 0.0, 2.16]]),
    ],
)
def test_a_stored_population_forecasts_as_release_0_2_did(population, days, volumes, at_release):
    assert_matches_release(
        forecast_patient(population, days, volumes, WEEKDAYS, at=[28, 42]), at_release
    )


def assert_matches_release(table, at_release):
    """Compare with a mean over seeds. One seed's upper bound has an SD of 2.5% of the width."""
    errors = table[["predicted", "lower", "upper"]].to_numpy() - at_release
    np.testing.assert_array_less(
        abs(errors) / np.ptp(at_release, 1, keepdims=True), [[0.02, 0.04, 0.06]] * np.ones((2, 1))
    )


@pytest.mark.slow
def test_a_stored_population_without_doses_keeps_its_median(tmp_path):
    content, rows = json.loads(STORED.read_text()), [0, 1, 3, 4, 5, 6, 9, 10, 12, *range(15, 20)]
    content["source"].update(fraction_gy=0, unchanged_share=0.3)
    (member,) = content["members"]
    member.update(
        law="gompertz",
        parameters={"growth_rate": [-4.6, 1.0], "capacity": [0.4, 1.5]},
        vector=np.array(member["vector"])[rows].tolist(),
        covariance=np.array(member["covariance"])[np.ix_(rows, rows)].tolist(),
    )
    (tmp_path / "file.json").write_text(json.dumps(content))
    population = load_population(tmp_path / "file.json")
    table = forecast_patient(population, [0, 7, 14, 21], [20, 22, 22, 22], at=[28, 42])
    assert_matches_release(table, [[22.0, 20.69, 25.99], [22.0, 20.64, 29.48]])


def test_a_forecast_from_an_unconverged_population_warns(tmp_path):
    (tmp_path / "file.json").write_text(
        STORED.read_text().replace('"converged": true', '"converged": false')
    )
    with pytest.warns(RuntimeWarning, match="did not settle"):
        forecast_patient(load_population(tmp_path / "file.json"), *PATIENT, at=[28])


def test_saving_loses_nothing(population, tmp_path):
    save_population(population, tmp_path / "again.json")
    again = forecast_patient(load_population(tmp_path / "again.json"), *PATIENT)
    pd.testing.assert_frame_equal(again, forecast_patient(population, *PATIENT), check_exact=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.update(format_version=3), "later release"),
        (lambda file: file.update(format="other"), "no population file"),
        (lambda file: file["members"][0]["vector"].pop(), r"damaged: `members\[0\].vector`"),
        (lambda file: file["members"][0]["covariance"].reverse(), "damaged: .*covariance`"),
        (lambda file: file["members"][0]["covariance"][0].pop(), "damaged: .*covariance`"),
        (lambda file: file["source"].pop("horizon"), "damaged: `source.horizon` is missing"),
        (lambda file: file["source"].update(horizon=np.nan), "`source.horizon` is not valid"),
        (lambda file: file["members"][0].update(law="cubic"), r"file\.json uses .* 'cubic'"),
        (lambda file: file["members"][0].update(own_law=True), "not built in"),
    ],
)
def test_unusable_files_are_refused(tmp_path, change, message):
    content = json.loads(STORED.read_text())
    change(content)
    (tmp_path / "file.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        load_population(tmp_path / "file.json")


def test_a_cut_file_is_refused_with_its_line(tmp_path):
    (tmp_path / "cut.json").write_text("\n".join(STORED.read_text().splitlines()[:30]))
    with pytest.raises(InputError, match=r"cut\.json .* line 30"):
        load_population(tmp_path / "cut.json")


def with_sorted_keys(path, folder):
    (folder / "sorted.json").write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    return folder / "sorted.json"


def test_the_order_of_a_files_keys_does_not_matter(population, tmp_path):
    again = forecast_patient(load_population(with_sorted_keys(STORED, tmp_path)), *PATIENT)
    pd.testing.assert_frame_equal(again, forecast_patient(population, *PATIENT), check_exact=True)


def test_an_own_law_opens_from_sorted_keys_but_not_once_it_is_rearranged(tmp_path):
    def law(*names):
        class Own(GrowthLaw):
            parameters = dict.fromkeys(names, Parameter(LogNormal()))

            def rate(self, volume, params):
                return params["speed"] * volume ** params["power"]

        return [Own()]

    content = json.loads(STORED.read_text())
    content["source"]["fraction_gy"] = 0
    scales = {"speed": [1, 1], "power": [2, 1], "delay": [3, 1]}
    content["members"][0].update(law="own", own_law=True, parameters=scales)
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text(json.dumps(content))
    save_population(load_population(old, law(*scales)), new)
    new = with_sorted_keys(new, tmp_path)
    assert load_population(new, law(*scales)).fits[0].problem.subject_model.centers.tolist() == [
        1,
        2,
        3,
    ]
    for path in (old, new):
        with pytest.raises(InputError, match="in the order speed, power, delay"):
            load_population(path, law(*sorted(scales)))


def test_one_scan_gives_a_wider_forecast_and_a_zero_a_lower_one(population):
    usual, single, vanished = (
        forecast_patient(population, days, volumes, WEEKDAYS, at=[28]).iloc[0]
        for days, volumes in (PATIENT[:2], ([0], [20.0]), ([0, 7, 14], [20.0, 6.0, 0.0]))
    )
    assert single["lower"] < usual["lower"] < usual["upper"] < single["upper"]
    assert 0 == vanished["lower"] <= vanished["predicted"] < 1 < usual["lower"]


def test_tables_give_the_forecast_of_arrays(population):
    result = run_radiotherapy_forecast(VOLUMES, DOSES, population=STORED)
    direct = forecast_patient(population, *PATIENT)
    assert direct["day"].tolist() == [21, 28, 35, 42, 44]
    np.testing.assert_allclose(result.tables["forecasts"][direct.columns], direct)


@pytest.mark.parametrize(
    ("volumes", "options", "message"),
    [
        (VOLUMES.assign(volume=VOLUMES["volume"] * 1000), {}, "unit of the cohort"),
        (VOLUMES, {"doses": None}, "fitted with doses"),
        (VOLUMES, {"population": None}, "--population"),
        (VOLUMES, {"days": [10]}, "after the last scan"),
        (VOLUMES, {"patients": ["B"]}, "no patient 'B'"),
        (VOLUMES, {"alpha_beta": 3}, "keeps its own"),
    ],
)
def test_what_a_population_cannot_forecast_is_refused(volumes, options, message):
    with pytest.raises(InputError, match=message):
        run_radiotherapy_forecast(volumes, **{"doses": DOSES, "population": STORED} | options)


def test_plan_follows_the_linear_quadratic_law(population, tmp_path):
    rest = WEEKDAYS[WEEKDAYS >= 14]
    uneven = DOSES.assign(dose=np.where(WEEKDAYS < 14, 2.0, 2 + 0.8 * (-1) ** np.arange(33)))
    schedules = pd.concat(
        [
            uneven[uneven["day"] >= 14].drop(columns="patient").assign(schedule="same"),
            pd.DataFrame({"schedule": "small", "day": rest, "dose": 1.0}),
        ]
    )
    result = run_radiotherapy_plan(VOLUMES, uneven, schedules, population=population)
    plans = result.tables["plans"].set_index("schedule")
    own = forecast_patient(population, *PATIENT, uneven["dose"], at=[45])
    assert plans["predicted"]["current"] == pytest.approx(own["predicted"][0], rel=1e-4)
    assert plans["change_upper"]["same"] == 0 < plans["change_lower"]["small"]

    # A tumor with a higher α/β than normal tissue loses most to equal fractions.
    cap, doses = plans["normal_tissue_bed"]["current"], result.tables["optimised"]
    equal = 3 * (np.sqrt(0.25 + (cap - 10 * 2 * 5 / 3) / len(rest) / 3) - 0.5)
    best = doses[doses["alpha_beta"] == 10]
    np.testing.assert_allclose(best["dose"], np.where(best["day"] < 14, 2, equal), atol=1e-3)
    assert plans["normal_tissue_bed"]["optimised"] == pytest.approx(cap)
    assert plans["log10_living_upper"]["optimised"] < 0

    # Whatever α/β is assumed, a fraction of 2 Gy keeps the effect that the cohort showed.
    small = result.tables["alpha_beta"].query("schedule == 'small'")
    ratios, given = small["alpha_beta"].to_numpy()[:, None], uneven["dose"].to_numpy()[10:]
    lost = np.sum(given * (ratios + given) - (ratios + 1), 1) / (ratios[:, 0] + 2)
    assert np.ptp(small["log10_living"] / lost) < 1e-6
    assert "not a medical device" in (result.save(tmp_path / "out") / "report.html").read_text()


def test_fit_then_forecast_by_command(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example(tmp_path, 0)
    assert (
        cli("radiotherapy", "fit", "volumes.csv", "--doses", "doses.csv", "--out", "fit").exit_code
        == 0
    )
    fit = load_result("fit")
    models = fit.tables["models"].set_index("model")
    assert len(fit.tables["fits"]) == 20 * 4 and models["median_aic"].idxmin() == "2-exponential"
    for name, true in MEDIANS.items():
        logs = np.log(fit.posterior["posterior"][name].to_numpy())
        assert abs(logs.mean() - np.log(true)) < 2.5 * logs.std()

    new = "new_volumes.csv", "--doses", "new_doses.csv", "--population", "fit", "--days", "30,40"
    assert cli("radiotherapy", "forecast", *new, "--out", "new").exit_code == 0
    assert load_result("new").tables["forecasts"]["day"].tolist() == [30, 40]

    content = json.loads(Path("fit/population.json").read_text())
    assert content["format_version"] == 2 and "P1" not in json.dumps(content)
    content["members"][0]["draws"].pop("noise_sd")
    Path("damaged.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"damaged: `members\[0\].draws`"):
        load_population("damaged.json")


def test_fits_per_patient_recover_exact_data_and_say_what_they_cannot():
    model, days = Radiotherapy(), np.arange(0.0, 43, 7)
    exact = np.asarray(model(MEDIANS, Course(days, WEEKDAYS, 2.0, 8.0)))
    scans = [(days, exact), (days, exact * [1, 1.05, 1, 0.9, 1, 1.1, 1]), (days[:1], exact[:1])]
    cohort = Cohort.from_arrays([*"ABC"], scans, [(WEEKDAYS, np.full(33, 2.0))] * 3)
    cohort = cohort[np.arange(21) % 3]  # as many as elsewhere, to compile no other shape
    table = paper.build_fits_table(model, cohort, paper.fit_patients(model, cohort))
    np.testing.assert_allclose(
        table.loc[0, list(MEDIANS)].astype(float), list(MEDIANS.values()), 1e-4
    )
    fitted = model(table.loc[1, list(MEDIANS)].to_dict(), Course(days, WEEKDAYS, 2.0, 8.0))
    variance = np.mean(((fitted - scans[1][1])[1:] / 8) ** 2)
    assert table["rmse_percent"][1] == pytest.approx(100 * np.sqrt(variance))
    assert table["aic"][1] == pytest.approx(6 * np.log(2 * np.pi * np.e * variance) + 2 * 4)
    assert table["status"][2] == "too few scans" and np.isnan(table["aic"][2])


LAW_FILE = """
from numpyro.distributions import LogNormal
from difftumor import GrowthLaw, Parameter


class Linear(GrowthLaw):
    parameters = {"speed": Parameter(LogNormal(-4.0, 1.0), "1/day")}

    def rate(self, volume, params):
        return params["speed"] + 0 * volume
"""


@pytest.mark.slow
def test_a_law_from_a_file_is_fitted_saved_and_opened(tmp_path):
    (tmp_path / "law.py").write_text(LAW_FILE)
    rng, days = np.random.default_rng(0), np.arange(0, 50, 10)
    speeds = rng.lognormal(-3.5, 0.4, (8, 1))
    table = pd.DataFrame((1 + speeds * days) * rng.lognormal(0, 0.01, (8, 5)), columns=days)
    options = {"laws": [f"{tmp_path / 'law.py'}:Linear"], "days": [60]}
    result = run_radiotherapy_forecast(table.assign(patient=range(8)), **options)
    np.testing.assert_allclose(result.tables["forecasts"]["predicted"], 1 + 60 * speeds[:, 0], 0.06)
    assert result.inputs[-1].name.endswith("law.py")
    save_population(result.details, tmp_path / "own.json")
    options["population"] = tmp_path / "own.json"
    again = run_radiotherapy_forecast(table.assign(patient=range(8)), **options)
    pd.testing.assert_frame_equal(again.tables["forecasts"], result.tables["forecasts"])

import numpy as np
import pandas as pd
import pytest

from difftumor import InputError, load_result
from difftumor.io.courses import read_cohort
from difftumor.statistics.forecast_scores import score_cases, summarize_scores
from difftumor.studies.radiotherapy import paper, run_radiotherapy_backtest
from difftumor.studies.radiotherapy.example import simulate_cohort


@pytest.fixture(scope="module")
def cohort():
    """With a patient who has one scan, and a tumor that vanishes."""
    volumes, doses = simulate_cohort(16, seed=3)
    volumes.loc[volumes.index[volumes["patient"] == "P2"][-1], "volume (cm3)"] = 0
    return volumes[(volumes["patient"] != "P3") | (volumes["day"] == 0)], doses


@pytest.fixture(scope="module")
def result(cohort):
    return run_radiotherapy_backtest(*cohort)


def test_future_scans_change_none_of_a_patients_forecasts(cohort, result):
    volumes, doses = cohort
    first = doses.loc[doses["patient"] == "P1", "day"].min()
    future = (volumes["patient"] == "P1") & (volumes["day"] > first + 16)
    changed = volumes.assign(**{"volume (cm3)": volumes["volume (cm3)"] * np.where(future, 3, 1)})
    before = result.tables["forecasts"]
    after = run_radiotherapy_backtest(changed, doses).tables["forecasts"]
    own = (before["patient"] == "P1") & (before["origin_day"] <= 16)
    columns = ["predicted", "lower", "upper"]
    assert before[own]["method"].nunique() == 6
    np.testing.assert_allclose(after.loc[own, columns], before.loc[own, columns], rtol=1e-10)
    others = (before["patient"] == "P4") & (before["method"] == "default")
    assert not np.allclose(after.loc[others, "predicted"], before.loc[others, "predicted"])


def test_every_later_scan_is_forecast_and_the_rest_is_named(cohort, result):
    volumes, doses = cohort
    days = volumes["day"] - volumes["patient"].map(doses.groupby("patient")["day"].min())
    forecasts = result.tables["forecasts"]
    assert set(forecasts.groupby("method").size()) == {
        sum((days > o).sum() for o in (9, 16, 23, 30))
    }
    assert np.isfinite(forecasts["predicted"]).all() and (forecasts["observed"] == 0).any()
    assert result.converged and "not scored: P3" in " ".join(result.cautions)


def test_the_folder_holds_scores_that_follow_from_its_forecasts(result, tmp_path):
    tables = load_result(result.save(tmp_path / "out")).tables
    rows = tables["forecasts"].query("method == 'default'")
    errors = (100 * (rows["predicted"] - rows["observed"]) / rows["start_volume"]) ** 2
    by_method = tables["scores"].set_index("method")
    own = by_method.loc["default"]
    assert own["score"] == pytest.approx(
        np.sqrt(errors.groupby([rows["patient"], rows["origin_day"]]).mean()).mean()
    )
    assert own["coverage"] == pytest.approx(
        rows["observed"].between(rows["lower"], rows["upper"]).mean()
    )
    gap = tables["differences"].query("method == 'default' and versus == 'last_value'").iloc[0]
    assert gap["difference"] == pytest.approx(own["score"] - by_method["score"]["last_value"])
    assert gap["lower"] < gap["difference"] < gap["upper"] < 0
    assert (tmp_path / "out/figures/fans_2.svg").exists()


@pytest.mark.slow
def test_data_without_noise_settle_and_are_forecast_exactly():
    volumes, doses = simulate_cohort(20, seed=5)
    days = volumes["day"] - volumes["patient"].map(doses.groupby("patient")["day"].min())
    rates = np.random.default_rng(0).uniform(0.01, 0.05, 20)[pd.factorize(volumes["patient"])[0]]
    volumes["volume (cm3)"] = 10 * np.exp(-rates * days.clip(lower=0))
    result = run_radiotherapy_backtest(volumes, doses)
    assert result.converged and result.tables["scores"]["score"][0] < 0.2


def test_interval_score_and_cohort_change_by_hand():
    rows = {
        "observed": [5.0, 1.0],
        "lower": 2.0,
        "upper": 6.0,
        "predicted": 4.0,
        "start_volume": 10,
    }
    keys = {"method": "m", "patient": "A", "origin_day": 0, "scans_seen": 1}
    found = summarize_scores(score_cases(pd.DataFrame(rows | keys), 0.9)).iloc[0]
    assert (found["interval_score"], found["coverage"]) == pytest.approx(((40 + 240) / 2, 0.5))

    table = {"id": [*"AABBCCC"], "day": [0, 10, 0, 10, 0, 5, 10], "volume": [1, 0.2, 5, 3, 9, 7, 1]}
    cohort = read_cohort(pd.DataFrame(table))
    predicted = paper.predict_cohort_change(
        cohort[[2]].hide_scans(np.array([1])), [cohort[:2]], np.zeros(1)
    )
    assert predicted[0, 1] == pytest.approx(7 * 0.4 / 0.7)


@pytest.mark.slow
def test_without_doses_the_true_law_wins_on_held_out_scans(tmp_path):
    rng, days = np.random.default_rng(0), np.arange(0, 280, 40)
    rates, capacities = rng.lognormal([[-4.5], [-0.5]], [[0.3], [1]], (2, 24))[..., None]
    sizes = 10 * capacities ** -np.expm1(-rates * days) * rng.lognormal(0, 0.02, (24, 7))
    table = pd.DataFrame(sizes, columns=days).assign(patient=range(24))
    result = run_radiotherapy_backtest(table, laws=["exponential", "gompertz"])
    errors = result.tables["scores"].set_index("method")["mean_absolute_error"]
    assert errors["last_value"] == pytest.approx(np.abs(sizes[:, 5:] - sizes[:, [4]]).mean())
    assert max(errors["default"], errors["population_gompertz"]) < 0.7 * errors["last_value"]
    assert errors["least_squares_gompertz"] < errors["least_squares_exponential"] / 2
    assert result.converged and (result.save(tmp_path / "out") / "report.html").exists()


@pytest.mark.slow
def test_rats_with_fast_growth_and_censored_scans_are_forecast():
    rng, days = np.random.default_rng(0), np.arange(0, 14, 2)
    rates = rng.normal(0.3, 0.05, (24, 1)) * np.where(np.arange(24)[:, None] < 2, -0.5, 1)
    sizes = 20 * np.exp(rates * days) * rng.lognormal(0, 0.08, (24, 7))
    table = pd.DataFrame(np.where(sizes < 10, "<10", sizes.round(3).astype(str)), columns=days)
    result = run_radiotherapy_backtest(
        table.assign(rat=range(24)), laws=["exponential"], columns={"subject": "rat"}
    )
    scores = result.tables["scores"].set_index("method")
    errors = scores["mean_absolute_error"]
    assert result.converged and errors["default"] < errors["last_value"] / 3
    assert errors["least_squares_exponential"] < errors["last_value"] / 2
    assert 0.75 <= scores["coverage"]["default"] < 1
    assert np.median(result.details[0].fits[0].samples["growth_rate"]) == pytest.approx(
        0.3, abs=0.04
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"origins": [99]}, "No scan comes after day 99"),
        ({"origins": [9], "hold_out": 2}, "not both"),
        ({"hold_out": 6}, "Lower --min-scans"),
        ({"laws": ["linear"]}, "no growth law 'linear'"),
    ],
)
def test_bad_settings_are_refused(cohort, options, message):
    with pytest.raises(InputError, match=message):
        run_radiotherapy_backtest(*cohort, **options)


@pytest.mark.slow
def test_head_and_neck_cohort(data):
    files = (data / "radiotherapy" / f"head_neck_{name}.csv" for name in ("volumes", "doses"))
    result = run_radiotherapy_backtest(*files)
    found = result.tables["scores"].set_index("method")
    assert result.converged and found["forecasts"]["default"] == 634
    assert found["score"]["default"] <= 12.3 and 0.86 <= found["coverage"]["default"] <= 0.94
    assert found["score"][["map", "prior", "last_value"]].tolist() == pytest.approx(
        [14, 21.9, 24.6], abs=0.1
    )

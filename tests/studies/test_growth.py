from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import difftumor as dt
from difftumor.io.growth_tables import read_growth_table
from difftumor.models.growth import DosedClaret, Koch
from difftumor.studies.growth import problems, run_growth
from difftumor.studies.growth.example import simulate_mice

SETTINGS = problems.Settings({}, None, None, "independent", None, None)


@pytest.fixture(scope="module")
def table():
    """Simulated exponential growth at a typical 0.1 a day, with three awkward mice."""
    rng, days = np.random.default_rng(0), np.arange(30.0, 52, 3)
    rows = []
    for mouse in range(24):
        initial, rate = np.exp(rng.normal(np.log([100, 0.1]), [0.3, 0.25]))
        sizes = initial * np.exp(rate * (days - 30) + rng.normal(0, 0.1, len(days)))
        rows += [(f"M{mouse}", day, size) for day, size in zip(days, sizes, strict=True)]
    rows += [("once", 30, 90), ("twice", 30, 95), ("twice", 30, 105), ("twice", 33, 140)]
    return pd.DataFrame([*rows, ("never", 30, None)], columns=["mouse", "day", "volume"])


def test_the_command_recovers_the_population_and_forecasts_it(table, cli, tmp_path):
    table.to_csv(tmp_path / "mice.csv", index=False)
    options = "--models", "Exponential", "--backtest", "--out", tmp_path / "out"
    assert cli("growth", tmp_path / "mice.csv", *options).exit_code == 0
    tables = {path.stem: pd.read_csv(path) for path in (tmp_path / "out").glob("*.csv")}
    parameters = tables["parameters"].set_index("parameter")
    expected = {"growth_rate": 0.1, "growth_rate_between_subject_sd": 0.25, "noise_sd": 0.1}
    for name, value in expected.items():
        estimate, lower, upper = parameters.loc[name, ["estimate", "lower", "upper"]]
        assert abs(estimate - value) < upper - lower < 0.7 * value
    assert {"once", "twice"} < set(tables["subjects"]["subject"])
    forecasts, scores = tables["forecasts"], tables["scores"].set_index("method")
    assert (forecasts["origin_day"] == 36).all()
    assert (forecasts["day"] > 36).all()
    assert 0.8 < scores["coverage"]["default"] < 0.98
    errors = scores["mean_absolute_log_error"]
    assert errors["default"] < errors["log_linear"] < errors["last_value"]


def test_a_forecast_does_not_use_the_hidden_visits(table):
    def forecast_first_mouse(factor):
        is_hidden = (table["mouse"] == "M0") & (table["day"] > 36)
        changed = table.assign(volume=table["volume"] * np.where(is_hidden, factor, 1))
        rows = run_growth(changed, models=["exponential"], backtest=True).tables["forecasts"]
        return rows.query("subject == 'M0' and method == 'default'")[["predicted", "upper"]]

    np.testing.assert_allclose(forecast_first_mouse(1), forecast_first_mouse(1.6), rtol=0.06)


def test_priors_scale_with_the_units(table):
    def build_priors(frame):
        cohort = problems.build_cohort(read_growth_table(frame), None)
        return problems.build_priors(Koch(), cohort.scales)

    plain = build_priors(table)
    scaled = build_priors(table.assign(day=30 * table["day"], volume=1000 * table["volume"]))
    factors = {"initial_volume": 1000, "growth_rate": 1 / 30, "linear_rate": 1000 / 30}
    for name, factor in factors.items():
        assert scaled[name].mean == pytest.approx(factor * plain[name].mean)


def test_doses_reach_the_design_in_the_order_of_the_file():
    frame = simulate_mice(0, 3)
    frame.loc[frame["AMT"].notna(), "TIME"] = 3.0
    frame = frame.sort_values(["ID", "TIME", "AMT"]).assign(TIME=frame["TIME"] + 10)
    cohort = problems.build_cohort(read_growth_table(frame), None)
    days = [rows["day"].to_numpy() for rows in cohort.split_by_subject(cohort.observations)]
    dosed, _, control = problems.build_designs(cohort, Koch(), SETTINGS, days)
    np.testing.assert_allclose(dosed.dose_times, np.arange(3, 25, 3))
    assert 3 < dosed.observation_times[1] < 3.001
    assert len(control.dose_times) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": ["koch"]}, "needs doses"),
        ({"models": ["gomperz"]}, "is unknown. Choose from exponential"),
        ({"models": ["exponential"], "priors": {"capacity": 1.0}}, "No model has 'capacity'"),
        ({"start_day": 31}, "after day 30"),
        ({"where": {"mouse": "M1"}}, "2 or more subjects"),
    ],
)
def test_a_mistake_is_named(table, options, message):
    with pytest.raises(dt.InputError, match=message):
        run_growth(table, **options)


@pytest.mark.slow
def test_a_shared_parameter_that_trades_off_with_an_effect_gets_its_full_interval(data):
    """Quadrature over each mouse's potency gives the resistance rate an SD near 0.017."""
    source = read_growth_table(data / "growth/erlotinib_gefitinib.csv", where={"DRUGCAT": "0,1"})
    settings = replace(SETTINGS, random_effects=["initial_volume", "growth_rate", "potency"])
    problem = problems.build_problem(problems.build_cohort(source, None), DosedClaret(), settings)
    assert 0.008 < dt.fit_mixed_effects(problem).samples["resistance_rate"].std() < 0.025

import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import Uniform

import difftumor
from benchmarks.invasion.coverage import simulate_fisher
from difftumor import InputError, load_result
from difftumor.io.profiles import read_profiles
from difftumor.models.invasion import PAPER_VALUES, Fisher, Haptotaxis
from difftumor.studies.invasion import run_invasion
from difftumor.studies.invasion.example import simulated_profiles, with_noise
from difftumor.studies.invasion.fitting import build_paper_stages
from difftumor.studies.invasion.setup import agrees_with_paper_start

TRUTH = np.array(list(PAPER_VALUES.values()))


@pytest.fixture(scope="module")
def clean():
    return simulated_profiles(cells=160)


def ripple(seed=None, y=(0.0,)):
    """An exact solution of Fisher's equation with D = 300, λ = 0.02 and no crowding."""
    index = pd.MultiIndex.from_product([range(0, 50, 12), np.linspace(0, 600, 31), y])
    table = index.to_frame(index=False, name=["Time (h)", "x (µm)", "y"])
    time, x, y = table.to_numpy().T
    decay = np.exp(-300 * (1 + y.any()) * (np.pi / 600) ** 2 * time)
    shape = np.cos(np.pi * x / 600) * np.cos(np.pi * y / 600)
    table["density"] = np.exp(0.02 * time) * (1 + 0.8 * shape * decay)
    if seed is not None:
        table["density"] += np.random.default_rng(seed).normal(0, 0.03, len(table))
    return table


def test_the_default_command_recovers_the_truth(cli, clean, tmp_path):
    with_noise(clean, 0.05, 0).to_csv(tmp_path / "profiles.csv", index=False)
    assert cli("invasion", tmp_path / "profiles.csv", "--out", tmp_path / "out").exit_code == 0
    stored = load_result(tmp_path / "out")
    table = stored.tables["parameters"]
    assert list(table.columns[:4]) == ["parameter", "estimate", "lower", "upper"]
    assert list(table.parameter) == list(PAPER_VALUES) and set(table.status) == {"determined"}
    assert np.all(np.abs(table.estimate - TRUTH) < 3 * table.sd) and np.all(
        table.sd < 0.025 * TRUTH
    )
    np.testing.assert_allclose(stored.tables["noise"].cv, 0.05, rtol=0.1)
    assert stored.run["max_r_hat"] <= 1.01 and stored.run["settings"]["start"] == "paper"


def test_gradient_matching_holds_fixed_values_and_gives_no_interval(clean):
    result = run_invasion(clean, method="gradient-matching", priors={"DN": 0.01})
    table = result.tables["parameters"]
    np.testing.assert_allclose(table.estimate, TRUTH, rtol=0.02)
    assert table.lower.isna().all() and table.status[0] == "fixed" and result.posterior is None


def test_a_built_in_model_gives_the_same_result_by_name_and_as_an_object(clean):
    for table, model in (
        (clean, Haptotaxis()),
        (ripple().rename(columns={"density": "n"}), Fisher()),
    ):
        by_name, by_object = (
            run_invasion(table, model=choice, method="gradient-matching")
            for choice in (model.name.lower(), model)
        )
        pd.testing.assert_frame_equal(by_name.tables["parameters"], by_object.tables["parameters"])
        assert by_name.answer == by_object.answer and by_name.cautions == by_object.cautions


def test_a_missing_column_is_named(clean):
    class CustomHaptotaxis(Haptotaxis):
        pass

    for model, message in [
        ("haptotaxis", "lacks m, so the start assumes f = 1 − n/2"),
        (CustomHaptotaxis(), "lacks m, which starts at exactly 0"),
    ]:
        table = clean.assign(m=clean.m.where(clean.time > 0))
        result = run_invasion(table, model=model, method="gradient-matching", start="data")
        assert any(message in caution for caution in result.cautions)
    with pytest.raises(InputError, match=r"no column looks like a measured field \(n, f, m\)"):
        run_invasion(ripple(), model=CustomHaptotaxis())


def test_simulate_keeps_the_order_of_the_species_and_explains_a_failed_solve():
    config = {"model": "haptotaxis", "time": {"at": 1}, "domain": {"shape": 8, "spacing": 0.1}}
    assert list(difftumor.run_simulate(config).tables["series"].columns) == ["time", "n", "f", "m"]
    with pytest.raises(InputError, match=r"no solution at these `parameters`.*max_steps"):
        difftumor.run_simulate(config | {"parameters": {"r": 1e9}})


def test_the_papers_start_is_taken_only_where_the_data_agree(clean):
    for seed in range(10):
        assert agrees_with_paper_start(read_profiles(with_noise(clean[clean.time < 2], 0.1, seed)))
    for other in (
        clean.assign(n=0.8 * clean.n),
        clean.assign(time=clean.time - 1).query("time >= 0"),
    ):
        assert not agrees_with_paper_start(read_profiles(other))
        assert not agrees_with_paper_start(read_profiles(with_noise(other, 0.03, 0)))


def test_stages_follow_the_measured_fields():
    first, second, last = build_paper_stages(("n", "f", "m"), tuple(PAPER_VALUES))
    assert first == (0.8, (1,), ("eta",)) and second == (0.9, (1, 2), ("eta", "dm", "alpha"))
    assert last == (0.98, None, ()) and build_paper_stages(("f",), ("eta",)) == [last]


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.slow
def test_intervals_carry_a_noisy_start_and_correlated_noise(window):
    profiles = [simulate_fisher(seed, window) for seed in range(8)]
    fits = [run_invasion(table, method="map", priors={"K": 1e9}) for table in profiles]
    tables = [fit.tables["parameters"].head(2) for fit in fits]
    scores = np.array([(table.estimate - [300, 0.02]) / table.sd for table in tables])
    assert np.all((scores.std(0) > 0.35) & (np.sqrt(np.mean(scores**2, 0)) < 1.6))
    assert tables[0].sd[1] > 1.5 * fits[0].details.reference.least_squares.covariance[1, 1] ** 0.5
    fractions = [fit.tables["noise"].correlation_fraction[0] for fit in fits]
    assert (np.median(fractions) > 0.7) == (window > 1)


@pytest.mark.slow
def test_intervals_carry_the_gaps_in_a_coarse_start():
    coarse = ripple()[lambda table: table["x (µm)"] % 100 == 0].drop(columns="y")
    found = run_invasion(coarse, method="map", priors={"K": 1e9}).tables["parameters"].iloc[0]
    assert found.lower < 300 < found.upper < 1.5 * found.lower


@pytest.mark.parametrize("method", ["abc-bcd", "abc-smc"])
def test_abc_shows_its_rounds(method, tmp_path):
    result = run_invasion(ripple(), method=method, priors={"K": 1e9}, particles=300)
    table = result.tables["parameters"].head(2)
    np.testing.assert_allclose(table.estimate, [300, 0.02], rtol=0.02)
    assert result.converged and table.lower.isna().all() == (method == "abc-bcd")
    assert (result.save(tmp_path / "out") / "figures/rounds.svg").exists()


@pytest.mark.slow
def test_data_overrule_a_default_prior_and_not_the_bounds_of_a_given_one():
    fast = ripple(0)
    narrow = run_invasion(fast, method="map", priors={"K": 1e9, "D": Uniform(0, 150)})
    assert narrow.details.list_with_status("at limit") == ["D"] and "--prior" in narrow.cautions[0]
    time, x = fast["Time (h)"] / 48, fast["x (µm)"] / 600
    fast = pd.DataFrame({"time": time, "x": x})
    fast["density"] = np.exp(time) * (1 + 0.8 * np.cos(np.pi * x) * np.exp(-0.15 * np.pi**2 * time))
    result = run_invasion(fast, method="map", priors={"K": 1e9})
    assert result.details.fit.estimate["D"] == pytest.approx(0.15, rel=0.01)
    assert result.converged and not result.details.list_with_status("at limit")


def test_a_flat_profile_cannot_determine_diffusion():
    flat = ripple()
    flat["density"] = np.exp(0.02 * flat["Time (h)"])
    result = run_invasion(flat, method="map", priors={"K": 1e9})
    assert result.details.list_with_status("undetermined") == ["D"]
    assert "cannot determine D" in result.answer[1]
    assert list(result.tables["parameters"].unit[:2]) == ["µm²/h", "1/h"]


@pytest.mark.slow
@pytest.mark.parametrize(("shift", "expected"), [(0, "paper"), (0.5, "data")])
def test_the_start_is_selected_without_a_profile_at_time_0(clean, shift, expected):
    table = with_noise(clean.query("time > 0").assign(time=lambda t: t.time - shift), 0.02, 0)
    result = run_invasion(table, method="map")
    rows = result.tables["parameters"]
    assert result.converged and result.details.setup.from_paper == (expected == "paper")
    assert np.all(abs(rows.estimate - TRUTH) < 3.5 * rows.sd)


def test_profiles_in_2d(tmp_path):
    table = ripple(y=np.linspace(0, 600, 16))
    result = run_invasion(table, method="gradient-matching", priors={"K": 1e9})
    np.testing.assert_allclose(result.tables["parameters"].estimate[:2], [300, 0.02], rtol=0.01)
    fitted = result.tables["profiles"]
    np.testing.assert_allclose(fitted.predicted, fitted.observed, atol=0.01)
    assert (result.save(tmp_path / "out") / "figures/profiles_density.svg").exists()


@pytest.mark.parametrize(
    ("seeded", "published"), [("10k", (310, 0.044)), ("14k", (730, 0.048)), ("20k", (1039, 0.064))]
)
@pytest.mark.slow
def test_scratch_assays_give_the_published_estimates(data, seeded, published):
    path = data / f"invasion/scratch_pc3_{seeded}.csv"
    result = run_invasion(path, method="map", priors={"K": 1.7e-3})
    np.testing.assert_allclose(result.tables["parameters"].estimate[:2], published, rtol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fix", "speed=1"], "'speed' is no parameter"),
        (["--fix", "dn=-1"], "dn must stay between 0"),
        (["--fix", "dn=0,01"], "give one number"),
        (["--box", "0,0.5"], "around all positions"),
        (["--particles", "3"], "at least 50 particles"),
        (["--model", "fisher", "--start", "paper"], "Use --start data"),
    ],
)
def test_bad_options_exit_2(cli, clean, tmp_path, arguments, message):
    clean.to_csv(tmp_path / "profiles.csv", index=False)
    result = cli("invasion", tmp_path / "profiles.csv", *arguments, "--out", tmp_path / "out")
    assert result.exit_code == 2 and message in result.stderr

"""Whole analyses. All have two flanks and at most 8 mice an arm, so they share their programs."""

import html
import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import difftumor
from difftumor.methods.changepoint import sampler
from difftumor.studies.xenograft import run_xenograft
from difftumor.studies.xenograft.run import describe_close_shapes
from difftumor.studies.xenograft.simulation import ARMS, Truth, simulate_study

TRUTHS = {
    "Vehicle": ARMS["Control"],
    "<b>": ARMS["GEM+AZD7762+1Gy"],
    "=1+1": Truth(0.07, 34, 8, 0.16, 0.4),
    "5 µg/kg": Truth(0.08, 35, 40, 0.12, delay_days=10),
}


@pytest.fixture(scope="module")
def finished(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("xenograft")
    awkward = [
        *[("gone", 90, "left", day, "BLQ", 20) for day in (0, 3, 7)],
        *[("one mouse", 91, "left", day, 100 + 9 * day, 20) for day in (0, 3, 7, 10, 14)],
        ("Vehicle", 92, "left", 0, 95, 20),
    ]
    table = simulate_study(TRUTHS, seed=2)
    table = pd.concat([table, pd.DataFrame(awkward, columns=table.columns)])
    table.to_csv(directory / "v.csv", index=False)
    outcome = cli("xenograft", directory / "v.csv", "--out", directory / "out", "--power")
    assert outcome.exit_code == 0, outcome.output
    return difftumor.load_result(directory / "out"), (directory / "out" / "report.html").read_text(
        "utf-8"
    )


def test_the_truth_is_recovered_with_the_right_shapes(finished):
    tables = finished[0].tables
    arms = tables["arms"].set_index(["arm", "feature"])
    for arm, truth in TRUTHS.items():
        for name in truth._fields if truth.regression_days else ["regrowth_rate"]:
            if value := getattr(truth, name):
                row = arms.loc[arm, name]
                assert abs(row["mean"] - value) < row["upper"] - row["lower"] < 1.2 * value, (
                    arm,
                    name,
                )
    assert list(arms.loc["Vehicle"].index) == ["regrowth_rate", "p_regression", "p_no_regrowth"]
    assert list(tables["shapes"].query("pieces == 3")["arm"]) == ["5 µg/kg"]
    assert arms["r_hat"].max() <= 1.01 and arms["ess"].min() >= 400
    claimed = tables["contrasts"].query("different and with_control")
    assert set(claimed["arm"]) - {"gone"} == {"<b>", "=1+1", "5 µg/kg"}
    assert "regrowth_rate" not in set(claimed["feature"])  # 0.06 to 0.08, with 6 or 7 mice
    assert set(tables["power"]["reduction_percent"]) == {25, 50, 75}


def test_a_close_choice_of_shape_is_named():
    gains = {"three_piece_gain": [np.nan, 1, 2.5, 5.5, 9], "three_piece_gain_se": 2.0}
    shapes = pd.DataFrame({"arm": list("ABCDE"), **gains})
    assert describe_close_shapes(shapes)[0].startswith("In C and D, the choice")
    assert describe_close_shapes(shapes.drop([2, 3])) == []


def test_cured_tumors_are_those_that_stay_under_the_limit(finished):
    rows = simulate_study(TRUTHS, seed=2).query("Treatment == '=1+1'")
    cured = rows.groupby(["Mouse", "Flank"])["Volume (mm3)"].last() == "<10"
    found = finished[0].tables["tumors"].query("arm == '=1+1' and feature == 'p_no_regrowth'")
    assert cured.any() and list(found["mean"] > 0.9) == list(cured)


def test_thin_data_give_wide_answers_or_a_message(finished):
    result, page = finished
    rates = result.tables["arms"].query("feature == 'regrowth_rate'").set_index("arm")
    spans = rates["upper"] / rates["lower"]
    assert spans["one mouse"] > 3 > 1.6 > spans["Vehicle"]
    assert "gone" not in rates.index and "gone" in set(result.tables["endpoints"]["arm"])
    assert "No curve is fitted to gone" in page and "under 3 mice in one mouse" in page
    assert "92" in set(result.tables["tumors"]["subject"])


def test_names_stay_text_and_draws_match_the_table(finished):
    result, page = finished
    assert "<b>" not in page and all(html.escape(arm) in page for arm in TRUTHS)
    assert all(
        set(TRUTHS) - {"Vehicle"} <= set(table["arm"])
        for table in result.tables.values()
        if "arm" in table
    )
    draws = result.posterior["posterior"]["nadir_volume"].sel(arm="=1+1")
    row = result.tables["arms"].query("arm == '=1+1' and feature == 'nadir_volume'")
    assert float(draws.mean()) == pytest.approx(row["mean"].item())


@pytest.fixture(scope="module")
def special_arms():
    """In "split", both tumors regress in four mice and neither does in the other four."""
    rng, days, rows = np.random.default_rng(0), np.arange(0, 43, 3), []
    slowing = 0.2 * -np.expm1(-0.06 * days) / 0.06
    curves = {
        "Vehicle": lambda mouse: slowing[:6],
        "long": lambda mouse: slowing,
        "slow": lambda mouse: slowing[:6] / 2,
        "stasis": lambda mouse: -0.004 * days[:8],
        "split": lambda mouse: 0.1 * days if mouse < 4 else 0.15 * (abs(days - 18) - 18),
    }
    for (arm, curve), mouse, flank in itertools.product(curves.items(), range(8), "LR"):
        volumes = rng.uniform(120, 280) * 2 ** rng.normal(
            curve(mouse) * (0.86 + 0.04 * mouse), 0.15
        )
        rows += [(arm, mouse, flank, *row) for row in zip(days, volumes, strict=False)]
    return run_xenograft(
        pd.DataFrame(rows, columns=["Group", "Mouse", "Flank", "Day", "Volume"]), pieces=2
    )


@pytest.mark.slow
def test_the_tumors_of_one_mouse_do_not_count_as_independent(special_arms):
    draws = special_arms.details.fits["split"].features["p_regression"]
    assert draws.std() == pytest.approx(stats.beta(5, 5).std(), rel=0.1)  # Beta(9, 9) is 24% less


@pytest.mark.slow
def test_a_stable_arm_has_no_growth_rate(special_arms):
    assert "regrowth_rate" not in set(
        special_arms.tables["arms"].query("arm == 'stasis'")["feature"]
    )
    assert any(text.startswith("Disease was stable in stasis:") for text in special_arms.answer)


@pytest.mark.slow
def test_longer_follow_up_is_no_effect_but_half_the_rate_is(special_arms):
    rates = special_arms.tables["contrasts"].query("with_control and feature == 'regrowth_rate'")
    rates = rates.set_index("arm").loc[["long", "slow"]]
    assert (rates["upper"] < 0).all() and list(rates["different"]) == [False, True]
    assert any(text.startswith("Follow-up is unequal") for text in special_arms.cautions)


def test_each_stratum_has_its_own_control():
    table = simulate_study(dict.fromkeys("ABCD", ARMS["Control"]), mice=3).query("Day < 22")
    line, is_treated = (
        np.where(table["Treatment"] < "C", "X", "Y"),
        table["Treatment"].isin(["B", "D"]),
    )
    table = table.assign(Line=line, Treatment=np.where(is_treated, "Drug", "Water"))
    tables = run_xenograft(table, by="Line", control="water").tables
    pairs = set(zip(tables["contrasts"]["arm"], tables["contrasts"]["versus"], strict=True))
    assert pairs == {("X: Drug", "X: Water"), ("Y: Drug", "Y: Water")}


def test_a_preview_writes_the_table_and_fits_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.delattr(sampler, "fit_changepoint_problems")
    rows = ["A,1,10,BLQ,f", "A,1,14,0,f", "A,2,20,120,f", "A,2,24,150,f", "A,3,10,99,m"]
    (tmp_path / "v.csv").write_text("\n".join(["Group,Mouse,Day,Volume,Sex", *rows]))
    outcome = cli(
        "xenograft", tmp_path / "v.csv", "--preview", "--where", "Sex=f", "--out", tmp_path / "out"
    )
    assert outcome.exit_code == 0 and "start of treatment is unclear" in outcome.stdout
    tables = difftumor.load_result(tmp_path / "out").tables
    assert list(tables) == ["volumes"] and list(tables["volumes"]["day"]) == [10, 14, 20, 24]
    np.testing.assert_array_equal(tables["volumes"]["volume"], [np.nan, 0, 120, 150])


def test_an_arm_gives_the_same_numbers_in_any_row_order():
    table = simulate_study({"A": ARMS["Control"]})
    first, second = (run_xenograft(t).tables["arms"] for t in (table, table[::-1]))
    pd.testing.assert_frame_equal(first, second)


@pytest.mark.slow
def test_vaguer_priors_move_only_what_the_data_leave_open():
    table = simulate_study({"A": ARMS["GEM+2Gy"], "B": ARMS["GEM+2Gy"]})
    table = table.query("Treatment == 'A' or Day < 20")
    found = run_xenograft(table, pieces=2, sensitivity=True).tables["sensitivity"]
    sensitive = set(map(tuple, found[found["sensitive"]][["arm", "feature"]].to_numpy()))
    assert ("B", "regression_days") in sensitive and {arm for arm, _ in sensitive} == {"B"}


@pytest.mark.slow
def test_borrowing_narrows_a_small_arm_and_slopes_can_differ_between_flanks():
    table = simulate_study(dict.fromkeys("ABC", ARMS["Control"]), mice=8).query("Mouse <= 17")
    alone = run_xenograft(table).tables["arms"]
    shared = run_xenograft(table, borrow="all", slopes_per_tumor=True).tables
    rates = [t.query("feature == 'regrowth_rate'").iloc[-1] for t in (alone, shared["arms"])]
    assert np.ptp(rates[1][["lower", "upper"]]) < 0.7 * np.ptp(rates[0][["lower", "upper"]])
    assert shared["tumors"].query("feature == 'regrowth_rate'")["mean"].is_unique


def test_chains_that_may_not_run_longer_report_it(monkeypatch):
    monkeypatch.setattr(sampler, "MAX_SWEEPS", sampler.DRAW_COUNT)
    result = run_xenograft(simulate_study({"A": ARMS["AZD7762+1Gy"]}), pieces=3)
    assert not result.converged and result.failures[0].startswith("A: ")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--control", "water"], "no arm 'water'"),
        (["--limit", "-1"], "over 0"),
        (["--limit", "1e9"], "every volume is under the limit"),
        (["--start", "500"], "nothing was measured after the start"),
        (["--start", "1,2"], "a day or 'first'"),
        (["--until", "500"], "at most day 119"),
        (["--borrow", "GEM"], "two or more arms"),
        (["--combination", "GEM=1Gy"], "two other treated arms"),
        (["--priors", "paper", "--pieces", "3"], "two pieces"),
        (["--effect", "100"], "between 0 and 100"),
        (["--preview", "--power"], "only the table"),
    ],
)
def test_bad_options_exit_with_one_message(cli, tmp_path, options, message):
    cli("example", "xenograft", "--out", tmp_path / "in")
    outcome = cli("xenograft", tmp_path / "in" / "volumes.csv", "--out", tmp_path / "out", *options)
    assert outcome.exit_code == 2 and message in outcome.stderr
    assert not (tmp_path / "out").exists()

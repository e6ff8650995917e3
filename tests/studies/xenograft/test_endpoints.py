"""All that comes before the model, or does without it."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from difftumor import InputError
from difftumor.io.volumes import read_volumes
from difftumor.studies.xenograft import arms, data_plots, planning
from difftumor.studies.xenograft.comparisons import Comparisons
from difftumor.studies.xenograft.data import prepare
from difftumor.studies.xenograft.features import summarize_draws
from difftumor.studies.xenograft.fitting import build_model, build_problem
from difftumor.studies.xenograft.windows import CommonWindows

DAYS = np.arange(0, 43, 3)


def compare(data, control=None, until=None, combinations=None):
    strata, _ = arms.find_strata(data.frame, control, until)
    return Comparisons(data, strata, {}, arms.select_combinations(strata, combinations), until)


def simulate_rows(rng, arm, rate=0.15, first_day=0, last_day=42, count=6):
    """Mice whose growth slows, for `build_study`."""
    logs = rng.lognormal(np.log(rate), 0.1, (count, 1)) * -np.expm1(-0.06 * DAYS) / 0.06
    volumes = 100 * np.exp(rng.normal(logs, 0.08))
    volumes[:, (first_day > DAYS) | (last_day < DAYS)] = np.nan
    return [[arm, *row] for row in volumes]


def build_study(rows, days=(0, 7, 14), **options):
    """Each row is an arm's name, and then a mouse's volumes."""
    table = pd.DataFrame(rows, columns=["arm", *days]).rename_axis("mouse")
    return prepare(read_volumes(table), **options)


@pytest.mark.parametrize(
    ("cells", "given", "limit", "below"),
    [
        ([30, 20], None, None, 0),
        ([30, 0], None, 30, 1),
        ([30, "BLQ"], None, 30, 1),
        ([30, "<10"], None, 10, 1),
        ([30, 0], 5, 5, 1),
        ([30, 20], 25, 25, 1),
        ([16] * 4, None, None, 0),
        ([16] * 5, None, 16, 5),
        ([16] * 5, 16, 16, 5),
        ([16] * 5, 10, 10, 0),
        ([16] * 5 + list(range(20, 99)), None, None, 0),
    ],
)
def test_the_limit_comes_from_marks_zeros_or_a_heap(cells, given, limit, below):
    data = build_study([["A", 100 + i, 200, cell] for i, cell in enumerate(cells)], limit=given)
    assert (data.limit, data.frame["below"].sum()) == (limit, below)
    problem = build_problem(data, ("A",), build_model(data))
    assert (problem.observed <= problem.noise.lower).sum() == below
    assert problem.observation_count == 3 * len(cells)


def test_a_nominal_starting_volume_is_no_floor():
    assert build_study([["A", 100, 150 + i, 300] for i in range(6)]).limit is None


def test_mice_are_not_pooled_into_one_arm_in_silence():
    table = pd.DataFrame({"kind": ["A", "B"], "mouse": [1, 2], 0: [5, 6], 7: [7, 8]})
    assert any("--column arm=NAME" in text for text in prepare(read_volumes(table)).cautions)


def test_days_count_from_the_start_of_treatment():
    assert list(build_study([["A", 1, 2, 3]], (33, 36, 40)).frame["day"]) == [0, 3, 7]
    early = build_study([["A", 1, 2, 3, 4]], (-7, -1, 2, 5)).frame
    assert (list(early["day"]), list(early["volume"])) == ([-1, 2, 5], [2, 3, 4])
    assert early["is_modelled"].all()
    assert list(build_study([["A", 1, 2, 3]], (-7, 2, 5)).frame["is_modelled"]) == [
        False,
        True,
        True,
    ]
    staggered = [["A", 1, 2, None], ["A", None, 2, 3]]
    with pytest.raises(InputError, match="start of treatment is unclear"):
        build_study(staggered, (10, 20, 30))
    assert list(build_study(staggered, (10, 20, 30), start="first").frame["day"]) == [0, 10, 0, 10]


@pytest.mark.parametrize(
    ("names", "controls", "combinations"),
    [
        (["Vehicle", "A", "B", "b + a", "C+vehicle"], ["Vehicle"], [("b + a", "A", "B")]),
        (
            ["x84_0_y_0", "x84_0_y_5", "x84_2_y_0", "x84_2_y_5"],
            ["x84_0_y_0"],
            [("x84_2_y_5", "x84_0_y_5", "x84_2_y_0")],
        ),
        (["dose 0.0", "dose 0.3"], ["dose 0.0"], []),
        (["G1", "G2", "G3", "Shamrock"], [], []),
    ],
)
def test_names_tell_controls_and_combinations(names, controls, combinations):
    assert (arms.find_controls(names), arms.find_combinations(names)) == (controls, combinations)


def test_endpoints_of_exact_curves():
    rows = [["C", 100, 200, 400], ["C", 100, 200, None], ["A", 100, 100, 200], ["B", 100, 50, 25]]
    tables = compare(build_study([*rows, ["A+B", 100, 4, 2]]), "C", 14).tables
    table, tumors, synergy = (
        tables["arm_endpoints"].set_index("arm"),
        tables["endpoints"],
        tables["synergy"],
    )
    assert table.loc["C", ["slope", "auc"]].tolist() == pytest.approx([np.log(2) / 7, 3150])
    assert table.loc["B", ["t_over_c", "tgi"]].tolist() == pytest.approx([6.25, 125])
    assert table["median_doubling_day"].dropna().to_dict() == {"A": 14, "C": 7}
    assert list(tumors["response"]) == ["PD", "", "PD", "CR", "PR"]
    assert synergy.loc[0, ["expected", "ratio"]].tolist() == pytest.approx([3.125, 0.16])


def test_the_log_rank_test_by_hand():
    rows = [["A", 10, 20, 21], ["A", 11, 12, 23], ["B", 12, 13, 14], ["B", 13, 14, 15]]
    test = compare(build_study(rows), "B").tables["log_rank"].iloc[0]
    assert test["z"] == pytest.approx((2 - 1 / 2 - 1 / 3) / (1 / 4 + 2 / 9) ** 0.5)


def test_a_visit_on_day_10_counts_for_the_best_response():
    row = compare(build_study([["A", 100, 70, 40, 75]], (0, 5, 10, 14))).tables["endpoints"].iloc[0]
    assert row[["best_response", "best_average_response", "response"]].tolist() == [
        -60,
        pytest.approx(-30),
        "PR",
    ]


def test_with_equal_follow_up_common_windows_give_welchs_tests():
    rng = np.random.default_rng(0)
    rows = simulate_rows(rng, "A", 0.12) + simulate_rows(rng, "B", count=4)
    data, logs = build_study(rows, DAYS), np.log([row[1:] for row in rows])
    windows, slopes = CommonWindows(data, data.frame), np.polyfit(DAYS, logs.T, 1)[0]
    for statistic, values in ("slope", np.sqrt(slopes)), ("change", logs[:, -1] - logs[:, 0]):
        expected = stats.ttest_ind(values[:6], values[6:], equal_var=False).pvalue
        assert windows.compare("A", "B", statistic)[1] == pytest.approx(expected)
    estimate = windows.compare("A", "B", "slope")[0].value
    assert estimate == pytest.approx(slopes[:6].mean() - slopes[6:].mean())


def test_p_values_are_uniform_under_slowing_growth_and_unequal_follow_up():
    rng, rows = np.random.default_rng(0), []
    for index in range(80):
        rows += simulate_rows(rng, f"A{index}")
        for first_day, last_day in (0, 12), (0, 15), (6, 21), (0, 21), (3, 30), (0, 15):
            rows += simulate_rows(rng, f"B{index}", 0.15, first_day, last_day, count=1)
    data = build_study(rows, DAYS)
    windows = CommonWindows(data, data.frame)
    for statistic in ("slope", "change"):
        p_values = [windows.compare(f"A{i}", f"B{i}", statistic)[1] for i in range(80)]
        assert stats.ks_1samp(p_values, stats.uniform.cdf).pvalue > 0.01


def test_only_the_active_arm_is_claimed():
    rng = np.random.default_rng(1)
    rows = simulate_rows(rng, "Vehicle", last_day=21) + simulate_rows(rng, "active", 0.075)
    rows += simulate_rows(rng, "long") + simulate_rows(rng, "late", first_day=6, last_day=21)
    data = build_study(rows, DAYS)
    comparisons = compare(data)
    tests, table = comparisons.tests, comparisons.tables["arm_endpoints"].set_index("arm")
    claimed = tests[tests["different"]]
    assert ((claimed["arm"] == "active") | (claimed["versus"] == "active")).all()
    assert {"net_growth_rate", "t_over_c"} <= set(claimed.query("kind == 'control'")["test"])
    assert tests["alpha"].sum() == pytest.approx(0.05)
    assert table.loc["late", "since_day"] == 6 and 85 < table.loc["late", "t_over_c"] < 115
    assert data.cautions[0].startswith("6 tumors have a late baseline")


@pytest.mark.parametrize(
    ("volumes", "day"),
    [
        ([130, 170, 2100, 260, 320], 8),
        ([130, 170, 21, 260, 320], 8),
        ([1300, 170, 210, 260, 320], 0),
        ([130, 170, 210, 260, 3200], 16),
        ([130, 1700, 210, 260, 320], 4),
        ([400, 150, 60, 160, 420], None),
        ([4, 3, 30, 4, 5], None),
        ([50, 200, 800, 3200, 4000], None),
    ],
)
def test_a_tenfold_typo_is_named(volumes, day):
    warnings = build_study([["A", *volumes]], (0, 4, 8, 12, 16)).cautions
    assert [text.count(", day ") for text in warnings] == ([] if day is None else [1])
    assert all(f", day {day}:" in text for text in warnings)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Vehicle", "X7 3 mg/kg", "X7 10 mg/kg", "Y 5 mg/kg"], {"X7 # mg/kg": [0, 3, 10]}),
        (["a_0", "a_0.5", "a_2"], {"a_#": [0, 0.5, 2]}),
        (["Vehicle", "Group 2", "Group 3", "Group 4"], {}),
        (["Vehicle", "RT + 1 mg", "RT + 2 mg"], {}),
    ],
)
def test_names_tell_dose_series(names, expected):
    data = build_study([[name, 100, 150, 200] for name in names])
    series = arms.find_dose_series(arms.find_strata(data.frame, None, None)[0][0], data.frame)
    assert {name: list(doses.values()) for name, doses in series.items()} == expected


@pytest.mark.parametrize("max_effect", [0, 0.8])
def test_an_ed50_is_given_only_for_a_claimed_effect(max_effect):
    rng, rows = np.random.default_rng(0), []
    for dose in (0, 1, 3, 10, 30, 100):
        rows += simulate_rows(rng, f"{dose} mg/kg", 0.15 * (1 - max_effect * dose / (dose + 5)))
    data = build_study(rows, DAYS)
    series = planning.fit_dose_series(
        data, arms.find_strata(data.frame, None, None)[0], compare(data), 0.9
    )
    ed50, lower, upper = planning.build_dose_table(series).loc[0, ["ed50", "lower", "upper"]]
    assert 2 < lower < 5 < upper < 12 if max_effect else np.isnan([ed50, lower, upper]).all()


def test_sample_sizes_use_the_pooled_sd_between_mice():
    folds = np.exp(np.log(2) * np.array([-1, 0, 1]))  # an SD of ln 2
    data = build_study([[arm, 100, 400, 1600 * fold] for arm in ("Vehicle", "A") for fold in folds])
    strata, _ = arms.find_strata(data.frame, None, None)
    table = planning.build_power_table(strata, compare(data), {}, [50], 0.9)
    rows = table[table["endpoint"] == "t_over_c"]
    assert list(rows["mice_per_arm"]) == [17, 23]  # Cohen's d = 1, at 80% and 90% power
    assert (
        rows["mice_per_arm"] < rows[["mice_per_arm_upper", "mice_per_arm_adjusted"]].min(axis=1)
    ).all()


def test_means_end_when_half_of_the_mice_have_left():
    rows = [["A", 100, 200, 300], ["A", 110, 220, None], ["A", 120, None, None]]
    means = data_plots.compute_means(build_study(rows).frame)
    assert means.to_numpy() == pytest.approx(np.array([[110, 10 / 3**0.5, 3], [210, 10, 2]]))


def test_hpd_intervals_match_known_densities():
    shares = (np.arange(4000) + 0.5) / 4000
    found = summarize_draws(stats.gamma(3).ppf(shares), 0.9)
    assert stats.gamma(3).pdf(found["lower"]) == pytest.approx(
        stats.gamma(3).pdf(found["upper"]), rel=0.02
    )
    found = summarize_draws(stats.beta(1, 13).ppf(shares), 0.9, is_probability=True)
    assert (found["lower"], found["upper"]) == (0, pytest.approx(1 - 0.1 ** (1 / 13), rel=0.01))


def test_the_vismodegib_slopes_are_the_published_ones(data):
    found = prepare(read_volumes(data / "xenograft" / "vismodegib.csv"))
    assert arms.find_common_day(found.frame) == 21
    table = compare(found).tables["arm_endpoints"]
    slopes = table.set_index("arm")["slope"][["dose_0.0", "dose_100"]]
    assert list(slopes) == pytest.approx([0.0367, -0.0857], abs=0.002)


def test_the_best_average_responses_are_the_published_ones(data):
    volumes = read_volumes(data / "xenograft" / "pdxe_breast.csv", columns={"subject": "model"})
    ours = compare(prepare(volumes)).tables["endpoints"].set_index("subject")
    ours = ours["best_average_after_day_10"].dropna()
    published = pd.read_csv(data / "xenograft" / "pdxe_breast_published.csv", index_col=0)
    assert len(ours) == 843
    np.testing.assert_allclose(ours, published["best.avg.response_published"][ours.index], atol=0.1)

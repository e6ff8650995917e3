"""`associate` and `regress`."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.glioblastoma.regression import EFFECTS, by_factor, simulate
from benchmarks.glioblastoma.survival import simulate_survival
from difftumor import InputError, load_result
from difftumor.core.arrays import are_equal
from difftumor.io.regression_tables import read_regression_table
from difftumor.models.regression import build_regression_problems
from difftumor.statistics.factors import build_predictors
from difftumor.statistics.validation import compute_concordance
from difftumor.studies.glioblastoma import run_glioblastoma_associate as associate
from difftumor.studies.glioblastoma import run_glioblastoma_regress as regress
from difftumor.studies.glioblastoma.example import simulate_tables

# All tables have 120 patients and at most 16 predictors, so they share one compiled sampler.
FEATURES, SURVIVAL = simulate_tables(0)


def test_tcga_reference_values(data):
    tables = associate(data / "glioblastoma" / "TCGA_GBM_radiomicFeatures.csv").tables
    sizes, tests = tables["volume_summary"].round(2), tables["associations"].round(4)
    assert sizes["region"].tolist() == ["ED", "ET", "NET", "TC", "WT"]
    assert sizes["mean"].tolist() == [62139.61, 29981.94, 15578.29, 45560.24, 107699.84]
    assert sizes["sd"].tolist() == [35360.39, 22104.20, 17475.42, 31424.16, 52700.74]
    assert tests["rho"].tolist() == [0.3407, 0.3744, 0.4584, 0.4768, 0.4659, 0.3826, 0.3638, 0.3432]
    assert tests["rho_all_columns"][:5].tolist() == [0.3445, 0.3746, 0.4584, 0.4768, 0.4669]


def test_the_low_grade_table_is_read_as_it_stands(data):
    table = data / "glioblastoma" / "TCGA_LGG_radiomicFeatures.csv"
    tests = associate(table).tables["associations"].set_index(["region", "group"])
    assert tests["rho"].notna().all()
    assert tests["n"]["ET"].tolist() == [65, 45]
    dataset = read_regression_table(table, join=table.with_name("tcga_survival.csv"))
    assert (len(dataset.outcome), dataset.covariates.shape[1]) == (65, 2)


def test_own_groups_give_the_multiple_correlation(cli, tmp_path):
    FEATURES.to_csv(tmp_path / "f.csv", index=False)
    options = "--group", "own=solidity_{region}", "--out", tmp_path / "out"
    assert cli("glioblastoma", "associate", tmp_path / "f.csv", *options).exit_code == 0
    rho = load_result(tmp_path / "out").tables["associations"]["rho"][0]
    assert rho == pytest.approx(abs(FEATURES["VOLUME_ED"].corr(FEATURES["SOLIDITY_ED"])))
    with pytest.raises(InputError, match="group 'own'"):
        associate(FEATURES, groups={"own": ["absent*"]})


def test_known_factors_are_found_and_noise_predicts_nothing():
    result = regress(simulate(1, patients=120), outcome="y", folds=3)
    table = by_factor(result)
    assert result.converged
    assert ((table["inclusion_probability"] > 0.9) == (EFFECTS != 0)).all()
    np.testing.assert_allclose(table["estimate"], EFFECTS, atol=0.25)
    noise = regress(simulate(2, 0 * EFFECTS, 120), outcome="y", folds=3)
    assert noise.tables["comparison"]["cv_r2"][0] < 0.01


def test_censored_survival_through_the_command(cli, tmp_path):
    FEATURES.to_csv(tmp_path / "f.csv", index=False)
    SURVIVAL.to_excel(tmp_path / "s.xlsx", index=False)
    options = "--join", tmp_path / "s.xlsx", "--folds", 2, "--out", tmp_path / "out"
    assert cli("glioblastoma", "regress", tmp_path / "f.csv", *options).exit_code == 0
    stored = load_result(tmp_path / "out")
    coefficients = stored.tables["coefficients"].set_index("predictor")
    assert coefficients["lower"]["age"] < -0.03 < coefficients["upper"]["age"]
    texture = coefficients.filter(like="GLCM", axis=0).iloc[0]
    assert texture["lower"] < -0.45 < texture["upper"]
    scores = stored.tables["comparison"].set_index("model")["cv_c_index"]
    assert scores["bayesian"] > scores["glm, covariates only"] > scores["intercept only"] == 0.5
    assert stored.run["max_r_hat"] <= 1.01


def test_nothing_is_learned_from_held_out_patients():
    data, training = read_regression_table(FEATURES, join=SURVIVAL), np.arange(120) < 90

    def build_problem(multiplier):
        scale = np.where(training, 1, multiplier)
        matrices = (scale[:, None] * frame.to_numpy() for frame in (data.covariates, data.features))
        predictors = build_predictors(*matrices, training, None)
        outcome, censored = scale * data.outcome.to_numpy(), data.censored ^ (scale < 0)
        (problem,) = build_regression_problems([predictors], outcome, censored)
        return (
            problem.observed,
            problem.priors,
            problem.noise,
            [x[training] for x in problem.design],
        )

    assert are_equal(build_problem(1), build_problem(-50))


def test_useless_factors_and_few_events_do_not_lower_concordance():
    result = regress(simulate_survival(0, effect=0, factor_count=14), folds=3)
    scores = result.tables["comparison"].set_index("model")
    assert result.converged
    assert scores["cv_c_index"]["bayesian"] > scores["cv_c_index"]["glm, covariates only"] - 0.005
    assert scores["cv_log_loss"]["bayesian"] < scores["cv_log_loss"]["intercept only"]
    assert result.tables["coefficients"].query("inclusion_probability > 0.5")[
        "predictor"
    ].tolist() == ["age"]


def test_row_order_letter_case_and_status_words_do_not_matter():
    words = SURVIVAL["event"].map({1: "Dead", 0: "Alive"})
    typed = SURVIVAL.assign(patient=SURVIVAL["patient"].str.upper(), event=words)[::-1]
    clean, other = (
        read_regression_table(FEATURES, join=SURVIVAL),
        read_regression_table(FEATURES[::-1], join=typed),
    )
    pd.testing.assert_series_equal(clean.outcome, other.outcome)
    pd.testing.assert_frame_equal(clean.features, other.features)
    assert clean.censored.tolist() == other.censored.tolist() == list(SURVIVAL["event"] == 0)


def test_the_eventual_volume_is_not_predicted_from_itself_or_from_survival():
    volume = FEATURES["VOLUME_ED"] + FEATURES["VOLUME_ET"]
    rows = {"case": FEATURES["ID"], "eventual_volume": volume, "upper": 1.1 * volume}
    extent = pd.concat(pd.DataFrame(rows | {"region": region}) for region in ("WT", "TC"))
    table = FEATURES.assign(energy=volume**2).join(SURVIVAL.drop(columns="patient"))
    data = read_regression_table(table, join=extent)
    assert data.name == "eventual_volume"
    assert set(data.left_out["column"]) == {
        "VOLUME_ED",
        "VOLUME_ET",
        "energy",
        "survival_days",
        "event",
    }
    assert "upper" not in data.features
    assert list(read_regression_table(table, join=extent, predictors=["energy"]).features) == [
        "energy"
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "--outcome"),
        ({"outcome": "absent"}, "called 'absent'"),
        ({"join": SURVIVAL[:15]}, "needs a continuous outcome for 20"),
        ({"join": SURVIVAL.assign(patient="x" + SURVIVAL["patient"])}, "share no patient"),
        ({"join": SURVIVAL.assign(event=SURVIVAL["event"] + 1)}, "is no status"),
        ({"join": SURVIVAL.rename(columns={"event": "censored"})}, "--event"),
        ({"join": SURVIVAL.assign(survival_days=-1)}, "negative time"),
        ({"join": SURVIVAL, "exclude": ["typo*"]}, "typo"),
    ],
)
def test_refusals_name_the_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        regress(FEATURES, **options)


def test_concordance_counts_comparable_pairs():
    times, censored = np.array([1, 2, 3, 4.0]), np.array([False, True, False, False])
    assert compute_concordance(times, censored, np.array([2, 1, 3, 3]), np.zeros(4)) == 2.5 / 4


def test_lone_columns_keep_their_unit_and_a_rare_category_converges():
    first, second, noise = np.random.default_rng(0).standard_normal((3, 120))
    columns = {"a": 50 * first, "b": second, "sex": ["m"] + ["f"] * 119}
    result = regress(pd.DataFrame(columns | {"y": first + noise / 2}), outcome="y", folds=2)
    best = result.tables["coefficients"].iloc[0]
    assert result.converged
    assert (best["predictor"], best["estimate"]) == ("a", pytest.approx(1 / 50, rel=0.15))


def test_an_exact_fit_and_a_category_without_events_converge():
    age, sex, feature, noise = np.random.default_rng(0).standard_normal((4, 120))
    table = pd.DataFrame({"age": age, "sex": np.where(sex > 0, "m", "f"), "feature": feature})
    exact = regress(table.assign(y=1e6 + age + feature), outcome="y", folds=2)
    assert exact.converged
    assert exact.tables["comparison"]["cv_r2"][0] > 0.999
    time, limit = np.exp(age + noise), np.where(sex > 0, 2.0, 0.5)
    table = table.assign(time=np.minimum(time, limit), event=1 * ((time < limit) & (sex > 0)))
    assert regress(table, folds=2).converged

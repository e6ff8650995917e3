import numpy as np
import pandas as pd
import pytest
from scipy import stats

from difftumor import InputError, Problem, importance_sampling, load_result
from difftumor.models.removal import Overdispersed, predict_remainder, removal_problem
from difftumor.studies.glioblastoma import run_glioblastoma_extent as extent
from difftumor.studies.glioblastoma.example import simulate_case

COUNTS = np.array([310, 820, 1150, 1020, 700, 420, 190, 90, 30])


def from_counts(**series):
    rows = [(name, *step) for name, counts in series.items() for step in enumerate(counts)]
    return extent(counts=pd.DataFrame(rows, columns=["subject", "step", "count"]))


def test_the_poisson_limit_matches_quadrature():
    counts = np.array([21, 9, 5, 2, 1])
    base = removal_problem(counts, constant=True)
    priors = {"total": base.priors["total"], "trend": 0.0, "bend": 0.0}
    problem = Problem(base.model, base.design, base.observed, Overdispersed(1e-5, 0.0), priors)
    draws, none_missed = predict_remainder(importance_sampling(problem, starts=0))
    # Given q, the total is Gamma and the remainder negative binomial.
    q, seen = np.linspace(1e-4, 1 - 1e-4, 2000), counts.sum()
    rate = 0.5 / seen + 1 - (1 - q) ** 5
    weight = q**seen * (1 - q) ** (counts @ np.arange(5)) / rate ** (seen + 1)
    law = stats.nbinom(seen + 1, rate / (rate + (1 - q) ** 5))
    assert none_missed == pytest.approx(np.average(law.pmf(0), weights=weight), abs=0.015)
    assert draws.mean() == pytest.approx(np.average(law.mean(), weights=weight), rel=0.06)


def test_the_unit_does_not_matter_and_hidden_steps_do_not_leak():
    other = np.concatenate([COUNTS[:6], [400, 300, 200]])
    table = from_counts(a=COUNTS, b=1000 * COUNTS, c=other).tables["extent"].set_index("case")
    unseen = table["upper"] - table["visible_volume"]
    assert unseen["b"] / 1000 == pytest.approx(unseen["a"], rel=0.5)
    assert table["backtest_predicted"]["a"] == table["backtest_predicted"]["c"]
    assert table["backtest_visible"]["a"] == COUNTS[:6].sum()
    assert table["backtest_covered"]["a"]
    assert table["backtest_error"]["a"] < table["backtest_visible_error"]["a"]
    assert table["p_none_missed"]["c"] < table["p_none_missed"]["a"]


def test_masks_with_an_empty_region_and_a_bad_case(tmp_path):
    mask = simulate_case(1)["seg"]
    mask[mask == 4] = 1
    result = extent({"low grade": {"mask": mask}, "blank": {"mask": 0 * mask}}, spacing=2)
    stored = load_result(result.save(tmp_path / "out"))
    table = stored.tables["extent"].set_index("region")
    assert table["visible_volume"]["WT"] == 8 * np.sum(mask > 0)
    assert table["note"]["ET"] == "is empty"
    assert table.drop("ET").eval("visible_volume <= lower <= eventual_volume <= upper").all()
    assert stored.posterior["posterior"]["eventual_volume"].sizes["fit"] == 4
    assert "blank was left out" in result.cautions[0]


def test_too_few_steps_are_refused():
    with pytest.raises(InputError, match="no region with 3 steps"):
        from_counts(a=[5, 2])


@pytest.mark.parametrize(("radius", "margin"), [(26, 9), (9, 3), (20, 0)])
def test_complete_ball_has_no_unseen_extent(radius, margin):
    side = 2 * (radius + margin) + 1
    ball = np.linalg.norm(np.indices((side,) * 3) - side // 2, axis=0) <= radius
    row = extent({"mask": ball}, spacing=1).tables["extent"].iloc[0]
    assert row["eventual_volume"] == pytest.approx(ball.sum(), rel=0.01)
    assert row["p_none_missed"] > 0.8


def test_ball_cut_by_the_image_border_is_extrapolated_with_a_warning():
    ball = np.linalg.norm(np.indices((31, 31, 31)) - 15, axis=0) <= 20
    result = extent({"mask": ball}, spacing=1)
    assert result.tables["extent"]["p_none_missed"][0] < 0.1
    assert "cuts off WT" in result.cautions[-1]

import numpy as np
import pytest
from scipy import stats

import difftumor as dt
from tests.toys import DAYS, Line, exact_line, line_problem


def gaussian(problem, seed, width=1.0):
    """Exact marginal posteriors, with their SDs multiplied by `width`."""
    mean, sd, _ = exact_line(DAYS, problem.observed)
    draws = np.random.default_rng(seed).normal(mean, width * sd, (1, 1000, 2))
    return dt.Fit.from_draws(problem, "exact", {"level": draws[..., 0], "slope": draws[..., 1]})


def test_calibration_passes_exact_posteriors_and_exposes_narrow_ones():
    sound, narrow = (
        dt.simulation_based_calibration(
            line_problem(), lambda p, seed, w=width: gaussian(p, seed, w), datasets=300
        ).table
        for width in (1.0, 0.5)
    )
    assert sound["coverage"].between(0.85, 0.95).all()
    assert sound["p_value"].min() > 0.01
    assert narrow["coverage"].max() < 0.7
    assert narrow["p_value"].max() < 0.001


def test_the_prior_predictive_has_the_exact_spread():
    table = dt.prior_predictive(line_problem(), draws=20_000)
    exact = stats.norm(0, np.sqrt(4 + 4 * DAYS**2 + 0.4**2))
    np.testing.assert_allclose(table["upper"], exact.ppf(0.95), rtol=0.04)
    np.testing.assert_allclose(table["quantile"], exact.cdf(table["observed"]), atol=0.015)


def test_the_posterior_predictive_marks_an_outlier_and_leaves_out_what_is_missing():
    observed = np.array(line_problem().observed)
    observed[[2, 4]] += np.nan, 2.5
    table = dt.posterior_predictive(dt.importance_sampling(line_problem().observing(observed)))
    assert 2 not in table.index
    assert list(table.index[table["quantile"] > 0.995]) == [4]


def test_leave_one_out_matches_exact_refits_and_prefers_the_right_model():
    problem = line_problem()
    observed = np.asarray(problem.observed)
    whole = exact_line(DAYS, observed)[2]
    exact = sum(whole - exact_line(np.delete(DAYS, i), np.delete(observed, i))[2] for i in range(8))
    flat = dt.Problem(Line(), DAYS, observed, problem.noise, {"slope": 0.3})
    fits = [dt.importance_sampling(each) for each in (flat, problem)]
    assert dt.leave_one_out(fits[1]).elpd == pytest.approx(exact, abs=0.2)
    assert list(dt.compare(fits).index) == ["Line (2)", "Line (1)"]


def test_a_fit_without_draws_gives_no_predictive_interval():
    fit = dt.Fit(line_problem(), "a guess", {"level": np.ones(()), "slope": np.ones(())})
    with pytest.raises(dt.InputError, match="needs draws"):
        dt.posterior_predictive(fit)

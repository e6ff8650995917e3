"""`then`, `update` and `start=` check their arguments, and keep all data and noise."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import difftumor as dt
from tests.toys import DAYS, Line, exact_line, line_problem

LATER = line_problem(1, DAYS + 0.5)
AT = {"level": 1.0, "slope": 0.5}


@pytest.fixture(scope="module")
def first_fit():
    return dt.importance_sampling(line_problem())


def test_an_update_of_maximum_likelihood_is_the_posterior_under_the_prior():
    priors = {"level": 1.0, "slope": dist.Normal(0.0, 0.02)}
    problem = dt.Problem(Line(), DAYS, 1 + 0.5 * DAYS, dt.noise.Normal(0.4), priors)
    fit = dt.update(dt.maximum_likelihood(problem), np.array([8.0]), [5.0])
    data_precision = (DAYS @ DAYS + 64) / 0.16
    assert fit.converged
    assert fit.estimate["slope"] == pytest.approx(
        0.5 * data_precision / (data_precision + 2500), abs=0.003
    )


def test_checks_and_the_export_cover_all_data_sets(first_fit):
    fit = dt.update(first_fit, LATER.design, LATER.observed)
    expected = np.r_[first_fit.problem.observed, LATER.observed]
    exported = fit.to_arviz()["observed_data"]
    np.testing.assert_array_equal(np.r_[exported["observed_1"], exported["observed"]], expected)
    for table in (dt.posterior_predictive(fit), dt.prior_predictive(fit.problem)):
        np.testing.assert_array_equal(table["observed"], expected)
    days = np.r_[DAYS, DAYS + 0.5]
    log_evidence = exact_line(days, expected)[2]
    exact = [
        log_evidence - exact_line(np.delete(days, i), np.delete(expected, i))[2] for i in range(16)
    ]
    np.testing.assert_allclose(dt.leave_one_out(fit).elpd_i, exact, atol=0.15)


def test_each_data_set_keeps_its_noise():
    absolute = dt.noise.Normal(dist.Uniform(1.0, 50.0))
    relative = dt.noise.LogNormal(dist.Uniform(0.01, 0.1))
    observed = 1.1 + 0.5 * DAYS
    problem = dt.Problem(Line(), DAYS, observed, absolute).then(DAYS, observed, relative)
    problem = problem.then(DAYS, observed).then(DAYS, observed, absolute)
    assert problem.names == ("level", "slope", "noise_sd", "noise_sd_2")
    expected = stats.norm(1 + 0.5 * DAYS, 3).logpdf(observed).sum()
    expected += stats.lognorm(0.05, scale=1 + 0.5 * DAYS).logpdf(observed).sum()
    params = AT | {"noise_sd": 3.0, "noise_sd_2": 0.05}
    assert problem.log_likelihood(params) == pytest.approx(2 * expected)


def test_an_update_estimates_the_noise_of_the_new_data_alone(first_fit):
    days = np.linspace(0, 7, 200)
    observed = 1 + 0.5 * days + np.random.default_rng(0).normal(0, 3, 200)
    fit = dt.update(first_fit, days, observed, dt.noise.Normal(dist.HalfNormal(5.0)))
    assert fit.converged
    assert fit.estimate["noise_sd_2"] == pytest.approx(np.std(observed - 1 - 0.5 * days), rel=0.03)


def test_noise_for_each_measurement_is_not_applied_to_another_design():
    noise = dt.noise.Normal(np.linspace(0.1, 1, 8))
    fit = dt.Fit(dt.Problem(Line(), DAYS, DAYS, noise), "given", AT)
    assert fit.predict(DAYS.copy(), noise=True).shape == (1, 8)
    assert fit.problem.then(DAYS, DAYS).observation_count == 16
    for days in (DAYS + 10, np.array([10.0])):
        with pytest.raises(dt.InputError, match="does not apply"):
            fit.predict(days, noise=True)
        with pytest.raises(dt.InputError, match="does not apply"):
            fit.problem.then(days, days)


def test_smc_rejects_a_start_from_other_data_or_priors(first_fit):
    first = first_fit.problem
    other_priors = dt.Problem(Line(), DAYS, first.observed, first.noise, {"level": dist.Normal()})
    for earlier in (line_problem(2), other_priors, first.then(DAYS, DAYS)):
        with pytest.raises(dt.InputError, match="no fit to this problem's earlier data"):
            dt.smc(earlier.then(DAYS, DAYS), start=first_fit)


@pytest.mark.parametrize("method", [dt.maximum_a_posteriori, dt.importance_sampling, dt.abc_smc])
def test_an_unusable_start_is_named(method, first_fit):
    observed, noise = first_fit.problem.observed, first_fit.problem.noise
    estimated_noise = dt.Problem(Line(), DAYS, observed, dt.noise.Normal(dist.HalfNormal()))
    disjoint = dt.Problem(Line(), DAYS, observed, noise, {"slope": dist.Uniform(5.0, 6.0)})
    with pytest.raises(dt.InputError, match="start has no parameter noise_sd"):
        method(estimated_noise, start=first_fit)
    with pytest.raises(dt.InputError, match="slope in start are outside"):
        method(disjoint, start=first_fit)
    with pytest.raises(dt.InputError, match="must be a Fit"):
        method(disjoint, start=AT)

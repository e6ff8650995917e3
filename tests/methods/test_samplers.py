import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy import stats

import difftumor as dt
from difftumor.methods.importance import reweigh
from difftumor.methods.selection import aic, bic
from tests.toys import DAYS, Line, exact_line, exact_rates, line_problem, rates_problem

SAMPLERS = [dt.nuts, dt.hmc, dt.smc, dt.importance_sampling, dt.maximum_a_posteriori]


def assert_is_line_posterior(fit, days, observed):
    mean, sd, _ = exact_line(days, observed)
    summary = fit.summary()
    np.testing.assert_array_less(abs(summary["estimate"] - mean), 0.15 * sd)
    np.testing.assert_allclose(summary["sd"], sd, rtol=0.1)


@pytest.mark.parametrize("method", SAMPLERS)
def test_draws_follow_a_skewed_and_bounded_posterior(method):
    fit = method(rates_problem())
    functions, log_evidence = exact_rates()
    assert fit.converged
    for name, cdf in functions.items():
        assert stats.kstest(fit.samples[name], cdf).statistic < 0.05
    if fit.log_evidence is not None:
        assert abs(fit.log_evidence - log_evidence) < 4 * fit.log_evidence_se + 0.002


@pytest.mark.parametrize("method", [dt.smc, dt.importance_sampling])
def test_the_evidence_has_an_honest_standard_error(method):
    problem = line_problem()
    fits = [method(problem, seed=seed, evidence_se=0.1) for seed in range(12)]
    exact = exact_line(DAYS, problem.observed)[2]
    scores = np.array([(fit.log_evidence - exact) / fit.log_evidence_se for fit in fits])
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.8
    assert_is_line_posterior(fits[0], DAYS, problem.observed)


def test_updates_equal_a_fit_to_all_data():
    first, later = line_problem(0), line_problem(1, DAYS - 0.5)
    days, observed = np.r_[DAYS, DAYS - 0.5], np.r_[first.observed, later.observed]
    start = dt.smc(first)
    updated = dt.update(start, later.design, later.observed)
    reweighed, _ = reweigh(start, updated.problem, start.predict(later.design))
    assert updated.log_evidence == pytest.approx(exact_line(days, observed)[2], abs=0.15)
    for fit in (updated, reweighed):
        assert fit.converged
        assert_is_line_posterior(fit, days, observed)


def test_reweighing_by_surprising_data_fails():
    start = dt.importance_sampling(line_problem())
    joint = start.problem.then(DAYS, 3 + 0.5 * DAYS)
    assert "independent ones" in reweigh(start, joint, start.predict())[0].failures[0]


class Mirrored(dt.Model):
    parameters = {"x": dt.Parameter(dist.Normal(0.0, 3.0))}

    def __call__(self, params, limit):
        return jnp.where(params["x"] < limit, params["x"] ** 2, jnp.nan)


def test_smc_finds_both_peaks_and_nuts_admits_that_it_cannot():
    problem = dt.Problem(Mirrored(), np.asarray(np.inf), 9.0, dt.noise.Normal(sd=0.5))
    both = dt.smc(problem)
    assert np.mean(both.samples["x"] > 0) == pytest.approx(0.5, abs=0.08)
    stuck = dt.nuts(problem, start=both, chains=8, warmup=100, draws=100, max_draws=200)
    assert "R-hat" in stuck.failures[0]
    assert repr(stuck).startswith("NOT CONVERGED")
    brief = dt.nuts(problem, start=both, chains=8, warmup=100, draws=100, retune=False)
    assert not brief.converged and len(brief.samples["x"]) <= 8 * 300


@pytest.mark.parametrize("method", [dt.maximum_a_posteriori, dt.gauss_newton])
@pytest.mark.parametrize(("prior_mean", "rivalled"), [(0.0, True), (-8.0, False)])
def test_an_optimiser_admits_a_second_peak_unless_it_is_minor(method, prior_mean, rivalled):
    priors = {"x": dist.Normal(prior_mean, 3.0)}
    problem = dt.Problem(Mirrored(), np.asarray(np.inf), 9.0, dt.noise.Normal(sd=0.5), priors)
    start = dt.Fit.from_draws(problem, "guess", {"x": np.array([[-2.0, 2.0]])})
    fit = method(problem, start=start)
    assert ["second peak" in failure for failure in fit.failures] == [True] * rivalled


def test_fits_whose_earlier_data_differ_are_not_compared():
    problems = [line_problem(seed).then(DAYS, DAYS) for seed in (0, 1)]
    with pytest.raises(dt.InputError, match="different data"):
        dt.plausibilities([dt.Fit(problem, "any", {}, log_evidence=0.0) for problem in problems])


def test_failed_solves_are_counted_and_leave_the_evidence_finite():
    whole, half = (
        dt.smc(dt.Problem(Mirrored(), np.asarray(limit), 9.0, dt.noise.Normal(sd=0.5)))
        for limit in (np.inf, 0.0)
    )
    assert half.log_evidence == pytest.approx(whole.log_evidence - np.log(2), abs=0.2)
    assert half.diagnostics["failed_solves"] > 0
    assert "solves failed" in half.failures[0]


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_maximum_likelihood_is_least_squares(optimizer):
    problem = line_problem()
    fit = dt.maximum_likelihood(problem, optimizer=optimizer, max_steps=5000)
    (slope, level), covariance = np.polyfit(DAYS, problem.observed, 1, cov="unscaled")
    assert fit.converged
    assert [fit.estimate["level"], fit.estimate["slope"]] == pytest.approx([level, slope], abs=5e-3)
    np.testing.assert_allclose(fit.summary()["sd"], 0.4 * np.diag(covariance)[::-1] ** 0.5, 0.05)


def test_map_is_the_peak_of_the_parameters_even_on_a_bound():
    estimate = dt.maximum_a_posteriori(rates_problem(), intervals=False).estimate
    assert [estimate["skewed"], estimate["bounded"]] == pytest.approx([0.75, 3.0], abs=1e-3)


def test_weights_follow_their_definitions():
    full = line_problem()
    nested = dt.Problem(Line(), DAYS, full.observed, full.noise, {"level": 1.0})
    optima = [dt.maximum_likelihood(problem, intervals=False) for problem in (full, nested)]
    fitted = np.polyval(np.polyfit(DAYS, full.observed, 1), DAYS)
    deviance = -2 * stats.norm(fitted, 0.4).logpdf(full.observed).sum()
    assert aic(optima[0]) == pytest.approx(deviance + 4)
    assert bic(optima[0]) == pytest.approx(deviance + 2 * np.log(8))
    for weights, criterion in ((dt.aic_weights, aic), (dt.bic_weights, bic)):
        odds = np.exp((criterion(optima[1]) - criterion(optima[0])) / 2)
        assert weights(optima) == pytest.approx([odds / (1 + odds), 1 / (1 + odds)])

    # Savage and Dickey: the Bayes factor is the posterior over the prior density at the null.
    mean, sd, _ = exact_line(DAYS, full.observed)
    factor = stats.norm(mean[0], sd[0]).pdf(1) / stats.norm(0, 2).pdf(1)
    posteriors = [dt.importance_sampling(problem) for problem in (full, nested)]
    assert dt.plausibilities(posteriors)[1] == pytest.approx(factor / (1 + factor), abs=0.005)
    with pytest.raises(dt.InputError, match="different data"):
        dt.plausibilities([posteriors[0], dt.importance_sampling(line_problem(1))])

"""Units, precision, and vague or extreme priors do not change an answer."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import difftumor as dt
from tests.toys import DAYS, Line, exact_line, line_problem

OBSERVED = np.asarray(line_problem().observed)
METHODS = {
    "MAP": dt.maximum_a_posteriori,
    "maximum likelihood": dt.maximum_likelihood,
    "Gauss–Newton": dt.gauss_newton,
    "importance": dt.importance_sampling,
    "SMC": dt.smc,
    "NUTS": dt.nuts,
}


def build_line_problem(unit=1.0, level_prior=None):
    normal = dist.Normal(np.asarray(0.0), np.asarray(2.0 * unit))
    priors = {"level": level_prior or normal, "slope": normal}
    return dt.Problem(
        Line(), DAYS, unit * OBSERVED, dt.noise.Normal(np.asarray(0.4 * unit)), priors
    )


@pytest.mark.parametrize("name", [*METHODS, "ABC-SMC", "ABC-BCD"])
def test_a_change_of_units_rescales_the_answer(name):
    method = (
        METHODS.get(name)
        or {
            "ABC-SMC": functools.partial(dt.abc_smc, particles=300, min_acceptance=0.1),
            "ABC-BCD": functools.partial(dt.abc_bcd, particles=500),
        }[name]
    )
    expected, sd = method(build_line_problem()), exact_line(DAYS, OBSERVED)[1]
    for unit in (1e-8, 1e9):
        fit = method(build_line_problem(unit))
        assert fit.failures == expected.failures
        for column in ("estimate", "sd"):
            difference = fit.summary()[column] / unit - expected.summary()[column]
            assert not np.any(abs(difference) > 0.15 * sd)
        if fit.log_evidence is not None:
            shifted = fit.log_evidence + len(DAYS) * np.log(unit)
            assert shifted == pytest.approx(expected.log_evidence, abs=1e-6)


def integrate_level(log_prior, levels):
    """The level's posterior mean and SD, and the log evidence, with the slope marginalised."""
    covariance = 4 * np.outer(DAYS, DAYS) + 0.16 * np.eye(len(DAYS))
    log_terms = stats.multivariate_normal(cov=covariance).logpdf(OBSERVED - levels[:, None])
    log_terms += log_prior(levels)
    weights = special.softmax(log_terms)
    mean = weights @ levels
    log_evidence = special.logsumexp(log_terms) + np.log(levels[1] - levels[0])
    return mean, np.sqrt(weights @ (levels - mean) ** 2), log_evidence


def assert_matches_quadrature(fit, log_prior, levels):
    mean, sd, log_evidence = integrate_level(log_prior, levels)
    assert fit.failures == ()
    assert fit.samples["level"].mean() == pytest.approx(mean, abs=0.2 * sd)
    assert fit.samples["level"].std() == pytest.approx(sd, rel=0.15)
    if fit.log_evidence is not None:
        assert abs(fit.log_evidence - log_evidence) < 4 * fit.log_evidence_se + 0.01


@pytest.mark.parametrize("name", METHODS)
def test_a_vague_prior_gives_the_exact_posterior(name):
    prior = dist.Normal(np.asarray(0.0), np.asarray(1e8))
    fit = METHODS[name](build_line_problem(level_prior=prior))
    assert_matches_quadrature(fit, stats.norm(0, 1e8).logpdf, np.linspace(-2, 4, 2001))


def test_maximum_likelihood_ignores_a_prior_on_another_scale():
    problem = dt.Problem(Line(), DAYS, 1e6 * OBSERVED, dt.noise.Normal(np.asarray(4e5)))
    estimate = dt.maximum_likelihood(problem, intervals=False).estimate
    expected = 1e6 * np.polyfit(DAYS, OBSERVED, 1)
    assert [estimate["slope"], estimate["level"]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore:level is piled")
@pytest.mark.parametrize(("mean", "low", "high"), [(-50.0, 0, np.inf), (60.0, 0.5, 1.0)])
def test_a_far_truncated_prior_gives_the_exact_posterior(mean, low, high):
    prior = dist.TruncatedNormal(mean, 1.0, low=low, high=high)
    reference = stats.truncnorm(low - mean, high - mean, mean)
    edges = np.linspace(low, min(high, 1), 20001)
    fit = dt.smc(build_line_problem(level_prior=prior), starts=0)
    assert_matches_quadrature(fit, reference.logpdf, (edges[1:] + edges[:-1]) / 2)


def test_a_prior_beyond_the_float_range_gives_the_evidence_or_is_named():
    noise = dt.noise.Normal(sd=dist.InverseGamma(0.001, 0.001))
    fit = dt.smc(dt.Problem(Line(), DAYS, OBSERVED, noise, {"level": 1, "slope": 0.5}), starts=0)
    log_sds = np.linspace(-8, 12, 2001)
    log_terms = stats.norm.logpdf((OBSERVED - 1 - DAYS / 2)[:, None], 0, np.exp(log_sds)).sum(0)
    log_terms += stats.invgamma.logpdf(np.exp(log_sds), 0.001, scale=0.001) + log_sds
    assert fit.converged
    assert (
        abs(fit.log_evidence - special.logsumexp(log_terms) - np.log(0.01))
        < 4 * fit.log_evidence_se
    )

    priors = {"level": dist.Gamma(0.001, 0.001), "slope": 0.7}
    with pytest.raises(dt.InputError, match="prior of level cannot be sampled"):
        dt.importance_sampling(dt.Problem(Line(), DAYS, 0.7 * DAYS, dt.noise.Normal(1.0), priors))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (dist.Uniform(0.5, 0.1), "lower bound 0.5"),
        (dist.Uniform(0.5, 0.5), "lower bound 0.5"),
        (dist.TruncatedNormal(0.0, 1.0, low=2.0, high=1.0), "lower bound 2.0"),
        (dist.Uniform(0.0, np.inf), "infinite bound"),
        (np.nan, "NaN"),
    ],
)
def test_an_invalid_prior_is_named(prior, message):
    with pytest.raises(dt.InputError, match=f"of level .*{message}"):
        build_line_problem(level_prior=prior)


def test_an_improper_prior_needs_a_start_and_has_no_evidence():
    problem = build_line_problem(level_prior=dist.ImproperUniform(dist.constraints.real, (), ()))
    for method in (dt.smc, dt.morris, dt.prior_predictive):
        with pytest.raises(dt.InputError, match="prior of level is improper"):
            method(problem)
    fit = dt.importance_sampling(problem, start=dt.importance_sampling(build_line_problem()))
    assert fit.log_evidence is None
    assert_matches_quadrature(fit, np.zeros_like, np.linspace(-2, 4, 2001))


def test_a_posterior_piled_at_a_bound_says_so_and_no_other_does():
    def fit_between(low, high):
        prior = dist.Uniform(np.asarray(low), np.asarray(high))
        return dt.importance_sampling(build_line_problem(level_prior=prior), starts=0)

    with pytest.warns(UserWarning, match="level is piled at the upper bound of its prior, 0.2"):
        piled = fit_between(-5.0, 0.2)
    assert piled.converged
    assert "WARNING: level is piled" in repr(piled)
    for low, high in [(0.0, 1000.0), (1.0, 1.1), (-5.0, 1.7)]:
        assert fit_between(low, high).warnings == ()


def test_nuts_adapts_to_many_parameters_with_unequal_scales():
    class Identity(dt.Model):
        parameters = {"x": dt.Parameter(dist.Normal(np.zeros(60), np.logspace(1, 4, 60)))}

        def __call__(self, params, design):
            return params["x"]

    fit = dt.nuts(dt.Problem(Identity(), None, np.ones(60), dt.noise.Normal(1.0)))
    assert fit.converged
    np.testing.assert_allclose(fit.summary()["sd"], 1, rtol=0.15)


def test_a_fit_without_configure_is_float64():
    program = """
import jax.numpy as jnp, numpyro.distributions as dist, difftumor as dt
from tests.toys import Line
days = jnp.arange(1.0, 9.0)
problem = dt.Problem(Line(), days, 0.25 * days, dt.noise.Normal(1e-9), {"level": 0})
slope = dt.maximum_likelihood(problem, intervals=False).estimate["slope"]
assert abs(slope - 0.25) < 1e-10, slope
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_a_loss_of_precision_is_named():
    with jax.enable_x64(False):
        problem = dt.Problem(Line(), DAYS, jnp.asarray(OBSERVED), dt.noise.Normal(0.4))
        with pytest.raises(dt.InputError, match="configure"):
            dt.maximum_likelihood(problem)
    with pytest.raises(dt.InputError, match=r"float32 data.*configure"):
        dt.maximum_likelihood(problem)

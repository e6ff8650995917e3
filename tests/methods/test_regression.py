"""Canonical correlation, factors, the GLM and the spike-and-slab sampler."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats
from sklearn.cross_decomposition import CCA
from sklearn.decomposition import FactorAnalysis

from difftumor import InputError, Problem, smc
from difftumor.core.noise import Censored
from difftumor.methods.spike_slab import sample_regressions, spike_and_slab
from difftumor.models.regression import FactorRegression, PredictorMoments, RegressionNoise
from difftumor.models.removal import removal_problem
from difftumor.statistics import glm
from difftumor.statistics.canonical import canonical_correlation
from difftumor.statistics.factors import Scaling, fit_factors


def test_canonical_correlation_matches_peers_and_ignores_rounding():
    first, second = np.random.default_rng(0).standard_normal((2, 60, 3))
    second[:, 0] += first[:, 1] / 2
    simple = canonical_correlation(first[:, 1:2], second[:, :1])
    assert (simple.rho, simple.p) == pytest.approx(tuple(stats.pearsonr(first[:, 1], second[:, 0])))
    left, right = CCA(1, tol=1e-12).fit_transform(first, second)
    whole = canonical_correlation(first, second)
    assert whole.rho == pytest.approx(np.corrcoef(left.ravel(), right.ravel())[0, 1])
    shares = np.column_stack([second, 100 - second.sum(1)]).round(4)
    assert canonical_correlation(first, shares) == pytest.approx(whole, rel=1e-2)
    assert np.isnan(canonical_correlation(first[:5], second[:5]).rho)


def test_wilks_test_is_uniform_without_association():
    noise = np.random.default_rng(0).standard_normal((300, 20, 7))
    values = [canonical_correlation(own[:, :3], own[:, 3:]).p for own in noise]
    assert stats.kstest(values, "uniform").pvalue > 0.01


def test_factors_match_a_peer_and_survive_missing_values():
    rng, loadings = np.random.default_rng(0), np.array([0.9, 0.8, -0.7, 0.75])
    truth = rng.standard_normal((600, 2))
    raw = np.kron(truth, loadings) + np.tile(np.sqrt(1 - loadings**2), 2) * rng.normal(
        size=(600, 8)
    )
    z = Scaling.fit(raw)(raw)
    factors = fit_factors(z)
    assert len(set(factors.group[:4])) == len(set(factors.group[4:])) == 1 == factors.group.max()
    peer = FactorAnalysis(1, tol=1e-6).fit(z[:, :4]).components_[0]
    np.testing.assert_allclose(abs(factors.loading[:4]), abs(peer), atol=0.01)
    z[rng.random(z.shape) < 0.2] = z[0] = np.nan
    gapped = fit_factors(z)
    np.testing.assert_allclose(abs(gapped.loading), abs(factors.loading), atol=0.06)
    mean, variance = gapped.compute_scores(z)
    assert (mean[0].tolist(), variance[0].tolist()) == ([0, 0], [1, 1])


def test_censored_glm_matches_scipy_and_selects_the_true_column():
    rng = np.random.default_rng(0)
    predictors = rng.standard_normal((150, 30))
    outcome = predictors[:, 7] + rng.normal(0, 0.5, 150)
    outcome, censored = np.minimum(outcome, 0.5), outcome > 0.5
    null = glm.fit_glm(predictors, outcome, censored, [])
    peer = stats.norm.fit(stats.CensoredData.right_censored(outcome, censored))
    assert (null.coefficients[0], null.sd) == pytest.approx(peer, abs=1e-3)
    fit = glm.select_forward(predictors, outcome, censored, [])
    assert fit.columns == [7]
    assert fit.coefficients[1] == pytest.approx(1, abs=0.15)


def build_problem(is_censored, variance):
    """One covariate, three factors of which two correlate, padding, and four held-out subjects."""
    rng, rows, columns = np.random.default_rng(1), np.arange(24), np.arange(5)
    mean = rng.standard_normal((24, 5)) * (columns < 4)
    mean[:, 2] = 0.8 * mean[:, 1] + 0.6 * mean[:, 2]
    outcome = 0.4 * mean[:, 0] + 0.4 * mean[:, 1] + rng.standard_normal(24)
    design = PredictorMoments(mean, variance * np.outer(rows % 2, columns < 2))
    limits = np.where(is_censored & (rows % 3 == 0), outcome, np.inf)
    noise = Censored(RegressionNoise(dist.LogNormal(0.0, 0.3)), upper=limits)
    priors = {"intercept": dist.Normal(0.2, 0.3), "covariate_scale": dist.LogNormal(-1.0, 0.7)}
    model = FactorRegression(columns == 0, (columns > 0) & (columns < 4))
    return Problem(model, design, np.where(rows < 20, outcome, np.nan), noise, priors)


def compute_statistics(draws):
    included = draws["threshold"][:, 1:4] < draws["inclusion_rate"][:, None]
    factors = included * draws["slab"][:, 1:4] * draws["factor_scale"][:, None]
    coefficients = np.column_stack([draws["slab"][:, 0] * draws["covariate_scale"], factors])
    scalars = [draws[name] for name in ("intercept", "noise_sd", "inclusion_rate")]
    scales = np.log([draws["covariate_scale"], draws["factor_scale"]]).T / 2
    return np.column_stack([coefficients, included, *scalars, scales])


def integrate_over_prior(problem, count=200_000):
    """The posterior means of `compute_statistics`, from prior draws weighted in NumPy."""
    rng = np.random.default_rng(0)
    draws = {
        "intercept": rng.normal(0.2, 0.3, count),
        "noise_sd": rng.lognormal(0, 0.3, count),
        "covariate_scale": rng.lognormal(-1, 0.7, count),
        "factor_scale": rng.lognormal(np.log(0.25), 0.7, count),
        "inclusion_rate": rng.beta(0.5, np.sqrt(3), count),
        "slab": rng.standard_t(3, (count, 4)),
        "threshold": rng.random((count, 4)),
    }
    values, (mean, variance) = compute_statistics(draws), (x[:20, :4] for x in problem.design)
    sd = np.sqrt(draws["noise_sd"] ** 2 + variance @ values[:, :4].T ** 2)
    z = (np.array(problem.observed)[:20, None] - draws["intercept"] - mean @ values[:, :4].T) / sd
    censored = np.isfinite(problem.noise.upper[:20])
    log_weights = special.log_ndtr(-z[censored]).sum(0) - (z**2 / 2 + np.log(sd))[~censored].sum(0)
    return special.softmax(log_weights) @ values


def test_sampler_matches_direct_integration_with_censoring_and_uncertain_predictors():
    problems = [build_problem(False, 0.0), build_problem(True, 2.0)]
    for problem, fit in zip(problems, sample_regressions(problems), strict=True):
        assert fit.converged
        actual = compute_statistics(fit.samples).mean(0)
        np.testing.assert_allclose(actual, integrate_over_prior(problem), atol=0.03)


@pytest.mark.slow
def test_sampler_matches_smc():
    problem = build_problem(True, 2.0)
    fits = spike_and_slab(problem), smc(problem, starts=0)
    np.testing.assert_allclose(*(compute_statistics(f.samples).mean(0) for f in fits), atol=0.05)


def test_sampler_rejects_another_model():
    with pytest.raises(InputError, match="build_regression_problems"):
        spike_and_slab(removal_problem([5, 3, 1]))

"""The posterior given least-squares scores, against the exact sampling distribution of a line."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import difftumor as dt
from difftumor.methods import scores
from tests.toys import Line

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0, 10, 300))
BASIS = np.column_stack([np.ones(len(X)), X])


def build_covariance(sd, scale, fraction):
    return sd**2 * (fraction * np.exp(-abs(X[:, None] - X) / scale) + (1 - fraction) * np.eye(300))


OBSERVED = RNG.multivariate_normal(BASIS @ [1, 0.5], build_covariance(0.2, 0.3, 0.7))
OBSERVED[::7] = np.nan
PRESENT = ~np.isnan(OBSERVED)
NOISE = dt.noise.CorrelatedInSpace(dt.noise.Normal(0.2), dist.LogNormal(-1.0, 1.0), X)


@pytest.fixture(scope="module")
def reduced():
    least_squares = scores.fit_least_squares(dt.Problem(Line(), X, OBSERVED, NOISE.noise))
    problem = dt.Problem(Line(), X, OBSERVED, NOISE)
    noise_fit = scores.fit_correlation(problem, least_squares, PRESENT)
    solver_error = np.full(len(X), 0.05)
    return scores.build_score_problem(problem, least_squares, noise_fit, solver_error), noise_fit


@pytest.mark.parametrize("method", [dt.importance_sampling, scores.abc_on_scores])
def test_the_posterior_is_the_sampling_distribution_of_least_squares(reduced, method):
    problem, noise_fit = reduced
    sd, scale, fraction = (noise_fit.estimate[name] for name in noise_fit.problem.names)
    estimator = np.linalg.pinv(BASIS[PRESENT])
    covariance = build_covariance(0.2 * sd, scale, fraction)[PRESENT][:, PRESENT]
    variances = np.diag(estimator @ covariance @ estimator.T) + np.array([0.025**2, 0])
    df = float(problem.noise.degrees_of_freedom)
    table = method(problem, **({"starts": 0} if method is dt.importance_sampling else {})).summary()
    assert 5 < df < 60 and 0.5 < fraction < 0.9
    expected = estimator @ OBSERVED[PRESENT] - [0.05, 0]
    np.testing.assert_array_less(abs(table.estimate - expected), 0.2 * np.sqrt(variances))
    np.testing.assert_allclose(table.sd, np.sqrt(variances * df / (df - 2)), rtol=0.1)


def test_gauss_newton_finds_the_mode_under_correlated_noise():
    def compute_loss(x):
        covariance = build_covariance(0.2, 0.3, x[2])[PRESENT][:, PRESENT]
        residuals = OBSERVED[PRESENT] - BASIS[PRESENT] @ x[:2]
        return x[:2] @ x[:2] / 8 - stats.multivariate_normal(cov=covariance).logpdf(residuals)

    bounds = [(None, None), (None, None), (0.1, 0.95)]
    expected = optimize.minimize(compute_loss, [1, 0.5, 0.6], bounds=bounds).x
    problem = dt.Problem(Line(), X, OBSERVED, NOISE, {"noise_space_scale": 0.3})
    start = dt.Fit(problem, "start", dict(zip(problem.names, [0.0, 0.0, 0.5], strict=True)))
    fit = dt.gauss_newton(problem, start=start, starts=1, intervals=False)
    np.testing.assert_allclose(fit.summary().estimate, expected, rtol=3e-3)

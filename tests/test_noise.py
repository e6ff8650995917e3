"""Noise models against SciPy's densities and the Gaussian conditioning formulas."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import stats

import difftumor as dt
from difftumor import noise
from difftumor.errors import InputError

TIMES = np.array([4.0, 0.5, 9.0, 4.0, 2.0, 11.0, 7.0])  # unsorted and uneven, with a repeat
VALUES = np.array([3.4, 1.1, 5.2, 2.7, np.nan, 7.4, 4.1])
PARAMS = {"slope": 0.5}
KEYS = jax.random.split(jax.random.key(0), 20_000)


class Line(dt.Model):
    parameters = {"slope": dt.Parameter(dist.Normal(0.5, 0.2))}

    def __call__(self, params, times):
        return 1 + params["slope"] * times


def compute_correlation(times, scale=3.0, fraction=0.7):
    lags = abs(times[:, None] - times)
    return fraction * np.exp(-lags / scale) + (1 - fraction) * np.eye(len(times))


def compute_walk(times, sd=0.2, rate_sd=0.0):
    """Sum independent increments over a fine grid."""
    grid = np.arange(0.0005, times.max(), 0.001)
    elapsed = np.maximum(times[:, None] - grid, 0)
    return 0.001 * (
        sd**2 * (elapsed > 0) @ (1.0 * (elapsed > 0)).T + rate_sd**2 * elapsed @ elapsed.T
    )


def compute_scales(times):
    sds = np.hypot(0.2, 0.1 * (1 + 0.5 * times))
    return np.outer(sds, sds)


CORRELATED = noise.CorrelatedInTime(noise.Normal(0.2, 0.1), 3.0, 0.7)
CASES = {
    "correlated": (CORRELATED, lambda t: compute_scales(t) * compute_correlation(t), None),
    "walk": (
        noise.RandomWalk(noise.StudentT(0.2, 0.1, 7.0), 0.2),
        lambda t: compute_scales(t) * np.eye(len(t)) + compute_walk(t),
        7.0,
    ),
    "both": (
        noise.RandomWalk(CORRELATED, 0.2, 0.05),
        lambda t: compute_scales(t) * compute_correlation(t) + compute_walk(t, 0.2, 0.05),
        None,
    ),
}


def compute_joint(values, covariance, df=None):
    rows = ~np.isnan(values)
    arguments = 1 + 0.5 * TIMES[rows], covariance[np.ix_(rows, rows)]
    joint = stats.multivariate_t(*arguments, df) if df else stats.multivariate_normal(*arguments)
    return joint.logpdf(values[rows])


@eqx.filter_jit
def compute_terms(problem, params=PARAMS):
    return problem.log_likelihood(params), problem.leave_one_out_log_likelihood(params)


@eqx.filter_jit
def sample_many(function, *arguments):
    return jax.vmap(lambda key: function(key, PARAMS, *arguments))(KEYS)


@pytest.mark.parametrize("name", CASES)
def test_dependent_likelihood_and_leave_one_out_terms_match_scipy(name):
    model, compute_covariance, df = CASES[name]
    total, terms = compute_terms(dt.Problem(Line(), TIMES, VALUES, model))
    expected = compute_joint(VALUES, compute_covariance(TIMES), df)
    omitted = np.where(np.eye(len(TIMES)), np.nan, VALUES)
    others = np.array([compute_joint(row, compute_covariance(TIMES), df) for row in omitted])
    np.testing.assert_allclose(total, expected, atol=1e-5)
    np.testing.assert_allclose(terms, expected - others, atol=1e-5)


@pytest.mark.parametrize("name", ["walk", "both"])
def test_simulations_and_forecasts_have_the_scored_moments(name):
    model, compute_covariance, df = CASES[name]
    problem, later = dt.Problem(Line(), TIMES, VALUES, model), np.array([11.0, 12.0, 20.0])
    samples = sample_many(problem.simulate)
    expected = compute_covariance(TIMES) * (df / (df - 2) if df else 1)
    np.testing.assert_allclose(np.cov(samples.T), expected, rtol=0.06, atol=0.01)

    rows = ~np.isnan(VALUES)
    joint, residuals = compute_covariance(np.r_[TIMES[rows], later]), (VALUES - 1 - TIMES / 2)[rows]
    gain = joint[6:, :6] @ np.linalg.inv(joint[:6, :6])
    expected = joint[6:, 6:] - gain @ joint[:6, 6:]
    if df:
        expected *= (df + residuals @ np.linalg.solve(joint[:6, :6], residuals)) / (df + 6 - 2)
    samples = sample_many(problem.forecast, later)
    np.testing.assert_allclose(samples.mean(0), 1 + later / 2 + gain @ residuals, atol=0.04)
    np.testing.assert_allclose(np.cov(samples.T), expected, rtol=0.06, atol=0.01)


def test_padded_rows_are_independent_series_with_finite_gradients():
    times = np.array([TIMES, np.where(TIMES > 5, np.nan, TIMES), np.full(7, np.nan)])
    values = np.where(np.isnan(times), np.nan, VALUES)
    priors = {"sd": dist.HalfNormal(1.0), "offset": dist.HalfNormal(1.0)}
    model = noise.RandomWalk(noise.LogNormal(**priors), dist.HalfNormal(1.0), times=times)
    problem = dt.Problem(Line(), np.nan_to_num(times), values, model)
    params = PARAMS | {"noise_sd": 0.1, "noise_offset": 2.0, "noise_walk_sd": 0.2}
    total, gradient = jax.jit(jax.value_and_grad(problem.log_likelihood))(params)
    mean, covariance = 1 + TIMES / 2, 0.01 * np.eye(7) + compute_walk(TIMES)
    expected = sum(
        compute_joint(np.log((row + 2) / (mean + 2)) + mean, covariance) for row in values[:2]
    )
    assert total == pytest.approx(expected - np.nansum(np.log(values + 2)))
    assert np.isfinite(list(gradient.values())).all()
    assert log_density(problem, (), {}, params)[0] == pytest.approx(
        float(total + problem.log_prior(params))
    )


def test_correlations_in_time_and_space_multiply():
    rng = np.random.default_rng(0)
    times, positions, values = TIMES[:3], rng.normal(size=(4, 2)), rng.normal(3, 1, (3, 4))
    in_space = noise.CorrelatedInSpace(noise.Normal(2.0), 1.5, positions, 1.0)
    model = noise.CorrelatedInTime(in_space, 3.0, 0.7, lambda design: design[:, 0], axis=0)
    problem = dt.Problem(Line(), np.tile(times[:, None], 4), values, model)
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    covariance = 4 * np.kron(compute_correlation(times), np.exp(-distances / 1.5))
    expected = stats.multivariate_normal(np.repeat(1 + times / 2, 4), covariance)
    assert compute_terms(problem)[0] == pytest.approx(expected.logpdf(values.ravel()))


MEAN = 1 + TIMES / 2


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (noise.Normal(0.05), stats.norm(MEAN, 0.05)),
        (noise.Gamma(cv=0.25), stats.gamma(16, scale=MEAN / 16)),
        (noise.LogNormal(0.3, offset=1.0), stats.lognorm(0.3, -1, MEAN + 1)),
        (noise.StudentT(0.5, df=3.0), stats.t(3, MEAN, 0.5)),
    ],
    ids=["normal", "gamma", "log-normal", "student"],
)
def test_censored_values_score_and_sample_their_tail_probabilities(model, reference):
    problem = dt.Problem(Line(), TIMES, VALUES, noise.Censored(model, 3.0, 5.2))
    tails = [reference.logcdf(3.0), reference.logsf(5.2)]
    expected = np.select([VALUES <= 3, VALUES >= 5.2], tails, reference.logpdf(VALUES))
    np.testing.assert_allclose(compute_terms(problem)[1], np.nan_to_num(expected), atol=1e-7)
    function = jax.jit(jax.value_and_grad(lambda slope: problem.log_likelihood({"slope": slope})))
    difference = (function(0.5 + 1e-6)[0] - function(0.5 - 1e-6)[0]) / 2e-6
    assert function(0.5)[1] == pytest.approx(float(difference), rel=1e-4)
    samples = sample_many(problem.simulate)
    np.testing.assert_allclose(np.mean(samples == 3, 0), reference.cdf(3.0), atol=0.015)


def test_censored_counts_include_the_limit():
    distribution = noise.Censored(noise.Poisson(), 1, 4)({}, jnp.array(2.5))
    expected = [stats.poisson.cdf(1, 2.5), stats.poisson.pmf(2, 2.5), stats.poisson.sf(3, 2.5)]
    np.testing.assert_allclose(np.exp(distribution.log_prob(jnp.array([1.0, 2, 4]))), expected)


def test_censored_dependent_errors_match_orthant_probabilities():
    model, compute_covariance, _ = CASES["both"]
    problem = dt.Problem(Line(), TIMES, VALUES, noise.Censored(model, 3.0, 7.0))
    covariance = compute_covariance(np.r_[TIMES, 12.0])

    def condition(measured, others):
        gain = covariance[np.ix_(others, measured)] @ np.linalg.inv(
            covariance[np.ix_(measured, measured)]
        )
        return stats.multivariate_normal(
            np.r_[MEAN, 7.0][others] + gain @ (VALUES - MEAN)[measured],
            covariance[np.ix_(others, others)] - gain @ covariance[np.ix_(measured, others)],
            seed=0,
        )

    def compute_expected(measured):
        values = np.where(np.isin(np.arange(7), measured), VALUES, np.nan)
        tail = condition(measured, [1, 3, 5]).cdf([3, 3, 99], lower_limit=[-99, -99, 7])
        return compute_joint(values, covariance[:7, :7]) + np.log(tail)

    total, terms = compute_terms(problem)
    assert total == pytest.approx(compute_expected([0, 2, 6]), abs=0.005)
    assert terms[2] == pytest.approx(float(total) - compute_expected([0, 6]), abs=0.01)
    draws = condition([0, 2, 6], [1, 3, 5, 7]).rvs(200_000)
    accepted = draws[(draws[:, :2] <= 3).all(1) & (draws[:, 2] >= 7), 3]
    samples = jax.jit(jax.vmap(lambda key: problem.forecast(key, PARAMS, np.array([12.0]))))
    assert samples(KEYS[:2000]).mean() == pytest.approx(np.clip(accepted, 3, 7).mean(), abs=0.02)


def test_a_censored_student_series_matches_scipy():
    model, compute_covariance, df = CASES["walk"]
    values, covariance = np.where(TIMES > 8, np.nan, VALUES), compute_covariance(TIMES)
    problem = dt.Problem(Line(), TIMES, values, noise.Censored(model, 2.7))
    gain = covariance[np.ix_([1, 3], [0, 6])] @ np.linalg.inv(covariance[np.ix_([0, 6], [0, 6])])
    residuals = (values - MEAN)[[0, 6]]
    squares = residuals @ np.linalg.solve(covariance[np.ix_([0, 6], [0, 6])], residuals)
    shape = covariance[np.ix_([1, 3], [1, 3])] - gain @ covariance[np.ix_([0, 6], [1, 3])]
    shape *= (df + squares) / (df + 2)
    tail = stats.multivariate_t(MEAN[[1, 3]] + gain @ residuals, shape, df + 2, seed=0)
    measured = compute_joint(np.where(values > 2.7, values, np.nan), covariance, df)
    expected = measured + np.log(tail.cdf([2.7, 2.7]))
    assert eqx.filter_jit(problem.log_likelihood)(PARAMS) == pytest.approx(expected, abs=0.01)


def test_a_fit_predicts_from_its_residuals_and_does_not_split_a_series():
    problem = dt.Problem(Line(), TIMES, VALUES, noise.RandomWalk(noise.Normal(0.001), 1.0))
    fit = dt.Fit(problem, "given", PARAMS, {"slope": np.full((1, 8), 0.5)})
    np.testing.assert_allclose(fit.predict(np.array([11.0]), noise=True), 7.4, atol=0.01)
    with pytest.raises(InputError, match="same series"):
        problem.then(TIMES + 20, VALUES)
    fixed = dt.Problem(Line(), TIMES, VALUES, noise.RandomWalk(noise.Normal(1.0), 1.0, times=TIMES))
    with pytest.raises(InputError, match="does not apply to another"):
        fixed.check_noise_applies_to(TIMES + 1)


@pytest.mark.parametrize(
    ("build_noise", "message"),
    [
        (lambda: noise.Censored(0.1), "must be a noise model"),
        (lambda: noise.Censored(noise.Normal(1.0), 2.0, 1.0), "lower < upper"),
        (lambda: noise.Censored(noise.StudentT(1.0, df=dist.Gamma(2, 1)), 0), "df"),
        (lambda: noise.RandomWalk(noise.Gamma(cv=0.1), 1.0), "not Gamma"),
        (lambda: noise.RandomWalk(noise.Normal(1.0)), "rate_sd"),
        (lambda: noise.CorrelatedInTime(CORRELATED, 1.0), "already has"),
        (lambda: noise.CorrelatedInTime(noise.Normal(1.0), 1.0, 1.5), "fraction"),
        (lambda: noise.CorrelatedInTime(noise.Normal(1.0), 1.0, 0.5, TIMES[:3]), "shape"),
    ],
)
def test_invalid_noise_is_rejected(build_noise, message):
    with pytest.raises(InputError, match=message):
        dt.Problem(Line(), TIMES, VALUES, build_noise()).log_likelihood(PARAMS)

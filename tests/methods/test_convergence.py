"""No fit drops a mode, hides a failed solve or a NaN gradient, or is converged unchecked."""

import dataclasses

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import difftumor as dt
from tests.toys import DAYS, line_problem


class Oral(dt.Model):
    parameters = dict.fromkeys(["ka", "ke", "scale"], dt.Parameter(dist.LogNormal(-1.0, 1.5)))

    def __call__(self, params, hours):
        ka, ke = params["ka"], params["ke"]
        return params["scale"] * (jnp.exp(-ke * hours) - jnp.exp(-ka * hours)) / (ka - ke)


def build_oral_problem():
    hours = np.array([0.25, 0.5, 1, 2, 3, 4, 6, 8, 12, 24])
    levels = Oral()({"ka": 1.5, "ke": 0.1, "scale": 2.0}, hours)
    levels *= np.random.default_rng(0).lognormal(0, 0.02, len(hours))
    return dt.Problem(Oral(), hours, levels, dt.noise.LogNormal(sd=0.02))


@pytest.mark.parametrize("seed", range(3))
def test_importance_sampling_weights_swapped_rates_equally(seed):
    fit = dt.importance_sampling(build_oral_problem(), seed=seed)
    assert fit.converged
    assert np.mean(fit.samples["ka"] > fit.samples["ke"]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    "method", [dt.maximum_a_posteriori, dt.maximum_likelihood, dt.gauss_newton]
)
def test_default_starts_find_swapped_rates(method):
    for seed in range(3):
        assert "second peak" in " ".join(method(build_oral_problem(), seed=seed).failures)


def test_a_start_in_one_mode_does_not_hide_the_other():
    problem = build_oral_problem()
    start = dt.maximum_a_posteriori(problem, starts=1)
    assert "second peak" in dt.nuts(problem, start=start).failures[0]
    fit = dt.importance_sampling(problem, start=start)
    assert np.mean(fit.samples["ka"] > fit.samples["ke"]) == pytest.approx(0.5, abs=0.05)


class Cubic(dt.Model):
    """Three modes of unequal widths and masses. The loop has no reverse mode."""

    parameters = {"x": dt.Parameter(dist.Normal(0.0, 3.0))}

    def __call__(self, params, design):
        x = params["x"]
        return jax.lax.while_loop(lambda y: y > 1e300, lambda y: y / 2, (x + 2) * x * (x - 3))


def test_unequal_modes_of_a_model_without_gradients_get_their_exact_masses():
    fit = dt.importance_sampling(dt.Problem(Cubic(), None, 0.0, dt.noise.Normal(0.01)))
    roots = np.array([-2.0, 0, 3])
    masses = stats.norm(0, 3).pdf(roots) / [10, 6, 15]
    fractions = np.mean(abs(fit.samples["x"][:, None] - roots) < 0.1, axis=0)
    assert fit.converged
    np.testing.assert_allclose(fractions, masses / masses.sum(), atol=0.02)
    assert fit.log_evidence == pytest.approx(np.log(masses.sum()), abs=0.05)


class Exponential(dt.Model):
    """The solve fails above the design's limit."""

    parameters = {"rate": dt.Parameter(dist.Uniform(0.0, 1.0))}

    def __call__(self, params, design):
        days, limit = design
        return jnp.where(params["rate"] > limit, jnp.nan, jnp.exp(params["rate"] * days))


def build_exponential_problem(limit, days=DAYS, rate=0.3, noise=None):
    design, noise = (days, np.asarray(limit)), noise or dt.noise.Normal(1.0)
    return dt.Problem(Exponential(), design, np.exp(rate * days), noise)


@pytest.mark.parametrize("method", [dt.maximum_a_posteriori, dt.nuts])
def test_a_failed_solve_that_cuts_the_posterior_is_named(method):
    assert "(NaN)" in " ".join(method(build_exponential_problem(0.29)).failures)


def test_a_failed_solve_far_from_the_optimum_is_no_failure():
    assert dt.maximum_a_posteriori(build_exponential_problem(0.6)).converged


@pytest.mark.parametrize("last_day", [60, 2000])
def test_a_huge_or_overflowing_prediction_is_no_failed_solve(last_day):
    days = np.linspace(0, last_day, 8)
    fit = dt.importance_sampling(build_exponential_problem(2.0, days, 3 / last_day))
    assert fit.converged
    assert fit.diagnostics["failed_solves"] == 0
    assert fit.estimate["rate"] == pytest.approx(3 / last_day, rel=0.01)


@pytest.mark.parametrize("noise", [dt.noise.Normal(1.0), dt.noise.Poisson()])
def test_prior_predictive_leaves_out_and_counts_failed_solves(noise):
    with pytest.warns(UserWarning, match=r"\d+ of 1000 solves of Exponential failed"):
        table = dt.prior_predictive(build_exponential_problem(0.5, noise=noise))
    assert table["predicted"].iloc[-1] == pytest.approx(np.exp(0.25 * 7), rel=0.25)


class Hill(dt.Model):
    parameters = {
        "half_dose": dt.Parameter(dist.LogNormal(1.0, 1.0)),
        "hill": dt.Parameter(dist.Uniform(0.3, 0.99)),
    }

    def __call__(self, params, doses):
        return 100 / (1 + (doses / params["half_dose"]) ** params["hill"])


@pytest.mark.parametrize("method", [dt.maximum_a_posteriori, dt.hmc])
def test_a_nan_gradient_is_named_with_its_parameter(method):
    problem = dt.Problem(Hill(), np.array([0, 1, 10.0]), [100, 70, 29], dt.noise.Normal(2.0))
    assert "gradient in half_dose" in " ".join(method(problem).failures)


@pytest.mark.parametrize("method", [dt.maximum_a_posteriori, dt.gauss_newton])
def test_a_zero_count_at_a_zero_rate_has_a_gradient(method):
    class Cumulative(dt.Model):
        parameters = {"rate": dt.Parameter(dist.Gamma(2.0, 1.0))}

        def __call__(self, params, days):
            return params["rate"] * days

    counts = [0, 4, 5, 10, 11, 16, 17, 22]
    fit = method(dt.Problem(Cumulative(), DAYS, counts, dt.noise.Poisson()), intervals=False)
    assert fit.estimate["rate"] == pytest.approx((1 + sum(counts)) / (1 + DAYS.sum()), rel=1e-3)


def test_optimisers_take_the_default_adjoint_of_diffrax():
    class Growth(dt.Model):
        parameters = {"rate": dt.Parameter(dist.Uniform(0.0, 1.0))}

        def __call__(self, params, day):
            term = diffrax.ODETerm(lambda t, y, rate: rate * y)
            return diffrax.diffeqsolve(term, diffrax.Heun(), 0, day, 0.02, 1.0, params["rate"]).ys

    problem = dt.Problem(Growth(), 2.0, [np.exp(0.6)], dt.noise.LogNormal(sd=0.01))
    for method in (dt.maximum_a_posteriori, dt.gauss_newton):
        summary = method(problem, starts=2).summary().iloc[0]
        assert [summary["estimate"], summary["sd"]] == pytest.approx([0.3, 0.005], rel=0.05)


class ManyRates(dt.Model):
    parameters = {"rate": dt.Parameter(dist.Normal(np.zeros(400), 0.5))}

    def __call__(self, params, day):
        return jnp.exp(params["rate"] * day)


def test_laplace_in_many_dimensions_fails_only_if_a_marginal_is_wrong():
    sds = np.full(400, 0.04)
    problem = dt.Problem(ManyRates(), 1.0, np.full(400, 1.1), dt.noise.Normal(sds))
    fit, rates = dt.maximum_a_posteriori(problem, starts=1), np.linspace(-1, 1, 20001)
    weights = special.softmax(-((rates / 0.5) ** 2 + ((np.exp(rates) - 1.1) / 0.04) ** 2) / 2)
    expected = np.quantile(rates, [0.05, 0.95], weights=weights, method="inverted_cdf")
    assert fit.converged
    np.testing.assert_allclose(fit.summary()[["lower", "upper"]].mean(), expected, atol=0.004)

    skewed = dt.noise.Normal(np.where(np.arange(400) == 7, 0.5, sds))
    problem = dt.Problem(ManyRates(), 1.0, np.full(400, 1.1), skewed)
    for seed in range(3):
        fit = dt.maximum_a_posteriori(problem, starts=1, seed=seed)
        assert "far from Gaussian" in fit.failures[0]


@pytest.mark.parametrize(
    ("offsets", "converged"),
    [
        (np.zeros((4, 1)), True),
        (np.zeros((1, 1)), True),
        (np.arange(4)[:, None], False),
        (np.linspace(0, 3, 2000)[None], False),
        (np.array([[0.0], [np.nan]]), False),
    ],
)
def test_draws_from_another_sampler_are_checked(offsets, converged):
    values = offsets + np.random.default_rng(0).normal(size=(len(offsets), 2000))
    fit = dt.Fit.from_draws(line_problem(), "other", {"level": values, "slope": values})
    assert fit.converged == converged


def test_an_unconverged_fit_is_named_in_each_comparison():
    posterior, optimum = (
        dt.importance_sampling(line_problem()),
        dt.maximum_likelihood(line_problem()),
    )
    comparisons = {dt.plausibilities: posterior, dt.aic_weights: optimum, dt.bic_weights: optimum}
    for compare, fit in (comparisons | {dt.compare: posterior}).items():
        with pytest.warns(UserWarning, match="has not converged.*cause"):
            result = compare([fit, dataclasses.replace(fit, failures=("cause",))])
    assert result["converged"].to_dict() == {"Line (1)": True, "Line (2)": False}


def test_leave_one_out_takes_a_measurement_with_a_constant_likelihood():
    fit = dt.importance_sampling(build_exponential_problem(2.0))
    assert dt.leave_one_out(fit).elpd_i[0] == pytest.approx(stats.norm.logpdf(0))


def test_the_search_finds_a_narrow_frequency_among_many():
    class Wave(dt.Model):
        parameters = {
            "frequency": dt.Parameter(dist.Uniform(0.1, 6.0)),
            "amplitude": dt.Parameter(dist.Normal()),
        }

        def __call__(self, params, times):
            return params["amplitude"] * jnp.sin(params["frequency"] * times)

    rng = np.random.default_rng(2)
    times = rng.uniform(0, 60, 40)
    observed = 1.3 * np.sin(2.3 * times) + rng.normal(size=40)
    frequencies = np.linspace(0.1, 6, 20000)
    waves = np.sin(frequencies[:, None] * times)
    precisions = 1 + np.sum(waves**2, 1)
    weights = special.softmax((waves @ observed) ** 2 / precisions / 2 - np.log(precisions) / 2)
    for seed in range(3):
        fit = dt.importance_sampling(
            dt.Problem(Wave(), times, observed, dt.noise.Normal(1.0)), seed=seed
        )
        assert fit.converged
        fraction = np.mean(abs(fit.samples["frequency"] - 2.3) < 0.1)
        assert fraction == pytest.approx(weights[abs(frequencies - 2.3) < 0.1].sum(), abs=0.06)


def test_importance_sampling_fails_on_a_funnel_whose_tail_it_misses():
    class Hierarchy(dt.Model):
        parameters = {
            "mean": dt.Parameter(dist.Normal(0.0, 5.0)),
            "sd": dt.Parameter(dist.HalfNormal(2.0)),
            "effects": dt.Parameter(dist.Normal(np.zeros(6))),
        }

        def __call__(self, params, design):
            return (params["mean"] + params["sd"] * params["effects"])[:, None] * design

    rng = np.random.default_rng(0)
    observed = rng.normal(1, 1, 6)[:, None] + rng.normal(0, 1, (6, 4))
    problem = dt.Problem(Hierarchy(), np.ones(4), observed, dt.noise.Normal(dist.HalfNormal(2.0)))
    assert "Pareto k" in " ".join(dt.importance_sampling(problem, starts=0).failures)


def test_importance_sampling_accepts_a_curved_ridge_whose_weights_are_bounded():
    class Product(dt.Model):
        parameters = {"factors": dt.Parameter(dist.Uniform(np.full(8, 0.2), 1.0))}

        def __call__(self, params, design):
            return params["factors"][:3].prod()

    problem = dt.Problem(Product(), None, 0.2, dt.noise.Normal(0.03))
    products = np.random.default_rng(0).uniform(0.2, 1, (3, 10**6)).prod(0)
    expected = np.log(np.exp(dist.Normal(products, 0.03).log_prob(0.2)).mean())
    for seed in range(4):
        fit = dt.importance_sampling(problem, seed=seed, starts=0)
        assert fit.converged and fit.diagnostics["solves"] < 8000
        assert fit.log_evidence == pytest.approx(expected, abs=0.09)


def test_draws_outside_the_prior_are_not_converged():
    values = np.random.default_rng(0).normal(-3, 0.1, (4, 500))
    fit = dt.Fit.from_draws(build_exponential_problem(2.0), "other", {"rate": values})
    assert "draws of rate are outside" in fit.failures[0]

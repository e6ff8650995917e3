"""Population methods, against quadrature and exact Gaussian integrals. All data are simulated."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import difftumor as dt
from difftumor.methods.population import sampling

TIMES, LIMIT, NOISE_SD, DEGREES_OF_FREEDOM = np.array([1.0, 2.0, 2.0, 5.0]), 0.1, 0.08, 5
# The grids of the quadrature: a subject's log rate, the typical log rate, and their SD.
LOG_RATES, LOG_TYPICALS = np.linspace(-9, 5, 1401), np.linspace(-2.6, 0.4, 61)
SDS = np.linspace(0.05, 2.4, 48)


class Decay(dt.Model):
    parameters = {"rate": dt.Parameter(dist.LogNormal(-1.0, 0.5))}

    def __call__(self, params, times):
        return jnp.exp(-params["rate"] * times)


class DecayODE(dt.ODE):
    parameters = Decay.parameters

    def compute_initial_state(self, params):
        return {"drug": 1.0}

    def compute_derivatives(self, params, state, t):
        return {"drug": -params["rate"] * state["drug"]}

    def compute_observables(self, params, state, design):
        return state["drug"]


def simulate_cohort():
    rng = np.random.default_rng(1)
    designs = [TIMES[:count] for count in (4, 4, 3, 1, 0, 4, 2, 4, 1, 3, 4, 4)]
    curves = [np.exp(-rng.lognormal(-1, 0.7) * times) for times in designs]
    return designs, [np.maximum(rng.normal(curve, NOISE_SD), LIMIT) for curve in curves]


DESIGNS, OBSERVED = simulate_cohort()


def build_decay_problem(model, designs=DESIGNS):
    population = dt.HierarchicalModel(model, ["rate"], degrees_of_freedom=DEGREES_OF_FREEDOM)
    noise = dt.noise.Censored(dt.noise.Normal(sd=NOISE_SD), lower=LIMIT)
    return population.build_problem(designs, OBSERVED, noise)


def compute_likelihood(times, values):
    """One subject's likelihood at LOG_RATES."""
    noise = stats.norm(np.exp(-np.exp(LOG_RATES)[:, None] * times), NOISE_SD)
    return np.where(np.asarray(values) > LIMIT, noise.pdf(values), noise.cdf(LIMIT)).prod(1)


@pytest.fixture(scope="module")
def exact():
    """The prior mass of each log rate under each population; the likelihoods; the joint mass."""
    scales = SDS[:, None] * np.sqrt(1 - 2 / DEGREES_OF_FREEDOM)
    masses = stats.t.pdf(LOG_RATES, DEGREES_OF_FREEDOM, LOG_TYPICALS[:, None, None], scales) * 0.01
    likelihoods = np.array(
        [masses @ x for x in map(compute_likelihood, DESIGNS, OBSERVED, strict=True)]
    )
    prior = stats.norm.pdf(LOG_TYPICALS, -1, 0.5)[:, None] * stats.halfnorm.pdf(SDS) * 0.05**2
    return masses, likelihoods, prior * likelihoods.prod(0)


@pytest.fixture(scope="module")
def fit():
    return dt.fit_mixed_effects(build_decay_problem(Decay()), min_ess=1500)


def assert_moments(draws, grid, masses, tolerance=0.12):
    mean = np.average(grid, weights=masses)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=masses))
    assert np.mean(draws) == pytest.approx(mean, abs=tolerance * sd)
    assert np.std(draws) == pytest.approx(sd, rel=tolerance)


def assert_exact_posterior(fit, exact):
    masses, likelihoods, joint = exact
    assert fit.converged
    assert_moments(np.log(fit.samples["rate"]), LOG_TYPICALS, joint.sum(1))
    assert_moments(fit.samples["rate_between_subject_sd"], SDS, joint.sum(0))
    subjects = np.log(dt.get_subject_draws(fit)["rate"])
    for index in (0, 3, 4):  # with four measurements, one and none
        others = np.tensordot(joint / likelihoods[index], masses)
        own = compute_likelihood(DESIGNS[index], OBSERVED[index])
        assert_moments(subjects[:, index], LOG_RATES, others * own, 0.2)
    if fit.log_evidence is not None:
        assert fit.log_evidence == pytest.approx(np.log(joint.sum()), abs=3 * fit.log_evidence_se)
        assert fit.log_evidence_se < 0.15


def test_the_posterior_and_the_evidence_match_quadrature(fit, exact):
    assert_exact_posterior(fit, exact)
    assert (
        fit.to_arviz()["posterior"]["subject_effects"].sel(subject=4, subject_effect="rate").ndim
        == 2
    )
    assert 0.02 < fit.diagnostics["shrinkage: rate"] < 0.3


@pytest.mark.parametrize("is_centered", [False, True])
def test_each_estimator_matches_quadrature(fit, exact, monkeypatch, is_centered):
    monkeypatch.setattr(sampling, "_CENTERING_VARIANCE", 0 if is_centered else np.inf)
    monkeypatch.setattr(sampling, "_TYPICAL_REPLICATES", 1e-9)
    assert_exact_posterior(
        dt.fit_mixed_effects(fit.problem, seed=1, start=fit, min_ess=1500), exact
    )


def test_an_ode_gives_the_same_posterior_from_few_solves(exact):
    fit = dt.fit_mixed_effects(build_decay_problem(DecayODE()), min_ess=1500)
    assert_exact_posterior(fit, exact)
    assert fit.diagnostics["solves"] < 5000 * len(DESIGNS)


@pytest.mark.slow
@pytest.mark.parametrize("method", [dt.nuts, dt.smc])
def test_general_samplers_match_quadrature(fit, exact, method):
    assert_exact_posterior(method(fit.problem), exact)


def test_a_new_subject_includes_the_uncertainty_of_the_population(fit, exact):
    masses, _, joint = exact
    designs, observed = [[0.5], [], np.arange(1.0, 7.0)], [[0.3], [], np.linspace(0.9, 0.6, 6)]
    subjects = dt.fit_new_subjects(fit, designs, observed)
    for subject, times, values in zip(subjects, designs, observed, strict=True):
        posterior = np.tensordot(joint, masses) * compute_likelihood(times, values) / joint.sum()
        assert subject.converged
        assert_moments(np.log(subject.samples["rate"]), LOG_RATES, posterior, 0.15)
        assert subject.log_evidence == pytest.approx(np.log(posterior.sum()), abs=0.12)
    assert subjects[0].predict(TIMES, noise=True).shape == (2048, 4)
    with pytest.raises(dt.InputError, match="ignore this subject's population"):
        dt.update(subjects[0], [1.0], [0.2])


def test_subjects_are_left_out_whole(fit, exact):
    masses, likelihoods, joint = exact
    expected = np.log(joint.sum() / (joint / likelihoods).sum((1, 2)))
    np.testing.assert_allclose(dt.leave_one_out(fit).elpd_i, np.delete(expected, 4), atol=0.12)
    index = int(expected.argmin())
    (subject,) = dt.fit_new_subjects(fit, [[]], [[]], leave_out=[index])
    others = np.tensordot(joint / likelihoods[index], masses)
    assert_moments(np.log(subject.samples["rate"]), LOG_RATES, others, 0.15)


def test_simulated_cohorts_have_new_effects(fit, exact):
    masses, _, joint = exact
    log_rates = np.log(-np.log(dt.simulate_subjects(fit, noise=False, count=1024)[:, :2, 0]))
    assert_moments(log_rates, LOG_RATES, np.tensordot(joint, masses))
    table = dt.summarize_subjects(fit).set_index("subject")
    assert table.loc[4, "sd"] > 2 * table.loc[0, "sd"]


def test_a_fit_with_too_few_draws_fails(fit):
    failed = dt.fit_mixed_effects(fit.problem, max_solves=1, min_ess=50)
    assert "independent ones, under 400" in failed.failures[0]
    assert "has not converged" in dt.fit_new_subject(failed, [1.0], [0.5]).failures[0]


class Line(dt.Model):
    parameters = {
        "intercept": dt.Parameter(dist.Normal(0.0, 2.0)),
        "slope": dt.Parameter(dist.Normal(0.0, 1.0)),
    }

    def __call__(self, params, times):
        return params["intercept"] + params["slope"] * times


def test_nested_levels_and_covariates_match_the_gaussian_integral():
    """Tumors in mice in arms; the last tumor is fitted as a new subject of a known mouse."""
    rng, times, count = np.random.default_rng(0), np.array([0.0, 1.0, 3.0]), 25
    mice = np.append(np.arange(count - 1) // 2, 0)
    frame = pd.DataFrame({"mouse": mice % 4, "arm": mice // 4, "dose": rng.normal(size=count)})
    ones, days = np.ones(3 * count), np.tile(times, count)

    def compute_outer(values, groups=None):
        groups = np.zeros(count) if groups is None else groups
        return np.outer(values, values) * np.equal.outer(*[np.repeat(groups, 3)] * 2)

    base = 4 * compute_outer(ones) + compute_outer(days) + 0.3**2 * np.eye(len(days))
    base += compute_outer(days * np.repeat(frame["dose"].to_numpy(), 3)) / 4
    base += 0.4**2 * compute_outer(days, mice // 4)
    # The subject's two effects have the SDs 0.5 and 0.2.
    base += compute_outer(0.5 * ones, np.arange(count)) + compute_outer(
        0.2 * days, np.arange(count)
    )
    same_subject = compute_outer(ones, np.arange(count))
    cross = 0.1 * np.add.outer(days, days) * same_subject
    values = rng.multivariate_normal(0 * ones, base + compute_outer(ones, mice) + 0.5 * cross)
    sds, correlations = np.linspace(0.025, 3.975, 80), np.linspace(-0.975, 0.975, 40)
    matrices = base + np.multiply.outer(sds**2, compute_outer(ones, mice))[:, None]
    factors = np.linalg.cholesky(matrices + np.multiply.outer(correlations, cross))
    terms = stats.norm.logpdf(np.linalg.solve(factors, values)) - np.log(
        np.diagonal(factors, 0, 2, 3)
    )
    log_prior = stats.halfnorm.logpdf(sds, scale=2)[:, None] + np.log(0.05 * 0.025)
    joint = np.exp(terms[..., :-3].sum(-1) + log_prior)

    population = dt.HierarchicalModel(
        Line(),
        {"intercept": 0.5, "slope": 0.2},
        covariate_effects={"slope": {"dose": dist.Normal(0.0, 0.5)}},
        covariate_centers={"dose": 0.0},
        levels={"mouse": ["intercept"], "arm": {"slope": 0.4}},
    )
    observed, noise = values.reshape(count, 3), dt.noise.Normal(sd=0.3)
    problem = population.build_problem(
        [times] * (count - 1), observed[:-1], noise, covariates=frame[:-1]
    )
    fit = dt.fit_mixed_effects(problem, min_ess=1500)
    assert fit.converged
    assert fit.log_evidence == pytest.approx(np.log(joint.sum()), abs=3 * fit.log_evidence_se)
    assert fit.log_evidence_se < 0.25
    assert_moments(fit.samples["intercept_between_mouse_sd"], sds, joint.sum(1))
    draws = fit.samples["intercept_slope_between_subject_correlation"]
    assert_moments(draws, correlations, joint.sum(0))
    subject = dt.fit_new_subject(fit, times, observed[-1], covariates=frame.iloc[-1])
    expected = special.logsumexp(terms.sum(-1) + log_prior) - np.log(joint.sum())
    assert subject.log_evidence == pytest.approx(expected, abs=0.15)


def test_ragged_problems_are_fitted_in_one_shape():
    rng, shapes = np.random.default_rng(0), []
    data = [(np.arange(count + 0.0), rng.normal(size=count)) for count in (3, 5, 4)]
    problems = [dt.Problem(Line(), times, y, dt.noise.Normal(sd=1.0)) for times, y in data]

    def fit_problem(problem, **options):
        shapes.append(problem.observed.shape)
        return dt.maximum_a_posteriori(problem, **options)

    fits = dt.fit_problems(problems, fit_problem, intervals=False)
    assert shapes == [(5,)] * 3
    for fit, problem, (times, values) in zip(fits, problems, data, strict=True):
        matrix = np.column_stack([np.ones(len(times)), times])
        expected = np.linalg.solve(matrix.T @ matrix + np.diag([0.25, 1]), matrix.T @ values)
        np.testing.assert_allclose(fit.summary()["estimate"], expected, atol=1e-4)
        assert fit.problem is problem


def test_population_methods_reject_other_problems():
    problem = dt.Problem(Decay(), TIMES, np.ones(4), dt.noise.Normal(sd=1.0))
    with pytest.raises(dt.InputError, match="needs a problem from HierarchicalModel"):
        dt.fit_mixed_effects(problem)


class SharedDecayODE(DecayODE):
    parameters = {**Decay.parameters, "scale": dt.Parameter(dist.LogNormal(0.0, 1e-3))}

    def compute_initial_state(self, params):
        return {"drug": params["scale"]}


@pytest.mark.slow
@pytest.mark.parametrize("model", [DecayODE(), SharedDecayODE()], ids=["stored", "shared"])
def test_the_centered_estimator_is_exact_for_an_ode(exact, monkeypatch, model):
    monkeypatch.setattr(sampling, "_CENTERING_VARIANCE", 0)
    monkeypatch.setattr(sampling, "_TYPICAL_REPLICATES", 1e-9)
    assert_exact_posterior(dt.fit_mixed_effects(build_decay_problem(model), min_ess=1500), exact)


class DecayPDE(dt.PDE):
    species = ("drug",)
    parameters = Decay.parameters

    def build_transport_terms(self, params, state, t):
        return {"drug": dt.Diffusion(0.1)}

    def compute_reaction_rates(self, params, state, t):
        return {"drug": -params["rate"] * state["drug"]}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*grid is too coarse")
def test_a_pde_gives_the_same_posterior(exact):
    """Diffusion conserves the total, which therefore decays as in the closed form."""
    image = np.array([0.5, 0.3, 0.2, 0.0])
    designs = [dt.SpatialDesign(image >= 0, image, 1.0, x if len(x) else [1.0]) for x in DESIGNS]
    problem = build_decay_problem(DecayPDE(), designs)
    assert_exact_posterior(dt.fit_mixed_effects(problem, min_ess=1500), exact)


@pytest.mark.slow
def test_the_noise_may_vary_between_subjects_with_few_measurements():
    rng = np.random.default_rng(0)
    designs = [np.arange(count + 0.0) for count in rng.integers(1, 9, 30)]
    lines = [rng.normal() + rng.normal(0.5, 0.3) * times for times in designs]
    observed = [rng.normal(line, rng.lognormal(np.log(0.3), 0.4)) for line in lines]
    population = dt.HierarchicalModel(Line(), ["intercept", "slope", "noise_sd"], "diagonal")
    noise = dt.noise.Normal(sd=dist.HalfNormal(0.5))
    fit = dt.fit_mixed_effects(population.build_problem(designs, observed, noise))
    assert fit.converged
    lower, upper = np.quantile(fit.samples["noise_sd"], [0.005, 0.995])
    assert 0.1 < lower < 0.3 < upper < 0.6

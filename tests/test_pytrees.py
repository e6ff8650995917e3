"""Parameters, predictions and observations that are pytrees."""

import equinox as eqx
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from matplotlib.figure import Figure
from scipy import stats

import difftumor as dt
from difftumor import InputError, Problem, noise
from difftumor.methods import abc

DAYS = np.arange(4.0)
OBSERVED = {"size": [0.9, 1.6, np.nan, 2.4], "marker": np.array([[0.2, 0.7]])}
NOISE = {"size": noise.Normal(sd=0.4), "marker": noise.Normal(sd=0.8)}


class Linear(dt.Model):
    parameters = {
        "line": dt.Parameter(dist.Normal(0.0, 2.0), like={"level": 0.0, "rates": np.zeros((1, 2))})
    }

    def __call__(self, params, days):
        level, rates = params["line"]["level"], params["line"]["rates"]
        return {"size": level + rates[0, 0] * days, "marker": rates}


def build_problem(observed=OBSERVED, noise=NOISE, priors=None):
    return Problem(Linear(), DAYS, observed, noise, priors)


def compute_exact_posterior(*datasets):
    """The mean, SD and log evidence of `Linear` under `NOISE`, for pairs of days and data."""
    rows = [
        (row, value, sd)
        for days, data in datasets
        for basis, values, sd in [
            ([[1, day, 0] for day in days], data["size"], 0.4),
            (np.eye(3)[1:], np.ravel(data["marker"]), 0.8),
        ]
        for row, value in zip(basis, values, strict=True)
        if not np.isnan(value)
    ]
    basis, values, sd = map(np.array, zip(*rows, strict=True))
    covariance = np.linalg.inv(basis.T @ (basis / sd[:, None] ** 2) + np.eye(3) / 4)
    marginal = stats.multivariate_normal(cov=4 * basis @ basis.T + np.diag(sd**2))
    mean = covariance @ basis.T @ (values / sd**2)
    return mean, np.sqrt(np.diag(covariance)), marginal.logpdf(values)


def assert_posterior(fit, mean, sd, log_evidence):
    assert fit.converged, fit.failures
    np.testing.assert_allclose((fit.samples["line"].mean(0) - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(fit.samples["line"].std(0), sd, rtol=0.1)
    if fit.log_evidence is not None:
        assert fit.log_evidence == pytest.approx(log_evidence, abs=0.15)


@pytest.fixture(scope="module")
def fit():
    return dt.importance_sampling(build_problem(), starts=0)


def test_importance_sampling_gives_the_exact_posterior_and_evidence(fit):
    assert fit.log_evidence is not None
    assert_posterior(fit, *compute_exact_posterior((DAYS, OBSERVED)))


def test_gauss_newton_gives_the_exact_mode():
    fit = dt.gauss_newton(build_problem(), starts=2, intervals=False)
    expected = compute_exact_posterior((DAYS, OBSERVED))[0]
    np.testing.assert_allclose(fit.estimate["line"], expected, atol=1e-2)


def test_update_gives_the_exact_posterior_of_all_data(fit):
    days, observed = np.array([6.0]), {"size": [4.2], "marker": [[np.nan, 0.1]]}
    updated = dt.update(fit, days, observed, starts=0, evidence_se=0.1)
    assert_posterior(updated, *compute_exact_posterior((DAYS, OBSERVED), (days, observed)))
    names = {"observed.size", "observed.marker", "observed_1.size", "observed_1.marker"}
    assert set(updated.to_arviz()["observed_data"]) == names


def test_the_abc_distance_covers_the_present_values_of_all_leaves():
    comparison = abc.Comparison(build_problem(), abc.all_values, abc.euclidean, noise=False)
    distance = eqx.filter_jit(comparison)(jax.random.key(0), {"line": np.zeros(3)})
    assert distance == pytest.approx(np.linalg.norm([0.9, 1.6, 2.4, 0.2, 0.7]))


def test_a_fit_gives_back_pytrees(fit):
    draws = fit.problem.unflatten(fit.draws)["line"]
    assert draws["rates"].shape == (*draws["level"].shape, 1, 2)
    labels = ["line.level", "line.rates[0, 0]", "line.rates[0, 1]"]
    assert fit.summary()["parameter"].tolist() == labels
    exact, noisy = fit.predict(), fit.predict(noise=True)
    np.testing.assert_allclose(exact["marker"], draws["rates"][0])
    errors = np.hstack([noisy["size"] - exact["size"], (noisy["marker"] - exact["marker"])[:, 0]])
    expected = np.diag([0.4] * 4 + [0.8] * 2) ** 2
    np.testing.assert_allclose(np.cov(errors.T), expected, atol=0.04, rtol=0.1)


def test_leave_one_out_has_a_term_for_each_present_value(fit):
    with pytest.warns(UserWarning, match="Pareto"):  # One value alone informs `rates[0, 1]`.
        assert dt.leave_one_out(fit).n_data_points == fit.problem.observation_count == 5


def test_each_leaf_has_its_own_estimated_noise():
    prior = dist.HalfNormal(1.0)
    models = {"size": noise.Normal(sd=prior), "marker": noise.Normal(sd=prior)}
    problem = build_problem(noise=models)
    assert problem.names == ("line", "noise_sd.marker", "noise_sd.size")
    assert build_problem(noise=models["size"]).names == ("line", "noise_sd")
    joint = problem.then(DAYS, OBSERVED, models | {"marker": noise.StudentT(sd=prior)})
    assert joint.names == (*problem.names, "noise_sd_2.marker")

    line = {"level": 0.0, "rates": np.zeros((1, 2))}
    params = {"line": line, "noise_sd.size": 2.0, "noise_sd.marker": 3.0, "noise_sd_2.marker": 5.0}
    expected = 2 * np.nansum(stats.norm(0, 2).logpdf(OBSERVED["size"]))
    expected += sum(
        d.logpdf(OBSERVED["marker"]).sum() for d in (stats.norm(0, 3), stats.t(4, 0, 5))
    )

    @jax.jit
    def compute_densities(params):
        flat = params | {"line": np.zeros(3)}
        program = numpyro.infer.util.log_density(joint, (), {}, flat)[0]
        return joint.log_likelihood(params), program - joint.log_prior(params)

    np.testing.assert_allclose(compute_densities(params), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": {"size": DAYS}}, "noise has the key 'marker'"),
        ({"noise": {"size": NOISE["size"]}}, "noise lacks the key 'marker'"),
        ({"noise": NOISE | {"size": 0.4}}, "noise.size must be a noise model"),
        ({"observed": {"size": DAYS}, "noise": NOISE["size"]}, "Linear has the key 'marker'"),
        ({"observed": OBSERVED | {"mass": 1}, "noise": NOISE["size"]}, "lacks the key 'mass'"),
        ({"observed": DAYS, "noise": NOISE["size"]}, r"Linear has the keys \['marker', 'size'\]"),
        ({"observed": OBSERVED | {"size": [1, 2]}}, r"shape \(4,\) for 'size'"),
        ({"observed": OBSERVED | {"size": [np.inf]}}, r"observed.size\[0\] is infinite"),
        ({"priors": {"line": dist.Normal(np.zeros(2))}}, r"line must be scalar or have shape \(3,"),
        ({"priors": {"line": {"level": 1.0}}}, "line lacks the key 'rates'"),
        ({"priors": {"line": {"level": 1, "rates": [1, 2]}}}, r"line.rates must have shape \(1, 2"),
    ],
)
def test_a_mismatch_names_its_key(arguments, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(build_problem(**arguments).log_density, np.zeros(3))


def test_noise_with_a_setting_per_value_is_not_applied_to_another_design():
    problem = build_problem(noise=NOISE | {"size": noise.Normal(sd=[1, 2, 3, 4])})
    with pytest.raises(InputError, match="noise for 'size' has settings of shape"):
        problem.then(DAYS + 4, OBSERVED)


def test_a_tuple_of_equal_shapes_is_split_by_its_noise_models():
    class Pair(dt.Model):
        parameters = {"means": dt.Parameter(dist.Normal(), like=np.zeros((2, 3)))}

        def __call__(self, params, design):
            return tuple(params["means"])

    observed, params = (np.ones(3), np.zeros(3)), {"means": np.zeros((2, 3))}
    for models, sd in [(noise.Normal(1.0), 1), ((noise.Normal(1.0), noise.Normal(2.0)), 2)]:
        problem = Problem(Pair(), None, observed, models)
        expected = 3 * (stats.norm.logpdf(1) + stats.norm.logpdf(0, scale=sd))
        assert problem.dimension == 6
        assert eqx.filter_jit(Problem.log_likelihood)(problem, params) == pytest.approx(expected)


def build_network(activation):
    return eqx.nn.MLP("scalar", "scalar", 2, 1, activation, key=jax.random.key(0))


class Neural(dt.Model):
    @property
    def parameters(self):
        return {
            "network": dt.Parameter(dist.Normal(0.0, 2.0), like=build_network(jax.nn.tanh)),
            "offset": dt.Parameter(dist.Normal()),
        }

    def __call__(self, params, days):
        return params["offset"] + jax.vmap(params["network"])(days)


def test_a_network_is_fitted_and_can_then_be_fixed():
    days = np.linspace(-2, 2, 9)
    observed = np.tanh(2 * days)
    problem = Problem(Neural(), days, observed, noise.Normal(sd=0.02), {"offset": 0.0})
    fit = dt.maximum_a_posteriori(problem, starts=2, intervals=False)
    network = problem.unflatten(fit.estimate)["network"]
    assert isinstance(network, eqx.nn.MLP) and problem.dimension == 7
    np.testing.assert_allclose(fit.predict()[0], observed, atol=0.02)

    predict = eqx.filter_jit(Problem.predict)
    fixed = Problem(Neural(), days, observed, problem.noise, {"network": network})
    assert fixed.names == ("offset",)
    np.testing.assert_allclose(predict(fixed, {"offset": 1.0}), 1 + observed, atol=0.02)
    other = build_network(jax.nn.relu)  # A fixed value keeps its own activation.
    fixed = Problem(Neural(), days, observed, problem.noise, {"network": other})
    expected = eqx.filter_jit(Neural())({"network": other, "offset": 0.0}, days)
    np.testing.assert_allclose(predict(fixed, {"offset": 0.0}), expected)


class Chain(dt.ODE):
    parameters = {"rate": dt.Parameter(dist.Uniform(0.0, 2.0))}

    def compute_initial_state(self, params):
        return {"source": 1.0, "product": 0.0}

    def compute_derivatives(self, params, state, t):
        flow = params["rate"] * state["source"]
        return {"source": -flow, "product": flow - 0.2 * state["product"]}


def test_gradient_matching_takes_a_dict_of_states_or_fields():
    times = np.linspace(0, 5, 20)
    source = np.exp(-0.7 * times)
    observed = {"source": source, "product": 1.4 * (np.exp(-0.2 * times) - source)}
    fit = dt.gradient_matching(Problem(Chain(), times, observed, noise.Normal(1.0)))
    assert fit.estimate["rate"] == pytest.approx(0.7, rel=0.002)
    with pytest.raises(InputError, match="has the key 'product', which observed lacks"):
        dt.gradient_matching(Problem(Chain(), times, {"source": source}, noise.Normal(1.0)))

    assay = dt.Assay(times, np.linspace(0, 1, 9), ["density"], start=lambda x: {"density": 1.0})
    observed = {"density": np.outer(np.exp(0.3 * times), np.ones(9))}
    problem = Problem(dt.Fisher(), assay, observed, noise.Normal(1.0), {"D": 1.0, "K": 1e9})
    assert dt.gradient_matching(problem).estimate["lambda"] == pytest.approx(0.3, rel=0.002)


class Pair(dt.Model):
    parameters = {"rate": dt.Parameter(dist.Uniform(0.0, 2.0))}

    def __call__(self, params, days):
        return {"size": 1 + params["rate"] * days, "marker": 2 + params["rate"] * days[:2]}


def test_opal_and_plot_fit_cover_every_leaf():
    calibration = dt.Data(DAYS, Pair()({"rate": 1.0}, DAYS), NOISE)
    later = {"size": 11 + DAYS, "marker": np.array([12.0, 10.4])}
    selection = dt.opal([Pair()], calibration, dt.Data(10 + DAYS, later, NOISE), starts=0)
    validation = selection.validation
    assert not validation.valid and validation.score == pytest.approx(13 / 10.4 - 1, abs=0.02)
    np.testing.assert_allclose(validation.error["size"], 0, atol=0.02)

    fit, panels = selection.candidates["Pair"].calibrated, Figure().subplots(2)
    axes = dict(zip(["size", "marker"], panels, strict=True))
    assert dt.plot_fit(fit, {"size": DAYS, "marker": DAYS[:2]}, axes) == axes
    for key, panel in axes.items():
        for line in panel.lines:
            np.testing.assert_allclose(line.get_ydata(), calibration.observed[key], atol=0.05)
    with pytest.raises(InputError, match="x has 4 values, but marker has 2"):
        dt.plot_fit(fit, DAYS, axes)

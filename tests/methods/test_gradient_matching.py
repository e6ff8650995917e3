import numpy as np
import pytest
from numpyro.distributions import Uniform

from difftumor import ODE, InputError, Model, Parameter, Problem, noise
from difftumor.methods.gradient_matching import gradient_matching
from difftumor.models.invasion import PAPER_VALUES, Assay, Fisher, Haptotaxis
from difftumor.statistics.smoothing import fill_gaps, smooth

NOISE = noise.Normal(sd=1.0)


class Logistic(ODE):
    parameters = {"rate": Parameter(Uniform(0, 2)), "capacity": Parameter(Uniform(1, 50))}

    def compute_initial_state(self, params):
        return {"volume": 1.0}

    def compute_derivatives(self, params, state, t):
        return {
            "volume": params["rate"] * state["volume"] * (1 - state["volume"] / params["capacity"])
        }

    def compute_observables(self, params, state, design):
        return state["volume"]


@pytest.fixture(scope="module")
def profiles():
    return np.array(Haptotaxis()(PAPER_VALUES, Assay(cells=160)))


@pytest.mark.parametrize("form", ["weak", "spline"])
def test_an_ode_at_uneven_times(form):
    times = np.linspace(0, 3.5, 25) ** 2
    observed = 20 / (1 + 19 * np.exp(-0.6 * times))
    fit = gradient_matching(Problem(Logistic(), times, observed, NOISE), form=form)
    np.testing.assert_allclose(fit.summary().estimate, [0.6, 20], rtol=0.02)


@pytest.mark.parametrize(("form", "tolerance"), [("weak", 0.02), ("spline", 0.12)])
def test_the_haptotaxis_model_with_gaps(profiles, form, tolerance):
    observed = profiles.copy()
    observed[3, 0, 20] = observed[5, 1, 44] = np.nan
    fit = gradient_matching(Problem(Haptotaxis(), Assay(), observed, NOISE), form=form)
    np.testing.assert_allclose(fit.summary().estimate, list(PAPER_VALUES.values()), rtol=tolerance)


def test_a_fixed_parameter_moves_the_others_of_its_equation_only(profiles):
    fit = gradient_matching(Problem(Haptotaxis(), Assay(), profiles, NOISE, {"dn": 0.015}))
    assert "dn" not in fit.estimate and abs(fit.estimate["gamma"] / 0.05 - 1) > 0.02
    assert fit.estimate["dm"] == pytest.approx(0.01, rel=0.005)


def test_only_equations_whose_fields_were_measured_count(profiles):
    fit = gradient_matching(Problem(Haptotaxis(), Assay(fields="fm"), profiles[:, 1:], NOISE))
    assert fit.estimate["eta"] == pytest.approx(10, rel=0.005)
    assert fit.unmatched == ("dn", "gamma", "r", "dm", "alpha") and not fit.converged
    with pytest.raises(InputError, match="every field of at least one equation"):
        gradient_matching(Problem(Haptotaxis(), Assay(fields="n"), profiles[:, :1], NOISE))


@pytest.mark.parametrize("form", ["weak", "spline"])
def test_fishers_travelling_wave_gives_all_three_parameters(form):
    # Ablowitz and Zeppetella (1979)
    times, x = np.linspace(0, 96, 17), np.linspace(-1000, 2000, 61)
    phase = x * np.sqrt(0.06 / 3000) - 5 * 0.06 * times[:, None, None] / 6
    assay = Assay(times, x, ["density"], box=(-1000, 2000), cells=4)
    problem = Problem(Fisher(), assay, 2e-3 / (1 + np.exp(phase)) ** 2, NOISE)
    estimates = gradient_matching(problem, form=form).summary().estimate
    np.testing.assert_allclose(estimates, [500, 0.06, 2e-3], rtol=0.02)


def test_a_model_without_equations_is_refused():
    class Constant(Model):
        parameters = {"level": Parameter(Uniform(0, 1))}

        def __call__(self, params, times):
            return params["level"] + 0 * times

    with pytest.raises(InputError, match="Constant is no PDE or ODE"):
        gradient_matching(Problem(Constant(), np.arange(5.0), np.ones(5), NOISE))


def test_an_exact_solution_in_2d():
    times, x = np.linspace(0, 20, 9), np.linspace(0, 1, 15)
    points = np.stack(np.meshgrid(x, x), -1).reshape(-1, 2)
    ripple = np.cos(np.pi * points[:, 0]) * np.cos(2 * np.pi * points[:, 1])
    t = times[:, None, None]
    observed = np.exp(0.05 * t) * (1 + ripple * np.exp(-0.002 * 5 * np.pi**2 * t))
    priors = {"K": 1e9, "D": Uniform(0, 1)}
    problem = Problem(Fisher(), Assay(times, points, ["density"], cells=4), observed, NOISE, priors)
    np.testing.assert_allclose(
        gradient_matching(problem).summary().estimate, [0.002, 0.05], rtol=0.01
    )


def test_smoothing_removes_most_noise_and_adds_no_bias():
    x = np.linspace(0, 1, 200)
    truth = np.exp(np.sin(6 * x))
    noisy = np.random.default_rng(0).gamma(16, truth / 16)
    relative = smooth([x], noisy).values([x]) / truth - 1
    assert relative.std() < 0.08 and abs(relative.mean() - np.mean(noisy / truth - 1)) < 0.01


def test_gaps_are_filled_from_their_own_line_first():
    values = np.array([[0, np.nan, 2], [np.nan] * 3, [4, 5, 6]])
    filled = fill_gaps([np.arange(3.0)] * 2, values)
    np.testing.assert_allclose(filled, [[0, 1, 2], [2, 3, 4], [4, 5, 6]])

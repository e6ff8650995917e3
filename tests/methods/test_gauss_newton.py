import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal, Uniform
from scipy import optimize, stats

from difftumor import Model, Parameter, Problem, noise, nuts
from difftumor.methods.frozen_jacobian import FrozenJacobian
from difftumor.methods.gauss_newton import gauss_newton

TIMES = np.linspace(0, 3, 30)


class Decay(Model):
    parameters = {"level": Parameter(Normal(0, 10)), "rate": Parameter(Uniform(0, 3))}

    def __call__(self, params, times):
        return params["level"] * jnp.exp(-params["rate"] * times)


def test_it_finds_the_mode_that_scipy_finds():
    observed = np.random.default_rng(0).normal(1, 0.1, 30) * 4 * np.exp(-0.8 * TIMES)
    observed[3] = np.nan

    def loss(x):
        mean = x[0] * np.exp(-x[1] * TIMES)
        return x[0] ** 2 / 200 - np.nansum(stats.norm.logpdf(observed, mean, x[2] * mean))

    mode = optimize.minimize(loss, [4, 0.8, 0.1], method="Nelder-Mead", tol=1e-9).x
    fit = gauss_newton(Problem(Decay(), TIMES, observed, noise.Normal(cv=Uniform(0, 1))))
    assert fit.converged
    np.testing.assert_allclose(fit.summary().estimate, mode, rtol=2e-3)


def test_nuts_with_frozen_slopes_and_a_borrowed_mass_is_still_exact():
    observed = np.exp(-0.8 * TIMES)
    problem = Problem(Decay(), TIMES, observed, noise.Normal(sd=0.25), {"level": 1.0})
    # Slopes that are a fifth too small steer badly, but must not change the draws.
    frozen = FrozenJacobian(problem.model, {"rate": jnp.asarray(-0.8 * TIMES * observed)})
    start = gauss_newton(problem)
    fit = nuts(eqx.tree_at(lambda p: p.model, problem, frozen), start=start, draws=12_000)
    rates = np.linspace(0, 3, 3001)
    density = np.exp(-8 * np.sum((np.exp(-rates[:, None] * TIMES) - observed) ** 2, 1))
    exact = np.interp([0.05, 0.5, 0.95], np.cumsum(density) / density.sum(), rates)
    assert fit.converged
    assert np.quantile(fit.samples["rate"], [0.05, 0.5, 0.95]) == pytest.approx(exact, abs=0.025)

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.distributions import Gamma, Uniform
from scipy import integrate, stats

from difftumor import InputError, Model, Parameter, Problem, noise
from difftumor.methods import abc
from difftumor.methods.abc_bcd import Stage, abc_bcd
from difftumor.methods.abc_smc import abc_smc

TIMES = np.linspace(0.5, 4, 8)


class Rate(Model):
    parameters = {"rate": Parameter(Gamma(2.0, 1.0))}

    def __call__(self, params, design):
        return params["rate"] * design


class Decays(Model):
    """Two curves whose parameters differ by 18 orders of size. The solve fails past `limit`."""

    parameters = {"slow": Parameter(Uniform(0.0, 1e-9)), "fast": Parameter(Uniform(0.0, 1e9))}

    def __call__(self, params, design):
        times, limit = design
        first = jnp.exp(-1e9 * params["slow"] * times)
        curves = jnp.stack([first, first * jnp.exp(-1e-9 * params["fast"] * times), 0 * times], 1)
        return jnp.where(params["fast"] > limit, jnp.nan, curves)


def decays(limit=np.inf):
    observed = np.array(Decays()({"slow": 2e-10, "fast": 3e8}, (TIMES, np.inf)))
    observed[2, 0] = np.nan
    return Problem(Decays(), (TIMES, np.asarray(limit)), observed, noise.Normal(sd=0.01))


def total(data):
    return data.sum()


def test_smc_finds_a_known_skewed_posterior():
    # The total of Poisson counts is sufficient, so at tolerance 0 ABC is exact: Gamma(5, 7).
    problem = Problem(Rate(), np.ones(6), [0, 1, 0, 2, 0, 0], noise.Poisson())
    fit = abc_smc(problem, summary=total, tolerance=0, particles=4000)
    assert fit.converged and len(fit.rounds) > 2
    assert stats.kstest(fit.samples["rate"], stats.gamma(5, scale=1 / 7).cdf).statistic < 0.03


def test_smc_survives_bad_scales_failed_solves_and_missing_data():
    fit = abc_smc(decays(limit=7e8), particles=500)
    assert fit.converged and fit.diagnostics["failed_solves"] > 0
    table = fit.summary()
    np.testing.assert_allclose(table.estimate, [2e-10, 3e8], rtol=0.03)
    assert np.all(table.sd < 0.1 * table.estimate)
    assert fit.history().distance.is_monotonic_decreasing


def test_smc_repeats_with_the_seed_and_reports_a_missed_tolerance():
    first, second = (abc_smc(decays(), tolerance=1e-6, max_solves=6000) for _ in range(2))
    np.testing.assert_array_equal(first.samples["fast"], second.samples["fast"])
    assert "tolerance fell to" in first.failures[-1]
    assert first.diagnostics["solves"] < 6500


def test_smc_weights_undo_a_start():
    plain = abc_smc(decays(), tolerance=0.07)
    started = abc_smc(decays(), tolerance=0.07, start=plain, seed=1)
    assert started.diagnostics["solves"] < plain.diagnostics["solves"]
    np.testing.assert_allclose(started.summary().sd, plain.summary().sd, rtol=0.12)


def test_bcd_survives_zero_variances_and_gives_no_interval():
    stages = [Stage(0.9, (0,), keep=("slow",)), Stage(0.99)]
    fit = abc_bcd(decays(limit=7e8), stages=stages, particles=2000)
    assert fit.converged and fit.draws is None and fit.diagnostics["failed_solves"] > 0
    np.testing.assert_allclose(fit.summary().estimate, [2e-10, 3e8], rtol=0.003)
    last_of_first, first_of_second = (
        [r.samples for r in fit.rounds if r.stage == stage][at] for stage, at in ((1, -1), (2, 0))
    )
    assert first_of_second["slow"].std() == pytest.approx(last_of_first["slow"].std(), rel=0.2)
    assert first_of_second["fast"].std() == pytest.approx(1e9 / 12**0.5, rel=0.1)


def test_bcd_reports_a_stage_that_does_not_end():
    assert "stage 1" in abc_bcd(decays(), particles=2000, max_rounds=2).failures[0]


@pytest.mark.parametrize("method", [abc_bcd, abc_smc])
def test_weights_that_are_all_zero_are_refused(method):
    with pytest.raises(InputError, match="no finite distance"):
        method(decays(limit=-1.0), particles=2000)


@given(st.floats(-2, 2), st.floats(0.1, 3), st.floats(0.1, 3))
def test_bhattacharyya_is_minus_the_log_of_the_overlap(shift, first, second):
    x = np.linspace(-30, 30, 6001)
    overlap = np.sqrt(stats.norm.pdf(x, shift, first) * stats.norm.pdf(x, 0, second))
    distance = abc.bhattacharyya((shift, first**2), (0.0, second**2))
    assert distance == pytest.approx(-np.log(integrate.trapezoid(overlap, x)), abs=1e-8)

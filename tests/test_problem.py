import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from difftumor import InputError, Problem, noise
from tests.toys import DAYS, Line, exact_rates, line_problem, rates_problem

AT = {"level": 1.2, "slope": 0.4}
MEAN = 1.2 + 0.4 * DAYS
COUNTS = np.array([1.0, 2, 2, 3, 2, 4, 3, 5])


@pytest.mark.parametrize(
    ("model", "reference"),
    [
        (noise.Normal(sd=0.3), stats.norm(MEAN, 0.3).logpdf),
        (noise.Normal(sd=0.3, cv=0.1), stats.norm(MEAN, np.hypot(0.3, 0.1 * MEAN)).logpdf),
        (noise.StudentT(sd=0.3, df=5), stats.t(5, MEAN, 0.3).logpdf),
        (noise.LogNormal(0.2), stats.lognorm(0.2, scale=MEAN).logpdf),
        (noise.Poisson(), stats.poisson(MEAN).logpmf),
    ],
)
def test_likelihood_matches_scipy_and_skips_missing_values(model, reference):
    problem = Problem(Line(), DAYS, np.where(DAYS == 3, np.nan, COUNTS), model)
    value, gradient = jax.value_and_grad(problem.log_likelihood)(AT)
    assert value == pytest.approx(reference(COUNTS)[DAYS != 3].sum())
    assert np.isfinite(list(gradient.values())).all()
    assert problem.observation_count == 7


def test_the_sd_of_a_missing_value_does_not_reach_the_gradient():
    observed, kept = np.where(DAYS == 3, np.nan, COUNTS), DAYS != 3
    gappy = Problem(Line(), DAYS, observed, noise.Normal(sd=0.1 * observed))
    whole = Problem(Line(), DAYS[kept], COUNTS[kept], noise.Normal(sd=0.1 * COUNTS[kept]))
    found, expected = (jax.grad(p.log_density)(jnp.ones(2)) for p in (gappy, whole))
    np.testing.assert_allclose(found, expected)


@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_prior_is_zero_outside_its_range():
    assert rates_problem().log_prior({"skewed": 1.0, "bounded": 3.5}) == -np.inf


@given(st.floats(-8, 8), st.floats(-8, 8))
def test_positions_and_parameters_are_inverse(a, b):
    problem = rates_problem()
    back = problem.unconstrain(problem.constrain(jnp.array([a, b])))
    np.testing.assert_allclose(back, [a, b], atol=1e-9)


def test_a_number_fixes_a_parameter_and_a_prior_frees_the_noise():
    problem = Problem(Line(), DAYS, COUNTS, noise.Normal(dist.HalfNormal(1.0)), {"level": 1.2})
    assert problem.names == ("slope", "noise_sd")
    expected = stats.norm(MEAN, 0.7).logpdf(COUNTS).sum()
    assert problem.log_likelihood({"slope": 0.4, "noise_sd": 0.7}) == pytest.approx(expected)


def test_new_data_of_the_same_shape_do_not_recompile():
    traces = []

    @jax.jit
    def density(problem):
        traces.append(1)
        return problem.log_density(jnp.zeros(2))

    assert density(line_problem(0)) != density(line_problem(1))
    assert len(traces) == 1


def test_problem_is_a_numpyro_program():
    chains = numpyro.infer.MCMC(
        numpyro.infer.NUTS(rates_problem()), num_warmup=300, num_samples=4000, progress_bar=False
    )
    chains.run(jax.random.key(0))
    for name, cdf in exact_rates()[0].items():
        assert stats.kstest(chains.get_samples()[name], cdf).statistic < 0.04


def test_mistakes_are_named():
    with pytest.raises(InputError, match="no parameter 'slop'"):
        Problem(Line(), DAYS, COUNTS, noise.Poisson(), {"slop": 1})
    with pytest.raises(InputError, match="prior of slope is discrete"):
        Problem(Line(), DAYS, COUNTS, noise.Poisson(), {"slope": dist.Bernoulli(0.5)})
    with pytest.raises(InputError, match=r"predicts shape \(8,\)"):
        Problem(Line(), DAYS, COUNTS[:3], noise.Poisson()).log_likelihood(AT)


def test_masked_values_are_missing_and_infinite_ones_are_named():
    problem = Problem(Line(), DAYS, np.ma.masked_greater(COUNTS, 4), noise.Poisson())
    assert problem.then(DAYS, np.ma.masked_less(COUNTS, 2)).observation_count == 14
    assert problem.log_likelihood(AT) == pytest.approx(
        stats.poisson(MEAN).logpmf(COUNTS)[:-1].sum()
    )
    with pytest.raises(InputError, match=r"observed\[3\] is infinite"):
        problem.observing(np.where(DAYS == 3, np.inf, COUNTS))


def test_default_priors_reach_for_priors():
    class Sized(Line):
        scale: float = 0.0

        def for_priors(self, priors):
            return Sized(priors["slope"].scale)

    assert Problem(Sized(), DAYS, COUNTS, noise.Poisson()).model.scale == 2


def test_a_problem_keeps_its_own_copy_of_the_arrays():
    buffers = [(DAYS.copy(), COUNTS.copy(), np.ones(8)) for _ in range(20)]  # of any alignment
    problems = [Problem(Line(), days, counts, noise.Normal(sds)) for days, counts, sds in buffers]
    for array in (array for arrays in buffers for array in arrays):
        array += 1
    for problem in problems:
        assert problem.log_likelihood(AT) == pytest.approx(stats.norm(MEAN).logpdf(COUNTS).sum())


def test_lists_and_series_become_arrays_and_rounded_times_are_named():
    problem = Problem(Line(), pd.Series(DAYS), COUNTS, noise.Normal(list(COUNTS)))
    assert problem.log_likelihood(AT) == pytest.approx(
        stats.norm(MEAN, COUNTS).logpdf(COUNTS).sum()
    )
    with pytest.raises(InputError, match="does not apply"):
        problem.then(DAYS + 1, COUNTS)
    with pytest.raises(InputError, match=r"float32.*configure"):
        Problem(Line(), np.float32(1.7e9 + 60 * DAYS), COUNTS, noise.Poisson())


def test_noise_can_be_the_first_name_that_a_program_uses():
    subprocess.run(
        [sys.executable, "-c", "import difftumor; difftumor.noise.Normal(1)"], check=True
    )

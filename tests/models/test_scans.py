import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats

from difftumor import Problem
from difftumor.models.radiotherapy import (
    Course,
    Exponential,
    Gompertz,
    Growth,
    Radiotherapy,
    scale_priors,
)
from difftumor.models.scans import ScanModel, ScanNoise, Scans
from difftumor.models.schedules import convert_doses

DAYS = np.array([10.0, 25.0, 30.0, 50.0, 70.0])
OBSERVED = np.array([1.0, 1.4, 1.4, np.nan, np.nan])
PARAMS = {"growth_rate": 0.01}


def build_problem(hold_time=None, limits=None):
    design, noise = (
        Scans(Course(DAYS), limits, np.zeros(2)),
        ScanNoise(0.05, 0.02, 0.3, 0.0, hold_time),
    )
    return Problem(ScanModel(Growth(Exponential())), design, OBSERVED, noise)


def compute_density(rows):
    """The starting scan's noise is in each later ratio."""
    days = DAYS[rows]
    scale = 0.05**2 * (1 + np.eye(len(rows))) + 0.02**2 * np.minimum.outer(days, days)
    joint = stats.multivariate_t(np.log(np.exp(0.01 * days) + 0.3), scale / 1.3**2, 5)
    logs = np.log(OBSERVED[rows] + 0.3)
    return joint.logpdf(logs) - logs.sum()


def compute_log_likelihood(problem):
    return float(eqx.filter_jit(problem.log_likelihood)(PARAMS))


def test_the_likelihood_is_a_multivariate_student_t():
    assert compute_log_likelihood(build_problem()) == pytest.approx(compute_density([0, 1, 2]))


def test_repeated_readings_are_scored_and_sampled_as_a_point_mass():
    problem = build_problem(hold_time=40.0)
    expected = -10 / 40 + np.log(1 - np.exp(-15 / 40)) - 5 / 40 + compute_density([1])
    assert compute_log_likelihood(problem) == pytest.approx(expected)

    def sample_both(key):
        return problem.simulate(key, PARAMS), problem.forecast(key, PARAMS)

    new, later = jax.jit(jax.vmap(sample_both))(jax.random.split(jax.random.key(0), 4000))
    np.testing.assert_allclose(np.mean(new == 1, 0), np.exp(-DAYS / 40), atol=0.025)
    np.testing.assert_allclose(np.mean(later == 1.4, 0)[3:], np.exp([-0.5, -1]), atol=0.025)


def test_a_scan_below_a_limit_counts_as_the_tail():
    problem = build_problem(limits=np.array([1.05, *[-np.inf] * 4])).observing([0.5, *[np.nan] * 4])
    z = 1.3 * np.log(1.35 / (np.exp(0.1) + 0.3)) / np.sqrt(2 * 0.05**2 + 10 * 0.02**2)
    assert compute_log_likelihood(problem) == pytest.approx(stats.t.logcdf(z, 5), abs=0.005)


def test_priors_scale_with_time_and_size():
    patients, rats = (scale_priors(Radiotherapy(Gompertz()), *x) for x in ((40, 1), (4, 20)))
    factors = {name: np.exp(rats[name].loc - patients[name].loc) for name in rats}
    expected = {"growth_rate": 10, "capacity": 20, "radiosensitivity": 1, "clearance_rate": 10}
    assert factors == pytest.approx(expected)
    assert scale_priors(Growth(Exponential(True)), 4, 20)["growth_rate"].scale == pytest.approx(0.2)


def test_converted_doses_have_the_effect_of_another_alpha_beta():
    doses = np.array([0.0, 1.0, 2.0, 8.0])
    converted = convert_doses(doses, 3.0, Radiotherapy(), 2.0)
    np.testing.assert_allclose(converted * (10 + converted) / 24, doses * (3 + doses) / 10)

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from difftumor.models.removal import (
    Overdispersed,
    Removal,
    Steps,
    estimate_constant_total,
    removal_problem,
)

CONSTANT = {"total": 1000.0, "detection": 0.3, "trend": 0.0, "bend": 0.0}


@jax.jit
def predict(params, steps):
    return Removal()(params, steps), Removal().remainder(params, steps)


def test_constant_detection_is_geometric():
    counts, remainder = predict(CONSTANT, Steps.up_to(8))
    np.testing.assert_allclose(counts, 300 * 0.7 ** np.arange(8))
    np.testing.assert_allclose(remainder, 1000 * 0.7**8)


@given(st.floats(0.01, 0.99), st.floats(-2, 4), st.floats(-4, 4), st.integers(1, 8))
def test_found_and_missed_cells_add_up(detection, trend, bend, last):
    params = CONSTANT | {"detection": detection, "trend": trend, "bend": bend}
    counts, remainder = predict(params, Steps.up_to(last, 8))
    assert np.sum(np.asarray(counts)[:last]) + remainder == pytest.approx(1000)


def test_gradients_match_finite_differences():
    problem = removal_problem([30, 90, 70, 20, 0, 3])
    position = np.array([5.4, 0.3, 1.0, 0.2, -1.0, -1.5])
    check_grads(jax.jit(lambda at: problem.log_density(at)), (position,), 1, eps=1e-5)


def test_noise_has_the_stated_variance():
    law = Overdispersed(clump=4.0, cv=0.1)({}, np.array(200.0))
    assert (law.mean, law.variance) == pytest.approx((200, 5 * 200 + 20**2))


def test_the_problem_simulates_the_remainder_with_the_extrapolation_term():
    params = CONSTANT | {"noise_clump": 4.0, "noise_cv": 0.1}
    for constant, variation in ((True, 0.01), (False, 1.01)):
        problem = removal_problem([300, 210, 147], constant=constant)
        mean, variance = eqx.filter_jit(
            lambda p: (p.predict(params), p.measurement(params).variance)
        )(problem)
        assert (mean[-1], variance[-1]) == pytest.approx((343, 5 * 343 + variation * 343**2))
        assert variance[0] == pytest.approx(5 * 300 + 30**2)


def test_newton_matches_closed_forms():
    assert estimate_constant_total([60, 20]) == pytest.approx(
        60**2 / (60 - 20)
    )  # Seber and Le Cren's
    assert estimate_constant_total(300 * 0.7 ** np.arange(6)) == pytest.approx(1000)
    assert np.isnan(estimate_constant_total([5, 6, 7]))

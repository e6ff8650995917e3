"""The growth models, against SciPy's solution of the equations in their docstrings."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import difftumor as dt
from difftumor.models import growth

DAYS = np.array([0.0, 2, 5, 11, 30])
V0, A, B, K, SLOPE, KILL, RESISTANCE = 80.0, 0.2, 0.06, 1500.0, 40.0, 0.3, 0.08
POTENCY, ELIMINATION, TRANSIT = 0.01, 0.7, 0.5
PARAMS = {"initial_volume": V0, "growth_rate": A, "decay_rate": B, "capacity": K, "exponent": 0.6}
PARAMS |= {"linear_rate": SLOPE, "kill_rate": KILL, "resistance_rate": RESISTANCE}
PARAMS |= {"potency": POTENCY, "elimination_rate": ELIMINATION, "transit_rate": TRANSIT}


def solve_by_scipy(compute_derivatives, initial_state):
    return solve_ivp(compute_derivatives, (0, 30), initial_state, t_eval=DAYS, rtol=1e-10).y


@pytest.mark.parametrize(
    ("model", "compute_derivative"),
    [
        (growth.ExponentialGrowth, lambda t, v: A * v),
        (growth.LogisticGrowth, lambda t, v: A * v * (1 - v / K)),
        (growth.GompertzGrowth, lambda t, v: A * np.exp(-B * t) * v),
        (growth.ReducedGompertzGrowth, lambda t, v: B * v * np.log(K / v)),
        (growth.BertalanffyGrowth, lambda t, v: 3 * B * v * (np.cbrt(K / v) - 1)),
        (growth.PowerLawGrowth, lambda t, v: A * V0 * (v / V0) ** 0.6),
        (growth.ExponentialLinearGrowth, lambda t, v: np.minimum(A * v, SLOPE)),
        (growth.Claret, lambda t, v: (A - KILL * np.exp(-RESISTANCE * t)) * v),
        (growth.Stein, lambda t, v: V0 * (A * np.exp(A * t) - KILL * np.exp(-KILL * t))),
    ],
)
def test_a_closed_form_solves_its_equation(model, compute_derivative):
    expected = solve_by_scipy(compute_derivative, [V0])[0]
    np.testing.assert_allclose(model()(PARAMS, DAYS), expected, rtol=1e-6)


def compute_kill_rate(t):
    """Of a bolus of 30 on day 0, and an infusion of 60 from day 3 to day 7."""
    infused = np.clip(t - 3, 0, 4)
    infusion = 15 / ELIMINATION * np.expm1(ELIMINATION * infused) * np.exp(-ELIMINATION * (t - 3))
    return POTENCY * ELIMINATION * (30 * np.exp(-ELIMINATION * t) + infusion)


def compute_simeoni_derivatives(t, x):
    rate = A / (1 + (A * x.sum() / SLOPE) ** 20) ** (1 / 20)
    hit = compute_kill_rate(t) * x[0]
    return [rate * x[0] - hit, hit - TRANSIT * x[1], *(TRANSIT * (x[1:3] - x[2:]))]


@pytest.mark.parametrize(
    ("model", "compute_derivatives", "initial_state"),
    [
        (
            growth.DosedClaret,
            lambda t, v: (A - compute_kill_rate(t) * np.exp(-RESISTANCE * t)) * v,
            [V0],
        ),
        (
            growth.Koch,
            lambda t, v: (2 * A * SLOPE / (2 * A * v + SLOPE) - compute_kill_rate(t)) * v,
            [V0],
        ),
        (growth.Simeoni, compute_simeoni_derivatives, [V0, 0, 0, 0]),
    ],
)
def test_a_bolus_and_an_infusion_act_as_stated(model, compute_derivatives, initial_state):
    regimen = dt.DosingRegimen(DAYS, [0, 3], [30, 60], "drug", dose_durations=[0, 4])
    expected = solve_by_scipy(compute_derivatives, initial_state).sum(0)
    np.testing.assert_allclose(model()(PARAMS, regimen), expected, rtol=1e-4)


def test_steins_treatment_starts_with_the_first_positive_dose():
    regimen = dt.DosingRegimen(DAYS, [1, 5, 9], [0, 10, 10])
    treated = np.maximum(DAYS - 5, 0)
    expected = V0 * np.exp(A * (DAYS - treated)) * (np.exp(-KILL * treated) + np.expm1(A * treated))
    np.testing.assert_allclose(growth.Stein()(PARAMS, regimen), expected)

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp

from difftumor import InputError
from difftumor.models.radiotherapy import (
    LAWS,
    Course,
    Gompertz,
    Growth,
    GrowthLaw,
    Logistic,
    Radiotherapy,
)

PARAMS = {"growth_rate": 0.05, "capacity": 2.5, "radiosensitivity": 0.1, "clearance_rate": 0.06}
# Twice-daily fractions, a weekend, scans at the time of a fraction, and one long after the last.
COURSE = Course(
    days=np.array([0.0, 1.0, 1.1, 4.0, 6.0, 7.0, 40.0]),
    fraction_days=np.array([0.0, 1.0, 1.25, 2.0, 3.0, 4.0, 4.25, 7.0]),
    doses=np.array([2.0, 1.8, 1.5, 2.0, 2.0, 1.8, 1.5, 8.0]),
    start_volume=12.0,
    start_day=-3.0,
)


class Numerical(GrowthLaw):
    """A law without its closed form, as a user would give it."""

    law: GrowthLaw
    parameters = Gompertz().parameters

    def rate(self, volume, params):
        return self.law.rate(volume, params)


def by_scipy(compartments, day):
    def slope(_, y):
        return [0.05 * y[0] * (1 - y[0] / 30), -0.06 * y[1]]

    state, now = np.array([12.0, 0.0]), -3.0
    given = COURSE.fraction_days < day
    for then, dose in zip(
        [*COURSE.fraction_days[given], day], [*COURSE.doses[given], 0], strict=True
    ):
        state, now = solve_ivp(slope, (now, then), state, rtol=1e-11, atol=1e-12).y[:, -1], then
        killed = state[0] * (1 - np.exp(-0.1 * dose - 0.01 * dose**2))
        state += [-killed, killed * (compartments == 2)]
    return state.sum()


@pytest.mark.parametrize("compartments", [1, 2])
def test_an_irregular_course_matches_scipy(compartments):
    found = jax.jit(Radiotherapy(Logistic(), compartments).__call__)(PARAMS, COURSE)
    np.testing.assert_allclose(found, [by_scipy(compartments, d) for d in COURSE.days], rtol=1e-8)


@pytest.mark.parametrize("name", LAWS)
def test_closed_forms_match_diffrax(name):
    models = Radiotherapy(LAWS[name]()), Radiotherapy(Numerical(LAWS[name]()))
    both = jax.jit(lambda params: [model(params, COURSE) for model in models])
    for changed in ({}, {"capacity": 0.3}, {"radiosensitivity": 0.75}):
        np.testing.assert_allclose(*both(PARAMS | changed), rtol=1e-8)


@pytest.mark.parametrize("law", [*(law() for law in LAWS.values()), Numerical(Gompertz())])
def test_gradients_in_parameters_and_doses_match_finite_differences_under_pmap(law):
    point, unravel = ravel_pytree((PARAMS, COURSE.doses))

    def total(point):
        params, doses = unravel(point)
        return jnp.log(Radiotherapy(law)(params, COURSE._replace(doses=doses))).sum()

    steps = 1e-4 * np.diag(point)
    values, gradients = jax.pmap(jax.vmap(jax.value_and_grad(total)))(
        np.stack([point + steps, point - steps])
    )
    differences = (values[0] - values[1]) / (2 * np.diag(steps))
    np.testing.assert_allclose(gradients.mean((0, 1)), differences, rtol=1e-6, atol=1e-9)


def test_padding_changes_nothing():
    padded = COURSE._replace(
        days=np.pad(COURSE.days, (0, 2), "edge"),
        fraction_days=np.pad(COURSE.fraction_days, (0, 3)),
        doses=np.pad(COURSE.doses, (0, 3)),
    )
    model = jax.jit(Radiotherapy(Gompertz()).__call__)
    np.testing.assert_allclose(model(PARAMS, padded)[:-2], model(PARAMS, COURSE), rtol=1e-12)


def test_growth_alone_is_the_law():
    days = np.arange(5.0, 80, 10)
    exact = 4 * 2.5 ** (1 - np.exp(-0.05 * days))
    found = jax.jit(Growth(Gompertz()).__call__)(PARAMS, Course(days, start_volume=4.0))
    np.testing.assert_allclose(found, exact, rtol=1e-12)


@pytest.mark.parametrize("settings", [{"compartments": 3}, {"alpha_beta": 0.0}])
def test_impossible_settings_are_refused(settings):
    with pytest.raises(InputError):
        Radiotherapy(**settings)

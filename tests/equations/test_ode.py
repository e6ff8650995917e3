"""Each compilation takes seconds, so the tests share a few models and array shapes."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec
from scipy.integrate import solve_ivp

import difftumor as dt
from difftumor.equations.solution import Status
from difftumor.equations.solvers.ode_steps import Rosenbrock, compute_step


def declare_parameters(*names):
    return dict.fromkeys(names, dt.Parameter(dist.LogNormal()))


class Elimination(dt.ODE):
    parameters = declare_parameters("rate")

    def compute_initial_state(self, params):
        return {"plasma": 1.0, "tissue": jnp.zeros(2)}

    def compute_derivatives(self, params, state, t):
        return jax.tree.map(lambda amount: -params["rate"] * amount, state)


def build_regimen(times, dose_times, amounts, durations, initial_time=-2.0):
    compartments = ["plasma", "tissue", "plasma"]
    return dt.DosingRegimen(
        times,
        dose_times,
        amounts,
        compartments,
        dose_durations=durations,
        initial_time=initial_time,
    )


def compute_exact_elimination(rate, times, dose_times, amounts, durations, initial_time=-2.0):
    elapsed, is_bolus = times[:, None] - dose_times, durations == 0
    infused = jnp.clip(elapsed, 0, durations)
    retained = -jnp.expm1(-rate * infused) / rate / jnp.where(is_bolus, 1, durations)
    parts = (
        amounts * jnp.exp(-rate * (elapsed - infused)) * jnp.where(is_bolus, elapsed > 0, retained)
    )
    plasma = jnp.exp(-rate * (times - initial_time)) + parts[:, 0] + parts[:, 2]
    return {"plasma": plasma, "tissue": parts[:, [1, 1]]}


def draw_arrays(low, high, size):
    return st.lists(st.integers(low, high).map(float), min_size=size, max_size=size).map(np.array)


@given(draw_arrays(-2, 8, 4), draw_arrays(-2, 8, 3), draw_arrays(0, 9, 3), draw_arrays(0, 2, 3))
def test_boluses_and_infusions_in_any_order_match_the_exact_solution(
    times, starts, amounts, durations
):
    result = Elimination()({"rate": 0.7}, build_regimen(times, starts, amounts, durations))
    for name, expected in compute_exact_elimination(0.7, times, starts, amounts, durations).items():
        np.testing.assert_allclose(result[name], expected, rtol=1e-5)


def test_other_values_compile_nothing(caplog):
    Elimination()({"rate": 0.7}, build_regimen([1, 2, 3, 4], [0, 1, 2], 1, 0))
    with jax.log_compiles():
        Elimination()({"rate": 2}, build_regimen([4, 1, 1, 7], [3, 2, 1], [1, 2, 3], [0, 1, 0], 0))
    assert "Compiling" not in caplog.text


def test_gradients_reach_every_number_of_a_traced_regimen():
    # The dose of 0 excites no state, so only the sensitivities' error control resolves its decay.
    arguments = 3.0, [9.0, 0.5, 2.0, 5.0], [1.0, 0.2, 1.5], [2.0, 0.0, 1.0], [0.3, 0.4, 1.0], -2.0
    point, unravel = ravel_pytree([jnp.asarray(argument) for argument in arguments])

    def solve(point):
        rate, *design = unravel(point)
        return ravel_pytree(Elimination()({"rate": rate}, build_regimen(*design)))[0]

    def solve_exactly(point):
        return ravel_pytree(compute_exact_elimination(*unravel(point)))[0]

    jacobian, expected = (jax.jit(jax.jacrev(f))(point) for f in (solve, solve_exactly))
    np.testing.assert_allclose(jacobian, expected, rtol=1e-4, atol=1e-5)


def test_traced_invalid_times_have_a_status():
    valid = build_regimen([1, 2, 3, 4], [0, 1, 2], 1, 0)
    for name, value in [("observation_times", -3), ("dose_times", np.nan), ("dose_durations", -1)]:
        invalid = eqx.tree_at(
            lambda r, name=name: getattr(r, name),
            valid,
            replace_fn=lambda x, value=value: 0 * x + value,
        )
        solution = Elimination().compute_solution({"rate": 1.0}, invalid)
        assert solution.status == Status.invalid_times and np.isnan(solution.states["plasma"]).all()


class Logistic(dt.ODE):
    parameters = declare_parameters("rate", "initial")

    def compute_initial_state(self, params):
        return {"volume": params["initial"]}

    def compute_derivatives(self, params, state, t):
        return {"volume": params["rate"] * state["volume"] * (1 - state["volume"])}


def solve_logistic(point, model=None):
    params = {"rate": point[0], "initial": point[1]}
    return (model or Logistic())(params, np.array([1.0, 6.0]))["volume"].sum()


def solve_logistic_exactly(point):
    return jnp.sum(1 / (1 + (1 / point[1] - 1) * jnp.exp(-point[0] * np.array([1.0, 6.0]))))


POINTS = np.array([[0.5, 0.1], [4.0, 1.0], [1.0, 3.0], [0.2, 0.5]])  # The second is an equilibrium.
EXPLICIT = Logistic(solver=diffrax.Tsit5())


def test_the_gradient_of_a_batch_works_under_shard_map():
    mesh, split = Mesh(np.array(jax.devices()), ("items",)), PartitionSpec("items")
    solve = jax.shard_map(jax.vmap(solve_logistic), mesh=mesh, in_specs=split, out_specs=split)
    gradient = jax.jit(jax.grad(lambda points: solve(points).sum()))(POINTS)
    expected = jax.jit(jax.vmap(jax.grad(solve_logistic_exactly)))(POINTS)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-5)


def test_second_derivatives_work_under_pmap():
    # Reverse over reverse also covers forward mode: both orders are transposes of a JVP.
    hessian = jax.pmap(jax.jacrev(jax.grad(lambda p: solve_logistic(p, EXPLICIT))))(POINTS[:2])
    expected = jax.jit(jax.vmap(jax.hessian(solve_logistic_exactly)))(POINTS[:2])
    np.testing.assert_allclose(hessian, expected, rtol=1e-4, atol=1e-5)


def test_an_implicit_diffrax_solver_is_accepted():
    result = solve_logistic(POINTS[0], Logistic(solver=diffrax.Kvaerno5()))
    np.testing.assert_allclose(result, solve_logistic_exactly(POINTS[0]), rtol=1e-5)


def compute_robertson_rates(y, rate=0.04):
    forward, backward, dimerization = rate * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [backward - forward, forward - backward - dimerization, dimerization]


class Robertson(dt.ODE):
    parameters = declare_parameters("rate", "units")

    def compute_initial_state(self, params):
        return {"species": params["units"] * np.array([1.0, 0.0, 0.0])}

    def compute_derivatives(self, params, state, t):
        rates = compute_robertson_rates(state["species"] / params["units"], params["rate"])
        return {"species": params["units"] * jnp.stack(rates)}


def test_a_stiff_system_and_its_derivative_match_scipy_in_any_units():
    times = 4 * 10.0 ** np.arange(-1, 9)

    def solve_with_scipy(rate):
        return solve_ivp(
            lambda _, y: compute_robertson_rates(y, rate),
            (0, times[-1]),
            [1, 0, 0],
            "LSODA",
            times,
            rtol=1e-11,
            atol=1e-22,
        ).y.T

    @jax.jit
    def solve(units):
        def solve_at(rate):
            return Robertson()({"rate": rate, "units": units}, times)["species"] / units

        return jax.jvp(solve_at, (0.04,), (0.04,))

    expected = solve_with_scipy(0.04)
    differences = (solve_with_scipy(0.04004) - solve_with_scipy(0.03996)) / 0.002
    for units in ([1.0, 1.0, 1.0], [1e-8] * 3, [1e9] * 3, [1e9, 1e-8, 1.0]):
        values, derivatives = solve(np.array(units))
        np.testing.assert_allclose(values, expected, rtol=1e-4)
        np.testing.assert_allclose(derivatives / expected, differences / expected, atol=1e-3)


def test_the_rosenbrock_step_has_order_4():
    @jax.jit
    def compute_error(step_size):
        y = compute_step(
            Rosenbrock(), lambda t, y: jnp.cos(t) * y**2, 0.0, step_size, jnp.ones(1), None
        )[0]
        return y[0] - 1 / (1 - jnp.sin(step_size))

    assert np.log2(compute_error(0.02) / compute_error(0.01)) == pytest.approx(5, abs=0.2)


class Difficult(dt.ODE):
    """Each parameter switches on one difficulty."""

    parameters = declare_parameters(
        "kill", "source", "transit", "blowup", "root", "frequency", "spring"
    )

    def compute_initial_state(self, params):
        return {
            "volume": 1.0,
            "onset": 0.0,
            "chain": jnp.eye(12)[0],
            "other": 1.0,
            "oscillator": jnp.zeros(2),
        }

    def compute_derivatives(self, params, state, t):
        volume, other, outflow = state["volume"], state["other"], params["transit"] * state["chain"]
        position, velocity = state["oscillator"]
        return {
            "oscillator": params["spring"] * jnp.stack([velocity, 1.3 - position - velocity]),
            "volume": -volume * (0.5 * jnp.log(volume) + params["kill"] * jnp.exp(-t)),
            "onset": params["source"] * (t > 0.7),
            "chain": jnp.append(0, outflow[:-1]) - outflow,
            "other": params["blowup"] * other**2
            + jnp.sqrt(params["root"])
            + jnp.sin(params["frequency"] * t),
        }

    def apply_dose(self, params, state, compartment, amount):
        return {"other": state["other"] * jnp.exp(-amount)}


TIMES = np.array([2.0, 20.0])


def solve_difficult(**params):
    regimen = dt.DosingRegimen(TIMES, [2, 30], [3, -1e9])  # The last dose is never reached.
    return Difficult().compute_solution(dict.fromkeys(Difficult.parameters, 0) | params, regimen)


@pytest.mark.parametrize(
    ("params", "name", "expected"),
    [
        ({}, "other", [1, np.exp(-3)]),
        ({"kill": 400}, "volume", np.exp(800 * (np.exp(-TIMES) - np.exp(-TIMES / 2)))),
        ({"source": 1e-8}, "onset", 1e-8 * (TIMES - 0.7)),
        ({"transit": 1}, "chain", np.exp(dist.Poisson(TIMES[:, None]).log_prob(np.arange(12)))),
    ],
    ids=["custom jump", "regrowth from 1e-87", "source that switches on", "transit chain"],
)
def test_relative_error_is_small_in_difficult_cases(params, name, expected):
    np.testing.assert_allclose(solve_difficult(**params).states[name], expected, rtol=1e-3)


def test_a_component_may_settle_at_0_as_a_difference_of_large_terms():
    result = solve_difficult(spring=50).states["oscillator"]
    np.testing.assert_allclose(result, [[1.3, 0]] * 2, atol=1e-9)


@pytest.mark.parametrize(
    ("params", "status"),
    [
        ({"blowup": 1}, Status.step_size_underflow),
        ({"root": -1}, Status.nonfinite),
        ({"frequency": 1e5, "root": 0}, Status.max_steps_reached),
    ],
)
def test_a_failed_solve_has_a_cause_and_no_numbers(params, status):
    solution = solve_difficult(**params)
    assert solution.status == status, Status[solution.status]
    assert all(np.isnan(values).all() for values in solution.states.values())


def test_an_edited_global_takes_effect_and_a_failure_gives_nan_observables():
    settings = {"compute_slope": jax.jit(lambda x: jnp.sum(np.array([1.0, 0.0]) + 0 * x))}

    class Linear(dt.ODE):
        parameters = {}

        def compute_initial_state(self, params):
            return {"x": 0}

        def compute_derivatives(self, params, state, t):
            return {"x": settings["compute_slope"](state["x"])}

        def compute_observables(self, params, state, design):
            return state["x"] > 1

    model = Linear(solver=diffrax.Heun())
    assert model({}, [0.5, 2]).tolist() == [0, 1]
    settings["compute_slope"] = jax.jit(lambda x: jnp.sum(np.array([np.nan, 0.0]) + 0 * x))
    assert np.isnan(model({}, [0.5, 2])).all()


@pytest.mark.parametrize(
    ("derivatives", "compartment", "message"),
    [
        (lambda s: {"plasma": s["plasm"], "tissue": 0}, "plasma", "'plasm' is not a state"),
        (lambda s: {"plasma": 0, "tisue": 0}, "plasma", "'tisue' from .* is not a state"),
        (lambda s: {"plasma": 0}, "plasma", "no derivative of 'tissue'"),
        (lambda s: {"plasma": s["tissue"], "tissue": 0}, "plasma", r"shape \(2,\) for 'plasma'"),
        (lambda s: (0, 0), "plasma", "must return a dict"),
        (lambda s: s, "gut", "compartment 'gut' is not a state"),
        (lambda s: s, None, "need a compartment"),
    ],
)
def test_a_faulty_model_is_rejected_by_name(derivatives, compartment, message):
    class Faulty(Elimination):
        def compute_derivatives(self, params, state, t):
            return derivatives(state)

    with pytest.raises(dt.InputError, match=message):
        Faulty()({"rate": 1.0}, dt.DosingRegimen([1], [0], 1, compartment))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: dt.DosingRegimen([-3, 1], initial_time=-2), "-3, which precedes initial_time=-2"),
        (lambda: dt.DosingRegimen([1], [-1], 1), "dose_times has the time -1"),
        (lambda: dt.DosingRegimen([1], [0, 1], [1, 2, 3]), "dose_amounts has 3 entries"),
        (lambda: dt.DosingRegimen([1], [0]), "dose_amounts is missing"),
        (lambda: dt.DosingRegimen([1], [0], 1, dose_durations=-1), "dose_durations must be >= 0"),
        (lambda: dt.DosingRegimen([np.nan]), "observation_times must be finite"),
        (lambda: dt.DosingRegimen([[1]]), "1-D array"),
        (lambda: Logistic(solver=diffrax.Euler()), "adaptive diffrax solver"),
        (lambda: Logistic(refine=0), "refine=0"),
        (lambda: Logistic()({"rate": 1}, [1]), "no value for 'initial'"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises(dt.InputError, match=message):
        build()

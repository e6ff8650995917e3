"""ODEs: accuracy over the priors, and the cost of a gradient.

The models are in `benchmarks/equations/ode_models.py`. An error is the largest relative one of any
observation. It is measured against `refine=10`, and against SciPy's LSODA at a relative tolerance
of 1e-11. A cost is the CPU time of a value and gradient in all parameters, over that of a solve,
for a batch of the same 200 prior draws.
"""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.integrate import solve_ivp

import difftumor as dt
from benchmarks.equations.ode_models import CASES
from benchmarks.harness import Row, best_times

DRAW_COUNT = 200
CALL_COUNT = 20  # per timing, since the CPU clock of other threads is coarse


def build_scipy_solver(model, design):
    regimen = design if isinstance(design, dt.DosingRegimen) else dt.DosingRegimen(design)
    doses = dict(zip(regimen.dose_times, regimen.dose_amounts, strict=True))
    ones = dict.fromkeys(model.parameters, 1.0)
    unravel = ravel_pytree(model.compute_initial_state(ones))[1]

    @jax.jit
    def compute_derivatives(t, y, params):
        return ravel_pytree(model.compute_derivatives(params, unravel(y), t))[0]

    def solve(params):
        state, start, observations = model.compute_initial_state(params), 0.0, []
        for end in np.union1d(regimen.observation_times, regimen.dose_times):
            y = ravel_pytree(state)[0]
            options = {"args": (params,), "rtol": 1e-11, "atol": 1e-30, "first_step": 1e-9}
            y = solve_ivp(compute_derivatives, (start, end), y, "LSODA", **options).y[:, -1]
            state, start = unravel(y), end
            if end in regimen.observation_times:
                observations.append(model.compute_observables(params, state, design))
            if end in doses:
                state[regimen.compartments[0]] += doses[end]
        return np.array(observations)

    return solve


def measure_case(name, case):
    model, design = case
    keys = jax.random.split(jax.random.key(0), DRAW_COUNT)
    draws = jax.vmap(case.simulate_problem().sample_prior)(keys)
    values, refined = (
        np.asarray(jax.vmap(m, (0, None))(draws, design))
        for m in (model, dataclasses.replace(model, refine=10))
    )
    is_solved = np.isfinite(values).all(1)
    yield Row(f"{name}: failed solves", f"{np.sum(~is_solved)} of {DRAW_COUNT}", "under 1%")
    error = np.abs(values / refined - 1)[is_solved].max()
    yield Row(f"{name}: largest error against `refine=10`", f"{error:.1e}", "at most 0.01")
    solve = build_scipy_solver(model, design)
    expected = np.array([solve({n: v[row] for n, v in draws.items()}) for row in range(20)])
    error = np.abs(values[:20] / expected - 1).max()
    yield Row(f"{name}: the same against SciPy, first 20 draws", f"{error:.1e}", "at most 0.01")

    def compute_total(draws):
        return jnp.log(jax.vmap(model, (0, None))(draws, design)).sum()

    total, gradient = jax.jit(compute_total), jax.jit(jax.value_and_grad(compute_total))
    calls = [
        lambda f=f: [jax.block_until_ready(f(draws)) for _ in range(CALL_COUNT)]
        for f in (total, gradient)
    ]
    solve_time, gradient_time = np.array(best_times(calls, 3, time.process_time)) / CALL_COUNT
    yield Row(f"{name}: one solve", f"{1e6 * solve_time / DRAW_COUNT:.0f} µs")
    label = f"{name}: `grad(vmap(...))`, {len(draws)} parameters"
    yield Row(label, f"{gradient_time / solve_time:.1f} solves", "at most 5")
    errors = []
    for parameter, derivatives in gradient(draws)[1].items():
        upper, lower = (total(draws | {parameter: draws[parameter] * f}) for f in (1.0001, 0.9999))
        errors.append(abs((upper - lower) / 2e-4 / (derivatives @ draws[parameter]) - 1))
    yield Row(f"{name}: that gradient against finite differences", f"{max(errors):.1e}")


def run():
    for name, case in CASES.items():
        yield from measure_case(name, case)

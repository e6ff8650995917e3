"""Speed of PDEs.

Go-or-grow for 60 days on 41 × 61 voxels, 16 prior draws, in CPU time. Each peer gets the cheapest
step count or tolerance at which its largest error in any voxel is at most ours; all but diffrax
take Heun steps, and at least as many as each draw's stability needs. Devito pins an older NumPy,
so it is not in the lock file, and has a row where it is installed. Gradients are of the last
observable in all parameters, for a batch of four draws. A copy is the class in
`benchmarks/equations/pde_models.py`, on 64 prior draws; its time is over the built-in model's.
"""

import functools
import importlib.util
import math
import time

import jax
import numpy as np

import difftumor as dt
from benchmarks.equations import pde_models, pde_peers
from benchmarks.equations.pde_accuracy import compute_states
from benchmarks.equations.pde_models import GoOrGrow, build_brain, build_cases, sample_parameters
from benchmarks.equations.pde_peers import DAYS, TUMOR
from benchmarks.harness import Row, best_time

DRAW_COUNT = 16


def measure_cpu_time(function):
    return best_time(lambda: jax.block_until_ready(function()), 2, time.process_time)


def compare_with_peers(spacing):
    design = dt.SpatialDesign(np.ones(TUMOR.shape), {"proliferating": TUMOR}, spacing, [DAYS])
    params = sample_parameters(GoOrGrow(), DRAW_COUNT)
    rows = [(d / spacing**2, k, s) for d, k, s in zip(*params.values(), strict=True)]

    def solve_batch(solve_peer, step_count):
        is_adaptive = solve_peer is pde_peers.solve_with_diffrax
        bounds = [0 if is_adaptive else math.ceil(DAYS * (4 * d + s)) for d, _, s in rows]
        return np.array(
            [solve_peer(row, max(step_count, n)) for row, n in zip(rows, bounds, strict=True)]
        ).reshape(DRAW_COUNT, 2, -1)

    exact = solve_batch(pde_peers.solve_with_numba, 16000)

    def measure_error(states):
        return np.max(abs(np.reshape(states, exact.shape) - exact).max(-1) / exact.max(-1))

    solve = jax.jit(jax.vmap(lambda p: compute_states(p, GoOrGrow(), design)))
    error, seconds = measure_error(solve(params)), measure_cpu_time(lambda: solve(params))
    label = f"{spacing:g} mm"
    yield Row(f"{label}: a solve at {error:.2%}", f"{seconds / DRAW_COUNT * 1e3:.2f} ms")
    peers = {
        "a Numba loop": pde_peers.solve_with_numba,
        "py-pde": pde_peers.solve_with_py_pde,
        "diffrax": pde_peers.solve_with_diffrax,
    }
    if importlib.util.find_spec("devito"):
        peers["Devito"] = pde_peers.solve_with_devito
    for name, solve_peer in peers.items():
        step_counts = (round(16 * 2 ** (n / 2)) for n in range(20))
        count = next(n for n in step_counts if measure_error(solve_batch(solve_peer, n)) <= error)
        ratio = measure_cpu_time(functools.partial(solve_batch, solve_peer, count)) / seconds
        yield Row(f"{label}: speed beside {name}", f"{ratio:.2f} times", "2")


def measure_gradient_cost(model, design):
    def compute_total(params):
        return jax.vmap(lambda p: model(p, design)[-1])(params).sum()

    params, functions = sample_parameters(model, 4), (compute_total, jax.grad(compute_total))
    solve, gradient = (measure_cpu_time(functools.partial(jax.jit(f), params)) for f in functions)
    return gradient / solve


def measure_batch_time(model, design):
    solve = jax.jit(lambda params: jax.lax.map(lambda p: model(p, design), params, batch_size=16))
    return measure_cpu_time(functools.partial(solve, sample_parameters(model, 64)))


def compare_copies():
    scenario = dt.Scenario(*build_brain(), 0.25, [2, 4, 5])
    for copy, built_in, design in (
        (pde_models.StressedGlioma, dt.Glioma("RD04"), scenario),
        (pde_models.PhaseFieldGlioma, dt.Glioma("PF01"), scenario),
        (pde_models.Invasion, dt.Haptotaxis(), dt.Assay()),
    ):
        models = built_in, pde_models.with_solver(copy, built_in.solver), copy()
        seconds, split, default = (measure_batch_time(model, design) for model in models)
        text = f"{split / seconds:.2f} times with its solver, {default / seconds:.1f} by default"
        yield Row(f"a copy of {built_in.name} ({seconds / 64 * 1e3:.2f} ms)", text, "1")


def run():
    for spacing in 1.0, 0.25:
        yield from compare_with_peers(spacing)
    yield from compare_copies()
    for model, design in build_cases():
        yield Row(
            f"{model.name}: gradient", f"{measure_gradient_cost(model, design):.1f} solves", "5"
        )

"""The loop, on autoregressive chains whose stationary distribution is known."""

import jax
import numpy as np
import pytest

from difftumor.core import batching
from difftumor.core.diagnostics import chain_diagnostics, chain_failures
from difftumor.core.tracing import freeze_user_code
from difftumor.methods.chains import Chains, Kernel, run_until_converged, warm_up_chains


def init_state(rng, correlation):
    return {"x": rng.normal(0, 5), "steps": 0}


def step_state(key, state, correlation):
    x = correlation * state["x"] + (1 - correlation**2) ** 0.5 * jax.random.normal(key)
    return {"x": x, "steps": state["steps"] + 1}


def record_state(key, state, correlation):
    return state


@freeze_user_code()
def run_chains(correlations, vectorize=False, **options):
    kernel = Kernel(init_state, step_state, record_state, 64, vectorize)
    runs = [Chains(kernel, np.asarray(value), seed=1) for value in correlations]
    warm_up_chains(runs, 150)
    run_until_converged(
        runs, lambda run: chain_diagnostics(run.draws["x"], 0), draws=400, **options
    )
    return runs


@pytest.mark.parametrize("vectorize", [False, True])
def test_only_unconverged_runs_are_extended_by_one_program(vectorize):
    program_count = batching._program.cache_info().misses
    fast, slow, stuck = run_chains([0.0, 0.9, 0.9999], vectorize, max_draws=10_000)
    assert batching._program.cache_info().misses == program_count + 1
    assert 400 == fast.draw_count < slow.draw_count < stuck.draw_count == 10_000
    assert chain_failures(stuck.diagnostics) and not chain_failures(slow.diagnostics)
    assert slow.draws["x"].std() == pytest.approx(1, abs=0.08)
    np.testing.assert_array_equal(slow.draws["steps"][0], np.arange(151, slow.step_count + 1))
    (alone,) = run_chains([0.9], vectorize, max_draws=10_000)
    np.testing.assert_array_equal(alone.draws["x"], slow.draws["x"])


def test_thinning_keeps_the_draw_count_and_even_spacing():
    adapted = []
    (run,) = run_chains([0.95], max_draws=10**5, thin=True, adapt=adapted.append)
    assert not chain_failures(run.diagnostics)
    assert run.draw_count == 400 and run.thinning == 2 ** len(adapted) > 1
    assert set(np.diff(run.draws["steps"]).ravel()) == {run.thinning}

"""Discrete state between the steps of a PDE."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import difftumor as dt


class Emitter(dt.PDE):
    """One agent that adds `rate` × step to every voxel, and records its steps."""

    species = ("density",)
    parameters = {}
    solver = dt.SplittingSolver()

    def build_agents(self, params, state, design):
        return {"age": jnp.zeros(()), "max_step": jnp.zeros(()), "step_count": jnp.zeros(())}

    def advance_agents(self, params, state, agents, step, design):
        return {"density": state["density"] + params["rate"] * step}, {
            "age": agents["age"] + step,
            "max_step": jnp.maximum(agents["max_step"], step),
            "step_count": agents["step_count"] + 1,
        }

    def compute_min_step_rate(self, params, design):
        return params["rate"]


DESIGN = dt.SpatialDesign(np.ones(3, bool), 0.0, 1.0, [1.0, 0.0, 2.0])


def test_agents_advance_once_per_step_of_each_batch_member():
    def observe_agents(rate):
        return Emitter().observe_states({"rate": rate}, DESIGN, lambda state: state["agents"])[0]

    agents = jax.jit(jax.vmap(observe_agents))(jnp.array([2.0, 8.0]))
    np.testing.assert_allclose(agents["age"], [[1, 0, 2]] * 2)
    np.testing.assert_array_equal(agents["step_count"], [[2, 0, 4], [8, 0, 16]])
    np.testing.assert_allclose(agents["max_step"][:, -1], [1 / 2, 1 / 8])


def test_gradients_include_what_agents_change():
    compute_size = jax.jit(jax.value_and_grad(lambda rate: Emitter()({"rate": rate}, DESIGN)[-1]))
    np.testing.assert_allclose(compute_size(2.7), [3 * 2 * 2.7, 3 * 2])


def test_the_adaptive_solver_rejects_agents():
    class AdaptiveEmitter(Emitter):
        solver = dt.PDE.solver

    with pytest.raises(dt.InputError, match="must be a SplittingSolver"):
        AdaptiveEmitter()({"rate": 1.0}, DESIGN)

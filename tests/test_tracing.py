"""An edit to anything that a model reads changes the next result."""

import functools
import os
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import difftumor as dt
from difftumor.core import batching, checkpoint
from difftumor.methods import particles

DAYS = np.arange(1.0, 9.0)
SETTINGS = types.SimpleNamespace(factor=1.0, table=np.ones(2000))


@pytest.fixture(autouse=True)
def reset_settings(monkeypatch):
    SETTINGS.factor, SETTINGS.table[:] = 1.0, 1.0
    monkeypatch.setenv("TEST_FACTOR", "1")


def edit_settings():
    SETTINGS.factor, SETTINGS.table[:] = 2.0, 2.0
    os.environ["TEST_FACTOR"] = "2"


@jax.jit
def scale_in_jit(values):
    return SETTINGS.factor * values


def scale_in_loop(_, values):
    return SETTINGS.factor * values


def scale_on_host(values):
    return np.asarray(values) * SETTINGS.factor


READERS = {
    "attribute": lambda values: SETTINGS.factor * values,
    "large array, edited in place": lambda values: jnp.mean(SETTINGS.table) * values,
    "environment": lambda values: float(os.environ["TEST_FACTOR"]) * values,
    "jit helper": scale_in_jit,
    "loop body": lambda values: jax.lax.fori_loop(0, 1, scale_in_loop, values),
    "callback": lambda values: jax.pure_callback(
        scale_on_host, values, values, vmap_method="sequential"
    ),
}


class ScaledLine(dt.Model):
    reader: str = eqx.field(static=True)
    parameters = {"rate": dt.Parameter(dist.Uniform(0.0, 1.0))}

    def __call__(self, params, days):
        return READERS[self.reader](params["rate"] * days)


def build_problem(reader):
    return dt.Problem(ScaledLine(reader), DAYS, 0.3 * DAYS, dt.noise.Normal(sd=0.5))


@pytest.mark.parametrize("reader", READERS)
def test_a_fit_and_a_prediction_follow_an_edit(reader):
    problem = build_problem(reader)
    before = dt.importance_sampling(problem, starts=0)
    predicted = before.predict()
    edit_settings()
    after = dt.importance_sampling(problem, starts=0)
    assert [before.estimate["rate"], after.estimate["rate"]] == pytest.approx([0.3, 0.15], rel=0.01)
    np.testing.assert_allclose(before.predict(), 2 * predicted)


@pytest.mark.parametrize("reader", READERS)
def test_a_checkpoint_is_not_reused_after_an_edit(reader, monkeypatch):
    stored = {}
    monkeypatch.setattr(batching, "_SECONDS_WORTH_SAVING", -1)
    monkeypatch.setattr(checkpoint, "is_enabled", lambda: True)
    monkeypatch.setattr(checkpoint, "save_checkpoint", stored.__setitem__)
    monkeypatch.setattr(checkpoint, "load_checkpoint", stored.get)
    np.testing.assert_allclose(dt.batch_map(READERS[reader], DAYS), DAYS)
    assert bool(stored) == (reader != "callback")
    edit_settings()
    np.testing.assert_allclose(dt.batch_map(READERS[reader], DAYS), 2 * DAYS)


def test_an_edit_to_a_noise_model_is_followed():
    class ScaledNoise(dt.noise.Noise):
        def __call__(self, params, predicted):
            return dist.Normal(predicted, SETTINGS.factor)

    problem = dt.Problem(ScaledLine("environment"), DAYS, 0.5 * DAYS, ScaledNoise())
    before = particles.evaluate(problem, np.zeros((1, 1))).log_likelihood
    SETTINGS.factor = 2.0
    after = particles.evaluate(problem, np.zeros((1, 1))).log_likelihood
    assert before - after == pytest.approx(len(DAYS) * np.log(2))


def test_an_edit_to_a_custom_derivative_alone_is_followed(monkeypatch):
    @jax.custom_jvp
    def identity(values):
        return values

    identity.defjvp(lambda primals, tangents: (primals[0], SETTINGS.factor * tangents[0]))
    monkeypatch.setitem(READERS, "derivative", identity)
    problem = build_problem("derivative")
    before = particles.compute_gradients(problem, np.zeros((1, 1)))[1]
    edit_settings()
    assert particles.compute_gradients(problem, np.zeros((1, 1)))[1] == pytest.approx(2 * before)


def test_an_edit_that_selects_another_argument_is_followed():
    def select(item, arrays, fallback):
        return item * arrays.get(SETTINGS.factor, fallback)

    arrays = {1.0: np.asarray(3.0), 2.0: np.asarray(5.0)}
    function = functools.partial(select, fallback=0.0)
    assert dt.batch_map(function, np.ones(1), arrays) == 3
    edit_settings()
    assert dt.batch_map(function, np.ones(1), arrays) == 5


def test_unedited_code_reuses_its_programs():
    problem = build_problem("jit helper")
    dt.importance_sampling(problem, starts=0)
    miss_count = batching._program.cache_info().misses
    dt.importance_sampling(problem, starts=0)
    assert batching._program.cache_info().misses == miss_count


def test_an_update_after_an_edit_fits_all_data_with_the_new_model():
    first = dt.importance_sampling(build_problem("attribute"), starts=0)
    edit_settings()
    updated = dt.update(first, DAYS, 0.3 * DAYS, starts=0)
    expected = dt.importance_sampling(updated.problem, starts=0)
    assert updated.log_evidence == pytest.approx(expected.log_evidence, abs=0.15)

import itertools
import time
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Uniform

import difftumor
from difftumor import batch_map
from difftumor.core import batching, checkpoint


def noisy(item, scale):
    key, value = item
    return {"sum": scale * value.sum() + jax.random.normal(key), "same": value}


@pytest.fixture
def one_device():
    yield lambda: difftumor.configure(devices=1)
    difftumor.configure(devices=2)


@pytest.mark.parametrize("count", [1, 3, 37])
def test_any_count_on_any_devices_matches_a_plain_vmap(count, one_device):
    items = jax.random.split(jax.random.key(1), count), np.arange(2.0 * count).reshape(-1, 2)
    expected = jax.vmap(noisy, (0, None))(items, 3.0)
    found = [batch_map(noisy, items, np.asarray(3.0), chunk=chunk) for chunk in (None, 1, 4)]
    one_device()
    for result in [*found, batch_map(noisy, items, np.asarray(3.0))]:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), result, expected)


def test_chunks_shrink_to_fit_memory(monkeypatch):
    monkeypatch.setattr(batching, "free_memory", lambda devices: 100_000)
    sizes = []

    def wide(x):
        jax.debug.callback(lambda _: sizes.append(1), 0)  # once per chunk: it has no item axis
        return (x * jnp.arange(1000.0)).sum()

    np.testing.assert_allclose(batch_map(wide, np.ones(64)), 499_500)
    assert len(sizes) >= 64 / 4


def test_batches_of_many_sizes_share_a_few_programs_on_a_cpu():
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator takes each batch as one chunk")
    miss_count = batching._program.cache_info().misses
    for exponent in range(13):
        values = np.arange(2.0**exponent)
        np.testing.assert_array_equal(batch_map(jnp.negative, values), -values)
    assert batching._program.cache_info().misses - miss_count <= 4


def test_a_device_without_items_computes_nothing():
    calls = []

    def counted(x):
        jax.debug.callback(calls.append, x)
        return 2 * x

    np.testing.assert_array_equal(batch_map(counted, np.arange(3.0), chunk=1), [0, 2, 4])
    assert sorted(calls) == [0, 1, 2]


def test_items_of_unequal_length_are_refused():
    with pytest.raises(ValueError, match="one common"):
        batch_map(noisy, (np.ones(2), np.ones(3)), 1.0)


@pytest.fixture
def slow_job(monkeypatch):
    """A job whose items are counted, under a clock that makes each block seem to take seconds."""
    monkeypatch.setattr(time, "monotonic", itertools.count(step=3.0).__next__)
    computed = []

    def job(factor=2.0, values=range(20)):
        def scaled(x):
            return factor * x

        original = batching._Program._run_blocks

        def counting(program, rows, arrays, first):
            computed.append(len(rows[0]) - first)
            return original(program, rows, arrays, first)

        with monkeypatch.context() as patch:
            patch.setattr(batching._Program, "_run_blocks", counting)
            return batch_map(scaled, np.array(values, float), chunk=2), computed[-1]

    return job


def interrupted(folder, job):
    with pytest.raises(KeyboardInterrupt), checkpoint.checkpoints(folder):
        job()
        raise KeyboardInterrupt


def test_an_interrupted_job_resumes_and_a_damaged_piece_is_computed_again(tmp_path, slow_job):
    interrupted(tmp_path / "kept", slow_job)
    last = max((tmp_path / "kept").iterdir(), key=lambda path: int(path.stem.split("-")[1]))
    last.write_bytes(last.read_bytes()[:-20])
    with checkpoint.checkpoints(tmp_path / "kept"):
        result, computed = slow_job()
    np.testing.assert_array_equal(result, 2 * np.arange(20))
    assert 0 < computed <= 8
    assert not (tmp_path / "kept").exists()


def test_pieces_from_other_inputs_or_code_are_never_reused(tmp_path, slow_job):
    interrupted(tmp_path, slow_job)
    (tmp_path / "notes.txt").write_text("mine")
    with checkpoint.checkpoints(tmp_path):
        assert slow_job()[1] <= 0
        np.testing.assert_array_equal(slow_job(factor=3.0)[0], 3 * np.arange(20))
        np.testing.assert_array_equal(slow_job(values=range(1, 21))[0], 2 * np.arange(1, 21))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_program_does_not_depend_on_the_order_of_a_priors_arrays(monkeypatch):
    """NumPyro's order changes from one process to the next."""
    digests = []
    for reverse in (False, True):
        fields = tuple(sorted(Uniform.gather_pytree_data_fields(), reverse=reverse))
        with monkeypatch.context() as patch:
            patch.setattr(Uniform, "gather_pytree_data_fields", lambda fields=fields: fields)
            patch.setattr(checkpoint, "is_enabled", lambda: True)
            patch.setattr(checkpoint, "load_checkpoint", digests.append)
            prior = Uniform(np.asarray(1.0), np.asarray(3.0))
            found = batch_map(lambda share, prior: prior.icdf(share), np.array([0.25]), prior)
        assert found == pytest.approx(1.5)
    assert digests[0] == digests[1]


@pytest.mark.parametrize(
    ("cell_count", "item_count", "chunk", "platform"),
    [(10, 4096, None, "cpu"), (2500, 4, 1, "cpu"), (2500, 512, None, "gpu"), (10**6, 1, 1, "gpu")],
)
def test_only_wide_work_is_placed_on_a_gpu(cell_count, item_count, chunk, platform, monkeypatch):
    monkeypatch.setattr(batching, "active_devices", lambda: [SimpleNamespace(platform="gpu")])
    monkeypatch.setattr(batching, "get_host_devices", lambda: [SimpleNamespace(platform="cpu")] * 8)

    def decay(rate, field):
        return jax.lax.fori_loop(0, 100, lambda _, values: rate * values, field).sum()

    job = batching.build_job(decay, np.ones(item_count), [np.ones(cell_count)])[0]
    assert batching._select_devices(job, item_count, chunk)[0].platform == platform

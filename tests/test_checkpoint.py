"""Checkpoints belong to their run, and a corrupt or unwritable one only costs a recomputation."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import numpy as np
import pytest

from difftumor.core.checkpoint import checkpoints, is_enabled, load_checkpoint, save_checkpoint

ARRAYS = [np.arange(6.0).reshape(2, 3), np.array(b"text"), np.zeros(0, bool)]


def run_job(directory, keys):
    """Return the keys that had to be computed."""
    with checkpoints(directory):
        return compute_keys(keys)


def compute_keys(keys):
    missing_keys = [key for key in keys if load_checkpoint(key) is None]
    for key in missing_keys:
        save_checkpoint(key, ARRAYS)
    return missing_keys


def interrupt_job(directory, keys):
    with pytest.raises(KeyboardInterrupt), checkpoints(directory):
        compute_keys(keys)
        raise KeyboardInterrupt


def test_a_resumed_job_gets_its_arrays_and_removes_the_directory(tmp_path):
    interrupt_job(tmp_path / "job", "a")
    interrupt_job(tmp_path / "job", "ab")
    with checkpoints(tmp_path / "job"):
        for actual, expected in zip(load_checkpoint("a"), ARRAYS, strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
        assert compute_keys("bc") == ["c"]
    assert not (tmp_path / "job").exists()


@pytest.mark.parametrize("other_keys", ["xy", "ax"], ids=["unrelated", "shared first stage"])
def test_another_job_leaves_an_interrupted_jobs_checkpoints(tmp_path, other_keys):
    interrupt_job(tmp_path, "ab")
    paths = set(tmp_path.iterdir())
    run_job(tmp_path, other_keys)
    assert set(tmp_path.iterdir()) == paths
    assert run_job(tmp_path, "abc") == ["c"]


def test_an_identical_job_leaves_a_live_jobs_checkpoints(tmp_path):
    with pytest.raises(KeyboardInterrupt), checkpoints(tmp_path):
        compute_keys("ab")
        assert Context().run(run_job, tmp_path, "abc") == ["c"]
        raise KeyboardInterrupt
    assert run_job(tmp_path, "abc") == ["c"]


def test_a_loaded_checkpoint_outlives_the_job_that_wrote_it(tmp_path):
    with checkpoints(tmp_path):
        compute_keys("a")
        Context().run(interrupt_job, tmp_path, "ab")
    assert run_job(tmp_path, "ab") == []


def test_a_truncated_or_altered_file_is_never_loaded(tmp_path):
    interrupt_job(tmp_path, "a")
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    for corrupt in [*(content[:size] for size in range(0, len(content), 8)), content[:-1] + b"x"]:
        path.write_bytes(corrupt)
        with pytest.raises(KeyboardInterrupt), checkpoints(tmp_path):
            assert load_checkpoint("a") is None
            raise KeyboardInterrupt


def test_a_directory_deleted_during_a_run_is_created_again(tmp_path):
    with checkpoints(tmp_path / "job"):
        compute_keys("a")
        shutil.rmtree(tmp_path / "job")
        assert (compute_keys("b"), compute_keys("b")) == (["b"], [])


def test_a_block_applies_only_to_its_thread(tmp_path):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(is_enabled).result()
        with checkpoints(tmp_path):
            assert is_enabled() and not executor.submit(is_enabled).result()
    assert not is_enabled()


def test_an_unwritable_directory_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").write_text("")
    assert run_job(tmp_path / "file" / "job", "ab") == ["a", "b"]
    assert len(caplog.records) == 1 and "Cannot write checkpoints" in caplog.text

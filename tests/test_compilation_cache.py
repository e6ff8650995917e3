"""The compilation cache is bounded, repairs itself, and never fails a computation."""

import os

import jax
import numpy as np
import pytest
from jax._src.compilation_cache import compress_executable, decompress_executable

from difftumor.core import compilation_cache
from difftumor.core.compilation_cache import FileCache, configure_cache

pytestmark = pytest.mark.filterwarnings("error:Error .* persistent compilation cache")


@pytest.fixture(autouse=True)
def restore_cache():
    yield
    configure_cache(True)


def compile_program(factor=3.0):
    """Compile a new function object, which JAX's in-memory caches do not hold."""
    assert float(jax.jit(lambda x: factor * x)(np.float64(2))) == 2 * factor


def get_total_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@pytest.mark.parametrize(
    "corrupt",
    [lambda data: data[:100], lambda _: b"", lambda data: data[:99] + b"corrupt" + data[106:]],
    ids=["truncated", "empty", "altered"],
)
def test_corrupt_entries_give_one_warning_and_are_replaced(tmp_path, caplog, corrupt):
    for run_index in range(3):
        configure_cache(tmp_path)
        compile_program(3.0)
        compile_program(4.0)
        assert len(caplog.records) == min(run_index, 1)
        paths = list(tmp_path.iterdir())
        assert len(paths) == 2
        for path in paths if run_index == 0 else []:
            path.write_bytes(corrupt(path.read_bytes()))


def test_an_unwritable_cache_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").write_text("")
    configure_cache(tmp_path / "file" / "cache")
    compile_program(3.0)
    compile_program(4.0)
    assert len(caplog.records) == 1 and "Cannot write the compilation cache" in caplog.text


def test_the_cache_can_be_moved_and_disabled_after_a_compilation(tmp_path):
    for factor, cache in enumerate([tmp_path / "first", False, tmp_path / "second"]):
        configure_cache(cache)
        compile_program(factor + 2.0)
    assert sorted(path.parent.name for path in tmp_path.glob("*/*")) == ["first", "second"]


def test_the_default_limit_evicts_old_entries_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation_cache, "DEFAULT_MAX_BYTES", 100_000)
    (tmp_path / "old-cache").write_bytes(bytes(100_000))
    (tmp_path / "notes.txt").write_text("")
    configure_cache(tmp_path)
    compile_program()
    assert 0 < get_total_size(tmp_path) < 100_000 and (tmp_path / "notes.txt").exists()


def test_jaxs_setting_overrides_the_limit(tmp_path):
    jax.config.update("jax_compilation_cache_max_size", 10)
    try:
        configure_cache(tmp_path)
    finally:
        jax.config.update("jax_compilation_cache_max_size", -1)
    compile_program()
    assert get_total_size(tmp_path) == 0


def test_eviction_keeps_recently_read_entries_and_rarely_scans(tmp_path, monkeypatch):
    scanned_paths, scandir = [], os.scandir
    cache = FileCache(tmp_path, 10_000)
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda path: scanned_paths.append(path) or scandir(path))
        for index in range(200):
            cache.put(str(index), bytes(88))
            os.utime(tmp_path / f"{index}-cache", (index, index))
            assert cache.get("0") == bytes(88)
    assert len(scanned_paths) == 20
    assert cache.get("1") is None and 9_000 <= get_total_size(tmp_path) <= 10_000


def test_entries_are_interchangeable_with_those_of_plain_jax(tmp_path):
    cache, value = FileCache(tmp_path, 10_000), compress_executable(b"program")
    (tmp_path / "theirs-cache").write_bytes(value)
    assert cache.get("theirs") == value
    cache.put("ours", value)
    assert decompress_executable((tmp_path / "ours-cache").read_bytes()) == b"program"

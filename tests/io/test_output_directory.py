"""Output directories are locked, and appear complete or not at all."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from difftumor import InputError
from difftumor.io.output_directory import lock_directory, lock_unused_directory, write_atomically


def write_text(directory, text, error=None):
    with write_atomically(directory, lambda _: None) as staging:
        (staging / "a.txt").write_text(text)
        if error:
            raise error


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_failed_write_keeps_the_earlier_content_and_leaves_nothing(tmp_path, error):
    write_text(tmp_path / "out", "first")
    write_text(tmp_path / "out", "second")
    for directory in tmp_path / "out", tmp_path / "new" / "nested" / "out":
        with pytest.raises(type(error)):
            write_text(directory, "third", error)
    assert (tmp_path / "out" / "a.txt").read_text() == "second"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_content_that_a_killed_writer_had_moved_is_restored(tmp_path):
    write_text(tmp_path / ".out.partial" / "old", "earlier")
    write_text(tmp_path / ".out.partial" / "new", "incomplete")
    (tmp_path / ".out.lock").touch()
    with pytest.raises(KeyboardInterrupt):
        write_text(tmp_path / "out", "later", KeyboardInterrupt())
    assert (tmp_path / "out" / "a.txt").read_text() == "earlier"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_locked_directory_rejects_a_second_writer_under_any_name(tmp_path):
    (tmp_path / "link").symlink_to("out")
    with lock_directory(tmp_path / "out"), ThreadPoolExecutor(1) as executor:
        write_text(tmp_path / "out", "first")
        with pytest.raises(InputError, match="Another run is writing"):
            executor.submit(write_text, tmp_path / "link", "second").result()


def test_a_default_directory_neither_exists_nor_is_reserved(tmp_path):
    def get_unused_name():
        with lock_unused_directory(tmp_path / "opal") as directory:
            return directory.name

    write_text(tmp_path / "opal", "first")
    with lock_unused_directory(tmp_path / "opal"), ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_unused_name).result() == "opal-3"


@pytest.mark.parametrize("name", [".", "..", "file", "file/out"])
def test_an_impossible_location_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Choose a new directory"):
        write_text(tmp_path / name, "text")

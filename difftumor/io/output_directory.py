"""Output directories: locked by one run at a time, written atomically, and rarely replaceable."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from difftumor.errors import InputError


class OutputConflictError(InputError):
    """The output directory belongs to another run, or holds a file that must be kept."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}. Choose a new directory with --out.")
        self.cause = cause


def get_hidden_sibling(directory: Path, suffix: str) -> Path:
    """Return the path `.NAME.SUFFIX` beside `directory`, with symbolic links resolved."""
    directory = directory.resolve()
    return directory.with_name(f".{directory.name}.{suffix}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[Path]:
    """Reserve `directory` for this thread, without creating it. The lock is reentrant."""
    import filelock  # Slow to import, and `--help` does not need it.

    _check_location(directory)
    lock_path = get_hidden_sibling(directory, "lock")
    new_parents = [parent for parent in lock_path.parents if not parent.exists()]
    lock = filelock.FileLock(lock_path, timeout=0, is_singleton=True)
    try:
        try:
            lock.acquire()
        except filelock.Timeout:
            raise OutputConflictError(f"Another run is writing {directory}") from None
        yield directory
    finally:
        if lock.is_locked and lock.lock_counter == 1:
            # Unlink before the release: filelock rejects a lock on a file that has been unlinked.
            with suppress(OSError):
                lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for parent in new_parents:
                parent.rmdir()


@contextmanager
def lock_unused_directory(stem: Path) -> Iterator[Path]:
    """Reserve the first of `stem`, `stem-2`, `stem-3`, … that neither exists nor is reserved."""
    for number in itertools.count(1):
        directory = stem if number == 1 else stem.with_name(f"{stem.name}-{number}")
        if os.path.lexists(directory):
            continue
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(directory))
            except OutputConflictError:
                continue
            if not directory.exists():  # Another run may have finished since the first test.
                yield directory
                return


@contextmanager
def write_atomically(directory: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a staging directory, which replaces `directory` if the block raises no error.

    Args:
        check_replaceable: Raises if `directory` must be kept. Called before and after the block.
    """
    with lock_directory(directory):
        target, workspace = directory.resolve(), get_hidden_sibling(directory, "partial")
        _remove_workspace(workspace, target)  # Left by a killed process.
        check_replaceable(directory)
        try:
            (workspace / "new").mkdir(parents=True)
            yield workspace / "new"
            check_replaceable(directory)
            if target.exists():
                target.rename(workspace / "old")
            (workspace / "new").rename(target)
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), str(directory)) from error
        finally:
            _remove_workspace(workspace, target)


def _check_location(directory: Path) -> None:
    directory, hint = directory.resolve(), "Choose a new directory with --out."
    if Path.cwd().is_relative_to(directory):
        raise InputError(f"{directory} is or contains the current directory. {hint}")
    if os.path.ismount(directory):
        raise InputError(f"{directory} is a mount point. Give --out a directory inside it.")
    parent = next(path for path in directory.parents if os.path.lexists(path))
    is_file = os.path.lexists(directory) and not directory.is_dir()
    if is_file or not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"No directory can be created at {directory}. {hint}")


def _remove_workspace(workspace: Path, target: Path) -> None:
    """Remove `workspace`, first restoring `target` if it was moved and not replaced."""
    if (workspace / "old").exists() and (workspace / "new").exists() and not target.exists():
        (workspace / "old").rename(target)
    shutil.rmtree(workspace, ignore_errors=True)

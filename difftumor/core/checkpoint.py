"""Checkpoints: completed work, stored under a hash of all that it depends on.

A job is deterministic in its seed, so a rerun requests the same keys and resumes where they end.
Several runs can share a directory: each owns the files `RUN_ID.KEY.piece`, and holds `RUN_ID.lock`
while it runs. A file starts with the SHA-256 of its content, which exposes an incomplete write.
"""

import hashlib
import io
import logging
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import filelock
import numpy as np

logger = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"(?P<run_id>[0-9a-f]{16})\.(?:(?P<key>.+)\.piece|lock)")
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class _CheckpointStore:
    """The checkpoints of one `checkpoints` block."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.run_id = directory, secrets.token_hex(8)
        self.lock = self._create_lock(self.run_id)
        self.initial_keys_by_run = self._list_keys_by_run()
        self.used_keys: set[str] = set()
        self.has_warned = False

    def load(self, key: str) -> list[np.ndarray] | None:
        self.used_keys.add(key)
        owners = [run_id for run_id, keys in self.initial_keys_by_run.items() if key in keys]
        for run_id in (self.run_id, *owners):
            path = self._get_path(run_id, key)
            if (arrays := _read_arrays(path)) is not None:
                # The link keeps the checkpoint for this run if its owner deletes it.
                with suppress(OSError):
                    self._acquire_lock()
                    self._get_path(self.run_id, key).hardlink_to(path)
                return arrays
        return None

    def save(self, key: str, arrays: Sequence[np.ndarray]) -> None:
        self.used_keys.add(key)
        path = self._get_path(self.run_id, key)
        try:
            self._acquire_lock()
            path.unlink(missing_ok=True)  # It may be a link to another run's file.
            _write_arrays(path, arrays)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            if not self.has_warned:
                logger.warning(
                    f"Cannot write checkpoints in {self.directory}: {error.strerror}. "
                    "Results are unaffected, but an interrupted run repeats that work."
                )
            self.has_warned = True

    def delete_completed(self) -> None:
        """Delete this run's files, and those of each stopped run whose keys it has all used."""
        for run_id, keys in self._list_keys_by_run().items():
            lock = self.lock if run_id == self.run_id else self._create_lock(run_id)
            if keys <= self.used_keys:
                with suppress(OSError), lock:  # A live run's lock raises Timeout, an OSError.
                    for key in keys:
                        self._get_path(run_id, key).unlink(missing_ok=True)
                    Path(lock.lock_file).unlink()

    def close(self) -> None:
        self.lock.release()
        with suppress(OSError):
            Path(self.lock.lock_file).unlink()

    def _acquire_lock(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        if not self.lock.is_locked:
            self.lock.acquire()

    def _create_lock(self, run_id: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.directory / f"{run_id}.lock", timeout=0, thread_local=False)

    def _get_path(self, run_id: str, key: str) -> Path:
        return self.directory / f"{run_id}.{key}.piece"

    def _list_keys_by_run(self) -> dict[str, set[str]]:
        keys_by_run = defaultdict(set)
        with suppress(OSError):
            for path in self.directory.iterdir():
                if match := _FILE_NAME.fullmatch(path.name):
                    keys_by_run[match["run_id"]].update(filter(None, [match["key"]]))
        return keys_by_run


_store: ContextVar[_CheckpointStore | None] = ContextVar("checkpoint_store", default=None)


@contextmanager
def checkpoints(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Keep finished work in `folder`, so that the same code resumes after an interruption.

    The stored work is deleted when the block ends without an error.
    """
    store = _CheckpointStore(Path(folder).absolute())
    token = _store.set(store)
    try:
        yield
        store.delete_completed()
    finally:
        _store.reset(token)
        store.close()
    with suppress(OSError):  # It may hold the files of the user or of other runs.
        store.directory.rmdir()


def is_enabled() -> bool:
    return _store.get() is not None


def compute_key(parts: Iterable[object]) -> str:
    """A hash of arrays, and of anything else by its text."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(part.tobytes())
        else:
            digest.update(f"{part!r}\0".encode())
    return digest.hexdigest()


def load_checkpoint(key: str) -> list[np.ndarray] | None:
    """Load the arrays for `key`; None if checkpointing is off or the file is missing or corrupt."""
    store = _store.get()
    return store.load(key) if store else None


def save_checkpoint(key: str, arrays: Sequence[np.ndarray]) -> None:
    """Store `arrays` under `key`, if checkpointing is on. A failed write only logs a warning."""
    if store := _store.get():
        store.save(key, arrays)


def _write_arrays(path: Path, arrays: Sequence[np.ndarray]) -> None:
    content = io.BytesIO()
    for array in arrays:
        np.save(content, array)
    with path.open("wb") as file:
        file.writelines([hashlib.sha256(content.getvalue()).digest(), content.getvalue()])


def _read_arrays(path: Path) -> list[np.ndarray] | None:
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_SIZE), file.read()
    except OSError:
        return None
    if hashlib.sha256(content).digest() != checksum:
        return None
    stream, arrays = io.BytesIO(content), []
    while stream.tell() < len(content):
        arrays.append(np.load(stream))
    return arrays

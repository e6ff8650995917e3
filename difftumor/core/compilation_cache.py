"""The persistent cache of compiled programs: size-limited, and safe against partial writes.

JAX's own file cache writes in place, never replaces a corrupt entry, warns once per program, and
with a size limit scans the directory on every write. JAX has no public way to supply another
cache, so `configure_cache` assigns `jax._src.compilation_cache._cache`.
"""

import logging
import math
import os
import secrets
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import jax
import platformdirs
from jax._src import compilation_cache as jax_cache
from jax.experimental.compilation_cache.compilation_cache import reset_cache

logger = logging.getLogger(__name__)

DEFAULT_MAX_BYTES = 2**30
_SUFFIX = "-cache"
# An entry ends with its CRC-32, in a Zstandard skippable frame so that plain JAX can read it too.
_FRAME_HEADER = struct.pack("<II", 0x184D2A50, 4)
_TRAILER_SIZE = len(_FRAME_HEADER) + 4


def configure_cache(cache: str | Path | bool) -> None:
    """Cache compiled programs in the directory `cache`; True is the default, False disables it."""
    reset_cache()
    jax.config.update("jax_enable_compilation_cache", bool(cache))
    if cache is True:
        cache = os.environ.get("JAX_COMPILATION_CACHE_DIR") or platformdirs.user_cache_dir(
            "difftumor"
        )
    if not cache:
        return
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if "://" not in str(cache):  # JAX itself handles URLs such as gs://bucket.
        cache = Path(cache).absolute()
        jax_cache._cache = FileCache(cache, _get_max_bytes())  # pyright: ignore[reportAttributeAccessIssue]
    jax.config.update("jax_compilation_cache_dir", str(cache))


def _get_max_bytes() -> float:
    max_bytes = jax.config.values["jax_compilation_cache_max_size"]
    if max_bytes >= 0:
        return max_bytes
    return math.inf if "JAX_COMPILATION_CACHE_MAX_SIZE" in os.environ else DEFAULT_MAX_BYTES


class FileCache:
    """JAX's `CacheInterface`, with LRU eviction by modification time. It needs no lock."""

    def __init__(self, directory: Path, max_bytes: float) -> None:
        self._path, self._max_bytes = directory, max_bytes
        self._bytes_until_scan = 0.0
        self._has_warned = False

    def get(self, key: str) -> bytes | None:
        path = self._path / f"{key}{_SUFFIX}"
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if (value := _decode_entry(content)) is None:
            self._warn_once(f"The compilation cache {self._path} had a corrupt entry.")
            return None
        with suppress(OSError):  # A read-only cache still serves its entries.
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        content = value + _compute_trailer(value)
        if len(content) > self._max_bytes:
            return
        # With the suffix of an entry, the temporary file of a killed process is evicted in time.
        temporary_path = self._path / f"partial-{secrets.token_hex(8)}{_SUFFIX}"
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            if len(content) > self._bytes_until_scan:
                self._evict_entries(len(content))
            self._bytes_until_scan -= len(content)
            temporary_path.write_bytes(content)
            temporary_path.replace(self._path / f"{key}{_SUFFIX}")
        except OSError as error:
            self._warn_once(f"Cannot write the compilation cache {self._path}: {error.strerror}.")
        finally:
            with suppress(OSError):
                temporary_path.unlink()

    def _evict_entries(self, required_bytes: int) -> None:
        """Make space for `required_bytes` and a tenth of the limit, so that scans are rare."""
        self._bytes_until_scan = max(required_bytes, self._max_bytes / 10)
        entries = []
        with os.scandir(self._path) as directory_entries:
            for entry in directory_entries:
                with suppress(FileNotFoundError):  # Another process has evicted it.
                    if entry.name.endswith(_SUFFIX) and entry.is_file():
                        entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.name))
        total_bytes = sum(size for _, size, _ in entries)
        for _, size, name in sorted(entries):
            if total_bytes + self._bytes_until_scan <= self._max_bytes:
                break
            (self._path / name).unlink(missing_ok=True)
            (self._path / f"{name.removesuffix(_SUFFIX)}-atime").unlink(missing_ok=True)
            total_bytes -= size

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            logger.warning(f"{cause} Results are unaffected; programs are compiled again.")
        self._has_warned = True


def _compute_trailer(value: bytes) -> bytes:
    return _FRAME_HEADER + struct.pack("<I", zlib.crc32(value))


def _decode_entry(content: bytes) -> bytes | None:
    """Return the value in an entry's `content`, or None if it is corrupt."""
    value, trailer = content[:-_TRAILER_SIZE], content[-_TRAILER_SIZE:]
    if trailer.startswith(_FRAME_HEADER):
        return value if trailer == _compute_trailer(value) else None
    try:  # Without a trailer, the entry is truncated or was written by JAX's own cache.
        return content if jax_cache.decompress_executable(content) else None
    except Exception:  # The error's type depends on the compression library that JAX has found.
        return None

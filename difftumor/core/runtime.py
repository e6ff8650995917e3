"""Process-wide settings: precision, devices and the compilation cache."""

import functools
import importlib
import os
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
import psutil

from difftumor.core.compilation_cache import configure_cache
from difftumor.errors import InputError, LostPeerError

MAX_CPU_DEVICES = 1024
_VECTOR_WIDTH = "--xla_cpu_prefer_vector_width"

_precision: str | None = None
_device_limit: int | None = None


def configure(
    *,
    precision: Literal["float32", "float64"] = "float64",
    devices: int | None = None,
    cache: str | Path | bool = True,
    cluster: str | None = None,
) -> None:
    """Set JAX up for this process. Call it first: JAX fixes its devices at first use.

    Args:
        precision: Width of floating-point numbers.
        devices: How many GPUs or CPU cores to use; all by default.
        cache: Folder for compiled programs. True is `JAX_COMPILATION_CACHE_DIR` if set, else
            the user's cache folder; False turns the cache off.
        cluster: Share batched work with other processes that run the same program. "auto" finds
            them under SLURM or Open MPI; "HOST:PORT,COUNT,RANK" names where process 0 listens,
            how many there are, and which this one is.
    """
    global _precision, _device_limit
    if precision not in ("float32", "float64"):
        raise InputError(f"precision must be 'float32' or 'float64', not {precision!r}.")
    if devices is not None and not 1 <= devices <= MAX_CPU_DEVICES:
        raise InputError(f"devices must be from 1 to {MAX_CPU_DEVICES}, not {devices}.")
    jax.config.update("jax_enable_x64", precision == "float64")
    if precision == "float32":  # A GPU would multiply matrices in TF32.
        jax.config.update("jax_default_matmul_precision", "highest")
    # JAX would reserve 75% of a GPU, so that two processes could not share it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    configure_cache(cache)
    # XLA's default leaves half of an AVX-512 register idle, which costs stencils a third.
    if _VECTOR_WIDTH not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_VECTOR_WIDTH}=512".strip()
    try:
        jax.config.update("jax_num_cpu_devices", devices or _count_usable_cores())
        hint = "Ask for fewer."
        if cluster is not None:
            _join_cluster(cluster)
    except RuntimeError:
        hint = "JAX had already started: call configure() before anything else uses it."
        if cluster is not None:
            raise InputError(f"This process cannot join a cluster. {hint}") from None
        if devices is None and jax.default_backend() == "cpu" and jax.local_device_count() == 1:
            warnings.warn(f"Running on one CPU device. {hint}", stacklevel=2)
    if devices is not None and devices > jax.local_device_count():
        raise InputError(
            f"{devices} devices were asked for, but there are {jax.local_device_count()}. {hint}"
        )
    _precision, _device_limit = precision, devices


def configure_once() -> None:
    """`configure` with its defaults, unless it has been called."""
    if _precision is None:
        configure()


def require_precision() -> None:
    """Configure JAX if that is still due, and reject float32 that `configure` did not select."""
    configure_once()
    if _precision == "float64" and jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise InputError(
            "jax_enable_x64 was turned off, so results would be float32. Call configure() to "
            'restore float64, or configure(precision="float32").'
        )


@functools.cache
def import_library(name: str) -> Any:
    """Import a module at first use, in a thread: Ctrl-C would leave it partly initialised."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(importlib.import_module, name).result()


def import_blackjax() -> Any:
    """Import BlackJAX. That starts JAX and fixes the devices, so it must follow `configure`."""
    return import_library("blackjax")


def active_devices() -> list[Any]:
    """The devices that batched work is spread over."""
    return jax.local_devices()[:_device_limit]


def get_process_index() -> int:
    """The rank of this process in its cluster; 0 without one."""
    return jax.process_index()


def get_process_count() -> int:
    """The number of processes in the cluster; 1 without one."""
    return jax.process_count()


def get_host_devices() -> list[Any]:
    """The CPU devices, which JAX keeps beside GPUs unless `JAX_PLATFORMS` omits them."""
    if "cpu" not in (jax.config.values["jax_platforms"] or "cpu"):
        return []
    return jax.local_devices(backend="cpu")


def run_on_host() -> AbstractContextManager[Any]:
    """Keep operations outside `batch_map` on the CPU: they are too small for a GPU."""
    return jax.default_device(next(iter(get_host_devices()), None))


def free_memory(devices: Sequence[Any] = ()) -> int:
    """Bytes that one of `devices` can still take; by default one of the active devices."""
    devices = devices or active_devices()
    if stats := devices[0].memory_stats():
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return psutil.virtual_memory().available // len(devices)


def gather_rows(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Writable copies of the arrays, joined row-wise with those of the other processes."""
    from jax.experimental import multihost_utils

    try:
        return list(map(np.array, multihost_utils.process_allgather(arrays, tiled=True)))
    except (RuntimeError, ValueError) as error:
        raise LostPeerError(
            "Another process of this job has stopped or cannot be reached. Start all of them "
            "again with the same command; finished work is kept."
        ) from error


def _join_cluster(cluster: str) -> None:
    options: dict[str, Any] = {}
    if cluster != "auto":
        match = re.fullmatch(r"([^,]+:\d+),(\d+),(\d+)", cluster)
        if not match or int(match[3]) >= int(match[2]):
            raise InputError(
                f"The cluster must be auto, or HOST:PORT,COUNT,RANK with RANK from 0 to COUNT − 1; "
                f"not {cluster!r}."
            )
        options = {
            "coordinator_address": match[1],
            "coordinator_bind_address": match[1],  # by default it would listen on every interface
            "num_processes": int(match[2]),
            "process_id": int(match[3]),
            "cluster_detection_method": "deactivate",
        }
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise InputError(
            "No scheduler was found. Give the cluster as HOST:PORT,COUNT,RANK."
        ) from error
    # Connect now: a peer lost before the first exchange would cause a timeout and an abort.
    gather_rows([np.zeros(1)])


def _count_usable_cores() -> int:
    # Schedulers such as SLURM grant a part of the machine through the affinity mask.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

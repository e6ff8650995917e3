"""The only code that batches: `vmap` within a chunk that fits memory, `shard_map` over devices."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import eval_jaxpr
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from difftumor.core import checkpoint, tracing
from difftumor.core.jobs import Job, build_job, compute_job_version, trace_item
from difftumor.core.runtime import (
    active_devices,
    free_memory,
    gather_rows,
    get_host_devices,
    require_precision,
)

# A CPU is fastest while a chunk's arrays stay in its cache; an accelerator wants them large.
_CPU_ARRAY_BYTES = 310_000
_CPU_SHARING_CHUNK = 32
# Each size costs a compilation, which on a CPU outweighs a few more calls with a smaller chunk.
_CPU_CHUNK_SIZES = (1, 16, 128, 1024)
_VECTORIZED_BYTES = 2048
_MAX_ACCELERATOR_CHUNK = 2**14
# A CPU core processes about this much in the time that a GPU takes to launch one kernel.
_BYTES_PER_LAUNCH = 2**16
_WHILE_ITERATIONS = 16  # assumed, since a trace does not show them
_CALLS_IN_FLIGHT = 8
_SECONDS_PER_PIECE = 5.0
_SECONDS_WORTH_SAVING = 0.02
_DISK_SPEED = 2e7  # bytes a second; results that come faster are cheaper to compute again
_MARKER = 7919  # a batch size that no other axis is likely to have


def batch_map(
    function: Callable[..., PyTree], items: PyTree, *shared: PyTree, chunk: int | None = None
) -> PyTree:
    """Compute `function(item, *shared)` for each item, on all devices, as NumPy arrays.

    Items stream through one compiled program, so memory does not grow with their number. Call it
    outside `jit`. To compile once only, pass a function that is defined once, and hand it what
    varies through `shared`; an edit to anything else that it reads compiles it again. Put random
    keys among the items: results then do not depend on the number of devices.

    Args:
        function: A pure function of one item.
        items: Arrays, or a pytree of them, with one row per item.
        shared: Further arguments, the same for every item.
        chunk: Items that a device computes at once; by default what suits its memory. Use 1
            where items take unequal numbers of steps, as Markov chains do.
    """
    require_precision()
    job, rows, arrays = build_job(function, items, shared)
    job = dataclasses.replace(job, code_version=compute_job_version(job, (function, *shared)))
    count = len(rows[0])

    # Every process runs the same program, takes its share of the items, and gets all results.
    processes = jax.process_count()
    items_per_process = math.ceil(count / processes)
    if processes > 1:
        local_values = _pad_indices(
            jax.process_index() * items_per_process, items_per_process, count
        )
        rows = [row[local_values] for row in rows]
    devices = _select_devices(job, items_per_process, chunk)
    chunk = chunk or _select_chunk_size(job, devices, math.ceil(items_per_process / len(devices)))
    program = _program(job, devices, chunk)
    arrays = program.select_arrays(arrays)
    is_resumable = checkpoint.is_enabled() and not program.has_callback
    results = program.run_resumably(rows, arrays) if is_resumable else program(rows, arrays)
    if processes > 1:
        results = [result[:count] for result in gather_rows(results)]
    return program.result_layout.unflatten(results)


def call_on_best_device(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Compile one call and run it on a GPU if its arrays are large enough, or else on the CPU."""
    job = build_job(_call_function, np.zeros(1), (function, arguments))[0]
    job = dataclasses.replace(job, code_version=compute_job_version(job, arguments))
    with jax.default_device(_select_devices(job, 1, 1)[0]), tracing.code_version(job.code_version):
        return jax.device_get(eqx.filter_jit(function)(*arguments))


def _call_function(_: Any, function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> PyTree:
    return function(*arguments)


def _pad_indices(start: int, size: int, count: int) -> np.ndarray:
    """`size` indices from `start`; past the end, that of a real item, which is sure to be valid."""
    return np.minimum(np.arange(start, start + size), count - 1)


class _Program:
    """A job, compiled for one chunk on each device. A device that gets no item rests."""

    def __init__(self, job: Job, devices: tuple[Any, ...], chunk: int) -> None:
        # Traced outside shard_map: inside it, optimistix and lineax reject their own array types.
        jaxpr, self.result_layout = job.trace(chunk)
        # No digest shows an edit to a callback, so such a program keeps no checkpoints.
        self.has_callback = tracing.has_callback(jaxpr.jaxpr)
        self.used = _list_inputs_by_first_use(jaxpr.jaxpr, len(job.item_types))
        self.chunk, self.block = chunk, chunk * len(devices)
        mesh = Mesh(np.array(devices), ("items",))
        split, replicated = PartitionSpec("items"), PartitionSpec()

        def compute(rows: list[Any], arrays: list[Any]) -> list[Any]:
            given = dict(zip(self.used, arrays, strict=True))
            shared = [given.get(index) for index in range(len(job.array_types))]  # None if unused
            # An empty array that enters a shard_map crashes the compiler of JAX 0.11.
            constants, inputs = jax.tree.map(
                lambda x: x if x.size else jnp.zeros(x.shape, x.dtype),
                (jaxpr.consts, [*rows, *shared]),
            )
            return eval_jaxpr(jaxpr.jaxpr, constants, *inputs)

        def on_device(is_active: Any, rows: list[Any], arrays: list[Any]) -> list[Any]:
            def skip_chunk(*_: Any) -> list[Any]:
                return [jnp.zeros(result.shape, result.dtype) for result in jaxpr.out_avals]

            return jax.lax.cond(is_active[0], compute, skip_chunk, rows, arrays)

        sharded = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=(split, split, replicated),
            out_specs=split,
            check_vma=False,
        )
        self.replicated = NamedSharding(mesh, replicated)
        shardings = *[NamedSharding(mesh, split)] * 2, self.replicated
        rows = [jax.ShapeDtypeStruct((self.block, *t.shape[1:]), t.dtype) for t in job.item_types]
        types = (
            jax.ShapeDtypeStruct((len(devices),), bool),
            rows,
            self.select_arrays(job.array_types),
        )
        self.lowered = jax.jit(sharded, in_shardings=shardings).lower(*types)

    def select_arrays(self, arrays: Sequence[Any]) -> list[Any]:
        """Of the job's shared arrays, those that the program takes."""
        return [arrays[index] for index in self.used]

    def __call__(self, rows: list[np.ndarray], arrays: list[Any]) -> list[np.ndarray]:
        return _join_blocks(self._run_blocks(rows, arrays, 0), len(rows[0]))

    def run_resumably(self, rows: list[np.ndarray], arrays: list[Any]) -> list[np.ndarray]:
        """Take the pieces that an interrupted run left, and store new ones every few seconds."""
        key = checkpoint.compute_key([self._digest, *rows, *map(tracing.to_numpy, arrays)])
        pieces, done, count = [], 0, len(rows[0])
        while done < count and (piece := checkpoint.load_checkpoint(f"{key}-{done}")):
            pieces.append(piece)
            done += len(piece[0])
        unsaved, saved_at = [], time.monotonic()
        for start, result in zip(
            range(done, count, self.block), self._run_blocks(rows, arrays, done), strict=True
        ):
            unsaved.append(result)
            waited, last = time.monotonic() - saved_at, start + self.block >= count
            if last or waited > _SECONDS_PER_PIECE:
                pieces.append(_join_blocks(unsaved, count - done))
                if waited > _SECONDS_WORTH_SAVING + sum(a.nbytes for a in pieces[-1]) / _DISK_SPEED:
                    checkpoint.save_checkpoint(f"{key}-{done}", pieces[-1])
                unsaved, saved_at, done = [], time.monotonic(), start + self.block
        return _join_blocks(pieces, count)

    def _run_blocks(
        self, rows: list[np.ndarray], arrays: list[Any], first: int
    ) -> Iterator[list[np.ndarray]]:
        """Each block's results. The devices work ahead, so they never wait for the host."""
        arrays, count = jax.device_put(arrays, self.replicated), len(rows[0])
        running: deque[list[Any]] = deque()
        for start in range(first, count, self.block):
            index = _pad_indices(start, self.block, count)
            is_active = np.arange(start, start + self.block, self.chunk) < count
            running.append(self.compiled(is_active, [row[index] for row in rows], arrays))
            if len(running) > _CALLS_IN_FLIGHT:
                yield [np.asarray(result) for result in running.popleft()]
        yield from ([np.asarray(result) for result in results] for results in running)

    @cached_property
    def _digest(self) -> str:
        """Of the computation itself, with its constants: changed code gives another."""
        return tracing.compute_program_digest(self.lowered)

    @cached_property
    def compiled(self) -> Any:
        return self.lowered.compile()


# Each holds a hundred or more memory maps, and Linux allows a process about 65,000.
_program = lru_cache(maxsize=48)(_Program)


def _list_inputs_by_first_use(jaxpr: Jaxpr, rows: int) -> list[int]:
    """The places of the inputs after the first `rows`, in the order in which they are first used.

    NumPyro orders a distribution's arrays anew in each process. A program that took them in that
    order would find neither its compiled form nor its checkpoints again.
    """
    indices = {id(variable): index for index, variable in enumerate(jaxpr.invars[rows:])}
    uses = [*(variable for step in jaxpr.eqns for variable in step.invars), *jaxpr.outvars]
    return list(dict.fromkeys(indices[id(v)] for v in uses if id(v) in indices))


def _join_blocks(parts: Iterable[list[np.ndarray]], count: int) -> list[np.ndarray]:
    return [np.concatenate(arrays)[:count] for arrays in zip(*parts, strict=True)]


def _select_devices(job: Job, count: int, chunk: int | None) -> tuple[Any, ...]:
    """Select the GPUs for wide work, and the host's cores where kernel launches would dominate."""
    devices, host_devices = active_devices(), get_host_devices()
    if devices[0].platform != "cpu" and host_devices:
        width = min(chunk or _MAX_ACCELERATOR_CHUNK, count)
        if width * _estimate_kernel_bytes(job) < _BYTES_PER_LAUNCH * min(count, len(host_devices)):
            return tuple(host_devices)
    return tuple(devices)


@lru_cache(maxsize=512)
def _estimate_kernel_bytes(job: Job) -> float:
    """The mean size of the arrays that one item's operations read, weighted by loop iterations."""

    def count_work(jaxpr: Jaxpr) -> np.ndarray:
        work = np.zeros(2)
        for equation in jaxpr.eqns:
            iterations = _WHILE_ITERATIONS if equation.primitive.name == "while" else 1
            iterations = equation.params.get("length", iterations)
            if inner := list(jaxprs_in_params(equation.params)):
                work += iterations * sum(map(count_work, inner))
            elif any(getattr(result.aval, "ndim", 0) for result in equation.outvars):
                is_product = equation.primitive.name == "dot_general"
                arrays = equation.invars if is_product else equation.outvars
                work += (max(_count_bytes(array.aval) for array in arrays), 1)
        return work

    total_bytes, operation_count = count_work(trace_item(job)[0].jaxpr)
    return total_bytes / max(operation_count, 1)


def _select_chunk_size(job: Job, devices: Sequence[Any], per_device: int) -> int:
    """A power of two, so that few shapes are ever compiled."""
    largest, total, matrix = _measure_array_bytes(job)
    queued = (_CALLS_IN_FLIGHT + 1) * sum(map(_count_bytes, trace_item(job)[0].out_avals))
    platform, fitting = devices[0].platform, free_memory(devices) / (2 * total + queued)
    limit = min(_MAX_ACCELERATOR_CHUNK, fitting)
    padded_count = 2 ** math.ceil(math.log2(per_device))
    if platform == "cpu":
        # A matrix that all items are multiplied by is read once a chunk, which outweighs the cache.
        sharing = min(matrix / largest / 8, _CPU_SHARING_CHUNK)
        cached = 1 if _has_adaptive_field_loop(job) else _CPU_ARRAY_BYTES / largest
        limit = min(limit, max(cached, sharing))
        padded_count = max(size for size in _CPU_CHUNK_SIZES if size <= padded_count)
    return min(2 ** int(math.log2(max(limit, 1))), padded_count)


@lru_cache(maxsize=512)
def _has_adaptive_field_loop(job: Job) -> bool:
    """Whether items would wait for the slowest, on arrays that vectorise without a batch."""
    equations = tracing.iterate_equations(trace_item(job)[0].jaxpr)
    is_adaptive = any(equation.primitive.name == "unvmap_any" for equation in equations)
    return is_adaptive and _estimate_kernel_bytes(job) >= _VECTORIZED_BYTES


@lru_cache(maxsize=512)
def _measure_array_bytes(job: Job) -> tuple[int, int, int]:
    """Of the largest array that one item makes, of all together, and of the largest shared one."""
    local_values, shared = [1], [0]
    for equation in tracing.iterate_equations(job.trace(_MARKER)[0].jaxpr):
        local_values += [
            _count_bytes(v.aval) // _MARKER for v in equation.outvars if _is_batched(v.aval)
        ]
        if equation.primitive.name == "dot_general":
            shared += [_count_bytes(v.aval) for v in equation.invars if not _is_batched(v.aval)]
    return max(local_values), sum(local_values), max(shared)


def _is_batched(value: Any) -> bool:
    return _MARKER in getattr(value, "shape", ())


def _count_bytes(value: Any) -> int:
    return value.size * value.dtype.itemsize

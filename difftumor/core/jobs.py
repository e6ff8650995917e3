"""A call of `batch_map` without its arrays: its trace, and the version of its user code."""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jaxtyping import PyTree

from difftumor.core import tracing


def get_code_version(function: Callable[..., PyTree], items: PyTree, *shared: PyTree) -> str | None:
    """Return a digest of the user code that this call of `batch_map` would run now."""
    return compute_job_version(build_job(function, items, shared)[0], (function, *shared))


@runtime_checkable
class ModelOwner(Protocol):
    """A Problem. A trace of its predictions shows edits to its model, far faster than a job's."""

    def predict_datasets(self, position: Any) -> Any: ...

    def list_other_parts(self) -> list[Any]: ...


def build_job(
    function: Callable[..., PyTree], items: PyTree, shared: Sequence[PyTree]
) -> tuple[Job, list[np.ndarray], list[Any]]:
    """Split a call into its cache key, the rows of its items and its shared arrays."""
    leaves, layout = jax.tree.flatten(items)
    counts = {len(leaf) for leaf in leaves}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"Items need one common, positive length; found {sorted(counts)}.")
    rows = [tracing.to_numpy(leaf) for leaf in leaves]
    arrays, static = eqx.partition((function, *shared), eqx.is_array)
    arrays, array_layout = jax.tree.flatten(arrays)
    static_leaves, static_layout = jax.tree.flatten(static)
    job = Job(
        layout,
        tuple(jax.typeof(row[:1]) for row in rows),
        tuple(jax.random.key_impl(leaf) if tracing.is_key(leaf) else None for leaf in leaves),
        array_layout,
        tuple(jax.ShapeDtypeStruct(a.shape, jax.typeof(a).dtype) for a in arrays),
        tuple(static_leaves),
        static_layout,
        jnp.result_type(float),
    )
    return job, rows, arrays


def compute_job_version(job: Job, arguments: PyTree) -> str | None:
    """Return a digest of the user code that `job` runs now; None if it runs none."""
    has_user_code, is_outside_models = _locate_user_code(job)
    if not has_user_code:
        return None
    versions = tracing.get_known_versions()
    if job not in versions:
        probes = [job]
        if not is_outside_models:
            leaves = jax.tree.leaves(arguments, lambda node: isinstance(node, ModelOwner))
            owners: list[Any] = [leaf for leaf in leaves if isinstance(leaf, ModelOwner)]
            probes = [
                build_job(owner.predict_datasets, np.zeros((1, owner.dimension)), ())[0]
                for owner in owners
            ] or probes
        for probe in set(probes) - versions.keys():
            versions[probe] = tracing.compute_code_version(probe, *probe.argument_types)
        versions[job] = " ".join(versions[probe] for probe in probes)
    return versions[job]


@lru_cache(maxsize=512)
def _locate_user_code(job: Job) -> tuple[bool, bool]:
    """Whether `job` has user code, and whether any is outside the models of its Problems."""

    def skip_models(node: Any) -> list[Any]:
        return node.list_other_parts() if isinstance(node, ModelOwner) else gc.get_referents(node)

    static = job.static_layout.unflatten(job.static_leaves)
    items = job.item_layout.unflatten([None] * len(job.item_types))
    return tracing.has_user_code((static, items)), tracing.has_user_code(
        (static, items), skip_models
    )


@dataclasses.dataclass(frozen=True)
class Job:
    """All of a call but its arrays: the key under which compiled programs are kept."""

    item_layout: Any
    item_types: tuple[Any, ...]
    key_kinds: tuple[Any, ...]
    array_layout: Any
    array_types: tuple[Any, ...]
    static_leaves: tuple[Any, ...]
    static_layout: Any
    float_type: Any
    code_version: str | None = None

    @property
    def argument_types(self) -> tuple[list[Any], list[Any]]:
        """The types of one item's arrays and of the shared arrays."""
        row = [jax.ShapeDtypeStruct(t.shape[1:], t.dtype) for t in self.item_types]
        return row, list(self.array_types)

    def __call__(self, row: list[Any], arrays: list[Any]) -> PyTree:
        row = [
            leaf if kind is None else jax.random.wrap_key_data(leaf, impl=kind)
            for leaf, kind in zip(row, self.key_kinds, strict=True)
        ]
        function, *shared = eqx.combine(
            self.array_layout.unflatten(arrays), self.static_layout.unflatten(self.static_leaves)
        )
        return function(self.item_layout.unflatten(row), *shared)

    def trace(self, chunk: int) -> tuple[Any, Any]:
        """The jaxpr that computes one chunk, and the layout of its result."""
        jaxpr, layout = trace_item(self)
        one_item = jaxpr_as_fun(jaxpr)

        def run_chunk(rows: list[Any], arrays: list[Any]) -> list[Any]:
            if chunk > 1:
                return jax.vmap(lambda row: one_item(*row, *arrays))(rows)
            # Without vmap, a `cond` runs only the branch that it takes.
            return [jnp.asarray(leaf)[None] for leaf in one_item(*(r[0] for r in rows), *arrays)]

        rows = [jax.ShapeDtypeStruct((chunk, *t.shape[1:]), t.dtype) for t in self.item_types]
        return jax.make_jaxpr(run_chunk)(rows, list(self.array_types)), layout


@lru_cache(maxsize=512)
def trace_item(job: Job) -> tuple[Any, Any]:
    """Python code and derivatives are traced once, for chunks of all sizes."""
    with tracing.code_version(job.code_version):
        jaxpr, result = jax.make_jaxpr(job.__call__, return_shape=True)(*job.argument_types)
    return jaxpr, jax.tree.structure(result)

"""The loop that runs any Markov kernel until its chains converge, through one compiled program."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from difftumor import progress
from difftumor.core.arrays import are_equal
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import chain_failures
from difftumor.core.tracing import freeze_user_code


class Kernel(NamedTuple):
    """The pure functions of one chain. Define them once, so that they compile once.

    Attributes:
        init: `(rng, data, *shared) -> state`, on the host, with a NumPy generator.
        step: `(key, state, data, *shared) -> state`.
        record: `(key, state, data, *shared) -> draw`, the pytree that is stored.
        block_size: Draws per call of the compiled program.
        vectorize: Whether one device runs all chains of a run under `vmap`. That suits steps of
            equal cost; NUTS would wait for the longest trajectory.
    """

    init: Callable[..., PyTree]
    step: Callable[..., PyTree]
    record: Callable[..., PyTree]
    block_size: int = 100
    vectorize: bool = False


class Chains:
    """One run: several chains on one target.

    Attributes:
        data: Arrays that the chains have in common. They can be replaced between calls.
        shared: Further arguments of the kernel. Runs with equal ones are batched together.
        state: Shaped (chain, ...).
        thinning: Steps per stored draw.
        step_count: Steps per chain so far, warm-up included.
    """

    def __init__(
        self,
        kernel: Kernel,
        data: PyTree,
        *shared: Any,
        seed: int | Sequence[int] = 0,
        chain_count: int = 4,
    ) -> None:
        self.kernel, self.data, self.shared, self.chain_count = kernel, data, shared, chain_count
        self.rng = np.random.default_rng(seed)
        self.state = _stack([kernel.init(self.rng, data, *shared) for _ in range(chain_count)])
        self.thinning, self.step_count = 1, 0
        self.diagnostics: dict[str, float] = {}
        self._blocks: list[PyTree] = []

    @property
    def draws(self) -> PyTree:
        """The stored draws, shaped (chain, draw, ...)."""
        if len(self._blocks) > 1:
            self._blocks = [jax.tree.map(lambda *x: np.concatenate(x, axis=1), *self._blocks)]
        return self._blocks[0]

    @property
    def draw_count(self) -> int:
        """Stored draws per chain."""
        return sum(jax.tree.leaves(block)[0].shape[1] for block in self._blocks)

    def discard_draws(self) -> None:
        """Count the stored draws as warm-up."""
        self._blocks = []

    def thin(self) -> None:
        """Discard the first half of the draws, and double `thinning`; a quarter of them remain."""
        rows = slice(self.draw_count // 2 + 1, None, 2)
        self._blocks = [jax.tree.map(lambda x: x[:, rows].copy(), self.draws)]
        self.thinning *= 2


def warm_up_chains(runs: Sequence[Chains], step_count: int) -> None:
    """Take `step_count` steps in each chain, and store no draws."""
    _run_blocks([(run, step_count, 1) for run in runs], store=False)


def extend_chains(runs: Sequence[Chains], draw_count: int) -> None:
    """Append `draw_count` draws to each chain."""
    _fill_chains({run: run.draw_count + draw_count for run in runs})


def run_until_converged(
    runs: Sequence[Chains],
    diagnose: Callable[[Chains], dict[str, float]],
    *,
    draws: int,
    max_draws: int,
    growth: float = 2.0,
    thin: bool = False,
    adapt: Callable[[Chains], None] | None = None,
    stop_on_divergence: bool = False,
) -> None:
    """Extend each run until its R-hat and ESS pass, and set its `diagnostics`.

    Args:
        diagnose: Returns the `chain_diagnostics` of the quantities that must converge.
        draws: Draws per chain at the first check.
        max_draws: The limit on `draw_count` × `thinning`.
        growth: The ratio of the draw counts at successive checks.
        thin: Whether to double `thinning` instead, which keeps `draws` draws in memory.
        adapt: Called on a run before each extension.
        stop_on_divergence: Whether a divergence ends a run, so that the caller can restart it.
    """
    targets = dict.fromkeys(runs, draws)
    while targets:
        _fill_chains(targets)
        pending, targets = targets, {}
        for run in pending:
            run.diagnostics = diagnose(run)
            if (
                not chain_failures(run.diagnostics | {"divergences": 0})
                or (stop_on_divergence and run.diagnostics["divergences"])
                or run.draw_count * run.thinning >= max_draws
            ):
                continue
            if adapt is not None:
                adapt(run)
            if thin:
                run.thin()
            limit = math.ceil(max_draws / run.thinning)
            targets[run] = draws if thin else min(math.ceil(growth * run.draw_count), limit)


@freeze_user_code()
def _fill_chains(targets: dict[Chains, int]) -> None:
    """Run blocks until each run has its target number of draws."""
    while requests := [
        (run, run.thinning, min(target - run.draw_count, run.kernel.block_size))
        for run, target in targets.items()
        if run.draw_count < target
    ]:
        progress.status(f"Sampling: step {max(run.step_count for run, _, _ in requests)}")
        _run_blocks(requests, store=True)


def _run_blocks(requests: list[tuple[Chains, int, int]], *, store: bool) -> None:
    """Run one block for each (run, steps per draw, draw count), in one batch per program."""
    batches: list[tuple[Any, list[Any]]] = []
    for run, thinning, draw_count in sorted(requests, key=lambda request: -request[1]):
        seeds = run.rng.integers(2**32, size=(run.chain_count, 2), dtype=np.uint32)
        step_counts = thinning * (np.arange(run.kernel.block_size) < draw_count)
        run.step_count += thinning * draw_count
        chains, common = (seeds, run.state), (step_counts, run.data)
        if run.kernel.vectorize:
            items = _stack([(chains, common)])
        else:
            items = chains, _stack([common] * run.chain_count)
        signature = run.kernel, jax.tree.map(np.shape, items), run.shared
        members = next((members for other, members in batches if are_equal(other, signature)), [])
        if not members:
            batches.append((signature, members))
        members.append((run, draw_count, items))

    for (kernel, _, shared), members in batches:
        items = jax.tree.map(lambda *x: np.concatenate(x), *(items for _, _, items in members))
        results = batch_map(_run_block, items, kernel, shared, chunk=1)
        for index, (run, draw_count, _) in enumerate(members):
            count = run.chain_count
            rows = index if kernel.vectorize else slice(index * count, (index + 1) * count)
            # Copies, since a view would keep the results of all runs in memory.
            run.state = jax.tree.map(lambda x, rows=rows: x[rows].copy(), results[0])
            if store:
                run._blocks.append(
                    jax.tree.map(lambda x, r=rows, n=draw_count: x[r][:, :n].copy(), results[1])
                )


def _run_block(item: tuple[Any, Any], kernel: Kernel, shared: tuple) -> tuple[PyTree, PyTree]:
    (seeds, states), (step_counts, data) = item

    def run_chain(seed: Array, state: PyTree) -> tuple[PyTree, PyTree]:
        def draw(state: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
            key, step_count = inputs

            def step(index: Array, state: PyTree) -> PyTree:
                return kernel.step(jax.random.fold_in(key, index + 1), state, data, *shared)

            state = lax.fori_loop(0, step_count, step, state)
            return state, kernel.record(jax.random.fold_in(key, 0), state, data, *shared)

        keys = jax.random.split(jax.random.wrap_key_data(seed), kernel.block_size)
        return lax.scan(draw, state, (keys, step_counts))

    return (jax.vmap(run_chain) if kernel.vectorize else run_chain)(seeds, states)


def _stack(trees: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)

"""Cell-steps per second, beside a Numba loop of the same scheme.

Diffusion steps of 12 stages with a diffusivity that varies, warm, in float64; a cell-step is one
stage in one cell. Small grids take more steps, so that the cost of a call does not count. Both
sides give the same field, and are timed in turns. On all cores, the Numba figure is the better of
its serial and its parallel loop.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, best_times, time_python

STAGES = 12
SHAPES = [(2000,), (41, 61), (256, 256), (47, 47, 47), (95, 95, 95)]
SMALL = 10_000  # cells; neither side spreads such a grid over cores


def compare(shape):
    import jax

    from benchmarks.tissue.compiled import legendre_solver
    from difftumor.equations.solvers import legendre
    from difftumor.equations.solvers.grid import ImageGrid
    from difftumor.equations.terms import Medium

    rng, grid = np.random.default_rng(0), ImageGrid(np.ones(shape), 1.0)
    start, tissue = (grid.to_field(rng.uniform(0.1, 1, shape)) for _ in range(2))
    step_count, conductances = 24 if start.size > SMALL else 480, Medium.build(grid, tissue).faces
    step = (1 - 1e-12) * legendre.compute_stable_span(STAGES) / grid.laplacian_radius

    @jax.jit
    def solve(grid, field, conductances, step):
        polynomial = legendre.Polynomial.build(step, grid.laplacian_radius, STAGES)

        def advance(_, field):
            return field + legendre.compute_diffusion_change(grid, field, conductances, polynomial)

        return (jax.lax.fori_loop(0, step_count, advance, field) ** 2).sum()

    calls = [lambda: solve(grid, start, conductances, step).block_until_ready()]
    for parallel in {False, len(os.sched_getaffinity(0)) > 1}:
        loop, halo = legendre_solver(grid.strides, parallel)
        faces = [np.pad(grid.get_shifted(k, 0), halo) for k in conductances]
        given = np.pad(start, halo), np.array(faces), step, step_count, STAGES
        np.testing.assert_allclose(loop(*given), calls[0](), rtol=1e-9)
        calls.append(lambda loop=loop, given=given: loop(*given))
    ours, *peers = best_times(calls, 5 if start.size > 500_000 else 30)
    work = start.size * STAGES * step_count / 1e9
    return [work / seconds for seconds in (ours, min(peers))]


def work(cores, report):
    import difftumor

    if cores == "one core":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    difftumor.configure()
    shapes = [shape for shape in SHAPES if cores == "one core" or np.prod(shape) > SMALL]
    Path(report).write_text(json.dumps([[shape, *compare(shape)] for shape in shapes]))


def run():
    for cores in ("one core", "all cores"):
        with tempfile.NamedTemporaryFile() as report:
            time_python("-m", __name__, cores, report.name)
            rates = json.loads(Path(report.name).read_text())
        for shape, ours, peer in rates:
            text = f"{ours:.2f} against {peer:.2f} G/s: {ours / peer:.2f} times"
            what = f"{' × '.join(map(str, shape))}, {cores}"
            yield Row(what, text, "0.8 times")


if __name__ == "__main__":
    work(*sys.argv[1:])

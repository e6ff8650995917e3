"""Growth in the MNI152 brain, beside Euler loops.

TumorGrowthToolkit's example problem, to day 100. The reference is Euler's method, extrapolated from
N and 2N steps. Times are warm. At 1 mm difftumor crops the brain to the tumor's reach; the loops
are given that same box. They are timed over a part of the steps that equal error needs, and scaled.
"""

import equinox as eqx

from benchmarks.harness import Row, best_time, data
from benchmarks.tissue.brain import DAYS, PARAMS, TOOLKIT_VOLUME, atlas, numpy_euler
from benchmarks.tissue.compiled import numba_euler
from difftumor.models.glioma import Glioma

MODEL = Glioma("RD01")
solve = eqx.filter_jit(lambda scenario: MODEL(PARAMS, scenario)[0])


def converged(brain, steps):
    """The volume, and Euler's relative error times its number of steps."""
    coarse, fine = numba_euler(brain, steps), numba_euler(brain, 2 * steps)
    exact = 2 * fine - coarse
    return exact, abs(fine / exact - 1) * 2 * steps


def run():
    brain = atlas(data(), 2)
    scenario = brain.scenario()
    brain = brain.within(scenario.grid)
    yield Row("2 mm, 300 Euler steps", f"{numpy_euler(brain, 300):,.3f} mm³", f"{TOOLKIT_VOLUME:,}")
    (exact, _), ours = converged(brain, 2400), float(solve(scenario))
    text = f"{ours:,.0f} against {exact:,.0f} mm³: {ours / exact - 1:+.2%}"
    yield Row("2 mm, difftumor against converged Euler", text, "within 0.5%")

    brain = atlas(data(), 1)
    whole = brain.scenario()
    part = MODEL.within_reach(PARAMS, whole)
    box = brain.within(part.grid)
    (exact, constant), ours = converged(box, 1200), float(solve(part))
    yield Row("1 mm, difftumor against converged Euler", f"{ours / exact - 1:+.2%}", "within 0.5%")
    seconds = best_time(lambda: float(solve(part)), 2)
    cropping = best_time(lambda: MODEL.within_reach(PARAMS, whole).start.block_until_ready(), 1)
    yield Row("1 mm, difftumor", f"{seconds:.2f} s, and {cropping:.2f} s once to crop", "5 s")
    steps = max(600, round(constant / abs(ours / exact - 1)))
    for name, euler, timed in ("Numba", numba_euler, 600), ("NumPy", numpy_euler, 60):
        peer = best_time(lambda e=euler, n=timed: e(box, n, DAYS * n / steps), 1) * steps / timed
        ratios = (
            f"{peer / seconds:.0f} times as long; {peer / (seconds + cropping):.1f} with cropping"
        )
        yield Row(f"1 mm, {name}, {steps:,} steps for equal error", f"{peer:.1f} s: {ratios}", "2")

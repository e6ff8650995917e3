"""Batched solves beside peers.

Five days on 41 × 44 voxels, a rectangle because py-pde takes no mask. The error is the worst in
the final area over 8 draws from the prior, against our steps made 32 times finer. The peers take
Euler steps, with SciPy's sparse LU for the mechanics. They get the cheapest numbers of steps and of
stress refreshes that reach our error. Rates are warm, and per CPU second, so all use cores equally
well. py-pde has no operator for a mobility at the face mean of φ, which PF05 needs.
"""

import bisect
import functools
import itertools
import time

import numpy as np

from benchmarks.glioma import peer_solvers as peer
from benchmarks.glioma.rat import prior_draws
from benchmarks.harness import Row, best_time
from difftumor import Problem, batch_map, noise
from difftumor.models.glioma import Glioma, Scenario

START = 1.0 * (np.hypot(*(np.indices(peer.SHAPE) - np.array([16, 19])[:, None, None])) < 7.5)
STEPS = [round(200 * 2 ** (n / 4)) for n in range(27)]
PEERS = {"Numba": peer.numba_euler, "SciPy": peer.scipy_euler, "py-pde": peer.py_pde_euler}


def peer_areas(code, draws, euler, steps, refreshes):
    rows = [dict(zip(draws, row, strict=True)) for row in zip(*draws.values(), strict=True)]
    with np.errstate(all="ignore"):
        return np.array([peer.area(code, row, START, euler, steps, refreshes) for row in rows])


def rate(function, count):
    return count / best_time(function, 2, clock=time.process_time)


def cheapest_setting(code, draws, exact, error):
    """The steps and refreshes at which the Numba loop is fastest within `error`, and its rate."""
    solve, found = functools.partial(peer_areas, code, draws, peer.numba_euler), {}
    for refreshes in (1,) if code == "RD01" else (10, 20, 40, 80, 160):

        def suffices(steps, refreshes=refreshes):
            return abs(solve(steps, refreshes) / exact - 1).max() <= error

        if (index := bisect.bisect(STEPS, False, key=suffices)) < len(STEPS):
            setting = STEPS[index], refreshes
            found[setting] = rate(functools.partial(solve, *setting), len(exact))
    return max(found.items(), key=lambda item: item[1])


def compare(code, scenario):
    ours, fine = (Problem(Glioma(code, r), scenario, [np.nan], noise.Normal(1.0)) for r in (1, 32))
    many = prior_draws(ours, 2048 if code == "RD01" else 256)
    draws = {name: values[:8] for name, values in many.items()}
    exact = batch_map(fine.predict, draws)[:, 0]
    error = abs(batch_map(ours.predict, many)[:8, 0] / exact - 1).max()
    setting, _ = cheapest_setting(code, draws, exact, error)
    few = {name: values[:2] for name, values in draws.items()}
    rates = {}
    for name, euler in itertools.islice(PEERS.items(), 2 if code == "PF05" else 3):
        np.testing.assert_allclose(peer_areas(code, few, euler, *setting), exact[:2], 1.001 * error)
        rates[name] = rate(lambda euler=euler: peer_areas(code, few, euler, *setting), 2)
    speed = rate(lambda: batch_map(ours.predict, many), len(many["growth_rate"]))
    others = ", ".join(f"{name} {value:,.0f}" for name, value in rates.items())
    yield Row(f"{code}: solves a second at {error:.2%}", f"difftumor {speed:,.0f}, {others}")
    yield Row(f"{code}: times the fastest peer", f"{speed / max(rates.values()):.1f}", "2")
    lenient = cheapest_setting(code, draws, exact, 0.005)[1]
    yield Row(f"{code}: times Numba, were that allowed 0.5%", f"{speed / lenient:.1f}")


def run():
    scenario = Scenario(np.ones(peer.SHAPE), START, peer.STEP, [peer.DAYS])
    for code in ("RD01", "MD04", "PF05"):
        yield from compare(code, scenario)

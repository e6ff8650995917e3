"""Hand-written Numba loops, on all cores: the peers of the speed benchmarks."""

import numba
import numpy as np

from benchmarks.tissue.brain import DAYS, PARAMS


@numba.njit(parallel=True, fastmath=True)
def _euler(u, fx, fy, fz, growth, steps):
    new = np.zeros_like(u)
    for _ in range(steps):
        for i in numba.prange(1, u.shape[0] - 1):
            for j in range(1, u.shape[1] - 1):
                for k in range(1, u.shape[2] - 1):
                    c = u[i, j, k]
                    flow = fx[i, j, k] * (u[i + 1, j, k] - c) + fx[i - 1, j, k] * (
                        u[i - 1, j, k] - c
                    )
                    flow += fy[i, j, k] * (u[i, j + 1, k] - c) + fy[i, j - 1, k] * (
                        u[i, j - 1, k] - c
                    )
                    flow += fz[i, j, k] * (u[i, j, k + 1] - c) + fz[i, j, k - 1] * (
                        u[i, j, k - 1] - c
                    )
                    new[i, j, k] = c + flow + growth * c * (1 - c)
        u, new = new, u
    return u


def numba_euler(brain, steps, days=DAYS):
    """The tumor's volume after explicit Euler steps."""
    step = days / steps
    faces = [step * face for face in brain.faces()]
    u = _euler(brain.start.copy(), *faces, step * PARAMS["growth_rate"], steps)
    return u.sum() * brain.spacing**3


def legendre_solver(strides, parallel):
    """The library's diffusion step on a flat array with a halo."""
    halo, axes = sum(strides), len(strides)
    first, second, third = (np.uint64(stride) for stride in (*strides, 0, 0)[:3])

    @numba.njit(parallel=parallel, fastmath=True)
    def stage(last, before, faces, momentum, push):
        for n in numba.prange(last.size - 2 * halo):
            i = np.uint64(n + halo)  # unsigned indices need no check for wrapping
            c = last[i]
            flow = faces[0, i] * (last[i + first] - c) + faces[0, i - first] * (last[i - first] - c)
            if axes > 1:
                flow += faces[1, i] * (last[i + second] - c)
                flow += faces[1, i - second] * (last[i - second] - c)
            if axes > 2:
                flow += faces[2, i] * (last[i + third] - c)
                flow += faces[2, i - third] * (last[i - third] - c)
            before[i] = c + momentum * (c - before[i]) + push * flow

    @numba.njit(fastmath=True, error_model="numpy")
    def solve(start, faces, step, step_count, stages):
        u, last, before = start.copy(), start.copy(), start.copy()
        span = (stages**2 + stages - 2) / 2
        for _ in range(step_count):
            for j in range(1, stages + 1):
                stage(last, before, faces, (j - 1) / j, (2 * j - 1) / j * 2 * step / span)
                last, before = before, last
            for i in range(u.size):
                u[i] = last[i] = u[i] + span / (stages**2 + stages) * (last[i] - u[i])
        return (u * u).sum()

    return solve, halo

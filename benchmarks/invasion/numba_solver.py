"""A splitting scheme for haptotaxis as Numba loops, in 1-D: a peer's solver of equal accuracy."""

import itertools
import math

import numba
import numpy as np

compiled = numba.njit(fastmath=True, error_model="numpy")

# Fixed steps that suffice for the whole prior on 80 cells, and the stages that keep them stable.
STEPS_PER_TIME, STEPS_PER_EFOLD, TRANSIENT_TIME, STAGE_COUNT = 14.56, 8.0, 0.01, 11


@compiled
def advect(n, f, scale, right, left):
    """Arrays have a ghost cell at each end."""
    n[0], n[-1], f[0], f[-1] = n[1], n[-2], f[1], f[-2]
    for j in range(len(n) - 2):
        i = j + 1
        ahead, behind = n[i + 1] - n[i], n[i] - n[i - 1]
        reach = max(ahead * behind, 0.0) / (ahead + behind + 1e-300)
        forth, back = scale * (f[i + 1] - f[i]), scale * (f[i - 1] - f[i])
        midway = n[i] - (forth * (n[i] + reach) + back * (n[i] - reach)) / 2
        out_right = max(forth, 0.0) * max(midway + reach, 0.0)
        out_left = max(back, 0.0) * max(midway - reach, 0.0)
        share = min(1.0, n[i] / (out_right + out_left + 1e-300))
        right[i], left[i] = share * out_right, share * out_left
    for j in range(len(n) - 2):
        n[j + 1] += right[j] + left[j + 2] - right[j + 1] - left[j + 1]


@compiled
def diffuse(u, scale, weights, first, last, before):
    """A Runge–Kutta–Legendre step; `weights` has a row per stage after the first."""
    u[0], u[-1] = u[1], u[-2]
    for j in range(len(u) - 2):
        first[j + 1] = scale * (u[j] - 2 * u[j + 1] + u[j + 2])
        last[j + 1], before[j + 1] = first[j + 1] / 3, 0.0
    for stage in range(len(weights)):
        mu, nu, lag = weights[stage, 0], weights[stage, 1], weights[stage, 2]
        last[0], last[-1] = last[1], last[-2]
        for j in range(len(u) - 2):
            push = (1 - lag) * first[j + 1] + scale * (last[j] - 2 * last[j + 1] + last[j + 2])
            before[j + 1] = mu * (last[j + 1] + push) + nu * before[j + 1]
        last, before = before, last
    for j in range(len(u) - 2):
        u[j + 1] = max(u[j + 1] + last[j + 1], 0.0)


@compiled
def grow(n, f, exposure):
    for i in range(len(n)):
        z = exposure * (1 - f[i])
        gain = exposure * (1 + z / 2 + z * z / 6)
        n[i] *= (1 + gain * (1 - f[i])) / (1 + gain * n[i])


@compiled
def solve(params, start, steps, slots, weights):
    """The fields at each output time, shaped (time, field, cell with ghosts)."""
    dn, gamma, r, eta, dm, alpha = params
    n, f, m = start[0].copy(), start[1].copy(), start[2].copy()
    size, stages = len(n), len(weights) + 1
    right, left, a, b, c = [np.zeros(size) for _ in range(5)]
    outputs, per_area = np.empty((slots[-1] + 1, 3, size)), (size - 2) ** 2
    for k in range(len(steps)):
        half = steps[k] / 2
        spread = 8 * half * per_area / (stages**2 + stages - 2)
        for i in range(size):
            f[i] *= np.exp(-eta * half * m[i])
        advect(n, f, gamma * half * per_area, right, left)
        grow(n, f, r * half)
        for i in range(size):
            m[i] += alpha * half * n[i]
        diffuse(n, dn * spread, weights, a, b, c)
        diffuse(m, dm * spread, weights, a, b, c)
        for i in range(size):
            m[i] += alpha * half * n[i]
        grow(n, f, r * half)
        advect(n, f, gamma * half * per_area, right, left)
        for i in range(size):
            f[i] *= np.exp(-eta * half * m[i])
        if k == len(steps) - 1 or slots[k + 1] != slots[k]:
            outputs[slots[k], 0], outputs[slots[k], 1], outputs[slots[k], 2] = n, f, m
    return outputs


def compute_steps(times):
    """Each step's length, shortest at the start, and the index of its next output time."""

    def count_steps(time):
        return STEPS_PER_TIME * time + STEPS_PER_EFOLD * np.log1p(time / TRANSIENT_TIME)

    nodes, steps = np.linspace(0, times[-1], 100_001), []
    for first, last in itertools.pairwise(count_steps(np.append(0, times))):
        marks = np.linspace(first, last, max(math.ceil(last - first), 1) + 1)
        steps.append(np.diff(np.interp(marks, count_steps(nodes), nodes)))
    return np.concatenate(steps), np.repeat(np.arange(len(times)), list(map(len, steps)))


def build_solver(assay):
    """A function from the six parameters to the prediction of `Haptotaxis` for `assay`."""
    steps, slots = compute_steps(np.asarray(assay.times))
    j = np.arange(2, STAGE_COUNT + 1)
    b = np.concatenate([[1 / 3, 1 / 3], (j**2 + j - 2) / (2 * j * (j + 1))])
    weights = np.stack(
        [(2 * j - 1) / j * b[j] / b[j - 1], (1 - j) / j * b[j] / b[j - 2], 1 - b[j - 1]], 1
    )
    start = np.array([np.pad(assay.start[name], 1) for name in "nfm"])
    measure = np.zeros((start.shape[1], len(assay.points)))
    np.add.at(
        measure,
        (np.array(assay.neighbours) + 1, np.arange(len(assay.points))),
        np.array(assay.weights),
    )
    return lambda params: solve(tuple(map(float, params)), start, steps, slots, weights) @ measure

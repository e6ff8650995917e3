"""Explicit Euler solvers of RD01, MD04 and PF05 on a rectangle, which share no code with ours."""

import numba
import numpy as np
import pde
from scipy import sparse
from scipy.sparse.linalg import splu

SHAPE, STEP, DAYS = (41, 44), 0.25, 5.0

_slopes = [sparse.csr_array(np.diff(np.eye(n), axis=0) / STEP) for n in SHAPE]
GRADIENT = sparse.vstack(
    [sparse.kron(_slopes[0], sparse.eye(SHAPE[1])), sparse.kron(sparse.eye(SHAPE[0]), _slopes[1])]
).tocsr()
DIVERGENCE, FACE_MEAN = (-GRADIENT.T).tocsr(), abs(GRADIENT) * STEP / 2
LAPLACIAN = DIVERGENCE @ GRADIENT
_walls = [sparse.diags_array(2 * np.isin(np.arange(n), (0, n - 1)) / STEP**2) for n in SHAPE]
_along = [slope @ slope.T for slope in _slopes]
_across = [slope.T @ slope + wall for slope, wall in zip(_slopes, _walls, strict=True)]
SHEAR = sparse.block_diag(
    [sparse.kronsum(_across[1], _along[0]), sparse.kronsum(_along[1], _across[0])]
).tocsc()
BULK = (GRADIENT @ GRADIENT.T).tocsc()
_laplace = pde.CartesianGrid([(0, n * STEP) for n in SHAPE], SHAPE).make_operator(
    "laplace", bc={"derivative": 0}
)


def mechanics(p):
    """From φ to λ∇·u and the von Mises stress, with one sparse LU per parameter set."""
    matrix = SHEAR + BULK / (1 - 2 * p["poisson_ratio"])
    lu = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    shear_modulus = p["young_modulus"] / (2 * (1 + p["poisson_ratio"]))

    def solve(phi):
        u, v = np.split(-lu.solve(GRADIENT @ phi.ravel()), [(SHAPE[0] - 1) * SHAPE[1]])
        u = np.pad(u.reshape(-1, SHAPE[1]), [(1, 1), (0, 0)])
        v = np.pad(v.reshape(SHAPE[0], -1), [(0, 0), (1, 1)])
        xx, yy = np.diff(u, axis=0) / STEP, np.diff(v, axis=1) / STEP
        xy = np.diff(u, axis=1, prepend=-u[:, :1], append=-u[:, -1:])
        xy += np.diff(v, axis=0, prepend=-v[:1], append=-v[-1:])
        xy = (xy[1:, 1:] + xy[:-1, 1:] + xy[1:, :-1] + xy[:-1, :-1]) / (4 * STEP)
        stress = p["growth_stress"] * np.sqrt(4 * (xx**2 + yy**2 - xx * yy) + 3 * xy**2)
        return p["growth_stress"] ** 2 / shear_modulus * (xx + yy), stress

    return solve


def area(code, p, start, euler, steps, refreshes):
    """The final area. Stress is refreshed `refreshes` times, at a φ extrapolated half a span on."""
    law = p.get("crowding", 1.0), p.get("well_height", 0.0), p.get("interface_scale", 0.0) ** 2
    mobility, ones = p.get("diffusivity", p.get("mobility")), np.ones(SHAPE)
    if code == "RD01":
        fields = mobility * ones, p["growth_rate"] * ones, 0 * ones
        return euler(code, start, *fields, *law, DAYS / steps, steps).sum() * STEP**2
    solve, phi, before, each = mechanics(p), start, start, -(-steps // refreshes)
    for _ in range(refreshes):
        relief, stress = solve(1.5 * phi - 0.5 * before)
        fields = (
            mobility * np.exp(-p["mobility_feedback"] * stress),
            p["growth_rate"] * np.exp(-p["growth_feedback"] * stress),
            relief,
        )
        before, phi = phi, euler(code, phi, *fields, *law, DAYS / refreshes / each, each)
    return phi.sum() * STEP**2


def scipy_euler(code, phi, mobility, growth, relief, crowding, well, interface, dt, steps):
    phi, growth, relief, faces = (
        phi.ravel(),
        growth.ravel(),
        relief.ravel(),
        FACE_MEAN @ mobility.ravel(),
    )
    operator = DIVERGENCE @ sparse.diags_array(faces) @ GRADIENT
    for _ in range(steps):
        if code == "PF05":
            potential = 2 * well * phi * (1 - phi) * (1 - 2 * phi) - interface * (LAPLACIAN @ phi)
            mean = FACE_MEAN @ phi
            flux = faces * (mean * (1 - mean)) ** 2 * (GRADIENT @ (potential - relief))
            spreading = DIVERGENCE @ flux
        else:
            spreading = operator @ (crowding * phi - relief)
        phi = phi + dt * (spreading + growth * phi * (1 - phi))
    return phi.reshape(SHAPE)


def py_pde_euler(code, phi, mobility, growth, relief, crowding, well, interface, dt, steps):
    curvature = _laplace(mobility)
    for _ in range(steps):
        potential = crowding * phi - relief
        spreading = mobility * _laplace(potential)
        if code == "MD04":  # ∇·(K∇μ) with K at the face mean, from Laplacians alone
            spreading = (spreading + _laplace(mobility * potential) - potential * curvature) / 2
        phi = phi + dt * (spreading + growth * phi * (1 - phi))
    return phi


def numba_euler(code, phi, mobility, growth, relief, *rest):
    fields = [np.pad(field, 1, "edge") for field in (phi, mobility, growth, relief)]
    if code == "RD01":
        return _uniform_loop(fields[0], mobility[0, 0], growth[0, 0], *rest[-2:])[1:-1, 1:-1]
    return _loop(code == "PF05", *fields, *rest)[1:-1, 1:-1]


@numba.njit(fastmath=True, inline="always")
def _mirror(field):
    for j in range(field.shape[1]):
        field[0, j], field[-1, j] = field[1, j], field[-2, j]
    for i in range(field.shape[0]):
        field[i, 0], field[i, -1] = field[i, 1], field[i, -2]


@numba.njit(fastmath=True, inline="always")
def _curvature(u, i, j):
    return (
        u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2] - 4 * u[i + 1, j + 1]
    ) / STEP**2


@numba.njit(fastmath=True)
def _uniform_loop(phi, diffusivity, growth, dt, steps):
    new = phi.copy()
    for _ in range(steps):
        for i in range(SHAPE[0]):
            for j in range(SHAPE[1]):
                u = phi[i + 1, j + 1]
                new[i + 1, j + 1] = u + dt * (
                    diffusivity * _curvature(phi, i, j) + growth * u * (1 - u)
                )
        _mirror(new)
        phi, new = new, phi
    return phi


@numba.njit(fastmath=True, inline="always")
def _inflow(phase, phi, mobility, potential, i, j, a, b):
    mean = (phi[i, j] + phi[a, b]) / 2
    law = (mean * (1 - mean)) ** 2 if phase else 1.0
    return (mobility[i, j] + mobility[a, b]) * law * (potential[a, b] - potential[i, j])


@numba.njit(fastmath=True)
def _loop(phase, phi, mobility, growth, relief, crowding, well, interface, dt, steps):
    new, potential = phi.copy(), phi.copy()
    for _ in range(steps):
        for i in range(SHAPE[0]):
            for j in range(SHAPE[1]):
                u = phi[i + 1, j + 1]
                own = (
                    2 * well * u * (1 - u) * (1 - 2 * u) - interface * _curvature(phi, i, j)
                    if phase
                    else crowding * u
                )
                potential[i + 1, j + 1] = own - relief[i + 1, j + 1]
        _mirror(potential)
        for i in range(SHAPE[0]):
            for j in range(SHAPE[1]):
                inflow = _inflow(phase, phi, mobility, potential, i + 1, j + 1, i, j + 1)
                inflow += _inflow(phase, phi, mobility, potential, i + 1, j + 1, i + 2, j + 1)
                inflow += _inflow(phase, phi, mobility, potential, i + 1, j + 1, i + 1, j)
                inflow += _inflow(phase, phi, mobility, potential, i + 1, j + 1, i + 1, j + 2)
                u = phi[i + 1, j + 1]
                new[i + 1, j + 1] = u + dt * (
                    inflow / (2 * STEP**2) + growth[i + 1, j + 1] * u * (1 - u)
                )
        _mirror(new)
        phi, new = new, phi
    return phi

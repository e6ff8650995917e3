"""Go-or-grow in other packages, on a rectangle with no-flux borders.

Each solver takes one draw's rates, with the diffusivity in voxels² per day, and a step count.
"""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numba
import numpy as np
import pde

from benchmarks.equations.pde_models import build_brain

DAYS = 60.0
TUMOR = build_brain()[1]
INITIAL_STATE = np.array([0 * TUMOR, TUMOR])


def compute_rates(u, v, laplacian, diffusivity, growth_rate, switch_rate):
    exchange = switch_rate * (v - u)
    return diffusivity * laplacian + exchange, growth_rate * v * (1 - u - v) - exchange


compute_compiled_rates = numba.njit(compute_rates, fastmath=True)


@numba.njit(fastmath=True)
def add_euler_step(source, target, weight, step, rates):
    """target = (1 − weight) target + weight (source + step × rates), on mirrored borders."""
    m, p = source[0], source[1]
    m[0], m[-1] = m[1], m[-2]
    m[:, 0], m[:, -1] = m[:, 1], m[:, -2]
    for i in range(m.shape[0] - 2):
        for j in range(m.shape[1] - 2):
            u, v = m[i + 1, j + 1], p[i + 1, j + 1]
            laplacian = m[i, j + 1] + m[i + 2, j + 1] + m[i + 1, j] + m[i + 1, j + 2] - 4 * u
            du, dv = compute_compiled_rates(u, v, laplacian, *rates)
            target[0, i + 1, j + 1] += weight * (u + step * du - target[0, i + 1, j + 1])
            target[1, i + 1, j + 1] += weight * (v + step * dv - target[1, i + 1, j + 1])


@numba.njit(fastmath=True)
def run_heun_steps(state, step_count, rates):
    other = state.copy()
    for _ in range(step_count):
        add_euler_step(state, other, 1.0, DAYS / step_count, rates)
        add_euler_step(other, state, 0.5, DAYS / step_count, rates)
    return state


def solve_with_numba(rates, step_count):
    state = np.pad(INITIAL_STATE, [(0, 0), (1, 1), (1, 1)])
    return run_heun_steps(state, step_count, rates)[:, 1:-1, 1:-1]


@functools.cache
def build_py_pde_loop():
    """Heun's method around py-pde's compiled operator: `PDE.solve` would compile for each draw."""
    grid = pde.UnitGrid(TUMOR.shape)
    laplace = grid.make_operator("laplace", bc={"derivative": 0}, backend="numba")

    @numba.njit(fastmath=True)
    def run_steps(u, v, step_count, rates):
        step = DAYS / step_count
        for _ in range(step_count):
            du, dv = compute_compiled_rates(u, v, laplace(u), *rates)
            a, b = u + step * du, v + step * dv
            da, db = compute_compiled_rates(a, b, laplace(a), *rates)
            u, v = u + step / 2 * (du + da), v + step / 2 * (dv + db)
        return u, v

    return run_steps


def solve_with_py_pde(rates, step_count):
    return build_py_pde_loop()(*INITIAL_STATE, step_count, rates)


@functools.cache
def build_devito_operator():
    """Heun's method on a grid with one layer of mirror cells."""
    import devito

    devito.configuration["log-level"] = "ERROR"
    shape = tuple(size + 2 for size in TUMOR.shape)
    grid = devito.Grid(shape, extent=tuple(size - 1.0 for size in shape), dtype=np.float64)
    u, v, a, b = (devito.TimeFunction(name=name, grid=grid, space_order=2) for name in "uvab")
    step, *rates = (devito.Constant(name=f"p{index}", dtype=np.float64) for index in range(4))
    (x, y), t = grid.dimensions, grid.stepping_dim

    def mirror_borders(field):
        rows = [(field[t, i, y], field[t, j, y]) for i, j in ((0, 1), (shape[0] - 1, shape[0] - 2))]
        columns = [
            (field[t, x, i], field[t, x, j]) for i, j in ((0, 1), (shape[1] - 1, shape[1] - 2))
        ]
        return [devito.Eq(*pair) for pair in rows + columns]

    (du, dv), (da, db) = (
        compute_rates(u, v, u.laplace, *rates),
        compute_rates(a, b, a.laplace, *rates),
    )
    assign = functools.partial(devito.Eq, subdomain=grid.interior)
    equations = [*mirror_borders(u), assign(a, u + step * du), assign(b, v + step * dv)]
    equations += mirror_borders(a)
    equations += [
        assign(u.forward, (u + a + step * da) / 2),
        assign(v.forward, (v + b + step * db) / 2),
    ]
    return devito.Operator(equations), (u, v)


def solve_with_devito(rates, step_count):
    operator, fields = build_devito_operator()
    for field, image in zip(fields, INITIAL_STATE, strict=True):
        field.data[0] = np.pad(image, 1)
    constants = {f"p{index}": value for index, value in enumerate((DAYS / step_count, *rates))}
    operator.apply(time_M=step_count - 1, **constants)
    return np.array([field.data[step_count % 2, 1:-1, 1:-1] for field in fields])


@jax.jit
def solve_with_diffrax(rates, step_count):
    """Tsit5, with the tolerance 1 / `step_count`²."""

    def compute_derivatives(t, state, rates):
        padded = jnp.pad(state[0], 1, "edge")
        neighbors = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
        return compute_rates(*state, neighbors - 4 * state[0], *rates)

    solution = diffrax.diffeqsolve(
        *(diffrax.ODETerm(compute_derivatives), diffrax.Tsit5(), 0, DAYS, None),
        *(tuple(INITIAL_STATE), rates),
        stepsize_controller=diffrax.PIDController(step_count**-2.0, step_count**-2.0),
    )
    return jnp.concatenate(solution.ys)

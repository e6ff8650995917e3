"""Single steps of y′ = f(t, y) on a flat state. Each returns the new state and its error."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difftumor.core.runtime import import_library
from difftumor.equations.solvers.loops import scan

type VectorField = Callable[[Array, Array], Array]

# RODAS (Hairer and Wanner, Solving Ordinary Differential Equations II): order 4, L-stable.
_GAMMA = 0.25
_STAGE_TIMES = (0.0, 0.386, 0.21, 0.63, 1.0, 1.0)
_TIME_DERIVATIVE_WEIGHTS = (0.25, -0.1043, 0.1035, -0.0362, 0.0, 0.0)
_SOLUTION_WEIGHTS = (1.221224509226641, 6.019134481288629, 12.53708332932087, -0.687886036105895)
_STATE_WEIGHTS = (
    (),
    (1.544,),
    (0.9466785280815826, 0.2557011698983284),
    (3.314825187068521, 2.896124015972201, 0.9986419139977817),
    _SOLUTION_WEIGHTS,
    (*_SOLUTION_WEIGHTS, 1.0),
)
_COUPLING_WEIGHTS = (
    (),
    (-5.6688,),
    (-2.430093356833875, -0.2063599157091915),
    (-0.1073529058151375, -9.594562251023355, -20.47028614809616),
    (7.496443313967647, -10.24680431464352, -33.99990352819905, 11.7089089320616),
    (
        8.083246795921522,
        -7.981132988064893,
        -31.52159432874371,
        16.31930543123136,
        -6.058818238834054,
    ),
)


class Rosenbrock:
    """A linearly implicit method. Unlike diffrax's implicit solvers it has no Newton iteration."""

    def error_order(self, terms: Any) -> int:
        return 4


def compute_step(
    solver: Any, field: VectorField, t: Array, step_size: Array, y: Array, tolerance: Array
) -> tuple[Array, Array]:
    """Take one step. `tolerance`, per component, ends the iteration of an implicit solver."""
    diffrax = import_library("diffrax")
    if isinstance(solver, Rosenbrock):
        return _compute_rosenbrock_step(field, t, step_size, y)
    if isinstance(solver, diffrax.AbstractERK):
        return _compute_explicit_step(solver.tableau, field, t, step_size, y)
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        # diffrax iterates on derivatives, and `diffeqsolve` would set these from its controller.
        solver = eqx.tree_at(
            lambda solver: (
                solver.root_finder.rtol,
                solver.root_finder.atol,
                solver.root_finder.norm,
            ),
            solver,
            (1e-6, tolerance / step_size, import_library("optimistix").max_norm),
        )
    arguments = diffrax.ODETerm(lambda t, y, _: field(t, y)), t, t + step_size, y, None
    y_next, error, _, _, result = solver.step(*arguments, solver.init(*arguments), False)
    return y_next, jnp.where(result == diffrax.RESULTS.successful, error, jnp.inf)


def _compute_explicit_step(
    tableau: Any, field: VectorField, t: Array, step_size: Array, y: Array
) -> tuple[Array, Array]:
    """Unroll a diffrax tableau. Its loop over stages takes 3 times as long on a small system."""
    stages = [field(t, y)]
    for fraction, weights in zip(tableau.c, tableau.a_lower, strict=True):
        stage_time = t + float(fraction) * step_size
        stages.append(field(stage_time, y + step_size * _combine(weights, stages)))
    y_next = y + step_size * _combine(tableau.b_sol, stages)
    return y_next, step_size * _combine(tableau.b_error, stages)


def _compute_rosenbrock_step(
    field: VectorField, t: Array, step_size: Array, y: Array
) -> tuple[Array, Array]:
    # A root or a power of 0 has no finite derivative; the error estimate covers the omission.
    time_derivative, jacobian = (
        jnp.where(jnp.isfinite(part), part, 0)
        for part in (jax.jacfwd(field, 0)(t, y), jax.jacfwd(field, 1)(t, y))
    )
    inverse = jnp.linalg.inv(jnp.eye(len(y)) / _GAMMA - step_size * jacobian)

    # A loop over stages, since every ODE compiles this fallback and few run it.
    def add_stage(stages: Array, coefficients: tuple[Array, ...]) -> tuple[Array, Array]:
        is_current, fraction, time_weight, state_weights, coupling_weights = coefficients
        y_stage = y + jnp.sum(state_weights * stages, 0)
        derivative = field(t + fraction * step_size, y_stage)
        derivative += time_weight * step_size * time_derivative
        right_side = step_size * derivative + jnp.sum(coupling_weights * stages, 0)
        return jnp.where(is_current, jnp.sum(inverse * right_side, 1), stages), y_stage

    count = len(_STAGE_TIMES)
    weights = (
        np.array([np.pad(row, (0, count - len(row))) for row in rows])[..., None]
        for rows in (_STATE_WEIGHTS, _COUPLING_WEIGHTS)
    )
    is_current = np.eye(count, dtype=bool)[..., None]
    coefficients = is_current, np.array(_STAGE_TIMES), np.array(_TIME_DERIVATIVE_WEIGHTS), *weights
    stages, y_stages = scan(add_stage, jnp.zeros((count, len(y))), coefficients)
    return y_stages[-1] + stages[-1], stages[-1]


def _combine(weights: Any, stages: list[Array]) -> Any:
    return sum(float(w) * stage for w, stage in zip(weights, stages, strict=True) if w)

"""Maximisation of a costly log density with few parameters, whose gradients the host requests.

Optimistix's BFGS proposes each point, preconditioned by a Hessian from differences of gradients.
So only the gradient is compiled, and the differences are spread over the devices.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

from difftumor.core.fit import Fit
from difftumor.core.model import Params
from difftumor.core.problem import Problem
from difftumor.methods.laplace import fit_laplace
from difftumor.methods.particles import compute_gradients, parameters_at, positions_of

type GradientFunction = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_SOLVER = optx.BFGS(rtol=0.0, atol=0.0)
_MAX_RESTARTS, _MAX_STEPS, _MAX_FAILED_STEPS = 8, 24, 8
_MAX_STEP_LENGTH = 1.0
_MODE_TOLERANCE = 0.01


def find_nearest_mode(
    problem: Problem, params: Params, tolerance: float, hessian: np.ndarray | None = None
) -> tuple[dict[str, np.ndarray], np.ndarray, bool]:
    """`maximize_with_gradients` on the log density of `problem`, from and to parameters."""
    problem.require_gradients("BFGS")
    evaluate = functools.partial(compute_gradients, problem)
    position = _unconstrain(problem, params)
    position, hessian, converged = maximize_with_gradients(evaluate, position, tolerance, hessian)
    mode = {name: rows[0] for name, rows in parameters_at(problem, position[None]).items()}
    return mode, hessian, converged


def _unconstrain(problem: Problem, params: Params) -> np.ndarray:
    return positions_of(problem, {name: np.asarray(x, float)[None] for name, x in params.items()})[
        0
    ]


def newton_laplace(
    problem: Problem, params: Params, *, hessian: np.ndarray | None = None, seed: int = 0
) -> Fit:
    """The mode nearest to `params`, with the uncorrected Laplace approximation there."""
    mode, hessian, converged = find_nearest_mode(problem, params, _MODE_TOLERANCE, hessian)
    if not converged:
        return Fit(problem, "Laplace", mode, failures=("the optimiser found no peak",))
    position = _unconstrain(problem, mode)
    fit = fit_laplace(
        problem, position, curvature=hessian, seed=seed, correct=False, allow_wider=True
    )
    return dataclasses.replace(fit, estimate=mode)


def maximize_with_gradients(
    evaluate: GradientFunction,
    position: np.ndarray,
    tolerance: float = 0.01,
    hessian: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the nearest mode, the Hessian of the negative log density there, and convergence.

    Args:
        evaluate: Gives the log density and its gradient at each row; not finite if a solve fails.
        tolerance: On the increase in log density that a Newton step would give.
        hessian: An estimate, which saves computing the first one.
    """
    surface, position = _Surface(evaluate), np.asarray(position, float)
    value, gradient = surface.evaluate_point(position)
    if not np.isfinite(value):
        return position, np.eye(len(position)), False
    hessian = surface.compute_hessian(position, gradient) if hessian is None else hessian
    for _ in range(_MAX_RESTARTS):
        position, value, gradient = surface.run_bfgs(position, value, gradient, hessian, tolerance)
        hessian = surface.compute_hessian(position, gradient)
        is_concave = np.linalg.eigvalsh(hessian).min() > 0
        if is_concave and gradient @ np.linalg.solve(hessian, gradient) / 2 < tolerance:
            return position, hessian, True
        if surface.failure_count >= _MAX_FAILED_STEPS:
            break
    return position, hessian, False


class _Surface:
    def __init__(self, evaluate: GradientFunction) -> None:
        self.evaluate, self.failure_count = evaluate, 0

    def evaluate_point(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        (value,), (gradient,) = self.evaluate(position[None])
        if np.isfinite(value) and np.isfinite(gradient).all():
            return float(value), gradient.astype(float)
        self.failure_count += 1
        return -np.inf, np.zeros(len(position))

    def compute_hessian(self, position: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        step = 1e-6 if jnp.result_type(float) == jnp.float64 else 3e-3
        shifted = self.evaluate(position + step * np.eye(len(position)))[1]
        differences = (gradient - np.where(np.isfinite(shifted), shifted, 0)) / step
        return (differences + differences.T) / 2

    def run_bfgs(
        self,
        origin: np.ndarray,
        value: float,
        gradient: np.ndarray,
        hessian: np.ndarray,
        tolerance: float,
    ) -> tuple[np.ndarray, float, np.ndarray]:
        """Iterate in coordinates where `hessian`, made positive definite, is the identity."""
        curvatures, axes = np.linalg.eigh(hessian)
        # The floor limits the first step along each axis to `_MAX_STEP_LENGTH`.
        curvatures = np.maximum(abs(curvatures), abs(gradient @ axes) / _MAX_STEP_LENGTH + 1e-12)
        basis, first_value = axes / np.sqrt(curvatures), value
        best = trial = origin, value, gradient
        offset = np.zeros(len(origin))
        state = _init_solver(offset)
        for _ in range(_MAX_STEPS):
            loss = np.asarray(first_value - trial[1])
            offset, state = _step_solver(offset, state, loss, -trial[2] @ basis)
            position = origin + basis @ np.asarray(state.y_eval)
            if trial[1] >= best[1]:
                best = trial
                if best[2] @ (position - best[0]) / 2 < tolerance / 4:
                    break
            if self.failure_count >= _MAX_FAILED_STEPS:
                break
            # A long step is rejected without a solve, which could be slow so far away.
            is_near = abs(position - best[0]).max() <= 2 * _MAX_STEP_LENGTH
            trial = position, *(self.evaluate_point(position) if is_near else (-np.inf, gradient))
        return best


def _compute_tangent(offset: Any, args: tuple[Any, Any, Any]) -> tuple[Any, None]:
    """The linear function with the value and gradient that the host computed at `point`."""
    point, loss, gradient = args
    return loss + gradient @ (offset - point), None


@eqx.filter_jit
def _init_solver(offset: Any) -> Any:
    scalar = jax.ShapeDtypeStruct((), offset.dtype)
    return _SOLVER.init(_compute_tangent, offset, None, {}, scalar, None, frozenset())


@eqx.filter_jit
def _step_solver(offset: Any, state: Any, loss: Any, gradient: Any) -> tuple[Any, Any]:
    args = state.y_eval, loss, gradient
    return _SOLVER.step(_compute_tangent, offset, args, {}, state, frozenset())[:2]

"""Least squares at a sufficient resolution, and each method's settings from there."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from difftumor import progress
from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.methods.abc_bcd import Stage, abc_bcd
from difftumor.methods.entry import fit_with_fallback
from difftumor.methods.frozen_jacobian import frozen_jacobian_nuts
from difftumor.methods.gauss_newton import gauss_newton
from difftumor.methods.hamiltonian import nuts
from difftumor.methods.scores import (
    LeastSquares,
    NoiseFit,
    abc_on_scores,
    build_score_problem,
    fit_correlation,
    fit_least_squares,
)
from difftumor.studies.invasion.setup import Resolution, Setup

_RICHARDSON = 4 / 3  # a second-order solver's error, over its change on halving cells and steps
# Field, the fall in the mean distance that ends its stage, and the parameters of its equation.
_PAPER_STAGES = (("f", 0.8, ("eta",)), ("m", 0.9, ("dm", "alpha", "beta")))
_LAST_FALL = 0.98
_MAX_FROZEN_MISFIT = 2.0  # of the Laplace approximation; up to it, a frozen Jacobian is tried first


class Reference(NamedTuple):
    """The least-squares fit, and the full model around it. Each method that solves starts here.

    Attributes:
        solver_shift: The largest relative change of a parameter by the solver's error.
        is_resolved: Whether each change is under 1%, or a tenth of the standard error. A parameter
            that is known to better than 2% is allowed less, down to 0.5%.
    """

    setup: Setup
    resolution: Resolution
    least_squares: LeastSquares
    problem: Problem
    noise_fit: NoiseFit
    solver_error: np.ndarray
    solver_shift: float
    is_resolved: bool

    @property
    def correlated_fraction(self) -> float:
        """Of the noise's variance. Residuals far below the noise floor count for less."""
        weights = self.least_squares.weights
        mean_square = np.mean((weights * self.least_squares.residuals)[weights > 0] ** 2)
        return float(self.noise_fit.estimate["noise_space_fraction"] * min(mean_square, 1))


def list_resolutions(setup: Setup) -> list[Resolution]:
    """From the cheapest on. `SplittingSolver` may start coarse, as its error is estimated."""
    coarse = 0.5 if isinstance(setup.model.solver, SplittingSolver) else 1
    if len(setup.box) > 1:
        return [Resolution(40, coarse), Resolution(80, coarse)]
    defaults = [Resolution(cells, 1) for cells in (80, 160, 320)]
    return list(dict.fromkeys([Resolution(80, coarse), *defaults]))


def fit_reference(setup: Setup, seed: int) -> Reference:
    """Refine the solver until its error hardly moves the estimate; what remains is a model term."""
    (resolution, *finer), fit = list_resolutions(setup), None
    while True:
        progress.status(f"Finding the best fit, on {resolution.cells} cells")
        linear = fit_least_squares(setup.build_simple_problem(resolution), fit, seed)
        fit = linear.fit
        fine = setup.build_simple_problem(Resolution(2 * resolution.cells, 2 * resolution.refine))
        error = _RICHARDSON * (replace(fit, problem=fine).predict()[0] - linear.predicted)
        values = np.abs([fit.estimate[name] for name in linear.names])
        sds, shifts = np.diag(linear.covariance) ** 0.5, abs(linear.compute_shift(error))
        tolerances = np.maximum(np.clip(sds / 2, values / 200, values / 100), sds / 10)
        is_resolved = all(shifts <= tolerances)
        if is_resolved or not finer:
            break
        resolution, *finer = finer
    problem = setup.build_full_problem(resolution)
    shift = float(max(shifts / np.maximum(values, sds)))
    mask = setup.noise.noise.find_informative_values(linear.weights)  # pyright: ignore[reportAttributeAccessIssue]
    noise_fit = fit_correlation(problem, linear, mask)
    return Reference(setup, resolution, linear, problem, noise_fit, error, shift, is_resolved)


def fit_by_method(
    reference: Reference, method: str, seed: int, particles: int | None, polish: bool
) -> Fit:
    """The fit by any method that solves the model."""
    setup, optimum = reference.setup, reference.least_squares.fit
    if method == "abc-bcd":
        stages = build_paper_stages(setup.profiles.fields, tuple(setup.free_names))
        problem = setup.build_pde_problem(reference.resolution, setup.observed)
        return abc_bcd(
            problem, seed=seed, stages=stages, particles=particles or 10_000, polish=polish
        )
    problem = build_score_problem(
        reference.problem, reference.least_squares, reference.noise_fit, reference.solver_error
    )
    fit = mode = gauss_newton(problem, seed=seed, start=optimum, starts=1, correct=method == "map")
    if method == "abc-smc":
        fit = abc_on_scores(problem, seed=seed, start=fit, particles=particles or 500)
    elif method == "nuts":
        # A curved posterior needs true gradients and short steps.
        samplers = [partial(nuts, target_acceptance=0.95, starts=0)]
        is_nearly_linear = fit.diagnostics["laplace_misfit"] < _MAX_FROZEN_MISFIT
        fit = fit_with_fallback(
            problem, [frozen_jacobian_nuts] * is_nearly_linear + samplers, start=fit, seed=seed
        )
    failures = optimum.failures + fit.failures
    if not reference.noise_fit.converged:
        failures += ("the fit of the noise's correlation did not converge",)
    # The mean of a skewed posterior would drift from least squares as the interval grows.
    estimate = dict(fit.estimate)
    for name, value in mode.estimate.items():
        if 0.05 < np.mean(fit.samples[name] < value) < 0.95:
            estimate[name] = value
    return replace(fit, estimate=estimate, failures=tuple(dict.fromkeys(failures)))


def build_paper_stages(fields: tuple[str, ...], parameters: tuple[str, ...]) -> list[Stage]:
    """The matrix first, then the enzyme too, then all fields, of those that were measured."""
    stages, parts, keep = [], (), ()
    for field, fall, names in _PAPER_STAGES:
        if field in fields and len(parts) + 1 < len(fields):
            parts += (fields.index(field),)
            keep += tuple(name for name in names if name in parameters)
            stages += [Stage(fall, parts, keep)] * bool(keep)
    return [*stages, Stage(_LAST_FALL)]

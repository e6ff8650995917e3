"""The search for the modes of the subjects and of the population, which alternates between them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from difftumor import progress
from difftumor.core.hierarchy import format_subjects
from difftumor.core.model import Params, bounds, is_improper, quantiles
from difftumor.core.priors import build_transform, is_unbounded
from difftumor.errors import InputError
from difftumor.methods.population.laplace import Approximation
from difftumor.methods.population.solves import Linearization, SubjectSolver

_MAX_ITERATIONS = 100
_CANDIDATES, _SCREENED_SUBJECTS = 128, 12
_TOLERANCE = 0.05  # of a squared step in standard errors, and of a step in unit scales
_POPULATION_TOLERANCE = 0.3  # of the same, and of the gain in log density
_ITERATIONS_PER_FORCED_STEP = 6
_DAMPING = np.append(0, np.geomspace(1e-4, 3, 15))  # relative to the largest curvature or gradient


class SubjectModes:
    """Gauss–Newton iteration for all subjects at once, with a relaxation factor for each."""

    def __init__(
        self, solver: SubjectSolver, params: Params, known_units: dict[str, Any] | None = None
    ) -> None:
        self.solver, self.known_units = solver, known_units or {}
        problem, self.scales = solver.problem, solver.scales
        coordinates = solver.compute_means(params)[0][0]
        self.linearization, is_finite = solver.linearize(params, coordinates)
        if not is_finite.all():
            self._move_to_best_candidate(params, coordinates, ~is_finite)
        self.relaxation, self.step = np.ones(len(problem.subjects)), np.zeros_like(coordinates)

    def _move_to_best_candidate(self, params: Params, means: np.ndarray, is_failed: Any) -> None:
        hierarchy = self.solver.problem.hierarchy
        offsets = np.zeros((_CANDIDATES, 1, means.shape[1]))
        indices = np.concatenate([hierarchy.list_effect_indices(x) for x in hierarchy.levels])
        offsets[..., indices] = np.random.default_rng(0).normal(size=(_CANDIDATES, 1, len(indices)))
        candidates, coordinates = means[is_failed] + offsets * self.scales, means.copy()
        values = self.solver.compute_log_likelihoods(params, candidates, np.flatnonzero(is_failed))
        best = np.nan_to_num(values, nan=-np.inf).argmax(0)
        coordinates[is_failed] = candidates[best, np.arange(len(best))]
        self.linearization, is_finite = self.solver.linearize(params, coordinates)
        if not is_finite.all():
            subjects = [self.solver.problem.subjects[i] for i in np.flatnonzero(~is_finite)]
            raise InputError(
                f"{self.solver.model.name} gave no finite likelihood for "
                f"{format_subjects(subjects)} at any of {_CANDIDATES} parameter values. Check "
                "that it predicts finite values, and that the noise model allows the data: "
                "LogNormal noise excludes 0."
            )

    @property
    def approximation(self) -> Approximation:
        """The approximation at the current linearization."""
        return Approximation(self.solver.problem, self.linearization, self.known_units)

    def take_step(self, params: Params) -> np.ndarray:
        """Move each subject towards its mode under `params`; return the sizes of the steps."""
        target, old = self.approximation.compute_conditionals(params), self.linearization
        step = np.nan_to_num(target.coordinates[0] - old.coordinates) / self.scales
        # Damp oscillation: halve the relaxation factor where a subject's step reverses direction.
        has_reversed = np.sum(step * self.step, 1) < -0.25 * np.sum(self.step**2, 1)
        self.relaxation = np.minimum(self.relaxation * np.where(has_reversed, 0.5, 1.3), 1)
        length = abs(step).max(1)
        self.step = step * (self.relaxation / np.maximum(length, 1))[:, None]
        new, is_finite = self.solver.linearize(params, old.coordinates + self.step * self.scales)
        sizes = np.fmax(target.distances[0] * self.relaxation**2, length * self.relaxation)
        new = new._replace(is_near_mode=old.is_near_mode | (target.distances[0] < 1))
        self.relaxation[~is_finite] /= 4

        def select_rows(new: np.ndarray, old: np.ndarray) -> np.ndarray:
            return np.where(is_finite.reshape(-1, *(1,) * (new.ndim - 1)), new, old)

        self.linearization: Linearization = jax.tree.map(select_rows, new, old)
        return sizes


def find_subject_modes(
    solver: SubjectSolver, params: Params, known_units: dict[str, Any] | None = None
) -> Approximation:
    """Linearize each subject at its mode under one row of the population's `params`."""
    modes = SubjectModes(solver, params, known_units)
    for _ in range(_MAX_ITERATIONS):
        if modes.take_step(params).max() < _TOLERANCE:
            break
    return modes.approximation


def find_population_mode(
    solver: SubjectSolver, position: np.ndarray
) -> tuple[Approximation, np.ndarray, np.ndarray]:
    """Return the approximation, the population's mode, and the curvature there.

    The search need not converge: it only sets the proposals of importance sampling.
    """
    params = solver.constrain(position[None])[1]
    modes, gain, curvature = SubjectModes(solver, params), np.inf, np.eye(len(position))
    for iteration in range(1, _MAX_ITERATIONS + 1):
        progress.status(f"Fitting the {solver.model.name} population: iteration {iteration}")
        sizes = modes.take_step(params)[solver.problem.measurement_counts > 0]
        if max(gain, np.quantile(np.append(sizes, 0), 0.95)) < _POPULATION_TOLERANCE:
            break
        # Far from the subjects' modes, the linearization says little about the population.
        if np.median(np.append(sizes, 0)) < 10 or iteration % _ITERATIONS_PER_FORCED_STEP == 0:
            position, params, gain, curvature = _take_newton_step(modes.approximation, position)
    return modes.approximation, position, curvature


def _take_newton_step(
    approximation: Approximation, position: np.ndarray
) -> tuple[np.ndarray, Params, float, np.ndarray]:
    """Return the new position, its parameters, the gain in log density, and the curvature.

    Derivatives are central differences: those of the third order would take seconds to compile.
    """
    size, identity = np.finfo(jnp.result_type(float)).eps ** 0.25, np.eye(len(position))
    first, second = np.triu_indices(len(position), 1)
    offsets = size * np.vstack([identity, identity[first] + identity[second]])
    stencil = position + np.vstack([0 * position, offsets, -offsets])
    values = approximation.compute_log_densities(stencil)[0].astype(float)
    with np.errstate(invalid="ignore"):
        above, below = np.nan_to_num(values[1:] - values[0], posinf=0, neginf=0).reshape(2, -1)
    gradient = (above - below)[: len(position)] / (2 * size)
    diagonal, mixed = np.split(-(above + below) / size**2, [len(position)])
    hessian = np.diag(diagonal)
    hessian[second, first] = (mixed - diagonal[first] - diagonal[second]) / 2
    eigenvalues, axes = np.linalg.eigh(hessian)
    eigenvalues = np.maximum(abs(eigenvalues), 0.05)
    damping = _DAMPING[:, None] * max(eigenvalues.max(), abs(gradient).max())
    steps = (gradient @ axes / (eigenvalues + damping)) @ axes.T
    steps /= np.maximum(abs(steps).max(1, keepdims=True), 1)
    candidates = position + np.vstack([0 * position, steps, steps[:1] / 2])
    log_densities, params = approximation.compute_log_densities(candidates)
    best = log_densities.argmax()
    params = {name: rows[[best]] for name, rows in params.items()}
    gain = log_densities[best] - values[0] if np.isfinite(values[0]) else np.inf
    return candidates[best], params, gain, (axes * eigenvalues) @ axes.T


def select_initial_position(solver: SubjectSolver, rng: np.random.Generator) -> np.ndarray:
    """Select the typical values that fit a few subjects best; for all else, the priors' centers."""
    problem = solver.problem
    parts = [_locate_prior(problem.priors[name], shape) for name, shape in problem.shapes.items()]
    center, width = (np.concatenate(values) for values in zip(*parts, strict=True))
    is_searched = problem.per_coordinate(solver.model.parameters.__contains__)
    offsets = (
        rng.normal(size=(_CANDIDATES, len(center))) * np.linspace(0, 1.5, _CANDIDATES)[:, None]
    )
    positions = center + is_searched * width * offsets
    params, counts = solver.constrain(positions)[1], problem.measurement_counts
    subjects = np.argsort(-counts, stable=True)[:_SCREENED_SUBJECTS]
    values = solver.compute_log_likelihoods(
        params, solver.compute_means(params)[0][:, subjects], subjects
    )
    # On the arcsinh scale no single subject decides.
    return positions[np.arcsinh(np.nan_to_num(values, nan=-1e300, neginf=-1e300)).sum(1).argmax()]


def _locate_prior(prior: Distribution, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the width of a prior, among positions."""
    size = int(np.prod(shape))
    if bounds(prior) or is_unbounded(prior) or is_improper(prior) or shape != prior.shape():
        return np.zeros(size), np.full(size, 1.0 if is_unbounded(prior) else 2.0)
    values = build_transform(prior).inv(quantiles(prior, np.array([0.16, 0.5, 0.84])))
    lower, median, upper = np.reshape(values, (3, size))
    return median, (upper - lower) / 2

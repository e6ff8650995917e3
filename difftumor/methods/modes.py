"""The modes of a posterior, and the check that a fit's draws leave none out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import optimistix as optx
from scipy import special

from difftumor.core.problem import Problem
from difftumor.methods import particles
from difftumor.methods.descent import (
    MAX_SEARCH_DIMENSION,
    Optima,
    maximize_log_density,
    probe_scales,
    run_multistart,
)

_MIN_MASS_FRACTION = 0.02
_MAX_LOG_DENSITY_GAP = 25.0  # No difference in width makes up for more.
_SAME_MODE_DISTANCE = 2.0  # in SDs


@dataclass(frozen=True)
class Mode:
    """A local maximum among positions, with a Laplace approximation that is computed on demand.

    Attributes:
        scales: The conditional SD of each coordinate, roughly.
        compute_hessian: Gives the Hessian of the negative log density.
    """

    position: np.ndarray
    log_density: float
    scales: np.ndarray
    compute_hessian: Callable[[], np.ndarray]

    @cached_property
    def hessian(self) -> np.ndarray:
        return self.compute_hessian()

    @cached_property
    def axes(self) -> np.ndarray | None:
        """A square root of the covariance; None if the point is no maximum."""
        return factor_covariance(self.hessian)

    @property
    def log_mass(self) -> float:
        """The log of the integral of the density around the mode."""
        if self.axes is None:
            return -np.inf
        return self.log_density + np.linalg.slogdet(np.sqrt(2 * np.pi) * self.axes)[1]

    def measure_distance(self, positions: np.ndarray) -> np.ndarray:
        """The Mahalanobis distance of a position, or of each row."""
        if self.axes is None:
            return np.full(positions.shape[:-1], np.inf)
        return np.linalg.norm(np.linalg.solve(self.axes, (positions - self.position).T), axis=0)

    def sample(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw positions from the Laplace approximation."""
        assert self.axes is not None
        return self.position + rng.standard_normal((count, len(self.position))) @ self.axes.T


def search_modes(problem: Problem, seed: int, start_count: int) -> list[Mode]:
    """Find modes by optimising from the prior, highest first; none where that is not feasible."""
    if (
        not (start_count and problem.is_proper)
        or problem.dimension > MAX_SEARCH_DIMENSION
        or set(problem.model.discontinuous_in) & set(problem.names)
    ):
        return []

    def search(optimizer: Any) -> Optima:
        maximize = partial(maximize_log_density, problem, optimizer=optimizer)
        return run_multistart(maximize, problem, seed, None, start_count, 1.0)

    try:
        optima = search(None)
        if optima.converged.any():
            return collect_modes(problem, optima)
    except ValueError, TypeError, NotImplementedError:
        pass  # The model has no reverse mode, as with a callback or a while loop.
    optima = search(optx.NelderMead(1e-6, 1e-6))
    return collect_modes(problem, optima, lambda _, scales: np.diag(scales**-2.0))


def collect_modes(
    problem: Problem,
    optima: Optima,
    get_hessian: Callable[[int, np.ndarray], np.ndarray] | None = None,
) -> list[Mode]:
    """Merge the converged optima that coincide, and drop negligible ones; highest first.

    Args:
        get_hessian: Takes a row of `optima` and its scales; `compute_hessian` by default.
    """
    modes: list[Mode] = []
    for row in np.argsort(-optima.log_density):
        position, log_density = optima.position[row], float(optima.log_density[row])
        if not (optima.converged[row] and np.isfinite(log_density)) or any(
            np.all(abs(position - mode.position) < mode.scales / 2)
            or mode.measure_distance(position) < _SAME_MODE_DISTANCE
            or (mode.axes is not None and log_density < mode.log_density - _MAX_LOG_DENSITY_GAP)
            for mode in modes
        ):
            continue
        scales = probe_scales(problem, position[None])[0][0]
        if get_hessian is None:
            hessian_function = partial(compute_hessian, problem, position, scales)
        else:
            hessian_function = partial(get_hessian, row, scales)
        modes.append(Mode(position, log_density, scales, hessian_function))
    return modes


def select_major_modes(modes: Sequence[Mode]) -> list[Mode]:
    """Select the fewest modes that leave out too little of the posterior to move an interval."""
    if len(modes) < 2:
        return list(modes)
    ranked = sorted((mode for mode in modes if mode.axes is not None), key=lambda m: -m.log_mass)
    log_tails = np.logaddexp.accumulate([mode.log_mass for mode in reversed(ranked)])[::-1]
    return ranked[: np.sum(log_tails > log_tails[:1] + np.log(_MIN_MASS_FRACTION / 2))]


def describe_missed_modes(
    problem: Problem, modes: Sequence[Mode], positions: np.ndarray, hint: str
) -> tuple[str, ...]:
    """Return a failure if a mode with a relevant mass lies outside the range of `positions`."""
    lower, upper = positions.min(0), positions.max(0)
    is_covered = [np.all((lower <= mode.position) & (mode.position <= upper)) for mode in modes]
    if all(is_covered):
        return ()
    log_masses = np.array([mode.log_mass for mode in modes])
    covered_log_mass = np.logaddexp.reduce(log_masses[is_covered])
    if covered_log_mass == -np.inf:
        # An upper bound on the mass that the draws cover: no entropy exceeds the Gaussian's.
        sample = particles.evaluate(problem, positions[:: 1 + len(positions) // 128])
        covariance = 2 * np.pi * np.e * np.atleast_2d(np.cov(positions.T))
        covered_log_mass = np.median(sample.log_prior + sample.log_likelihood)
        covered_log_mass += np.linalg.slogdet(covariance)[1] / 2
    log_masses[is_covered] = -np.inf
    fraction = special.expit(np.logaddexp.reduce(log_masses) - covered_log_mass)
    if not fraction > _MIN_MASS_FRACTION:
        return ()
    params = particles.parameters_at(problem, modes[int(log_masses.argmax())].position[None])
    values = np.concatenate([np.ravel(params[name]) for name in problem.names])
    location = ", ".join(map("{} = {:.3g}".format, problem.labels[:5], values[:5], strict=True))
    return (
        f"the draws leave out a second peak, at {location}, with about {fraction:.0%} of the "
        f"posterior; {hint}",
    )


def compute_hessian(
    problem: Problem, position: np.ndarray, scales: np.ndarray | None = None
) -> np.ndarray:
    """The Hessian of the negative log density, by central differences of its gradient.

    That needs reverse mode only, which is all that diffrax's default adjoint has.
    """
    scales = np.asarray(probe_scales(problem, position[None])[0][0] if scales is None else scales)
    steps = scales * (0.01 if jnp.result_type(float) == jnp.float64 else 0.1)
    points = position + np.concatenate([np.diag(steps), -np.diag(steps)])
    forward, backward = np.split(particles.compute_gradients(problem, points)[1], 2)
    return (backward - forward) / (2 * steps[:, None])


def factor_covariance(hessian: np.ndarray) -> np.ndarray | None:
    """Return A with A Aᵀ = `hessian`⁻¹, or None unless `hessian` is positive definite."""
    if not (np.isfinite(hessian).all() and np.diag(hessian).min() > 0):
        return None
    scales = np.diag(hessian) ** -0.5  # Equilibration keeps small eigenvalues accurate.
    curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2 * np.outer(scales, scales))
    return scales[:, None] * axes / np.sqrt(curvatures) if curvatures.min() > 0 else None

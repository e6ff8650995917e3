"""The Laplace approximation, checked against the posterior by importance weights."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.methods import particles
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.importance import importance_sampling
from difftumor.methods.modes import Mode, compute_hessian, describe_missed_modes, factor_covariance

type Curvature = np.ndarray | Callable[[Problem, np.ndarray], np.ndarray]

MAX_MISFIT = 0.5
FLAT_OPTIMUM = "the optimum is flat in some direction, so it has no intervals; sample it"
_PAIRS = 2048
_PROBED_PAIRS = 32
_GRADIENT_PAIRS = 128  # A marginal's misfit comes from its tails, which 32 pairs often miss.
_CLOSE_MISFIT = 0.1
_MAX_CORRECTED_DIMENSION = 30


class LaplaceSample(NamedTuple):
    """Gaussian draws in antithetic pairs, and what the importance weights of the first 64 show.

    Attributes:
        misfit: The SD of the log weights, or `excess`: about the draws' error in posterior SDs.
        excess: The part of the misfit that makes intervals too narrow: the root mean square of
            the pairs' log weights, where these exceed that of the mode.
    """

    positions: np.ndarray
    misfit: float
    excess: float
    log_evidence: float
    log_evidence_se: float


def sample_laplace(
    evaluate: Callable[[np.ndarray], np.ndarray],
    center: np.ndarray,
    hessian: np.ndarray,
    seed: int = 0,
) -> LaplaceSample | None:
    """Draw around the mode `center`; None unless `hessian` is positive definite.

    Args:
        evaluate: Gives the log density of each row, NaN for a failed solve.
        hessian: Of the negative log density.
    """
    if (axes := factor_covariance(hessian)) is None:
        return None
    normal = np.random.default_rng(seed).standard_normal((_PAIRS, 1, len(center)))
    normal = (normal * [[1], [-1]]).reshape(-1, len(center))
    probes = np.insert(normal[: 2 * _PROBED_PAIRS], 0, 0.0, axis=0)
    log_weights = evaluate(center + probes @ axes.T).astype(float) + (probes**2).sum(1) / 2
    log_weights += np.linalg.slogdet(np.sqrt(2 * np.pi) * axes)[1]
    pairs = np.fmax(log_weights[1:], particles.FAILED_LOG_LIKELIHOOD).reshape(-1, 2)
    excess = float(np.sqrt(np.mean(np.maximum(pairs.mean(1) - log_weights[0], 0) ** 2)))
    return LaplaceSample(
        center + normal @ axes.T,
        max(float(pairs.std()), excess) if np.isfinite(log_weights).all() else np.inf,
        excess,
        *particles.log_mean(np.logaddexp(*pairs.T) - np.log(2)),
    )


def fit_laplace(
    problem: Problem,
    position: np.ndarray,
    *,
    curvature: Curvature = compute_hessian,
    seed: int = 0,
    correct: bool = True,
    allow_wider: bool = False,
) -> Fit:
    """Draws and the evidence from `position`, the mode of `problem.log_density`.

    The fit fails if the Gaussian is far from the posterior, and is not corrected.

    Args:
        curvature: The Hessian of the negative log density or an approximation, such as the Fisher
            information; or a function of the problem and the position that gives it.
        correct: Whether importance sampling replaces a Gaussian that misfits, up to 30 dimensions.
        allow_wider: Whether to fail only if the Gaussian is too narrow. That suits a model that
            is too costly to correct.
    """
    hessian = curvature(problem, position) if callable(curvature) else curvature
    failed = FailedSolves(problem)

    def evaluate(positions: np.ndarray) -> np.ndarray:
        values = particles.evaluate(problem, positions)
        failed.add(positions, values.failed)
        return np.where(values.failed, np.nan, values.log_prior + values.log_likelihood)

    if (sample := sample_laplace(evaluate, position, hessian, seed)) is None:
        return Fit(problem, "Laplace", {}, None, {"laplace_misfit": np.inf}, (FLAT_OPTIMUM,))
    misfit = sample.excess if allow_wider else sample.misfit
    can_correct = problem.dimension <= _MAX_CORRECTED_DIMENSION
    if not (can_correct or allow_wider) and MAX_MISFIT < misfit < np.inf:
        draws = sample.positions[: 2 * _GRADIENT_PAIRS]
        misfit = min(misfit, _compute_marginal_misfit(problem, position, hessian, draws))
    failure = "the posterior is far from Gaussian, so the Laplace intervals are wrong; sample it"
    if failed.count and not allow_wider:
        failure = f"the solve failed (NaN) at {failed.count} of {2 * _PROBED_PAIRS} Laplace draws"
        failure += failed.describe_causes()
    fit = Fit.from_positions(
        problem,
        "Laplace",
        sample.positions[None],
        failures=() if misfit <= MAX_MISFIT else (failure,),
        log_evidence=sample.log_evidence if problem.is_proper else None,
        log_evidence_se=sample.log_evidence_se if problem.is_proper else None,
    )
    if misfit > _CLOSE_MISFIT and correct and can_correct:
        sampled = importance_sampling(problem, seed=seed, start=fit, evidence_se=np.inf, starts=0)
        fit = sampled if sampled.converged else fit
    return dataclasses.replace(fit, diagnostics=fit.diagnostics | {"laplace_misfit": misfit})


def add_intervals(optimum: Fit, posterior: Fit) -> Fit:
    """Return an optimiser's fit with the draws, diagnostics and failures of `posterior`."""
    return dataclasses.replace(
        optimum,
        draws=posterior.draws,
        diagnostics=optimum.diagnostics | posterior.diagnostics,
        failures=optimum.failures + posterior.failures,
    )


def check_other_modes(fit: Fit, modes: Sequence[Mode]) -> Fit:
    """Return `fit`, with a failure if its draws leave out one of `modes`."""
    if fit.draws is None or len(modes) < 2:
        return fit
    positions = particles.positions_of(fit.problem, fit.samples)
    failures = describe_missed_modes(
        fit.problem, modes, positions, "use smc or importance_sampling"
    )
    return dataclasses.replace(fit, failures=fit.failures + failures)


def _compute_marginal_misfit(
    problem: Problem, center: np.ndarray, hessian: np.ndarray, positions: np.ndarray
) -> float:
    """The worst coordinate's misfit; that of the joint density grows with the dimension alone.

    It is the root mean square of the shift, in marginal SDs, that a Newton step would give the
    coordinate for the difference between the true gradient and the Gaussian's.
    """
    axes, gradients = factor_covariance(hessian), particles.compute_gradients(problem, positions)[1]
    assert axes is not None
    shifts = (gradients @ axes @ axes.T + positions - center) / np.linalg.norm(axes, axis=1)
    return float(np.nan_to_num(np.sqrt(np.mean(shifts**2, 0)).max(), nan=np.inf))

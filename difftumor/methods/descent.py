"""Multistart maximisation of the log density, independent of the parameters' scales."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
from jaxtyping import Array, PRNGKeyArray
from scipy.spatial import distance

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit
from difftumor.core.model import bounds
from difftumor.core.priors import is_unbounded
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods import particles

type Optimizer = optx.AbstractMinimiser | optax.GradientTransformation

MAX_SEARCH_DIMENSION = 30
_CANDIDATE_COUNT = 256
_DEFAULT_STARTS, _MAX_STARTS = 16, 256
_MAX_UNSEEN = 0.02
_SAME_LEVEL = 0.05  # of log density
_MAX_RESTARTS = 4
_MAX_RESCALED_DIMENSION = 100
_MAX_SCALE_RATIO = 100.0
_MAX_PROBE_ROUNDS = 20
_MAX_PROBE_VALUES = 2**22  # per batch of probe points
_FAILURE_DISTANCE = 1e-4


class Optima(NamedTuple):
    """One row per start. `borders_failure` marks the coordinates that a failed solve stopped."""

    position: np.ndarray
    log_density: np.ndarray
    converged: np.ndarray
    borders_failure: Any = None


def run_multistart[T: Any](
    optimize: Callable[[np.ndarray], T],
    problem: Problem,
    seed: int,
    start: Fit | None,
    count: int | None,
    prior_weight: float,
) -> T:
    """Call `optimize`, which returns `Optima` or the like, on starts; on more if optima are many.

    With w distinct optima from n starts, the basins not yet found are expected to cover
    w(w + 1) / (n(n − 1)) of the space (Boender and Rinnooy Kan, 1987).
    """
    if count is None:
        count = _DEFAULT_STARTS if problem.dimension <= MAX_SEARCH_DIMENSION else 4
    if count < 1:
        raise InputError(f"starts must be at least 1; got {count}.")
    while True:
        optima = optimize(select_starts(problem, jax.random.key(seed), start, count, prior_weight))
        levels = np.sort(optima.log_density[optima.converged])
        distinct_count = 1 + np.sum(np.diff(levels) > _SAME_LEVEL)
        is_complete = distinct_count * (distinct_count + 1) < _MAX_UNSEEN * count * (count - 1)
        if is_complete or not _DEFAULT_STARTS <= count < _MAX_STARTS:
            return optima
        count *= 4


def select_starts(
    problem: Problem,
    key: PRNGKeyArray,
    start: Fit | None,
    count: int,
    prior_weight: float = 1.0,
    isolated_fraction: float = 1 / 3,
) -> np.ndarray:
    """Select initial positions among the draws of `start` (a quarter of `count`) and of the prior.

    Most are those of highest density. `isolated_fraction` of them are instead those farthest from
    a higher one, which may lie in the basin of another mode. A `start` of exactly `count` samples
    is used whole, without a solve.
    """

    def select_best(candidates: particles.Particles, count: int) -> np.ndarray:
        order = np.argsort(-candidates.log_likelihood - prior_weight * candidates.log_prior)
        positions = candidates.position[order]
        ranks = positions.argsort(0).argsort(0)
        is_higher = np.tri(len(ranks), k=-1, dtype=bool)
        isolation = np.where(is_higher, distance.cdist(ranks, ranks), np.inf).min(1)
        is_invalid = candidates.log_likelihood[order] <= particles.IMPOSSIBLE_LOG_LIKELIHOOD
        isolation[: count - int(isolated_fraction * count)] = np.inf
        isolation[is_invalid], positions[is_invalid] = 0, positions[0]
        return positions[np.argsort(-isolation, stable=True)[:count]]

    selected = np.empty((0, problem.dimension))
    if start is not None:
        positions = np.unique(particles.get_start_positions(problem, start), axis=0)
        if len(positions) == count:
            return positions
        sample_size = min(_CANDIDATE_COUNT, len(positions))
        rows = particles.resample(key, np.zeros(len(positions)), sample_size)
        candidates = particles.evaluate(problem, positions[rows])
        selected = select_best(candidates, min(count, max(2, count // 4)))
    if len(selected) < count and (start is None or problem.is_proper):
        candidates = particles.from_prior(problem, key, max(_CANDIDATE_COUNT, 8 * count))
        # Data in conflict with the prior can put a mode beyond all of its draws.
        center = np.median(candidates.position, 0)
        outer = particles.evaluate(problem, center + 2 * (candidates.position - center))
        candidates = jax.tree.map(lambda *rows: np.concatenate(rows), candidates, outer)
        selected = np.concatenate([selected, select_best(candidates, count - len(selected))])
    return selected


def maximize_log_density(
    problem: Problem,
    positions: np.ndarray,
    *,
    prior_weight: float = 1.0,
    jacobian_weight: float = 1.0,
    optimizer: Optimizer | None = None,
    max_steps: int = 1000,
) -> Optima:
    """Maximise the log likelihood plus the weighted log prior and log Jacobian, from each row.

    A run restarts, preconditioned, if the density's scales at its end differ from those it used.
    """
    solver, weights = build_minimizer(optimizer), np.array([prior_weight, jacobian_weight])
    is_bounded = problem.per_coordinate(lambda name: bounds(problem.priors[name]) is not None)
    epsilon = float(jnp.finfo(jnp.result_type(float)).eps)

    def to_positions(angles: np.ndarray) -> np.ndarray:
        return np.where(is_bounded, 2 * np.arctanh((1 - 16 * epsilon) * np.sin(angles)), angles)

    def evaluate_objective(angles: np.ndarray) -> np.ndarray:
        values = particles.evaluate(problem, to_positions(angles))
        total = values.log_likelihood + (values.log_prior if prior_weight else 0.0)
        if jacobian_weight != prior_weight:
            log_jacobian = batch_map(problem.log_jacobian, values.position)
            total += (jacobian_weight - prior_weight) * log_jacobian
        return np.where(values.failed, np.nan, total)

    # Off the bound, where the sine is flat and no gradient would move the start.
    margin = 1e3 * epsilon if jacobian_weight else 1e-4
    angles = np.where(is_bounded, np.arcsin((1 - margin) * np.tanh(positions / 2)), positions)
    angles, scales = angles.astype(float), np.ones(positions.shape)
    losses, converged = np.empty(len(angles)), np.empty(len(angles), bool)
    borders_failure, rows = np.zeros(angles.shape, bool), np.arange(len(angles))
    for _ in range(1 + _MAX_RESTARTS):
        angles[rows], losses[rows], converged[rows] = batch_map(
            _minimize_loss,
            (angles[rows], scales[rows]),
            problem,
            weights,
            solver,
            max_steps,
            chunk=1,
        )
        rows = rows[np.isfinite(losses[rows]) & np.isfinite(angles[rows]).all(1)]
        if problem.dimension > _MAX_RESCALED_DIMENSION or not len(rows):
            break
        new_scales, borders_failure[rows] = probe_scales(problem, angles[rows], evaluate_objective)
        new_scales[borders_failure[rows]] = 1.0
        is_misscaled = abs(np.log(new_scales / scales[rows])).max(1) > np.log(_MAX_SCALE_RATIO)
        scales[rows], rows = new_scales, rows[is_misscaled]
        if not len(rows):
            break
    else:
        converged[rows] = False
    log_density = np.where(np.isnan(losses), -np.inf, -losses)
    return Optima(to_positions(angles), log_density, converged, borders_failure)


def probe_scales(
    problem: Problem,
    points: np.ndarray,
    evaluate: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the conditional SD of each coordinate at each row, from second differences.

    Only an unbounded parameter can have a scale above 1. The second result marks the coordinates
    along which the solve fails right beside the point.

    Args:
        evaluate: Gives the log density of each row, NaN for a failed solve; the posterior's by
            default.
    """

    def evaluate_posterior(positions: np.ndarray) -> np.ndarray:
        values = particles.evaluate(problem, positions)
        return np.where(values.failed, np.nan, values.log_prior + values.log_likelihood)

    evaluate = evaluate or evaluate_posterior
    centers, steps = evaluate(points), np.ones(points.shape)
    can_grow = problem.per_coordinate(lambda name: is_unbounded(problem.priors[name]))
    can_grow = np.tile(can_grow, (len(points), 1))
    borders_failure = np.zeros(points.shape, bool)
    rows, columns = np.indices(points.shape).reshape(2, -1)

    def compute_drops(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        offsets = np.zeros((len(rows), problem.dimension))
        offsets[np.arange(len(rows)), columns] = steps[rows, columns]
        sides = evaluate(np.concatenate([points[rows] + offsets, points[rows] - offsets]))
        return abs(centers[rows] - sides.reshape(2, -1).mean(0))

    for _ in range(_MAX_PROBE_ROUNDS):
        batch_count = 1 + len(rows) * problem.dimension // _MAX_PROBE_VALUES
        batches = (np.array_split(indices, batch_count) for indices in (rows, columns))
        drops = np.concatenate(list(map(compute_drops, *batches, strict=True)))
        current = steps[rows, columns]
        is_blocked = np.isnan(drops) & (current < _FAILURE_DISTANCE)
        borders_failure[rows, columns] |= is_blocked
        borders_failure[rows, columns] &= ~(drops > 1e-2) | (drops > 2)
        shrinks = ~(drops <= 2) & (current > 1e-14)
        grows = (drops < 1e-3) & can_grow[rows, columns] & (current < 1e12)
        can_grow[rows, columns] &= ~shrinks
        # A density that is steeper than a Gaussian's tail would make the full step overshoot.
        factors = np.nan_to_num(np.clip((2 * drops + 1e-30) ** -0.5, 0.03, 100), nan=0.1)
        steps[rows, columns] *= np.where(shrinks | grows, factors, 1.0)
        rows, columns = rows[shrinks | grows], columns[shrinks | grows]
        if not len(rows):
            break
    return steps, borders_failure


def build_minimizer(optimizer: Optimizer | None = None) -> optx.AbstractMinimiser:
    """Wrap `optimizer` for optimistix; BFGS by default, at the tolerance of the precision."""
    tolerance = 1e-8 if jnp.result_type(float) == jnp.float64 else 1e-6
    if optimizer is None:
        return optx.BFGS(tolerance, tolerance, _measure_change)
    if isinstance(optimizer, optx.AbstractMinimiser):
        return optimizer
    return optx.OptaxMinimiser(optimizer, tolerance, tolerance, _measure_change)


def _measure_change(difference: Any) -> Array:
    """Terminate on the loss: a parameter that the data do not determine would drift for ever."""
    return optx.max_norm(difference) * (1e-6 if jnp.ndim(difference) else 1.0)


def _constrain_angles(angles: Array, problem: Problem) -> dict[str, Array]:
    """Parameters with two bounds follow a sine: an optimum on a bound is then an ordinary one."""
    params = problem.constrain(angles)
    for name, part in problem.split(angles).items():
        if interval := bounds(problem.priors[name]):
            fraction = 0.5 + (0.5 - 8 * jnp.finfo(part.dtype).eps) * jnp.sin(part)
            params[name] = interval[0] + (interval[1] - interval[0]) * fraction
    return params


def _minimize_loss(
    item: tuple[Array, Array], problem: Problem, weights: Array, solver: Any, max_steps: int
) -> tuple[Array, Array, Array]:
    origin, scale = item

    def compute_loss(offset: Array, _: None) -> tuple[Array, Array]:
        params = _constrain_angles(origin + scale * offset, problem)
        log_jacobian = problem.log_jacobian(problem.unconstrain(params))
        loss = -(
            problem.log_likelihood(params)
            + weights[0] * problem.log_prior(params)
            + weights[1] * log_jacobian
        )
        return loss, loss

    solution = optx.minimise(
        compute_loss, solver, jnp.zeros_like(origin), has_aux=True, max_steps=max_steps, throw=False
    )
    converged = solution.result == optx.RESULTS.successful
    return origin + scale * solution.value, solution.aux, converged

"""ABC-BCD (Xiao, Thomas and Chaplain, 2021): a particle optimiser that works stage by stage."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import special

from difftumor import progress
from difftumor.core.batching import batch_map
from difftumor.core.model import Params
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods import abc
from difftumor.methods import particles as cloud
from difftumor.methods.entry import inference_method
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.student import Proposal

type Population = dict[str, np.ndarray]

_FIRST_POWER, _POWER_GROWTH = 0.5, 1.5
_JITTER = 0.05
_REVIVAL = 0.1  # spread that the polish gives back to collapsed positions
_POLISH_FALL, _POLISH_PARTICLES, _POLISH_SHARE = 0.998, 1000, 0.06
_COLLAPSED = 0.01  # once the mean distance is this close to the least, resampling gains nothing


class Stage(NamedTuple):
    """A stage of ABC-BCD.

    Attributes:
        fall: The share by which the mean distance must fall.
        parts: The rows of the distance's result that count; all by default.
        keep: The parameters handed to the next stage; the others are drawn from the prior again.
    """

    fall: float = 0.98
    parts: tuple[int, ...] | None = None
    keep: tuple[str, ...] = ()


_ONE_STAGE = (Stage(),)


@inference_method
def abc_bcd(
    problem: Problem,
    *,
    seed: int = 0,
    stages: Sequence[Stage] = _ONE_STAGE,
    summary: abc.Summary = abc.time_moments,
    distance: abc.Distance = abc.bhattacharyya,
    particles: int = 10_000,
    max_rounds: int = 25,
    polish: bool = True,
) -> abc.AbcFit:
    """The mean of particles that are resampled by a falling power of their distance to the data.

    Predictions are compared without noise. The particles' spread is no posterior, so the fit has
    no draws and no intervals, and says nothing of noise parameters: use `abc_smc` for those.

    Args:
        summary: A function of the data; by default mean and variance over the first axis.
        distance: A function of two summaries. The terms that it returns are summed.
        max_rounds: Per stage.
        polish: Whether to add a last stage that redraws the particles from their covariance. The
            published stages stop with few distinct particles, and a weakly determined parameter
            still near its prior's mean.
    """
    _check(problem, stages, particles)
    comparison = abc.Comparison(problem, summary, distance, noise=False)
    rounds: list[abc.Round] = []
    failures: list[str] = []
    failed = FailedSolves(problem)
    population: Population = {}
    kept: tuple[str, ...] = ()
    plan = [(stage, _resample_and_jitter) for stage in stages]
    plan += [(Stage(_POLISH_FALL, stages[-1].parts), _redraw)] * polish
    for number, (stage, renew) in enumerate(plan, 1):
        prior_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), number))
        if renew is _redraw:
            population = {name: x[:_POLISH_PARTICLES] for name, x in population.items()}
        else:
            population = abc.prior_draws(problem, prior_key, particles) | {
                name: population[name] for name in kept if name in problem.names
            }
        population, new, done = _run_stage(
            comparison, key, population, stage, renew, number, max_rounds, failed
        )
        rounds, kept = rounds + new, stage.keep
        if not done:
            fallen = 1 - new[-1].distance / new[0].distance
            failures.append(
                f"in stage {number} the mean distance fell by {fallen:.0%}, not {stage.fall:.0%}, "
                f"in {max_rounds} rounds"
            )
    solves = sum(r.solves for r in rounds)
    return abc.AbcFit(
        problem,
        "ABC-BCD",
        {name: population[name].mean(0) for name in problem.names},
        diagnostics={
            "distance": rounds[-1].distance,
            "solves": solves,
            **failed.build_diagnostics(),
            "polished": polish,
        },
        failures=tuple(failures),
        rounds=tuple(rounds),
    )


def _check(problem: Problem, stages: Sequence[Stage], particles: int) -> None:
    abc.check_particles(particles)
    if not stages or not all(0 < stage.fall < 1 for stage in stages):
        raise InputError("ABC-BCD needs at least one stage, each with a fall between 0 and 1.")
    known = {*problem.names, *problem.fixed}
    if unknown := sorted({name for stage in stages for name in stage.keep} - known):
        raise InputError(f"A stage keeps {unknown[0]!r}, which {problem.model.name} does not have.")


def _run_stage(
    comparison: abc.Comparison,
    key: PRNGKeyArray,
    population: Population,
    stage: Stage,
    renew: Callable[..., tuple[Population, float]],
    number: int,
    max_rounds: int,
    failed: FailedSolves,
) -> tuple[Population, list[abc.Round], bool]:
    """The last population, the rounds, and whether the stage reached its end."""
    problem, rounds = comparison.problem, []
    while True:
        index = len(rounds)
        progress.status(f"ABC-BCD: stage {number}, round {index + 1}")
        parts = batch_map(_distance_parts, population, key, comparison)
        distances = (parts if stage.parts is None else parts[:, stage.parts]).sum(1, float)
        abc.require_a_solve(problem, distances)
        solved = np.isfinite(distances)
        failed.add(population, ~solved)
        mean = float(distances[solved].mean())
        rng = np.random.default_rng([*np.asarray(jax.random.key_data(key)), index])
        closeness = -np.log(np.clip(distances, np.finfo(float).tiny, None))
        following, ess = renew(rng, problem, population, closeness, index)
        shown = {name: x[: abc.SHOWN_PER_ROUND].copy() for name, x in population.items()}
        rounds.append(abc.Round(number, mean, len(solved), int(np.sum(~solved)), ess, shown))
        goal = max((1 - stage.fall) * rounds[0].distance, (1 + _COLLAPSED) * distances.min())
        goal *= index > 0 or renew is not _redraw  # the polish first revives its particles
        if mean <= goal or len(rounds) >= max_rounds:
            if not solved.all():
                chosen = cloud.resample(key, np.where(solved, 0.0, -np.inf), len(solved))
                population = {name: x[chosen] for name, x in population.items()}
            return population, rounds, bool(mean <= goal)
        population = following


def _resample_and_jitter(
    rng: np.random.Generator,
    problem: Problem,
    population: Population,
    closeness: np.ndarray,
    index: int,
) -> tuple[Population, float]:
    """The published step, and the effective size of its weights."""
    log_weights = _FIRST_POWER * _POWER_GROWTH**index * closeness
    chosen = rng.choice(len(closeness), len(closeness), p=special.softmax(log_weights))
    moved = {
        n: _jitter(rng, population[n][chosen], problem.priors[n].support) for n in problem.names
    }
    return moved, cloud.effective_size(log_weights)


def _redraw(
    rng: np.random.Generator,
    problem: Problem,
    population: Population,
    closeness: np.ndarray,
    index: int,
) -> tuple[Population, float]:
    """Fresh draws around the closest particles, as in CMA-ES with its rank-μ update alone."""
    count = max(_POLISH_SHARE * len(closeness), min(10 * problem.dimension, len(closeness) / 3))
    closest = np.argsort(-closeness)[: int(min(count, np.isfinite(closeness).sum()))]
    positions = cloud.positions_of(problem, population)
    # Spread is taken around the old mean: a search that is still moving then widens that way.
    steps = positions[closest] - positions.mean(0)
    floor = (_REVIVAL**2 if index == 0 else 1e-16) * np.eye(problem.dimension)
    proposal = Proposal.from_moments(
        positions[closest].mean(0), steps.T @ steps / len(steps) + floor
    )
    fresh = proposal.from_unit_cube(rng.random((len(closeness), problem.dimension + 2)))
    return cloud.parameters_at(problem, fresh), len(closest)


def _distance_parts(params: Params, key: PRNGKeyArray, comparison: abc.Comparison) -> Array:
    terms = jnp.atleast_1d(comparison(key, params))
    return terms.reshape(len(terms), -1).sum(1)


def _jitter(rng: np.random.Generator, values: np.ndarray, support: Any) -> np.ndarray:
    """Liu and West's kernel, which keeps mean and variance, cut off at the prior's ends."""
    spread = _JITTER * values.std(0, dtype=float)
    shrink = np.sqrt(1 - _JITTER**2)
    centres = shrink * values + (1 - shrink) * values.mean(0, float)
    support = getattr(support, "base_constraint", support)
    ends = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    low, high = (special.ndtr((np.asarray(e) - centres) / np.maximum(spread, 1e-300)) for e in ends)
    steps = special.ndtri(np.clip(rng.uniform(low, high), 1e-15, 1 - 1e-15))
    return (centres + spread * steps).astype(values.dtype)

"""ABC-SMC with adaptive tolerances and importance weights (Toni et al., 2009)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import special

from difftumor import progress
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods import abc
from difftumor.methods import particles as cloud
from difftumor.methods.entry import inference_method
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.student import Proposal

_CENTER_COUNT = (
    512  # a fixed number keeps the cost of the weights linear in the number of particles
)
# As shares of the particles' own spread. Noise gives the target tails, which weights must reach.
_NOISY_WIDTH, _EXACT_WIDTH = 0.8, 0.55
_START_WIDTH = 3.0
_BLOCK = 256
_MAX_BATCH = 2**18


@inference_method
def abc_smc(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    summary: abc.Summary = abc.all_values,
    distance: abc.Distance = abc.euclidean,
    particles: int = 1000,
    tolerance: float | None = None,
    quantile: float = 0.3,
    min_acceptance: float = 0.02,
    max_rounds: int = 100,
    max_solves: int | None = None,
    noise: bool = True,
) -> abc.AbcFit:
    """Draws from the prior whose simulated data come within a shrinking tolerance of the data.

    They follow the posterior as the tolerance goes to 0, if the summary loses nothing. Otherwise
    they are wider. The last round goes on until its weights are worth 400 independent draws.

    Args:
        start: A fit with draws. The first round proposes around them, not from the prior.
        summary: A function of the data; by default all of them.
        distance: A function of two summaries. The terms that it returns are summed.
        particles: How many a round accepts, at least.
        tolerance: The last tolerance. Without one, rounds go on until one accepts under
            `min_acceptance` of its simulations.
        quantile: Each tolerance is this quantile of the distances in the round before.
        max_solves: Where to give up; by default 1,000 per particle.
        noise: Whether simulations have measurement noise. Without it the draws are no posterior.
    """
    abc.check_particles(particles)
    if not (0 < quantile < 1 and (tolerance is None or tolerance >= 0)):
        raise InputError("The quantile must lie between 0 and 1, and the tolerance be 0 or more.")
    comparison = abc.Comparison(problem, summary, distance, noise)
    key, budget = jax.random.key(seed), max_solves or 1000 * particles
    population = _Population(comparison, key, 0, _kernel_around(problem, key, start), np.inf)
    population.fill(particles, budget, 1.0)
    rounds, abandoned, failed = [], 0, FailedSolves(problem)
    while len(rounds) + 1 < max_rounds and (
        population.acceptance >= min_acceptance
        if tolerance is None
        else population.tolerance > tolerance
    ):
        following = population.next(quantile, tolerance or 0.0)
        if following is None:
            break
        budget -= population.solves
        following.fill(particles, budget, population.acceptance)
        if following.size < particles:
            abandoned = following.solves
            budget += population.solves - abandoned
            break
        rounds.append(population.record())
        failed.merge(population.failed)
        population = following
    while population.ess < MIN_ESS and population.solves < budget:
        wanted = math.ceil(1.1 * population.size * MIN_ESS / population.ess)
        population.fill(wanted, budget, population.acceptance)
    return _to_fit(population, [*rounds, population.record()], tolerance, abandoned, failed)


def _fit_kernel(
    key: PRNGKeyArray, positions: np.ndarray, log_weights: np.ndarray, width: float
) -> Proposal:
    """An equal mixture around resampled positions, whose tails keep the weights bounded."""
    # A few heavy particles would give a kernel that is flat in some direction.
    min_ess = min(4.0 * positions.shape[1], len(positions) / 2)
    log_weights = cloud.largest_power(log_weights, min_ess) * log_weights
    centers = positions[cloud.resample(key, log_weights, _CENTER_COUNT)]
    factors = width * Proposal.fit(positions, log_weights).factors
    return Proposal(centers, factors, np.full(_CENTER_COUNT, 1 / _CENTER_COUNT))


class _Population:
    """The accepted particles of one round. Each batch depends only on the seed and its place."""

    def __init__(
        self,
        comparison: abc.Comparison,
        key: PRNGKeyArray,
        index: int,
        kernel: Proposal | None,
        tolerance: float,
    ) -> None:
        self.comparison, self.key, self.index = comparison, key, index
        self.kernel, self.tolerance = kernel, tolerance
        self.positions = np.empty((0, comparison.problem.dimension))
        self.distances, self.log_weights = np.empty(0), np.empty(0)
        self.solves, self.failed = 0, FailedSolves(comparison.problem)

    @property
    def size(self) -> int:
        return len(self.distances)

    @property
    def acceptance(self) -> float:
        return (self.size + 1) / (self.solves + 1)

    @property
    def ess(self) -> float:
        return cloud.effective_size(self.log_weights)

    def fill(self, count: int, budget: int, expected_acceptance: float) -> None:
        """Simulate until `count` particles are accepted, or this round has made `budget` solves."""
        while self.size < count and self.solves < budget:
            progress.status(f"ABC-SMC: round {self.index + 1}, {self.size} of {count} particles")
            rate = self.acceptance if self.solves else expected_acceptance
            wanted = min((count - self.size) / rate, budget - self.solves, _MAX_BATCH)
            self._attempt(_BLOCK * math.ceil(wanted / _BLOCK))

    def next(self, quantile: float, floor: float) -> _Population | None:
        """The empty population of the next round; None if no smaller tolerance can be tried."""
        needed = min(5 * self.positions.shape[1], self.size // 2)
        weights = special.softmax(self.log_weights)
        tolerance = np.quantile(self.distances, quantile, weights=weights, method="inverted_cdf")
        tolerance = max(tolerance, np.partition(self.distances, needed)[needed])
        if tolerance >= self.tolerance:  # distances of counts are often equal
            smaller = self.distances[self.distances < self.tolerance]
            if len(smaller) < needed:
                return None
            tolerance = smaller.max()
        tolerance = max(float(tolerance), floor)
        near, key = self.distances <= tolerance, self._key(-1)
        width = _NOISY_WIDTH if self.comparison.noise else _EXACT_WIDTH
        kernel = _fit_kernel(key, self.positions[near], self.log_weights[near], width)
        return _Population(self.comparison, self.key, self.index + 1, kernel, tolerance)

    def draws(self, count: int) -> dict[str, np.ndarray]:
        """Equally weighted particles."""
        chosen = cloud.resample(self._key(-2), self.log_weights, count)
        return cloud.parameters_at(self.comparison.problem, self.positions[chosen])

    def record(self) -> abc.Round:
        tolerance = min(self.tolerance, float(self.distances.max()))
        shown = self.draws(abc.SHOWN_PER_ROUND)
        return abc.Round(1, tolerance, self.solves, self.failed.count, self.ess, shown)

    def _key(self, batch: int) -> PRNGKeyArray:
        return jax.random.fold_in(jax.random.fold_in(self.key, self.index), batch % 2**32)

    def _attempt(self, count: int) -> None:
        problem, (draw_key, key) = self.comparison.problem, jax.random.split(self._key(self.solves))
        if self.kernel is None:
            positions = cloud.positions_of(problem, abc.prior_draws(problem, draw_key, count))
        else:
            rng = np.random.default_rng(np.asarray(jax.random.key_data(draw_key)))
            positions = self.kernel.from_unit_cube(rng.random((count, problem.dimension + 2)))
        items = np.arange(count), positions.astype(jnp.result_type(float))
        distances = batch_map(_distance, items, key, self.comparison)
        if self.index == self.solves == 0:
            abc.require_a_solve(problem, distances)
        solved = np.isfinite(distances)
        self.solves += count
        self.failed.add(items[1], ~solved)
        accepted = solved & (distances <= self.tolerance)
        log_weights = np.zeros(accepted.sum())
        if self.kernel is not None and accepted.any():
            log_weights = batch_map(
                _log_weight, positions[accepted], problem, self.kernel, chunk=64
            )
        self.positions = np.concatenate([self.positions, positions[accepted]])
        self.distances = np.concatenate([self.distances, distances[accepted]])
        log_weights = np.fmax(log_weights, cloud.FAILED_LOG_LIKELIHOOD)
        self.log_weights = np.concatenate([self.log_weights, log_weights])


def _kernel_around(problem: Problem, key: PRNGKeyArray, start: Fit | None) -> Proposal | None:
    if start is None:
        return None
    positions = cloud.get_start_positions(problem, start)
    if start.draws is None:
        raise InputError(f"ABC-SMC starts from draws, and this fit by {start.method} has none.")
    return _fit_kernel(key, positions, np.zeros(len(positions)), _START_WIDTH)


def _distance(item: tuple[Array, Array], key: PRNGKeyArray, comparison: abc.Comparison) -> Array:
    index, position = item
    return comparison(jax.random.fold_in(key, index), comparison.problem.constrain(position)).sum()


def _log_weight(position: Array, problem: Problem, kernel: Proposal) -> Array:
    return cloud.compute_log_prior(position, problem) - kernel.log_density(position)


def _to_fit(
    population: _Population,
    rounds: list[abc.Round],
    tolerance: float | None,
    abandoned: int,
    failed: FailedSolves,
) -> abc.AbcFit:
    """Build the Fit from the last `population`; `failed` holds the earlier rounds' failures."""
    last = rounds[-1]
    solves = abandoned + sum(r.solves for r in rounds)
    # Failed solves are rejected, which matters only where they lie among the accepted particles.
    failures = cloud.sampling_failures(
        error=0, tolerance=0, ess=last.ess, failed=population.failed, solves=last.solves
    )
    failed.merge(population.failed)
    if tolerance is not None and last.distance > tolerance:
        failures += (f"the tolerance fell to {last.distance:.3g} only, not {tolerance:.3g}",)
    draws = {name: x[None] for name, x in population.draws(population.size).items()}
    return abc.AbcFit.from_draws(
        population.comparison.problem,
        "ABC-SMC",
        draws,
        diagnostics={
            "min_ess": last.ess,
            "tolerance": last.distance,
            "solves": solves,
            **failed.build_diagnostics(),
        },
        failures=failures,
        is_posterior=False,
        rounds=tuple(rounds),
    )

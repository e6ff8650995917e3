"""Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), on BlackJAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.core.runtime import import_blackjax
from difftumor.core.trees import sum_leaves
from difftumor.errors import InputError
from difftumor.methods import particles as cloud
from difftumor.methods.entry import inference_method
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.modes import describe_missed_modes, search_modes
from difftumor.methods.student import Proposal

_ISLANDS = 16
_ESS_KEPT = 0.5
_MAX_TEMPERATURES = 500
_MAX_SWEEPS = 50
_DECORRELATED = 0.2
# Each component of the proposal is fitted to this fraction of the particles, by likelihood.
_COMPONENT_FRACTIONS = (1, 1 / 4, 1 / 16, 1 / 64)
_COMPONENT_WEIGHTS = (1 / 2, 1 / 6, 1 / 6, 1 / 6)
_MIN_POSITIONS_PER_DIMENSION = 4


@inference_method
def smc(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    particles: int = 2048,
    evidence_se: float = 0.04,
    max_particles: int = 2**16,
    starts: int = 16,
) -> Fit:
    """Posterior draws and the evidence, by raising the likelihood's power from 0 to 1.

    The particles live on 16 islands that never exchange any, and the standard error is that of
    the islands' estimates. If it is too large, the run is repeated with more particles.

    Args:
        start: A fit to the earlier data of a problem made with `then`. Only the new data are
            tempered, and the evidence is that of all data. If its draws are no posterior, the
            model has been edited since, or the new data have a noise parameter of their own, all
            data are tempered from the prior.
        particles: How many to begin with.
        evidence_se: The standard error wanted for the log evidence, or for its change from `start`.
        max_particles: Where repeating stops.
        starts: Optimiser runs that search for modes which the particles missed; 0 for none.
    """
    if start is not None:
        cloud.require_earlier_draws(problem, start)
        is_current = start.code_version in (None, cloud.get_likelihood_version(start.problem))
        if not (is_current and start.is_posterior and start.problem.names == problem.names):
            start = None
    if particles < 8 * _ISLANDS:
        raise InputError(f"SMC needs at least {8 * _ISLANDS} particles, not {particles}.")
    key, solves, failed = jax.random.key(seed), 0, FailedSolves(problem)
    while True:
        key, run_key, final_key = jax.random.split(key, 3)
        run = _Run(problem, start, particles // _ISLANDS, failed)
        positions, island_evidence = run.to_posterior(run_key)
        solves += run.solves
        log_evidence, error = cloud.log_mean(island_evidence)
        if run.prior_sample is not None:
            run.prior_sample.check_clipping(log_evidence)
        ess = _ess_between_islands(positions, island_evidence)
        shortfall = max((error / evidence_se) ** 2, MIN_ESS / ess)
        if shortfall <= 1 or particles >= max_particles:
            break
        particles = min(particles * 2 ** int(np.ceil(np.log2(1.3 * shortfall))), max_particles)

    failures = cloud.sampling_failures(
        error=error, tolerance=evidence_se, ess=ess, failed=failed, solves=solves
    )
    if run.power < 1:
        failures += (f"tempering stopped at a power of {run.power:.2g}",)
    if start is not None:
        failures += start.failures
        if start.log_evidence is None or start.log_evidence_se is None:
            log_evidence = error = None
        else:
            log_evidence += start.log_evidence
            error = float(np.hypot(error, start.log_evidence_se))
    chosen = cloud.resample(final_key, np.repeat(island_evidence, run.size), _ISLANDS * run.size)
    positions = positions.reshape(-1, problem.dimension)[chosen]
    modes = search_modes(problem, seed, starts)
    failures += describe_missed_modes(problem, modes, positions, "use importance_sampling")
    return Fit.from_positions(
        problem,
        "tempered SMC",
        positions[None],
        log_evidence=log_evidence,
        log_evidence_se=error,
        diagnostics={
            "min_ess": ess,
            "particles": len(chosen),
            "temperatures": run.temperatures,
            "solves": solves,
            **failed.build_diagnostics(),
        },
        failures=failures,
    )


@inference_method
def update(fit: Fit, design: Any, observed: Any, noise: Any = None, **options: Any) -> Fit:
    """The fit after further data, by `smc` from its draws; `options` go to `smc`."""
    return smc(fit.problem.then(design, observed, noise), start=fit, **options)


class _Particle(NamedTuple):
    """A position with its densities, so that no solve is ever repeated."""

    position: Any
    log_base: Any
    log_tempered: Any


class _Run:
    """One passage from the prior, or from an earlier posterior, to the posterior."""

    def __init__(
        self, problem: Problem, start: Fit | None, size: int, failed: FailedSolves
    ) -> None:
        self.problem, self.start, self.size, self.failed = problem, start, size, failed
        self.power = 0.0
        self.prior_sample: cloud.PriorSample | None = None
        self.temperatures = self.solves = 0

    def to_posterior(self, key: PRNGKeyArray) -> tuple[np.ndarray, np.ndarray]:
        """Each island's positions, and its log evidence."""
        state = import_blackjax().smc.base.init(
            self._first_particles(jax.random.fold_in(key, 0)), {}
        )
        log_evidence = np.zeros(_ISLANDS)
        while self.power < 1 and self.temperatures < _MAX_TEMPERATURES:
            self.temperatures += 1
            step_key = jax.random.fold_in(key, self.temperatures)
            state, _ = import_blackjax().smc.base.step(
                step_key, state, self._move, self._heat, self._resample
            )
            log_evidence += np.logaddexp.reduce(self._log_weights, 1) - np.log(self.size)
        state, _ = import_blackjax().smc.base.step(
            key, state, self._move, self._heat, self._resample
        )
        positions = np.asarray(state.particles.position)  # pyright: ignore[reportAttributeAccessIssue]
        return positions.reshape(_ISLANDS, self.size, -1), log_evidence

    def _first_particles(self, key: PRNGKeyArray) -> _Particle:
        count = _ISLANDS * self.size
        self._log_weights = np.zeros((_ISLANDS, self.size))
        if self.start is None:
            self.prior_sample = cloud.sample_prior(self.problem, key, count)
            particles = _Particle(*self.prior_sample.particles)
        else:
            earlier = cloud.positions_of(self.problem, self.start.samples)
            positions = earlier[cloud.resample(key, np.zeros(len(earlier)), count)]
            particles = batch_map(_particle_at, positions, self.problem, True)
        self._count(particles.position, particles.log_tempered <= cloud.FAILED_LOG_LIKELIHOOD)
        return particles

    def _count(self, positions: np.ndarray, failed: np.ndarray) -> None:
        self.solves += failed.size
        self.failed.add(positions, failed)

    def _heat(self, particles: Any) -> Array:
        """Raise the power as far as the weights bear, and return them."""
        log_weights = (1 - self.power) * np.asarray(particles.log_tempered, float)
        usable = np.sum(np.asarray(particles.log_tempered) > cloud.IMPOSSIBLE_LOG_LIKELIHOOD)
        share = cloud.largest_power(log_weights, _ESS_KEPT * usable)
        self.power = 1.0 if share == 1 else self.power + share * (1 - self.power)
        self._log_weights = share * log_weights.reshape(_ISLANDS, self.size)
        return jnp.asarray(self._log_weights.ravel())

    def _resample(self, key: PRNGKeyArray, weights: Array, count: int) -> np.ndarray:
        """Within islands, from their log weights: a whole island's `weights` can underflow."""
        items = jax.random.split(key, _ISLANDS), self._log_weights
        return (
            batch_map(_resample_island, items) + self.size * np.arange(_ISLANDS)[:, None]
        ).ravel()

    def _move(self, keys: PRNGKeyArray, particles: Any, _: Any) -> tuple[_Particle, None]:
        """Metropolis sweeps, until the particles have forgotten where they were."""
        origin = particles = jax.tree.map(np.asarray, particles)
        if self.power == 0:
            return particles, None
        # A proposal fitted to the particles that it moves would bias the evidence.
        half = np.repeat([0, 1], len(particles.position) // 2)
        fitted = [
            _fit_proposals(particles.position[rows], particles.log_tempered[rows])
            for rows in (half == 1, half == 0)
        ]
        proposals = jax.tree.map(lambda *parts: np.stack(parts), *fitted)
        scale = 2.38 / np.sqrt(self.problem.dimension)
        jump, accepted_jumps = True, 1.0
        for sweep in range(_MAX_SWEEPS):
            setting = np.asarray(sweep), np.asarray(self.power), np.asarray(jump), np.asarray(scale)
            particles, accepted, proposed, failed = batch_map(
                _sweep,
                (keys, particles, half),
                self.problem,
                self.start is not None,
                proposals,
                setting,
            )
            self._count(proposed, failed)
            if _largest_correlation(origin, particles) < _DECORRELATED:
                break
            if jump:
                accepted_jumps = accepted.mean()
            else:
                scale *= np.exp(2 * (accepted.mean() - 0.3))
            jump = accepted_jumps > 0.25 or not jump
        return particles, None


def _fit_proposals(positions: np.ndarray, log_likelihood: np.ndarray) -> Proposal:
    """Fit the components of a mixture to all positions, and to those of highest likelihood.

    A narrow mode has few particles until its weight rises. One proposal for all would not move
    them, and their copies would then replace the whole population.
    """
    ranked = positions[np.argsort(-log_likelihood)]
    # Resampling has made copies, which add nothing to a covariance's rank.
    first_rows = np.sort(np.unique(ranked, axis=0, return_index=True)[1])
    min_count = first_rows[: _MIN_POSITIONS_PER_DIMENSION * positions.shape[1]][-1] + 1
    fitted = [
        Proposal.fit(ranked[: max(int(fraction * len(ranked)), min_count)])
        for fraction in _COMPONENT_FRACTIONS
    ]
    return Proposal.join(fitted, _COMPONENT_WEIGHTS)


def _particle_at(position: Array, problem: Problem, updating: bool) -> _Particle:
    params, log_base = problem.constrain(position), cloud.compute_log_prior(position, problem)
    if updating and problem.earlier is not None:
        log_base += cloud.floored(problem.earlier.log_likelihood(params))
        newest = sum_leaves(problem.pointwise_log_likelihood(params))
        return _Particle(position, log_base, cloud.floored(newest))
    return _Particle(position, log_base, cloud.floored(problem.sum_log_likelihood(params)))


def _sweep(
    item: tuple[PRNGKeyArray, _Particle, Array],
    problem: Problem,
    updating: bool,
    proposals: Proposal,
    setting: tuple[Array, ...],
) -> tuple[_Particle, Array, Array, Array]:
    """One Metropolis–Hastings step: a jump to a fresh draw of the proposal, or a random walk."""
    (key, particle, half), (sweep, power, jump, scale) = item, setting
    proposal = jax.tree.map(lambda rows: rows[half], proposals)
    draw_key, accept_key = jax.random.split(jax.random.fold_in(key, sweep))
    draw, step = proposal.sample_with_step(draw_key)
    position = jnp.where(jump, draw, particle.position + scale * step)
    candidate = _particle_at(position, problem, updating)

    def log_ratio(p: Any) -> Array:
        # Over the density of a jump, the target makes that jump a symmetric proposal.
        return p.log_base + power * p.log_tempered - jump * proposal.log_density(p.position)

    state = import_blackjax().mcmc.random_walk.init(particle, log_ratio)
    state, info = import_blackjax().mcmc.random_walk.build_rmh()(
        accept_key, state, log_ratio, lambda key, _: candidate
    )
    failed = candidate.log_tempered <= cloud.FAILED_LOG_LIKELIHOOD
    return state.position, info.is_accepted, candidate.position, failed


def _resample_island(item: tuple[PRNGKeyArray, Array]) -> Array:
    key, log_weights = item
    return import_blackjax().smc.resampling.systematic(
        key, jax.nn.softmax(log_weights), len(log_weights)
    )


def _largest_correlation(before: _Particle, after: _Particle) -> float:
    old, new = (np.column_stack([p.position, p.log_tempered]) for p in (before, after))
    old, new = old - old.mean(0), new - new.mean(0)
    spread = np.sqrt((old**2).sum(0) * (new**2).sum(0))
    return float(np.max((old * new).sum(0) / np.maximum(spread, 1e-300)))


def _ess_between_islands(positions: np.ndarray, log_evidence: np.ndarray) -> float:
    """The number of independent draws that would make island means agree as well as they do."""
    ratio = positions.mean(1).var(0, ddof=1) / positions.var((0, 1))
    return float(cloud.effective_size(log_evidence) * min(1 / ratio.max(), positions.shape[1]))

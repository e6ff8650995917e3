"""Adaptive quasi-random importance sampling: the cheapest evidence in few dimensions."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from scipy import special, stats
from scipy.stats import qmc

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit, as_matrix
from difftumor.core.model import Params, bounds
from difftumor.core.problem import Problem
from difftumor.core.trees import sum_leaves
from difftumor.methods import particles
from difftumor.methods.entry import inference_method
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.modes import Mode, describe_missed_modes, search_modes, select_major_modes
from difftumor.methods.student import Proposal

_REPLICATES = 16
_MAX_ADAPTATIONS = 40
_MAX_REFITS = 2
_MAX_COMPONENTS = 4
_UNTEMPERED_SIZE = 100
_LAPLACE_DRAWS, _LAPLACE_LOG_WEIGHT = 256, -8.0
_GOOD_SHARE, _POOR_SHARE = 0.4, 0.15  # effective draws per draw
# Of the weights' Pareto tail (Vehtari et al., 2024). Above 0.5 their variance is infinite, so
# neither the effective size nor the standard error holds.
_SAFE_TAIL_SHAPE, _MAX_TAIL_SHAPE = 0.35, 0.5
_LARGE_WEIGHT = 10.0  # times the mean
_MIN_PRIOR_EFFICIENCY, _PRIOR_FRACTION = 0.02, 0.2
_MAX_WEIGHT_FRACTION = 0.025  # one tail of a 95% interval


@inference_method
def importance_sampling(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    evidence_se: float = 0.03,
    min_ess: float = 800,
    max_solves: int = 2**15,
    starts: int = 16,
    sufficient_prior_ess: float = np.inf,
) -> Fit:
    """Posterior draws and the evidence, from scrambled Sobol points under a fitted mixture.

    The standard error is that of 16 independent scramblings, so about one run in a hundred errs
    by over three of them. The number of points doubles until both targets are met. For a strongly
    curved posterior, use `smc`.

    Args:
        start: Any fit with draws near this posterior, to adapt from; by default the prior.
        evidence_se: The standard error wanted for the log evidence.
        min_ess: The effective number of draws wanted.
        max_solves: Where doubling stops.
        starts: Optimiser runs that search for modes. Each mode gets its own part of the proposal.
            0 skips the search.
        sufficient_prior_ess: Skip the search if prior draws are worth this many posterior ones.
            That suits a costly model that cannot have a narrow mode beside a broad one.
    """
    sampler = _Sampler(problem, np.random.default_rng(seed))
    prior_key, resample_key = jax.random.split(jax.random.key(seed))
    pilot = max(512, 2 ** int(np.ceil(np.log2(50 * problem.dimension))))
    positions = np.empty(0) if start is None else particles.get_start_positions(problem, start)
    has_start = len(np.unique(positions, axis=0)) > problem.dimension
    prior_sample, modes = None, []
    if not has_start or (starts and problem.is_proper):
        prior_sample = particles.sample_prior(problem, prior_key, pilot)
        first = sampler.count_solves(prior_sample.particles)
        if particles.effective_size(first.log_likelihood) < sufficient_prior_ess:
            modes = search_modes(problem, seed, starts)
        else:
            has_start = False  # It may cover fewer modes than the prior draws do.
        if len(modes) < 2:
            sampler.add_prior_component(first)
        if not has_start:
            sampler.keep(first.position, first.log_likelihood)
    if len(modes) > 1 and (major_modes := select_major_modes(modes)):
        sampler.modes, sampler.pool, sampler.untempered = major_modes, [], False
    if has_start and not sampler.modes:
        proposal = sampler.fit_positions(positions)
    else:
        proposal = sampler.fit()
    proposal = sampler.adapt(proposal, pilot)

    engines, batches = [sampler.engine() for _ in range(_REPLICATES)], []
    while True:
        count = max(128, engines[0].num_generated)
        new = sampler.weigh(proposal, np.concatenate([e.random(count) for e in engines]))
        batches.append([part.reshape(_REPLICATES, count, *part.shape[1:]) for part in new])
        positions, log_weights = map(np.hstack, zip(*batches, strict=True))
        estimates = np.logaddexp.reduce(log_weights, 1) - np.log(log_weights.shape[1])
        log_evidence, error = particles.log_mean(estimates)
        ess = particles.effective_size(log_weights)
        # Large weights with a heavy tail show a region that the proposal hardly reaches.
        tail_shape = particles.estimate_pareto_k(log_weights.ravel())
        has_large_weights = log_weights.max() > log_evidence + np.log(_LARGE_WEIGHT)
        has_large_weights &= not sampler.has_bounded_weights(log_evidence, log_weights.size)
        has_heavy_tail = has_large_weights and tail_shape > _SAFE_TAIL_SHAPE
        done = error <= evidence_se and ess >= min_ess and not has_heavy_tail
        if done or sampler.solves + log_weights.size > max_solves:
            break
        is_poor = has_heavy_tail or ess < _POOR_SHARE * log_weights.size
        if is_poor and sampler.refits < _MAX_REFITS:
            # The heavy draws show where the proposal is thin. A better one starts afresh.
            sampler.refits += 1
            proposal, batches = sampler.fit(), []
            engines = [sampler.engine() for _ in range(_REPLICATES)]

    failures = particles.sampling_failures(
        error=error, tolerance=evidence_se, ess=ess, failed=sampler.failed, solves=sampler.solves
    )
    if has_large_weights and tail_shape > _MAX_TAIL_SHAPE:
        failures += (f"a few draws carry the weight (Pareto k = {tail_shape:.2f}); use smc",)
    chosen = particles.resample(resample_key, log_weights.ravel(), max(2048, int(ess)))
    positions = positions.reshape(-1, problem.dimension)[chosen]
    failures += describe_missed_modes(problem, modes, positions, "use smc")
    if prior_sample is not None:
        prior_sample.check_clipping(log_evidence)
    return Fit.from_positions(
        problem,
        "importance sampling",
        positions[None],
        log_evidence=log_evidence if problem.is_proper else None,
        log_evidence_se=error if problem.is_proper else None,
        diagnostics={
            "min_ess": ess,
            "pareto_k": tail_shape,
            "solves": sampler.solves,
            **sampler.failed.build_diagnostics(),
        },
        failures=failures,
    )


def reweigh(start: Fit, problem: Problem, predicted: Any, seed: int = 0) -> tuple[Fit, np.ndarray]:
    """Update a fit by weighting its own draws: no solve, and enough where new data add little.

    Args:
        problem: `start.problem.then(design, observed)`.
        predicted: `start.predict(design)`.

    Returns:
        The updated fit, and which rows of `start.samples` its draws are.
    """
    particles.require_earlier_draws(problem, start)
    samples = start.samples
    log_weights = batch_map(_newest_log_likelihood, (samples, predicted), problem)
    rows = particles.resample(jax.random.key(seed), log_weights, len(log_weights))
    # Copies of one draw count as a single, heavier draw.
    table = as_matrix(samples)
    _, first, copies = np.unique(table, axis=0, return_index=True, return_counts=True)
    before, after = (particles.effective_size(np.log(copies) + w) for w in (0, log_weights[first]))
    ess = min(start.diagnostics.get("min_ess", before), before) * min(after / before, 1)
    failed = FailedSolves(problem).add(
        {name: values[first] for name, values in samples.items()},
        log_weights[first] <= particles.FAILED_LOG_LIKELIHOOD,
    )
    failures = particles.sampling_failures(
        error=0, tolerance=0, ess=ess, failed=failed, solves=len(first)
    )
    fit = Fit.from_draws(
        problem,
        "importance sampling",
        {name: values[None, rows] for name, values in samples.items()},
        diagnostics={"min_ess": ess, "solves": len(first), **failed.build_diagnostics()},
        failures=(*start.failures, *failures),
        code_version=particles.get_likelihood_version(problem),
    )
    return fit, rows


def _newest_log_likelihood(item: tuple[Params, Any], problem: Problem) -> Array:
    return particles.floored(sum_leaves(problem.pointwise_log_likelihood(*item)))


class _Sampler:
    """Draws and weighs points, and keeps count of the solves.

    Proposals have bounded parameters on the probit scale, where a flat prior is Gaussian.
    """

    def __init__(self, problem: Problem, rng: np.random.Generator) -> None:
        self.problem, self.rng = problem, rng
        self.is_bounded = problem.per_coordinate(lambda n: bounds(problem.priors[n]) is not None)
        self.solves = self.refits = 0
        self.failed = FailedSolves(problem)
        self.pool: list[tuple[np.ndarray, np.ndarray]] = []
        self.untempered = False
        self.modes: list[Mode] = []
        self.prior_component: Proposal | None = None
        self.max_log_likelihood = -np.inf

    def add_prior_component(self, pilot: particles.Particles) -> None:
        """Where the data are weak, a part of the proposal like the prior bounds the weights."""
        efficiency = particles.effective_size(pilot.log_likelihood) / len(pilot.position)
        if efficiency > _MIN_PRIOR_EFFICIENCY:
            self.prior_component = self.fit_positions(pilot.position, max_components=1)

    def has_bounded_weights(self, log_evidence: float, count: int) -> bool:
        """Whether no draw could carry a relevant part of the weight, whatever the tail's shape."""
        log_bound = self.max_log_likelihood - log_evidence - np.log(_PRIOR_FRACTION)
        return self.prior_component is not None and log_bound < np.log(_MAX_WEIGHT_FRACTION * count)

    def engine(self) -> qmc.Sobol:
        return qmc.Sobol(self.problem.dimension + 2, bits=52, rng=self.rng)

    def count_solves(self, sample: particles.Particles) -> particles.Particles:
        self.solves += len(sample.position)
        self.failed.add(sample.position, sample.failed)
        self.max_log_likelihood = max(self.max_log_likelihood, sample.log_likelihood.max())
        return sample

    def weigh(self, proposal: Proposal, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = proposal.from_unit_cube(uniforms)
        below, above = special.log_ndtr(points), special.log_ndtr(-points)
        log_jacobian = np.where(self.is_bounded, stats.norm.logpdf(points) - below - above, 0)
        positions = np.where(self.is_bounded, below - above, points)
        log_proposal = proposal.log_density(points) - log_jacobian.sum(1)
        sample = self.count_solves(particles.evaluate(self.problem, positions))
        log_weights = sample.log_prior + sample.log_likelihood - log_proposal
        log_weights = np.fmax(log_weights.astype(float), particles.FAILED_LOG_LIKELIHOOD)
        self.keep(positions, log_weights)
        return positions, log_weights

    def keep(self, positions: np.ndarray, log_weights: np.ndarray) -> None:
        """Add a batch to those that proposals are fitted to."""
        usable = np.sum(log_weights > particles.IMPOSSIBLE_LOG_LIKELIHOOD)
        power = particles.largest_power(log_weights, min(usable / 5, _UNTEMPERED_SIZE))
        # A batch that needs tempering only points the way, so the next one replaces it.
        self.pool = self.pool if self.untempered else []
        self.untempered, tempered = self.untempered or power == 1, power * log_weights
        worth = np.log(particles.effective_size(tempered)) - np.logaddexp.reduce(tempered)
        self.pool.append((positions, tempered + worth))

    def fit_positions(
        self, positions: np.ndarray, log_weights: Any = None, max_components: int = _MAX_COMPONENTS
    ) -> Proposal:
        probits = -np.sign(positions) * special.ndtri_exp(special.log_expit(-abs(positions)))
        points = np.where(self.is_bounded, probits, positions).astype(float)
        return Proposal.fit(points, log_weights, max_components, self.rng)

    def fit(self) -> Proposal:
        if self.prior_component is None:
            return self.fit_pool()
        fractions = np.array([1 - _PRIOR_FRACTION, _PRIOR_FRACTION])
        return Proposal.join([self.fit_pool(), self.prior_component], fractions)

    def fit_pool(self) -> Proposal:
        # Draws of negligible weight stand in for a mode until the pool has its own.
        batches = self.pool + [
            (mode.sample(self.rng, _LAPLACE_DRAWS), np.full(_LAPLACE_DRAWS, _LAPLACE_LOG_WEIGHT))
            for mode in self.modes
        ]
        positions, log_weights = map(np.concatenate, zip(*batches, strict=True))
        if len(self.modes) < 2:
            return self.fit_positions(positions, log_weights)
        nearest = np.argmin([mode.measure_distance(positions) for mode in self.modes], axis=0)
        clusters = [nearest == index for index in range(len(self.modes))]
        parts = [self.fit_positions(positions[c], log_weights[c]) for c in clusters]
        fractions = special.softmax([special.logsumexp(log_weights[c]) for c in clusters])
        return Proposal.join(parts, 0.8 * fractions + 0.2 / len(parts))

    def adapt(self, proposal: Proposal, pilot: int) -> Proposal:
        """Draw and refit, until the draws need no tempering and are efficient or many."""
        for _ in range(_MAX_ADAPTATIONS):
            share = (
                particles.effective_size(self.weigh(proposal, self.engine().random(pilot))[1])
                / pilot
            )
            proposal = self.fit()
            if share >= _GOOD_SHARE or len(self.pool) > _MAX_REFITS + 1:
                break
        return proposal

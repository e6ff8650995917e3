"""Importance sampling of a population's parameters.

A large pool is weighted by Laplace's approximation, which costs no solve. A batch is selected from
it by those weights, and reweighted by the exact likelihood. Where the approximation is poor,
batches come straight from an adaptive proposal. If the model is emulated, a last stage selects from
each batch and solves the model.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from difftumor import progress
from difftumor.core.diagnostics import MIN_ESS
from difftumor.methods import particles
from difftumor.methods.population.adaptation import (
    IMPOSSIBLE,
    AdaptiveProposal,
    select_distinct,
    select_systematically,
)
from difftumor.methods.population.centered import (
    CenteredReference,
    can_center,
    has_shared_coordinates,
)
from difftumor.methods.population.correction import Correction
from difftumor.methods.population.laplace import Approximation
from difftumor.methods.population.reference import Estimates, Reference, emulate_model
from difftumor.methods.population.solves import SubjectSolver
from difftumor.methods.student import Proposal

LARGE_WEIGHT = 0.02  # as a fraction of the total
_BLOCK, _MAX_BATCH, _MAX_POOL = 128, 2048, 2**15
_MAX_ADAPTATIONS, _MAX_PILOTS = 10, 6
_MAX_DRAWS = 30  # per effective draw that is asked for
_PILOT_REPLICATES, _TYPICAL_REPLICATES, _MAX_REPLICATES = 4, 8, 64
_REPLICATE_OVERHEAD = 4  # the cost of a draw without its replicates, in cheap replicates
_GOOD_EFFICIENCY = 0.3  # effective draws per draw
_DEFENSIVE_FRACTION = 0.1  # of a batch is selected regardless of the approximation's weights
_CENTERING_VARIANCE = 1.0  # of one replicate of all subjects; above it, centering is tried
_TRAINING_DRAWS = 384
_ANCHOR_INFLATION = 1.4
_ANCHORS, _PILOT_STORED_DRAWS, _STORED_DRAWS = 64, 1024, 4096


class Batch(NamedTuple):
    """Weighted draws. The sum of the weights estimates the evidence."""

    positions: np.ndarray
    params: dict[str, np.ndarray]
    estimates: Estimates
    log_weights: np.ndarray


class _Pool(NamedTuple):
    positions: np.ndarray
    params: dict[str, np.ndarray]
    log_weights: np.ndarray


class Sampler:
    """Adapts the proposal, the correction, the reference and each group's number of replicates.

    Attributes:
        variances: Of one replicate of each outermost group's log likelihood.
        failed_fraction: Of the last draws of an emulated model, at which a solve failed.
    """

    reference: Reference | CenteredReference
    mean: np.ndarray
    failed_fraction = 0.0

    def __init__(
        self, solver: SubjectSolver, approximation: Approximation, proposal: Proposal, rng: Any
    ) -> None:
        self.solver, self.approximation, self.rng = solver, approximation, rng
        self.proposal, self.dimension = AdaptiveProposal(proposal, rng), solver.problem.dimension
        self.correction, self.is_centered = Correction(), False
        self.variances = np.zeros(solver.problem.design.unit_counts[-1])
        self.replicate_counts = np.full(len(self.variances), _PILOT_REPLICATES)
        self.pool = self._adapt_to_pools()
        self.laplace_mean = self.mean
        rows = select_systematically(special.softmax(self.pool.log_weights) * 1024, rng)
        emulate_model(solver, approximation, {n: x[rows] for n, x in self.pool.params.items()}, rng)

    def estimate_shared_error(self) -> float:
        """Estimate the error that all draws share through the stored subjects, in posterior SDs."""
        reference = self.reference
        variance = np.sum(self.variances / np.fmax(reference.samples[-1].ess, 1))
        if isinstance(reference, CenteredReference):
            variance += reference.estimate_shared_variance()
        return float(np.sqrt(variance / self.dimension))

    def _draw_pool(self, count: int) -> _Pool:
        positions, log_proposal = self.proposal.draw_positions(count)
        log_densities, params = self.approximation.compute_log_densities(positions)
        self.proposal.add_round(positions, log_densities)
        log_weights = log_densities - log_proposal - np.log(count)
        return _Pool(positions, params, np.fmax(log_weights, IMPOSSIBLE))

    def _correct_weights(self, pool: _Pool) -> np.ndarray:
        """Return the pool's corrected log weights, and record their mean and efficiency."""
        log_weights = pool.log_weights + self.correction.predict_errors(pool.positions)
        self.mean = special.softmax(log_weights) @ pool.positions
        self.pool_efficiency = particles.effective_size(log_weights) / len(log_weights)
        return log_weights

    def _adapt_to_pools(self, pool: _Pool | None = None) -> _Pool:
        """Refit the proposal until it is efficient or stops improving; return its last pool."""
        count = max(1024, 4 * self.dimension**2)
        pool = pool or self._draw_pool(count)
        for _ in range(_MAX_ADAPTATIONS):
            self._correct_weights(pool)
            if self.pool_efficiency > 2 * _GOOD_EFFICIENCY:
                break
            if self.proposal.refit(self.correction.predict_errors) > self.dimension**2 + 100:
                break
            pool = self._draw_pool(count)
        return pool

    def _draw_batch(self, pool: _Pool, count: int) -> Batch:
        """Select a batch from `pool`, and adapt the correction and the replicates to it."""
        scores = special.softmax(self._correct_weights(pool))
        # A draw that the approximation all but rules out could take the solver very long.
        defensive = np.minimum(_DEFENSIVE_FRACTION / len(scores), 1e4 * scores)
        rows, probabilities = select_distinct(scores + defensive, count, self.rng)
        positions, params, log_weights = jax.tree.map(lambda values: values[rows], pool)
        counts = self.replicate_counts
        estimates = self.reference.estimate_log_likelihoods(params, counts)
        errors = np.sum(np.fmax(estimates.log_likelihoods, -1e100) - estimates.approximations, 1)
        weights = scores[rows] / probabilities
        weights = np.minimum(weights / weights.mean(), 1) + 1e-6
        noise = np.sum(self._allocate_replicates(estimates, weights) / counts, 1)
        # The logarithm of an unbiased estimate is too low by half its variance.
        self.correction.add_errors(positions, errors + noise / 2, weights, np.median(noise))
        log_weights = log_weights - np.log(probabilities) + errors
        return Batch(positions, params, estimates, np.fmax(log_weights, IMPOSSIBLE))

    def _draw_centered_batch(self, count: int) -> Batch:
        positions, log_proposal = self.proposal.draw_positions(count)
        log_priors, params = self.solver.constrain(positions)
        estimates = self.reference.estimate_log_likelihoods(params, self.replicate_counts)
        log_densities = log_priors + np.fmax(estimates.log_likelihoods, -1e100).sum(1)
        self.proposal.add_round(positions, log_densities)
        log_weights = log_densities - log_proposal - np.log(count)
        self._allocate_replicates(estimates, log_weights >= np.quantile(log_weights, 0.75))
        return Batch(positions, params, estimates, np.fmax(log_weights, IMPOSSIBLE))

    def _allocate_replicates(self, estimates: Estimates, weights: np.ndarray) -> np.ndarray:
        """Minimize an effective draw's cost, cost × exp(Σ variance / replicates).

        Returns:
            The variance for each draw and group.
        """
        variances = np.where(self.replicate_counts > 1, estimates.variances, self.variances)
        self.variances, counts = weights @ variances / weights.sum(), np.ones(variances.shape[1])
        for _ in range(6):
            cost = np.sum(counts + (0 if self.solver.is_costly else _REPLICATE_OVERHEAD))
            counts = np.sqrt(self.variances * cost).clip(1, _MAX_REPLICATES)
        self.replicate_counts = counts.round().astype(int)
        return variances

    def _correct_emulation(self, batch: Batch) -> Batch:
        """Select the draws of `batch` that carry its weight, and reweight them by real solves."""
        solver, (subjects,) = self.solver, np.nonzero(self.solver.is_emulated)
        if not len(subjects) or batch.estimates.known_errors is None:
            return batch
        count = int(np.ceil(1.5 * particles.effective_size(batch.log_weights)))
        rows, probabilities = select_distinct(special.softmax(batch.log_weights), count, self.rng)
        batch = jax.tree.map(lambda values: values[rows], batch)
        arguments = batch.params, batch.estimates.coordinates[:, subjects], subjects
        errors = solver.compute_log_likelihoods(*arguments, is_exact=True)
        self.failed_fraction = np.isnan(errors).any(1).mean()
        errors -= solver.compute_log_likelihoods(*arguments)
        log_weights = batch.log_weights - np.log(probabilities) + errors.sum(1)
        log_weights -= batch.estimates.known_errors
        return batch._replace(log_weights=np.fmax(log_weights, IMPOSSIBLE))

    def _refit_emulator(self, batch: Batch) -> None:
        """Train on posterior draws of the subjects, stretched so as to cover the tails."""
        if self.solver.can_emulate:
            rows = self.rng.permutation(len(batch.positions))[:_TRAINING_DRAWS]
            coordinates = batch.estimates.coordinates[rows]
            center, stretches = (
                np.median(coordinates, 0),
                self.rng.uniform(1, 1.5, (len(rows), 1, 1)),
            )
            params = {name: values[rows] for name, values in batch.params.items()}
            self.solver.fit_emulator(params, center + stretches * (coordinates - center), True)

    def _build_reference(self, min_ess: float, is_final: bool = False) -> None:
        arguments = self.solver, self.approximation, self.solver.constrain(self.mean[None])[1]
        if self.is_centered:
            # The stored subjects must also cover the populations in the posterior's tails.
            offsets = self.proposal.draw_positions(_ANCHORS)[0] - self.mean
            anchors = self.solver.constrain(self.mean + _ANCHOR_INFLATION * offsets)[1]
            count = (
                _STORED_DRAWS // (1 + self.solver.has_solver) if is_final else _PILOT_STORED_DRAWS
            )
            self.reference = CenteredReference(*arguments, anchors, count, self.rng, is_final)
        else:
            self.reference = Reference(*arguments, self.rng, self.variances, min_ess)

    def _run_pilots(self, min_ess: float) -> None:
        """Adapt to small batches, until the reference is near the corrected posterior's mean."""
        solver, pool = self.solver, self.pool
        count = _BLOCK * (1 + solver.can_emulate + self.dimension // 8)
        self._build_reference(min_ess)
        for index in range(_MAX_PILOTS):
            center, counts = self.mean, self.replicate_counts
            batch = self._draw_batch(pool, count)
            is_noisy = self.variances.sum() > _CENTERING_VARIANCE
            if index == 0 and is_noisy and self._try_centering(min_ess):
                return
            if index == 0:
                self._refit_emulator(batch)
            pool = self._adapt_to_pools(pool)
            distance = np.sum((self.correction.whitening @ (self.mean - center)) ** 2)
            if distance > self.dimension / 2 or (index == 0 and (is_noisy or solver.can_emulate)):
                self._build_reference(min_ess)
            if distance < self.dimension + 4 and np.sum(self.variances / counts) < 1:
                break
            self.replicate_counts = np.maximum(self.replicate_counts, 2)
            pool = self._draw_pool(max(1024, 4 * count))

    def _try_centering(self, min_ess: float) -> bool:
        """Switch to a centered reference and adapt to it, if its estimates are less noisy."""
        if self.solver.is_costly or not can_center(
            self.solver, self.solver.constrain(self.mean[None])[1]
        ):
            return False
        state, count = dict(vars(self)), max(1024, _BLOCK * (self.dimension // 2))
        self.is_centered, self.replicate_counts = True, np.full(len(self.variances), 2)
        self.proposal = AdaptiveProposal(self.proposal.current, self.rng)
        self._build_reference(min_ess)
        batch = self._draw_centered_batch(2 * _BLOCK)
        is_central = batch.log_weights >= np.median(batch.log_weights)
        noise = np.quantile(vars(self.reference)["block_variances"][is_central], 0.75)
        if not noise < (state["variances"].sum() - self.variances.sum()) / _TYPICAL_REPLICATES:
            vars(self).update(state)
            return False
        center = self.mean
        for _ in range(_MAX_ADAPTATIONS):
            batch = self._draw_centered_batch(count)
            size, proposal = self.proposal.refit(), self.proposal.current
            self.mean = proposal.fractions @ proposal.centers
            if size > self.dimension**2 / 2 + 50:
                break
            offset = np.linalg.solve(proposal.factors[-1], self.mean - center)
            if offset @ offset > self.dimension / 2:
                center = self.mean
                self._build_reference(min_ess)
        if has_shared_coordinates(self.solver):
            self._refit_emulator(batch)
        self._build_reference(min_ess, is_final=True)
        return True

    def run(self, min_ess: float, max_solves: int) -> Batch:
        """Draw batches until their effective size reaches `min_ess`, and join them."""
        self._run_pilots(min_ess)
        solver, batches, proposals, counts, ess = self.solver, [], [], [], 0.0
        efficiency = (0.5 if self.is_centered else 0.75) * np.exp(
            -np.sum(self.variances / self.replicate_counts)
        )
        while True:
            progress.status(f"Sampling the {solver.model.name} population: ESS {ess:.0f}")
            needed = min(
                max(1.05 * (min_ess - ess), min_ess / 4) / max(efficiency, 0.01), _MAX_BATCH
            )
            counts.append(count := max(_BLOCK * int(np.ceil(needed / _BLOCK)), 2 * _BLOCK))
            if self.is_centered:
                batch, pool = self._draw_centered_batch(count), None
            else:
                pool = self._draw_pool(int(min(1.5 * count / self.pool_efficiency, _MAX_POOL)))
                batch = self._draw_batch(pool, count)
            proposals.append(self.proposal.current)
            batches.append(self._correct_emulation(batch))
            joined = _join_batches(batches, proposals, counts)
            ess = particles.effective_size(joined.log_weights)
            is_exhausted = solver.solve_count >= max_solves or sum(counts) >= _MAX_DRAWS * min_ess
            has_large_weight = special.softmax(joined.log_weights).max() > LARGE_WEIGHT
            if (ess >= min_ess and not (has_large_weight and ess >= MIN_ESS)) or is_exhausted:
                return joined
            efficiency = ess / sum(counts)
            if pool:
                self._adapt_to_pools(pool)
            else:
                self.proposal.refit()


def _join_batches(batches: list[Batch], proposals: list[Proposal], counts: list[int]) -> Batch:
    """Weight all draws as if from the mixture of `proposals`, which tames those of a poor one."""
    mixture, parts = Proposal.join(proposals, np.divide(counts, sum(counts))), []
    for batch, proposal, count in zip(batches, proposals, counts, strict=True):
        log_ratios = proposal.log_density(batch.positions) - mixture.log_density(batch.positions)
        log_weights = batch.log_weights + log_ratios + np.log(count / sum(counts))
        parts.append(batch._replace(log_weights=log_weights))
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

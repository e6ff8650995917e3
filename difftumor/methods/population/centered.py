"""Likelihoods of subjects from stored draws of their coordinates, reweighted for each population.

This suits subjects whose posterior is a curved ridge, which a linear map cannot follow. It does not
suit a population that may be nearly degenerate, in which few stored draws have any weight.
"""

from typing import NamedTuple

import numpy as np

from difftumor.core.model import Params
from difftumor.methods.population.laplace import Approximation
from difftumor.methods.population.reference import (
    Estimates,
    ReplicateMean,
    Selection,
    compute_log_prior,
    locate_priors,
    transport_draws,
)
from difftumor.methods.population.solves import SubjectSolver
from difftumor.methods.population.units import sample_units

_BLOCK = 512  # stored draws that one population reweights
_MIN_EFFICIENCY = 0.25  # effective draws per stored draw


class _Populations(NamedTuple):
    """The distribution of the subjects' coordinates under each of several populations."""

    means: np.ndarray
    factors: np.ndarray
    whitenings: np.ndarray  # the inverses of the factors' rows that have effects
    log_determinants: np.ndarray


def can_center(solver: SubjectSolver, params: Params) -> bool:
    """Whether there is one level, of full rank under `params`, and no parameter is shared.

    The stored draws suit one value of a shared parameter. They would underestimate the likelihood
    of any other, and so make its interval too narrow.
    """
    problem, factor = solver.problem, solver.compute_means(params)[1][0]
    shared = set(solver.model.parameters) & set(problem.names)
    shared -= set(problem.hierarchy.levels[0].effects)
    is_full_rank = np.linalg.matrix_rank(factor) == factor.shape[1]
    return not problem.design.parents and not shared and is_full_rank


def has_shared_coordinates(solver: SubjectSolver) -> bool:
    """Whether some coordinate has no random effect of the subject."""
    hierarchy = solver.problem.hierarchy
    return len(hierarchy.levels[0].effects) < len(hierarchy.priors)


class CenteredReference:
    """Draws of each subject from its exact posterior under a mixture of populations.

    Args:
        params: The central population, which sets the noise and the shared parameters.
        anchors: The populations of the mixture.
        is_exact: Whether to weight the draws by real solves, even if the model is emulated.

    Attributes:
        block_variances: For each population of the last estimate, the variance of its log
            likelihood that is due to the finite number of draws.
    """

    block_variances: np.ndarray

    def __init__(
        self,
        solver: SubjectSolver,
        approximation: Approximation,
        params: Params,
        anchors: Params,
        draw_count: int,
        rng: np.random.Generator,
        is_exact: bool,
    ) -> None:
        self.solver, self.rng, hierarchy = solver, rng, solver.problem.hierarchy
        self.indices = hierarchy.list_effect_indices(hierarchy.levels[0])
        conditionals, mixture = approximation.compute_conditionals(params), self._locate(anchors)
        self.centers = conditionals.coordinates[0][:, self.indices]
        log_volumes = np.linalg.slogdet(conditionals.whitenings[0][0])[1]
        log_volumes += np.linalg.slogdet(conditionals.factors[0][0, 0, self.indices])[1]

        # If all coordinates have effects, a draw's prediction is the same in all populations.
        keeps_predictions = is_exact and solver.can_emulate and not has_shared_coordinates(solver)
        predictions: dict[int, np.ndarray] = {}

        def transport(draws: np.ndarray, subjects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            selection = Selection.build((), 0, subjects)
            coordinates = transport_draws(solver, conditionals, [draws], selection)[0]
            log_priors = np.empty(coordinates.shape[:2])
            for column, subject in enumerate(subjects):
                features = self._build_features(coordinates[:, column, self.indices], subject)
                terms = self._compute_log_priors(mixture, subject, features[None])
                largest = terms.max(0)
                log_priors[:, column] = largest + np.log(np.exp(terms - largest).mean(0))
            return coordinates, log_priors

        def evaluate(draws: np.ndarray, subjects: np.ndarray) -> np.ndarray:
            coordinates, log_priors = transport(draws, subjects)
            is_final = is_exact and len(draws) >= draw_count
            if keeps_predictions and is_final:
                values, predicted = solver.compute_predictions(params, coordinates, subjects)
                predictions.update(zip(subjects, predicted.swapaxes(0, 1), strict=True))
            else:
                values = solver.compute_log_likelihoods(params, coordinates, subjects, is_final)
            return values + log_priors + log_volumes[subjects]

        counts = [2 * _BLOCK, draw_count, 2 * draw_count, 4 * draw_count]
        priors, min_ess = locate_priors(conditionals, [0]), _MIN_EFFICIENCY * (draw_count - _BLOCK)
        sample = sample_units(evaluate, priors, counts, min_ess, draw_count, rng, 1.0, draw_count)
        coordinates, log_priors = transport(sample.standard, np.arange(len(self.centers)))
        self.draws = coordinates[..., self.indices]
        self.log_likelihoods = sample.log_density - log_priors - log_volumes
        self.log_offsets = sample.log_integral - log_priors
        self.errors, self.predictions = np.zeros_like(log_priors), None
        if keeps_predictions:
            self.predictions = np.stack([predictions[i][x] for i, x in enumerate(sample.rows.T)], 1)
        elif is_exact and (subjects := np.flatnonzero(solver.is_emulated)).size:
            emulated = solver.compute_log_likelihoods(params, coordinates[:, subjects], subjects)
            self.errors[:, subjects] = self.log_likelihoods[:, subjects] - emulated
            self.log_likelihoods[:, subjects] = emulated
        self.samples = [sample._replace(standard=None, rows=None, log_density=None)]

    def estimate_shared_variance(self) -> float:
        """Scale the typical `block_variances` to the effective number of all stored draws."""
        return np.median(self.block_variances) * _BLOCK / max(np.median(self.samples[0].ess), 1)

    def _locate(self, params: Params) -> _Populations:
        means, factors = self.solver.compute_means(params)
        square = factors[:, self.indices]
        square = square + 1e-30 * np.eye(len(self.indices))
        return _Populations(means, factors, np.linalg.inv(square), np.linalg.slogdet(square)[1])

    def _build_features(self, draws: np.ndarray, subject: int) -> np.ndarray:
        """Return the monomials of `draws` up to degree 2, with one row per monomial."""
        offsets = np.vstack([np.ones(len(draws)), (draws - self.centers[subject]).T])
        first, second = np.triu_indices(len(offsets))
        return offsets[first] * offsets[second]

    def _compute_log_priors(
        self, populations: _Populations, subject: int, features: np.ndarray
    ) -> np.ndarray:
        """Evaluate population i at block i mod the block count; `features` has a row per block."""
        shifts = self.centers[subject] - populations.means[:, subject, self.indices]
        roots = populations.whitenings
        roots = np.concatenate([np.matvec(roots, shifts)[..., None], roots], 2)
        first, second = np.triu_indices(roots.shape[2])
        coefficients = (roots.mT @ roots)[:, first, second] * np.where(first == second, 1, 2)
        squares = np.empty((len(roots), features.shape[2]))
        for block, rows in enumerate(features):
            np.matmul(
                coefficients[block :: len(features)], rows, out=squares[block :: len(features)]
            )
        df = self.solver.problem.hierarchy.degrees_of_freedom
        log_priors = compute_log_prior(np.abs(squares, out=squares), len(self.indices), df)
        log_priors -= populations.log_determinants[:, None]
        return log_priors

    def estimate_log_likelihoods(self, params: Params, replicate_counts: np.ndarray) -> Estimates:
        """Estimate each subject's likelihood under `params`.

        The noise and the shared parameters are accounted for by `replicate_counts` solves.
        """
        populations, block_count = self._locate(params), len(self.draws) // _BLOCK
        count, subject_count = populations.means.shape[:2]
        blocks, log_sums = np.arange(count) % block_count, np.empty((count, subject_count))
        self.block_variances, selected = np.zeros(count), []
        for subject, replicate_count in enumerate(replicate_counts):
            features = self._build_features(self.draws[:, subject], subject)
            features = features.reshape(len(features), block_count, _BLOCK).swapaxes(0, 1)
            terms = self._compute_log_priors(populations, subject, features)
            terms += self.log_offsets[:, subject].reshape(block_count, _BLOCK)[blocks]
            largest = terms.max(1, keepdims=True)
            terms -= largest
            weights = np.exp(terms.astype(np.float32).clip(min=-80))
            edges = np.cumsum(weights, 1)
            log_sums[:, subject] = largest[:, 0] + np.log(edges[:, -1] / _BLOCK)
            self.block_variances += np.vecdot(weights, weights) / edges[:, -1] ** 2 - 1 / _BLOCK
            points = (self.rng.random((replicate_count, count)) * edges[:, -1]).astype(np.float32)
            selected.append([blocks * _BLOCK + (edges >= x[:, None]).argmax(1) for x in points])
        mean, kept = ReplicateMean(log_sums.shape), populations.means.astype(float)
        errors = np.zeros_like(log_sums)
        for replicate in range(replicate_counts.max()):
            subjects = np.flatnonzero(replicate < replicate_counts)
            rows = np.stack([selected[subject][replicate] for subject in subjects], 1)
            coordinates = populations.means[:, subjects].astype(float)
            coordinates[..., self.indices] = self.draws[rows, subjects]
            if self.predictions is None:
                values = self.solver.compute_log_likelihoods(params, coordinates, subjects)
            else:
                predicted = self.predictions[rows, subjects]
                values = self.solver.score_predictions(params, coordinates, subjects, predicted)
            is_kept = mean.add(values, self.log_likelihoods[rows, subjects], subjects, self.rng)
            kept[:, subjects] = np.where(is_kept[..., None], coordinates, kept[:, subjects])
            errors[:, subjects] = np.where(
                is_kept, self.errors[rows, subjects], errors[:, subjects]
            )
        log_means, variances = mean.compute_moments(replicate_counts)
        effects = (kept - populations.means)[..., self.indices] @ populations.whitenings.mT
        draws = kept, [effects], [populations.factors[:, None]]
        known_errors = errors.sum(1) if self.predictions is None else None
        return Estimates(log_sums + log_means, 0 * log_sums, variances, *draws, known_errors)

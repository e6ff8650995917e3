"""Exact likelihoods of subjects and groups, by importance sampling from Laplace's approximation.

The approximation maps a standard draw u to a subject. The exact posterior of u is close to normal,
and changes little with the population's parameters. Draws of u under one reference population thus
serve all others, weighted by the ratio of the two densities. The variance of that ratio's product
over subjects does not grow with their number, as it would with fresh draws.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from difftumor.core.model import Params
from difftumor.methods.population.adaptation import IMPOSSIBLE
from difftumor.methods.population.laplace import Approximation, Conditionals
from difftumor.methods.population.solves import SubjectSolver
from difftumor.methods.population.units import UnitSample, sample_units
from difftumor.methods.student import log_student

_MIN_DRAWS, _MAX_DRAWS = 512, 4096  # that are stored
_MIN_ESS, _MAX_TEMPERING = 100, 0.4
_REPLICATE_STRIDE = 67  # between the stored draws of a population's replicates
_TRAINING_DRAWS = 160  # of a first emulator
_BLOCK_SUBJECTS = 2**18  # draws times subjects that are in memory at once


class Selection(NamedTuple):
    """Some units of one level and all their descendants. The lists start with the subjects.

    Attributes:
        units: The indices of the selected units of each level.
        parents, ancestors: For each of those, the column of its parent and of its selected unit.
    """

    units: list[np.ndarray]
    parents: list[np.ndarray]
    ancestors: list[np.ndarray]

    @classmethod
    def build(cls, all_parents: Any, level: int, indices: np.ndarray) -> Selection:
        """Select the units of `level` at the sorted `indices`."""
        units, parents, ancestors = [indices], [], [np.arange(len(indices))]
        for level_parents in map(np.asarray, reversed(all_parents[:level])):
            children = np.flatnonzero(np.isin(level_parents, units[0]))
            parents.insert(0, np.searchsorted(units[0], level_parents[children]))
            ancestors.insert(0, ancestors[0][parents[0]])
            units.insert(0, children)
        return cls(units, parents, ancestors)

    def sum_descendants(self, values: np.ndarray, level: int) -> np.ndarray:
        """Sum the columns of `values`, one for each unit of `level`, by selected unit."""
        if level == len(self.parents):
            return values
        ancestors = self.ancestors[level]
        indices = np.arange(len(ancestors)), ancestors
        return values @ sparse.csr_array((np.ones(len(ancestors)), indices))


def transport_draws(
    solver: SubjectSolver, conditionals: Conditionals, standard: list[Any], selection: Selection
) -> tuple[np.ndarray, list[np.ndarray], np.ndarray]:
    """Map standard draws of the selected units to their subjects' coordinates and their effects.

    The third result is the log prior density of each selected unit's standard draws.
    """
    df, effects = solver.problem.hierarchy.degrees_of_freedom, []
    deviations, log_prior = 0.0, np.zeros(())
    for level, units in reversed(list(enumerate(selection.units))):
        whitening, factor = conditionals.whitenings[level][:, units], conditionals.factors[level]
        white = standard[level]
        if level < len(selection.parents):
            deviations = np.take(deviations, selection.parents[level], 1)
            white = white - np.matvec(conditionals.couplings[level][:, units], deviations)
        step = np.vecmat(white, whitening)
        deviations = deviations + np.matvec(factor[:, units % factor.shape[1]], step)
        effects.insert(0, conditionals.effects[level][:, units] + step)
        terms = compute_log_prior(np.vecdot(effects[0], effects[0]), step.shape[-1], df)
        terms += np.log(np.diagonal(whitening, 0, 2, 3)).sum(2)
        log_prior = log_prior + selection.sum_descendants(terms, level)
    return conditionals.coordinates[:, selection.units[0]] + deviations, effects, log_prior


def compute_log_prior(squares: np.ndarray, count: int, df: Any) -> np.ndarray:
    """Compute the log density of `count` standardized effects from their sum of squares."""
    if df is None:
        return -0.5 * squares - count / 2 * np.log(2 * np.pi)
    return log_student(squares / (1 - 2 / df), count, df) - count * np.log(1 - 2 / df) / 2


def locate_priors(conditionals: Conditionals, levels: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the center and the Cholesky factor of each unit's prior among its standard draws.

    `levels` must have the same units; their draws are concatenated.
    """
    sizes = np.cumsum([0, *(conditionals.effects[level].shape[-1] for level in levels)])
    unit_count = conditionals.effects[levels[0]].shape[1]
    centers, roots = [], np.zeros((unit_count, sizes[-1], sizes[-1]))
    for level, start, end in zip(levels, sizes, sizes[1:], strict=False):
        roots[:, start:end, start:end] = root = np.linalg.inv(conditionals.whitenings[level][0])
        centers.append(-np.vecmat(conditionals.effects[level][0], root))
    factors = np.linalg.qr(roots, "r").mT
    return np.hstack(centers), factors * np.sign(np.diagonal(factors, 0, 1, 2))[:, None]


def emulate_model(
    solver: SubjectSolver, approximation: Approximation, params: Params, rng: np.random.Generator
) -> None:
    """Fit the solver's emulator, if it can have one, to subjects under the rows of `params`."""
    if not solver.can_emulate:
        return
    design = solver.problem.design
    count = _TRAINING_DRAWS
    rows = rng.integers(len(next(iter(params.values()))), size=count)
    params = {name: values[rows] for name, values in params.items()}
    conditionals = approximation.compute_conditionals(params)
    # The exact posterior has heavier tails than the approximation.
    scales = rng.permutation(np.geomspace(1, 2.2, count))
    standard = [rng.normal(size=x.shape) * scales[:, None, None] for x in conditionals.effects]
    groups = np.arange(design.unit_counts[-1])
    selection = Selection.build(design.parents, len(standard) - 1, groups)
    coordinates = transport_draws(solver, conditionals, standard, selection)[0]
    solver.fit_emulator(params, coordinates, is_final=False)


class Estimates(NamedTuple):
    """Results for several populations, one row each.

    Attributes:
        log_likelihoods: Of each outermost group. Their exponentials are unbiased.
        approximations: The same by Laplace's method.
        variances: Of one replicate of each likelihood, relative to its square; NaN if unknown.
        known_errors: The part of the emulator's error at `coordinates` that is accounted for; None
            if all of it is.
        coordinates, effects: A posterior draw of the subjects under the population.
    """

    log_likelihoods: np.ndarray
    approximations: np.ndarray
    variances: np.ndarray
    coordinates: np.ndarray
    effects: list[np.ndarray]
    factors: list[np.ndarray]
    known_errors: np.ndarray | None


class ReplicateMean:
    """The mean and the variance of replicated ratios, shaped (population, group)."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.log_sums, self.log_squares = np.full((2, *shape), -np.inf)

    def add(self, log_numerators: Any, log_denominators: Any, groups: Any, rng: Any) -> np.ndarray:
        """Add a replicate of `groups`, and mark where it replaces the one that is kept.

        In the end, each has been kept with a probability proportional to its ratio.
        """
        with np.errstate(invalid="ignore"):
            log_ratios = log_numerators - log_denominators
        log_ratios = np.where(log_ratios < np.inf, np.fmax(log_ratios, IMPOSSIBLE), IMPOSSIBLE)
        self.log_sums[:, groups] = log_sums = np.logaddexp(self.log_sums[:, groups], log_ratios)
        self.log_squares[:, groups] = np.logaddexp(self.log_squares[:, groups], 2 * log_ratios)
        return rng.random(log_ratios.shape) < np.exp(log_ratios - log_sums)

    def compute_moments(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the mean, and the relative variance of one replicate, or NaN."""
        variances = np.fmax(counts * np.exp(self.log_squares - 2 * self.log_sums) - 1, 0)
        bessel_factors = counts / np.where(counts > 1, counts - 1, np.nan)
        return self.log_sums - np.log(counts), variances * bessel_factors


class Reference:
    """Draws of all effects from their exact posterior under one population.

    Args:
        variances: For each outermost group, that of its ratio of densities, if it is known.
        min_ess: The stored draws may cause as much error in a posterior mean as this many do.

    Attributes:
        samples: The statistics of each level's units.
    """

    def __init__(
        self,
        solver: SubjectSolver,
        approximation: Approximation,
        params: Params,
        rng: np.random.Generator,
        variances: Any = 0.0,
        min_ess: float = 0.0,
    ) -> None:
        self.solver, self.approximation, self.params, self.rng = solver, approximation, params, rng
        self.conditionals = approximation.compute_conditionals(params)
        counts = solver.problem.design.unit_counts
        sds = np.sqrt(np.broadcast_to(variances, counts[-1]))
        sizes = np.clip(
            sds * sds.sum() * min_ess / solver.problem.dimension, _MIN_ESS, _MAX_DRAWS / 2
        )
        # Where the posterior moves with the population, tempering gives the draws heavier tails.
        exponents = 1 - np.minimum(sds / 2, _MAX_TEMPERING)
        self.draw_count = max(1 << int(2 * sizes.max() - 1).bit_length(), _MIN_DRAWS)
        self.samples: list[UnitSample] = []
        self.standard: list[np.ndarray] = []
        self.log_density = np.zeros((self.draw_count, len(solver.problem.subjects)))
        self.log_likelihoods = np.zeros(len(solver.problem.subjects))
        ancestors = self._select_units(len(counts) - 1, np.arange(counts[-1])).ancestors
        for level in range(len(counts)):
            self._sample_level(level, sizes[ancestors[level]], exponents[ancestors[level]])

    def _select_units(self, level: int, indices: np.ndarray) -> Selection:
        return Selection.build(self.solver.problem.design.parents, level, indices)

    def _sample_level(self, level: int, min_ess: np.ndarray, exponents: np.ndarray) -> None:
        """Sample the effects of `level`, and resample those of the inner levels with them."""
        all_units = self._select_units(level, np.arange(len(min_ess)))
        inner_density = all_units.sum_descendants(self.log_density, max(level - 1, 0))
        inner_likelihoods = all_units.sum_descendants(self.log_likelihoods, max(level - 1, 0))

        def evaluate(draws: np.ndarray, indices: np.ndarray) -> np.ndarray:
            selection = self._select_units(level, indices)
            rows = np.arange(len(draws))[:, None].repeat(len(indices), 1) % self.draw_count
            standard = [*self._get_stored_draws(rows, selection), draws]
            log_density = self._evaluate(self.params, self.conditionals, standard, selection)[0]
            return log_density - inner_density[rows, indices]

        largest = self.draw_count
        counts = [256 if self.solver.is_costly else 512, largest, 2 * largest, 4 * largest]
        priors = locate_priors(self.conditionals, [level])
        sample = sample_units(
            evaluate, priors, counts, min_ess, self.draw_count, self.rng, exponents
        )
        rows = sample.rows % self.draw_count
        self.standard = [*self._get_stored_draws(rows, all_units), sample.standard]
        self.log_density = sample.log_density + np.take_along_axis(inner_density, rows, 0)
        self.log_likelihoods = inner_likelihoods + sample.log_integral
        self.samples.append(sample._replace(standard=None, rows=None, log_density=None))

    def _get_stored_draws(self, rows: np.ndarray, selection: Selection) -> list[np.ndarray]:
        """Return the stored draws at `rows`, which has a column for each selected unit."""
        parts = zip(self.standard, selection.units, selection.ancestors, strict=False)
        return [draws[rows[:, ancestors], units] for draws, units, ancestors in parts]

    def _evaluate(
        self, params: Params, conditionals: Conditionals, standard: list[Any], selection: Selection
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return each selected unit's log density with its data; the coordinates and effects."""
        solver = self.solver
        coordinates, effects, log_prior = transport_draws(solver, conditionals, standard, selection)
        values = solver.compute_log_likelihoods(params, coordinates, selection.units[0])
        return log_prior + selection.sum_descendants(values, 0), [coordinates, *effects]

    def estimate_log_likelihoods(self, params: Params, replicate_counts: np.ndarray) -> Estimates:
        """Estimate each outermost group's likelihood under `params`, from that many solves each."""
        size = max(_BLOCK_SUBJECTS >> len(self.solver.problem.subjects).bit_length(), 1)
        parts = [
            self._estimate_block(
                {n: x[start : start + size] for n, x in params.items()}, replicate_counts
            )
            for start in range(0, len(next(iter(params.values()))), size)
        ]
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def _estimate_block(self, params: Params, counts: np.ndarray) -> Estimates:
        conditionals = self.approximation.compute_conditionals(params)
        mean = ReplicateMean(conditionals.log_likelihoods.shape)
        kept = [means.copy() for means in (conditionals.coordinates, *conditionals.effects)]
        offsets = self.rng.integers(self.draw_count, size=len(counts))
        first_rows = np.arange(len(kept[0]))[:, None] + offsets
        for replicate in range(counts.max()):
            groups = np.flatnonzero(replicate < counts)
            selection = self._select_units(len(self.samples) - 1, groups)
            rows = (first_rows[:, groups] + replicate * _REPLICATE_STRIDE) % self.draw_count
            standard = self._get_stored_draws(rows, selection)
            log_density, draws = self._evaluate(params, conditionals, standard, selection)
            is_kept = mean.add(log_density, self.log_density[rows, groups], groups, self.rng)
            for old, new, level in zip(kept, draws, [0, *range(len(standard))], strict=True):
                draw_rows, columns = np.nonzero(is_kept[:, selection.ancestors[level]])
                old[draw_rows, selection.units[level][columns]] = new[draw_rows, columns]
        log_means, variances = mean.compute_moments(counts)
        likelihoods = log_means + self.log_likelihoods, conditionals.log_likelihoods
        return Estimates(
            *likelihoods, variances, kept[0], kept[1:], conditionals.factors, np.zeros(len(kept[0]))
        )

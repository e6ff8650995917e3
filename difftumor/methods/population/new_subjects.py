"""New subjects of a fitted population, by importance sampling of the subject and the population."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import PyTree
from scipy import special

from difftumor.core.arrays import are_equal, convert_lists, copy_arrays, replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit, as_matrix
from difftumor.core.hierarchy_data import list_group_paths, read_covariates, stack_subjects
from difftumor.core.hierarchy_design import Labels, PopulationDesign, convert_sequences
from difftumor.core.hierarchy_problem import PopulationProblem, require_population
from difftumor.core.observations import convert_observations, get_noise_parameters
from difftumor.errors import InputError
from difftumor.methods.entry import add_model_warnings, inference_method
from difftumor.methods.population.modes import find_subject_modes
from difftumor.methods.population.reference import Selection, locate_priors, transport_draws
from difftumor.methods.population.solves import SubjectSolver
from difftumor.methods.population.subjects import (
    condition_on_groups,
    estimate_subject_log_likelihoods,
    select_rows,
    separate_subjects,
)
from difftumor.methods.population.units import MAX_FAILED_FRACTION, sample_units

_POPULATIONS = 1024  # draws of the population; each round of sampling uses each equally often
_ROUND_SIZES = [_POPULATIONS * factor for factor in (1, 2, 4, 16, 32)]
_TARGET_ESS = 450
_MIN_RETAINED_FRACTION = 0.05
_MAX_BATCH_SUBJECTS = 128


class _Subject(NamedTuple):
    design: Any
    observed: PyTree
    noise: Any
    log_weights: np.ndarray  # of the population's `samples`


@inference_method
def fit_new_subject(
    fit: Fit,
    design: Any,
    observed: PyTree,
    noise: Any = None,
    *,
    covariates: Any = None,
    draws: int = 2048,
    seed: int = 0,
) -> Fit:
    """Fit one more subject of a population. The draws include the population's uncertainty.

    The result is a Fit of the subject's model. Its `log_evidence` is the log predictive density of
    `observed`.

    Args:
        fit: Of a population, with posterior draws.
        noise: Needed only if each subject of the population has its own.
        covariates: A mapping with the subject's covariates and groups. A group that is omitted, or
            that the population lacks, is a new one.
    """
    frame = covariates
    if covariates is not None and not isinstance(covariates, pd.DataFrame):
        frame = pd.DataFrame([dict(covariates)])
    options = {"covariates": frame, "draws": draws, "seed": seed}
    return fit_new_subjects(fit, [design], [observed], noise, **options)[0]


@inference_method
def fit_new_subjects(
    fit: Fit | Sequence[Fit],
    designs: Sequence[Any],
    observed: Sequence[PyTree],
    noise: Any = None,
    *,
    covariates: pd.DataFrame | None = None,
    leave_out: Sequence[Hashable] | None = None,
    draws: int = 2048,
    seed: int = 0,
) -> list[Fit]:
    """`fit_new_subject` for many subjects, in batches. None of them informs another.

    Args:
        fit: One population, or one for each subject.
        leave_out: For each subject, the name of a fitted subject whose data are removed from the
            population, by importance weights. One population fit then serves a whole back-test.
    """
    count = len(observed)
    fits = [fit] * count if isinstance(fit, Fit) else list(fit)
    noises = noise if isinstance(noise, list) else [noise] * count
    frame = pd.DataFrame(index=range(count)) if covariates is None else covariates
    lists = {"fit": fits, "designs": designs, "noise": noises, "covariates": frame}
    for name, entries in (lists | {"leave_out": leave_out}).items():
        if entries is not None and len(entries) != count:
            raise InputError(f"{name} has {len(entries)} entries, but observed has {count}.")
    if not draws >= 2:
        raise InputError(f"draws must be >= 2; got {draws}.")
    designs, observed, results = list(designs), list(observed), {}
    rng, names = np.random.default_rng(seed), None if leave_out is None else list(leave_out)
    for population in {id(entry): entry for entry in fits}.values():
        indices = [index for index, entry in enumerate(fits) if entry is population]
        problem = _validate_population(population, [noises[index] for index in indices])
        weights = _weigh_samples(population, names and [names[i] for i in indices], len(indices))
        subjects = [
            _Subject(designs[i], observed[i], noises[i] or problem.noise, log_weights)
            for i, log_weights in zip(indices, weights, strict=True)
        ]
        for start in range(0, len(indices), _MAX_BATCH_SUBJECTS):
            part = slice(start, start + _MAX_BATCH_SUBJECTS)
            batch = _fit_batch(population, subjects[part], frame.iloc[indices[part]], draws, rng)
            results |= zip(indices[part], batch, strict=True)
    return [results[index] for index in range(count)]


def _validate_population(fit: Fit, noises: list[Any]) -> PopulationProblem:
    problem = require_population(fit.problem, "fit_new_subject")
    if fit.draws is None or not fit.is_posterior:
        raise InputError(
            f"fit_new_subject needs posterior draws, which this fit by {fit.method} lacks. Fit the "
            "population by fit_mixed_effects or nuts."
        )
    if noises[0] is None and problem.subject_noises is not None:
        raise InputError("The population has one noise model per subject. Pass the new `noise`.")
    if noises[0] and not are_equal(*map(get_noise_parameters, (noises[0], problem.noise))):
        raise InputError("noise must estimate the population's settings, under the same priors.")
    return problem


def _weigh_samples(fit: Fit, names: list[Hashable] | None, count: int) -> Any:
    """Return log weights of `fit.samples` that remove each of the subjects `names`."""
    if names is None:
        return np.broadcast_to(0.0, (count, len(next(iter(fit.samples.values())))))
    subjects = require_population(fit.problem, "leave_out").subjects
    columns = {subject: column for column, subject in enumerate(subjects)}
    if unknown := [name for name in names if name not in columns]:
        raise InputError(f"leave_out has {unknown[0]!r}, which is no subject of the population.")
    log_weights = -estimate_subject_log_likelihoods(fit).T
    return [log_weights[columns[name]] for name in names]


def _build_cohort(
    problem: PopulationProblem, subjects: list[_Subject], frame: pd.DataFrame
) -> tuple[PopulationProblem, dict[str, np.ndarray]]:
    """Build the problem of new subjects; return it, and by level their known groups or −1."""
    hierarchy, names = problem.hierarchy, tuple(frame.index.tolist())
    designs, observed, noises, _ = map(list, zip(*subjects, strict=True))
    noise = problem.noise if all(noise is problem.noise for noise in noises) else noises
    first_observed = jax.tree.map(lambda rows: np.asarray(rows)[0], problem.observed)
    like = problem.design.get_subject_design(0), first_observed
    data = stack_subjects(problem.subject_model, designs, observed, noise, names, like)
    centers = vars(problem.model)["covariate_centers"]
    covariates = read_covariates(frame, hierarchy.columns, centers)[0]
    levels, known = [level.name for level in hierarchy.levels[1:]], {}
    for index, level in enumerate(levels):
        groups = {label: row for row, label in enumerate(problem.design.labels.by_level[level])}
        paths = list_group_paths(frame, levels[index:]) if level in frame else [None] * len(frame)
        known[level] = np.array([groups.get(path, -1) for path in paths])
    design = PopulationDesign(data.batches, covariates, (), Labels({"subject": names}))
    fields = {"observed": data.observed, "noise": data.noise, "subject_noises": data.noises}
    return separate_subjects(replace_fields(problem, design=design, **fields)), known


def _fit_batch(
    fit: Fit, subjects: list[_Subject], frame: pd.DataFrame, draw_count: int, rng: Any
) -> Iterator[Fit]:
    problem = require_population(fit.problem, "fit_new_subject")
    cohort, known = _build_cohort(problem, subjects, frame)
    solver, rows = SubjectSolver(cohort), rng.permutation(select_rows(fit, _POPULATIONS))
    params, center, masks = condition_on_groups(fit, cohort, known, rows)
    log_weights = special.log_softmax([subject.log_weights[rows] for subject in subjects], 1).T
    approximation = find_subject_modes(solver, center, masks)
    conditionals = approximation.compute_conditionals(params)
    sizes = np.cumsum([effects.shape[-1] for effects in conditionals.effects])
    coordinates_by_subject = {}

    def evaluate(draws: np.ndarray, indices: np.ndarray) -> np.ndarray:
        selection = Selection.build(cohort.design.parents, len(sizes) - 1, indices)
        blocks = [np.split(x, sizes[:-1], -1) for x in np.split(draws, len(draws) // _POPULATIONS)]
        parts = [transport_draws(solver, conditionals, block, selection) for block in blocks]
        coordinates = np.concatenate([part[0] for part in parts])
        log_priors = np.concatenate([part[2] + log_weights[:, indices] for part in parts])
        coordinates_by_subject.update(zip(indices, coordinates.swapaxes(0, 1), strict=True))
        values = solver.compute_log_likelihoods(params, coordinates, indices)
        return values + log_priors + np.log(_POPULATIONS)

    priors = locate_priors(approximation.compute_conditionals(center), list(range(len(sizes))))
    sample = sample_units(evaluate, priors, _ROUND_SIZES, _TARGET_ESS, draw_count, rng)
    coordinates = np.vstack([coordinates_by_subject[i][x] for i, x in enumerate(sample.rows.T)])
    varying = batch_map(solver.problem.hierarchy.constrain, coordinates, chunk=1024)
    distinct = np.unique(as_matrix(params), axis=0, return_inverse=True)[1]
    for index, subject in enumerate(subjects):
        rows = sample.rows[:, index] % _POPULATIONS
        draws = {name: params[name][rows] for name in solver.noise_names}
        draws |= {n: x[index * draw_count : (index + 1) * draw_count] for n, x in varying.items()}
        # The fraction of the population's effective draws that the subject's weights leave.
        before, after = (np.sum((np.bincount(x) / len(x)) ** 2) for x in (distinct, distinct[rows]))
        retained = min(before / max(after - 1 / draw_count, 1e-9), 1)
        design, noise = copy_arrays(
            (convert_sequences(subject.design), convert_lists(subject.noise))
        )
        values = convert_observations(subject.observed, noise)
        result = Fit.from_draws(
            problem.build_subject_problem(problem.subject_model, design, values, noise),
            "population prior",
            {name: x[None] for name, x in draws.items()},
            log_evidence=float(sample.log_integral[index]),
            log_evidence_se=float(np.sqrt(sample.variance[index] + after - min(before, after))),
            diagnostics={"min_ess": float(sample.ess[index])},
            failures=_list_failures(
                fit, sample.ess[index], retained, sample.failed_fraction[index]
            ),
            is_posterior=False,
        )
        yield add_model_warnings(result)


def _list_failures(fit: Fit, ess: float, retained: float, failed: float) -> tuple[str, ...]:
    checks = {
        f"the population's fit has not converged: {'; '.join(fit.failures)}": bool(fit.failures),
        f"the draws are worth {ess:.0f} independent ones, under {MIN_ESS}": not ess >= MIN_ESS,
        f"only {retained:.1%} of the population's draws suit this subject, which would change the "
        "population; fit that again with these data": retained < _MIN_RETAINED_FRACTION,
        f"{failed:.0%} of the solves near the fit failed (NaN)": failed > MAX_FAILED_FRACTION,
    }
    return tuple(message for message, is_failed in checks.items() if is_failed)

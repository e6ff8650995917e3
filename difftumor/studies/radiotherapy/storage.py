"""Conversion between a Population and its file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from difftumor.core.fit import Fit
from difftumor.errors import InputError
from difftumor.io import population_files as files
from difftumor.io.courses import Cohort, build_cohort
from difftumor.models.radiotherapy import LAWS, GrowthLaw
from difftumor.models.scans_format_1 import list_part_sizes, migrate_population
from difftumor.studies.radiotherapy.population import (
    Population,
    VolumeModel,
    build_designs,
    build_problem,
    select_models,
)

type PopulationSource = Population | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class _Format1Population(Population):
    record: files.PopulationFile

    def compute_median(self, samples: np.ndarray, case: Cohort, level: float) -> np.ndarray:
        """Format 1 defines its median by a point mass on the last reading, without doses."""
        repeats = case.repeat_counts[0] + 2 * self.source.unchanged_share
        mass = 0.0 if case.treated else repeats / (case.counts[0] + 2)
        radius = min(mass / max(2 - 2 * mass, 1e-9), level / 2)
        return np.clip(case.last_volumes, *np.quantile(samples, [0.5 - radius, 0.5 + radius], 0))


def save_population(population: Population, path: str | os.PathLike[str]) -> None:
    """Write a population as JSON."""
    if isinstance(population, _Format1Population):
        return files.write_population_file(population.record, path)
    members = []
    for model, fit in zip(population.models, population.fits, strict=True):
        names, settings = fit.problem.population_names, ("compartments", "alpha_beta")  # pyright: ignore[reportAttributeAccessIssue]
        member = files.Member(
            law=model.law.name,
            own_law=type(model.law) not in LAWS.values(),
            **{name: value for name, value in vars(model).items() if name in settings},
            order=list(model.parameters),
            log_evidence=fit.log_evidence or 0.0,
            failures=list(fit.failures),
            draws={name: fit.samples[name].tolist() for name in names},
        )
        members.append(member)
    record = files.PopulationFile(
        format="difftumor population",
        format_version=files.FORMAT_VERSION,
        source=population.source,
        members=members,
    )
    return files.write_population_file(record, path)


def load_population(path: str | os.PathLike[str], laws: Sequence[GrowthLaw] = ()) -> Population:
    """Open a population file, or the result folder of the fit that wrote one.

    Args:
        laws: Your own growth laws, if it uses any: the file holds no code.
    """
    return open_population(path, laws)[0]


def open_population(
    source: PopulationSource, laws: Sequence[GrowthLaw]
) -> tuple[Population, list[files.FileInput]]:
    """Return the population, and its file if it came from one."""
    if isinstance(source, Population):
        return source, []
    record, file = files.read_population_file(source)
    # A Problem needs one subject. This one has no measurement.
    cohort = build_cohort([0], [1], [0] if record.source.fraction_gy else None, 2.0)
    restore_fit = _migrate_fit if record.format_version == 1 else _restore_fit
    fits = []
    for index, member in enumerate(record.members):
        model = _restore_model(member, cohort.treated, laws, file.name)
        member.order = list(model.parameters)
        try:
            fit = restore_fit(member, model, record.source, cohort)
        except ValueError as error:
            raise files.build_damage_error(file.name, f"`members[{index}].{error}") from error
        fits.append(replace(fit, log_evidence=member.log_evidence, log_evidence_se=np.nan))
    if record.format_version == 1:
        return _Format1Population(tuple(fits), record.source, record), [file]
    return Population(tuple(fits), record.source), [file]


def _restore_fit(member: Any, model: VolumeModel, source: files.Source, cohort: Cohort) -> Fit:
    problem = build_problem(model, source, cohort)
    draws = {name: np.array([member.draws.get(name, [])]) for name in problem.population_names}
    if len(sizes := {values.size for values in draws.values()}) > 1 or 0 in sizes:
        raise ValueError(f"draws` needs equally many draws of {', '.join(draws)}")
    estimate = {name: values.mean((0, 1)) for name, values in draws.items()}
    return Fit(problem, "saved", estimate, draws, failures=tuple(member.failures))


def _migrate_fit(member: Any, model: VolumeModel, source: files.Source, cohort: Cohort) -> Fit:
    size = sum(list_part_sizes(len(model.parameters)))
    if len(member.vector) != size:
        raise ValueError(f"vector` has {len(member.vector)} numbers, not {size}")
    if set(member.parameters) != set(model.parameters):
        raise ValueError(f"parameters` must be {', '.join(model.parameters)}")
    try:
        factor = np.linalg.cholesky(np.reshape(member.covariance, (size, size)))
    except ValueError as error:
        raise ValueError(f"covariance` is no covariance matrix of {size} rows") from error
    scaling = np.array([member.parameters[name] for name in model.parameters])
    fit = migrate_population(
        model, scaling, member.vector, factor, *build_designs(cohort, [source])
    )
    failure = f"it did not settle in {member.rounds} rounds"
    return replace(fit, failures=() if member.converged else (failure,))


def _restore_model(member: Any, treated: bool, laws: Sequence[GrowthLaw], path: str) -> VolumeModel:
    custom_laws = {law.name: law for law in laws}
    if member.own_law and member.law not in custom_laws:
        raise InputError(
            f"{path} uses the growth law {member.law!r}, which is not built in. Give it with "
            "--laws FILE.py:CLASS, or load_population(path, laws=[...])."
        )
    if not member.own_law and member.law.lower() not in LAWS:
        raise InputError(
            f"{path} uses the growth law {member.law!r}, but this release has only "
            f"{', '.join(LAWS)}. Upgrade difftumor, or fit again."
        )
    law = custom_laws[member.law] if member.own_law else member.law
    (model,), _ = select_models(treated, [law], member.compartments, member.alpha_beta)
    names = list(model.parameters)
    # Early files of format 1 have no `order`, so only their keys show a rearranged custom law.
    order = member.order or list(getattr(member, "parameters", names) if member.own_law else names)
    if order != names:
        raise InputError(
            f"{path} has its parameters in the order {', '.join(order)}, but {model.name} has "
            f"{', '.join(names)}. Give the law as it was when fitted, or fit again."
        )
    return model

"""A model for one subject, whose parameters vary between subjects."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from jaxtyping import Array, PyTree
from numpyro.distributions import Distribution

from difftumor.core.arrays import replace_fields
from difftumor.core.hierarchy_data import read_covariates, read_groups, stack_subjects
from difftumor.core.hierarchy_design import Labels, PopulationDesign
from difftumor.core.hierarchy_effects import Hierarchy, Level
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.core.model import Model, Parameter, Params, Priors, get_support_bounds
from difftumor.core.observations import get_noise_parameters
from difftumor.core.priors import expand_prior, validate_prior
from difftumor.core.runtime import configure_once
from difftumor.errors import InputError

type Effects = Sequence[str] | Mapping[str, Any]

# Of the bound's magnitude, of the prior's range, or of the typical value's distance to the bound.
_CONTACT_FRACTION = 0.05
_MAX_LISTED_SUBJECTS = 5


class HierarchicalModel(Model):
    """A population of subjects that follow one model. `build_problem` joins it with data.

    Each parameter of `model` keeps its name and prior, and is the typical subject's value. Effects
    add to it on the log scale if its prior is positive, and on the logit scale if it is bounded.

    Args:
        random_effects: The parameters of the model or the noise that vary between subjects. A
            mapping gives the prior or the value of each `NAME_between_subject_sd`.
        covariance: "full" estimates the correlations between a level's scalar effects.
        degrees_of_freedom: Makes the effects of each unit jointly Student t, with the same SDs.
        covariate_effects: For each parameter, the columns of `covariates` that shift it. A mapping
            gives the prior or the value of each coefficient `NAME_per_COLUMN`.
        covariate_centers: The value of each column in the typical subject. By default its mean,
            or 0 for a column of zeros and ones.
        levels: The groups above the subject, innermost first: for each a column of `covariates`,
            and its random effects.
    """

    model: Model
    hierarchy: Hierarchy
    given_priors: dict[str, Any]
    covariate_centers: dict[str, Any]
    covariate_sds: dict[str, Any]
    unit_counts: tuple[int, ...] = eqx.field(static=True)  # by level; empty until there are data

    def __init__(
        self,
        model: Model,
        random_effects: Effects,
        covariance: Literal["full", "diagonal"] = "full",
        *,
        degrees_of_freedom: float | None = None,
        covariate_effects: Mapping[str, Effects] | None = None,
        covariate_centers: Mapping[str, float] | None = None,
        levels: Mapping[str, Effects] | None = None,
    ) -> None:
        configure_once()
        if not isinstance(model, Model) or isinstance(model, HierarchicalModel):
            raise InputError(
                f"model must be an instance of one subject's Model; got {model!r}. For groups of "
                "subjects, use `levels`."
            )
        if covariance not in ("full", "diagonal"):
            raise InputError(f'covariance must be "full" or "diagonal"; got {covariance!r}.')
        if degrees_of_freedom is not None and not 2 < degrees_of_freedom < np.inf:
            raise InputError(f"degrees_of_freedom must be > 2 or None; got {degrees_of_freedom}.")
        if "subject" in (levels or {}):
            raise InputError('levels cannot hold "subject", whose effects are `random_effects`.')
        effects = {
            n: _to_mapping(x) for n, x in {"subject": random_effects, **(levels or {})}.items()
        }
        shifts = {name: _to_mapping(columns) for name, columns in (covariate_effects or {}).items()}
        if not any(effects.values()):
            raise InputError(
                f"random_effects is empty. Name some of: {', '.join(model.parameters)}."
            )
        all_levels = tuple(Level(name, tuple(priors)) for name, priors in effects.items())
        given = {
            level.format_sd_name(name): prior
            for level in all_levels
            for name, prior in effects[level.name].items()
        }
        given |= {f"{n}_per_{c}": prior for n in shifts for c, prior in shifts[n].items()}
        pairs = tuple((name, column) for name in shifts for column in shifts[name])
        hierarchy = Hierarchy({}, all_levels, pairs, covariance == "full", degrees_of_freedom)
        if unknown := set(covariate_centers or {}) - set(hierarchy.columns):
            raise InputError(f"covariate_centers has {min(unknown)!r}, which no effect uses.")
        self.model, self.unit_counts, self.covariate_sds = model, (), {}
        self.given_priors = {name: prior for name, prior in given.items() if prior is not None}
        self.covariate_centers = dict(covariate_centers or {})
        # The noise's parameters are unknown until `build_problem`.
        names = [n for n in hierarchy.varying_names if n in model.parameters or n[:6] != "noise_"]
        priors = self._select_priors(names, model.parameters, {})
        self.hierarchy = replace_fields(hierarchy, priors=priors)

    def _select_priors(
        self, names: Sequence[str], declared: Mapping[str, Parameter], overrides: Mapping[str, Any]
    ) -> dict[str, Distribution]:
        """Select the prior of each of `names`; for one that is fixed, the declared prior."""
        priors = {}
        for name in names:
            if name not in declared:
                raise InputError(
                    f"{self.name} has no parameter {name!r} to vary. It has: {', '.join(declared)}."
                )
            prior, like = validate_prior(name, overrides.get(name)), declared[name].like
            if not isinstance(prior, Distribution):
                prior = validate_prior(name, declared[name].prior)
            prior, layout = (prior, None) if like is None else expand_prior(name, prior, like)
            if layout is not None or not isinstance(prior, Distribution):
                raise InputError(
                    f"{name} cannot vary: it must be a number or an array with a prior."
                )
            priors[name] = prior
        return priors

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def parameters(self) -> dict[str, Parameter]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The model's, the population's and, once there are data, the standardized effects."""
        hierarchy = self.hierarchy
        parameters = hierarchy.build_parameters(self.covariate_sds)
        for name in parameters.keys() & self.given_priors.keys():
            parameters[name] = parameters[name]._replace(prior=self.given_priors[name])
        for level, count in zip(hierarchy.levels, self.unit_counts, strict=False):
            if level.effects:
                prior = hierarchy.build_effect_prior(level)
                parameters[level.effects_name] = Parameter(
                    prior.expand((count, *prior.batch_shape))
                )
        if duplicates := parameters.keys() & self.model.parameters.keys():
            raise InputError(f"Rename {min(duplicates)!r} of {self.name}: the population uses it.")
        return {**self.model.parameters, **parameters}

    def build_problem(
        self,
        designs: Sequence[Any],
        observed: Sequence[PyTree],
        noise: Any,
        priors: Mapping[str, Any] | None = None,
        *,
        covariates: pd.DataFrame | None = None,
    ) -> PopulationProblem:
        """Join this population with the data of its subjects.

        Args:
            designs: The model's design for each subject. Their lengths may differ.
            observed: The measurements of each subject, of any number; NaN if missing.
            noise: One subject's noise model, or a list with one per subject and the same priors.
            priors: Replacements for default priors. A value fixes its parameter.
            covariates: One row per subject, in the same order. Its index names the subjects.
        """
        frame = pd.DataFrame(index=range(len(observed))) if covariates is None else covariates
        if not isinstance(frame, pd.DataFrame):
            raise InputError(f"covariates must be a pandas DataFrame; got {type(frame).__name__}.")
        if frame.index.has_duplicates:
            duplicate = frame.index[frame.index.duplicated()].tolist()[0]
            raise InputError(f"covariates has two rows for subject {duplicate!r}. Give it one.")
        data = stack_subjects(self.model, designs, observed, noise, frame.index.tolist())
        declared = {**self.model.parameters, **get_noise_parameters(data.noise)}
        selected = self._select_priors(self.hierarchy.varying_names, declared, priors or {})
        hierarchy = replace_fields(self.hierarchy, priors=selected)
        values, centers, sds = read_covariates(frame, hierarchy.columns, self.covariate_centers)
        parents, labels = read_groups(frame, [level.name for level in hierarchy.levels[1:]])
        model = replace_fields(
            self,
            hierarchy=hierarchy,
            covariate_centers=centers,
            covariate_sds=sds,
            unit_counts=tuple(map(len, labels.values())),
        )
        design = PopulationDesign(data.batches, values, parents, Labels(labels))
        priors = {**self.given_priors, **(priors or {})}
        return PopulationProblem(model, design, data.observed, data.noise, priors, data.noises)

    def _map_subjects(self, method: Any, params: Params, design: Any) -> PyTree:
        if not isinstance(design, PopulationDesign):
            raise InputError(
                f"A population's design must come from problem.build_design(designs); got a "
                f"{type(design).__name__}. For one subject, use fit_new_subject."
            )
        varying = self.hierarchy.compute_subject_parameters(params, design)
        return design.map_subjects(lambda row, own: method({**params, **own}, row), varying)

    def __call__(self, params: Params, design: Any) -> PyTree[Array]:
        return self._map_subjects(self.model, params, design)

    def compute_status(self, params: Params, design: Any) -> eqx.Enumeration | None:
        return self._map_subjects(self.model.compute_status, params, design)

    def list_warnings(self, params: Params, design: Any) -> tuple[str, ...]:
        """List the model's warnings, and the subjects at a bound, with the subjects' names."""
        varying = jax.device_get(_compute_subject_parameters(self.hierarchy, params, design))
        subjects_by_message: dict[str, list[Any]] = {}
        subjects = design.labels.by_level["subject"]
        has_warnings = type(self.model).list_warnings is not Model.list_warnings
        for index, subject in enumerate(subjects if has_warnings else ()):
            own = {**params, **{name: values[index] for name, values in varying.items()}}
            for message in self.model.list_warnings(own, design.get_subject_design(index)):
                subjects_by_message.setdefault(message, []).append(subject)
        for name, values in varying.items():
            for message, is_at_bound in self.find_bound_contacts(
                name, values, params[name]
            ).items():
                subjects_by_message[message] = [subjects[i] for i in np.flatnonzero(is_at_bound)]
        return tuple(f"{format_subjects(s)}: {text}" for text, s in subjects_by_message.items())

    def find_bound_contacts(self, name: str, values: Any, typical: Any) -> dict[str, np.ndarray]:
        """For each bound of a prior that rows of `values` touch, a message and the rows' mask."""
        bounds = get_support_bounds(self.hierarchy.priors[name])
        width = np.inf if any(bound is None for bound in bounds) else np.subtract(*bounds[::-1])
        contacts = {}
        for side, bound in zip(("lower", "upper"), bounds, strict=True):
            if bound is None or (np.all(np.isinf(width)) and not np.any(bound)):  # a log scale
                continue
            scale = np.maximum(np.minimum(width, np.abs(bound)), abs(np.subtract(typical, bound)))
            is_near = abs(values - np.asarray(bound)) < _CONTACT_FRACTION * scale
            if is_near.any():
                message = (
                    f"{name} is at the {side} bound of its prior, {np.ravel(bound)[0]:.4g}. Widen "
                    "the prior if a subject's value can lie beyond it."
                )
                contacts[message] = is_near.reshape(len(values), -1).any(1)
        return contacts

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        names = self.model.discontinuous_in
        levels = [level for level in self.hierarchy.levels if set(level.effects) & set(names)]
        shifts = [
            f"{n}_per_{column}" for n, column in self.hierarchy.covariate_effects if n in names
        ]
        return (*names, *shifts, *(level.effects_name for level in levels))

    @property
    def jump_remedy(self) -> str:
        return self.model.jump_remedy

    def for_priors(self, priors: Priors) -> Self:
        model = self.model.for_priors({**priors, **self.hierarchy.priors})
        return replace_fields(self, model=model)


_compute_subject_parameters = eqx.filter_jit(Hierarchy.compute_subject_parameters)


def format_subjects(subjects: Sequence[Any], level: str = "subject") -> str:
    """Name the first few of `subjects`, for a message."""
    listed = ", ".join(map(str, subjects[:_MAX_LISTED_SUBJECTS]))
    other_count = len(subjects) - _MAX_LISTED_SUBJECTS
    suffix = f" and {other_count} more" if other_count > 0 else ""
    return f"{level} {listed}{suffix}"


def _to_mapping(effects: Effects) -> dict[str, Any]:
    if isinstance(effects, Mapping):
        return dict(effects)
    return dict.fromkeys([effects] if isinstance(effects, str) else effects)

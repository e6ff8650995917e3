"""The Problem of a population: each subject's likelihood is that of a Problem of its own."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, PRNGKeyArray, PyTree

from difftumor.core.arrays import replace_fields
from difftumor.core.hierarchy_design import PopulationDesign, Stack, pad_designs, stack_designs
from difftumor.core.hierarchy_effects import Hierarchy
from difftumor.core.model import Model, Params, get_support_bounds
from difftumor.core.observations import ObservedLeaf, get_noise_models
from difftumor.core.problem import Problem
from difftumor.errors import InputError


class PopulationProblem(Problem):
    """What `HierarchicalModel.build_problem` returns.

    Each array of `observed`, and each prediction, has one row per subject. Short rows are padded:
    observations with NaN, and predictions with their last value.
    """

    hierarchy: Hierarchy
    subject_noises: Stack | None  # None if all subjects have `noise`
    subject_parameter_names: tuple[str, ...] = eqx.field(static=True)  # of the model and the noise

    def __init__(
        self,
        model: Any,
        design: PopulationDesign,
        observed: PyTree,
        noise: PyTree,
        priors: Mapping[str, Any],
        subject_noises: Stack | None,
    ) -> None:
        super().__init__(model, design, observed, noise, priors)
        self.hierarchy, self.subject_noises = model.hierarchy, subject_noises
        self.subject_parameter_names = (*model.model.parameters, *dict(self.noise_names))
        effects = [level.effects_name for level in self.hierarchy.levels]
        self.names = tuple(sorted(self.names, key=effects.__contains__))

    @property
    def subjects(self) -> tuple[Hashable, ...]:
        """The names of the subjects."""
        return self.design.labels.by_level["subject"]

    @property
    def population_names(self) -> list[str]:
        """The free parameters, without the random effects."""
        effects = [level.effects_name for level in self.hierarchy.levels]
        return [name for name in self.names if name not in effects]

    @property
    def measurement_counts(self) -> np.ndarray:
        """The number of measurements of each subject."""
        leaves = [~np.isnan(leaf) for leaf in jax.tree.leaves(self.observed)]
        return np.sum([leaf.reshape(len(leaf), -1).sum(1) for leaf in leaves], axis=0)

    def build_design(self, designs: Sequence[Any]) -> PopulationDesign:
        """Build a design for the same subjects from one design each, to predict with."""
        if len(designs) != len(self.subjects):
            raise InputError(
                f"designs has {len(designs)} entries for {len(self.subjects)} subjects."
            )
        return replace_fields(self.design, batches=stack_designs(pad_designs(designs)))

    def get_axis_labels(self, name: str) -> dict[str, list[Any]]:
        for level in self.hierarchy.levels:
            if name == level.effects_name:
                units = list(self.design.labels.by_level[level.name])
                effects = self.hierarchy.list_effect_labels(level)
                return {level.name: units, f"{level.name}_effect": effects}
        return {}

    def list_labels(self, name: str) -> list[str]:
        if axes := self.get_axis_labels(name):
            return [
                f"{name}[{unit}, {effect}]" for unit, effect in itertools.product(*axes.values())
            ]
        return super().list_labels(name)

    def has_natural_bounds(self, name: str) -> bool:
        natural = self.hierarchy.natural_bounds.get(name)
        return natural is not None and get_support_bounds(self.priors[name]) == natural

    def build_subject_problem(
        self, model: Any, design: Any, observed: PyTree, noise: Any
    ) -> Problem:
        """Build the Problem of one subject, without validation. All that varies is free in it."""
        names = (*self.subject_parameter_names, *dict(self.noise_names).values())
        priors = {**self.priors, **self.hierarchy.priors}
        priors = {name: priors[name] for name in names if name in priors}
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(Problem)}
        fields |= {"model": model, "design": design, "observed": observed, "noise": noise}
        fields |= {"priors": priors, "names": tuple(priors), "earlier": None}
        fields["fixed"] = {name: self.fixed[name] for name in names if name not in priors}
        return replace_fields(object.__new__(SubjectProblem), **fields)

    def map_subjects(
        self,
        function: Callable[..., PyTree],
        *arguments: PyTree,
        model: Model | None = None,
        design: PopulationDesign | None = None,
    ) -> PyTree:
        """Compute `function(subject_problem, *rows)` for each subject, under `vmap`.

        Args:
            arguments: Pytrees with one row per subject.
            model: The subjects' model, if `function` predicts.
        """
        noises = self.subject_noises

        def compute(subject_design: Any, observed: PyTree, noise_row: Any, *rows: PyTree) -> PyTree:
            noise = self.noise if noises is None else noises.assemble(noise_row)
            subject_model = _Unsolved(self.model.name) if model is None else model
            subject = self.build_subject_problem(subject_model, subject_design, observed, noise)
            return function(subject, *rows)

        selected: PopulationDesign = self.design if design is None else design
        return selected.map_subjects(compute, self.observed, noises and noises.rows, *arguments)

    def remove_model(self) -> PopulationProblem:
        """Return a copy that cannot predict, so that no program on it depends on the model."""
        return replace_fields(self, model=_Unsolved("The model"))

    def compute_subject_parameters(self, params: Params) -> dict[str, Array]:
        """Compute the parameters that vary, with one row per subject."""
        return self.hierarchy.compute_subject_parameters({**self.fixed, **params}, self.design)

    def pointwise_log_likelihood(self, params: Params, predicted: Any = None) -> PyTree[Array]:
        return self.map_subjects(
            lambda subject, own, row: subject.pointwise_log_likelihood({**params, **own}, row),
            self.compute_subject_parameters(params),
            self.predict(params) if predicted is None else predicted,
        )

    def simulate(self, key: PRNGKeyArray, params: Params, design: Any = None) -> PyTree[Array]:
        return self.map_subjects(
            lambda subject, own, key: subject.simulate(key, {**params, **own}),
            self.compute_subject_parameters(params),
            jax.random.split(key, len(self.design.covariates)),
            model=self.subject_model,
            design=design,
        )

    def forecast(self, key: PRNGKeyArray, params: Params, design: Any = None) -> PyTree[Array]:
        if not any(noise.is_dependent for noise in get_noise_models(self.noise).values()):
            return self.simulate(key, params, design)
        (_, stack), *other_batches = (self.design if design is None else design).batches
        if other_batches:
            raise InputError("A forecast with dependent errors needs designs of one shape.")
        return self.map_subjects(
            lambda subject, own, key, row: subject.forecast(
                key, {**params, **own}, stack.assemble(row)
            ),
            self.compute_subject_parameters(params),
            jax.random.split(key, len(self.design.covariates)),
            stack.rows,
            model=self.subject_model,
        )

    @property
    def subject_model(self) -> Model:
        """The model of one subject."""
        return vars(self.model)["model"]

    def pair_leaves(self, params: Params, predicted: Any, design: Any = None) -> list[ObservedLeaf]:
        """Pair the stacked arrays. A subject's scalars become columns, to broadcast over visits."""

        def to_column(rows: Any) -> Any:
            return rows[:, None] if np.ndim(rows) == 1 else rows

        noise, noises = self.noise, self.subject_noises
        if noises is not None:
            noise = noises.assemble(jax.tree.map(to_column, noises.rows))
        (_, stack), *other_batches = (self.design if design is None else design).batches
        stacked_design = None if other_batches else stack.assemble(stack.rows)
        problem = self.build_subject_problem(self.model, stacked_design, self.observed, noise)
        varying = jax.tree.map(to_column, self.compute_subject_parameters(params))
        return problem.pair_leaves({**params, **varying}, predicted)

    def then(self, design: Any, observed: PyTree, noise: Any = None) -> Problem:
        raise InputError(
            "A population takes all its data at once. Build its problem again with the new "
            "measurements, and pass the earlier fit to fit_mixed_effects as `start`."
        )

    def __call__(self) -> None:
        params = {name: numpyro.sample(name, self.priors[name]) for name in self.names}
        numpyro.factor("observed", self.log_likelihood(params))


def require_population(problem: Problem, caller: str) -> PopulationProblem:
    """Return `problem` if it is a population's, or else raise InputError."""
    if not isinstance(problem, PopulationProblem):
        raise InputError(
            f"{caller} needs a problem from HierarchicalModel.build_problem; got a "
            f"{type(problem).__name__}."
        )
    return problem


class SubjectProblem(Problem):
    """One subject of a population. Its `priors` give ranges only: the population is its prior."""

    def then(self, design: Any, observed: PyTree, noise: Any = None) -> Problem:
        raise InputError(
            "An update would ignore this subject's population. Call fit_new_subject again with "
            "all of the subject's measurements."
        )


class _Unsolved(Model):
    """Replaces a model whose predictions are given."""

    model_name: str = eqx.field(static=True)
    parameters = {}

    @property
    def name(self) -> str:
        return self.model_name

    def __call__(self, params: Params, design: Any) -> Array:
        return jnp.asarray(jnp.nan)

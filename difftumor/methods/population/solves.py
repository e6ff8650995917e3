"""All solves of a population's model: a few programs, whose items are single subjects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from difftumor.core.arrays import replace_fields
from difftumor.core.batching import batch_map
from difftumor.core.hierarchy_design import Stack, round_length
from difftumor.core.hierarchy_effects import Hierarchy
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.core.model import Model, Params
from difftumor.core.problem import Problem
from difftumor.core.trees import TreeLayout, sum_leaves
from difftumor.methods.particles import compute_log_prior
from difftumor.methods.population.emulation import Emulator

# Fixed sizes, so that cohorts of any size and single subjects share the compiled programs.
_PADDED_SUBJECT_COUNT = 128
_CLOSED_FORM_CHUNK, _SOLVER_CHUNK, _CHUNK_ELEMENTS = 1024, 128, 2**16
_DIFFERENCE_STEP = 1e-3  # in unit scales; far above the error of an adaptive solver
_MAX_EMULATED_VALUES, _MAX_EMULATED_COORDINATES = 256, 12
_MAX_EMULATION_VARIANCE = 0.5  # of the log likelihood: at first of each, then of all subjects


class Linearization(NamedTuple):
    """The prediction of each subject, and its Jacobian by the subject's coordinates.

    Attributes:
        is_near_mode: Marks the subjects whose residuals are small.
    """

    coordinates: Any
    predicted: PyTree
    jacobian: PyTree
    is_near_mode: Any


class _Batch(NamedTuple):
    """The subjects that have one shape of design."""

    template: Problem
    hierarchy: Hierarchy
    designs: Stack
    observed: PyTree
    noises: Stack | None

    def get_subject(self, row: Array) -> Problem:
        return replace_fields(
            self.template,
            design=self.designs.get_row(row),
            observed=jax.tree.map(lambda rows: rows[row], self.observed),
            noise=self.template.noise if self.noises is None else self.noises.get_row(row),
        )


class SubjectSolver:
    """Solves any subjects of `problem` at any coordinates.

    Attributes:
        problem: Without its model and its random effects. Its coordinates also include the model's
            parameters that all subjects share, so that they determine the prediction.
        is_emulated: Marks the subjects for which a polynomial replaces the model.
        scales: The size of a large change of each coordinate.
        solve_count: The number of solves so far.
    """

    _emulator: Emulator
    _layout: TreeLayout

    def __init__(self, problem: PopulationProblem) -> None:
        self.model: Model = problem.subject_model
        priors = {name: problem.priors[name] for name in problem.population_names}
        shared = {name: priors[name] for name in self.model.parameters if name in priors}
        hierarchy = replace_fields(problem.hierarchy, priors=shared | problem.hierarchy.priors)
        self.problem = replace_fields(
            problem.remove_model(), hierarchy=hierarchy, priors=priors, names=tuple(priors)
        )
        self.noise_names = [
            name for _, name in problem.noise_names if name in priors.keys() - hierarchy.priors
        ]
        indices = hierarchy.indices.items()
        self.scales = np.concatenate(
            [np.resize(hierarchy.get_unit_scale(n), len(i)) for n, i in indices]
        )
        self.observed, self.solve_count = jax.device_get(problem.observed), 0
        self._has_data = problem.measurement_counts > 0
        self.is_emulated = np.zeros(len(self._has_data), bool)
        self._training: list[tuple[np.ndarray, ...]] = []
        self._batches = [self._build_batch(*batch) for batch in problem.design.batches]

    @property
    def has_solver(self) -> bool:
        """Whether the model runs a numerical solver, as opposed to having a closed form."""
        return type(self.model).compute_status is not Model.compute_status

    @property
    def is_costly(self) -> bool:
        """Whether most subjects' likelihoods need a run of the numerical solver."""
        return self.has_solver and 2 * self.is_emulated.sum() < self._has_data.sum()

    @property
    def can_emulate(self) -> bool:
        """Whether the model has a solver, and few enough coordinates and predicted values."""
        value_count = sum(leaf[0].size for leaf in jax.tree.leaves(self.observed))
        coordinate_count = sum(map(len, self.problem.hierarchy.indices.values()))
        is_small = (
            value_count <= _MAX_EMULATED_VALUES and coordinate_count <= _MAX_EMULATED_COORDINATES
        )
        return self.has_solver and is_small

    def constrain(self, positions: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the log prior density and the population's parameters at each of `positions`."""
        return batch_map(_constrain, positions, self.problem, chunk=128)

    def compute_means(self, params: Params) -> tuple[np.ndarray, np.ndarray]:
        """For each row of `params`: the coordinates without effects, and the subjects' factor."""
        return batch_map(_compute_means, params, self.problem, chunk=64)

    def _build_batch(self, indices: np.ndarray, designs: Stack) -> tuple[np.ndarray, _Batch, int]:
        problem = self.problem
        rows = np.arange(round_length(len(indices), _PADDED_SUBJECT_COUNT)) % len(indices)
        observed = jax.tree.map(lambda values: values[indices[rows]], self.observed)
        first = jax.tree.map(lambda values: values[0], observed)
        template = problem.build_subject_problem(
            self.model, designs.get_row(0), first, problem.noise
        )
        noises = problem.subject_noises and problem.subject_noises.select_rows(indices[rows])
        batch = _Batch(template, problem.hierarchy, designs.select_rows(rows), observed, noises)
        size = max(np.size(leaf[0]) for leaf in jax.tree.leaves((designs.rows, observed)))
        return indices, batch, max(_CHUNK_ELEMENTS >> size.bit_length(), 1)

    def _map_items(
        self, function: Callable, subjects: np.ndarray, items: PyTree, max_chunk: int
    ) -> PyTree:
        parts, order = [], []
        for indices, batch, chunk in self._batches:
            if (selected := np.flatnonzero(np.isin(subjects, indices))).size:
                rows = jax.tree.map(lambda values, selected=selected: values[selected], items)
                rows = np.searchsorted(indices, subjects[selected]), *rows
                parts.append(batch_map(function, rows, batch, chunk=min(chunk, max_chunk)))
                order.append(selected)
        self.solve_count += len(subjects) * (function is not _score)
        inverse = np.argsort(np.concatenate(order)) if len(parts) > 1 else slice(None)
        return jax.tree.map(lambda *values: np.concatenate(values)[inverse], *parts)

    def _evaluate(
        self, params: Params, coordinates: np.ndarray, subjects: np.ndarray, predicts: bool = False
    ) -> PyTree:
        """Return the log likelihoods, and the predictions if it `predicts`, by draw and subject."""
        function = _solve_with_prediction if predicts or self.can_emulate else _solve
        chunk = _SOLVER_CHUNK if predicts or self.has_solver else _CLOSED_FORM_CHUNK
        return self._map_draws(function, chunk, params, coordinates, subjects)

    def _map_draws(
        self,
        function: Callable,
        chunk: int,
        params: Params,
        coordinates: Any,
        subjects: Any,
        *other_items: PyTree,
    ) -> PyTree:
        shape = coordinates.shape[:2]
        draws = np.arange(shape[0]).repeat(shape[1])
        noise = {name: params[name][draws % len(params[name])] for name in self.noise_names}
        items = coordinates.reshape(len(draws), -1), noise, *other_items
        results = self._map_items(function, np.tile(subjects, shape[0]), items, chunk)
        return jax.tree.map(lambda rows: rows.reshape(*shape, *rows.shape[1:]), results)

    def compute_log_likelihoods(
        self, params: Params, coordinates: np.ndarray, subjects: np.ndarray, is_exact: bool = False
    ) -> np.ndarray:
        """Compute the log likelihood of each draw of `subjects`; NaN where the solve fails.

        Args:
            params: The population's parameters: one row per draw, or one for all.
            coordinates: Shaped (draw, len(subjects), coordinate).
            is_exact: Whether to solve the emulated subjects too.
        """
        values = np.zeros(coordinates.shape[:2])
        is_emulated = self.is_emulated[subjects] & (not is_exact)
        if (mask := self._has_data[subjects] & ~is_emulated).any():
            values[:, mask] = self._evaluate(params, coordinates[:, mask], subjects[mask])[0]
        if is_emulated.any():
            selected = coordinates[:, is_emulated], subjects[is_emulated]
            predicted = self._emulator.predict(*selected)
            values[:, is_emulated] = self.score_predictions(params, *selected, predicted)
        return values

    def compute_predictions(
        self, params: Params, coordinates: np.ndarray, subjects: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Solve a model that `can_emulate`; return the log likelihoods and the flat predictions."""
        exact, predicted = self._evaluate(params, coordinates, subjects)
        self._layout = TreeLayout.build("prediction", jax.tree.map(lambda x: x[0, 0], predicted))
        values = np.concatenate(
            [x.reshape(*exact.shape, -1) for x in jax.tree.leaves(predicted)], 2
        )
        return exact, np.where(np.isfinite(values), values, 1.0)

    def score_predictions(
        self, params: Params, coordinates: np.ndarray, subjects: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Compute the log likelihoods of flat predictions."""
        predicted = self._layout.unflatten(values.reshape(-1, values.shape[2]))
        return self._map_draws(
            _score, _CLOSED_FORM_CHUNK, params, coordinates, subjects, predicted
        )[0]

    def fit_emulator(self, params: Params, coordinates: np.ndarray, is_final: bool) -> None:
        """Solve at further `coordinates`, and emulate the subjects that a polynomial fits well."""
        subjects, test = np.arange(coordinates.shape[1]), slice(len(coordinates) // 4)
        exact, values = self.compute_predictions(params, coordinates, subjects)
        self._training.insert(0, (coordinates, values, exact))
        training = list(map(np.concatenate, zip(*self._training, strict=True)))
        emulator = Emulator.fit(*(rows[test.stop :] for rows in training))
        predicted = emulator.predict(coordinates[test], subjects)
        estimates = self.score_predictions(params, coordinates[test], subjects, predicted)
        # An error counts where either likelihood is high. A failed solve there rules emulation out.
        with np.errstate(invalid="ignore"):
            deficits = np.fmax(exact[test], estimates) - np.median(exact[test], 0)
            weights = np.exp(np.fmin(deficits / 4, 0))
            errors = np.nan_to_num(np.clip(estimates - exact[test], -2, 2), nan=20)
        variances = np.nan_to_num(np.sum(weights * errors**2, 0) / weights.sum(0), nan=np.inf)
        order = np.argsort(variances)
        totals = np.cumsum(variances[order]) if is_final else variances[order]
        self.is_emulated[order] = (totals <= _MAX_EMULATION_VARIANCE) & self._has_data[order]
        self._emulator = Emulator.fit(*training)

    def linearize(
        self, params: Params, coordinates: np.ndarray
    ) -> tuple[Linearization, np.ndarray]:
        """Linearize each subject at its coordinates, and mark those for which that succeeded.

        Central differences reuse the compiled solve, and are accurate enough for a proposal.

        Args:
            params: One row of the population's parameters.
        """
        steps = np.diag(_DIFFERENCE_STEP * self.scales)
        stencil = coordinates + np.vstack([0 * steps[0], steps, -steps])[:, None]
        values, predicted = self._evaluate(params, stencil, np.arange(len(coordinates)), True)

        def differentiate(rows: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                differences = np.moveaxis(np.subtract(*np.split(rows[1:], 2)), 0, -1)
            return np.nan_to_num(differences / (2 * np.diag(steps)), posinf=0, neginf=0)

        # A value that is not finite at a missing measurement would make the derivatives NaN.
        central = jax.tree.map(lambda x: np.where(np.isfinite(x[0]), x[0], 1.0), predicted)
        jacobian, is_near_mode = (
            jax.tree.map(differentiate, predicted),
            np.zeros(len(values[0]), bool),
        )
        return Linearization(coordinates, central, jacobian, is_near_mode), np.isfinite(values[0])


def _constrain(position: Array, problem: PopulationProblem) -> tuple[Array, Params]:
    return compute_log_prior(position, problem), problem.constrain(position)


def _compute_means(params: Params, problem: PopulationProblem) -> tuple[Array, Array]:
    hierarchy, params = problem.hierarchy, {**problem.fixed, **params}
    factor = hierarchy.compute_factor(hierarchy.levels[0], params)
    return hierarchy.compute_means(params, problem.design.covariates), factor


def _score(item: tuple[Array, Array, Params, PyTree], batch: _Batch) -> tuple[Array]:
    row, coordinates, noise_params, predicted = item
    params = {**noise_params, **batch.hierarchy.constrain(coordinates)}
    return (sum_leaves(batch.get_subject(row).pointwise_log_likelihood(params, predicted)),)


def _solve_with_prediction(
    item: tuple[Array, Array, Params], batch: _Batch
) -> tuple[Array, PyTree]:
    row, coordinates, noise_params = item
    predicted = batch.get_subject(row).predict(
        {**noise_params, **batch.hierarchy.constrain(coordinates)}
    )
    predicted = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), predicted)
    return *_score((*item, predicted), batch), predicted


def _solve(item: tuple[Array, Array, Params], batch: _Batch) -> tuple[Array]:
    return _solve_with_prediction(item, batch)[:1]

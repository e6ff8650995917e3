"""What every method returns."""

import html
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import PRNGKeyArray, PyTree

from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import chain_diagnostics, chain_failures, describe_bound_contact
from difftumor.core.model import Model, Params
from difftumor.core.priors import find_supported_values
from difftumor.core.problem import Problem
from difftumor.core.runtime import import_library
from difftumor.core.trees import TreeLayout, flatten_by_key, join_key, unflatten_parameters
from difftumor.errors import InputError

DEFAULT_LEVEL = 0.9
_MANY_DRAWS = 500


@dataclass(frozen=True, repr=False)
class Fit:
    """A method's answer to a Problem.

    Attributes:
        estimate: The optimum, or the mean of the draws, unless the method says otherwise. Here and
            in `draws` a parameter that is a pytree is one vector;
            `problem.unflatten` restores it.
        draws: Equally weighted draws of each parameter, shaped (chain, draw, ...); None from a
            method that gives no uncertainty.
        diagnostics: Numbers that tell how well the method did.
        failures: Why the answer should not be trusted; empty if it can be.
        is_posterior: False if the draws ignore the priors or the likelihood, as those of maximum
            likelihood and ABC do.
        code_version: A digest of the user code that the fit ran, so that `update` sees edits.
        model_warnings: The messages of `Model.list_warnings`, which `warnings` includes.
    """

    problem: Problem
    method: str
    estimate: dict[str, np.ndarray]
    draws: dict[str, np.ndarray] | None = None
    diagnostics: dict[str, float] = field(default_factory=dict)
    failures: tuple[str, ...] = ()
    log_evidence: float | None = None
    log_evidence_se: float | None = None
    is_posterior: bool = True
    code_version: str | None = None
    model_warnings: tuple[str, ...] = field(default=(), kw_only=True)
    uses_solver: ClassVar[bool] = True

    @classmethod
    def from_draws(cls, problem: Problem, method: str, draws: Params, **rest: Any) -> Self:
        """A Fit from draws shaped (chain, draw, ...), such as those of another sampler.

        Unless `failures` are given, the draws are checked by R-hat and the effective sample size.
        """
        arrays = _validate_draws(problem, draws)
        if "failures" not in rest:
            values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in arrays.values()], -1)
            given = rest.get("diagnostics", {})
            rest["diagnostics"] = given | chain_diagnostics(values, given.get("divergences", 0))
            rest["failures"] = chain_failures(rest["diagnostics"]) + tuple(
                f"some draws of {name} are outside its prior; are they still positions?"
                for name, prior in problem.priors.items()
                if not find_supported_values(prior, arrays[name]).all()
            )
        estimate = {name: values.mean((0, 1)) for name, values in arrays.items()}
        return cls(problem, method, estimate, arrays, **rest)

    @classmethod
    def from_positions(cls, problem: Problem, method: str, at: np.ndarray, **rest: Any) -> Self:
        """A Fit from positions shaped (chain, draw, dimension)."""
        flat = batch_map(problem.constrain, at.reshape(-1, at.shape[-1]))
        draws = {name: x.reshape(*at.shape[:2], *x.shape[1:]) for name, x in flat.items()}
        return cls.from_draws(problem, method, draws, **rest)

    @property
    def converged(self) -> bool:
        return not self.failures

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        """Each parameter that is piled at a bound or has an atypical optimum; `model_warnings`."""
        messages = []
        for name, values in self.samples.items():
            if self.problem.has_natural_bounds(name):
                continue
            prior, estimate = self.problem.priors[name], np.asarray(self.estimate[name])
            lower, upper = np.quantile(values, [0.025, 0.975], axis=0)
            if contacts := describe_bound_contact(name, prior, values):
                messages += contacts
            elif np.any((estimate < lower) | (estimate > upper)):
                messages += describe_bound_contact(name, prior, estimate[None]) or [
                    f"the estimate of {name} lies outside the central 95% of its draws. Report "
                    "their median instead."
                ]
        return (*messages, *self.model_warnings)

    @property
    def samples(self) -> dict[str, np.ndarray]:
        """The draws of all chains, one row each; without draws, the estimate as the only row."""
        if self.draws is None:
            return {name: np.asarray(value)[None] for name, value in self.estimate.items()}
        return {name: x.reshape(-1, *x.shape[2:]) for name, x in self.draws.items()}

    def map(self, function: Callable[..., PyTree], *shared: Any, count: int | None = None) -> Any:
        """`function(params, *shared)` for each of the `samples`, or for `count` spread among them.

        `params` is what the model receives: it holds the fixed parameters too, and pytrees.
        """
        samples = self.thin_samples(count)
        # Resampled draws repeat, and a solve can be costly.
        table = as_matrix(samples)
        _, first, inverse = np.unique(table, axis=0, return_index=True, return_inverse=True)
        distinct = {name: values[first] for name, values in samples.items()}
        fixed, layouts = self.problem.fixed, self.problem.layouts
        results = batch_map(_with_fixed, distinct, function, fixed, layouts, shared)
        return jax.tree.map(lambda values: values[inverse], results)

    def predict(
        self, design: Any = None, *, noise: bool = False, count: int | None = None, seed: int = 0
    ) -> Any:
        """One prediction per row of `samples`, for the problem's design or another.

        Args:
            noise: Whether to add measurement noise: what a new measurement could be. Errors that
                are correlated in time continue the observed residuals.
            count: The most draws to use.
        """
        problem = self.problem
        design = problem.design if design is None else design
        if not noise:
            return self.map(_predict, problem.model, design, count=count)
        problem.check_noise_applies_to(design)
        design = None if design is problem.design else design  # saves a second solve
        samples = self.thin_samples(count)
        keys = jax.random.split(jax.random.key(seed), len(next(iter(samples.values()))))
        return batch_map(_forecast, (keys, samples), problem, design)

    def summary(self, level: float = DEFAULT_LEVEL) -> pd.DataFrame:
        """Each parameter's estimate, standard deviation and equal-tailed interval."""
        names, samples, units = self.problem.names, self.samples, self.problem.units
        values = as_matrix({name: samples[name] for name in names})
        values = values if self.draws else np.full((2, values.shape[1]), np.nan)
        lower, upper = interval(values, level)
        columns = {
            "parameter": self.problem.labels,
            "estimate": np.concatenate([np.ravel(self.estimate[name]) for name in names]),
            "sd": values.std(0, ddof=1),
            "lower": lower,
            "upper": upper,
            "unit": [units[name] for name in names for _ in range(np.size(self.estimate[name]))],
        }
        return pd.DataFrame(columns)

    def to_arviz(self) -> xr.DataTree:
        """The draws and the data, in the layout of ArviZ.

        `observed` is the newest data set; earlier ones are `observed_1`, `observed_2` and so on.
        The leaves of a pytree are named like `observed.volume`.
        """
        if self.draws is None:
            raise InputError(f"This fit by {self.method} has no draws for ArviZ to show.")
        datasets = self.problem.datasets
        names = [*(f"observed_{number}" for number in range(1, len(datasets))), "observed"]
        observed = {
            join_key(name, key): np.atleast_1d(values)
            for name, dataset in zip(names, datasets, strict=True)
            for key, values in flatten_by_key(dataset.observed)[0].items()
        }
        groups = {"posterior": self.draws, "observed_data": observed}
        axes = {name: self.problem.get_axis_labels(name) for name in self.draws}
        dims = {name: list(labels) for name, labels in axes.items() if labels}
        coords = {axis: values for labels in axes.values() for axis, values in labels.items()}
        tree = import_library("arviz_base").from_dict(groups, dims=dims, coords=coords)
        tree["posterior"].attrs |= {"model": self.problem.model.name, "method": self.method}
        return tree

    def __repr__(self) -> str:
        table = self.summary().to_string(index=False, max_rows=40, float_format="{:.4g}".format)
        return "\n".join([*self._format_header(), table, self._format_footer()])

    def _repr_html_(self) -> str:
        table = self.summary().to_html(index=False, max_rows=40, float_format="{:.4g}".format)
        heading = "".join(f"<p><b>{html.escape(line)}</b></p>" for line in self._format_header())
        return f"{heading}{table}<p>{html.escape(self._format_footer())}</p>"

    def _format_header(self) -> list[str]:
        failures = [f"NOT CONVERGED: {failure}" for failure in self.failures]
        failures += [f"WARNING: {message}" for message in self.warnings]
        return [*failures, f"{self.problem.model.name} by {self.method}, with 90% intervals"]

    def _format_footer(self) -> str:
        parts = [f"{name} {value:.5g}" for name, value in self.diagnostics.items()]
        if self.log_evidence is not None:
            parts.insert(0, f"log evidence {self.log_evidence:.3f} ± {self.log_evidence_se:.3f}")
        return ", ".join(parts)

    def thin_samples(self, count: int | None) -> dict[str, np.ndarray]:
        """At most `count` of the `samples`, evenly spaced."""
        samples = self.samples
        available = len(next(iter(samples.values())))
        rows = np.linspace(0, available, min(count or available, available), endpoint=False)
        return {name: values[rows.astype(int)] for name, values in samples.items()}


def as_matrix(samples: Params) -> np.ndarray:
    """One row per draw, with the numbers of all parameters side by side."""
    return np.hstack([values.reshape(len(values), -1) for values in samples.values()])


def check_level(level: float) -> None:
    """Refuse an interval level that is no probability."""
    if not 0 < level < 1:
        raise InputError(f"The interval level must lie between 0 and 1, such as 0.9; not {level}.")


def interval(draws: np.ndarray, level: float = DEFAULT_LEVEL) -> np.ndarray:
    """The ends of the equal-tailed interval over the first axis."""
    check_level(level)
    # NumPy's usual rule covers only level × (n − 1) / (n + 1), which shows where draws are few.
    rule = "weibull" if len(draws) < _MANY_DRAWS else "linear"
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method=rule)


def _validate_draws(problem: Problem, draws: Params) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(draws.get(name, ())) for name in problem.names}
    for name, values in arrays.items():
        shape = problem.priors[name].shape()
        if values.ndim < 2 or values.shape[2:] != shape or not values.size:
            expected = ", ".join(["chain", "draw", *map(str, shape)])
            raise InputError(
                f"The draws of {name} must have shape ({expected}); got {values.shape}."
            )
    return arrays


def _with_fixed(
    params: Params, function: Callable, fixed: Params, layouts: dict[str, TreeLayout], shared: tuple
) -> PyTree:
    return function(unflatten_parameters(layouts, {**fixed, **params}), *shared)


def _predict(params: Params, model: Model, design: Any) -> PyTree:
    return model(params, design)


def _forecast(item: tuple[PRNGKeyArray, Params], problem: Problem, design: Any) -> PyTree:
    return problem.forecast(*item, design)

"""Checks of a method and of a model, for any Problem."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, PRNGKeyArray
from scipy import stats

from difftumor import progress
from difftumor.core.batching import batch_map
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.core.hierarchy_problem import PopulationProblem
from difftumor.core.model import Params
from difftumor.core.problem import Problem
from difftumor.core.runtime import import_library
from difftumor.core.trees import TreeLayout, ravel_leaves
from difftumor.errors import InputError
from difftumor.methods.entry import inference_method
from difftumor.methods.population.subjects import estimate_subject_log_likelihoods
from difftumor.methods.selection import check_comparable


@dataclass(frozen=True, repr=False)
class Calibration:
    """The outcome of simulation-based calibration.

    Attributes:
        ranks: Per data set and parameter, the share of posterior draws below the truth. A sound
            method makes each column uniform.
        table: Per parameter, the `coverage` of intervals, and the `p_value` of a
            Kolmogorov–Smirnov test that the ranks are uniform.
        unconverged: How many fits failed. They are counted in all the same.
    """

    ranks: pd.DataFrame
    table: pd.DataFrame
    unconverged: int

    def __repr__(self) -> str:
        table = self.table.to_string(index=False, max_rows=40, float_format="{:.3g}".format)
        return f"{table}\n{len(self.ranks)} simulated data sets, {self.unconverged} not converged"


@inference_method
def simulation_based_calibration(
    problem: Problem,
    method: Callable[..., Fit],
    *,
    datasets: int = 100,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Calibration:
    """Fit data simulated from the prior, and rank each truth in its posterior (Talts et al., 2018).

    Args:
        method: Called as `method(problem, seed=...)`; its fits must have draws.
    """
    check_level(level)
    if problem.earlier is not None:
        raise InputError("Calibration takes a problem with one data set, not one made by `then`.")
    truths, simulated = _from_prior(problem, datasets, seed)
    rows, unconverged = [], 0
    layout = TreeLayout.build("observed", problem.observed)
    for index, observed in enumerate(simulated):
        progress.status(f"Calibration: data set {index + 1} of {datasets}")
        fit = method(problem.observing(layout.unflatten(observed)), seed=seed + 1 + index)
        _require_draws(fit)
        samples, unconverged = fit.samples, unconverged + (not fit.converged)
        rows.append([(samples[n] < truths[n][index]).mean(0).ravel() for n in problem.names])
    ranks = pd.DataFrame([np.concatenate(row) for row in rows], columns=problem.labels)
    table = {
        "parameter": problem.labels,
        "coverage": np.mean(abs(ranks.to_numpy() - 0.5) <= level / 2, axis=0),
        "p_value": stats.ks_1samp(ranks.to_numpy(), stats.uniform.cdf).pvalue,  # pyright: ignore[reportAttributeAccessIssue]
    }
    return Calibration(ranks, pd.DataFrame(table), unconverged)


@inference_method
def prior_predictive(
    problem: Problem, *, draws: int = 1000, level: float = DEFAULT_LEVEL, seed: int = 0
) -> pd.DataFrame:
    """Each measurement beside what the prior lets it be; the columns of `posterior_predictive`."""
    return _beside_observed(problem, _from_prior(problem, draws, seed)[1], level)


def draw_from_prior(problem: Problem, count: int, seed: int = 0) -> dict[str, np.ndarray]:
    """Draws of the free parameters, one row each."""
    return batch_map(problem.sample_prior, jax.random.split(jax.random.key(seed), count))


def posterior_predictive(
    fit: Fit, *, draws: int = 1000, level: float = DEFAULT_LEVEL, seed: int = 0
) -> pd.DataFrame:
    """Each measurement beside what a repeat of it could be under the fit.

    `predicted` is the median, and `quantile` the share of repeats below the measurement: one near
    0 or 1 marks a measurement that the model does not explain.
    """
    _require_draws(fit)
    samples = fit.thin_samples(draws)
    keys = jax.random.split(jax.random.key(seed), len(samples[fit.problem.names[0]]))
    simulated = batch_map(_simulate_datasets, (keys, samples), fit.problem)
    return _beside_observed(
        fit.problem, simulated[_find_solved_rows(fit.problem, simulated)], level
    )


def leave_one_out(fit: Fit) -> Any:
    """How well the fit predicts a left-out measurement, by ArviZ (Vehtari et al., 2017)."""
    check_comparable([fit])
    return _compute_loo(fit)


def compare(fits: Sequence[Fit]) -> pd.DataFrame:
    """ArviZ's leave-one-out comparison of fits to the same data, best first, with `converged`."""
    names = [fit.problem.model.name for fit in fits]
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    check_comparable(fits)
    scores = dict(zip(names, map(_compute_loo, fits), strict=True))
    table = import_library("arviz_stats.loo.compare").compare(scores)
    return table.assign(converged=pd.Series([fit.converged for fit in fits], names))


def _compute_loo(fit: Fit) -> Any:
    _require_draws(fit)
    if isinstance(fit.problem, PopulationProblem):  # It leaves out whole subjects.
        values = estimate_subject_log_likelihoods(fit)[:, fit.problem.measurement_counts > 0]
    else:
        values = _compute_measurement_log_likelihoods(fit)
    tree = fit.to_arviz()
    by_chain = values.reshape(tree["posterior"].sizes["chain"], -1, values.shape[1])
    tree["log_likelihood"] = xr.Dataset({"observed": (("chain", "draw", "measurement"), by_chain)})
    # Resampled draws repeat, which their order does not show.
    efficiency = min(fit.diagnostics.get("min_ess", np.inf) / len(values), 1.0)
    return import_library("arviz_stats.loo.loo").loo(tree, pointwise=True, reff=efficiency)


def _compute_measurement_log_likelihoods(fit: Fit) -> np.ndarray:
    leaves = jax.tree.leaves([dataset.observed for dataset in fit.problem.datasets])
    log_likelihoods = jax.tree.leaves(batch_map(_list_log_likelihoods, fit.samples, fit.problem))
    columns = []
    for observed, values in zip(leaves, log_likelihoods, strict=True):
        is_present = ~np.isnan(np.reshape(observed, (*values.shape[1:], -1))).any(-1)
        columns.append(values[:, is_present])
    return np.hstack(columns)


def _list_log_likelihoods(params: Params, problem: Problem) -> list[Array]:
    return [dataset.leave_one_out_log_likelihood(params) for dataset in problem.datasets]


def _require_draws(fit: Fit) -> None:
    if fit.draws is None:
        raise InputError(f"This check needs draws, and the fit by {fit.method} has none.")


def _from_prior(problem: Problem, count: int, seed: int) -> tuple[Params, np.ndarray]:
    """Parameters, and the data simulated from each; what is missing in the real data stays so."""
    truths, data = batch_map(_prior_data, jax.random.split(jax.random.key(seed), count), problem)
    rows = _find_solved_rows(problem, data)
    data = np.where(np.isnan(problem.all_observations), np.nan, data[rows])
    return {name: values[rows] for name, values in truths.items()}, data


def _find_solved_rows(problem: Problem, simulated: np.ndarray) -> np.ndarray:
    """Mark the simulations without a failed solve, and warn of the others."""
    is_solved = ~np.isnan(simulated[:, ~np.isnan(problem.all_observations)]).any(1)
    message = (
        f"{np.sum(~is_solved)} of {len(is_solved)} solves of {problem.model.name} failed (NaN)"
    )
    if not is_solved.any():
        raise InputError(f"{message}. Narrow the priors to where the model is finite.")
    if not is_solved.all():
        warnings.warn(f"{message}, and are left out.", stacklevel=2)
    return is_solved


def _prior_data(key: PRNGKeyArray, problem: Problem) -> tuple[Params, Array]:
    prior_key, noise_key = jax.random.split(key)
    params = problem.sample_prior(prior_key)
    return params, _simulate_datasets((noise_key, params), problem)


def _simulate_datasets(item: tuple[PRNGKeyArray, Params], problem: Problem) -> Array:
    """Simulate `problem.all_observations`."""
    (key, params), datasets = item, problem.datasets
    keys = jax.random.split(key, len(datasets))
    return ravel_leaves(
        [dataset.simulate(key, params) for dataset, key in zip(datasets, keys, strict=True)]
    )


def _beside_observed(problem: Problem, simulated: np.ndarray, level: float) -> pd.DataFrame:
    observed = problem.all_observations
    (present,) = np.nonzero(~np.isnan(observed))
    observed, simulated = observed[present], simulated[:, present]
    lower, upper = interval(simulated, level)
    columns = {
        "observed": observed,
        "predicted": np.median(simulated, 0),
        "lower": lower,
        "upper": upper,
        "quantile": np.mean(simulated < observed, 0) + np.mean(simulated == observed, 0) / 2,
    }
    return pd.DataFrame(columns, index=pd.Index(present, name="measurement"))

"""What the methods of approximate Bayesian computation share: summaries, distances and rounds.

A summary is a function of an array or pytree like `problem.observed`, with NaN where a value is
missing. A distance is a function of two summaries, the simulated and the observed. Both are traced
by JAX; to give one arrays of its own without compiling again, use `jax.tree_util.Partial`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, PRNGKeyArray, PyTree

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit, as_matrix
from difftumor.core.model import Params
from difftumor.core.observations import simulate_leaves
from difftumor.core.problem import Problem
from difftumor.core.trees import ravel_leaves, sum_leaves
from difftumor.errors import InputError
from difftumor.methods.particles import build_clipping_error, find_clipped_values

type Summary = Callable[[PyTree[Array]], Any]
type Distance = Callable[[Any, Any], Array]

MIN_PARTICLES = 50
SHOWN_PER_ROUND = 1000


def all_values(data: PyTree[Array]) -> PyTree[Array]:
    """The summary that keeps every measurement."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isnan(leaf), 0.0, leaf), data)


def time_moments(data: PyTree[Array]) -> tuple[Array, Array]:
    """The mean and the sample variance over the first axis; of a pytree, each as one vector."""
    mean = jax.tree.map(lambda leaf: jnp.nanmean(leaf, axis=0), data)
    variance = jax.tree.map(lambda leaf: jnp.nanvar(leaf, axis=0, ddof=1), data)
    return (mean, variance) if eqx.is_array(data) else (ravel_leaves(mean), ravel_leaves(variance))


def euclidean(simulated: PyTree[Array], observed: PyTree[Array]) -> Array:
    """The straight-line distance between two summaries."""
    return jnp.sqrt(sum_leaves(jax.tree.map(lambda x, y: (x - y) ** 2, simulated, observed)))


def bhattacharyya(simulated: tuple[Array, Array], observed: tuple[Array, Array]) -> Array:
    """The distance between normal distributions with these `time_moments`, point by point.

    A point at which the observations do not vary says nothing on this scale, and counts 0.
    """
    (mean, variance), (observed_mean, observed_variance) = simulated, observed
    # A simulation that does not vary is far from data that do, but not infinitely.
    ratio = jnp.maximum(variance / observed_variance, 1e-30)
    shift = (mean - observed_mean) ** 2 / (variance + observed_variance)
    terms = (jnp.log1p((ratio - 1) * (1 - 1 / ratio) / 4) + shift) / 4
    return jnp.where(observed_variance > 0, terms, 0.0)


class Round(NamedTuple):
    """One round of ABC.

    Attributes:
        distance: The tolerance in ABC-SMC; the particles' mean distance in ABC-BCD.
        ess: How many equally weighted particles the round's weights are worth.
        samples: Some equally weighted particles, to plot.
    """

    stage: int
    distance: float
    solves: int
    failed_solves: int
    ess: float
    samples: dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class AbcFit(Fit):
    """A Fit, and the rounds that led to it."""

    rounds: tuple[Round, ...] = ()

    def history(self) -> pd.DataFrame:
        """One row per round."""
        table = pd.DataFrame([r[:-1] for r in self.rounds], columns=list(Round._fields[:-1]))
        table.insert(0, "round", table.index + 1)
        return table


class Comparison(eqx.Module):
    """Simulates a Problem, and measures how far each simulation is from its data."""

    problem: Problem
    summary: Summary
    distance: Distance
    noise: bool
    target: Any

    def __init__(self, problem: Problem, summary: Summary, distance: Distance, noise: bool) -> None:
        if problem.earlier is not None:
            raise InputError(
                "ABC takes all data at once. Make one Problem of them, without `then`."
            )
        self.problem, self.summary, self.distance, self.noise = problem, summary, distance, noise
        observed = jax.tree.map(lambda leaf: leaf[None], problem.observed)
        self.target = jax.tree.map(lambda rows: rows[0], batch_map(_apply, observed, summary))

    def __call__(self, key: PRNGKeyArray, params: Params) -> Array:
        """The distance of one simulation, infinite if its solve fails."""
        problem = self.problem
        leaves = problem.pair_leaves(params, problem.predict(params))
        data = simulate_leaves(key, leaves) if self.noise else [leaf.predicted for leaf in leaves]
        masked, solved = [], jnp.array(True)
        for leaf, values in zip(leaves, data, strict=True):
            leaf.check_shape(jnp.shape(values))
            missing = jnp.isnan(leaf.observed)
            masked.append(jnp.where(missing, jnp.nan, values))
            solved &= jnp.all(missing | jnp.isfinite(values))
        summary = self.summary(jax.tree.structure(problem.observed).unflatten(masked))
        distance = self.distance(summary, self.target)
        return jnp.where(solved & ~jnp.isnan(distance), distance, jnp.inf)


def check_particles(particles: int) -> None:
    """Refuse a population too small to estimate its own spread."""
    if particles < MIN_PARTICLES:
        raise InputError(f"ABC needs at least {MIN_PARTICLES} particles, not {particles}.")


def require_a_solve(problem: Problem, distances: np.ndarray) -> None:
    """Refuse to go on when every weight would be zero."""
    if not np.isfinite(distances).any():
        raise InputError(
            f"{problem.model.name} gave no finite distance in {len(distances)} simulations. Check "
            "that it predicts finite values, and that the summary allows NaN for missing data."
        )


def prior_draws(problem: Problem, key: PRNGKeyArray, count: int) -> dict[str, np.ndarray]:
    """Draws of the free parameters, one row each."""
    draws = batch_map(_prior_draw, np.arange(count), key, problem)
    for name, values in draws.items():
        if find_clipped_values(as_matrix({name: values})).mean() > 0.01:
            raise build_clipping_error(name)
    return draws


def _prior_draw(index: Array, key: PRNGKeyArray, problem: Problem) -> Params:
    return problem.sample_prior(jax.random.fold_in(key, index))


def _apply(data: PyTree[Array], summary: Summary) -> Any:
    return summary(data)

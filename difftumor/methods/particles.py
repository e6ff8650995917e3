"""Weighted positions: what the samplers and the optimisers' starts have in common."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import optimize, special

from difftumor.core.arrays import are_equal
from difftumor.core.batching import batch_map
from difftumor.core.diagnostics import MIN_ESS
from difftumor.core.fit import Fit
from difftumor.core.jobs import get_code_version
from difftumor.core.model import Params
from difftumor.core.priors import find_supported_values
from difftumor.core.problem import Problem
from difftumor.core.runtime import import_library
from difftumor.errors import InputError
from difftumor.methods.failed_solves import FailedSolves

# Both are finite, since 0 × ∞ would make tempered weights NaN.
FAILED_LOG_LIKELIHOOD, IMPOSSIBLE_LOG_LIKELIHOOD = -1e30, -1e29
_COMPRESSED_LOG_LIKELIHOOD = -1e20
_MAX_FAILED_SHARE = 0.01
_MAX_CLIPPED_MASS = 0.01


class Particles(NamedTuple):
    """Positions, one row each, with their log prior density and log likelihood."""

    position: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray

    @property
    def failed(self) -> np.ndarray:
        return self.log_likelihood <= FAILED_LOG_LIKELIHOOD


def floored(log_likelihood: Array) -> Array:
    """Map NaN and −∞ to their finite codes, and keep all other values above these, in order."""
    limit = _COMPRESSED_LOG_LIKELIHOOD
    compressed = jnp.maximum(
        limit * (1 + jnp.log(log_likelihood / limit)), IMPOSSIBLE_LOG_LIKELIHOOD
    )
    values = jnp.where(log_likelihood < limit, compressed, log_likelihood)
    return jnp.where(log_likelihood < jnp.inf, values, FAILED_LOG_LIKELIHOOD)


def evaluate(problem: Problem, positions: np.ndarray) -> Particles:
    """Solve the model at each position."""
    return Particles(positions, *batch_map(_log_terms, positions, problem))


def get_likelihood_version(problem: Problem) -> str | None:
    """A digest of the user code in the problem's densities; None if there is none."""
    return get_code_version(_log_terms, np.zeros((1, problem.dimension)), problem)


def compute_gradients(problem: Problem, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log posterior density and its gradient at each position."""
    return batch_map(_compute_gradient, positions, problem, chunk=1)


class PriorSample(NamedTuple):
    """Solved draws from the prior.

    A very vague prior has mass beyond the floating-point range, where draws are clipped. These
    count as impossible, which is exact if the likelihood is negligible there.

    Attributes:
        clipped_log_evidence: What the clipped draws would add to the evidence.
        clipped_labels: The parameters that have clipped draws.
    """

    particles: Particles
    clipped_log_evidence: float
    clipped_labels: list[str]

    def check_clipping(self, log_evidence: float) -> None:
        """Raise InputError if clipped draws hold a relevant part of the posterior."""
        if self.clipped_log_evidence > log_evidence + np.log(_MAX_CLIPPED_MASS):
            raise build_clipping_error(self.clipped_labels[0])


def sample_prior(problem: Problem, key: PRNGKeyArray, count: int) -> PriorSample:
    """Draw `count` positions from the prior, and solve the model at each."""
    positions = batch_map(_prior_position, jax.random.split(key, count), problem)
    is_clipped = find_clipped_values(positions)
    labels = [problem.labels[index] for index in np.flatnonzero(is_clipped.any(0))[:1]]
    clipped_rows = is_clipped.any(1)
    if clipped_rows.all():
        raise build_clipping_error(labels[0])
    sample = evaluate(problem, np.nan_to_num(positions, posinf=30.0, neginf=-30.0))
    lost = np.logaddexp.reduce(sample.log_likelihood[clipped_rows].astype(float)) - np.log(count)
    sample.log_likelihood[clipped_rows] = IMPOSSIBLE_LOG_LIKELIHOOD
    if np.all(sample.log_likelihood <= IMPOSSIBLE_LOG_LIKELIHOOD):
        raise InputError(
            f"{problem.model.name} gave no finite likelihood at any of {count} draws from the "
            f"priors of {', '.join(problem.names)}. Check that it predicts finite values there, "
            "and that the noise model allows the data."
        )
    return PriorSample(sample, float(lost), labels)


def from_prior(problem: Problem, key: PRNGKeyArray, count: int) -> Particles:
    """The particles of `sample_prior`."""
    return sample_prior(problem, key, count).particles


def find_clipped_values(draws: np.ndarray) -> np.ndarray:
    """Mark the values that are not finite, or that repeat a column's minimum or maximum."""
    is_clipped = ~np.isfinite(draws)
    for signed in (draws, -draws):
        is_extreme = signed == np.where(is_clipped, -np.inf, signed).max(0)
        is_clipped = is_clipped | is_extreme & (is_extreme.sum(0) > 2)
    return is_clipped


def build_clipping_error(label: str) -> InputError:
    """The error for a prior whose draws leave the floating-point range."""
    return InputError(
        f"The prior of {label} cannot be sampled accurately: it has mass beyond the range or "
        "precision of floating-point numbers. Use a less extreme prior, such as a LogNormal."
    )


def get_start_positions(problem: Problem, start: Fit) -> np.ndarray:
    """Validate `start`, and return the positions of its samples that the priors allow."""
    if not isinstance(start, Fit):
        raise InputError(f"start must be a Fit; got {type(start).__name__}.")
    samples, is_allowed = start.samples, np.True_
    for name, prior in problem.priors.items():
        if name not in samples or samples[name].shape[1:] != prior.shape():
            raise InputError(
                f"start has no parameter {name} of shape {prior.shape()}. Give a fit with the "
                "free parameters of this problem."
            )
        is_inside = find_supported_values(prior, samples[name])
        is_allowed = is_allowed & is_inside.reshape(len(is_inside), -1).all(1)
        if not is_allowed.any():
            raise InputError(f"The values of {name} in start are outside its prior. Omit start.")
    return positions_of(problem, {name: samples[name][is_allowed] for name in problem.names})


def describe_non_finite_values(problem: Problem, positions: np.ndarray) -> tuple[str, ...]:
    """Name the failed solves and NaN gradients among `positions`, as causes of a failure."""
    messages = []
    failed = FailedSolves(problem).add(positions, evaluate(problem, positions).failed)
    if failed.count:
        messages.append(
            f"the solve failed (NaN) at {failed.count} of {len(positions)} points near the fit; "
            f"narrow the priors to where the model is finite{failed.describe_causes()}"
        )
    log_density, gradients = compute_gradients(problem, positions)
    if (is_invalid := ~np.isfinite(gradients[np.isfinite(log_density)]).all(0)).any():
        names = dict.fromkeys(problem.per_coordinate(str)[is_invalid])
        messages.append(
            f"the gradient in {', '.join(names)} is NaN or infinite where the prediction is "
            "finite; guard the operation, such as a power or root of 0, or use smc"
        )
    return tuple(messages)


def positions_of(problem: Problem, params: Params) -> np.ndarray:
    """The positions of parameters that have one row per draw."""
    return batch_map(_unconstrain, {name: params[name] for name in problem.names}, problem)


def parameters_at(problem: Problem, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The inverse of `positions_of`."""
    params = batch_map(problem.constrain, positions)
    return {name: params[name] for name in problem.names}


def require_earlier_draws(problem: Problem, start: Fit) -> None:
    """Refuse a fit that a sequential update cannot start from."""
    if not isinstance(start, Fit) or start.draws is None:
        raise InputError("To update a fit, it needs draws. Fit the earlier data with a sampler.")
    if not are_equal(problem.earlier, start.problem):
        raise InputError(
            "start is no fit to this problem's earlier data, priors and noise. The problem must "
            "be `start.problem.then(design, observed)`."
        )


def effective_size(log_weights: np.ndarray) -> float:
    """How many equally weighted draws these weights are worth."""
    return float(1 / np.sum(special.softmax(log_weights) ** 2))


def estimate_pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' Pareto tail (Vehtari et al., 2024)."""
    array_stats = import_library("arviz_stats.base.array").array_stats
    # ArviZ takes log likelihoods, whose negatives are its weights.
    return float(array_stats.psislw(-log_weights)[1])


def largest_power(log_weights: np.ndarray, size: float) -> float:
    """The highest power, up to 1, at which weights keep an effective `size`."""
    if effective_size(log_weights) >= size:
        return 1.0
    # On a log scale, as a sharp likelihood needs a power near 0.
    root = optimize.bisect(lambda x: effective_size(np.exp(x) * log_weights) - size, -120, 0)
    return float(np.exp(root))  # pyright: ignore[reportArgumentType, reportCallIssue]


def log_mean(log_estimates: np.ndarray) -> tuple[float, float]:
    """The log of the mean of independent estimates, and its standard error."""
    relative = special.softmax(log_estimates) * len(log_estimates)
    mean = np.logaddexp.reduce(log_estimates) - np.log(len(log_estimates))
    return float(mean), float(relative.std(ddof=1) / np.sqrt(len(relative)))


def resample(key: PRNGKeyArray, log_weights: np.ndarray, count: int) -> np.ndarray:
    """Indices of `count` equally weighted draws, by systematic resampling, in random order."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    edges = np.cumsum(special.softmax(log_weights.astype(float)))
    return rng.permutation(np.searchsorted(edges, (np.arange(count) + rng.random()) / count))


def sampling_failures(
    *, error: float, tolerance: float, ess: float, failed: FailedSolves, solves: int
) -> tuple[str, ...]:
    """What is wrong with a run that estimates the evidence."""
    checks = {
        f"the log evidence has a standard error of {error:.2g}, above {tolerance:.2g}": (
            not error <= tolerance
        ),
        f"the draws are worth {ess:.0f} independent ones, under {MIN_ESS}": not ess >= MIN_ESS,
        f"{failed.count} of {solves} solves failed; narrow the priors to where the model is "
        f"finite{failed.describe_causes()}": failed.count > _MAX_FAILED_SHARE * solves,
    }
    return tuple(message for message, wrong in checks.items() if wrong)


def compute_log_prior(position: Array, problem: Problem) -> Array:
    """The log prior density of a position; −∞ where its parameters overflow or underflow."""
    log_prior = problem.log_prior_density(position)
    return jnp.where(jnp.isfinite(log_prior), log_prior, -jnp.inf)


def _log_terms(position: Array, problem: Problem) -> tuple[Array, Array]:
    log_likelihood = problem.sum_log_likelihood(problem.constrain(position))
    return compute_log_prior(position, problem), floored(log_likelihood)


def _compute_gradient(position: Array, problem: Problem) -> tuple[Array, Array]:
    return jax.value_and_grad(problem.log_density)(position)


def _prior_position(key: PRNGKeyArray, problem: Problem) -> Array:
    return problem.unconstrain(problem.sample_prior(key))


def _unconstrain(params: Params, problem: Problem) -> Array:
    # A value that rounds to the end of its range would lie at infinity.
    return jnp.nan_to_num(problem.unconstrain(params), posinf=30.0, neginf=-30.0)

"""A posterior that is conditioned on least-squares scores, and not on all of the data.

Under correlated noise, the full likelihood takes its information from the finest detail of the
data, where a mechanistic model is least right. The scores of least squares do not. Their sampling
distribution under the full model is their likelihood (Lewis, MacEachern and Lee, 2021), so the
estimate stays that of least squares, and every error term of the model is in the intervals.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy import linalg

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit
from difftumor.core.model import Model, Params, quantiles
from difftumor.core.noise import Noise, Normal
from difftumor.core.problem import Problem
from difftumor.methods.abc import AbcFit
from difftumor.methods.abc_smc import abc_smc
from difftumor.methods.gauss_newton import compute_sensitivities, gauss_newton
from difftumor.methods.modes import factor_covariance
from difftumor.methods.newton import find_nearest_mode

_START_COUNT = 5
_PERCENTILES = np.linspace(0.005, 0.995, 100)
_NOISE_TOLERANCE = 0.01  # of log density
_SOLVER_ERROR_SD = 0.5
_KERNEL_VARIANCE = 1 / 3  # the part of the scores' unit variance that ABC's acceptance supplies


class ScoreNoise(Noise):
    """The distribution of the scores `weights` · (data − `reference`), given a prediction."""

    weights: Array
    reference: Array
    scale: Array
    degrees_of_freedom: Array

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        expected = self.weights @ (predicted - self.reference).ravel()
        return dist.StudentT(self.degrees_of_freedom, expected, self.scale, validate_args=False)


class LeastSquares(NamedTuple):
    """A MAP under independent noise, linearised in the model's free parameters, which are scalars.

    Attributes:
        weights: The inverse of each measurement's SD; 0 if it is missing.
        jacobian: Of the weighted prediction, shaped (measurement, parameter).
        covariance: Of the estimate, if the noise were independent and the priors Gaussian.
    """

    fit: Fit
    names: list[str]
    predicted: np.ndarray
    weights: np.ndarray
    jacobian: np.ndarray
    covariance: np.ndarray

    @property
    def residuals(self) -> np.ndarray:
        """The data minus the prediction, flat; 0 if missing."""
        return np.nan_to_num(np.asarray(self.fit.problem.observed) - self.predicted).ravel()

    @property
    def log_likelihoods(self) -> np.ndarray:
        """One term per measurement, up to a constant; NaN if it is missing."""
        weights = np.where(self.weights > 0, self.weights, np.nan)
        return (np.log(weights) - (weights * self.residuals) ** 2 / 2).reshape(self.predicted.shape)

    def compute_shift(self, change: np.ndarray) -> np.ndarray:
        """How far this change in the data would move the estimate."""
        return self.covariance @ self.jacobian.T @ (self.weights * np.ravel(change))


def fit_least_squares(problem: Problem, start: Fit | None = None, seed: int = 0) -> LeastSquares:
    """Run `gauss_newton` from `start`, or from the priors' medians and some of their quantiles."""
    names = [name for name in problem.names if name in problem.model.parameters]
    percentiles = {name: quantiles(prior, _PERCENTILES) for name, prior in problem.priors.items()}
    if start is None:
        # A Latin hypercube. Ranking many prior draws instead would compile the solve once more.
        rng, levels = np.random.default_rng(seed), np.linspace(10, 90, _START_COUNT - 1, dtype=int)
        draws = {name: x[None, [50, *rng.permutation(levels)]] for name, x in percentiles.items()}
        start = Fit.from_draws(problem, "starts", draws, failures=())
    starts = len(start.samples[names[0]])
    fit = gauss_newton(problem, seed=seed, start=start, starts=starts, intervals=False)
    predicted, jacobians = compute_sensitivities(problem, fit.samples)
    variance = batch_map(_compute_variance, (fit.samples, predicted), problem)[0]
    weights = np.where(np.isnan(problem.observed), 0, variance**-0.5).ravel()
    jacobian = np.column_stack([weights * jacobians[name].ravel() for name in names])
    sds = np.array([percentiles[name][84] - percentiles[name][15] for name in names]) / 2
    information = (jacobian * sds).T @ (jacobian * sds) + np.eye(len(sds))
    covariance = np.outer(sds, sds) * np.linalg.inv(information)
    return LeastSquares(fit, names, predicted[0], weights, jacobian, covariance)


class _ZeroMean(Model):
    parameters = {}

    def __call__(self, params: Params, design: Array) -> Array:
        return jnp.zeros(design.shape)


class NoiseFit(NamedTuple):
    """The mode of a noise model on standardised residuals, with the Hessian among positions."""

    problem: Problem
    estimate: dict[str, np.ndarray]
    hessian: np.ndarray
    converged: bool


def fit_correlation(problem: Problem, least_squares: LeastSquares, mask: np.ndarray) -> NoiseFit:
    """Fit the correlation in the noise of `problem` to the standardised residuals within `mask`.

    `noise_sd` is a common factor on the SDs, whose uncertainty grows with the correlation.
    """
    noise = eqx.tree_at(lambda noise: noise.noise, problem.noise, Normal(dist.LogUniform(0.5, 4.0)))
    residuals = (least_squares.weights * least_squares.residuals).reshape(mask.shape)
    problem = Problem(_ZeroMean(), mask, np.where(mask, residuals, np.nan), noise)
    initial = {
        "noise_sd": 1.0,
        "noise_space_scale": np.exp(noise.scale.loc),
        "noise_space_fraction": 0.2,
    }
    return NoiseFit(problem, *find_nearest_mode(problem, initial, _NOISE_TOLERANCE))


def build_score_problem(
    problem: Problem, least_squares: LeastSquares, noise_fit: NoiseFit, solver_error: np.ndarray
) -> Problem:
    """Reduce `problem` to the parameters of `least_squares`, with their scores as its data.

    The model's further parameters, which have normal priors with mean 0, are integrated out to
    first order. So are the noise's: the scores are Student t, with Satterthwaite's degrees of
    freedom.

    Args:
        problem: The full model. Its noise has an exponential correlation along the last axis.
        noise_fit: From `fit_correlation`.
        solver_error: The exact solution minus the computed one, by Richardson extrapolation. It
            enters with a factor Normal(1, 0.5): 1 is right for second-order convergence, and 1.5
            for first-order.
    """
    norms = np.linalg.norm(least_squares.jacobian, axis=0)
    basis = linalg.orth(least_squares.jacobian / np.where(norms > 0, norms, 1), rcond=1e-8)
    weights = np.where(least_squares.weights > 0, basis.T, 0)
    projection = weights * least_squares.weights
    weights = weights.reshape(-1, *least_squares.predicted.shape)
    errors = _predict_nuisance_effects(problem, noise_fit.estimate | least_squares.fit.estimate)
    errors = np.vstack([errors, _SOLVER_ERROR_SD * solver_error.ravel()]) @ projection.T

    # The noise's parameters at their mode, and one SD to either side along each principal axis.
    axes = factor_covariance(noise_fit.hessian)
    axes = np.zeros_like(noise_fit.hessian) if axes is None else axes
    offsets = np.concatenate([0 * axes[:1], axes.T, -axes.T])
    covariances = batch_map(
        _project_noise, offsets, noise_fit.problem, noise_fit.estimate, weights, chunk=1
    )
    above, below = np.split(np.log(np.diagonal(covariances[1:], axis1=1, axis2=2)), 2)
    relative_variance = np.sum(((above - below) / 2) ** 2, axis=0).mean()
    degrees_of_freedom = 2 / max(relative_variance, 2 / (problem.observation_count - len(weights)))
    projection = np.linalg.solve(np.linalg.cholesky(covariances[0] + errors.T @ errors), projection)

    noise = ScoreNoise(
        *map(jnp.asarray, (projection, least_squares.predicted, 1.0, max(degrees_of_freedom, 3.0)))
    )
    scores = projection @ (least_squares.residuals - solver_error.ravel())
    simple = least_squares.fit.problem
    priors = {name: (simple.priors | simple.fixed)[name] for name in simple.model.parameters}
    return Problem(simple.model, simple.design, scores, noise, priors)


def abc_on_scores(problem: Problem, **options: Any) -> AbcFit:
    """`abc_smc` on a problem from `build_score_problem`, at a tolerance that adds no variance.

    Acceptance within a tolerance acts as further noise (Wilkinson, 2013), so the simulated noise
    has that much less.
    """
    scale = jnp.asarray((1 - _KERNEL_VARIANCE) ** 0.5)
    reduced = eqx.tree_at(lambda problem: problem.noise.scale, problem, scale)
    # A ball of radius r in d dimensions has the variance r² / (d + 2).
    tolerance = (_KERNEL_VARIANCE * (problem.observation_count + 2)) ** 0.5
    return dataclasses.replace(abc_smc(reduced, tolerance=tolerance, **options), problem=problem)


def _predict_nuisance_effects(problem: Problem, estimate: Params) -> np.ndarray:
    """The change in the prediction per prior SD of each parameter that `estimate` lacks."""
    priors: dict[str, Any] = {n: problem.priors[n] for n in problem.names if n not in estimate}
    if not priors:
        return np.empty((0, np.size(problem.observed)))
    sizes = [int(np.prod(prior.shape())) for prior in priors.values()]
    steps = np.split(np.eye(1 + sum(sizes))[:, 1:], np.cumsum(sizes)[:-1], axis=1)
    rows = {
        name: np.asarray(prior.loc) + np.asarray(prior.scale) * step.reshape(-1, *prior.shape())
        for (name, prior), step in zip(priors.items(), steps, strict=True)
    }
    predicted = batch_map(_predict, rows, problem, estimate, chunk=1)
    return (predicted[1:] - predicted[0]).reshape(sum(sizes), -1)


def _predict(params: Params, problem: Problem, estimate: Params) -> Array:
    return problem.predict({**estimate, **params})


def _compute_variance(item: tuple[Params, Array], problem: Problem) -> Array:
    return problem.apply_noise(*item).variance


def _project_noise(offset: Array, problem: Problem, mode: Params, weights: Array) -> Array:
    """The covariance of the noise's weighted sums, in time linear in the number of values."""
    params = problem.constrain(problem.unconstrain(mode) + offset)
    covariance = problem.measurement(params).covariance
    (kernel,), loadings = covariance.kernels, weights * covariance.scale
    correlations = jnp.exp(-jnp.diff(kernel.coordinates[0], prepend=-jnp.inf) / kernel.scale)

    def accumulate(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        loading, correlation = inputs
        return correlation * (total + loading), jnp.sqrt(1 - correlation**2) * (total + loading)

    # The weight that each innovation of the autoregressive part has in each sum.
    inputs = jax.tree.map(
        lambda x: jnp.moveaxis(x, -1, 0), (jnp.sqrt(kernel.fraction) * loadings, correlations)
    )
    correlated = jax.lax.scan(accumulate, jnp.zeros(loadings.shape[:-1]), inputs, reverse=True)[1]
    parts = jnp.stack(
        [jnp.sqrt(1 - kernel.fraction) * loadings, jnp.moveaxis(correlated, 0, -1)], 1
    )
    parts = parts.reshape(len(weights), -1)
    return parts @ parts.T

"""Linear regression on covariates and on latent factors, of which few or none may have an effect.

y = α + Σ zₖ βₖ xₖ + ε, after eq. 7 and 8 of Das et al. (2023). A covariate has zₖ = 1. A factor
has zₖ ~ Bernoulli(θ), with θ estimated: at a fixed θ = ½, the prior would assert that half of the
factors act, and a small cohort cannot refute that (Scott and Berger, 2010).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Bool, Float
from scipy import stats

from difftumor.core.batching import batch_map
from difftumor.core.fit import Fit
from difftumor.core.model import Model, Parameter, Params
from difftumor.core.noise import Censored, Noise, Setting
from difftumor.core.problem import Problem
from difftumor.statistics.factors import Predictors
from difftumor.statistics.validation import Predictive

SIGNIFICANT_PROBABILITY = 0.9
_COLUMN_PADDING = 16
_PREDICTIVE_DRAWS = 1000


class PredictorMoments(NamedTuple):
    """The mean and variance of each standardised predictor. A missing one has 0 and 1."""

    mean: Float[ArrayLike, "subject predictor"]
    variance: Float[ArrayLike, "subject predictor"]


class FactorRegression(Model):
    """The mean of each subject's outcome, and the variance that uncertain predictors add.

    βₖ is `slab`[k] times `covariate_scale` or `factor_scale`, and a factor has zₖ = 1 where its
    `threshold` is below `inclusion_rate`, θ. `factor_sd` is a factor's SD in the population over
    its SD in the cohort. The default priors suit an outcome with mean 0 and SD 1.

    Args:
        is_covariate, is_factor: The kind of each predictor. One that is neither is padding.
    """

    is_covariate: Bool[ArrayLike, " predictor"]
    is_factor: Bool[ArrayLike, " predictor"]

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        shape, factor_count = np.shape(self.is_factor), max(np.count_nonzero(self.is_factor), 1)
        return {
            "intercept": Parameter(dist.Normal(0.0, 10.0)),
            "slab": Parameter(dist.StudentT(3.0).expand(shape)),
            "covariate_scale": Parameter(dist.LogNormal(0.0, 0.7)),
            "factor_scale": Parameter(dist.LogNormal(np.log(0.25), 0.7)),
            # About √K/2 of K factors are expected to act, and none with probability 0.3 or more.
            "inclusion_rate": Parameter(dist.Beta(0.5, np.sqrt(factor_count))),
            "threshold": Parameter(dist.Uniform(0.0, 1.0).expand(shape)),
            "factor_sd": Parameter(dist.LogNormal(np.zeros(shape), np.full(shape, 0.1))),
        }

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        return "inclusion_rate", "threshold"

    def __call__(self, params: Params, design: PredictorMoments) -> tuple[Array, Array]:
        coefficients = self.compute_coefficients(params)
        mean = params["intercept"] + jnp.dot(design.mean, coefficients)
        return mean, jnp.dot(design.variance, coefficients**2)

    def compute_coefficients(self, params: Params) -> Float[Array, " predictor"]:
        """zₖ βₖ for each predictor."""
        is_included = self.is_factor & (params["threshold"] < params["inclusion_rate"])
        scale = self.is_covariate * params["covariate_scale"] + is_included * params["factor_scale"]
        return scale * params["slab"]


class RegressionNoise(Noise):
    """Gaussian noise with variance `sd`² plus the variance that the model predicts."""

    sd: Setting

    def __call__(self, params: Params, predicted: tuple[Array, Array]) -> dist.Normal:
        mean, variance = predicted
        scale = jnp.sqrt(self.setting("sd", params) ** 2 + variance)
        return dist.Normal(mean, scale, validate_args=False)


def build_regression_problems(
    folds: Sequence[Predictors], outcome: np.ndarray, censored: np.ndarray
) -> list[Problem]:
    """One Problem per fold, all of one shape, with priors that scale with the outcome.

    Args:
        outcome: Only the values of a fold's `training` subjects enter its Problem.
        censored: Which outcomes are lower bounds.
    """
    width = _COLUMN_PADDING * -(-max(fold.mean.shape[1] for fold in folds) // _COLUMN_PADDING)
    return [_build_problem(fold, outcome, censored & fold.training, width) for fold in folds]


def _build_problem(
    fold: Predictors, outcome: np.ndarray, censored: np.ndarray, width: int
) -> Problem:
    padding = 0, width - len(fold.is_factor)
    model = FactorRegression(np.pad(~fold.is_factor, padding), np.pad(fold.is_factor, padding))
    design = PredictorMoments(*(np.pad(x, ((0, 0), padding)) for x in (fold.mean, fold.variance)))
    center, sd = outcome[fold.training].mean(), outcome[fold.training].std() or 1.0
    # A few events can always be fitted exactly, so with censoring the prior excludes small SDs.
    concentration, rate = (2.0, 2.5 * sd) if censored.any() else (0.1, 1e-3 * sd)
    noise = RegressionNoise(dist.InverseGamma(concentration, rate))
    priors: dict[str, Any] = {"intercept": dist.Normal(center, 10 * sd)}
    for name in ("covariate_scale", "factor_scale"):
        default: Any = model.parameters[name].prior
        priors[name] = dist.LogNormal(default.loc + np.log(sd), default.scale)
    log_sd_error = np.pad(fold.log_sd_error, padding, constant_values=1.0)
    priors["factor_sd"] = dist.LogNormal(np.zeros(width), log_sd_error)
    observed = np.where(fold.training, outcome, np.nan)
    limits = np.where(censored, outcome, np.inf)
    return Problem(model, design, observed, Censored(noise, upper=limits), priors)


class RegressionSummary(NamedTuple):
    """What a Fit of `FactorRegression` implies, without the padding.

    Attributes:
        effects: Draws (chain, draw, predictor) of the change in the outcome per SD: of a covariate
            in the cohort, and of a factor in the population.
        inclusion_probability: For a covariate, the probability that it would have from prior
            odds of 1, by the Savage-Dickey ratio.
        any_factor_probability: That at least one factor acts.
        predictive: Its `estimate` uses the factors only if `any_factor_probability` reaches
            `SIGNIFICANT_PROBABILITY`; otherwise it is the posterior mean given that none acts.
    """

    effects: np.ndarray
    inclusion_probability: np.ndarray
    any_factor_probability: float
    predictive: Predictive


def summarize_regression(fit: Fit) -> RegressionSummary:
    """Compute the effects and predictions of a Fit of `FactorRegression`."""
    model: Any = fit.problem.model
    design, samples = fit.problem.design, fit.samples
    coefficients = batch_map(model.compute_coefficients, samples)
    has_factor = coefficients[:, model.is_factor].any(1)
    selected = ~has_factor | (has_factor.mean() >= SIGNIFICANT_PROBABILITY)
    estimate = samples["intercept"][selected].mean() + design.mean @ coefficients[selected].mean(0)
    moments = batch_map(_predict_moments, fit.thin_samples(_PREDICTIVE_DRAWS), fit.problem)

    probability, covariates = np.mean(coefficients != 0, 0), coefficients[:, model.is_covariate]
    # A posterior can be skewed, so the normal approximation is to its half that is nearer to 0.
    tail, median = np.quantile(covariates * np.sign(covariates.mean(0)), stats.norm.cdf([-2, 0]), 0)
    posterior_density = stats.norm.pdf(0, median, (median - tail) / 2)
    prior_density = stats.t.pdf(0, 3) / samples["covariate_scale"].mean()
    probability[model.is_covariate] = prior_density / (prior_density + posterior_density)

    is_used = model.is_covariate | model.is_factor
    effects = coefficients * np.where(model.is_factor, samples["factor_sd"], 1)
    chains: Any = fit.draws
    effects = effects[:, is_used].reshape(*chains["intercept"].shape, -1)
    predictive = Predictive(estimate, *moments)
    return RegressionSummary(effects, probability[is_used], float(has_factor.mean()), predictive)


def _predict_moments(params: Params, problem: Problem) -> tuple[Array, Array]:
    uncensored = problem.noise.noise(params, problem.predict(params))
    return uncensored.loc, uncensored.scale

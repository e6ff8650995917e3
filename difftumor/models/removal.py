"""The removal model: at each step, every cell not yet found is found with some probability.

With a Poisson total of mean μ, the count at step t has mean μ q_t ∏_{s<t} (1 − q_s), and what is
never found has mean μ ∏_{s≤T} (1 − q_s). It is a well-posed form of Das et al. (2023), eq. 1-5.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float
from scipy import optimize

from difftumor.core.fit import Fit
from difftumor.core.model import Model, Parameter, Params
from difftumor.core.noise import Noise, Setting
from difftumor.core.problem import Problem

_PADDING = 64
_REMAINDER_DRAWS = 2**14
_TINY = 1e-9  # an expected count of exactly 0 would have no gradient


class Steps(NamedTuple):
    """The steps 1, 2, … to predict, and T, the last that was observed.

    The step ∞ stands for the remainder: the cells that are still not found after step T.
    """

    numbers: Float[ArrayLike, " steps"]
    last: Float[ArrayLike, ""]

    @classmethod
    def up_to(cls, last: int, length: int | None = None) -> Steps:
        return cls(np.arange(1.0, (length or last) + 1), np.asarray(float(last)))


class Removal(Model):
    """Expected counts per step, under a detection probability that changes smoothly.

    With x = (t − ½)/(T − ½), −log(1 − q_t) = −log(1 − q) x^trend exp(bend (x − 1)). `total` is μ,
    and `detection` is q, the probability at the last step. Trend = bend = 0 keeps it constant.
    """

    def __init__(self) -> None:
        """The model has no settings."""

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return {
            "total": Parameter(dist.Gamma(1.0, 1e-4), "cells", (0.0, np.inf)),
            "detection": Parameter(dist.Beta(1.0, 1.0), "per step", (0.0, 1.0)),
            "trend": Parameter(dist.Normal(1.0, 1.0)),
            "bend": Parameter(dist.Normal(0.0, 2.0)),
        }

    def __call__(self, params: Params, design: Steps) -> Float[Array, " steps"]:
        hazard = self._compute_hazard(params, design)
        counts = params["total"] * jnp.exp(hazard - hazard.cumsum()) * -jnp.expm1(-hazard) + _TINY
        return jnp.where(jnp.isinf(design.numbers), self.remainder(params, design), counts)

    def remainder(self, params: Params, design: Steps) -> Float[Array, ""]:
        """The expected number of cells that are still not found after step T."""
        is_observed = jnp.asarray(design.numbers) <= design.last
        return (
            params["total"] * jnp.exp(-self._compute_hazard(params, design).sum(where=is_observed))
            + _TINY
        )

    def _compute_hazard(self, params: Params, design: Steps) -> Array:
        x = (jnp.minimum(design.numbers, design.last) - 0.5) / (jnp.asarray(design.last) - 0.5)
        change = jnp.exp(params["trend"] * jnp.log(x) + params["bend"] * (x - 1))
        return -jnp.log1p(-params["detection"]) * change


class Overdispersed(Noise):
    """Negative binomial counts with mean m and variance (1 + `clump`) m + (`cv` m)².

    `clump` says how many cells come together, so it takes up any change of the counting unit.
    The square of `extrapolation_cv` adds to that of `cv`, for a mean that no count supports.
    """

    clump: Setting
    cv: Setting
    extrapolation_cv: Setting = 0.0

    def __call__(self, params: Params, predicted: Array) -> dist.GammaPoisson:
        variation = self.setting("cv", params) ** 2 + self.setting("extrapolation_cv", params) ** 2
        scale = self.setting("clump", params) + variation * predicted
        return dist.GammaPoisson(predicted / scale, 1 / scale, validate_args=False)


def removal_problem(counts: ArrayLike, *, constant: bool = False) -> Problem:
    """The Problem for counts at steps 1, 2, …. Its priors scale with them, so no unit matters.

    Its last measurement, which is missing, is the remainder. Unless detection is `constant`, the
    trend may change after step T. The remainder then has the distribution of greatest entropy
    for its mean, the exponential, whose CV is 1.
    """
    counts = np.asarray(counts, float)
    length = (len(counts) // _PADDING + 1) * _PADDING
    observed = np.pad(counts, (0, length - len(counts)), constant_values=np.nan)
    steps = Steps(np.append(np.arange(1, length), np.inf), np.asarray(float(len(counts))))
    noise = Overdispersed(
        clump=dist.LogNormal(np.log(counts.mean() / 100), 1.5),
        cv=dist.LogNormal(np.log(0.15), 0.8),
        extrapolation_cv=0.0 if constant else _get_extrapolation_cv,
    )
    priors = {"total": dist.Gamma(1.0, 0.5 / counts.sum())}
    fixed = {"trend": 0.0, "bend": 0.0} if constant else {}
    return Problem(Removal(), steps, observed, noise, priors | fixed)


def _get_extrapolation_cv(design: Steps) -> Array:
    return jnp.where(jnp.isinf(design.numbers), 1.0, 0.0)


def predict_remainder(fit: Fit, seed: int = 0) -> tuple[np.ndarray, float]:
    """Return draws of the last measurement of a `removal_problem`, and its probability of 0."""
    shape, rate = fit.map(_compute_remainder_parameters, fit.problem)
    rng, repeats = np.random.default_rng(seed), -(-_REMAINDER_DRAWS // len(shape))
    draws = rng.poisson(rng.gamma(shape, 1 / rate, (repeats, len(shape))))
    return draws.ravel(), float(np.exp(-shape * np.log1p(1 / rate)).mean())


def _compute_remainder_parameters(params: Params, problem: Problem) -> tuple[Array, Array]:
    distribution = problem.measurement(params)
    return distribution.concentration[-1], distribution.rate[-1]


def estimate_constant_total(counts: ArrayLike) -> float:
    """The maximum-likelihood total under constant detection; NaN unless the counts fall."""
    counts = np.asarray(counts, float)
    delays = np.arange(len(counts))
    mean_delay = counts @ delays / counts.sum()
    if mean_delay >= delays.mean() - 1e-9:
        return np.nan
    if mean_delay == 0:
        return float(counts.sum())

    def compute_score(hazard: float) -> tuple[float, float]:
        fractions = np.exp(-hazard * delays) / np.exp(-hazard * delays).sum()
        return fractions @ delays - mean_delay, (fractions @ delays) ** 2 - fractions @ delays**2

    # The score is convex and falls, so Newton's steps from 0 cannot overshoot.
    root = optimize.root_scalar(compute_score, x0=0.0, fprime=True, method="newton").root
    return float(counts.sum() / -np.expm1(-root * len(counts)))

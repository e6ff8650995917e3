"""Latent factors of many correlated features, some of them missing.

Features that correlate form a group, and each group measures one factor: x = γ + λη + δ, with
η ~ N(0, 1). As no feature loads on two factors, no rotation is left open.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

MAX_FACTORS = 100
_MIN_CORRELATION = 0.4
_MAX_Z = 4.0  # radiomic features have far outliers, and one would decide a whole prediction
_MIN_UNIQUENESS = 0.05  # or two copies of one feature would be the factor
_EXACT = 1e-8
_MAX_ITERATIONS = 200


class Scaling(NamedTuple):
    """Turns features into z-scores. A feature that did not vary becomes missing."""

    center: np.ndarray
    sd: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> Scaling:
        masked = np.ma.masked_invalid(features)
        varies = np.ma.filled(masked.max(0) > masked.min(0), False)
        sd = np.where(varies, np.ma.filled(masked.std(0), np.nan), np.nan)
        return cls(np.ma.filled(masked.mean(0), 0.0), sd)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return (features - self.center) / self.sd


@dataclass(frozen=True)
class Factors:
    """Each feature's factor, intercept γ, loading λ and variance of δ, for its z-scores."""

    group: np.ndarray
    intercept: np.ndarray
    loading: np.ndarray
    uniqueness: np.ndarray

    def compute_scores(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of each subject's factors, given the features that it has."""
        members = sparse.csr_array((np.ones(len(self.group)), (np.arange(z.shape[1]), self.group)))
        weight = ~np.isnan(z) * (self.loading / self.uniqueness)
        variance = np.reciprocal(1 + (weight * self.loading) @ members)
        return variance * ((weight * np.nan_to_num(z - self.intercept)) @ members), variance


class Predictors(NamedTuple):
    """All subjects' predictors, with scaling and factors from the `training` subjects alone.

    Attributes:
        z: The z-scores of the covariates and then of the features; NaN where missing.
        mean, variance: Of the covariates and then of the factors, shaped (subject, predictor).
        log_sd_error: The standard error of the log of each predictor's SD in the population.
    """

    training: np.ndarray
    scaling: Scaling
    z: np.ndarray
    factors: Factors | None
    mean: np.ndarray
    variance: np.ndarray
    is_factor: np.ndarray
    log_sd_error: np.ndarray


def build_predictors(
    covariates: np.ndarray, features: np.ndarray, training: np.ndarray, factor_count: int | None
) -> Predictors:
    """Standardise the columns, and reduce `features` to factors, as `fit_factors` does."""
    values, count = np.hstack([covariates, features]), covariates.shape[1]
    scaling = Scaling.fit(values[training])
    z = scaling(values)
    z[:, count:] = z[:, count:].clip(-_MAX_Z, _MAX_Z)
    # A covariate that is constant in the training subjects is uninformative, not uncertain.
    is_missing = np.isnan(z[:, :count]) & np.isfinite(scaling.sd[:count])
    mean, variance, is_latent = np.nan_to_num(z[:, :count]), 1.0 * is_missing, np.zeros(count, bool)
    factors = fit_factors(z[training, count:], factor_count) if features.shape[1] else None
    if factors:
        scores, score_variance = factors.compute_scores(z[:, count:])
        # The variance that all subjects share is confounded with the residual, which absorbs it.
        excess = np.maximum(score_variance - score_variance[training].min(0), 0)
        mean, variance = np.hstack([mean, scores]), np.hstack([variance, excess])
        is_latent = np.append(is_latent, np.bincount(factors.group) > 1)
    # The variance of the scores is their reliability. A lone column's effect is per unit, not SD.
    degrees_of_freedom = training.sum() * mean[training].var(0) ** 2 + 1
    error = np.where(is_latent, (2 * degrees_of_freedom) ** -0.5, _EXACT)
    is_factor = np.arange(mean.shape[1]) >= count
    return Predictors(training, scaling, z, factors, mean, variance, is_factor, error)


def fit_factors(z: np.ndarray, count: int | None = None) -> Factors:
    """Group z-scores (subject, feature), and estimate the loadings by expectation-maximisation.

    Args:
        count: How many factors; by default as many as keep a group's mean |correlation| above
            0.4 and above chance, up to `MAX_FACTORS`.
    """
    present, filled = ~np.isnan(z), np.nan_to_num(z)
    unit = (filled / np.maximum(np.linalg.norm(filled, axis=0), _EXACT)).astype(np.float32)
    correlation = unit.T @ unit
    group = _cluster_features(correlation, len(z), count)
    loading = np.ones(len(group))
    for members in (np.flatnonzero(group == index) for index in np.unique(group)):
        block = correlation[np.ix_(members, members)]
        loading[members] = np.where(block[abs(block).sum(0).argmax()] < 0, -0.8, 0.8)
    is_single = np.bincount(group)[group] == 1
    counts = np.maximum(present.sum(0), 1)
    intercept, uniqueness = np.zeros(len(group)), np.full(len(group), 0.36)
    for _ in range(_MAX_ITERATIONS):
        factors = Factors(
            group,
            intercept,
            np.where(is_single, 1.0, loading),
            np.where(is_single, _EXACT, uniqueness),
        )
        mean, variance = factors.compute_scores(z)
        # Rescaling the factors at every step is what makes it converge fast (Liu et al., 1998).
        size = np.sqrt(mean.var(0) + variance.mean(0))
        mean = ((mean - mean.mean(0)) / size)[:, group] * present
        variance = (variance / size**2)[:, group] * present
        mean_factor, mean_feature = mean.sum(0) / counts, filled.sum(0) / counts
        covariance = (mean * filled).sum(0) / counts - mean_factor * mean_feature
        loading = covariance / ((mean**2 + variance).sum(0) / counts - mean_factor**2 + _EXACT)
        intercept = np.where(is_single, 0.0, mean_feature - loading * mean_factor)
        explained = mean_feature**2 + loading * covariance
        uniqueness = np.maximum((filled**2).sum(0) / counts - explained, _MIN_UNIQUENESS)
        if np.all(is_single | (abs(loading - factors.loading) < 1e-3)):
            break
    return factors  # pyright: ignore[reportPossiblyUnboundVariable]


def _cluster_features(correlation: np.ndarray, subjects: int, count: int | None) -> np.ndarray:
    if len(correlation) <= (count or 1):
        return np.arange(len(correlation))
    distance = 1 - np.minimum(abs(squareform(correlation, checks=False)), 1)
    tree = hierarchy.linkage(distance, "average")
    if count is None:
        merges = np.sum(1 - tree[:, 2] >= max(_MIN_CORRELATION, 3.5 / np.sqrt(subjects)))
        count = min(len(correlation) - merges, MAX_FACTORS)
    if count == len(correlation):
        return np.arange(count)
    return hierarchy.fcluster(tree, count, "maxclust") - 1

"""Tests and intervals for means of independent samples with unequal variances."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special


class Estimate(NamedTuple):
    """A value with a t-distributed error. The error is NaN if a sample has under two values."""

    value: float
    standard_error: float
    degrees_of_freedom: float

    @classmethod
    def from_terms(cls, value: float, variances: Any, degrees_of_freedom: Any) -> Estimate:
        """For a sum of independent terms, with Satterthwaite's degrees of freedom."""
        variances = np.asarray(variances, float)
        with np.errstate(all="ignore"):
            fractions = variances / variances.sum() if variances.any() else variances + 1
            combined = 1 / (fractions**2 / degrees_of_freedom).sum()
        return cls(float(value), float(variances.sum() ** 0.5), float(combined))

    @property
    def p_value(self) -> float:
        """Two-sided, for a true value of 0; 1 where there is no test."""
        with np.errstate(all="ignore"):
            t = -abs(np.float64(self.value) / self.standard_error)
        return float(np.nan_to_num(2 * special.stdtr(self.degrees_of_freedom, t), nan=1.0))

    def get_interval(self, level: float) -> np.ndarray:
        """The value, and the lower and upper bound of its interval."""
        margin = special.stdtrit(self.degrees_of_freedom, (1 + level) / 2) * self.standard_error
        return np.array([self.value, self.value - margin, self.value + margin])


def combine_means(samples: Sequence[Any], weights: Sequence[float]) -> Estimate:
    """Welch's estimate of a weighted sum of the samples' means. NaN values are skipped."""
    means, variances, counts = np.transpose([_summarize_sample(sample) for sample in samples])
    return Estimate.from_terms(means @ weights, variances * np.square(weights), counts - 1)


def average_pairs(differences: np.ndarray) -> Estimate:
    """The mean of a matrix that compares each unit of one sample with each unit of another.

    It is a two-sample U-statistic with the jackknife's error. For `a[:, None] - b` it equals
    Welch's estimate. NaN marks a pair that cannot be compared.
    """
    pairs = np.ma.masked_invalid(differences)
    rows, columns = (np.ma.filled(pairs.mean(axis), np.nan) for axis in (1, 0))
    estimate = combine_means([rows, columns], [1, 1])
    return estimate._replace(value=estimate.value / 2)


def divide_means(numerator: Any, denominator: Any, level: float) -> np.ndarray:
    """The ratio of two means, and Fieller's bounds; NaN unless the denominator is clearly > 0."""
    (a, a_variance, _), (b, b_variance, _) = map(_summarize_sample, (numerator, denominator))
    if not b > 0:
        return np.full(3, np.nan)
    degrees_of_freedom = combine_means([numerator, denominator], [1, a / b]).degrees_of_freedom
    t = special.stdtrit(degrees_of_freedom, (1 + level) / 2)
    curvature = b**2 - t**2 * b_variance
    if not curvature > 0:
        return np.array([a / b, np.nan, np.nan])
    margin = t * np.sqrt(a**2 * b_variance + curvature * a_variance)
    return np.array([a / b, (a * b - margin) / curvature, (a * b + margin) / curvature])


def _summarize_sample(sample: Any) -> tuple[float, float, int]:
    """The mean, its variance, and the number of values."""
    values = np.asarray(sample, float)
    values = values[~np.isnan(values)]
    count = len(values)
    variance = values.var(ddof=1) / count if count > 1 else np.nan
    return values.mean() if count else np.nan, variance, count

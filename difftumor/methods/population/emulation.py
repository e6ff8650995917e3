"""Polynomials that replace a costly model while sampling; solves then correct the final weights."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

_MAX_DEGREE, _ROWS_PER_TERM = 4, 3
_RADIUS = 3.0  # in SDs per coordinate; beyond it a polynomial continues linearly
_LOG_LIKELIHOOD_SCALE = 6.0  # a training point this far below the median counts half


class Emulator(NamedTuple):
    """For each subject, a polynomial in its coordinates for each predicted value or its logarithm.

    Attributes:
        centers, whitenings: Standardize the coordinates of each subject.
        coefficients: Shaped (subject, term, value).
        is_logarithm: Shaped (subject, value).
    """

    centers: np.ndarray
    whitenings: np.ndarray
    coefficients: Any
    is_logarithm: np.ndarray
    degree: int

    @classmethod
    def fit(
        cls, coordinates: np.ndarray, values: np.ndarray, log_likelihoods: np.ndarray
    ) -> Emulator:
        """Fit by weighted least squares. All arguments are shaped (draw, subject, ...)."""
        log_likelihoods = np.where(np.isfinite(log_likelihoods), log_likelihoods, -1e12)
        deficits = np.fmax(np.median(log_likelihoods, 0) - log_likelihoods, 0)
        roots = (1 / (1 + deficits / _LOG_LIKELIHOOD_SCALE)).T[..., None]
        centers = np.median(coordinates, 0)
        offsets = (coordinates - centers).swapaxes(0, 1) * roots
        variances, axes = np.linalg.eigh(offsets.mT @ offsets / np.sum(roots**2, 1, keepdims=True))
        scales = np.sqrt(np.fmax(variances, 1e-10 * variances[:, -1:] + 1e-300))
        is_logarithm = (values > 0).all(0)
        dimension, max_terms = centers.shape[1], len(coordinates) / _ROWS_PER_TERM
        degree = max(n for n in range(_MAX_DEGREE + 1) if math.comb(dimension + n, n) <= max_terms)
        emulator = cls(centers, axes / scales[:, None], None, is_logarithm, degree)
        terms = emulator._build_terms(coordinates, np.arange(len(centers))) * roots
        gram = terms.mT @ terms + 1e-6 * np.eye(terms.shape[2])
        targets = np.log(values, where=is_logarithm, out=values.astype(float)).swapaxes(0, 1)
        return emulator._replace(coefficients=np.linalg.solve(gram, terms.mT @ (targets * roots)))

    def _build_terms(self, coordinates: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """Return the monomials, shaped (subject, draw, term)."""
        white = (coordinates - self.centers[subjects]).swapaxes(0, 1) @ self.whitenings[subjects]
        white = np.moveaxis(white, 2, 0).copy()
        bounded = white / np.fmax(np.sqrt(np.mean(white**2, 0)) / _RADIUS, 1)
        factors = [
            monomial
            for degree in range(self.degree + 1)
            for monomial in itertools.combinations_with_replacement(range(len(white)), degree)
        ]
        terms = np.ones((len(factors), *white.shape[1:]))
        rows = {monomial: row for row, monomial in enumerate(factors)}
        for row, monomial in enumerate(factors[1:], 1):
            np.multiply(terms[rows[monomial[:-1]]], bounded[monomial[-1]], out=terms[row])
        terms[1 : len(white) + 1] = white
        return np.moveaxis(terms, 0, 2)

    def predict(self, coordinates: np.ndarray, subjects: np.ndarray) -> np.ndarray:
        """Predict the values of `subjects`, shaped (draw, subject, value)."""
        values = self._build_terms(coordinates, subjects) @ self.coefficients[subjects]
        values = np.where(self.is_logarithm[subjects, None], np.exp(values.clip(max=80)), values)
        return values.swapaxes(0, 1)

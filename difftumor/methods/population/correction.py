"""A regression of the error of Laplace's method on the population's position.

It only steers the selection of draws. Their weights use the exact likelihood.
"""

from typing import Any

import numpy as np

from difftumor.methods.student import compute_moments

_MAX_POINTS = 4096
_MAX_INTERACTING_DIMENSION = 25
_RADIUS_MARGIN = 2.5  # in SDs beyond the typical radius; from there on the prediction is constant
_MAX_CONVEXITY = 0.4  # 0.5 would cancel the curvature of the log density
_LINEAR_PRIOR_SD, _QUADRATIC_PRIOR_SD = 2.0, 0.15  # of the coefficients


class Correction:
    """A quadratic in the standardized position, fitted by robust ridge regression."""

    center: np.ndarray
    whitening: np.ndarray

    def __init__(self) -> None:
        self._data: list[np.ndarray] = []
        self._coefficients: Any = None

    def predict_errors(self, positions: np.ndarray) -> Any:
        """Predict the exact log likelihood minus the approximate one."""
        if self._coefficients is None:
            return 0.0
        return self._build_features(positions) @ self._coefficients

    def _build_features(self, positions: np.ndarray) -> np.ndarray:
        white, dimension = (positions - self.center) @ self.whitening.T, len(self.center)
        radii = np.linalg.norm(white, axis=1, keepdims=True)
        white /= np.fmax(radii / (np.sqrt(dimension) + _RADIUS_MARGIN), 1)
        first, second = self._list_pairs()
        return np.hstack([np.ones_like(radii), white, white[:, first] * white[:, second]])

    def add_errors(
        self, positions: np.ndarray, errors: np.ndarray, weights: np.ndarray, variance: float
    ) -> None:
        """Refit with further draws, whose `errors` have noise of this `variance`."""
        self.center, covariance = compute_moments(positions, weights)
        covariance += np.diag(1e-8 * np.diag(covariance) + 1e-12)  # There may be few positions.
        self.whitening = np.linalg.inv(np.linalg.cholesky(covariance))
        data = [positions, errors, weights / (np.nan_to_num(variance) + 0.3) ** 2 / 3]
        pairs = zip(data, self._data, strict=False)
        self._data = [np.concatenate(pair)[:_MAX_POINTS] for pair in pairs] or data
        positions, targets, precisions = self._data
        features = self._build_features(positions)
        # Earlier draws can lie far from the newest, where a quadratic does not hold.
        squares = np.sum(((positions - self.center) @ self.whitening.T) ** 2, 1)
        precisions = precisions * (squares < (np.sqrt(len(self.center)) + _RADIUS_MARGIN) ** 2)
        penalties = np.full(features.shape[1], _QUADRATIC_PRIOR_SD**-2)
        penalties[0], penalties[1 : len(self.center) + 1] = 0, _LINEAR_PRIOR_SD**-2
        residuals = targets = np.clip(np.nan_to_num(targets - np.nanmedian(errors)), -100, 100)
        for _ in range(3):
            scale = 1.48 * np.median(abs(residuals[precisions > 0])) + 0.1
            weighted = features.T * (precisions / (1 + (residuals / scale) ** 2 / 9))
            matrix = weighted @ features + np.diag(penalties)
            self._coefficients = np.linalg.solve(matrix, weighted @ targets)
            residuals = targets - features @ self._coefficients
        self._remove_concavity()

    def _remove_concavity(self) -> None:
        """Keep the part that widens. Noise in the tails biases the errors there downward."""
        dimension, first, second = len(self.center), *self._list_pairs()
        matrix = np.zeros((dimension, dimension))
        matrix[first, second] = self._coefficients[dimension + 1 :] / 2
        eigenvalues, axes = np.linalg.eigh(matrix + matrix.T)
        matrix = (axes * eigenvalues.clip(0, _MAX_CONVEXITY)) @ axes.T
        self._coefficients[dimension + 1 :] = matrix[first, second] * np.where(
            first == second, 1, 2
        )

    def _list_pairs(self) -> tuple[Any, Any]:
        has_interactions = len(self.center) <= _MAX_INTERACTING_DIMENSION
        return (np.triu_indices if has_interactions else np.diag_indices)(len(self.center))

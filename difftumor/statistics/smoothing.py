"""Smoothing of fields on a tensor grid with P-splines (Eilers and Marx, 1996), in NumPy."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import interpolate, linalg

_STRENGTHS = np.logspace(-6, 4, 11)
_OFFSET = 1e-3  # of the largest value: the log of a field that falls to zero has no smooth shape
_SCORING_STEPS = 8


class Smooth(NamedTuple):
    """A smooth field: the exponential of a tensor spline, less an offset."""

    bases: tuple[interpolate.BSpline, ...]
    coefficients: np.ndarray
    offset: float

    def values(self, axes: Sequence[np.ndarray]) -> np.ndarray:
        """The field on a tensor grid. Past the ends of the data it stays level."""
        return np.exp(self._evaluate_logarithm(axes, None)) - self.offset

    def derivative(self, axes: Sequence[np.ndarray], along: int) -> np.ndarray:
        """The field's slope along one axis."""
        return np.exp(self._evaluate_logarithm(axes, None)) * self._evaluate_logarithm(axes, along)

    def _evaluate_logarithm(self, axes: Sequence[np.ndarray], along: int | None) -> np.ndarray:
        matrices = [
            basis(np.clip(x, basis.t[basis.k], basis.t[-basis.k - 1]), nu=int(axis == along))
            for axis, (basis, x) in enumerate(zip(self.bases, axes, strict=True))
        ]
        return along_axes(matrices, self.coefficients)


def along_axes(matrices: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """`values` with each axis multiplied by its matrix."""
    for matrix in matrices:
        values = np.tensordot(values, matrix, (0, 1))
    return values


def fill_gaps(axes: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """NaNs interpolated from their own line, along the last axis first; level past its ends."""
    values = np.array(values, float)
    for axis, x in reversed(list(enumerate(axes))):
        lines = np.moveaxis(values, axis, -1)
        known = ~np.isnan(lines)
        for index in map(tuple, np.argwhere(~known.all(-1) & (known.sum(-1) >= 2))):
            nodes = x[known[index]]
            curve = interpolate.PchipInterpolator(nodes, lines[index][known[index]])
            lines[index] = curve(np.clip(x, nodes[0], nodes[-1]))
    return values


def smooth(axes: Sequence[np.ndarray], values: np.ndarray, segments: int = 60) -> Smooth:
    """Fit a field without gaps by a gamma model with a log link.

    Each axis has at most `segments` pieces, and its own strength of smoothing, which generalised
    cross-validation chooses.
    """
    offset = max(_OFFSET * np.abs(values).max(), -3 * values.min(), 1e-300)
    lifted, splines = values + offset, [_Axis.build(x, min(segments, len(x) - 1)) for x in axes]
    working = np.log(lifted)
    shrinkage = _fit_by_cross_validation(splines, working)
    # With a log link the gamma family has equal weights, so one smoother serves every step.
    for _ in range(_SCORING_STEPS):
        modes = shrinkage * along_axes([s.modes.T for s in splines], working)
        fitted = along_axes([s.modes for s in splines], modes)
        working = fitted + np.minimum(lifted * np.exp(-fitted) - 1, 2)
    coefficients = along_axes([s.to_coefficients for s in splines], modes)  # pyright: ignore[reportPossiblyUnboundVariable]
    return Smooth(tuple(s.basis for s in splines), coefficients, offset)


class _Axis(NamedTuple):
    """A spline basis, and its orthonormal modes, which the penalty shrinks one by one."""

    basis: interpolate.BSpline
    modes: np.ndarray
    roughness: np.ndarray
    to_coefficients: np.ndarray

    @classmethod
    def build(cls, x: np.ndarray, segments: int) -> _Axis:
        knots = x[0] + (x[-1] - x[0]) / segments * np.arange(-3, segments + 4)
        identity = np.eye(segments + 3)
        basis = interpolate.BSpline(knots, identity, 3)
        design, differences = basis(x), np.diff(identity, min(3, len(x)), axis=0)
        gram = design.T @ design
        seen, vectors = linalg.eigh(gram, gram + differences.T @ differences)
        vectors, seen = vectors[:, seen > 1e-9], seen[seen > 1e-9]
        vectors = vectors / np.sqrt(seen)
        return cls(basis, design @ vectors, np.maximum(1 / seen - 1, 0), vectors)


def _fit_by_cross_validation(splines: Sequence[_Axis], values: np.ndarray) -> np.ndarray:
    """The factor on each mode."""
    modes = along_axes([s.modes.T for s in splines], values)
    outside = max(np.sum(values**2) - np.sum(modes**2), 0)

    def compute_score(shrinkage: np.ndarray) -> float:
        residual = outside + np.sum(((1 - shrinkage) * modes) ** 2)
        return residual / max(values.size - shrinkage.sum(), 1e-9) ** 2

    choices = [[1 / (1 + strength * s.roughness) for strength in _STRENGTHS] for s in splines]
    products = (functools.reduce(np.multiply.outer, c) for c in itertools.product(*choices))
    return min(products, key=compute_score)

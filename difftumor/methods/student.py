"""Mixtures of multivariate Student t, whose tails are heavier than those of most posteriors."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, PRNGKeyArray
from scipy import special

DEGREES_OF_FREEDOM = 8
_DRAWS_PER_COMPONENT_AND_AXIS = 10
_SHRINKAGE = 10  # the weight of the overall covariance in each component, in draws
_BROAD_FRACTION = 0.1
_EM_STEPS = 30


class Proposal(eqx.Module):
    """A mixture of K Student t distributions in d dimensions. With JAX arrays it can be traced.

    Attributes:
        centers: Shaped (K, d).
        factors: Lower Cholesky factors of the scale matrices: (K, d, d), or (1, d, d) for all.
        fractions: Shaped (K,), with a sum of 1.
    """

    centers: Any
    factors: Any
    fractions: Any
    degrees_of_freedom: int = eqx.field(static=True, default=DEGREES_OF_FREEDOM)

    @classmethod
    def from_moments(
        cls, center: Any, covariance: Any, degrees_of_freedom: int = DEGREES_OF_FREEDOM
    ) -> Proposal:
        """Build one component, with `covariance` as its scale matrix."""
        xp, _ = _get_libraries(center, covariance)
        factor = xp.linalg.cholesky(covariance)
        return cls(center[None], factor[None], xp.ones(1), degrees_of_freedom)

    @classmethod
    def from_curvature(
        cls, center: Any, hessian: Any, degrees_of_freedom: int = DEGREES_OF_FREEDOM
    ) -> Proposal:
        """Build one component, with the inverse of `hessian` as its scale matrix."""
        xp, _ = _get_libraries(center, hessian)
        return cls.from_moments(center, xp.linalg.inv(hessian), degrees_of_freedom)

    @classmethod
    def fit(
        cls,
        positions: np.ndarray,
        log_weights: np.ndarray | None = None,
        max_components: int = 1,
        rng: np.random.Generator | None = None,
    ) -> Proposal:
        """Fit weighted positions: by their moments, or by expectation–maximisation.

        The number of components is limited by the effective sample size too.
        """
        log_weights = np.zeros(len(positions)) if log_weights is None else log_weights
        weights = special.softmax(log_weights.astype(float))
        center, covariance = compute_moments(positions, weights)
        # The ridge keeps the factor of full rank when there are few distinct positions.
        covariance += np.diag(1e-8 * np.diag(covariance) + 1e-30)
        broad, ess = cls.from_moments(center, covariance), 1 / np.sum(weights**2)
        count = min(max_components, int(ess / _DRAWS_PER_COMPONENT_AND_AXIS / len(center)))
        if count < 2:
            return broad
        centers = np.random.default_rng(rng).choice(positions, count, False, weights)
        mixture = cls(centers, broad.factors, np.full(count, 1 / count))
        for _ in range(_EM_STEPS):
            memberships = special.softmax(mixture._compute_log_terms(positions), axis=0) * weights
            memberships, parts = memberships + 1e-300, []
            for row in memberships:
                (mean, scale), size = compute_moments(positions, row), ess * row.sum()
                shrunk = (size * scale + _SHRINKAGE * covariance) / (size + _SHRINKAGE)
                parts.append(cls.from_moments(mean, shrunk))
            mixture = cls.join(parts, memberships.sum(1))
        return cls.join([mixture, broad], [1 - _BROAD_FRACTION, _BROAD_FRACTION])

    @classmethod
    def join(cls, parts: Sequence[Proposal], fractions: Any) -> Proposal:
        """Build the mixture of `parts`, each of which has one factor per component."""
        xp, _ = _get_libraries(*(part.centers for part in parts))
        return cls(
            xp.concatenate([part.centers for part in parts]),
            xp.concatenate([part.factors for part in parts]),
            xp.concatenate([f * part.fractions for f, part in zip(fractions, parts, strict=True)]),
            parts[0].degrees_of_freedom,
        )

    def log_density(self, positions: Any) -> Any:
        """Evaluate at one position, or at each row."""
        xp, sp = _get_libraries(positions, self.centers)
        values = sp.special.logsumexp(self._compute_log_terms(xp.atleast_2d(positions)), axis=0)
        return values.reshape(positions.shape[:-1])

    def transform(self, draws: Any, component: Any = 0) -> Any:
        """Map rows of `standard_draws` to positions of one component."""
        return self.centers[component] + draws @ self.factors[component % len(self.factors)].T

    def from_unit_cube(self, points: np.ndarray) -> np.ndarray:
        """Map uniform rows of d + 2 coordinates to positions, on the host."""
        components = np.searchsorted(np.cumsum(self.fractions[:-1]), points[:, 0])
        positions = standard_draws(points[:, 1:], self.degrees_of_freedom)
        for index in np.unique(components):
            positions[components == index] = self.transform(positions[components == index], index)
        return positions

    def sample(self, key: PRNGKeyArray) -> Array:
        """Draw one position."""
        return self.sample_with_step(key)[0]

    def sample_with_step(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        """Draw a position, and return too the Gaussian step that led to it from a center."""
        component_key, normal_key = jax.random.split(key)
        index = jax.random.choice(component_key, len(self.fractions), p=self.fractions)
        dimension = self.centers.shape[1]
        normal = jax.random.normal(normal_key, (dimension + self.degrees_of_freedom,))
        step = jnp.asarray(self.factors)[index % len(self.factors)] @ normal[:dimension]
        stretch = jnp.mean(normal[dimension:] ** 2) ** -0.5
        return jnp.asarray(self.centers)[index] + stretch * step, step

    def _compute_log_terms(self, positions: Any) -> Any:
        """The log of each component's fraction times its density, shaped (K, position)."""
        (xp, sp), (count, dimension) = _get_libraries(positions, self.centers), self.centers.shape
        offsets = (positions - self.centers[:, None]).reshape(len(self.factors), -1, dimension)
        white = sp.linalg.solve_triangular(self.factors, offsets.swapaxes(1, 2), lower=True)
        squares = (white**2).sum(1).reshape(count, -1)
        log_scales = xp.log(xp.diagonal(self.factors, axis1=1, axis2=2)).sum(1)
        log_densities = log_student(squares, dimension, self.degrees_of_freedom)
        return log_densities + (xp.log(self.fractions) - log_scales)[:, None]


def compute_moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of weighted rows."""
    mean = weights @ points / weights.sum()
    return mean, (weights * (points - mean).T) @ (points - mean) / weights.sum()


def standard_draws(points: np.ndarray, degrees_of_freedom: int = DEGREES_OF_FREEDOM) -> np.ndarray:
    """A standard Student t from each uniform row, whose last coordinate sets the radial scale."""
    stretch = np.sqrt(degrees_of_freedom / special.chdtri(degrees_of_freedom, points[:, -1:]))
    return stretch * special.ndtri(points[:, :-1])


def log_student(squared: Any, dimension: Any, degrees_of_freedom: int = DEGREES_OF_FREEDOM) -> Any:
    """The log density of a standard Student t, at a squared distance from its center."""
    (xp, sp), df = _get_libraries(squared), degrees_of_freedom
    total = (df + dimension) / 2
    constant = sp.special.gammaln(total) - sp.special.gammaln(df / 2)
    return constant - dimension / 2 * xp.log(df * np.pi) - total * xp.log1p(squared / df)


def _get_libraries(*arrays: Any) -> tuple[Any, Any]:
    """NumPy arrays stay on the host, where a new shape compiles nothing."""
    is_jax = any(isinstance(array, jax.Array) for array in arrays)
    return (jnp, jax.scipy) if is_jax else (np, scipy)

"""The migration of a saved population of format 1 to a HierarchicalModel.

The file holds a normal distribution over one standardized vector. The layout and the constants
here define what that vector means, so they can never change. Unlike in later formats, a tumor's
deviations and its errors share one Student t scale.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.stats import qmc

from difftumor.core.fit import Fit
from difftumor.core.hierarchy import HierarchicalModel
from difftumor.core.model import Parameter, Params
from difftumor.models.radiotherapy import Growth, Radiotherapy
from difftumor.models.scans import ScanModel, ScanNoise, Scans

_DEGREES_OF_FREEDOM, _COVARIATE_COUNT, _DRAW_COUNT = 5, 2, 1024


def list_part_sizes(count: int) -> list[int]:
    """Return the lengths of the vector's parts, for `count` parameters."""
    return [count, count * _COVARIATE_COUNT, count, count * (count - 1) // 2, 3, _COVARIATE_COUNT]


def _split_vector(params: Params) -> list[Array]:
    sizes = list_part_sizes(len(params["deviations"]))
    return jnp.split(params["population"], np.cumsum(sizes)[:-1])


class _Format1Model(ScanModel):
    centers: Any  # With `scales`, they map a standardized parameter to its unconstrained scale.
    scales: Any

    @property
    def parameters(self) -> dict[str, Parameter]:
        count = len(self.centers)
        sizes = {"population": sum(list_part_sizes(count)), "deviations": count}
        return {name: Parameter(dist.Normal(np.zeros(size), 1.0)) for name, size in sizes.items()}

    def get_curve_parameters(self, params: Params, design: Scans) -> dict[str, Array]:
        count, (mean, effects, log_sds, links, _, _) = len(self.centers), _split_vector(params)
        rows = jnp.eye(count).at[np.tril_indices(count, -1)].set(0.5 * links)
        rows /= jnp.linalg.norm(rows, axis=1, keepdims=True)
        position = mean + 0.15 * effects.reshape(count, -1) @ design.covariates
        position += 0.5 * jnp.exp(0.6 * log_sds) * (rows @ params["deviations"])
        values = zip(
            self.curve.parameters.items(), self.centers + self.scales * position, strict=True
        )
        return {name: jnp.asarray(dist.biject_to(p.prior.support)(x)) for (name, p), x in values}


class _Format1Noise(ScanNoise):
    def compute_settings(self, params: Params) -> Sequence[Any]:
        (*_, (sd, walk_sd, offset), effects), deviations = (
            _split_vector(params),
            params["deviations"],
        )
        df = _DEGREES_OF_FREEDOM + len(deviations)
        scale = jnp.sqrt((_DEGREES_OF_FREEDOM + deviations @ deviations) / df)
        scale *= jnp.exp(0.25 * effects @ vars(self)["design"].covariates)
        sds = scale * (1e-3 + 0.05 * jnp.exp(sd)), scale * 0.015 * jnp.exp(walk_sd)
        return *sds, 0.02 + 0.3 * jnp.exp(1.5 * offset), df


def migrate_population(
    curve: Growth | Radiotherapy, scaling: np.ndarray, vector: Any, factor: Any, design: Scans
) -> Fit:
    """Build the Fit of one member of a file.

    Args:
        scaling: The center and the scale of each parameter of `curve`, one row each.
        factor: The Cholesky factor of the covariance of `vector`.
        design: Any design of one tumor.
    """
    sd = np.sqrt(_DEGREES_OF_FREEDOM / (_DEGREES_OF_FREEDOM - 2))  # of a Student t of scale 1
    model = _Format1Model(curve, *scaling.T)
    population = HierarchicalModel(
        model, {"deviations": sd}, "diagonal", degrees_of_freedom=_DEGREES_OF_FREEDOM
    )
    observed, fixed = (
        np.full(len(design.course.days), np.nan),
        {"deviations": np.zeros(len(scaling))},
    )
    problem = population.build_problem([design], [observed], _Format1Noise(0.0, 0.0, 0.0), fixed)
    draws = qmc.MultivariateNormalQMC(vector, cov_root=factor.T, rng=0).random(_DRAW_COUNT)
    return Fit(problem, "saved", {"population": np.array(vector)}, {"population": draws[None]})

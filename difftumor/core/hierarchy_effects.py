"""The map from a population's parameters to those of its subjects."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints, transforms

from difftumor.core.hierarchy_design import PopulationDesign
from difftumor.core.model import Parameter, Params
from difftumor.core.priors import build_transform, is_unbounded


class Level(NamedTuple):
    """A level, such as the subject or its cage, and the parameters that vary between its units."""

    name: str
    effects: tuple[str, ...]

    @property
    def effects_name(self) -> str:
        """The name of the parameter that holds the standardized effects, shaped (unit, effect)."""
        return f"{self.name}_effects"

    def format_sd_name(self, effect: str) -> str:
        """Return the name of the parameter that is the SD of `effect` between units."""
        return f"{effect}_between_{self.name}_sd"


class Hierarchy(eqx.Module):
    """The structure of a population.

    A subject's coordinates are its parameters on their unconstrained scales, as one vector. They
    are the typical values, plus covariate effects, plus `factor @ effects` for each level.

    Attributes:
        priors: Of the parameters among the coordinates. Their supports select the scales.
        levels: Innermost first; the first is the subject.
        covariate_effects: Pairs of a parameter and a column.
    """

    priors: dict[str, Distribution]
    levels: tuple[Level, ...] = eqx.field(static=True)
    covariate_effects: tuple[tuple[str, str], ...] = eqx.field(static=True)
    is_correlated: bool = eqx.field(static=True)
    degrees_of_freedom: float | None = eqx.field(static=True)

    @property
    def columns(self) -> list[str]:
        """The covariates, in the order of `PopulationDesign.covariates`."""
        return list(dict.fromkeys(column for _, column in self.covariate_effects))

    @property
    def varying_names(self) -> list[str]:
        """The parameters that have a random effect or a covariate effect."""
        names = [name for level in self.levels for name in level.effects]
        return list(dict.fromkeys([*names, *(name for name, _ in self.covariate_effects)]))

    @property
    def natural_bounds(self) -> dict[str, tuple[float, float | None]]:
        """The bounds that each SD and each correlation has by definition."""
        bounds: dict[str, tuple[float, float | None]] = {}
        for level in self.levels:
            bounds |= dict.fromkeys(map(level.format_sd_name, level.effects), (0, None))
            bounds |= {name: (-1, 1) for *_, name in self._list_pairs(level)}
        return bounds

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter's coordinates, in their order."""
        return {
            name: self._get_link(name).inverse_shape(self.priors[name].shape())
            for name in sorted(self.priors)
        }

    @property
    def indices(self) -> dict[str, np.ndarray]:
        """The indices of each parameter's coordinates."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        return dict(zip(self.shapes, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    def _get_link(self, name: str) -> Any:
        return dist.biject_to(self.priors[name].support)

    def get_unit_scale(self, name: str) -> Any:
        """Return the size of a large effect: 1 on a log or logit scale, else the prior's scale."""
        prior = self.priors.get(name)
        return build_transform(prior).scale if prior is not None and is_unbounded(prior) else 1.0

    def list_effect_indices(self, level: Level) -> np.ndarray:
        """Return the coordinate of each of the effects of `level`."""
        indices = self.indices
        return np.concatenate([np.zeros(0, int), *(indices[name] for name in level.effects)])

    def list_effect_labels(self, level: Level) -> list[str]:
        """Name each of the effects of `level`: `rate`, or `rate[2]`."""
        shapes = self.shapes
        return [f"{n}{list(index) or ''}" for n in level.effects for index in np.ndindex(shapes[n])]

    def unconstrain(self, params: Params) -> Float[Array, " coordinate"]:
        """Return the coordinates of one subject's parameters."""
        parts = [self._get_link(name).inv(jnp.asarray(params[name])) for name in self.shapes]
        return jnp.concatenate([jnp.ravel(part) for part in parts])

    def constrain(self, coordinates: Float[Array, " coordinate"]) -> dict[str, Array]:
        """Return the parameters at one subject's coordinates."""
        shapes = self.shapes
        return {
            name: self._get_link(name)(coordinates[index[0] : index[-1] + 1].reshape(shapes[name]))
            for name, index in self.indices.items()
        }

    def compute_means(self, params: Params, covariates: Any) -> Float[Array, "subject coordinate"]:
        """Compute each subject's coordinates without random effects."""
        means, indices = jnp.tile(self.unconstrain(params), (len(covariates), 1)), self.indices
        for name, column in self.covariate_effects:
            shifts = (
                covariates[:, self.columns.index(column), None] * params[f"{name}_per_{column}"]
            )
            means += shifts * np.isin(np.arange(means.shape[1]), indices[name])
        return means

    def compute_factor(self, level: Level, params: Params) -> Float[Array, "coordinate effect"]:
        """Compute the matrix that maps standardized effects of `level` to coordinates."""
        indices = self.list_effect_indices(level)
        identity, offset, rows = np.eye(len(indices)), 0, {}
        for name in level.effects:
            size = len(self.indices[name])
            rows[name], offset = identity[offset : offset + size], offset + size
        blocks = [np.zeros((0, len(indices)))]
        for name in level.effects:
            row, remainder = 0.0, 1.0  # The C-vine of Lewandowski et al. (2009).
            for first, second, correlation_name in self._list_pairs(level):
                if second == name:
                    correlation = params[correlation_name]
                    row += remainder * correlation * rows[first]
                    remainder *= jnp.sqrt((1 - correlation) * (1 + correlation))
            sd = jnp.reshape(params[level.format_sd_name(name)], (-1, 1))
            blocks.append(sd * (row + remainder * rows[name]))
        coordinate_count = sum(map(len, self.indices.values()))
        return jnp.zeros((coordinate_count, len(indices))).at[indices].set(jnp.vstack(blocks))

    def compute_coordinates(
        self, params: Params, design: PopulationDesign
    ) -> Float[Array, "subject coordinate"]:
        """Compute the coordinates of all subjects."""
        total = self.compute_means(params, design.covariates)
        units = np.arange(len(total))
        for level, parents in zip(self.levels, (*design.parents, None), strict=True):
            if level.effects:
                effects = jnp.asarray(params[level.effects_name])[units]
                total += jnp.sum(self.compute_factor(level, params) * effects[:, None], -1)
            units = units if parents is None else jnp.asarray(parents)[units]
        return total

    def compute_subject_parameters(
        self, params: Params, design: PopulationDesign
    ) -> dict[str, Array]:
        """Compute the parameters that vary, with one row per subject."""
        return jax.vmap(self.constrain)(self.compute_coordinates(params, design))

    def _list_pairs(self, level: Level) -> Iterator[tuple[str, str, str]]:
        """Yield each pair of correlated effects, and the name of its (partial) correlation."""
        names = [name for name in level.effects if name in self.priors and not self.shapes[name]]
        for index, second in enumerate(names if self.is_correlated else ()):
            for first in names[:index]:
                kind = "correlation" if first == names[0] else "partial_correlation"
                yield first, second, f"{first}_{second}_between_{level.name}_{kind}"

    def build_effect_prior(self, level: Level) -> Distribution:
        """Build the distribution of one unit's standardized effects, whose covariance is I."""
        count, df = len(self.list_effect_indices(level)), self.degrees_of_freedom
        if df is None:
            return dist.Normal(np.zeros(count), 1.0)
        return dist.MultivariateStudentT(df, np.zeros(count), np.sqrt(1 - 2 / df) * np.eye(count))

    def build_parameters(self, covariate_sds: Mapping[str, Any]) -> dict[str, Parameter]:
        """Declare the SDs, the correlations and the covariate effects, with default priors."""
        parameters = {}
        for level in self.levels:
            for name in level.effects:
                prior = dist.HalfNormal(np.mean(self.get_unit_scale(name)))
                parameters[level.format_sd_name(name)] = Parameter(prior, "", (0.0, np.inf))
            pairs = list(self._list_pairs(level))
            firsts = list(dict.fromkeys(first for first, _, _ in pairs))
            for first, _, name in pairs:
                # Together these make the correlation matrix uniform: LKJ(1).
                concentration = (len(firsts) + 1 - firsts.index(first)) / 2
                parameters[name] = Parameter(_build_correlation_prior(concentration), "", (-1, 1))
        for name, column in self.covariate_effects:
            scale = np.mean(self.get_unit_scale(name)) / covariate_sds.get(column, 1.0)
            parameters[f"{name}_per_{column}"] = Parameter(dist.Normal(0.0, scale))
        return parameters


def _build_correlation_prior(concentration: float) -> Distribution:
    if concentration == 1:
        return dist.Uniform(-1.0, 1.0)
    to_correlation = transforms.AffineTransform(-1.0, 2.0, constraints.unit_interval)
    return dist.TransformedDistribution(dist.Beta(concentration, concentration), to_correlation)

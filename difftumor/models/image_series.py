"""A glioma model seen through a series of images: each image is predicted from the one before.

An image shows the density only where it is high enough to detect. The cells beyond that edge pull
the front along, so each start gets a hidden margin that decays with the distance from the edge.
Masks, and images that jump from 0 to their plateau, show nothing of the front but its place: their
edge is taken as the half-way point of a smooth front.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.scipy import special, stats
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from difftumor.core.model import Model, Parameter, Params
from difftumor.core.noise import Noise, Setting
from difftumor.equations.solvers.grid import Field
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.models.glioma import Glioma, Scenario

# Per family, a typical diffusivity over the mobility, so that one prior on the width serves all.
_DIFFUSIVITY_PER_MOBILITY = {"RD": 1.0, "MD": 0.3, "PF": 0.05}
PER_INTERVAL = ("pace", "stretch")
_MAX_START = 1.2  # of the capacity; beyond it the phase field's mobility passes its bound
_FADING_RATIO = 0.2  # of the threshold; below it, not even noise is detected
_FAINTEST = 1e-5  # of full tumor: a far-off lesion is then unlikely, not impossible


class Intervals(NamedTuple):
    """The design of `ImageSeries`: one row for each stretch from a visit onward.

    Attributes:
        scenario: The brain, with `days=[1]`; rates are scaled by each duration.
        densities: The image at the start, as a field.
        depths: How far inside the visible edge a voxel lies; negative outside. In mm, slowed by
            the tissue, or for graded images in e-folds of a first guess at the hidden margin.
        durations: In days; 0 in rows that only pad.
        edge: The lowest density that the images show.
        grain: The standard deviation of their noise.
    """

    scenario: Scenario
    densities: Float[Array, "intervals cells"]
    depths: Float[Array, "intervals cells"]
    durations: Float[Array, " intervals"]
    edge: ArrayLike
    grain: ArrayLike


class IntervalGlioma(Glioma):
    """A Glioma whose steps are the same for all ordinary rates, since its fit needs a Hessian."""

    @property
    def solver(self) -> SplittingSolver:
        return dataclasses.replace(super().solver, steps_per_efold=0.0, min_steps=10.0)


class ImageSeries(Model):
    """The density at the end of each of some `Intervals`.

    Its parameters are `growth_rate` k; `front_width` √(D/k); `pace`, the logarithm of a factor on
    both D and k in each interval; `capacity`, the density of full tumor; `margin`, which stretches
    the hidden margin; for graded images `margin_level`, which scales it, and `stretch`, the
    logarithm of a further factor on `margin` in each interval; and the others of `glioma`.

    Args:
        graded: Whether the images show the slope of the front.
    """

    glioma: Glioma
    declared: tuple[tuple[str, Parameter], ...]  # a dict would keep `jit` from hashing the model
    graded: bool = eqx.field(static=True)

    def __init__(
        self, glioma: Glioma, parameters: Mapping[str, Parameter], graded: bool = True
    ) -> None:
        self.glioma, self.declared, self.graded = glioma, tuple(parameters.items()), graded

    @property
    def parameters(self) -> dict[str, Parameter]:
        return dict(self.declared)

    @property
    def name(self) -> str:
        return self.glioma.name

    @property
    def mobility_name(self) -> str:
        return "diffusivity" if self.name.startswith("RD") else "mobility"

    def rates(self, params: Params, factor: Any) -> dict[str, Any]:
        """The glioma's mobility or diffusivity and its growth rate, times `factor`."""
        growth = params["growth_rate"] * factor
        mobility = growth * params["front_width"] ** 2 / _DIFFUSIVITY_PER_MOBILITY[self.name[:2]]
        return {self.mobility_name: mobility, "growth_rate": growth}

    def __call__(self, params: Params, design: Intervals) -> Float[Array, "intervals cells"]:
        def grow(row: tuple[Field, Field, Array]) -> Field:
            density, depth, duration = row
            if self.graded:
                phi = _completed(params, design, density, depth)
                phi /= params["capacity"]
            else:
                phi = jax.nn.sigmoid(depth / params["front_width"])
            phi = design.scenario.grid.inside * jnp.minimum(phi, _MAX_START)
            scenario = eqx.tree_at(lambda scenario: scenario.start, design.scenario, phi)
            scaled = {**params, **self.rates(params, duration)}
            scaled = {name: scaled[name] for name in self.glioma.parameters}
            return params["capacity"] * _solve_interval(self.glioma, scaled, scenario)

        durations = design.durations * jnp.exp(params["pace"])
        depths = design.depths / params["margin"]
        if self.graded:
            depths /= jnp.exp(params["stretch"])[:, None]
        return lax.map(grow, (design.densities, depths, durations))


@eqx.filter_jit  # One trace serves the gradient, the density and the forecast.
def _solve_interval(glioma: Glioma, params: Params, scenario: Scenario) -> Field:
    return glioma.solve(params, scenario, lambda phi: phi)[0]


def _completed(params: Params, design: Intervals, shown: Field, depth: Field) -> Field:
    """A graded image with its hidden margin, which also replaces the speckle of noise there."""
    near = jnp.clip(depth, -50, 0.5)
    margin = params["margin_level"] * design.edge * jnp.exp(near)
    speckle = (depth < 0) & (shown < design.edge + 3 * design.grain)
    # Within the outline, a voxel of 0 had low noise, as its neighbours had high.
    missed = undetected_mean(margin, design.edge, design.grain)
    return jnp.where(speckle, margin, jnp.where(shown > 0, shown, missed))


def undetected_mean(density: Array, edge: ArrayLike, grain: ArrayLike) -> Array:
    """What a voxel would have shown on average, given that its noise left it below `edge`."""
    gap = jnp.clip((edge - density) / grain, -5, 8)
    return jnp.maximum(density - grain * stats.norm.pdf(gap) / _normal_cdf(gap), 0)


def _normal_cdf(z: Array) -> Array:
    return special.erfc(-z / 2**0.5) / 2  # `ndtr` computes both erf and erfc


class Detection(Noise):
    """A voxel is 0 unless the tumor is detected in it; then it shows its density, with noise.

    Neighbouring voxels err together. Each part of the log likelihood is therefore divided by the
    number of voxels that are worth one independent voxel (Ribatet, Cooley and Davison, 2012).

    Args:
        sharpness: How steeply the odds of detection rise with the density.
        threshold: The density that is detected half of the time. None is for images that are not
            graded: it is then half of the `capacity`, and a detected voxel shows all of that.
        sd: The noise of a detected density; None for masks, which show no density.
        fading: The power of the density with which the odds vanish, far below the threshold.
        edge: The lowest density that images show.
        correlated: The voxels that are worth one, for detection and for densities.
    """

    sharpness: Setting
    threshold: Setting | None = None
    sd: Setting | None = None
    fading: Setting = 2.0
    edge: ArrayLike = 0.0
    correlated: Any = (1.0, 1.0)

    def log_odds(self, params: Params, density: Array) -> Array:
        """Of detection. They fall without bound as the density goes to 0."""
        sharpness = self.setting("sharpness", params)
        if self.threshold is None:
            share = jnp.clip(density / params["capacity"], 0, 1)
            return sharpness * jnp.log((share + _FAINTEST) / (1 - share + _FAINTEST))

        ratio = jnp.maximum(density, 0) / self.setting("threshold", params) + _FAINTEST
        fading = jnp.log(-jnp.expm1(-ratio / _FADING_RATIO))
        return sharpness * (ratio - 1) + self.setting("fading", params) * fading

    def __call__(self, params: Params, predicted: Array) -> Voxels:
        sd = None if self.sd is None else self.setting("sd", params)
        shown = params["capacity"] if self.threshold is None else predicted
        return Voxels(self.log_odds(params, predicted), shown, sd, self.edge, self.correlated)


class Voxels(dist.Distribution):
    """What `Detection` gives: 0, or a normal density cut off below `edge`."""

    support: Any = dist.constraints.nonnegative  # pyright: ignore[reportIncompatibleMethodOverride]
    pytree_data_fields = ("log_odds", "density", "sd", "edge", "correlated")

    def __init__(
        self, log_odds: Array, density: Array, sd: Array | None, edge: Any, correlated: Any
    ) -> None:
        self.log_odds, self.density, self.sd = log_odds, density, sd
        self.edge, self.correlated = edge, correlated
        super().__init__(jnp.shape(log_odds), validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        seen = value > 0
        total = jax.nn.log_sigmoid(jnp.where(seen, 1, -1) * self.log_odds) / self.correlated[0]
        if self.sd is None:
            return total
        shown = stats.norm.logpdf(jnp.maximum(value, self.edge), self.density, self.sd)
        shown -= jnp.log(_normal_cdf(jnp.maximum((self.density - self.edge) / self.sd, -12)))
        return total + jnp.where(seen, shown, 0) / self.correlated[1]

    @property
    def shown_mean(self) -> Array:
        """Of a voxel that is detected."""
        if self.sd is None:
            return jnp.ones(self.batch_shape)
        excess = jnp.maximum((self.density - self.edge) / self.sd, -12)
        mean = self.edge + self.sd * (excess + stats.norm.pdf(excess) / _normal_cdf(excess))
        return jnp.broadcast_to(mean, self.batch_shape)

    def sample(self, key: PRNGKeyArray | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Images whose voxels are independent."""
        assert key is not None
        seen_key, shown_key = jax.random.split(key)
        seen = dist.Bernoulli(logits=self.log_odds).sample(seen_key, sample_shape)
        if self.sd is None:
            return jnp.asarray(seen, float)
        shown = dist.TruncatedNormal(self.density, self.sd, low=self.edge)
        return jnp.where(seen, shown.expand(self.batch_shape).sample(shown_key, sample_shape), 0)

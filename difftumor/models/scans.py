"""What scans measure of a tumor that follows a volume model, and a population of such tumors.

Volumes are multiples of the starting scan.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray

from difftumor.core.hierarchy import HierarchicalModel
from difftumor.core.model import Model, Parameter, Params, quantiles
from difftumor.core.noise import (
    Censored,
    DependentResiduals,
    LogStudentT,
    Noise,
    RandomWalk,
    Setting,
)
from difftumor.errors import InputError
from difftumor.models.radiotherapy import Course, Growth, Radiotherapy

DEGREES_OF_FREEDOM = 5.0  # The smallest integer at which a Student t has a finite kurtosis.
_MAX_VOLUME = 1e6
_CENSORED_POINT_COUNT = 16
_ONE_SD_LEVELS = np.array([0.158655, 0.841345])


class Scans(NamedTuple):
    """The design of a ScanModel.

    Attributes:
        limits: For each scan, the limit that it is known to lie below, or −∞. None if none is.
        covariates: Standardized.
    """

    course: Course
    limits: Any
    covariates: Any


class ScanModel(Model):
    """The relative volume of `curve` at each scan."""

    curve: Growth | Radiotherapy

    @property
    def parameters(self) -> Mapping[str, Parameter]:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.curve.parameters

    @property
    def name(self) -> str:
        return self.curve.name

    def get_curve_parameters(self, params: Params, design: Scans) -> dict[str, Array]:
        """Return the parameters of `curve`."""
        return {name: params[name] for name in self.curve.parameters}

    def __call__(self, params: Params, design: Scans) -> Array:
        volumes = self.curve(self.get_curve_parameters(params, design), design.course)
        return jnp.clip(volumes, 0, _MAX_VOLUME)


def _get_design(design: Scans) -> Any:
    return design


class ScanNoise(Noise):
    """A random walk plus white noise on log(volume + `offset`), jointly Student t.

    `sd` and `walk_sd` are fractions of the starting volume, at that volume. Their logarithms move
    by `volume_effect` per SD of log starting volume. The starting scan's white noise is part of
    every later error, because volumes are relative to it.

    With a `hold_time`, in days, a reading repeats the previous one with probability
    exp(−interval / `hold_time`), as when a reader records a lesion as unchanged.
    """

    sd: Setting
    walk_sd: Setting
    offset: Setting
    volume_effect: Setting = 0.0
    hold_time: Setting | None = None
    design: Setting = eqx.field(default_factory=lambda: _get_design)

    @property
    def is_dependent(self) -> bool:
        return True

    def compute_settings(self, params: Params) -> Sequence[Any]:
        """Return `sd`, `walk_sd`, `offset` and the degrees of freedom."""
        sd, walk_sd, offset = (self.setting(name, params) for name in ("sd", "walk_sd", "offset"))
        scale = jnp.exp(self.setting("volume_effect", params) * vars(self)["design"].covariates[0])
        return scale * sd, scale * walk_sd, offset, DEGREES_OF_FREEDOM

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        design: Any = self.design
        sd, walk_sd, offset, df = self.compute_settings(params)
        times = design.course.days - design.course.start_day
        white = LogStudentT(sd / (1 + offset), offset=offset, df=df)
        noise = RandomWalk(white, walk_sd / (1 + offset), times=times, start=-((sd / walk_sd) ** 2))
        if design.limits is not None:
            noise = Censored(noise, design.limits, point_count=_CENSORED_POINT_COUNT)
        fresh: Any = noise(params, predicted)
        if self.hold_time is None:
            return fresh
        return _HeldReadings(fresh, times, self.setting("hold_time", params))


class _HeldReadings(DependentResiduals):
    """One series in time order, whose readings are `fresh` or else copies of the previous one."""

    pytree_data_fields = ("fresh", "times", "hold_time")

    def __init__(self, fresh: DependentResiduals, times: Array, hold_time: Array) -> None:
        super().__init__(fresh.loc, fresh.covariance, fresh.df, fresh.transform)
        self.fresh, self.times, self.hold_time = fresh, times, hold_time

    def _find_last_readings(self, observed: Array) -> tuple[Array, Array]:
        """Return the time and value of the last reading before each scan, and after all."""
        times, values = jnp.append(0.0, self.times), jnp.append(1.0, observed)
        indices = jax.lax.cummax(jnp.where(jnp.isnan(values), 0, jnp.arange(len(values))))
        return times[indices], values[indices]

    def _mask_copies(self, observed: Array) -> Array:
        return jnp.where(observed == self._find_last_readings(observed)[1][:-1], jnp.nan, observed)

    def compute_log_terms(self, observed: Array) -> Array:
        fresh_values = self._mask_copies(observed)
        is_fresh, intervals = ~jnp.isnan(fresh_values), self.times
        intervals = intervals - self._find_last_readings(observed)[0][:-1]
        # Two readings at one time differ only if they are independent.
        log_hold = -jnp.where(intervals > 0, intervals, 1.0) / self.hold_time
        terms = jnp.where(is_fresh, jnp.log(-jnp.expm1(log_hold)), log_hold)
        return jnp.where(jnp.isnan(observed), 0, terms) + self.fresh.compute_log_terms(fresh_values)

    def standardize(self, observed: Array) -> tuple[Array, Array, Array]:
        return self.fresh.standardize(self._mask_copies(observed))

    def compute_leave_one_out_terms(self, observed: Array) -> Array:
        raise NotImplementedError("A copy determines its original. Leave out whole tumors.")

    def sample_conditional(self, key: PRNGKeyArray, earlier: Any, observed: Array) -> Array:
        fresh_key, hold_key = jax.random.split(key)
        fresh = self.fresh.sample_conditional(
            fresh_key, earlier.fresh, earlier._mask_copies(observed)
        )
        last_time, last_value = (x[-1] for x in earlier._find_last_readings(observed))
        intervals = jnp.diff(jnp.maximum(self.times, last_time), prepend=last_time)
        is_fresh = self.hold_time * jax.random.exponential(hold_key, fresh.shape) < intervals
        indices = jax.lax.cummax(jnp.where(is_fresh, jnp.arange(1, len(fresh) + 1), 0))
        return jnp.append(last_value, fresh)[indices]

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        keys, missing = jax.random.split(key, int(np.prod(sample_shape))), self.loc * jnp.nan
        samples = jax.vmap(lambda key: self.sample_conditional(key, self, missing))(keys)
        return samples.reshape(self.shape(sample_shape))


def build_scan_noise(time_scale: float, has_repeats: bool) -> ScanNoise:
    """Build the noise with its default priors, for tumors that change over `time_scale` days."""
    return ScanNoise(
        # Without the floors, exact data and volumes of 0 would have unbounded likelihoods.
        sd=_build_shifted_log_normal(0.05, 1.0, floor=1e-3),
        walk_sd=dist.LogNormal(np.log(0.1 / np.sqrt(time_scale)), 1.0),
        offset=_build_shifted_log_normal(0.3, 1.5, floor=0.02),
        volume_effect=dist.Normal(0.0, 0.5),
        hold_time=dist.LogNormal(np.log(time_scale), 2.0) if has_repeats else None,
    )


def build_population_model(
    curve: Growth | Radiotherapy,
    priors: Mapping[str, dist.Distribution],
    noise: ScanNoise,
    covariates: Sequence[str],
) -> HierarchicalModel:
    """Build a population in which each parameter of `curve` varies between tumors.

    Args:
        priors: Of the typical tumor. Their SDs set the scales of the priors of all effects.
        covariates: Standardized columns, which shift each parameter.
    """
    scales = {"noise_hold_time": 2.0} if noise.hold_time is not None else {}
    for name, prior in priors.items():
        if prior.shape():
            raise InputError(f"A population needs scalar parameters, and {name!r} is not one.")
        bounds = dist.biject_to(prior.support).inv(quantiles(prior, _ONE_SD_LEVELS))
        scales[name] = float(np.ptp(bounds)) / 2
    return HierarchicalModel(
        ScanModel(curve),
        {n: dist.LogNormal(np.log(0.6 * scales[n]), 0.6) for n in [*priors, *scales]},
        "diagonal",
        degrees_of_freedom=DEGREES_OF_FREEDOM,
        covariate_effects={
            n: dict.fromkeys(covariates, dist.Normal(0, 0.15 * scales[n])) for n in priors
        },
        covariate_centers=dict.fromkeys(covariates, 0.0),
    )


def _build_shifted_log_normal(median: float, log_sd: float, floor: float) -> dist.Distribution:
    shift = dist.transforms.AffineTransform(floor, 1.0, dist.constraints.positive)
    return dist.TransformedDistribution(dist.LogNormal(np.log(median), log_sd), shift)

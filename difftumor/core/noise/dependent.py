"""Noise models whose errors are correlated in time or in space."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array

from difftumor.core.model import Params
from difftumor.core.noise.base import NoiseWrapper, Setting, has_location_and_scale, split_transform
from difftumor.core.noise.kernels import Covariance, ExponentialKernel, Kernel, WalkKernel
from difftumor.core.noise.residuals import DependentResiduals
from difftumor.errors import InputError


def _get_design_times(design: Any) -> Any:
    times = design.get("times") if isinstance(design, dict) else getattr(design, "times", design)
    if not (eqx.is_array(times) or (isinstance(times, list | tuple) and np.isscalar(times[0]))):
        raise InputError(
            f"The noise needs the times of the measurements, and a {type(design).__name__} has no "
            "`times`. Pass times=lambda design: ..."
        )
    return times


def _declare_times() -> Any:
    return eqx.field(default=None, converter=lambda x: _get_design_times if x is None else x)


def _declare_fraction() -> Any:
    return eqx.field(default_factory=lambda: dist.Uniform(0.0, 1.0))


class _DependentNoise(NoiseWrapper):
    axis: int = eqx.field(default=-1, static=True, kw_only=True)

    def __check_init__(self) -> None:
        for name, upper in {"scale": np.inf, "fraction": 1.0}.items():
            value = getattr(self, name, None)
            if isinstance(value, int | float) and not (0 < value <= upper):
                raise InputError(f"{name} must lie in (0, {upper:g}]; got {value}.")

    @property
    def is_dependent(self) -> bool:
        return True

    @abc.abstractmethod
    def _build_kernel(self, params: Params, shape: tuple[int, ...]) -> Kernel: ...

    def __call__(self, params: Params, predicted: Any) -> DependentResiduals:
        inner = self.noise(params, predicted)
        if not isinstance(inner, DependentResiduals):
            base, transform = split_transform(inner)
            if not has_location_and_scale(base):
                raise InputError(
                    f"{type(self).__name__} takes Normal, StudentT, LogNormal or LogStudentT "
                    f"noise, not {type(self.noise).__name__}. Put Censored outermost."
                )
            loc, scale = (jnp.broadcast_to(x, inner.shape()) for x in (base.loc, base.scale))
            df = getattr(base, "df", None)
            df = None if df is None else jnp.broadcast_to(df, inner.shape())
            inner = DependentResiduals(loc, Covariance(scale), df, transform)
        shape = inner.shape()
        if not -len(shape) <= self.axis < len(shape):
            raise InputError(f"The noise has axis={self.axis}, but predictions of shape {shape}.")
        return inner.add_kernel(self._build_kernel(params, shape))

    def _broadcast(self, name: str, values: Any, shape: tuple[int, ...]) -> Array:
        """Broadcast `values` to `shape`; a vector lies along `axis`."""
        values, axis = jnp.asarray(values, float), self.axis % len(shape)
        aligned = values.reshape(-1, *[1] * (len(shape) - axis - 1)) if values.ndim == 1 else values
        try:
            return jnp.broadcast_to(aligned, shape)
        except ValueError:
            raise InputError(
                f"{name} of {type(self).__name__} has shape {values.shape}, which does not match "
                f"axis {self.axis} of the predictions, of shape {shape}."
            ) from None

    def _get_values(self, name: str, params: Params, shape: tuple[int, ...]) -> Array:
        return self._broadcast(name, self.setting(name, params), shape)


class CorrelatedInTime(_DependentNoise):
    """`noise` whose errors at times s and t have correlation `fraction` × exp(−|s − t| / `scale`).

    The parameters are `noise_time_scale` and `noise_time_fraction`. Time runs along `axis` of the
    observations, and may be uneven or unsorted. `times` defaults to `design.times`, or to the
    design if that is an array. Repeated times need `fraction` < 1.
    """

    parameter_prefix: ClassVar[str] = "noise_time"

    scale: Setting
    fraction: Setting = _declare_fraction()
    times: Setting | None = _declare_times()

    def _build_kernel(self, params: Params, shape: tuple[int, ...]) -> Kernel:
        times, scale, fraction = (
            self._get_values(name, params, shape) for name in ("times", "scale", "fraction")
        )
        return ExponentialKernel((times,), self.axis % len(shape), True, scale, fraction)


class CorrelatedInSpace(_DependentNoise):
    """`noise` whose errors a distance r apart have correlation `fraction` × exp(−r / `scale`).

    The parameters are `noise_space_scale` and `noise_space_fraction`. `positions` has shape (n,)
    or (n, dimensions), for the n entries along `axis` of the observations. Together with
    `CorrelatedInTime` along another axis, the two correlations multiply.
    """

    parameter_prefix: ClassVar[str] = "noise_space"

    scale: Setting
    positions: Setting
    fraction: Setting = _declare_fraction()

    def _build_kernel(self, params: Params, shape: tuple[int, ...]) -> Kernel:
        positions = self.setting("positions", params)
        columns = [positions] if positions.ndim == 1 else jnp.moveaxis(positions, -1, 0)
        coordinates = tuple(self._broadcast("positions", column, shape) for column in columns)
        scale, fraction = (self._get_values(name, params, shape) for name in ("scale", "fraction"))
        return ExponentialKernel(coordinates, self.axis % len(shape), False, scale, fraction)


class RandomWalk(_DependentNoise):
    """`noise` plus a random walk that is 0 at time `start`, on the logarithm for `LogNormal`.

    After a time t, a walk in the value has variance `sd`² t. A walk in its rate of change, such
    as the growth rate under `LogNormal`, gives the rate the variance `rate_sd`² t, and the value
    `rate_sd`² t³ / 3. The parameters are `noise_walk_sd` and `noise_walk_rate_sd`. `times` and
    `axis` are those of `CorrelatedInTime`.
    """

    parameter_prefix: ClassVar[str] = "noise_walk"

    sd: Setting | None = None
    rate_sd: Setting | None = None
    times: Setting | None = _declare_times()
    start: Setting = 0.0

    def __check_init__(self) -> None:
        if self.sd is None and self.rate_sd is None:
            raise InputError("Give RandomWalk the `sd` of the value, the `rate_sd`, or both.")

    def _build_kernel(self, params: Params, shape: tuple[int, ...]) -> Kernel:
        times, start = (self._get_values(name, params, shape) for name in ("times", "start"))
        sd, rate_sd = (
            None if getattr(self, name) is None else self._get_values(name, params, shape)
            for name in ("sd", "rate_sd")
        )
        return WalkKernel((times - start,), self.axis % len(shape), True, sd, rate_sd)

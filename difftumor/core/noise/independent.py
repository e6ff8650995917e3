"""Noise models whose errors are independent."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions.transforms import AffineTransform, ExpTransform

from difftumor.core.model import Params
from difftumor.core.noise.base import Noise, Setting
from difftumor.errors import InputError


class _AdditiveAndProportional(Noise):
    sd: Setting | None = None
    cv: Setting | None = None

    def __check_init__(self) -> None:
        if self.sd is None and self.cv is None:
            raise InputError("Give the noise an absolute `sd`, a relative `cv`, or both.")

    def scale(self, params: Params, predicted: Array) -> Array:
        """The standard deviation at a prediction."""
        if self.cv is None:
            return self.setting("sd", params)
        floor = 0.0 if self.sd is None else self.setting("sd", params)
        return jnp.hypot(floor, self.setting("cv", params) * predicted)


class Normal(_AdditiveAndProportional):
    """Gaussian noise with variance `sd`² + (`cv` × prediction)²."""

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        return dist.Normal(predicted, self.scale(params, predicted), validate_args=False)


class StudentT(Normal):
    """Noise with outliers: scaled like `Normal`, with `df` degrees of freedom."""

    df: Setting = 4.0

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        scale = self.scale(params, predicted)
        return dist.StudentT(self.setting("df", params), predicted, scale, validate_args=False)


class Gamma(_AdditiveAndProportional):
    """Positive measurements whose mean is the prediction, with the variance of `Normal`."""

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        rate = predicted / self.scale(params, predicted) ** 2
        return dist.Gamma(predicted * rate, rate, validate_args=False)


class LogNormal(Noise):
    """Noise that multiplies: the prediction is the median, and `sd` is that of the logarithm.

    With an `offset` it is that of log(value + `offset`): the noise is additive far below the
    offset and proportional far above it, and a measurement can be 0.
    """

    sd: Setting
    offset: Setting | None = eqx.field(default=None, kw_only=True)

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        if self.offset is None:
            sd = self.setting("sd", params)
            return dist.LogNormal(jnp.log(predicted), sd, validate_args=False)
        return self._exponentiate(params, predicted, dist.Normal)

    def _exponentiate(self, params: Params, predicted: Array, family: Any) -> dist.Distribution:
        offset = 0.0 if self.offset is None else self.setting("offset", params)
        base = family(jnp.log(predicted + offset), self.setting("sd", params), validate_args=False)
        shift = AffineTransform(-offset, 1.0, domain=dist.constraints.positive)
        return dist.TransformedDistribution(base, [ExpTransform(), shift], validate_args=False)


class LogStudentT(LogNormal):
    """`LogNormal` with outliers: the logarithm is Student t with `df` degrees of freedom."""

    df: Setting = eqx.field(default=4.0, kw_only=True)

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        family = functools.partial(dist.StudentT, self.setting("df", params))
        return self._exponentiate(params, predicted, family)


class Poisson(Noise):
    """Counts whose mean is the prediction."""

    def __call__(self, params: Params, predicted: Array) -> dist.Distribution:
        return _Poisson(predicted, validate_args=False)


class _Poisson(dist.Poisson):
    """A Poisson distribution with a finite gradient where the rate and the count are both 0."""

    def log_prob(self, value: Any) -> Array:
        log_rate = jnp.log(jnp.where((value == 0) & (self.rate == 0), 1.0, self.rate))
        return value * log_rate - self.rate - jax.scipy.special.gammaln(value + 1)

"""The base classes of noise models."""

import abc
import copy
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, get_args

import equinox as eqx
import jax.numpy as jnp
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike
from numpyro.distributions.transforms import ComposeTransform, IdentityTransform, Transform

from difftumor.core.model import Parameter, Params
from difftumor.errors import InputError

type Setting = ArrayLike | dist.Distribution | Callable[[Any], ArrayLike]


class Noise(eqx.Module):
    """Called as `noise(params, predicted)`, it gives the distribution of the measurements."""

    parameter_prefix: ClassVar[str] = "noise"

    @abc.abstractmethod
    def __call__(self, params: Params, predicted: Any) -> dist.Distribution:
        """The distribution of the measurements, given the model's prediction."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The settings that are estimated."""
        settings = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            f"{self.parameter_prefix}_{name}": Parameter(setting)
            for name, setting in settings.items()
            if isinstance(setting, dist.Distribution)
        }

    @property
    def is_dependent(self) -> bool:
        """Whether the errors of different measurements depend on each other."""
        return False

    def setting(self, name: str, params: Params) -> Array:
        """The value of one setting, be it given or estimated."""
        given = getattr(self, name)
        if isinstance(given, dist.Distribution):
            return jnp.asarray(params[f"{self.parameter_prefix}_{name}"])
        if callable(given):
            raise InputError(f"{name} depends on the design. Call `for_design(design)` first.")
        return jnp.asarray(given)

    def for_design(self, design: Any) -> Self:
        """This noise with each function in a `Setting` field evaluated at `design`."""
        bound = copy.copy(self)
        for field in dataclasses.fields(self):
            value, is_setting = getattr(self, field.name), Setting in _list_types(field.type)
            if isinstance(value, Noise):
                object.__setattr__(bound, field.name, value.for_design(design))
            elif is_setting and callable(value) and not isinstance(value, dist.Distribution):
                object.__setattr__(bound, field.name, value(design))
        return bound


class NoiseWrapper(Noise):
    """A noise model that modifies another, whose estimated settings keep their names."""

    noise: Noise

    def __check_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.noise, Noise):
            raise InputError(
                f"The first argument of {name} must be a noise model, such as "
                f"noise.Normal(sd=1.0); got {self.noise!r}."
            )
        if any(type(layer) is type(self) for layer in list_layers(self.noise)):
            raise InputError(f"{name} cannot wrap a noise model that already has {name}.")

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.noise.parameters | super().parameters

    @property
    def is_dependent(self) -> bool:
        return self.noise.is_dependent


def list_layers(noise: Noise) -> list[Noise]:
    """Return `noise` and the noise models inside it, outermost first."""
    return [noise, *list_layers(noise.noise)] if isinstance(noise, NoiseWrapper) else [noise]


def split_transform(distribution: dist.Distribution) -> tuple[Any, Transform]:
    """Return the base of a transformed distribution, such as a log-normal, and its transform."""
    if isinstance(distribution, dist.TransformedDistribution):
        base, transform = distribution.base_dist, ComposeTransform(distribution.transforms)
    else:
        base, transform = distribution, IdentityTransform()
    return base.base_dist if isinstance(base, dist.ExpandedDistribution) else base, transform


def has_location_and_scale(distribution: Any) -> bool:
    """Whether `distribution` is normal or Student t."""
    return isinstance(distribution, dist.Normal | dist.StudentT)


def _list_types(annotation: Any) -> tuple[Any, ...]:
    return annotation, *get_args(annotation)

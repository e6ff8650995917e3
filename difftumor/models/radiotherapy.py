"""Tumor volume under fractions of radiation (Tariq et al., 2016), with any growth law.

Time is in days and dose in Gy. Growth laws see the volume as a multiple of the starting volume.
"""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import Distribution, LogNormal, Normal

from difftumor.core.model import Model, Parameter, Params
from difftumor.equations.dosing import DosingRegimen
from difftumor.equations.ode import ODE, State
from difftumor.equations.solvers.events import solve_with_jumps
from difftumor.errors import InputError

_COURSE_DAYS = 40.0


def _positive(median: float, log_sd: float, unit: str) -> Parameter:
    return Parameter(LogNormal(float(np.log(median)), log_sd), unit, (0.0, np.inf))


class GrowthLaw(eqx.Module):
    """How living volume changes between fractions. Give `parameters` and `rate`."""

    @property
    @abc.abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """Each parameter's prior and unit; a plain class attribute will do."""

    @abc.abstractmethod
    def rate(self, volume: Array, params: Params) -> Array:
        """dV/dt, per day."""

    def flow(self, volume: Array, days: Array, params: Params) -> Array:
        """The volume `days` later. Override it where there is a closed form."""
        equations = _VolumeODE(self, initial_volume=jnp.asarray(volume, float))
        return equations(params, jnp.reshape(days, 1))["living"][0]

    @property
    def name(self) -> str:
        return type(self).__name__.lower()


class Exponential(GrowthLaw):
    """V′ = λV. With `may_shrink`, λ can be negative, as under a drug."""

    may_shrink: bool = eqx.field(static=True, default=False)

    @property
    def parameters(self) -> dict[str, Parameter]:
        if self.may_shrink:
            return {"growth_rate": Parameter(Normal(0.0, 0.02), "1/day")}
        return {"growth_rate": _positive(0.01, 1.0, "1/day")}

    def rate(self, volume: Array, params: Params) -> Array:
        return params["growth_rate"] * volume

    def flow(self, volume: Array, days: Array, params: Params) -> Array:
        return volume * jnp.exp(params["growth_rate"] * days)


class _Saturating(GrowthLaw):
    """Growth or shrinkage towards a `capacity` K, which it nears at the rate λ."""

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {
            "growth_rate": _positive(0.01, 1.0, "1/day"),
            "capacity": _positive(1.5, 1.5, "× starting volume"),
        }


class Logistic(_Saturating):
    """V′ = λV(1 − V/K)."""

    def rate(self, volume: Array, params: Params) -> Array:
        return params["growth_rate"] * volume * (1 - volume / params["capacity"])

    def flow(self, volume: Array, days: Array, params: Params) -> Array:
        left = jnp.exp(-params["growth_rate"] * days)
        return volume / (left + (1 - left) * volume / params["capacity"])


class Gompertz(_Saturating):
    """V′ = λV ln(K/V)."""

    def rate(self, volume: Array, params: Params) -> Array:
        return params["growth_rate"] * volume * jnp.log(params["capacity"] / volume)

    def flow(self, volume: Array, days: Array, params: Params) -> Array:
        covered = -jnp.expm1(-params["growth_rate"] * days)
        return volume * jnp.exp(covered * jnp.log(params["capacity"] / volume))


class Bertalanffy(_Saturating):
    """V′ = 3λV((K/V)^⅓ − 1): the diameter relaxes exponentially."""

    def rate(self, volume: Array, params: Params) -> Array:
        return 3 * params["growth_rate"] * volume * (jnp.cbrt(params["capacity"] / volume) - 1)

    def flow(self, volume: Array, days: Array, params: Params) -> Array:
        covered = -jnp.expm1(-params["growth_rate"] * days)
        return ((1 - covered) * jnp.cbrt(volume) + covered * jnp.cbrt(params["capacity"])) ** 3


LAWS: dict[str, type[GrowthLaw]] = {
    law.__name__.lower(): law for law in (Exponential, Logistic, Gompertz, Bertalanffy)
}


class Course(NamedTuple):
    """The design of a volume model: when to report, the fractions, and where the tumor starts.

    A report at a fraction's time comes before that fraction. To batch patients, pad `days` with
    any day from the start on, and the fractions with doses of 0.
    """

    days: Any
    fraction_days: Any = np.zeros(0)
    doses: Any = np.zeros(0)
    start_volume: Any = 1.0
    start_day: Any = 0.0


def _convert_course(course: Course) -> tuple[Array, Array, Array]:
    days, fraction_days, doses = (jnp.asarray(values, float) for values in course[:3])
    return days, fraction_days, jnp.broadcast_to(doses, fraction_days.shape)


def _build_regimen(course: Course) -> DosingRegimen:
    days, fraction_days, doses = _convert_course(course)
    days = jnp.where(days >= course.start_day, days, course.start_day)
    return DosingRegimen(days, fraction_days, doses, initial_time=course.start_day)


class _VolumeODE(ODE):
    """Living volume follows the law. A fraction kills part of it, and dead volume is cleared."""

    law: GrowthLaw
    compartments: int = eqx.field(static=True, default=1)
    alpha_beta: Any = None  # None without radiation
    initial_volume: Any = 1.0
    refine: float = eqx.field(static=True, default=3, kw_only=True)  # matches closed forms to 1e-8

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        if self.alpha_beta is None:
            return self.law.parameters
        return Radiotherapy(self.law, self.compartments).parameters

    def compute_initial_state(self, params: Params) -> State:
        return {"living": self.initial_volume} | ({"dead": 0.0} if self.compartments == 2 else {})

    def compute_derivatives(self, params: Params, state: State, t: Array) -> State:
        derivatives = {"living": self.law.rate(state["living"], params)}
        if self.compartments == 2:
            derivatives["dead"] = -params["clearance_rate"] * state["dead"]
        return derivatives

    def apply_dose(self, params: Params, state: State, compartment: Any, amount: Array) -> State:
        if self.alpha_beta is None:
            return state
        effect = params["radiosensitivity"] * biologically_effective_dose(amount, self.alpha_beta)
        # Very high doses would underflow to 0, where most laws have no gradient.
        surviving = jnp.maximum(
            state["living"] * jnp.exp(-effect), jnp.finfo(effect.dtype).tiny ** 0.4
        )
        if self.compartments == 1:
            return {"living": surviving}
        return {"living": surviving, "dead": state["dead"] + (state["living"] - surviving)}

    def compute_course_status(self, params: Params, course: Course) -> eqx.Enumeration | None:
        """Return the status of the numerical solve; None for a law with a closed form."""
        if type(self.law).flow is not GrowthLaw.flow:
            return None
        return self.compute_status(params, _build_regimen(course))

    def compute_volumes(self, params: Params, course: Course) -> State:
        """Return each state in the unit of `course.start_volume`; NaN before `start_day`."""
        days, fraction_days, doses = _convert_course(course)
        if type(self.law).flow is GrowthLaw.flow:
            is_valid, states = days >= course.start_day, self(params, _build_regimen(course))
            return {
                n: course.start_volume * jnp.where(is_valid, v, jnp.nan) for n, v in states.items()
            }
        states = solve_with_jumps(
            lambda state, duration: self._advance_exactly(params, state, duration),
            lambda state, dose: self.apply_dose(params, state, None, dose),
            {n: jnp.asarray(v, float) for n, v in self.compute_initial_state(params).items()},
            course.start_day,
            fraction_days,
            doses,
            days,
        )
        return {name: course.start_volume * volume for name, volume in states.items()}

    def _advance_exactly(self, params: Params, state: State, days: Array) -> State:
        advanced = {"living": self.law.flow(state["living"], days, params)}
        if self.compartments == 2:
            advanced["dead"] = state["dead"] * jnp.exp(-params["clearance_rate"] * days)
        return advanced


class Growth(Model):
    """The volume under a growth law alone."""

    law: GrowthLaw

    def __init__(self, law: GrowthLaw) -> None:
        self.law = law

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.law.parameters

    @property
    def name(self) -> str:
        return self.law.name

    def __call__(self, params: Params, design: Course) -> Array:
        untreated = Course(
            design.days, start_volume=design.start_volume, start_day=design.start_day
        )
        return _VolumeODE(self.law).compute_volumes(params, untreated)["living"]

    def compute_status(self, params: Params, design: Course) -> eqx.Enumeration | None:
        untreated = Course(design.days, start_day=design.start_day)
        return _VolumeODE(self.law).compute_course_status(params, untreated)


class Radiotherapy(Model):
    """The volume under a growth law, when a fraction d leaves exp(−αd − βd²) of it alive.

    Its parameters are the law's, `radiosensitivity` α and, with two compartments, the
    `clearance_rate` c at which killed volume goes. With one, it goes at once.

    Args:
        law: Exponential by default.
        alpha_beta: α/β in Gy.
    """

    law: GrowthLaw
    compartments: int = eqx.field(static=True)
    alpha_beta: Any

    def __init__(
        self, law: GrowthLaw | None = None, compartments: int = 2, alpha_beta: Any = 10.0
    ) -> None:
        self.law, self.compartments, self.alpha_beta = (
            law or Exponential(),
            compartments,
            alpha_beta,
        )
        if self.compartments not in (1, 2):
            raise InputError(f"There can be 1 or 2 compartments, not {self.compartments}.")
        if isinstance(self.alpha_beta, int | float) and not 0 < self.alpha_beta < np.inf:
            raise InputError(f"α/β must be a positive number of Gy, not {self.alpha_beta}.")

    @property
    def parameters(self) -> dict[str, Parameter]:
        own = {"radiosensitivity": _positive(0.02 if self.compartments == 1 else 0.05, 1.0, "1/Gy")}
        if self.compartments == 2:
            own["clearance_rate"] = _positive(0.04, 1.0, "1/day")
        return {**self.law.parameters, **own}

    @property
    def name(self) -> str:
        return f"{self.compartments}-{self.law.name}"

    def __call__(self, params: Params, design: Course) -> Array:
        living, dead = self.volumes(params, design)
        return living + dead

    def compute_status(self, params: Params, design: Course) -> eqx.Enumeration | None:
        equations = _VolumeODE(self.law, self.compartments, self.alpha_beta)
        return equations.compute_course_status(params, design)

    def volumes(self, params: Params, design: Course) -> tuple[Array, Array]:
        """The living and the dead volume."""
        equations = _VolumeODE(self.law, self.compartments, self.alpha_beta)
        volumes = equations.compute_volumes(params, design)
        return volumes["living"], volumes.get("dead", jnp.zeros_like(volumes["living"]))


def scale_priors(
    model: Growth | Radiotherapy, time_scale: float, size_scale: float
) -> dict[str, Distribution]:
    """Return the priors for tumors that change over `time_scale` days, up to `size_scale` times.

    The declared priors are those of a course of 40 days in which tumors do not grow. Rates and
    capacities move with the scales. A custom law keeps its own priors.
    """
    priors: dict[str, Any] = {name: p.prior for name, p in model.parameters.items()}
    factors = dict.fromkeys(("growth_rate", "clearance_rate"), _COURSE_DAYS / time_scale)
    custom = () if type(model.law) in LAWS.values() else model.law.parameters
    for name, factor in (factors | {"capacity": size_scale}).items():
        if name in priors and name not in custom:
            loc, scale = priors[name].loc, priors[name].scale
            is_log = isinstance(priors[name], LogNormal)
            priors[name] = (
                LogNormal(loc + np.log(factor), scale) if is_log else Normal(loc, scale * factor)
            )
    return priors


def biologically_effective_dose(doses: Any, alpha_beta: Any) -> Any:
    """d(1 + d/(α/β)) of each fraction, in Gy."""
    return doses * (1 + doses / alpha_beta)

"""One tumor's size over time, with and without a drug. Time is in days from the start.

The default priors suit mice, in mm³; `growth_priors.build_priors` scales them to any table.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import LogNormal, Uniform

from difftumor.core.model import Model, Parameter, Params
from difftumor.equations.dosing import DosingRegimen
from difftumor.equations.ode import ODE, State
from difftumor.models import radiotherapy

_BOLUS_DAYS = 1e-6
_SWITCH_SHARPNESS = 20  # Simeoni's ψ

# Name: the prior's median, the SD of its logarithm, and the unit.
_POSITIVE_PARAMETERS = {
    "initial_volume": (100.0, 1.0, "size"),
    "growth_rate": (0.1, 1.0, "1/day"),
    "decay_rate": (0.03, 1.0, "1/day"),
    "capacity": (3000.0, 1.0, "size"),
    "linear_rate": (50.0, 1.0, "size/day"),
    "kill_rate": (0.1, 1.5, "1/day"),
    "resistance_rate": (0.03, 1.0, "1/day"),
    "potency": (0.001, 1.5, "1/dose"),
    "elimination_rate": (1.0, 1.0, "1/day"),
    "transit_rate": (0.5, 1.0, "1/day"),
}


def _declare_parameters(*names: str) -> dict[str, Parameter]:
    rows = {name: _POSITIVE_PARAMETERS[name] for name in ("initial_volume", *names)}
    return {
        name: Parameter(LogNormal(np.log(median).item(), log_sd), unit)
        for name, (median, log_sd, unit) in rows.items()
    }


class _SizeModel(Model):
    """`label` is the model's name. `shared_parameters` do not vary between subjects by default."""

    label: ClassVar[str]
    shared_parameters: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        return self.label


class ExponentialGrowth(_SizeModel):
    """V′ = αV."""

    label, parameters = "exponential", _declare_parameters("growth_rate")

    def __call__(self, params: Params, design: Array) -> Array:
        return radiotherapy.Exponential().flow(params["initial_volume"], design, params)


class LogisticGrowth(_SizeModel):
    """V′ = αV(1 − V/K)."""

    label, parameters = "logistic", _declare_parameters("growth_rate", "capacity")

    def __call__(self, params: Params, design: Array) -> Array:
        return radiotherapy.Logistic().flow(params["initial_volume"], design, params)


class GompertzGrowth(_SizeModel):
    """V′ = α exp(−βt) V."""

    label, parameters = "gompertz", _declare_parameters("growth_rate", "decay_rate")

    def __call__(self, params: Params, design: Array) -> Array:
        elapsed = _integrate_decay(params["decay_rate"], design)
        return params["initial_volume"] * jnp.exp(params["growth_rate"] * elapsed)


class ReducedGompertzGrowth(_SizeModel):
    """V′ = βV ln(K/V), with one K for all subjects (Vaghi et al., 2020)."""

    label, parameters = "reduced-gompertz", _declare_parameters("decay_rate", "capacity")
    shared_parameters = ("capacity",)

    def __call__(self, params: Params, design: Array) -> Array:
        rates = {**params, "growth_rate": params["decay_rate"]}
        return radiotherapy.Gompertz().flow(params["initial_volume"], design, rates)


class BertalanffyGrowth(_SizeModel):
    """V′ = 3βV((K/V)^⅓ − 1), with one β for all subjects."""

    label, parameters = "von-bertalanffy", _declare_parameters("decay_rate", "capacity")
    shared_parameters = ("decay_rate",)

    def __call__(self, params: Params, design: Array) -> Array:
        rates = {**params, "growth_rate": params["decay_rate"]}
        return radiotherapy.Bertalanffy().flow(params["initial_volume"], design, rates)


class PowerLawGrowth(_SizeModel):
    """V′ = αV₀(V/V₀)^γ, with one γ for all subjects."""

    label, shared_parameters = "power-law", ("exponent",)
    parameters = _declare_parameters("growth_rate") | {"exponent": Parameter(Uniform(0.0, 0.99))}

    def __call__(self, params: Params, design: Array) -> Array:
        deficit = 1 - params["exponent"]
        log_growth = jnp.log1p(deficit * params["growth_rate"] * design) / deficit
        return params["initial_volume"] * jnp.exp(log_growth)


class ExponentialLinearGrowth(_SizeModel):
    """V′ = min(αV, b)."""

    label, parameters = "exponential-linear", _declare_parameters("growth_rate", "linear_rate")

    def __call__(self, params: Params, design: Array) -> Array:
        initial, rate, slope = (params[name] for name in self.parameters)
        switch = jnp.clip(jnp.log(slope / (rate * initial)) / rate, 0, design)
        return initial * jnp.exp(rate * switch) + slope * (design - switch)


class Stein(_SizeModel):
    """V = V₁(exp(−kt) + exp(αt) − 1) from the first dose on, and exponential growth before it.

    The doses' amounts do not count. With times alone as the design, treatment starts at 0.
    """

    label, parameters = "stein", _declare_parameters("growth_rate", "kill_rate")

    def __call__(self, params: Params, design: Any) -> Array:
        times = treated = design
        if isinstance(design, DosingRegimen):
            times = design.observation_times
            elapsed = (times[:, None] - design.dose_times) * (design.dose_amounts > 0)
            treated = jnp.max(elapsed, 1, initial=0)
        growth = params["growth_rate"]
        killed = -jnp.expm1(-params["kill_rate"] * treated) * jnp.exp(-growth * treated)
        return params["initial_volume"] * jnp.exp(growth * times) * (1 - killed)


class Claret(_SizeModel):
    """V′ = (α − k exp(−λt)) V, under a treatment that starts at 0 and does not change."""

    label = "claret"
    parameters = _declare_parameters("growth_rate", "kill_rate", "resistance_rate")

    def __call__(self, params: Params, design: Array) -> Array:
        log_kill = params["kill_rate"] * _integrate_decay(params["resistance_rate"], design)
        return params["initial_volume"] * jnp.exp(params["growth_rate"] * design - log_kill)


class DosedClaret(_SizeModel):
    """V′ = (α − pkA exp(−λt)) V, where the amount A of the drug is eliminated at the rate k."""

    label, shared_parameters = "claret", ("elimination_rate",)
    parameters = _declare_parameters(
        "growth_rate", "potency", "resistance_rate", *shared_parameters
    )

    def __call__(self, params: Params, design: DosingRegimen) -> Array:
        resistance, elimination = params["resistance_rate"], params["elimination_rate"]
        times, total_rate = design.observation_times, resistance + elimination
        durations = 0.0 if design.dose_durations is None else design.dose_durations
        durations = jnp.maximum(durations, _BOLUS_DAYS)
        elapsed = jnp.maximum(times[:, None] - design.dose_times, 0)
        infused = jnp.minimum(elapsed, durations)
        pending = jnp.exp(elimination * infused - total_rate * elapsed)
        effects = _integrate_decay(resistance, infused) - pending * _integrate_decay(
            elimination, infused
        )
        weights = design.dose_amounts / durations * jnp.exp(-resistance * design.dose_times)
        log_kill = params["potency"] * elimination / total_rate * (effects * weights).sum(1)
        return params["initial_volume"] * jnp.exp(params["growth_rate"] * times - log_kill)


class Koch(_SizeModel, ODE):
    """V′ = 2αbV/(2αV + b) − pkAV, where the amount A of the drug is eliminated at the rate k."""

    label, shared_parameters = "koch", ("elimination_rate",)
    parameters = _declare_parameters("growth_rate", "linear_rate", "potency", *shared_parameters)

    def compute_initial_state(self, params: Params) -> State:
        return {"drug": 0.0, "volume": params["initial_volume"]}

    def compute_derivatives(self, params: Params, state: State, t: Array) -> State:
        rate, slope, volume = 2 * params["growth_rate"], params["linear_rate"], state["volume"]
        outflow = params["elimination_rate"] * state["drug"]
        net_rate = rate * slope / (rate * volume + slope) - params["potency"] * outflow
        return {"drug": -outflow, "volume": net_rate * volume}

    def compute_observables(self, params: Params, state: State, design: Any) -> Array:
        return state["volume"]


class Simeoni(_SizeModel, ODE):
    """Exponential, then linear growth. Cells that the drug hits die after three stages."""

    label, shared_parameters = "simeoni", ("linear_rate", "elimination_rate", "transit_rate")
    parameters = _declare_parameters("growth_rate", "potency", *shared_parameters)

    def compute_initial_state(self, params: Params) -> State:
        return {"drug": 0.0, "cycling": params["initial_volume"], "damaged": jnp.zeros(3)}

    def compute_derivatives(self, params: Params, state: State, t: Array) -> State:
        ratio = params["growth_rate"] * self.compute_observables(params, state, None)
        ratio = jnp.maximum(ratio / params["linear_rate"], 1e-6)
        log_damping = jnp.logaddexp(0, _SWITCH_SHARPNESS * jnp.log(ratio)) / _SWITCH_SHARPNESS
        outflow = params["elimination_rate"] * state["drug"]
        hit = params["potency"] * outflow * state["cycling"]
        leaving = params["transit_rate"] * state["damaged"]
        return {
            "drug": -outflow,
            "cycling": params["growth_rate"] * jnp.exp(-log_damping) * state["cycling"] - hit,
            "damaged": jnp.append(hit, leaving[:-1]) - leaving,
        }

    def compute_observables(self, params: Params, state: State, design: Any) -> Array:
        return state["cycling"] + state["damaged"].sum()


def _integrate_decay(rate: Array, duration: Any) -> Array:
    """The integral of exp(−`rate` t) from 0 to `duration`."""
    return -jnp.expm1(-rate * duration) / rate


UNTREATED_MODELS = (
    *(ExponentialGrowth, LogisticGrowth, GompertzGrowth, ReducedGompertzGrowth),
    *(BertalanffyGrowth, PowerLawGrowth, ExponentialLinearGrowth),
)
TREATED_MODELS = (Claret, Stein)
DOSED_MODELS = (Simeoni, Koch, DosedClaret, Stein)

"""Ordinary differential equations that are stated by their derivatives, with doses."""

import abc
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from difftumor.core import tracing
from difftumor.core.checkpoint import compute_key
from difftumor.core.model import Model, Params
from difftumor.core.runtime import import_library
from difftumor.equations.dosing import DosingRegimen
from difftumor.equations.solution import Solution, Status
from difftumor.equations.solvers.ode_integration import Settings, integrate
from difftumor.errors import InputError

type State = Mapping[str, Any]

_RELATIVE_TOLERANCE = 1e-6
_ERROR_ORDER = 5  # of the default explicit solver


class ODE(Model):
    """A system of ODEs. Give `parameters`, `compute_initial_state` and `compute_derivatives`.

    The design is a `DosingRegimen`, or an array of observation times. The state is a dict of
    scalars or arrays. Steps are adaptive, and end at each observation and dose.

    Args:
        solver: An adaptive diffrax solver. By default `Tsit5`, and a Rosenbrock method for the
            solves that are stiff.
        max_steps: The limit on steps between two consecutive observations or doses.
        refine: Makes steps about this many times shorter, through the tolerance.
    """

    solver: Any = eqx.field(static=True, default=None, kw_only=True)
    max_steps: int = eqx.field(static=True, default=2**15, kw_only=True)
    refine: float = eqx.field(static=True, default=1, kw_only=True)

    def __check_init__(self) -> None:
        max_steps, refine = self.max_steps, self.refine
        if not (1 <= max_steps < 2**31 and 1 <= refine < np.inf):
            raise InputError(f"max_steps and refine must be >= 1; got {max_steps=}, {refine=}.")
        if self.solver is not None and not isinstance(
            self.solver, import_library("diffrax").AbstractAdaptiveSolver
        ):
            raise InputError(
                "solver must be an adaptive diffrax solver, such as diffrax.Dopri8(); "
                f"got {self.solver!r}."
            )

    @abc.abstractmethod
    def compute_initial_state(self, params: Params) -> State:
        """Return the value of every state at the design's `initial_time`."""

    @abc.abstractmethod
    def compute_derivatives(self, params: Params, state: State, t: Array) -> State:
        """Return the time derivative of every state, without infusions."""

    def apply_dose(self, params: Params, state: State, compartment: Any, amount: Array) -> State:
        """Return the states that a bolus changes. By default `amount` is added to `compartment`.

        Override it for any other jump. `compartment` is a state's name, or None if not given.
        """
        name = _get_target(state, compartment, amount.shape)
        return {name: state[name] + amount}

    def compute_observables(self, params: Params, state: State, design: Any) -> PyTree:
        """Return what is measured at one time; by default the whole state."""
        return state

    def compute_solution(self, params: Params, design: Any) -> Solution:
        """Solve for the states at the observation times. They are NaN if the solve fails."""
        regimen = design if isinstance(design, DosingRegimen) else DosingRegimen(design)
        if missing := [name for name in self.parameters if name not in params]:
            raise InputError(f"params has no value for {missing[0]!r} of {self.name}.")
        # Any other entry, such as a noise parameter, would cost a sensitivity equation.
        params = jax.tree.map(_convert_number, {name: params[name] for name in self.parameters})
        version = tracing.code_version.value, _compute_code_digest(self, params, regimen)
        with tracing.code_version(version):
            return _solve(self, params, regimen)

    def compute_status(self, params: Params, design: Any) -> Status:
        return self.compute_solution(params, design).status

    def __call__(self, params: Params, design: Any) -> PyTree[Array]:
        solution = self.compute_solution(params, design)

        def observe(state: State) -> PyTree:
            observables = self.compute_observables(params, _CheckedState(state), design)
            return jax.tree.map(jnp.asarray, observables)  # also makes a `_CheckedState` a dict

        observables = jax.vmap(observe)(solution.states)
        # An observable such as `volume > 0` does not propagate NaN.
        return jax.tree.map(lambda x: jnp.where(solution.is_successful, x, jnp.nan), observables)


class _DosedSystem(eqx.Module):
    """An ODE under a regimen, on a flat state. Segment i ends with the i-th event in time."""

    model: ODE
    params: Params
    regimen: DosingRegimen
    event_order: Array  # indices into `regimen.event_times`, by time
    event_ranks: Array  # the inverse permutation

    def compute_initial_state(self) -> Array:
        return ravel_pytree(_build_initial_state(self.model, self.params))[0]

    def unflatten(self, y: Array) -> State:
        return ravel_pytree(_build_initial_state(self.model, self.params))[1](y)

    def get_bounds(self, segment: Array) -> tuple[Array, Array]:
        times = self.regimen.event_times
        previous = times[self.event_order[segment - 1]]
        start = jnp.where(segment == 0, self.regimen.initial_time, previous)
        return start, times[self.event_order[segment]]

    def build_vector_field(self, segment: Array) -> Any:
        unflatten = ravel_pytree(_build_initial_state(self.model, self.params))[1]
        infusion_rates = self._compute_infusion_rates(segment)

        def compute_derivatives(t: Array, y: Array) -> Array:
            derivatives = _compute_derivatives(self.model, self.params, unflatten(y), t)
            for name, rate in infusion_rates:
                derivatives[name] += rate
            return ravel_pytree(derivatives)[0]

        return compute_derivatives

    def _compute_infusion_rates(self, segment: Array) -> list[tuple[str, Array]]:
        regimen, durations = self.regimen, self.regimen.dose_durations
        if durations is None:
            return []
        state = _build_initial_state(self.model, self.params)
        first, last = self.event_ranks[len(regimen.observation_times) :].reshape(2, -1)
        is_active = (first < segment) & (segment <= last) & (durations > 0)
        weights = is_active / jnp.where(durations > 0, durations, 1)
        amounts = jnp.moveaxis(regimen.dose_amounts, 0, -1)
        return [
            (
                _get_target(state, name, amounts.shape[:-1]),
                jnp.sum(amounts * weights * (regimen.compartment_indices == index), -1),
            )
            for index, name in enumerate(regimen.compartments)
        ]

    def apply_event(self, segment: Array, y: Array) -> Array:
        regimen = self.regimen
        if not (dose_count := len(regimen.dose_times)):
            return y
        dose = self.event_order[segment] - len(regimen.observation_times)
        is_bolus = (dose >= 0) & (dose < dose_count)
        dose = jnp.clip(dose, 0, dose_count - 1)
        if regimen.dose_durations is not None:
            is_bolus &= regimen.dose_durations[dose] == 0
        state, amount = self.unflatten(y), regimen.dose_amounts[dose]
        for index, name in enumerate(regimen.compartments):
            dosed = ravel_pytree(_apply_dose(self.model, self.params, state, name, amount))[0]
            y = jnp.where(is_bolus & (regimen.compartment_indices[dose] == index), dosed, y)
        return y


@eqx.filter_jit
def _solve(model: ODE, params: Params, regimen: DosingRegimen) -> Solution:
    # The sort is stable: at equal times observations come first, and infusions start, then end.
    order = jnp.argsort(regimen.event_times, stable=True)
    ranks = jnp.argsort(order)
    system = _DosedSystem(model, params, regimen, order, ranks)
    observed_segments = ranks[: len(regimen.observation_times)]
    tolerance = _RELATIVE_TOLERANCE / model.refine**_ERROR_ORDER
    settings = Settings(model.solver, tolerance, model.max_steps, len(order))
    is_valid = regimen.has_valid_times
    last_segment = jnp.where(is_valid, observed_segments.max(), -1)
    trajectory, status = integrate(system, last_segment, settings)
    status = Status.where(is_valid, status, Status.invalid_times)
    # A factor, unlike a selection, also makes the derivatives of a failed solve NaN.
    states = trajectory[observed_segments] * jnp.where(status == Status.successful, 1, jnp.nan)
    return Solution(dict(jax.vmap(system.unflatten)(states)), status)


def _compute_code_digest(model: ODE, params: Params, regimen: DosingRegimen) -> str:
    """Trace the model's methods, so that an edit to a global that they read compiles again."""

    def call_methods(model: ODE, params: Params, t: Array, amount: Array) -> list[State]:
        state = _build_initial_state(model, params)
        dosed = [_apply_dose(model, params, state, name, amount) for name in regimen.compartments]
        return [_compute_derivatives(model, params, state, t), *dosed]

    arrays, static = eqx.partition((model, params), eqx.is_array)
    jaxpr = jax.make_jaxpr(lambda arrays, *args: call_methods(*eqx.combine(arrays, static), *args))(
        arrays, np.zeros(()), np.zeros(regimen.dose_amounts.shape[1:])
    )
    # The text omits array constants, also those of a nested `jit`.
    equations = tracing.iterate_equations(jaxpr.jaxpr)
    parts = [jaxpr, *(value for equation in equations for value in equation.params.values())]
    constants = [constant for part in parts for constant in getattr(part, "consts", ())]
    return compute_key([str(jaxpr), *map(tracing.to_numpy, constants)])


def _convert_number(leaf: Any) -> Any:
    """Make Python numbers traced arguments, and give all floats the configured precision."""
    is_float = eqx.is_inexact_array(leaf) or isinstance(leaf, int | float)
    return jnp.asarray(leaf, float) if is_float else leaf


def _build_initial_state(model: ODE, params: Params) -> dict[str, Array]:
    return _convert_state(model, "compute_initial_state", model.compute_initial_state(params))


def _compute_derivatives(model: ODE, params: Params, state: State, t: Array) -> dict[str, Array]:
    result = model.compute_derivatives(params, _CheckedState(state), t)
    derivatives = _match_state(model, "compute_derivatives", result, state)
    if missing := [name for name in state if name not in derivatives]:
        raise InputError(
            f"{model.name}.compute_derivatives returns no derivative of {missing[0]!r}. "
            "Return 0 for a constant state."
        )
    return derivatives


def _apply_dose(
    model: ODE, params: Params, state: State, compartment: str | None, amount: Array
) -> dict[str, Array]:
    if compartment is not None and compartment not in state:
        raise _build_name_error(f"The compartment {compartment!r}", state)
    result = model.apply_dose(params, _CheckedState(state), compartment, amount)
    return {**state, **_match_state(model, "apply_dose", result, state)}


def _get_target(state: State, compartment: str | None, amount_shape: tuple[int, ...]) -> str:
    """Return the name of the state that an amount is added to."""
    if compartment is None and len(state) > 1:
        raise InputError(f"The doses need a compartment: one of {', '.join(state)}.")
    name = next(iter(state)) if compartment is None else compartment
    shape = jnp.shape(state[name])
    if amount_shape != shape[len(shape) - len(amount_shape) :]:
        raise InputError(f"Each dose has shape {amount_shape}, but {name!r} has shape {shape}.")
    return name


def _convert_state(model: ODE, method: str, values: Any) -> dict[str, Array]:
    if not isinstance(values, Mapping) or not (values or method == "apply_dose"):
        raise InputError(
            f"{model.name}.{method} must return a dict from state names to values; got {values!r}."
        )
    return {name: jnp.asarray(value, float) for name, value in values.items()}


def _match_state(model: ODE, method: str, values: Any, state: State) -> dict[str, Array]:
    """Validate the names and shapes that `method` returned. A scalar fills an array."""
    values = _convert_state(model, method, values)
    for name, value in values.items():
        if name not in state:
            raise _build_name_error(f"The name {name!r} from {model.name}.{method}", state)
        if value.shape not in ((), state[name].shape):
            raise InputError(
                f"{model.name}.{method} returns shape {value.shape} for {name!r}, "
                f"which has shape {state[name].shape}."
            )
    return {name: jnp.broadcast_to(value, state[name].shape) for name, value in values.items()}


def _build_name_error(subject: str, state: State) -> InputError:
    return InputError(f"{subject} is not a state. The states are: {', '.join(state)}.")


@jax.tree_util.register_pytree_node_class
class _CheckedState(dict[str, ArrayLike]):
    """A state whose lookup of an unknown name raises InputError. It unflattens to a dict."""

    def __missing__(self, name: str) -> ArrayLike:
        raise _build_name_error(f"The name {name!r}", self)

    def tree_flatten(self) -> tuple[list[ArrayLike], tuple[str, ...]]:
        return [self[name] for name in sorted(self)], tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> dict[str, ArrayLike]:
        return dict(zip(names, values, strict=True))

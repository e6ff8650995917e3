"""Adaptive second-order Runge–Kutta–Legendre steps (Meyer, Balsara and Aslam, 2014).

The step size follows an error estimate, and the stage count follows a power iteration for the
Jacobian's spectral radius, as in RKC (Sommeijer, Shampine and Verwer, 1998). Stiff diffusion and
stiff reactions then cost the square root of their stiffness, and need no formula per term.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from difftumor.equations.solvers.adjoints import iterate, with_adjoint
from difftumor.equations.solvers.grid import compute_max_norm
from difftumor.equations.solvers.legendre import (
    MAX_STAGES,
    SAVED_STAGES,
    compute_stable_span,
    compute_stage_count,
)
from difftumor.equations.solvers.loops import (
    allocate_history,
    backpropagate,
    mark_varying,
    record_state,
    repeat,
)

type State = Float[Array, "species cells"]

MAX_STEPS_REACHED, NONFINITE = 1.0, 2.0
_TOLERANCE = 4e-3  # for the sum of all steps' error estimates, over each species' largest value
_GROWTH_TOLERANCE = 4e-3  # for one step's, over its change, while that change accelerates
_TRANSIENT_WEIGHT = 0.6
_SMALLEST_SCALE = 1e-6  # of a species' largest value so far
_RADIUS_MARGIN = 1.2
_RADIUS_PERIOD, _FIRST_RADIUS_ITERATIONS = 4, 6
_STEP_SIZES_PER_DOUBLING = 4


class Controller(NamedTuple):
    """What passes from one interval to the next. It has no derivatives, and holds only floats."""

    step_size: Array
    radius: Array
    eigenvector: State
    largest_values: Array
    step_count: Array
    failure: Array
    refine: Array  # divides the step sizes

    @classmethod
    def initialize(cls, state: State, probe: State, horizon: Array, refine: Array) -> Controller:
        """`probe` is a guess at the stiffest eigenvector; `horizon` is the last time."""
        zero = jnp.zeros((), state.dtype)
        return cls(
            horizon / 64 / refine,
            zero,
            probe,
            jnp.zeros(len(state), state.dtype),
            zero,
            zero,
            refine,
        )


class Interval(NamedTuple):
    """One stretch without jumps: all that its steps are differentiated in, besides the state."""

    arguments: PyTree
    start: Array
    duration: Array


class _Schedule(NamedTuple):
    """Each step's start and size as fractions of the interval, and its stages; 0 if rejected."""

    offsets: Array
    sizes: Array
    stage_counts: Array


@dataclass(frozen=True)
class Integrator:
    """Solves y′ = `compute_rates(arguments, t, y)` over one interval.

    Step sizes come from a geometric sequence, so they are piecewise constant in the arguments, and
    derivatives are exactly those of the computed solution.

    Attributes:
        compute_step_limit: Takes the same arguments; a further bound on the step size.
        max_steps: Per interval, rejected ones included.
        saved_steps: How many states reverse mode holds at a time.
    """

    compute_rates: Callable[[PyTree, Array, State], State]
    compute_step_limit: Callable[[PyTree, Array, State], Array]
    max_steps: int
    saved_steps: int

    def integrate(
        self, interval: Interval, state: State, controller: Controller, probe: State, horizon: Array
    ) -> tuple[State, Controller]:
        """Return the state at the end of `interval`, and the controller for the next one."""
        settings = lax.stop_gradient((controller, probe, horizon))
        return with_adjoint(self._run_steps, self._reverse_steps, interval, state, *settings)

    def _run_steps(
        self,
        saves: bool,
        interval: Interval,
        state: State,
        controller: Controller,
        probe: State,
        horizon: Array,
    ) -> tuple[State, Controller, PyTree]:
        arguments, start, duration = interval
        constants = lax.stop_gradient(interval)

        def attempt_step(carry: tuple) -> tuple:
            index, offset, state, rates, norms, controller, saved = carry
            is_running = (offset < 1) & (controller.failure == 0)
            point = lax.stop_gradient((arguments, start + offset * duration, state))
            known_rates = lax.stop_gradient(rates)
            iteration_count = jnp.where(index % _RADIUS_PERIOD == 0, 1, 0)
            iteration_count += (index == 0) * (_FIRST_RADIUS_ITERATIONS - 1)

            def refine_radius(_: Array, current: Controller) -> Controller:
                refined = self._refine_radius(current, point, known_rates, norms[0], probe)
                return _select(is_running, refined, current)

            controller = updated = repeat(refine_radius, controller, 0, iteration_count)
            limit = jnp.minimum(
                self.compute_step_limit(*point) / updated.refine,
                compute_stable_span(MAX_STAGES) / updated.radius,
            )
            step_size = _quantize(jnp.minimum(updated.step_size, limit), horizon)
            remaining_count = jnp.fmax(jnp.ceil((1 - offset) * constants.duration / step_size), 1)
            size = jnp.where(is_running, (1 - offset) / remaining_count, 0.0)
            step = size * constants.duration
            stage_count = jnp.ceil(compute_stage_count(step * updated.radius)).astype(int)

            inputs = _StepInputs(
                arguments, start + offset * duration, size * duration, state, rates
            )
            new_state = state + self._run_stages(inputs, stage_count)
            new_rates = self.compute_rates(arguments, inputs.time + inputs.step, new_state)
            residual = new_state - state - inputs.step / 2 * (rates + new_rates)  # trapezoidal rule
            errors, *new_norms = map(_compute_max_norms, (residual, new_state, new_rates))
            largest_values = jnp.maximum(updated.largest_values, new_norms[0])
            allowance = self._compute_allowance(updated, step, horizon, offset, norms, new_norms)
            # A species that starts to grow from exactly 0 has no scale yet.
            error = jnp.where((norms[0] > 0) & (errors > 0), errors / allowance, 0).max()
            error = jnp.where(jnp.isfinite(errors).all(), error, jnp.nan)
            is_accepted = is_running & (error <= 1)
            updated = _adapt_step(updated, step, step_size, error, largest_values, horizon)
            if saves:
                row = _Schedule(offset, is_accepted * size, is_accepted * stage_count)
                saved = record_state(saved, index, row)
            new_offset = jnp.where(remaining_count > 1, offset + size, 1.0)
            new = new_offset, new_state, new_rates, new_norms
            progress = _select(is_accepted, new, (offset, state, rates, norms))
            return mark_varying((*progress, _select(is_running, updated, controller), saved))

        def is_unfinished(carry: tuple) -> Array:
            index, offset, *_, controller, _ = carry
            return (index < self.max_steps) & eqxi.unvmap_any(
                (offset < 1) & (controller.failure == 0)
            )

        zero, saved = jnp.zeros((), state.dtype), ()
        if saves:
            saved = allocate_history(_Schedule(zero, zero, jnp.zeros((), int)), self.max_steps)
        rates = self.compute_rates(arguments, start, state)
        carry = zero, state, rates, list(map(_compute_max_norms, (state, rates))), controller, saved
        count, offset, state, *_, controller, saved = lax.while_loop(
            is_unfinished,
            lambda carry: (carry[0] + 1, *attempt_step(carry)),
            (0, *mark_varying(carry)),
        )
        is_cut_short = (offset < 1) & (controller.failure == 0)
        failure = jnp.where(is_cut_short, MAX_STEPS_REACHED, controller.failure)
        return state, controller._replace(failure=failure), (count, saved)

    def _reverse_steps(
        self,
        cotangent: State,
        requires_gradient: tuple,
        saved: tuple[Array, _Schedule],
        interval: Interval,
        state: State,
        *settings: PyTree,
    ) -> tuple:
        count, schedule = saved

        def repeat_step(interval: Interval, index: Array, state: State) -> State:
            arguments, start, duration = interval
            offset, size, stage_count = (rows[index] for rows in schedule)
            time = start + offset * duration
            rates = self.compute_rates(arguments, time, state)
            inputs = _StepInputs(arguments, time, size * duration, state, rates)
            return state + self._run_stages(inputs, jnp.maximum(stage_count, 2))

        of_state, of_interval = backpropagate(
            repeat_step, interval, requires_gradient[0], state, count, cotangent, self.saved_steps
        )
        return of_interval, of_state, *settings

    def _run_stages(self, inputs: _StepInputs, stage_count: Array) -> State:
        """Return the change over one step."""
        first = 2 * inputs.step / compute_stable_span(stage_count) * inputs.rates
        return iterate(
            self._compute_stage,
            lambda arguments, index, _: index < arguments[1] - 1,
            (inputs, stage_count),
            (first, jnp.zeros_like(first)),
            SAVED_STAGES,
        )[0]

    def _compute_stage(
        self, arguments: tuple[_StepInputs, Array], index: Array, changes: tuple[State, State]
    ) -> tuple[State, State]:
        """Stages hold changes: weights that sum to 1 only to rounding would leak a state's mass."""
        (inputs, stage_count), (last, before) = arguments, changes
        j, span = (index + 2).astype(last.dtype), compute_stable_span(stage_count)
        b, b_last, b_before = (_compute_weight(j - lag) for lag in range(3))
        time = inputs.time + inputs.step * jnp.maximum(compute_stable_span(j - 1), 2) / span
        rates = self.compute_rates(inputs.arguments, time, inputs.state + last)
        is_active = j <= stage_count
        mu = jnp.where(is_active, (2 * j - 1) / j * b / b_last, 1.0)
        nu = jnp.where(is_active, (1 - j) / j * b / b_before, 0.0)
        push = is_active * 2 * inputs.step / span * (rates - (1 - b_last) * inputs.rates)
        return mu * (last + push) + nu * before, last

    def _refine_radius(
        self, controller: Controller, point: tuple, rates: State, values: Array, probe: State
    ) -> Controller:
        """One power iteration by finite differences, with each species on its own scale."""
        arguments, time, state = point
        scales = jnp.maximum(values, controller.largest_values)
        scales = jnp.where(scales > 0, scales, jnp.where(scales.max() > 0, scales.max(), 1))[
            :, None
        ]
        # The probe lets the vector move to a region that has only now become stiff.
        vector = controller.eigenvector + 1e-2 * probe
        offset = jnp.finfo(state.dtype).eps ** 0.4 * scales
        image = (self.compute_rates(arguments, time, state + offset * vector) - rates) / offset
        image = jnp.where(jnp.isfinite(image), image, 0)
        norm = jnp.linalg.norm(image)
        return controller._replace(
            radius=_RADIUS_MARGIN * norm / jnp.linalg.norm(vector),
            # Stiff eigenvalues are negative, so the sign keeps the vector aligned with the probe.
            eigenvector=-image * jnp.linalg.norm(probe) / jnp.where(norm > 0, norm, 1),
        )

    def _compute_allowance(
        self,
        controller: Controller,
        step: Array,
        horizon: Array,
        offset: Array,
        *norms: list[Array],
    ) -> Array:
        """Each species' largest acceptable error, from its values and rates before and after."""
        (values, speeds), (new_values, new_speeds) = norms
        scales = jnp.maximum(values, new_values)
        scales = jnp.maximum(scales, _SMALLEST_SCALE * controller.largest_values)
        # The errors of a transient decay with it, so its short steps get more than their part.
        transient = _TRANSIENT_WEIGHT * (1 - offset) / (controller.step_count + 5)
        allowance = _TOLERANCE * (step / jnp.where(horizon > 0, horizon, 1) + transient) * scales
        # An instability amplifies errors that are still small beside the state.
        growth_allowance = _GROWTH_TOLERANCE * step * new_speeds + _SMALLEST_SCALE * scales
        allowance = jnp.where(
            new_speeds > speeds, jnp.minimum(allowance, growth_allowance), allowance
        )
        return jnp.maximum(
            allowance / controller.refine**2, 20 * jnp.finfo(step.dtype).eps * scales
        )


class _StepInputs(NamedTuple):
    arguments: PyTree
    time: Array
    step: Array
    state: State
    rates: State


def _compute_weight(j: Array) -> Array:
    """The weight bⱼ. With b₁ = 1, two stages are Heun's method, which creates no new extrema."""
    return jnp.where(j < 2, 1.0, compute_stable_span(j) / jnp.maximum(j * (j + 1), 1))


def _compute_max_norms(state: State) -> Array:
    return jax.vmap(compute_max_norm)(lax.stop_gradient(state))


def _select(condition: Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), first, second)


def _quantize(step_size: Array, horizon: Array) -> Array:
    exponent = jnp.floor(_STEP_SIZES_PER_DOUBLING * jnp.log2(step_size / horizon) + 1e-3)
    return horizon * 2 ** (exponent / _STEP_SIZES_PER_DOUBLING)


def _adapt_step(
    controller: Controller,
    step: Array,
    planned_step: Array,
    error: Array,
    largest_values: Array,
    horizon: Array,
) -> Controller:
    is_accepted = error <= 1
    factor = jnp.where(jnp.isnan(error), 0.2, jnp.clip(0.9 * error**-0.4, 0.1, 3))
    # A step that was shortened to end on an output says little about a longer one.
    is_truncated = is_accepted & (step < planned_step / 2)
    step_size = jnp.where(is_truncated, planned_step, jnp.minimum(factor * step, horizon))
    has_stalled = ~is_accepted & (step <= 10 * jnp.finfo(step.dtype).eps * horizon)
    return controller._replace(
        step_size=step_size,
        radius=controller.radius * jnp.where(is_accepted, 1, _RADIUS_MARGIN),
        largest_values=jnp.where(is_accepted, largest_values, controller.largest_values),
        step_count=controller.step_count + (is_accepted & (step > 0)),
        failure=jnp.where(has_stalled, NONFINITE, controller.failure),
    )

"""Adaptive integration of an ODE through a sequence of segments, each of which ends in an event.

diffrax gives the solvers and the step-size controller. The loop is here because `diffeqsolve` has
no jumps of the state. Time within a segment runs from 0 to 1, so that its bounds are parameters
of the vector field and have sensitivities like any other.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from difftumor.core.runtime import import_library
from difftumor.equations.solution import Status
from difftumor.equations.solvers import ode_errors
from difftumor.equations.solvers.loops import mark_varying, scan
from difftumor.equations.solvers.ode_sensitivities import (
    Arrays,
    Perturbation,
    augment,
    solve_differentiably,
)
from difftumor.equations.solvers.ode_steps import Rosenbrock, VectorField, compute_step

_STEPS_PER_STIFFNESS_CHECK = 128
_STEPS_WITHOUT_ROUNDING_ESTIMATE = 32  # in each segment; the estimate costs a third of a step
_POWER_ITERATIONS = 12
# A stiff system stays with the explicit solver if that needs fewer steps in total.
_MIN_STIFF_STEP_COUNT = 5000
# More growth than this in one step comes from an inflow, and not from a component's own value.
_MAX_REGROWTH_FACTOR = 1e3


class System(Protocol):
    """A piecewise ODE on a flat state. It is a pytree, and differentiable in its arrays."""

    def compute_initial_state(self) -> Array: ...

    def get_bounds(self, segment: Array) -> tuple[Array, Array]: ...

    def build_vector_field(self, segment: Array) -> VectorField: ...

    def apply_event(self, segment: Array, y: Array) -> Array: ...


class Settings(NamedTuple):
    solver: Any  # None for Tsit5, with a Rosenbrock method as the fallback
    tolerance: float
    max_steps: int  # per segment
    segment_count: int


class _Progress(NamedTuple):
    state: Arrays
    maxima: Arrays  # of the magnitudes so far
    step_size: Array  # in the model's time
    fraction: Array  # of the segment that is done
    step_count: Array  # in the segment
    status: Status
    is_stiff: Array
    is_unresolved: Array  # per component: it has decayed below the floor of the error control
    has_regrown: Array  # an unresolved component has grown again, which amplifies its error


def integrate(system: System, last_segment: Array, settings: Settings) -> tuple[Array, Status]:
    """Return the state at the end of each segment up to `last_segment`, before its event."""
    arrays, static = eqx.partition(system, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    tolerance = max(settings.tolerance, 100 * float(jnp.finfo(jnp.result_type(float)).eps))
    settings = settings._replace(tolerance=tolerance)

    def build_system(inputs: Arrays) -> System:
        return eqx.combine(structure.unflatten(inputs[1:]), static)

    def solve(inputs: Arrays, perturbations: list[Perturbation]) -> tuple[Arrays, Status]:
        return _Integrator(build_system, inputs, perturbations, settings).solve()

    (trajectory,), status = solve_differentiably(solve, mark_varying([last_segment, *leaves]))
    return trajectory, status


class _Integrator:
    """One solve of the state and its sensitivities. The first input is the last segment."""

    def __init__(
        self,
        build_system: Callable[[Arrays], System],
        inputs: Arrays,
        perturbations: list[Perturbation],
        settings: Settings,
    ) -> None:
        self.build_system, self.inputs, self.perturbations = build_system, inputs, perturbations
        self.system, self.last_segment, self.settings = build_system(inputs), inputs[0], settings
        self.duration = (
            self.system.get_bounds(inputs[0])[1] - self.system.get_bounds(jnp.asarray(0))[0]
        )

    def solve(self) -> tuple[Arrays, Status]:
        state = self._apply(lambda system: [system.compute_initial_state()], [])
        initial = _Progress(
            state,
            maxima=[jnp.zeros_like(part) for part in state],
            step_size=jnp.where(self.duration > 0, self.duration / 100, 1),
            fraction=jnp.zeros(()),
            step_count=jnp.zeros((), int),
            status=Status.successful,
            is_stiff=jnp.asarray(False),
            is_unresolved=jnp.zeros(len(state[0]), bool),
            has_regrown=jnp.asarray(False),
        )
        trajectory = [jnp.zeros((self.settings.segment_count, *part.shape)) for part in state]
        solver = self.settings.solver or import_library("diffrax").Tsit5()
        result = self._run_if(jnp.asarray(True), solver, initial, (initial, trajectory))
        if self.settings.solver is None:
            needs_fallback = result[0].is_stiff | (result[0].status == Status.max_steps_reached)
            result = self._run_if(needs_fallback, Rosenbrock(), initial, result)
        return result[1], result[0].status

    def _apply(self, function: Callable[..., Arrays], state: Arrays) -> Arrays:
        """Evaluate `function(system, y)` and its sensitivities."""
        augmented = augment(lambda x, y: function(self.build_system(x), *y), self.perturbations)
        return augmented(self.inputs, state)

    def _run_if(self, is_needed: Array, solver: Any, initial: _Progress, result: Any) -> Any:
        """Replace `result` by a solve, and repeat it without a decay floor if that mattered.

        Unlike `cond`, the loop costs nothing under `vmap` if no item needs it.
        """

        def run(carry: Any) -> Any:
            decay_floor = carry[1]
            result = scan(
                lambda progress, segment: self._pass_segment(
                    solver, decay_floor, progress, segment
                ),
                initial,
                jnp.arange(self.settings.segment_count),
            )
            return result[0].has_regrown, 0 * decay_floor, result

        decay_floor = jnp.asarray(ode_errors.DECAY_FLOOR, float)
        return _run_while(lambda carry: carry[0], run, (is_needed, decay_floor, result))[2]

    def _pass_segment(
        self, solver: Any, decay_floor: Array, progress: _Progress, segment: Array
    ) -> tuple[_Progress, Arrays]:
        is_needed, was_zero = segment <= self.last_segment, progress.state[0] == 0
        progress = progress._replace(
            maxima=[
                jnp.fmax(m, jnp.abs(x))
                for m, x in zip(progress.maxima, progress.state, strict=True)
            ],
            fraction=jnp.where(is_needed, 0.0, 1.0).astype(float),
            step_count=jnp.zeros((), int),
        )

        def is_running(progress: _Progress) -> Array:
            is_aborted = progress.is_stiff | progress.has_regrown
            return (progress.fraction < 1) & (progress.status == Status.successful) & ~is_aborted

        def take_step(progress: _Progress) -> _Progress:
            return self._take_step(solver, segment, decay_floor, was_zero, progress)

        def take_checked_steps(progress: _Progress) -> _Progress:
            limit = progress.step_count + _STEPS_PER_STIFFNESS_CHECK
            progress = _run_while(
                lambda p: is_running(p) & (p.step_count < limit), take_step, progress
            )
            return progress._replace(
                is_stiff=self._detect_stiffness(segment, progress, is_running(progress))
            )

        has_fallback = self.settings.solver is None and not isinstance(solver, Rosenbrock)
        progress = _run_while(
            is_running, take_checked_steps if has_fallback else take_step, progress
        )
        state = self._apply(lambda system, y: [system.apply_event(segment, y)], progress.state)
        is_unresolved = progress.is_unresolved & (
            jnp.abs(state[0]) <= decay_floor * progress.maxima[0]
        )
        return mark_varying(
            progress._replace(state=state, is_unresolved=is_unresolved)
        ), progress.state

    def _take_step(
        self, solver: Any, segment: Array, decay_floor: Array, was_zero: Array, progress: _Progress
    ) -> _Progress:
        """Attempt one step, and select the next step size."""
        state, maxima, fraction, tolerance = (
            progress.state,
            progress.maxima,
            progress.fraction,
            self.settings.tolerance,
        )
        start, end = self.system.get_bounds(segment)
        length, y, precision = end - start, state[0], jnp.finfo(fraction.dtype)
        is_last = progress.step_size >= (1 - fraction) * length
        increment = jnp.where(is_last, 1 - fraction, progress.step_size / length)
        step_size, time = increment * length, jnp.abs(start) + fraction * length
        allowed = ode_errors.compute_tolerances(y, y, maxima[0], tolerance, decay_floor)

        def step(system: System, y: Array) -> Arrays:
            field = _build_scaled_field(system, segment)
            return list(compute_step(solver, field, fraction, increment, y, allowed))

        results = self._apply(step, state)
        candidate, errors = results[::2], results[1::2]
        onset_weights = jnp.where(was_zero & (step_size > 0), time / step_size, 0)
        field = _build_scaled_field(self.system, segment)
        rounding_errors = lax.cond(
            progress.step_count < _STEPS_WITHOUT_ROUNDING_ESTIMATE,
            lambda: 0 * maxima[0],
            lambda: ode_errors.estimate_rounding_errors(
                lambda y: increment * field(fraction, y), y, maxima[0], tolerance
            ),
        )
        ratio = ode_errors.compute_error_ratio(
            state, candidate, errors, maxima, tolerance, decay_floor, onset_weights, rounding_errors
        )
        is_accepted, factor = _control_step_size(solver, ratio)
        next_size = factor * step_size
        # A step that the segment's end shortened says nothing against the previous size.
        next_size = jnp.where(
            is_accepted & is_last, jnp.maximum(next_size, progress.step_size), next_size
        )
        state = [
            jnp.where(is_accepted, new, old) for new, old in zip(candidate, state, strict=True)
        ]
        fraction = jnp.where(is_accepted, jnp.where(is_last, 1, fraction + increment), fraction)

        is_exhausted = (progress.step_count + 1 >= self.settings.max_steps) & (fraction < 1)
        status = Status.where(is_exhausted, Status.max_steps_reached, Status.successful)
        min_size = length * (precision.eps * fraction + precision.tiny**0.5)
        cause = Status.where(jnp.isfinite(ratio), Status.step_size_underflow, Status.nonfinite)
        status = Status.where((next_size <= min_size) & (fraction < 1), cause, status)

        old, new = jnp.abs(y), jnp.abs(state[0])
        is_below_floor = new < decay_floor * maxima[0]
        has_regrown = progress.is_unresolved & ~is_below_floor & (new < _MAX_REGROWTH_FACTOR * old)
        return progress._replace(
            state=state,
            maxima=[jnp.fmax(m, jnp.abs(x)) for m, x in zip(maxima, state, strict=True)],
            step_size=next_size,
            fraction=fraction,
            step_count=progress.step_count + 1,
            status=status,
            is_unresolved=is_below_floor & (progress.is_unresolved | (new < old)),
            has_regrown=has_regrown.any(),
        )

    def _detect_stiffness(self, segment: Array, progress: _Progress, is_running: Array) -> Array:
        """Whether steps are too many, and limited by the Jacobian's spectral radius."""
        (start, end), y = self.system.get_bounds(segment), progress.state[0]
        field, t = (
            self.system.build_vector_field(segment),
            start + progress.fraction * (end - start),
        )
        scale = progress.maxima[0]
        scale = jnp.where(scale > 0, scale, scale.max() + jnp.finfo(y.dtype).tiny ** 0.5)
        is_slow = is_running & (_MIN_STIFF_STEP_COUNT * progress.step_size < self.duration)

        def iterate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, vector, log_growth = carry
            vector = jax.jvp(lambda y: field(t, y), (y,), (vector * scale,))[1] / scale
            norm = jnp.abs(vector).max()
            return count + 1, vector / norm, log_growth + jnp.log(norm * progress.step_size)

        carry = jnp.zeros((), int), ode_errors.build_probe_vector(len(y)), jnp.zeros(())
        return _run_while(lambda c: is_slow & (c[0] < _POWER_ITERATIONS), iterate, carry)[2] > 0


def _build_scaled_field(system: System, segment: Array) -> VectorField:
    (start, end), field = system.get_bounds(segment), system.build_vector_field(segment)
    return jax.jit(lambda fraction, y: (end - start) * field(start + fraction * (end - start), y))


def _control_step_size(solver: Any, error_ratio: Array) -> tuple[Array, Array]:
    """Return whether to accept a step, and the factor for the next step size."""
    diffrax = import_library("diffrax")
    controller = diffrax.PIDController(rtol=0, atol=1, norm=jnp.abs)
    order, zero = solver.error_order(diffrax.ODETerm(lambda *_: None)), jnp.zeros(())
    state = controller.init(None, zero, zero + 1, zero, zero + 1, None, None, order)[1]
    is_accepted, start, end, *_ = controller.adapt_step_size(
        zero - 1, zero, zero, zero, None, error_ratio, order, state
    )
    return is_accepted, end - start


def _run_while(condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: Any) -> Any:
    """`lax.while_loop` that also runs inside a user's `shard_map`."""
    return lax.while_loop(condition, lambda carry: mark_varying(body(carry)), mark_varying(carry))

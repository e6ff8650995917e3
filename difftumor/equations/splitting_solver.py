"""Strang splitting of transport and reaction, with steps that follow the declared terms."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from difftumor.equations.solution import Status, record_failure
from difftumor.equations.solvers.adjoints import iterate
from difftumor.equations.solvers.grid import Field, compute_max_norm
from difftumor.equations.spatial_design import Images
from difftumor.equations.system import Observe, State, System, Terms
from difftumor.equations.transport import Fields, Transport, classify_species

_EXPECTED_STEPS = 48
_MAX_COURANT_NUMBER = 1.5  # of a step, which has two halves
_TRANSIENT_SPAN = 5.0  # A sharp start relaxes within this many units of 1 / stiffness.
_JUMP_TRANSIENT_SPAN = 12.0
_CAUSES = (Status.max_steps_reached, Status.negative_diffusivity, Status.indefinite_tensor)


class _Memory(NamedTuple):
    """What one step tells the next. `step_rate` is 0 until a first step of no length has set it."""

    velocities: Fields
    step_rate: Array
    stiffness: Array
    agents: PyTree


class _Progress(NamedTuple):
    time: Array
    fields: Fields
    memory: _Memory
    failure: Array  # 0, or 1 + an index into `_CAUSES`


class _Interval(NamedTuple):
    system: System
    end: Array
    last_jump_time: Array
    required_steps: Array
    division: Array | None
    max_steps: int
    linear_species: list[str]


@dataclass(frozen=True)
class SplittingSolver:
    """The split scheme alone: several times as fast as the default, with no error estimate.

    It suits reactions that are not stiff. Check it against `refine=8` over your priors. Step sizes
    are continuous in the parameters, and derivatives include their effect.

    Args:
        steps_per_reaction_time: Steps in 1 / r, where r is the largest ∂(rate of u)/∂u of any
            species u in any voxel.
        steps_per_efold: Further steps while the time since the start or a jump grows by e.
        min_steps: Up to the last observation. While this bound is active and `steps_per_efold` is
            0, the steps are the same for all parameters, which suits a Hessian of precise data.
    """

    steps_per_reaction_time: float = 3.0
    steps_per_efold: float = 2.0
    min_steps: float = 1.0

    def solve(
        self,
        system: System,
        observe: Observe,
        division: Array | None = None,
        max_steps: int = sys.maxsize,
    ) -> tuple[PyTree, Status]:
        """`division` divides every step, even a whole interval; `max_steps` counts before that."""
        state, species, zero = system.build_initial_state(), system.model.species, jnp.zeros(())
        coupled_species, linear_species = classify_species(system)
        velocities = dict.fromkeys(coupled_species, jnp.zeros_like(state[0]))
        # An empty interval needs a step only to carry the derivatives in its two ends.
        required_steps = _is_differentiated(
            (system.spatial.observation_times, system.spatial.jump_times)
        )
        row_bytes = state.shape[1] * state.dtype.itemsize
        agents = system.build_agents()
        agent_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(agents))
        capacity = system.count_saved_steps(
            _EXPECTED_STEPS, (len(state) + len(velocities)) * row_bytes + agent_bytes
        )

        def integrate(
            system: System, end: Array, jump: Array, state: State, memory: _Memory, status: Status
        ) -> tuple[State, _Memory, Status]:
            failure = jnp.where(status == Status.successful, zero, -1)
            fields = dict(zip(species, state, strict=True))
            progress = _Progress(system.interval_start, fields, memory, failure)
            interval = _Interval(
                system, end, jump, required_steps, division, max_steps, linear_species
            )
            # Members of a batch need unequal steps; only elasticity's matrices gain from batching.
            loop = self._run_step, _is_unfinished, interval, progress, capacity
            progress = iterate(*loop, is_sequential=not system.model.mechanical)
            state = jnp.stack([progress.fields[name] for name in species])
            for code, cause in enumerate(_CAUSES, 1):
                status = record_failure(status, progress.failure == code, cause)
            is_finite = jnp.isfinite(compute_max_norm(state) + progress.time)
            return state, progress.memory, record_failure(status, ~is_finite, Status.nonfinite)

        memory = _Memory(velocities, zero, zero, agents)
        return system.run_intervals(integrate, memory, observe, lambda memory: memory.agents)

    def _run_step(self, interval: _Interval, index: Array, progress: _Progress) -> _Progress:
        (system, end, *_), (time, fields, memory, failure) = interval, progress
        full_step = 1 / self._compute_step_density(interval, progress)
        is_planned, remaining = memory.step_rate > 0, end - time
        is_running = _is_unfinished(interval, index, progress)
        is_last = remaining <= is_planned * full_step
        step = is_running * jnp.where(is_last, remaining, is_planned * full_step)

        # Coefficients are evaluated once, at the extrapolated middle of the step.
        middle = time + step / 2
        predicted = fields | {n: fields[n] + step / 2 * v for n, v in memory.velocities.items()}
        images = system.evaluate_images(middle, [predicted[name] for name in system.model.species])
        auxiliary = {name: image for name, image in images.items() if name not in fields}
        terms = system.build_terms(middle, images)
        transport = Transport(system, middle, images, terms, step / 2, interval.linear_species)

        # With transport outermost, the error is a quarter of the reverse order's.
        new_fields, stiffness, stability_rate = transport.apply_diffusion(
            transport.apply_drift(fields)
        )
        new_fields = _apply_reactions(system, auxiliary, terms, time, step, new_fields)
        new_fields = transport.apply_drift(transport.apply_diffusion(new_fields)[0])

        reaction_rate = _estimate_reaction_rate(system, auxiliary, time, fields)
        min_rate = system.model.compute_min_step_rate(system.params, system.design)
        rates = [
            self.steps_per_reaction_time * reaction_rate,
            transport.compute_courant_rate() / _MAX_COURANT_NUMBER,
            jnp.maximum(stability_rate, min_rate) / min(system.model.refine, 1),
            self.min_steps / jnp.maximum(system.spatial.observation_times.max(), 1e-30),
        ]
        step_rate = jnp.array(rates).max()
        # A step that was cut short to end on a stop changes the velocities only in proportion.
        inertia = 0.1 * full_step * (1 - step / full_step) ** 2
        velocities = {
            name: (new_fields[name] - fields[name] + inertia * velocity) / (step + inertia)
            for name, velocity in memory.velocities.items()
        }
        refine = system.model.refine * (1.0 if interval.division is None else interval.division)
        needed_steps = index + ~is_last * refine * step_rate * (remaining - step)
        max_steps = jnp.minimum(system.model.max_steps, refine * interval.max_steps)
        checks = [(needed_steps >= max_steps, Status.max_steps_reached)]
        for is_invalid, cause in checks + system.list_checks(terms):
            code = next(code for code, known in enumerate(_CAUSES, 1) if known is cause)
            failure = jnp.where(is_running & is_invalid, code, failure)
        new_fields, agents = _advance_agents(system, time + step, step, new_fields, memory.agents)
        is_running &= remaining > 0
        memory = _Memory(
            velocities,
            jnp.where(is_running, step_rate, memory.step_rate),
            jnp.where(is_running, stiffness, memory.stiffness),
            agents,
        )
        return _Progress(jnp.where(is_last, end, time + step), new_fields, memory, failure)

    def _compute_step_density(self, interval: _Interval, progress: _Progress) -> Array:
        """Steps per unit of time."""
        (system, _, last_jump_time, *_), (_, step_rate, stiffness, _) = interval, progress.memory
        span = jnp.minimum(
            stiffness * progress.time + _TRANSIENT_SPAN,
            stiffness * (progress.time - last_jump_time) + _JUMP_TRANSIENT_SPAN,
        )
        density = step_rate + self.steps_per_efold * stiffness / span
        density *= system.model.refine
        if interval.division is not None:
            duration = interval.end - system.interval_start
            single_step = (1 - 1e-4) / jnp.where(duration > 0, duration, 1)
            density = interval.division * jnp.maximum(density, single_step)
        return jnp.where(step_rate == 0, 1.0, density)


def _apply_reactions(
    system: System, auxiliary: Images, terms: Terms, time: Array, step: Array, fields: Fields
) -> Fields:
    def compute_rates(t: Array, fields: Fields) -> Fields:
        rates = _compute_reactions(system, auxiliary, t, fields)
        return {n: system.mask_fixed_regions(terms.get(n, ()), rates[n]) for n in rates}

    return _run_lawson_step(compute_rates, system.compute_exposures, time, step, fields)


def _advance_agents(
    system: System, t: Array, step: Array, fields: Fields, agents: PyTree
) -> tuple[Fields, PyTree]:
    """Update the agents and the species that they change, unless `step` is 0."""
    if agents is None:
        return fields, None
    images = system.to_images(t, [fields[name] for name in system.model.species])
    changed, moved = system.model.advance_agents(system.params, images, agents, step, system.design)
    system.check_species("advance_agents", changed)
    new = {n: system.medium.to_field(f"{n} in advance_agents", x) for n, x in changed.items()}
    old = {name: fields[name] for name in new}
    new, agents = jax.tree.map(partial(jnp.where, step > 0), (new, moved), (old, agents))
    return fields | new, agents


def _is_unfinished(interval: _Interval, index: Array, progress: _Progress) -> Array:
    return ((index < interval.required_steps) | (progress.time < interval.end)) & (
        progress.failure == 0
    )


@jax.custom_jvp
def _is_differentiated(_: PyTree) -> Any:
    """1 if a derivative is being taken in the argument, and 0 otherwise."""
    return jnp.zeros((), int)


_is_differentiated.defjvp(lambda *_: (jnp.ones((), int), np.zeros((), jax.dtypes.float0)))


def _compute_reactions(system: System, auxiliary: Images, t: Array, fields: Fields) -> Fields:
    species = system.model.species
    images = system.to_images(t, [fields[name] for name in species], auxiliary)
    return dict(zip(species, system.compute_reactions(t, images | auxiliary), strict=True))


def _estimate_reaction_rate(system: System, auxiliary: Images, t: Array, fields: Fields) -> Array:
    """The largest diagonal entry of the reactions' Jacobian."""

    def differentiate(name: str, field: Field) -> Field:
        def compute_rate(field: Field) -> Field:
            return _compute_reactions(system, auxiliary, t, fields | {name: field})[name]

        return abs(jax.jvp(compute_rate, (field,), (jnp.ones_like(field),))[1])

    # At a quarter of its value too: a rate that is at its maximum has no slope.
    slopes = [differentiate(name, k * field) for name, field in fields.items() for k in (1, 0.25)]
    return compute_max_norm(jax.tree.reduce(jnp.maximum, slopes))


def _run_lawson_step(
    compute_rates: Callable[[Array, Fields], Fields],
    compute_exposures: Callable[[Array], dict[str, Array]],
    time: Array,
    step: Array,
    fields: Fields,
) -> Fields:
    """The classical Runge–Kutta step, with an exact integrating factor for the design's losses."""
    exposures = [compute_exposures(time + fraction * step) for fraction in (0, 0.5, 1)]

    def decay(half: int, values: Fields) -> Fields:
        before, after = exposures[half : half + 2]
        return values | {name: jnp.exp(before[name] - after[name]) * values[name] for name in after}

    def add(values: Fields, fraction: float, rates: Fields) -> Fields:
        return {name: value + fraction * step * rates[name] for name, value in values.items()}

    first = compute_rates(time, fields)
    second = compute_rates(time + step / 2, decay(0, add(fields, 1 / 2, first)))
    third = compute_rates(time + step / 2, add(decay(0, fields), 1 / 2, second))
    fourth = compute_rates(time + step, decay(1, add(decay(0, fields), 1, third)))
    middle = add(add(decay(0, add(fields, 1 / 6, first)), 1 / 3, second), 1 / 3, third)
    return add(decay(1, middle), 1 / 6, fourth)

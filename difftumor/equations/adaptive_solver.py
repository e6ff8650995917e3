"""The unsplit scheme of a PDE: all terms together, under local error control."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difftumor.equations.solution import Status, record_failure
from difftumor.equations.solvers import adaptive
from difftumor.equations.solvers.adaptive import Controller, Integrator, Interval
from difftumor.equations.system import State, System
from difftumor.equations.terms import Term

_MAX_COURANT_NUMBER = 0.5
_EXPECTED_STEPS = 160


def solve_unsplit(system: System, division: Array) -> tuple[Array, Status]:
    """The state at each observation time. The default tolerance is that of `division` = 2."""
    refine = system.model.refine * division / 2
    grid, initial_state = system.medium.grid, system.build_initial_state()
    horizon = system.spatial.observation_times.max()
    static = eqx.filter(system.crop(), eqx.is_array, inverse=True)
    integrator = Integrator(
        lambda arrays, t, state: _compute_rates(eqx.combine(arrays, static), t, state),
        lambda arrays, t, state: _compute_step_limit(eqx.combine(arrays, static), t, state),
        system.model.max_steps,
        system.count_saved_steps(
            _EXPECTED_STEPS, initial_state.size * initial_state.dtype.itemsize
        ),
    )
    # A checkerboard is the stiffest mode of diffusion; unequal weights reach that of an exchange.
    checkerboard = 1 - 2 * (sum(jnp.indices(grid.shape, sparse=True)) % 2)
    probe = jnp.outer(np.cos(np.arange(len(initial_state))), grid.inside * jnp.ravel(checkerboard))

    def integrate(
        system: System, end: Array, _: Array, state: State, controller: Controller, status: Status
    ) -> tuple[State, Controller, Status]:
        start = system.interval_start
        status = _check_terms(system, start, state, status)
        controller = controller._replace(failure=jnp.where(status == Status.successful, 0.0, -1.0))
        interval = Interval(eqx.filter(system, eqx.is_array), start, end - start)
        state, controller = integrator.integrate(interval, state, controller, probe, horizon)
        status = _check_terms(system, end, state, status)
        failure = controller.failure
        status = record_failure(
            status, failure == adaptive.MAX_STEPS_REACHED, Status.max_steps_reached
        )
        status = record_failure(status, failure == adaptive.NONFINITE, Status.nonfinite)
        return state, controller, status

    controller = Controller.initialize(initial_state, probe, horizon, refine)
    return system.run_intervals(integrate, controller, lambda t, state, agents: state)


def _compute_rates(system: System, t: Array, state: State) -> State:
    images = system.evaluate_images(t, state)
    terms, rows = system.build_terms(t, images), []
    loss_rates = jax.jvp(system.compute_exposures, (t,), (jnp.ones_like(t),))[1]
    for name, rate in zip(system.model.species, system.compute_reactions(t, images), strict=True):
        if name in loss_rates:
            rate -= loss_rates[name] * system.medium.grid.to_field(images[name])
        if name in terms:
            rate += system.compute_transport(terms[name], images[name])
        rows.append(system.mask_fixed_regions(terms.get(name, ()), rate))
    return jnp.stack(rows)


def _compute_step_limit(system: System, t: Array, state: State) -> Array:
    """The longest step in which a drift that diffusion does not damp creates no extrema."""
    rates = [
        sum(term.compute_courant_rate(system.medium) for term in terms if isinstance(term, Term))
        for terms in system.build_terms(t, system.evaluate_images(t, state)).values()
    ]
    return _MAX_COURANT_NUMBER / jnp.array([0.0, *rates]).max()


def _check_terms(system: System, t: Array, state: State, status: Status) -> Status:
    for check in system.list_checks(system.build_terms(t, system.evaluate_images(t, state))):
        status = record_failure(status, *check)
    return status

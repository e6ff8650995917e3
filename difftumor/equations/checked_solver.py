"""The default solver of a PDE: it picks a scheme, and halves its steps until they converge."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array, PyTree

from difftumor.equations.adaptive_solver import solve_unsplit
from difftumor.equations.solution import Status
from difftumor.equations.solvers.adjoints import map_sequentially, with_adjoint
from difftumor.equations.solvers.grid import compute_max_norm
from difftumor.equations.solvers.loops import mark_varying
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.equations.system import Observe, System
from difftumor.equations.terms import Diffusion, PhaseField

_SMALLEST_SCALE = 1e-3  # of a species' largest value at any observation
_MAX_SPLIT_STEPS = 256  # of an interval at the first level; more mean a stiff reaction


class _Scheme(NamedTuple):
    """`solve(system, division)` gives the states with steps that are `division` times shorter."""

    solve: Callable[[System, Array], tuple[Array, Status]]
    max_change: float
    max_halvings: int


class _Result(NamedTuple):
    states: Array
    status: Status
    division: Array
    is_fallback: Array


def _solve_split(system: System, division: Array) -> tuple[Array, Status]:
    solver = SplittingSolver(1.3, 1.0)
    return solver.solve(system, lambda t, state, agents: state, division, _MAX_SPLIT_STEPS)


# Halving second-order steps changes a solution by about three times the error that remains.
_UNSPLIT = _Scheme(solve_unsplit, 0.012, 5)
# Splitting is of first order at a sharp edge, where the change equals that error.
_SPLIT = _Scheme(_solve_split, 0.009, 3)


@dataclass(frozen=True)
class CheckedSolver:
    """Compares each solve with one whose steps are twice as long.

    Local error control alone would miss the errors that an instability amplifies later.
    """

    def solve(self, system: System, observe: Observe) -> tuple[PyTree, Status]:
        arrays, static = eqx.partition(system, eqx.is_array)
        schemes = (_SPLIT, _UNSPLIT) if _suits_splitting(system) else (_UNSPLIT,)
        states, status = _solve_checked(arrays, _Plan(static, schemes))
        return jax.vmap(observe)(system.spatial.observation_times, states, None), status


def _suits_splitting(system: System) -> bool:
    """Whether splitting is the faster scheme, and its steps, which follow the state, are safe."""
    t = system.interval_start
    images = system.evaluate_images(t, system.build_initial_state())
    terms = [term for terms in system.build_terms(t, images).values() for term in terms]
    return (
        (len(system.model.species) == 1 or len(images) > len(system.model.species))
        and all(type(term) in (Diffusion, PhaseField) for term in terms)
        and all(getattr(term, "tensor", None) is None for term in terms)
        and system.is_autonomous(images)
    )


@dataclass(frozen=True, eq=False)
class _Plan:
    """The static part of a system, and the schemes to try in turn."""

    static: System
    schemes: tuple[_Scheme, ...]

    def run(self, function: Callable[..., PyTree], arrays: System, *arguments: PyTree) -> PyTree:
        def call(arrays: System, *arguments: PyTree) -> PyTree:
            return function(eqx.combine(arrays, self.static), *arguments)

        # Members of a batch need unequal steps; only elasticity's matrices gain from batching.
        is_batched = self.static.model.mechanical
        return (call if is_batched else map_sequentially(call))(arrays, *arguments)

    def converge(self, system: System) -> _Result:
        result = _halve_until_converged(self.schemes[0], system)
        if len(self.schemes) == 1:
            return result
        has_failed = result.status != Status.successful
        result = _replace_if(
            has_failed, partial(_halve_until_converged, self.schemes[1], system), result
        )
        return result._replace(is_fallback=has_failed)

    def apply_scheme(
        self, is_fallback: Array, function: Callable[[_Scheme], PyTree], like: PyTree
    ) -> PyTree:
        """`function` of the scheme that converged; its value has the types of `like`."""
        if len(self.schemes) == 1:
            return function(self.schemes[0])
        value = jax.tree.map(jnp.zeros_like, like)
        for is_used, scheme in zip((~is_fallback, is_fallback), self.schemes, strict=True):
            value = _replace_if(is_used, partial(function, scheme), value)
        return value


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _solve_checked(arrays: System, plan: _Plan) -> tuple[Array, Status]:
    return plan.run(plan.converge, arrays)[:2]


@partial(_solve_checked.defjvp, symbolic_zeros=True)
def _differentiate_solution(plan: _Plan, primals: tuple[System], tangents: tuple[System]) -> tuple:
    """Derivatives are those of the solve with the final steps, which reverse mode repeats."""
    (arrays,), (tangent,) = primals, tangents
    result = plan.run(plan.converge, jax.lax.stop_gradient(arrays))
    is_active = jax.tree.map(
        lambda x, dx: eqx.is_inexact_array(x) and not isinstance(dx, SymbolicZero), arrays, tangent
    )
    active, inactive = eqx.partition(arrays, is_active)

    def solve(active: System, inactive: System, division: Array, scheme: _Scheme) -> Array:
        return scheme.solve(eqx.combine(active, inactive), division)[0]

    def repeat_solve(saves: bool, active: System, inactive: System, result: _Result) -> tuple:
        if saves:
            return result.states, (), ()
        inactive = eqx.combine(inactive, plan.static)
        solve_with = partial(solve, active, inactive, result.division)
        return plan.apply_scheme(result.is_fallback, solve_with, result.states), (), ()

    def pull_back(inactive: System, active: System, result: _Result, cotangent: Array) -> System:
        def pull_with(scheme: _Scheme) -> System:
            _, pull = jax.vjp(lambda x: solve(x, inactive, result.division, scheme), active)
            return pull(cotangent)[0]

        return plan.apply_scheme(result.is_fallback, pull_with, active)

    def reverse(cotangent: Array, _: PyTree, saved: tuple, *arguments: PyTree) -> tuple:
        active, inactive, result = arguments
        return plan.run(pull_back, inactive, active, result, cotangent), inactive, result

    states, of_states = jax.jvp(
        lambda active: with_adjoint(repeat_solve, reverse, active, inactive, result)[0],
        (active,),
        (jax.tree.map(lambda flag, dx: dx if flag else None, is_active, tangent),),
    )
    of_status = jax.tree.map(zero_from_primal, result.status)
    return (states, result.status), (of_states, of_status)


def _halve_until_converged(scheme: _Scheme, system: System) -> _Result:
    compute_norms = jax.vmap(jax.vmap(compute_max_norm))

    def solve_next_level(previous: _Result) -> _Result:
        division = 2 * previous.division
        states, status = scheme.solve(system, division)
        scales = compute_norms(states)
        scales = jnp.maximum(scales, _SMALLEST_SCALE * scales.max(0))
        changes = compute_norms(states - previous.states)
        has_converged = jnp.all(changes <= scheme.max_change * scales)
        # Only the first, coarsest solve may fail and be repeated.
        is_final = (division > 1) & ((status != Status.successful) | has_converged)
        status = Status.where(is_final, status, Status.inaccurate)
        return mark_varying(_Result(states, status, division, previous.is_fallback))

    def is_unfinished(result: _Result) -> Array:
        return (result.division < 2**scheme.max_halvings) & (result.status == Status.inaccurate)

    counts = len(system.spatial.observation_times), len(system.model.species)
    states = jnp.zeros((*counts, system.medium.grid.inside.size))
    first = _Result(states, Status.inaccurate, jnp.full((), 0.5, float), jnp.zeros((), bool))
    return jax.lax.while_loop(is_unfinished, solve_next_level, mark_varying(first))


def _replace_if(condition: Array, compute: Callable[[], PyTree], value: PyTree) -> PyTree:
    """`compute()` if `condition`, or else `value`. A batch skips it if no member needs it."""
    value = mark_varying(value)
    return jax.lax.cond(
        eqxi.unvmap_any(condition),
        lambda: jax.tree.map(partial(jnp.where, condition), compute(), value),
        lambda: value,
    )

"""Metropolis moves of the changepoint sampler, each at the price of one pass over the data.

Whenever a move changes a curve's shape, it shifts the curve so that its height, the mean over the
measured visits, stays put. That follows the posterior's narrowest ridge, and its Jacobian is 1.
Other ridges are followed by steps along the difference of two past draws (ter Braak and Vrugt,
2008). All steps have random sizes, so there is nothing to tune.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from difftumor.methods.changepoint.state import (
    GROWS,
    NADIR,
    REGROWS,
    REGROWTH,
    START,
    TIME,
    Arm,
    Misfit,
    State,
)

_MOUSE_MOVES, _ARM_MOVES = 10, 10  # per sweep
_SWITCH_RATE, _LEAP_RATE = 0.3, 0.45
_PARTS_MOVED = 1.3  # on average, in one random walk of a mouse

type Archive = Float[Array, "draw effect tumor mouse"]


class _Point(NamedTuple):
    state: State
    misfit: Misfit
    log_likelihood: Float[Array, " mouse"]


class _Proposal(NamedTuple):
    """For each mouse: a leap along the archive, or a walk in a few parts, at times to new fates."""

    step: Float[Array, "effect tumor mouse"]
    leaps: Array
    switch: Array  # flipping bits exchanges the fates in pairs, so each switch undoes itself
    threshold: Array


def run_metropolis_sweep(key: PRNGKeyArray, arm: Arm, state: State, archive: Archive) -> State:
    """Move all mice at once, some times; then the arm's parameters, with the mice carried along."""
    effects, tumors, mice = state.parts.shape
    for_mice, for_arm = draw_uniforms(
        key, (_MOUSE_MOVES, effects * tumors + tumors + 4, mice), (_ARM_MOVES, 6)
    )
    present = arm.present.any(0)
    averages = (archive[:, :, 0] * present).sum(-1) / present.sum()
    course = arm.course(state)
    misfit = arm.compute_misfit(course)
    point = _Point(state, misfit, arm.log_likelihood(course, misfit, state.noise_sd))
    proposals = jax.vmap(lambda u: _build_proposal(arm, state, archive, u))(for_mice)
    point, _ = lax.scan(lambda point, p: (_move_mice(arm, point, p), None), point, proposals)
    steps = jax.vmap(lambda u: _arm_step(arm, averages, u))(for_arm)
    point, _ = lax.scan(lambda point, step: (_move_arm(arm, point, step), None), point, steps)
    return point.state


def encode_for_archive(arm: Arm, state: State) -> Float[Array, "effect tumor mouse"]:
    """The parts, with each curve's height above its measurements in place of its levels."""
    course = arm.course(state)
    height = course.nadir - arm.compute_misfit(course).level
    return arm.parts(jnp.where(_is_level(arm), height, arm.values(state.parts)))


def draw_uniforms(key: PRNGKeyArray, *shapes: tuple[int, ...]) -> list[Array]:
    """Arrays of random numbers strictly inside (0, 1), from one call: each is slow to compile."""
    offsets = np.cumsum([np.prod(shape) for shape in shapes])
    flat = (jax.random.bits(key, (offsets[-1],), jnp.uint32) >> 9).astype(float)
    parts = jnp.split((flat + 0.5) / 2**23, offsets[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _draw_step(u: Array, smallest: float, largest: float, rate: Array | float = 1.0) -> Array:
    """With probability `rate`, a symmetric step of log-uniform size."""
    size = jnp.abs(2 * u - 1) / rate
    step = jnp.sign(u - 0.5) * smallest * jnp.exp(np.log(largest / smallest) * size.clip(None, 1))
    return jnp.where(size < 1, step, 0)


def _draw_difference(archive: Array, u: Array) -> Array:
    first, second = (u * len(archive)).astype(int)
    return archive[first] - archive[second]


def _build_proposal(arm: Arm, state: State, archive: Archive, u: Array) -> _Proposal:
    u_kind, u_size, u_accept, u_shared = u[:4]
    u_switch, u_parts = jnp.split(u[4:], [arm.model.tumors])
    leap = _draw_difference(archive, u_shared[np.array([0, -1])]) * _draw_step(u_size, 0.15, 1.0)
    walk = _draw_walk(arm, state, u_parts.reshape(state.parts.shape), u_size < 0.5)
    leaps = u_kind > 1 - _LEAP_RATE
    # Correlated fates must be able to switch together, as well as one at a time.
    switches = (u_kind < _SWITCH_RATE) & ((u_shared < 0.3) | (u_switch < 1 / arm.model.tumors))
    switches &= not arm.model.paper
    moves = arm.active[:, None, None] & ~(_is_level(arm) & switches.any(0))
    bits = (u_kind * (4 / _SWITCH_RATE)).astype(int).clip(1)
    return _Proposal(
        jnp.where(leaps, leap, walk) * moves, leaps, bits * switches, jnp.log(u_accept)
    )


def _move_mice(arm: Arm, old: _Point, proposal: _Proposal) -> _Point:
    state, fate = old.state, old.state.fate ^ proposal.switch
    # The past draws of an idle effect follow its wandering prior, and are no guide.
    regrowth = np.arange(len(state.mean))[:, None, None] == REGROWTH
    idle = jnp.where(regrowth, (fate > REGROWS).all(0), (fate == GROWS).all(0))
    step = jnp.where(proposal.leaps & idle & ~_is_level(arm), 0, proposal.step)
    moved = state._replace(parts=state.parts + step, fate=fate)
    # Only a switch between GROWS and REGROWS changes the rate that fits a tumor's growth.
    is_paired = proposal.switch == GROWS ^ REGROWS
    rate_offset = _estimate_rate_offset(arm, moved, is_paired) - _estimate_rate_offset(
        arm, state, is_paired
    )
    mouse_mean = np.arange(arm.model.tumors)[:, None] == 0
    moved = moved._replace(parts=moved.parts + jnp.where(regrowth & mouse_mean, rate_offset, 0))
    new, _, log_ratio = _preserve_mean_levels(arm, old, moved)
    log_priors = [arm.compute_fate_log_prior(state.stage_logits, x) for x in (fate, state.fate)]
    log_ratio += (log_priors[0] - log_priors[1]).sum(0) + new.log_likelihood - old.log_likelihood
    accept = proposal.threshold < log_ratio + arm.log_kernel(new.state) - arm.log_kernel(state)
    parts, fate = _select_accepted(accept, (new.state.parts, fate), (state.parts, state.fate))
    return _Point(
        state._replace(parts=parts, fate=fate), *_select_accepted(accept, new[1:], old[1:])
    )


def _estimate_rate_offset(arm: Arm, state: State, is_selected: Array) -> Float[Array, " mouse"]:
    """About how much higher a log rate must be after a pause, to keep a tumor's overall trend."""
    paused = jnp.exp(arm.values(state.parts)[TIME]) / arm.visits.days.max(0).clip(1)
    late = (state.fate == REGROWS) & arm.present & is_selected
    return jnp.where(late, 2.8 * paused.clip(None, 0.7) ** 2, 0).mean(0)


def _select_accepted[T](accept: Array, new: T, old: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(accept, a, b), new, old)


def _draw_walk(arm: Arm, state: State, u: Array, singly: Array) -> Array:
    """Steps in a few of the mouse means and contrasts, or `singly` in single tumors."""
    free = arm.free & arm.active[:, None]
    step = _draw_step(u, 0.1, 2.5, _PARTS_MOVED / free.sum()) * free[..., None]
    of_tumors = arm.parts(step * jnp.exp(state.log_scales[:, :1, None]))
    return jnp.where(
        arm.model.per_tumor[:, None, None] & singly, of_tumors, step * arm.scales(state)
    )


def _arm_step(arm: Arm, averages: Array, u: Array) -> tuple[Array, ...]:
    """Changes of the means, of the scales and of the noise; and the threshold to accept them."""
    edges = jnp.cumsum(jnp.append(0, _arm_move_weights(arm)))
    step = ((edges[:-1] <= u[0]) & (u[0] < edges[1:])) * _draw_step(u[1], 0.3, 2.5)
    steps = step[2:].reshape(-1, 3)
    of_means = (
        step[1] * _draw_difference(averages, u[3:5]) * arm.active
        + steps[:, 0] * u[5] * arm.prior_sd
    )
    noise_factor = jnp.exp(step[0] * 1.5 / jnp.sqrt(arm.visits.measured.sum() + 4))
    return of_means / 2.5, steps[:, 1:], noise_factor, jnp.log(u[2])


def _move_arm(arm: Arm, old: _Point, step: tuple[Array, ...]) -> _Point:
    """A step in the means, an SD or the noise, with the standardised parts held.

    These mix where the data say little about single tumors, as the Gibbs steps do where they say
    much (interweaving; Yu and Meng, 2011).
    """
    state, (of_means, of_scales, noise_factor, threshold) = old.state, step
    moved = state._replace(
        mean=state.mean + of_means,
        log_scales=state.log_scales + of_scales,
        noise_sd=state.noise_sd * noise_factor,
    )
    moved = moved._replace(parts=arm.locations(moved) + arm.scales(moved) * arm.standardize(state))
    new, mean_shift, _ = _preserve_mean_levels(arm, old, moved, switches=False)
    new = new._replace(state=new.state._replace(mean=moved.mean + mean_shift))

    def log_density(at: State, _: Misfit, log_likelihood: Array) -> Array:
        noise = arm.priors["noise_sd"].log_prob(at.noise_sd)
        noise += (1 - arm.visits.measured.sum()) * jnp.log(at.noise_sd)
        means = -(((at.mean - arm.prior_mean) / arm.prior_sd) ** 2).sum() / 2
        mice = (log_likelihood + arm.log_kernel(at) * arm.present.any(0)).sum()
        return mice + noise + means + arm.compute_scale_log_prior(at.log_scales).sum()

    return _select_accepted(threshold < log_density(*new) - log_density(*old), new, old)


def _arm_move_weights(arm: Arm) -> Array:
    """How often the noise moves, and all means; then each effect's mean, SD and mouse share."""
    shared = arm.model.per_tumor & (not arm.model.paper)
    weights = np.array([[1.0, 2.0, 0.3 * has_share] for has_share in shared])
    weights[START : START + 1] /= 4  # the data nearly always fix a tumor's start
    active = weights * arm.active[:, None]
    return jnp.append(np.array([0.08, 0.4]), 0.52 * active / active.sum())


def _is_level(arm: Arm) -> np.ndarray:
    return np.isin(np.arange(len(arm.model.effects)), [NADIR, START])[:, None, None]


def _preserve_mean_levels(
    arm: Arm, old: _Point, new: State, switches: bool = True
) -> tuple[_Point, Array, Array]:
    """`new` with its levels shifted to make up for the change of shape.

    Also the average shift of each effect, and each mouse's log Jacobian.
    """
    course, values, log_jacobian = arm.course(new), arm.values(new.parts), jnp.zeros(())
    misfit, grows = arm.compute_misfit(course), new.fate == GROWS
    in_use = np.arange(len(new.mean))[:, None, None] == jnp.where(grows, START, NADIR)
    if switches and not arm.model.paper:
        # A tumor that starts or stops regressing takes its level along to the other effect. The
        # one that falls idle takes the standardised value of the one that was.
        grew, mean, log_sd = (
            old.state.fate == GROWS,
            new.mean[:, None, None],
            new.log_scales[:, :1, None],
        )
        z = (values - mean) * jnp.exp(-log_sd)
        idle = mean + jnp.exp(log_sd) * jnp.where(grows, z[START], z[NADIR])
        level = jnp.where(grew, values[START], values[NADIR])
        values = jnp.where((grew != grows) & _is_level(arm), jnp.where(in_use, level, idle), values)
        course = course._replace(nadir=level)
        log_jacobian = ((grew.astype(float) - grows) * (log_sd[START] - log_sd[NADIR])).sum(0)
    shift = misfit.level - old.misfit.level
    shifts = jnp.where(in_use, shift, 0)
    average = shifts.sum((1, 2)) / (in_use & arm.present).sum((1, 2)).clip(1)
    log_likelihood = arm.log_likelihood(
        course._replace(nadir=course.nadir + shift), misfit, new.noise_sd
    )
    point = _Point(new._replace(parts=arm.parts(values + shifts)), misfit, log_likelihood)
    return point, average, log_jacobian

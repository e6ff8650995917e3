"""The `init`, `step` and `record` functions of the changepoint sampler, for a group of arms."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from difftumor.core.model import Params, Priors
from difftumor.methods.chains import Kernel
from difftumor.methods.changepoint.gibbs import draw_common_means, run_gibbs_sweep
from difftumor.methods.changepoint.moves import (
    Archive,
    draw_uniforms,
    encode_for_archive,
    run_metropolis_sweep,
)
from difftumor.methods.changepoint.state import GROWS, REGROWS, STAYS, Arm, State, Visits

BLOCK_SIZE = 200


class GroupState(NamedTuple):
    """One chain's state in each arm, and the normal prior that the arms' means have in common."""

    states: State
    prior_mean: Any
    prior_sd: Any


class GroupData(NamedTuple):
    """What the chains of a group have in common. `visits` and `archive` have a row per arm."""

    visits: Visits
    is_delayed: Any
    archive: Any


def initialize_group(
    rng: np.random.Generator, data: GroupData, model: Any, priors: Priors
) -> GroupState:
    """Estimate each arm's state from its data, with noise that sets the chains apart."""
    states = [
        _estimate_state(rng, Visits(*visits), model, bool(data.is_delayed))
        for visits in zip(*data.visits, strict=True)
    ]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *states)
    return GroupState(stacked, *map(np.asarray, _get_mean_priors(model, priors)))


def update_group(
    key: PRNGKeyArray, group: GroupState, data: GroupData, model: Any, priors: Priors
) -> GroupState:
    """Update all of a group once. This leaves the joint posterior invariant."""
    states, prior_mean, prior_sd = group
    arm_count, ranges = len(states.mean), data.visits.ranges
    keys = jax.random.split(key, (arm_count, 3))

    def update_arm(keys: PRNGKeyArray, state: State, visits: Visits, archive: Archive) -> State:
        arm = Arm(model, priors, visits, prior_mean, prior_sd, data.is_delayed, ranges)
        return run_gibbs_sweep(keys[1], arm, run_metropolis_sweep(keys[0], arm, state, archive))

    states = jax.vmap(update_arm)(keys, states, data.visits, data.archive)
    if f"{model.effects[0]}_arm_sd" in priors:
        sd_priors = [priors[f"{name}_arm_sd"] for name in model.effects]
        prior_mean, prior_sd = draw_common_means(
            keys[0, 2], states.mean, *_get_mean_priors(model, priors), prior_sd, sd_priors
        )
    return GroupState(states, prior_mean, prior_sd)


def record_group(key: PRNGKeyArray, group: GroupState, *_: Any) -> GroupState:
    """Store the state itself, which is a third of the size of what `decode_states` derives."""
    return group._replace(states=group.states._replace(fate=group.states.fate.astype(jnp.int8)))


KERNEL = Kernel(initialize_group, update_group, record_group, BLOCK_SIZE, vectorize=True)


@eqx.filter_jit
def decode_states(
    key: PRNGKeyArray, states: State, data: GroupData, model: Any
) -> tuple[Params, Any]:
    """The parameters and the curves of each arm, from `states` shaped (chain, draw, arm, ...)."""

    def decode(state: State, visits: Visits, u: Array) -> tuple[Params, Any]:
        arm = _build_arm(model, state, visits, data)
        return arm.to_params(state, u), jax.tree.map(jnp.transpose, arm.course(state))

    (u,) = draw_uniforms(key, states.fate.shape)
    decode_chain = jax.vmap(jax.vmap(decode), (0, None, 0))
    states = states._replace(fate=states.fate.astype(int))
    return jax.vmap(decode_chain, (0, None, 0))(states, data.visits, u)


@eqx.filter_jit
def build_archive(states: State, data: GroupData, model: Any) -> Array:
    """The archive (arm, draw, ...) of differential evolution, from `states` (draw, arm, ...)."""

    def encode(state: State, visits: Visits) -> Array:
        return encode_for_archive(_build_arm(model, state, visits, data), state)

    return jax.vmap(jax.vmap(encode), (0, None), 1)(states, data.visits)


def _build_arm(model: Any, state: State, visits: Visits, data: GroupData) -> Arm:
    """An `Arm` for computations that do not depend on the priors."""
    return Arm(model, {}, visits, state.mean, state.mean, data.is_delayed, data.visits.ranges)


def _get_mean_priors(model: Any, priors: Any) -> tuple[Array, Array]:
    normals = [priors[name] for name in model.effects]
    return jnp.array([p.loc for p in normals], float), jnp.array([p.scale for p in normals], float)


def _estimate_state(
    rng: np.random.Generator, visits: Visits, model: Any, is_delayed: bool
) -> State:
    """Fit lines through each tumor's highest, lowest and last values."""
    is_observed = visits.measured | visits.censored
    effects = np.full((7, model.tumors, model.mice), np.nan)
    fate = np.full(effects.shape[1:], REGROWS)
    for tumor, mouse in np.argwhere(is_observed.any(0)):
        index = np.flatnonzero(is_observed[:, tumor, mouse]), tumor, mouse
        t, is_censored = visits.days[index], visits.censored[index]
        y = visits.values[index] + np.where(is_censored, -1, rng.normal(0, 0.2, len(t)))
        low = int(np.median(np.flatnonzero(y <= y.min() + 0.3)))
        high = int(y[: low + 1].argmax()) if is_delayed else 0
        is_cured = low > 0 and y[-1] < y[low] + 0.5
        if is_cured:
            low = int(np.argmax(y <= y[low] + 0.5))
        segments = np.array([[0, high], [high, low], [low, -1]])
        rates = abs(np.diff(y[segments])) / np.diff(t[segments]).clip(3)
        early, falling, rising = np.log(rates.clip(0.005).ravel())
        time = t[low] if model.paper else np.log(max(t[low] - t[high], 3))
        delay = np.log(max(t[high], 2))
        effects[:, tumor, mouse] = falling, rising, time, y[low], y[0], early, delay
        if not model.paper:
            fate[tumor, mouse] = GROWS if t[low] < 5 else STAYS if is_cured else REGROWS
    effects = effects[: len(model.effects)]
    mean, sd = np.nanmedian(effects, (1, 2)), np.nanstd(effects, (1, 2)) + 0.1
    effects = np.where(np.isnan(effects), mean[:, None, None], effects)
    parts = np.linalg.inv(model.basis.T) @ effects
    parts[:, 1:] *= model.per_tumor[:, None, None]
    parts[:, 0] += rng.normal(0, 0.02, parts[:, 0].shape)
    log_scales = np.stack([np.log(sd), 0 * sd], 1)
    fields: Any = parts, fate, mean, log_scales, np.zeros(()), np.zeros((2, 3)), np.array(0.5)
    return State(*fields)

"""Gibbs steps of the changepoint sampler: an arm's parameters given its tumors, without the data.

Effects that the likelihood does not depend on, such as the nadir of a tumor that only grows, are
integrated out and then drawn afresh. Left in, they would hold the arm's means and SDs in place.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PRNGKeyArray
from numpyro.distributions import Distribution

from difftumor.methods.changepoint.moves import draw_uniforms
from difftumor.methods.changepoint.state import REGRESSION, REGROWTH, STAGE_NAMES, Arm, State

_LATTICE = 8


def run_gibbs_sweep(key: PRNGKeyArray, arm: Arm, state: State) -> State:
    effects = len(state.mean)
    # The two rates are correlated, so each waits while the other moves.
    shared = arm.model.per_tumor.any() and not arm.model.paper
    is_held = np.arange(effects) == np.array([[REGRESSION], [REGROWTH], [REGRESSION]])[: 2 + shared]
    columns = np.eye(2)[[0, 0, 1][: 2 + shared]]
    if arm.model.slopes_per_tumor and shared:
        is_held, columns = np.tile(is_held[:2], (2, 1)), np.eye(2)[[0, 0, 1, 1]]
    u, u_correlation, u_stages, u_parts = draw_uniforms(
        key, (len(is_held), 4, effects), (3,), (2, 3, 3), state.parts.shape
    )
    used = arm.find_used_effects(state)

    def update_column(state: State, inputs: Any) -> tuple[State, None]:
        return _draw_means_and_scales(arm, state, used, *inputs), None

    state, _ = lax.scan(update_column, state, (is_held, columns, u))
    state = _draw_correlation(arm, state, used, u_correlation)
    if not arm.model.paper:
        state = _draw_stage_logits(arm, state, u_stages)
    return _redraw_unused_effects(arm, state, used, _transform_to_normal(u_parts))


def draw_common_means(
    key: PRNGKeyArray,
    means: Array,
    prior_mean: Array,
    prior_sd: Array,
    arm_sd: Array,
    sd_priors: Sequence[Distribution],
) -> tuple[Array, Array]:
    """Draw the mean and SD of the arms' `means`. Their priors are normal, and `sd_priors`."""

    def posterior(sd: Array) -> tuple[Array, Array, Array]:
        return _normal_mean((means - prior_mean).T, jnp.ones(means.T.shape), sd, prior_sd)

    def log_density(log_sd: Array) -> Array:
        sd = jnp.exp(log_sd)
        log_prior = jnp.stack([prior.log_prob(sd[j]) for j, prior in enumerate(sd_priors)])
        return posterior(sd)[2] + (1 - len(means)) * log_sd + log_prior

    (u,) = draw_uniforms(key, (4, *prior_mean.shape))
    arm_sd = jnp.exp(_lattice_step(log_density, jnp.log(arm_sd), len(means), u))
    mean, sd, _ = posterior(arm_sd)
    return prior_mean + mean + sd * _transform_to_normal(u[3]), arm_sd


def _transform_to_normal(u: Array) -> Array:
    return 2**0.5 * lax.erf_inv((2 * u - 1).astype(jnp.float32)).astype(u.dtype)


def _lattice_step(
    log_density: Callable[[Array], Array], x: Array, count: Array | int, u: Array
) -> Array:
    """Draw each element of `x` from its density on a random lattice through it.

    `x` is equally likely to be any of the lattice's points, which makes the step exact. Their
    spacing suits a density that rests on `count` observations.
    """
    spacing = (0.5 + u[0]) / jnp.sqrt(1 + count)
    offsets = np.arange(_LATTICE).reshape(-1, *(1,) * x.ndim) - jnp.floor(u[1] * _LATTICE)
    log_weights = jnp.nan_to_num(jax.vmap(log_density)(x + spacing * offsets), nan=-jnp.inf)
    total = jnp.cumsum(jnp.exp(log_weights - log_weights.max(0)), 0)
    return x + spacing * (offsets[0] + (total < (1 - u[2]) * total[-1]).sum(0))


def _normal_mean(
    values: Array, weights: Array, sd: Array, prior_sd: Array
) -> tuple[Array, Array, Array]:
    """The posterior mean and SD of the values' mean, whose prior is N(0, spread²).

    Also the log marginal likelihood, without the factor 1/sd of each value.
    """
    precision = weights.sum(-1) / sd**2 + 1 / prior_sd**2
    mean = (weights * values).sum(-1) / sd**2 / precision
    squares = (weights * (values - mean[:, None]) ** 2).sum(-1) / sd**2 + (mean / prior_sd) ** 2
    return mean, precision**-0.5, -(squares + jnp.log(precision)) / 2


def _get_partner_rates(arm: Arm, state: State, used: Array) -> tuple[Array, Array]:
    """Each mouse mean's correlation with the other rate, and that rate's standardised value."""
    other = np.array([REGROWTH, REGRESSION, *range(2, len(used))])
    paired = (np.arange(len(used)) < 2)[:, None] & used[other]
    return state.correlation * paired, arm.standardize(state)[other, 0]


def _draw_means_and_scales(
    arm: Arm, state: State, used: Array, is_held: Array, column: Array, u: Array
) -> State:
    """One column of `log_scales` with the means integrated out; then the means."""
    count, (rho, partner) = used.sum(1), _get_partner_rates(arm, state, used)
    contrasts = count * arm.model.per_tumor * (arm.model.tumors - 1)
    squares = (state.parts[:, 1:] ** 2 * used[:, None]).sum((1, 2))

    def posterior(step: Array) -> tuple[Array, Array, Array]:
        at = state._replace(log_scales=state.log_scales + step[:, None] * column)
        between, within = arm.scales(at)[:, 0, 0], arm.scales(at)[:, -1, 0]
        values = state.parts[:, 0] - arm.prior_mean[:, None] - between[:, None] * rho * partner
        mean, sd, density = _normal_mean(values, used / (1 - rho**2), between, arm.prior_sd)
        density -= count * jnp.log(between) + contrasts * jnp.log(within) + squares / within**2 / 2
        return mean, sd, density + arm.compute_scale_log_prior(at.log_scales)

    evidence = jnp.where(column[0], count + contrasts, count / 8)
    step = _lattice_step(lambda x: posterior(x)[2], 0 * state.mean, evidence, u)
    mean, sd, _ = posterior(step)
    return state._replace(
        mean=jnp.where(
            is_held, state.mean, arm.prior_mean + mean + sd * _transform_to_normal(u[3])
        ),
        log_scales=state.log_scales + jnp.where(is_held, 0, step)[:, None] * column,
    )


def _draw_correlation(arm: Arm, state: State, used: Array, u: Array) -> State:
    used, both = used[:2], used[REGRESSION] & used[REGROWTH]

    def log_density(x: Array) -> Array:
        at, rho = state._replace(correlation=jnp.tanh(x)), jnp.tanh(x) * both
        first, second = arm.standardize(at)[:2, 0] * used
        squares = first**2 + (second - rho * first) ** 2 / (1 - rho**2)
        sizes = (used.sum(1) * jnp.log(arm.scales(at)[:2, 0, 0])).sum()
        prior = arm.priors["rate_concordance"].log_prob((1 + at.correlation) / 2)
        log_rest = jnp.log1p(-(at.correlation**2))
        return log_rest * (1 - both.sum() / 2) - squares.sum() / 2 - sizes + prior

    x = _lattice_step(log_density, jnp.arctanh(state.correlation), both.sum(), u)
    return state._replace(correlation=jnp.tanh(x))


def _draw_stage_logits(arm: Arm, state: State, u: Array) -> State:
    """Draw the probabilities of the stages given the fates; then their correlations."""
    trials, successes = (x.sum(1) for x in arm.model.count_stages(state.fate, arm.present))
    counts = successes * (trials - successes) / trials.clip(1), 0
    logits = state.stage_logits
    for row in range(1 + (arm.model.tumors > 1)):

        def log_density(x: Array, row: int = row, logits: Array = logits) -> Array:
            p, names = jax.nn.sigmoid(x), STAGE_NAMES[3 * row : 3 * row + 3]
            log_prior = jnp.stack([arm.priors[name].log_prob(p[i]) for i, name in enumerate(names)])
            log_likelihood = arm.compute_fate_log_prior(logits.at[row].set(x), state.fate).sum(1)
            return log_prior + jnp.log(p * (1 - p)) + log_likelihood

        logits = logits.at[row].set(_lattice_step(log_density, logits[row], counts[row], u[row]))
    return state._replace(stage_logits=logits)


def _redraw_unused_effects(arm: Arm, state: State, used: Array, normal: Array) -> State:
    """Draw the effects that are not in use from their prior."""
    z, rho = jnp.where(used[:, None], arm.standardize(state), normal), state.correlation
    first, second, rest = z[REGRESSION, 0], z[REGROWTH, 0], jnp.sqrt(1 - rho**2)
    first = jnp.where(~used[REGRESSION] & used[REGROWTH], rho * second + rest * first, first)
    second = jnp.where(used[REGROWTH], second, rho * first + rest * second)
    z = z.at[:2, 0].set(jnp.stack([first, second])) * arm.free[..., None]
    return state._replace(parts=arm.locations(state) + arm.scales(state) * z)

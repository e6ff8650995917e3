"""The changepoint Problem in the centred form that its Gibbs sampler works on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import erfc
from jaxtyping import Array, Bool, Float, Int

from difftumor.core.model import Params, Priors

# Indices among the model's effects, and among its fates.
REGRESSION, REGROWTH, TIME, NADIR, START, EARLY = range(6)
GROWS, REGROWS, STAYS = range(3)
STAGE_NAMES = tuple(
    f"p_{stage}{suffix}"
    for suffix in ("", "_mouse_correlation")
    for stage in ("regression", "lasting", "vanishing")
)


class Visits(NamedTuple):
    """An arm's data. Mice are the last axis, along which a CPU vectorises."""

    days: Float[Array, "visit tumor mouse"]
    values: Float[Array, "visit tumor mouse"]  # the limit, where censored
    measured: Bool[Array, "visit tumor mouse"]
    censored: Bool[Array, "visit tumor mouse"]

    @property
    def ranges(self) -> Int[Array, "3"]:
        """The end of the measured visits, and the start and end of the censored ones."""
        index = np.arange(self.days.shape[-3])[:, None, None]
        first = jnp.where(self.censored, index, len(index)).min()
        return jnp.stack(
            [((index + 1) * self.measured).max(), first, ((index + 1) * self.censored).max()]
        )


class Misfit(NamedTuple):
    """What a curve's shape leaves of the measured volumes, whatever its level."""

    level: Float[Array, "tumor mouse"]  # the one that fits best
    squares: Float[Array, "tumor mouse"]  # of the residuals at that level


class State(NamedTuple):
    """One chain's position in one arm."""

    parts: Float[Array, "effect tumor mouse"]  # a mouse's mean, then the contrasts of its tumors
    fate: Int[Array, "tumor mouse"]  # arbitrary for padding, which is marginalised out
    mean: Float[Array, " effect"]
    log_scales: Float[Array, "effect 2"]  # the log of the SD, and the logit of the mouse share
    correlation: Float[Array, ""]
    stage_logits: Float[Array, "2 stage"]  # of the probabilities, and of their correlations
    noise_sd: Float[Array, ""]


class Arm(NamedTuple):
    """The posterior density of an arm's `State`.

    Attributes:
        model: A `ChangepointModel`. Its curves are `Course` tuples.
        prior_mean, prior_sd: The normal prior of the means, which `SimilarArms` estimates.
        delayed: Whether the third piece is on. As a switch, it lets both shapes share a program.
        ranges: `Visits.ranges`, of all arms that are computed together.
    """

    model: Any
    priors: Priors
    visits: Visits
    prior_mean: Float[Array, " effect"]
    prior_sd: Float[Array, " effect"]
    delayed: Bool[Array, ""]
    ranges: Int[Array, "3"]

    @property
    def present(self) -> Bool[Array, "tumor mouse"]:
        return (self.visits.measured | self.visits.censored).any(0)

    @property
    def free(self) -> np.ndarray:
        """Which parts of each effect can be other than 0."""
        return (np.arange(self.model.tumors) == 0) | self.model.per_tumor[:, None]

    @property
    def active(self) -> Bool[Array, " effect"]:
        return self.delayed | (np.arange(len(self.model.effects)) < EARLY)

    def values(self, parts: Array) -> Float[Array, "effect tumor mouse"]:
        """Each tumor's own effects."""
        return _multiply_matrix(self.model.basis.T, parts)

    def parts(self, values: Array) -> Float[Array, "effect tumor mouse"]:
        """The inverse of `values`."""
        return _multiply_matrix(np.linalg.inv(self.model.basis.T), values) * self.free[..., None]

    def course(self, state: State) -> Any:
        values = jnp.where(self.active[:, None, None], self.values(state.parts), -jnp.inf)
        return self.model.lines(values, state.fate)

    def locations(self, state: State) -> Float[Array, "effect tumor 1"]:
        """The prior mean of each part."""
        return (state.mean[:, None] * (np.arange(self.model.tumors) == 0))[..., None]

    def scales(self, state: State) -> Float[Array, "effect tumor 1"]:
        """The prior SD of each part; 1 where it is not free."""
        sd, share = jnp.exp(state.log_scales[:, 0]), jax.nn.sigmoid(state.log_scales[:, 1])
        return jnp.where(self.free, self.model.scales(sd, share, state.correlation), 1)[..., None]

    def standardize(self, state: State) -> Float[Array, "effect tumor mouse"]:
        return (state.parts - self.locations(state)) / self.scales(state)

    def log_kernel(self, state: State) -> Float[Array, " mouse"]:
        """The log density of the standardised parts, for a given correlation."""
        z, rho = self.standardize(state), state.correlation
        first, second = z[REGRESSION, 0], z[REGROWTH, 0]
        coupling = (second - rho * first) ** 2 / (1 - rho**2) - second**2
        return -((z**2).sum((0, 1)) + coupling) / 2

    # Loops over the visits skip the padding, and keep XLA from working out a tumor's lines anew
    # for every visit.

    def compute_misfit(self, course: Any) -> Misfit:
        days, values, measured, _ = self.visits

        def add(i: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            residual = jnp.where(measured[i], values[i] - course._replace(nadir=0).at(days[i]), 0)
            return sums[0] + residual, sums[1] + residual**2

        total, squares = lax.fori_loop(0, self.ranges[0], add, (jnp.zeros(days.shape[1:]),) * 2)
        level = total / measured.sum(0).clip(1)
        return Misfit(level, squares - level * total)

    def log_likelihood(self, course: Any, misfit: Misfit, sd: Array) -> Float[Array, " mouse"]:
        """That of each mouse, without the factor 1/sd of each measured volume."""
        days, values, measured, censored = self.visits

        def add(i: Array, total: Array) -> Array:
            z = (values[i] - course.at(days[i])) * (1 / sd)
            return total + jnp.where(censored[i], log_normal_cdf(z), 0)

        squares = misfit.squares + measured.sum(0) * (misfit.level - course.nadir) ** 2
        return lax.fori_loop(self.ranges[1], self.ranges[2], add, -squares / sd**2 / 2).sum(0)

    def compute_fate_log_prior(self, logits: Array, fate: Array) -> Float[Array, "stage mouse"]:
        """The beta-binomial log probability of the fates of each mouse's present tumors."""
        trials, successes = self.model.count_stages(fate, self.present)
        p, rho = jax.nn.sigmoid(logits)[..., None]
        rho *= self.model.tumors > 1
        total = jnp.zeros(trials.shape)
        for k in range(self.model.tumors):
            total += jnp.where(k < successes, jnp.log((1 - rho) * p + rho * k), 0)
            total += jnp.where(k < trials - successes, jnp.log((1 - rho) * (1 - p) + rho * k), 0)
            total -= jnp.where(k < trials, jnp.log(1 - rho + rho * k), 0)
        return total

    def compute_scale_log_prior(
        self, log_scales: Float[Array, "effect 2"]
    ) -> Float[Array, " effect"]:
        sd, share = jnp.exp(log_scales[:, 0]), jax.nn.sigmoid(log_scales[:, 1])
        terms = []
        for j, name in enumerate(self.model.effects):
            of_share = self.priors.get(f"{name}_mouse_share")
            term = self.priors[f"{name}_sd"].log_prob(sd[j])
            terms.append(term + (0 if of_share is None else of_share.log_prob(share[j])))
        return jnp.stack(terms) + jnp.log(sd * share * (1 - share))

    def to_params(self, state: State, u: Float[Array, "tumor mouse"]) -> Params:
        """The model's parameters at a state, and some that it may lack. `u` is uniform."""
        z, rho = self.standardize(state), state.correlation
        z = z.at[REGROWTH, 0].set((z[REGROWTH, 0] - rho * z[REGRESSION, 0]) / jnp.sqrt(1 - rho**2))
        stages = jax.nn.sigmoid(state.stage_logits)
        params: dict[str, Any] = dict(zip(STAGE_NAMES, stages.ravel(), strict=True))
        params |= {"fate": self._draw_fate_quantiles(stages, state.fate, u).T}
        params |= {"rate_concordance": (1 + rho) / 2, "noise_sd": state.noise_sd}
        for j, name in enumerate(self.model.effects):
            params |= {name: state.mean[j], f"{name}_z": z[j, : self.free[j].sum()].T}
            params |= {f"{name}_sd": jnp.exp(state.log_scales[j, 0])}
            params |= {f"{name}_mouse_share": jax.nn.sigmoid(state.log_scales[j, 1])}
        return params

    def _draw_fate_quantiles(self, stages: Array, fate: Array, u: Array) -> Array:
        """Draw the padding's fates, then values of the `fate` parameter that give all fates."""
        is_known, index = self.present, np.arange(self.model.tumors)[:, None]
        quantiles = []
        for k in range(self.model.tumors):
            # The position of `u` within its fate's interval is uniform, and independent of it.
            cdf = self.model.compute_fate_cdf(*stages, fate, is_known)
            drawn = (u[k] >= cdf).sum(0)
            lower, upper = _select_interval(cdf, drawn)
            position = (u[k] - lower) / (upper - lower)
            fate = fate.at[k].set(jnp.where(is_known[k], fate[k], drawn))
            is_known |= index == k
            cdf = self.model.compute_fate_cdf(*stages, fate, index < k)
            lower, upper = _select_interval(cdf, fate[k])
            quantiles.append(lower + position * (upper - lower))
        return jnp.stack(quantiles)

    def find_used_effects(self, state: State) -> Bool[Array, "effect mouse"]:
        """Which effects of which mice the likelihood depends on."""
        days, _, measured, censored = self.visits
        grows = state.fate == GROWS
        is_after = (days > self.course(state).nadir_day) & (measured | censored)
        special = {REGROWTH: is_after.any(0) & (state.fate <= REGROWS), START: grows}
        used = jnp.stack([special.get(j, ~grows) for j in range(len(state.mean))])
        return (used & self.present).any(1) & self.active[:, None]


def _select_interval(cdf: Array, fate: Array) -> tuple[Array, Array]:
    """The range of quantiles that gives `fate`, for each mouse."""
    is_below = np.arange(len(cdf))[:, None] < fate
    return jnp.where(is_below, cdf, 0).max(0), jnp.where(is_below, 1, cdf).min(0)


def _multiply_matrix(matrix: np.ndarray, stack: Array) -> Array:
    """`matrix @ stack`, as sums that fuse with their neighbours: the matrix is tiny."""
    return sum((stack[:, k, None] * matrix[:, k, None] for k in range(len(matrix))), jnp.zeros(()))


def log_normal_cdf(z: Array) -> Array:
    """log Φ to 3e-5 of its size, and much faster than `log_ndtr` in double precision."""
    z = z.astype(jnp.float32)
    near, far = z.clip(-12, 6), z.clip(None, -12)
    return jnp.log(erfc(-near * 0.5**0.5) * (-6 / far)) - (far + 12) * (far - 12) / 2

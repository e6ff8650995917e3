"""Gibbs sampling of a linear regression whose coefficients can be exactly 0.

The Problem is one of `models.regression.build_regression_problems`. A sweep draws the censored
outcomes and the uncertain predictors, which makes the rest a Gaussian linear model. It then draws
which factors are included, with all coefficients and the inclusion rate integrated out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy import special
from jaxtyping import Array, PRNGKeyArray

from difftumor.core.arrays import are_equal
from difftumor.core.diagnostics import chain_diagnostics, chain_failures
from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods.chains import Chains, Kernel, run_until_converged, warm_up_chains
from difftumor.methods.entry import inference_method

_WARMUP_STEPS = 150
_MONITORED_SUBJECTS = 32
_MAX_STORED_DRAWS = 2000  # per chain
_POSITIVE_NAMES = "noise_sd", "covariate_scale", "factor_scale"
# Of the Metropolis steps, in approximate posterior SDs. The columns are the mean prediction for the
# uncensored subjects, log noise_sd, both log scales at a fixed slab, both at fixed coefficients
# (Yu and Meng, 2011), and the slab of one covariate.
_DIRECTIONS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0],  # evaluates the current state
        [0, 1, 0, 0, 0, 0, 0],
        [1.5, 1, 0, 0, 0, 0, 0],  # with few events, the mean and the scales rise together
        [1.5, 1, 1, 1, 0, 0, 0],
        [0, 0, 0, 3, 0, 0, 0],
        [0, 0, 0, 0, 0, 0, 2],  # for a category without events, only the prior bounds the slab
        *[[0, 0, 0, 0, 2, 0, 0], [0, 0, 0, 0, 0, 2, 0]] * 3,
    ]
)


class _State(NamedTuple):
    intercept: Array
    slab: Array
    noise_sd: Array
    covariate_scale: Array
    factor_scale: Array
    is_included: Array

    def to_parameters(self) -> dict[str, Any]:
        return self._asdict() | {"threshold": 1.0 - self.is_included, "inclusion_rate": 0.5}


@inference_method
def spike_and_slab(problem: Problem, *, seed: int = 0, max_draws: int = 16_000) -> Fit:
    """Sample a `FactorRegression` in four chains, until they agree or reach `max_draws`."""
    return sample_regressions([problem], seed=seed, max_draws=max_draws)[0]


def sample_regressions(
    problems: Sequence[Problem], *, seed: int = 0, max_draws: int = 16_000
) -> list[Fit]:
    """`spike_and_slab` for each of `problems`. Those of one shape run in one batch."""
    for problem in problems:
        _validate_problem(problem)
    runs = [Chains(_KERNEL, problem, seed=(seed, i)) for i, problem in enumerate(problems)]
    warm_up_chains(runs, _WARMUP_STEPS)
    run_until_converged(runs, _diagnose_run, draws=750, max_draws=max_draws, growth=1.5)
    return list(map(_build_fit, runs))


def _validate_problem(problem: Any) -> None:
    priors, noise = problem.priors, problem.noise
    if not (
        hasattr(problem.model, "is_factor")
        and hasattr(getattr(noise, "noise", None), "sd")
        and np.all(np.isneginf(getattr(noise, "lower", 0)))
        and problem.earlier is None
        and set(priors) == {*problem.model.parameters, "noise_sd"}
        and isinstance(priors["intercept"], dist.Normal)
        and isinstance(priors["inclusion_rate"], dist.Beta)
        and all(isinstance(priors[n], dist.LogNormal | dist.InverseGamma) for n in _POSITIVE_NAMES)
        and all(
            are_equal(priors[n], problem.model.parameters[n].prior) for n in ("slab", "threshold")
        )
    ):
        raise InputError(
            "spike_and_slab needs a Problem with the model, noise and prior families of "
            f"build_regression_problems; got one of {problem.model.name}. Use `smc`."
        )


def _initialize_state(rng: np.random.Generator, problem: Any) -> _State:
    model, observed = problem.model, np.asarray(problem.observed)
    scales = (np.nanstd(observed) or 1.0) * rng.uniform([0.3, 0.1, 0.05], [1.5, 1.0, 0.5])
    slab, uniform = rng.standard_normal(len(model.is_factor)), rng.random(len(model.is_factor))
    is_included = model.is_covariate | (model.is_factor & (uniform < rng.uniform(0, 0.3)))
    return _State(np.nanmean(observed), slab, *scales, is_included)  # pyright: ignore


def _run_sweep(key: PRNGKeyArray, state: _State, problem: Any) -> _State:
    keys, model, prior = jax.random.split(key, 3), problem.model, problem.priors["intercept"]
    present, width = ~jnp.isnan(problem.observed), len(state.slab) + 1
    # Each call of the generator is slow to compile, so all updates share these two.
    sizes = np.cumsum([len(_DIRECTIONS), len(present), 5 * width]).tolist()
    normals = jnp.split(jax.random.normal(keys[0], sizes[-1:]), sizes[:-1])
    uniforms = jnp.split(jax.random.uniform(keys[1], sizes[-1:]), sizes[:-1])
    column_normals, column_uniforms = normals[2].reshape(5, -1), uniforms[2].reshape(5, -1)
    state = _update_scales(normals[0], uniforms[0], state, problem)
    predictors, outcome = _draw_latent_data(keys[2], uniforms[1], state, problem)

    # Given a local scale, a slab that is Student t with 3 degrees of freedom is Gaussian.
    squares = column_normals[:4, :-1] ** 2
    chi_square = squares[:3].sum(0) + state.is_included * squares[3]
    local_scale = jnp.sqrt((3 + state.is_included * state.slab**2) / chi_square)
    scale = jnp.where(model.is_factor, state.factor_scale, state.covariate_scale) * local_scale

    # The intercept and the outcome follow the predictors. In `gram`, all priors are N(0, 1).
    table = jnp.pad(predictors * present[:, None], ((0, 0), (0, 2))).at[:, -2].set(present)
    table = table.at[:, -1].set(jnp.where(present, outcome - prior.loc, 0))
    scale = jnp.append(scale, jnp.array([prior.scale, 1])) / state.noise_sd
    gram = table.T @ table * jnp.outer(scale, scale)
    thresholds = special.logit(column_uniforms[:4])
    swept, is_included = _draw_inclusion(thresholds, state.is_included, gram, problem)
    values = _draw_coefficients(column_normals[4], swept, is_included)

    # The SD's conditional under a log-uniform prior is the proposal of a Metropolis-Hastings step.
    residuals = table @ (scale * jnp.append(-values * is_included, 1))
    ratio = jnp.sqrt(residuals @ residuals / jnp.sum(normals[1] ** 2, where=present))
    log_priors = problem.priors["noise_sd"].log_prob(state.noise_sd * jnp.array([1, ratio]))
    is_accepted = ratio * jnp.exp(log_priors[1] - log_priors[0]) > column_uniforms[4, 0]
    return state._replace(
        intercept=prior.loc + prior.scale * values[-1],
        slab=local_scale * values[:-1],
        noise_sd=state.noise_sd * jnp.where(is_accepted, ratio, 1),
        is_included=is_included[:-1],
    )


def _update_scales(normals: Array, uniforms: Array, state: _State, problem: Any) -> _State:
    """Run Metropolis steps on the Problem's likelihood, which latent outcomes do not constrain."""
    model, is_event = problem.model, problem.observed < problem.noise.upper
    groups = jnp.stack([model.is_covariate, model.is_factor]) & state.is_included
    is_selected = groups[0] & (groups[0].cumsum() == jnp.ceil(uniforms[0] * groups[0].sum()))
    center = is_event @ problem.design.mean / is_event.sum().clip(1)

    def compute_mean(state: _State) -> Array:
        return state.intercept + center @ model.compute_coefficients(state.to_parameters())

    def apply_offset(offset: Array) -> _State:
        moved = state._replace(
            noise_sd=state.noise_sd * jnp.exp(offset[1]),
            covariate_scale=state.covariate_scale * jnp.exp(offset[2] + offset[4]),
            factor_scale=state.factor_scale * jnp.exp(offset[3] + offset[5]),
            slab=(state.slab + offset[6] * is_selected) * jnp.exp(-offset[4:6] @ groups),
        )
        shift = offset[0] + compute_mean(state) - compute_mean(moved)
        return moved._replace(intercept=state.intercept + shift)

    def run_step(carry: tuple[Array, Array], inputs: tuple[Array, Array]) -> tuple[Any, None]:
        offset = carry[0] + inputs[0]
        params = apply_offset(offset).to_parameters()
        log_jacobian = offset[1:6].sum() - offset[4:6] @ groups.sum(1)
        log_density = problem.log_likelihood(params) + log_jacobian
        for name in ("intercept", *_POSITIVE_NAMES):
            log_density += problem.priors[name].log_prob(params[name])
        log_density -= 2 * jnp.log1p(params["slab"] ** 2 / 3).sum(where=state.is_included)
        is_accepted = log_density - jnp.log(inputs[1]) > carry[1]
        proposal = offset, log_density
        return jax.tree.map(lambda *x: jnp.where(is_accepted, *x), proposal, carry), None

    error, errors = is_event.sum().clip(1) ** -0.5, (groups.sum(1) + 2) ** -0.5
    widths = jnp.array([error * jnp.nanstd(problem.observed), error, error, error, *errors, 1])
    steps, initial = normals[:, None] * _DIRECTIONS * widths, (jnp.zeros(7), jnp.array(-jnp.inf))
    return apply_offset(lax.scan(run_step, initial, (steps, uniforms))[0][0])


def _draw_latent_data(
    key: PRNGKeyArray, uniforms: Array, state: _State, problem: Any
) -> tuple[Array, Array]:
    """Draw each censored outcome beyond its limit, and then the predictors given the outcomes."""
    params, design, limits = state.to_parameters(), problem.design, problem.noise.upper
    mean, variance = problem.predict(params)
    sd = jnp.sqrt(variance + state.noise_sd**2)
    tail = special.ndtr((mean - limits) / sd) * uniforms
    latent = mean - sd * special.ndtri(jnp.maximum(tail, jnp.finfo(tail.dtype).tiny))
    outcome = jnp.where(problem.observed >= limits, jnp.maximum(latent, limits), problem.observed)

    def draw_predictors() -> Array:
        coefficients = problem.model.compute_coefficients(params)
        normal = jax.random.normal(key, (len(mean), len(coefficients) + 1), jnp.float32)
        errors = jnp.sqrt(design.variance) * normal[:, 1:]
        residuals = outcome - mean - errors @ coefficients - state.noise_sd * normal[:, 0]
        gain = jnp.nan_to_num(residuals / sd**2)
        return design.mean + errors + design.variance * jnp.outer(gain, coefficients)

    return lax.cond(design.variance.any(), draw_predictors, lambda: design.mean), outcome


def _draw_inclusion(
    thresholds: Array, is_included: Array, gram: Array, problem: Any
) -> tuple[Array, Array]:
    """Run a Gibbs pass over the factors for each row of the logistic `thresholds`.

    The posterior precision, swept on the included columns (Goodnight, 1979), gives the Bayes factor
    of every column at once. So each iteration goes straight to the next column that changes.
    Return that matrix, and the included columns with the intercept.
    """
    is_factor, rate = jnp.append(problem.model.is_factor, False), problem.priors["inclusion_rate"]
    is_included, width = jnp.append(is_included, True), len(is_factor)
    # A first pass sweeps the columns that are already included.
    thresholds = jnp.vstack([jnp.where(is_included, -jnp.inf, jnp.inf), thresholds])
    order = jnp.arange(thresholds.size).reshape(thresholds.shape)
    is_free = is_factor | (order < width)

    def find_next_change(start: Array, matrix: Array, current: Array) -> Array:
        pivots, others = (
            abs(jnp.diag(matrix)[:-1]),
            jnp.sum(current & is_factor) - current * is_factor,
        )
        log_odds = matrix[-1, :-1] ** 2 / pivots + jnp.where(current, 1, -1) * jnp.log(pivots)
        prior_odds = (rate.concentration1 + others) / (
            rate.concentration0 + is_factor.sum() - is_factor - others
        )
        changes = is_free & ((log_odds / 2 + jnp.log(prior_odds) > thresholds) != current)
        return order.min(where=changes & (order >= start), initial=order.size)

    def apply_change(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        position, matrix, current = carry
        index = position % width
        row, pivot = matrix[index], matrix[index, index]
        edge = (row / abs(pivot)).at[index].set(-1 / pivot)
        matrix = (matrix - jnp.outer(row, row / pivot)).at[index].set(edge).at[:, index].set(edge)
        current = current.at[index].set(~current[index])
        return find_next_change(position + 1, matrix, current), matrix, current

    initial = jnp.argmax(is_included), gram + jnp.eye(len(gram)), jnp.zeros_like(is_factor)
    return lax.while_loop(lambda carry: carry[0] < order.size, apply_change, initial)[1:]


def _draw_coefficients(normals: Array, swept: Array, is_included: Array) -> Array:
    """Draw the included coefficients, each given the earlier ones, and the others from N(0, 1)."""

    def draw_next(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pending, covariance, values = carry
        index = jnp.argmax(pending)
        column = pending * covariance[index] / jnp.sqrt(covariance[index, index])
        covariance -= jnp.outer(column, column)
        return pending.at[index].set(False), covariance, values + column * normals[index]

    initial = is_included, -swept[:-1, :-1], jnp.where(is_included, swept[-1, :-1], normals)
    return lax.while_loop(lambda carry: carry[0].any(), draw_next, initial)[2]


def _record_draw(key: PRNGKeyArray, state: _State, problem: Any) -> tuple[_State, Array]:
    """Return the state, and the predictions for some subjects, held-out ones first."""
    rows = jnp.argsort(~jnp.isnan(problem.observed))[:_MONITORED_SUBJECTS]
    return state, problem.predict(state.to_parameters())[0][rows]


_KERNEL = Kernel(_initialize_state, _run_sweep, _record_draw, block_size=250)


def _diagnose_run(run: Chains) -> dict[str, float]:
    """Check the predictions if subjects are held out, or else the slab of every predictor."""
    (states, predictions), problem = run.draws, run.data
    slab = states.slab[..., problem.model.is_covariate | problem.model.is_factor]
    scalars = [getattr(states, name) for name in ("intercept", *_POSITIVE_NAMES)]
    monitored = predictions if np.isnan(problem.observed).any() else slab
    return chain_diagnostics(np.dstack([monitored, *scalars]), 0)


def _build_fit(run: Chains) -> Fit:
    """Draw the parameters that the sweeps integrate out, from their exact conditionals."""
    problem, rng, stride = run.data, run.rng, -(-run.draw_count // _MAX_STORED_DRAWS)
    draws = {name: values[:, ::stride].copy() for name, values in run.draws[0]._asdict().items()}
    is_factor, is_included = problem.model.is_factor, draws.pop("is_included")
    count, prior = np.sum(is_included & is_factor, -1), problem.priors["inclusion_rate"]
    shapes = (
        float(prior.concentration1) + count,
        float(prior.concentration0) + is_factor.sum() - count,
    )
    draws["inclusion_rate"] = rng.beta(*shapes)
    rate = draws["inclusion_rate"][..., None]
    lower, upper = np.where(is_included, 0, rate), np.where(is_included, rate, 1)
    draws["threshold"] = rng.uniform(lower * is_factor, np.where(is_factor, upper, 1))
    key = jax.random.key(rng.integers(2**31))
    draws["factor_sd"] = problem.priors["factor_sd"].sample(key, count.shape)
    diagnostics, failures = run.diagnostics, chain_failures(run.diagnostics)
    return Fit.from_draws(
        problem, "spike-and-slab Gibbs", draws, diagnostics=diagnostics, failures=failures
    )

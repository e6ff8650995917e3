"""Hamiltonian Monte Carlo and the No-U-Turn Sampler (Hoffman and Gelman, 2014), on BlackJAX."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from difftumor.core.diagnostics import chain_diagnostics, chain_failures
from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.core.runtime import import_blackjax
from difftumor.errors import InputError
from difftumor.methods import particles
from difftumor.methods.chains import (
    Chains,
    Kernel,
    extend_chains,
    run_until_converged,
    warm_up_chains,
)
from difftumor.methods.descent import select_starts
from difftumor.methods.entry import inference_method
from difftumor.methods.modes import Mode, describe_missed_modes, search_modes, select_major_modes

_CAUTIOUS_ACCEPTANCE = 0.99
_MAX_DENSE_DIMENSION = 50
_NARROW_MODE_SCALE = 0.01
_CHECK_GROWTH = 1.4
# Limits on a trial of the mass matrix from `start`: multiples of `draws`, and tree doublings.
_TRIAL_DRAWS, _TRIAL_DEPTH = 3, 6


class _Settings(NamedTuple):
    warmup: int
    draws: int
    max_draws: int
    target_acceptance: float
    leapfrog_steps: int | None = None  # None for NUTS
    retune: bool = True


class _State(NamedTuple):
    """One chain. `divergences` and `gradients` are counts since the last `_restart_adaptation`."""

    point: Any  # BlackJAX's HMCState
    inverse_mass: Any
    step_size: Any  # BlackJAX's DualAveragingAdaptationState
    divergences: Any
    gradients: Any


class _Tuning(NamedTuple):
    target_acceptance: Any
    is_adapting: Any


@inference_method
def nuts(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 500,
    max_draws: int = 8000,
    target_acceptance: float = 0.85,
    retune: bool = True,
    starts: int = 16,
) -> Fit:
    """Posterior draws by NUTS, each chain on a device of its own.

    Chains run on until R-hat is at most 1.01 and the ESS at least 400. After a divergence they
    start again, once, with shorter steps.

    Args:
        start: A fit to start the chains from; by default the best of some prior draws. If it has
            draws, their covariance is tried as the mass matrix, which needs an eighth of the
            warm-up. Chains that do not converge with it warm up in full.
        warmup: Steps per chain that tune the sampler and are dropped.
        draws: Draws per chain between checks of convergence.
        max_draws: Draws per chain at which to give up.
        retune: False returns the chains that failed with `start`'s covariance, as not converged.
        starts: Optimiser runs that search for modes, up to 30 parameters; 0 for none. The fit
            fails if the chains miss one.
    """
    settings = _Settings(warmup, draws, max_draws, target_acceptance, retune=retune)
    return _sample(problem, seed, start, chains, settings, starts)


@inference_method
def hmc(
    problem: Problem,
    *,
    seed: int = 0,
    start: Fit | None = None,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 500,
    max_draws: int = 8000,
    target_acceptance: float = 0.85,
    leapfrog_steps: int = 8,
    starts: int = 16,
) -> Fit:
    """Posterior draws by HMC with a fixed number of leapfrog steps; otherwise like `nuts`."""
    settings = _Settings(warmup, draws, max_draws, target_acceptance, leapfrog_steps)
    return _sample(problem, seed, start, chains, settings, starts)


def _sample(
    problem: Problem,
    seed: int,
    start: Fit | None,
    chain_count: int,
    settings: _Settings,
    start_count: int,
) -> Fit:
    if chain_count < 2 or min(settings.warmup, settings.draws) < 20:
        raise InputError(
            "To judge convergence, use at least 2 chains, 20 warm-up steps and 20 draws."
        )
    method = "NUTS" if settings.leapfrog_steps is None else "HMC"
    problem.require_gradients(method)
    key, dimension = jax.random.key(seed), problem.dimension
    modes, inverse_mass = search_modes(problem, seed, start_count), None
    if (positions := _get_start_positions(problem, start, modes, seed)) is None:
        positions = select_starts(problem, key, None, chain_count, isolated_fraction=0)
    else:
        if (
            dimension <= _MAX_DENSE_DIMENSION
            and len(np.unique(positions, axis=0)) >= 10 * dimension
        ):
            inverse_mass = _estimate_inverse_mass(positions)
        positions = positions[particles.resample(key, np.zeros(len(positions)), chain_count)]

    depth = 10 if settings.retune or inverse_mass is None else _TRIAL_DEPTH
    run = Chains(
        _KERNEL, None, problem, settings.leapfrog_steps, depth, seed=seed, chain_count=chain_count
    )
    point = type(run.state.point)(positions, *particles.compute_gradients(problem, positions))
    run.state = run.state._replace(point=point)
    if inverse_mass is None or not _try_inverse_mass(run, inverse_mass, settings):
        for acceptance in sorted({settings.target_acceptance, _CAUTIOUS_ACCEPTANCE}):
            _adapt_in_windows(run, settings.warmup, max(acceptance, settings.target_acceptance))
            can_restart = acceptance < _CAUTIOUS_ACCEPTANCE
            _draw_samples(run, settings.draws, settings.max_draws, can_restart)
            if not (can_restart and run.diagnostics["divergences"]):
                break

    failures, draws = chain_failures(run.diagnostics), run.draws.reshape(-1, dimension)
    if run.diagnostics["divergences"] and settings.retune:
        # Draws avoid the points that diverge, so the probes are dispersed more widely.
        probes = draws[:: 1 + len(draws) // 128]
        probes = np.concatenate([probes, 3 * probes - 2 * draws.mean(0)])
        failures += particles.describe_non_finite_values(problem, probes)
    if len(select_major_modes(modes)) > 1:
        hint = "use smc or importance_sampling"
    else:
        hint = "start from a maximum_a_posteriori fit"
    failures += describe_missed_modes(problem, modes, draws, hint)
    return Fit.from_positions(
        problem, method, run.draws, diagnostics=run.diagnostics, failures=failures
    )


def _get_start_positions(
    problem: Problem, start: Fit | None, modes: list[Mode], seed: int
) -> np.ndarray | None:
    """Those of `start`, or draws around a mode that chains from the prior would hardly reach."""
    if start is not None:
        return particles.get_start_positions(problem, start)
    if modes and (len(modes) > 1 or modes[0].scales.min() < _NARROW_MODE_SCALE):
        major_modes = select_major_modes(modes)
        if len(major_modes) == 1 and major_modes[0].axes is not None:
            positions = major_modes[0].sample(np.random.default_rng(seed), 512)
            if not particles.evaluate(problem, positions).failed.any():
                return positions
    return None


def _try_inverse_mass(run: Chains, inverse_mass: np.ndarray, settings: _Settings) -> bool:
    """Adapt only the step size, and sample; return whether that result is final."""
    step_count = math.ceil(settings.warmup / 8)
    inverse_mass = np.stack([inverse_mass] * run.chain_count)
    _restart_adaptation(run, settings.target_acceptance, inverse_mass)
    warm_up_chains([run], step_count)
    # The chains share the median, since so short a warm-up can leave one with a tiny step.
    averages = run.state.step_size
    median = np.full(run.chain_count, np.median(averages.log_step_size_avg))
    run.state = run.state._replace(step_size=averages._replace(log_step_size_avg=median))
    draws, max_draws = settings.draws // 2, min(settings.max_draws, _TRIAL_DRAWS * settings.draws)
    if (
        run.state.gradients.mean() > step_count * 2 ** (_TRIAL_DEPTH - 1)
        and not settings.leapfrog_steps
    ):
        draws = max_draws = 10  # Trajectories this long show that the mass matrix does not fit.
    _draw_samples(run, draws, max_draws, stop_on_divergence=True)
    return not (settings.retune and chain_failures(run.diagnostics))


def _adapt_in_windows(run: Chains, step_count: int, acceptance: float) -> None:
    """Warm up on Stan's schedule: each window's draws give the next window's mass matrix."""
    schedule = np.asarray(import_blackjax().adaptation.window_adaptation.build_schedule(step_count))
    window_bounds = [int(schedule[:, 0].argmax()), *(np.flatnonzero(schedule[:, 1]) + 1).tolist()]
    _restart_adaptation(run, acceptance, run.state.inverse_mass)
    warm_up_chains([run], window_bounds[0])
    for window_size in np.diff(window_bounds).tolist():
        run.discard_draws()
        extend_chains([run], window_size)
        estimates = [
            _estimate_inverse_mass(draws) if np.ptp(draws, axis=0).all() else previous
            for draws, previous in zip(run.draws, run.state.inverse_mass, strict=True)
        ]
        _restart_adaptation(run, acceptance, np.stack(estimates))
    warm_up_chains([run], step_count - window_bounds[-1])


def _estimate_inverse_mass(positions: np.ndarray) -> np.ndarray:
    """The covariance, shrunk towards its diagonal: unlike Stan's rule, that has no fixed scale."""
    (count, dimension), variances = positions.shape, positions.var(0, dtype=float) + 1e-30
    if dimension > _MAX_DENSE_DIMENSION:
        return variances
    shrinkage = 1.0 if count < 2 * dimension else (dimension / count) ** 2
    return (1 - shrinkage) * np.cov(positions.T) + shrinkage * np.diag(variances)


def _restart_adaptation(run: Chains, acceptance: float, inverse_mass: np.ndarray) -> None:
    """Set each chain's mass matrix, and restart dual averaging from a step size that suits it."""
    old, new = (
        matrix if matrix.ndim == 2 else np.diagonal(matrix, axis1=1, axis2=2)
        for matrix in (run.state.inverse_mass, inverse_mass)
    )
    log_step = np.full(run.chain_count, -np.log(new.shape[1]) / 4)  # suits a Gaussian
    if run.step_count:
        rescaled = run.state.step_size.log_step_size_avg + np.log(old / new).max(1) / 2
        log_step = np.minimum(log_step, rescaled)
    zeros = np.zeros(run.chain_count, int)
    step_size = type(run.state.step_size)(
        log_step, log_step, zeros + 1, zeros * 0.0, log_step + np.log(10)
    )
    run.state = _State(run.state.point, inverse_mass, step_size, zeros, zeros)
    run.data = _Tuning(np.asarray(acceptance), np.True_)


def _draw_samples(run: Chains, draws: int, max_draws: int, stop_on_divergence: bool) -> None:
    run.data = run.data._replace(is_adapting=np.False_)
    run.discard_draws()
    run_until_converged(
        [run],
        lambda run: chain_diagnostics(run.draws, int(run.state.divergences.sum())),
        draws=draws,
        max_draws=max_draws,
        growth=_CHECK_GROWTH,
        stop_on_divergence=stop_on_divergence,
    )


def _init_state(rng: np.random.Generator, tuning: None, problem: Problem, *_: Any) -> _State:
    """A state with unit mass. `_sample` sets the points of all chains in one batch."""
    blackjax, ones = import_blackjax(), np.ones(problem.dimension)
    return _State(
        blackjax.mcmc.hmc.HMCState(ones, 0.0, ones),
        ones if problem.dimension > _MAX_DENSE_DIMENSION else np.diag(ones),
        blackjax.adaptation.step_size.DualAveragingAdaptationState(0.0, 0.0, 1, 0.0, 0.0),
        0,
        0,
    )


def _step_state(
    key: PRNGKeyArray,
    state: _State,
    tuning: _Tuning,
    problem: Problem,
    leapfrog_steps: int | None,
    depth: int,
) -> _State:
    blackjax, averages = import_blackjax(), state.step_size
    log_step = jnp.where(tuning.is_adapting, averages.log_step_size, averages.log_step_size_avg)
    kernel, step_size = blackjax.nuts.build_kernel(), jnp.exp(log_step)
    if leapfrog_steps is not None:
        # Trajectories of one fixed length can resonate with the posterior's shape.
        kernel, (key, jitter_key) = blackjax.hmc.build_kernel(), jax.random.split(key)
        step_size *= jax.random.uniform(jitter_key, minval=0.5)
    point, info = kernel(
        key,
        state.point,
        problem.log_density,
        step_size,
        state.inverse_mass,
        leapfrog_steps or depth,
    )
    update = blackjax.adaptation.step_size.dual_averaging_adaptation(tuning.target_acceptance)[1]
    updated = update(averages, jnp.nan_to_num(info.acceptance_rate))
    return _State(
        point,
        state.inverse_mass,
        jax.tree.map(lambda new, old: jnp.where(tuning.is_adapting, new, old), updated, averages),
        state.divergences + (info.is_divergent & ~tuning.is_adapting),
        state.gradients + info.num_integration_steps,
    )


def _get_position(key: PRNGKeyArray, state: _State, *_: Any) -> Array:
    return state.point.position


_KERNEL = Kernel(_init_state, _step_state, _get_position)

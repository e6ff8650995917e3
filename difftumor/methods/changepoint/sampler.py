"""Metropolis within Gibbs as a method, for Problems of `ChangepointModel` and `SimilarArms`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from difftumor.core.arrays import are_equal
from difftumor.core.diagnostics import chain_diagnostics, chain_failures
from difftumor.core.fit import Fit
from difftumor.core.model import Params, Priors, get_support_bounds
from difftumor.core.noise import Censored, Normal
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.methods.chains import Chains, extend_chains, run_until_converged
from difftumor.methods.changepoint.kernel import (
    BLOCK_SIZE,
    KERNEL,
    GroupData,
    build_archive,
    decode_states,
)
from difftumor.methods.changepoint.state import STAGE_NAMES, Visits
from difftumor.methods.entry import inference_method

METHOD = "Metropolis within Gibbs"
CHAIN_COUNT, DRAW_COUNT = 4, 800
MAX_SWEEPS = 256 * DRAW_COUNT
_WARM_UP_BLOCKS = 2
_ARCHIVE_SIZE = 20  # draws per chain
_LOO_DRAWS = 800


class ArmDraws(NamedTuple):
    """One arm's draws, shaped (chain, draw, ...).

    Attributes:
        model: Its `ChangepointModel`.
        params: The parameters of `model`, and `noise_sd`.
        course: The `Course` of each mouse and tumor.
        last_days: The last day of measurement of each mouse and tumor; NaN for padding.
    """

    model: Any
    params: Params
    course: Any
    last_days: np.ndarray


type Monitor = Callable[[ArmDraws], Params]


@dataclass(frozen=True, repr=False)
class ChangepointFit(Fit):
    """A Fit that also holds the draws by arm, and the chains, so that they can be extended."""

    arms: tuple[ArmDraws, ...] = field(kw_only=True)
    chains: Chains = field(kw_only=True)
    uses_solver: ClassVar[bool] = False

    @property
    def warnings(self) -> tuple[str, ...]:
        """None: each prior spans its parameter's whole range, so no bound can be widened."""
        return ()


def select_scalar_parameters(arm: ArmDraws) -> Params:
    """The default monitor: the draws of each parameter of the arm as a whole."""
    return {name: draws for name, draws in arm.params.items() if draws.ndim == 2}


@inference_method
def changepoint_gibbs(
    problem: Problem,
    *,
    monitor: Monitor = select_scalar_parameters,
    max_sweeps: int = MAX_SWEEPS,
    seed: int = 0,
) -> ChangepointFit:
    """Sample a Problem of `ChangepointModel` or `SimilarArms`, discrete fates included.

    The priors of the means must be normal, and no parameter can be fixed.

    Args:
        monitor: From an arm's draws, the named quantities whose R-hat and ESS must pass.
        max_sweeps: The length of a chain at which it stops even if they do not.
    """
    return fit_changepoint_problems([problem], [seed], monitor, max_sweeps)[0]


@inference_method
def fit_changepoint_problems(
    problems: Sequence[Problem | ChangepointFit],
    seeds: Sequence[int | Sequence[int]],
    monitor: Monitor = select_scalar_parameters,
    max_sweeps: int = MAX_SWEEPS,
) -> list[ChangepointFit]:
    """`changepoint_gibbs` for many Problems in one batch. The chains of a Fit are extended."""
    runs: dict[Chains, Problem] = {}
    for item, seed in zip(problems, seeds, strict=True):
        if isinstance(item, ChangepointFit):
            runs[item.chains] = item.problem
        else:
            runs[_initialize_chains(item, seed)] = item
    new_runs = [run for run in runs if not run.step_count]
    for _ in range(_WARM_UP_BLOCKS):
        extend_chains(new_runs, BLOCK_SIZE)
        for run in new_runs:
            _update_archive(run)
            run.discard_draws()
    fits: dict[Chains, ChangepointFit] = {}

    def diagnose(run: Chains) -> dict[str, float]:
        fits[run] = _build_fit(runs[run], run, monitor)
        if fits[run].converged:
            run.discard_draws()  # the Fit holds them, decoded
        return fits[run].diagnostics

    run_until_converged(
        list(runs),
        diagnose,
        draws=DRAW_COUNT,
        max_draws=max_sweeps,
        thin=True,
        adapt=_update_archive,
    )
    return [fits[run] for run in runs]


def compare_leave_one_out(fit: Fit, reference: Fit) -> tuple[float, float]:
    """The gain of `fit` over `reference` in leave-one-out log density, and its standard error."""
    gains = _compute_leave_one_out(fit) - _compute_leave_one_out(reference)
    return float(gains.sum()), float(gains.std() * len(gains) ** 0.5)


def _compute_leave_one_out(fit: Fit) -> np.ndarray:
    """Each leave-one-out log density, by truncated importance sampling (Ionides, 2008).

    Pareto smoothing would fail on censored values, whose density is the same in most draws.
    """
    pointwise = fit.map(fit.problem.pointwise_log_likelihood, count=_LOO_DRAWS)
    pointwise = pointwise[:, ~np.isnan(fit.problem.observed)]
    log_sum = np.logaddexp.reduce
    log_weights = np.minimum(-pointwise, log_sum(-pointwise) - np.log(len(pointwise)) / 2)
    return log_sum(log_weights + pointwise) - log_sum(log_weights)


def _initialize_chains(problem: Problem, seed: int | Sequence[int]) -> Chains:
    data, model, priors = convert_problem(problem)
    run = Chains(KERNEL, data, model, priors, seed=seed, chain_count=CHAIN_COUNT)
    archive = np.repeat(run.state.states.parts, _ARCHIVE_SIZE, 0).swapaxes(0, 1)
    run.data = data._replace(archive=archive)
    return run


def convert_problem(problem: Problem) -> tuple[GroupData, Any, Priors]:
    """The kernel's data (without an archive), arm model and scalar priors."""
    _validate_problem(problem)
    model: Any = getattr(problem.model, "arm", problem.model)
    observed, lower = (
        np.asarray(problem.observed),
        np.asarray(getattr(problem.noise, "lower", -np.inf)),
    )
    values = np.nan_to_num(np.maximum(observed, lower))
    arrays = np.broadcast_arrays(problem.design, values, observed > lower, observed <= lower)
    shape = -1, model.mice, model.tumors, observed.shape[-1]
    visits: Any = [np.reshape(x, shape).swapaxes(1, 3) for x in arrays]
    # Two pieces run as three with the delay switched off, so that both use one program.
    padded: Any = model if model.paper else replace(model, pieces=3)
    full_model = padded if model is problem.model else replace(problem.model, arm=padded)
    priors = {name: parameter.prior for name, parameter in full_model.parameters.items()}
    priors = {name: _remove_expansion(prior) for name, prior in (priors | problem.priors).items()}
    return GroupData(Visits(*visits), np.asarray(model.pieces == 3), None), padded, priors


def _remove_expansion(prior: Any) -> Any:
    return prior.base_dist if isinstance(prior, dist.ExpandedDistribution) else prior


def _validate_problem(problem: Problem) -> None:
    model: Any = getattr(problem.model, "arm", problem.model)
    noise: Any = problem.noise
    if type(noise) is Censored and np.all(np.asarray(noise.upper) == np.inf):
        noise = noise.noise
    causes = []
    if not hasattr(model, "compute_fate_cdf"):
        causes.append(f"the model must be ChangepointModel or SimilarArms; got {model.name}")
    if type(noise) is not Normal or list(noise.parameters) != ["noise_sd"] or noise.cv is not None:
        causes.append("the noise must be Normal(sd=prior), left-censored or not")
    if problem.fixed or problem.earlier is not None:
        causes.append("no parameter can be fixed, and the data must be one data set")
    if not causes:
        defaults = problem.model.parameters
        causes = [
            f"the prior of {name} is not supported"
            for name, prior in problem.priors.items()
            if not _is_supported(name, prior, defaults.get(name), problem)
        ]
    if causes:
        raise InputError(f"changepoint_gibbs cannot sample this Problem: {causes[0]}. Use `smc`.")


def _is_supported(name: str, prior: Any, default: Any, problem: Problem) -> bool:
    """Whether the Gibbs steps are exact under `prior`."""
    model: Any = getattr(problem.model, "arm", problem.model)
    noise_shape = () if model is problem.model else (len(problem.observed), 1, 1, 1)
    base = _remove_expansion(prior)
    if base.shape() or prior.shape() != (default.prior.shape() if default else noise_shape):
        return False
    if name.endswith("_z") or name == "fate":
        expected = _remove_expansion(default.prior)
        return type(base) is type(expected) and all(
            are_equal(*(np.asarray(getattr(x, key)) for x in (base, expected)))
            for key in base.arg_constraints
        )
    if name in model.effects:
        return type(base) is dist.Normal
    # The steps evaluate `log_prob` on the whole range, where NumPyro ignores a narrower support.
    is_fraction = name in STAGE_NAMES or name.endswith(("_mouse_share", "_concordance"))
    return get_support_bounds(base) == (0, 1 if is_fraction else None)


def _update_archive(run: Chains) -> None:
    """Take the steps of differential evolution from the last block of draws."""
    rows = slice(-BLOCK_SIZE, None, BLOCK_SIZE // _ARCHIVE_SIZE)
    states = jax.tree.map(lambda x: np.concatenate(x[:, rows]), run.draws.states)
    archive = build_archive(states, run.data._replace(archive=None), run.shared[0])
    run.data = run.data._replace(archive=np.asarray(archive))


def _build_fit(problem: Problem, run: Chains, monitor: Monitor) -> ChangepointFit:
    model: Any = getattr(problem.model, "arm", problem.model)
    group: Any = run.draws
    data: Any = run.data._replace(archive=None)
    key = jax.random.key(run.rng.integers(2**31))
    params, course = jax.device_get(decode_states(key, group.states, data, run.shared[0]))
    is_observed = data.visits.measured | data.visits.censored
    last_days = np.fmax.reduce(np.where(is_observed, data.visits.days, np.nan), 1).swapaxes(1, 2)
    params = {name: values for name, values in params.items() if name in problem.names}
    by_arm = [
        jax.tree.map(lambda x, index=index: x[:, :, index], (params, course))
        for index in range(len(last_days))
    ]
    arms = tuple(
        ArmDraws(model, p, c, days) for (p, c), days in zip(by_arm, last_days, strict=True)
    )
    if model is problem.model:
        draws = arms[0].params
    else:
        draws = params | {"noise_sd": params["noise_sd"][..., None, None, None]}
        for index, name in enumerate(model.effects):
            mean, sd = group.prior_mean[..., index], group.prior_sd[..., index]
            z = (params[name] - mean[..., None]) / sd[..., None]
            draws |= {name: mean, f"{name}_arm_sd": sd, f"{name}_arm_z": z}
    monitored = np.stack([values for arm in arms for values in monitor(arm).values()], -1)
    diagnostics = chain_diagnostics(monitored, 0)  # no step follows a trajectory
    failures = chain_failures(diagnostics)
    return ChangepointFit.from_draws(
        problem, METHOD, draws, diagnostics=diagnostics, failures=failures, arms=arms, chains=run
    )

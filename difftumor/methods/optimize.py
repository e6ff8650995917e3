"""Maximum likelihood and MAP, with intervals from the Laplace approximation."""

import dataclasses
import functools
from typing import Any, cast

import equinox as eqx
import numpy as np
from jaxtyping import Array

from difftumor.core.fit import Fit
from difftumor.core.problem import Problem
from difftumor.methods import particles
from difftumor.methods.descent import Optima, Optimizer, maximize_log_density, run_multistart
from difftumor.methods.entry import inference_method
from difftumor.methods.laplace import FLAT_OPTIMUM, add_intervals, check_other_modes, fit_laplace
from difftumor.methods.modes import collect_modes

_SAME_OPTIMUM = 1e-2  # of log density


@inference_method
def maximum_a_posteriori(problem: Problem, **options: Any) -> Fit:
    """The most probable parameters, and draws from the Laplace approximation for intervals.

    The approximation is Gaussian in the unbounded position, so intervals keep to the priors'
    ranges. It is checked against the true posterior at 64 draws. Where the two differ, importance
    sampling corrects the draws; if they differ much and cannot be corrected, the fit fails. So it
    does if another start finds a second mode with 2% of the posterior or more.

    Keyword Args:
        seed: For the starts and the draws.
        start: A fit whose best draws replace a quarter of the starts, and at least two.
        starts: How many prior draws to start from; 16 by default, and 4 above 30 parameters.
            From 16 on, the number grows up to 256 while the starts end at many optima.
        optimizer: An optimistix minimiser or an optax optimiser; BFGS by default.
        max_steps: Per start.
        intervals: False skips the Laplace approximation.
        correct: False skips its correction, which takes about 3,000 solves.
    """
    return _optimize(problem, "MAP", 1.0, **options)


@inference_method
def maximum_likelihood(problem: Problem, **options: Any) -> Fit:
    """Like `maximum_a_posteriori`, with the priors giving only ranges and starts."""
    return _optimize(problem, "maximum likelihood", 0.0, **options)


def _optimize(
    problem: Problem,
    method: str,
    prior_weight: float,
    *,
    seed: int = 0,
    start: Fit | None = None,
    starts: int | None = None,
    optimizer: Optimizer | None = None,
    max_steps: int = 1000,
    intervals: bool = True,
    correct: bool = True,
) -> Fit:
    problem.require_gradients(method)
    maximize = functools.partial(
        maximize_log_density,
        problem,
        prior_weight=prior_weight,
        optimizer=optimizer,
        max_steps=max_steps,
    )
    maximize_parameters = functools.partial(maximize, jacobian_weight=0.0)
    optima = run_multistart(maximize_parameters, problem, seed, start, starts, prior_weight)
    best = optima.log_density.argmax()
    params = particles.parameters_at(problem, optima.position[[best]])
    estimate = {name: values[0] for name, values in params.items()}
    log_prior = float(problem.log_prior(estimate)) if prior_weight else 0.0
    fit = Fit(
        problem,
        method,
        estimate,
        diagnostics={"log_likelihood": float(optima.log_density[best]) - log_prior},
        failures=_describe_failures(problem, optima, max_steps),
        is_posterior=bool(prior_weight),
    )
    if not intervals or fit.failures:
        return fit

    # With the Jacobian, the mode lies inside the bounds even where the estimate is on one.
    optima = maximize(optima.position[np.isfinite(optima.log_density)], jacobian_weight=1.0)
    target = problem if prior_weight else _with_flat_priors(problem)
    if not (modes := collect_modes(target, optima)):
        return dataclasses.replace(fit, failures=(FLAT_OPTIMUM,))
    position, hessian = modes[0].position, modes[0].hessian
    laplace = fit_laplace(target, position, curvature=hessian, seed=seed, correct=correct)
    return add_intervals(fit, check_other_modes(laplace, modes))


def _describe_failures(problem: Problem, optima: Optima, max_steps: int) -> tuple[str, ...]:
    best = optima.log_density.argmax()
    if names := dict.fromkeys(problem.per_coordinate(str)[optima.borders_failure[best]]):
        return (
            f"the solve fails (NaN) right beside the optimum in {', '.join(names)}, so a better "
            "one may lie beyond it",
        )
    failures = describe_optimizer_failures(optima.log_density, optima.converged, max_steps)
    return failures and failures + particles.describe_non_finite_values(problem, optima.position)


def describe_optimizer_failures(
    log_density: np.ndarray, converged: np.ndarray, max_steps: int
) -> tuple[str, ...]:
    """Return a failure unless some start converged at the highest `log_density` of all."""
    is_best = np.isfinite(log_density) & (log_density >= log_density.max() - _SAME_OPTIMUM)
    return (
        ()
        if np.any(converged & is_best)
        else (f"the optimiser did not settle in {max_steps} steps",)
    )


def _with_flat_priors(problem: Problem) -> Problem:
    flat = {name: prior.mask(cast(Array, False)) for name, prior in problem.priors.items()}
    return eqx.tree_at(lambda p: p.priors, problem, flat)

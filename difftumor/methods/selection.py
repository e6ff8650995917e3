"""Weights that compare models fitted to the same data. Each set of weights sums to 1."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from difftumor.core.fit import Fit
from difftumor.core.tracing import is_top_level
from difftumor.errors import InputError


def plausibilities(fits: Sequence[Fit], prior: Sequence[float] | None = None) -> np.ndarray:
    """Each model's posterior probability, from its evidence; by default all start equal."""
    if any(fit.log_evidence is None for fit in fits):
        raise InputError("Plausibility needs the evidence: fit by `smc` or `importance_sampling`.")
    check_comparable(fits)
    if prior is not None and not (np.shape(prior) == (len(fits),) and np.min(prior) >= 0):
        raise InputError(f"prior must hold {len(fits)} probabilities; got {prior}.")
    log_prior = 0.0 if prior is None else np.log(prior)
    return softmax(np.array([fit.log_evidence for fit in fits]) + log_prior)


def aic(fit: Fit) -> float:
    """−2 log L + 2k, for a fit by `maximum_likelihood`."""
    return _deviance(fit) + 2 * fit.problem.dimension


def bic(fit: Fit) -> float:
    """−2 log L + k log n, for a fit by `maximum_likelihood`."""
    return _deviance(fit) + fit.problem.dimension * float(np.log(fit.problem.observation_count))


def aic_weights(fits: Sequence[Fit]) -> np.ndarray:
    """Akaike weights of fits by `maximum_likelihood`."""
    check_comparable(fits)
    return softmax([-aic(fit) / 2 for fit in fits])


def bic_weights(fits: Sequence[Fit]) -> np.ndarray:
    """Schwarz weights of fits by `maximum_likelihood`."""
    check_comparable(fits)
    return softmax([-bic(fit) / 2 for fit in fits])


def _deviance(fit: Fit) -> float:
    if fit.method != "maximum likelihood":
        raise InputError(f"AIC and BIC need a fit by `maximum_likelihood`, not by {fit.method}.")
    return -2 * fit.diagnostics["log_likelihood"]


def check_comparable(fits: Sequence[Fit]) -> None:
    """Reject fits to different data, and warn of each fit that has not converged."""
    first = fits[0].problem
    for fit in fits:
        problem = fit.problem
        if not np.array_equal(problem.all_observations, first.all_observations, equal_nan=True):
            raise InputError(
                f"{problem.model.name} and {first.model.name} were fitted to different data, "
                "so they cannot be compared."
            )
        if fit.failures and is_top_level():  # `opal` lists the failures of its fits itself.
            warnings.warn(
                f"The fit of {problem.model.name} by {fit.method} has not converged, so its score "
                f"is unreliable: {fit.failures[0]}.",
                stacklevel=3,
            )

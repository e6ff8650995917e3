"""Checks of draws: convergence of chains (Vehtari et al., 2021), and contact with bounds."""

from typing import Any

import numpy as np
from numpyro.distributions import Distribution

from difftumor.core.model import get_support_bounds, is_improper, quantiles
from difftumor.core.runtime import import_library

MAX_R_HAT = 1.01
MIN_ESS = 400
# The 10% quantile of the distance to a bound, over its median, is 0.15 for an exponential density,
# 0.19 for a half-normal one, and 0.26 for a normal one whose mode is one SD inside the bound.
_PILED_QUANTILE_RATIO = 0.22
# Of the prior's median distance to the bound; for draws, and for a point estimate.
_PILED_DISTANCE, _CONTACT_DISTANCE = 0.35, 1e-4


def r_hat_and_ess(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rank-normalised R-hat, and the lesser of bulk and tail ESS, of draws (chain, draw, ...)."""
    array_stats = import_library("arviz_stats.base.array").array_stats
    if len(draws) == 1:  # ArviZ needs two chains, and splits each in half.
        draws = draws[0, draws.shape[1] % 2 :].reshape(2, -1, *draws.shape[2:])
    axes: dict[str, Any] = {"chain_axis": 0, "draw_axis": 1}
    bulk = array_stats.ess(draws, method="bulk", **axes)
    tail = array_stats.ess(draws, method="tail", prob=(0.05, 0.95), **axes)
    r_hat: Any = array_stats.rhat(draws, **axes)
    return np.asarray(r_hat), np.minimum(bulk, tail)


def chain_diagnostics(draws: np.ndarray, divergences: int) -> dict[str, float]:
    """The worst R-hat and ESS among draws shaped (chain, draw, ...)."""
    r_hat, ess = r_hat_and_ess(draws)
    return {
        "max_r_hat": float(r_hat.max()),
        "min_ess": float(ess.min()),
        "divergences": divergences,
    }


def chain_failures(diagnostics: dict[str, float]) -> tuple[str, ...]:
    """What is wrong with chains that have these diagnostics."""
    r_hat, ess, divergences = (diagnostics[k] for k in ("max_r_hat", "min_ess", "divergences"))
    checks = {
        f"the chains disagree (R-hat {r_hat:.3f}, above {MAX_R_HAT})": not r_hat <= MAX_R_HAT,
        f"the draws are worth {ess:.0f} independent ones, under {MIN_ESS}": not ess >= MIN_ESS,
        f"{divergences:.0f} trajectories diverged": divergences > 0,
    }
    return tuple(message for message, wrong in checks.items() if wrong)


def describe_bound_contact(name: str, prior: Distribution, samples: np.ndarray) -> list[str]:
    """Describe each bound of `prior` at which `samples` (draws, or one estimate) are piled."""
    messages = []
    for side, bound in zip(("lower", "upper"), get_support_bounds(prior), strict=True):
        if bound is None or is_improper(prior):
            continue
        bound = np.broadcast_to(bound, samples.shape[1:])
        nearest, decile, median = np.quantile(abs(samples - bound), [0.01, 0.1, 0.5], axis=0)
        is_piled = (len(samples) == 1) | (decile <= _PILED_QUANTILE_RATIO * median) & (
            nearest <= decile / 4
        )
        if is_piled.any():
            limit = _PILED_DISTANCE if len(samples) > 1 else _CONTACT_DISTANCE
            is_piled &= median < limit * abs(quantiles(prior, np.array([0.5]))[0] - bound)
        if is_piled.any():
            index, *other_indices = np.argwhere(is_piled).tolist()
            others = f" (like {len(other_indices)} more of its values)" if other_indices else ""
            messages.append(
                f"{name}{index or ''}{others} is piled at the {side} bound of its prior, "
                f"{bound[*index]:.4g}. Widen the prior if the value can lie beyond it."
            )
    return messages

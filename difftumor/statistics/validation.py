"""Cross-validation of regressions whose outcomes may be lower bounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from difftumor.core.fit import interval
from difftumor.statistics.glm import compute_log_likelihood

_INTERVAL_DRAWS = 4000


class Predictive(NamedTuple):
    """Each subject's point `estimate`, and a mixture of Gaussians shaped (draw, subject)."""

    estimate: np.ndarray
    mean: np.ndarray
    sd: np.ndarray

    @classmethod
    def from_normal(cls, mean: np.ndarray, sd: float) -> Predictive:
        return cls(mean, mean[None], np.full((1, len(mean)), sd))

    @classmethod
    def join_held_out(cls, predictives: Sequence[Predictive], folds: np.ndarray) -> Predictive:
        """Take each subject's prediction from the fit that held out their fold."""
        masks = [folds == fold for fold in range(len(predictives))]
        return cls(*(np.select(masks, list(parts)) for parts in zip(*predictives, strict=True)))

    def compute_log_likelihoods(self, outcome: np.ndarray, censored: np.ndarray) -> np.ndarray:
        return compute_log_likelihood((outcome - self.mean) / self.sd, self.sd, censored)[0]

    def compute_interval(self, level: float, seed: int) -> np.ndarray:
        rng, repeats = np.random.default_rng(seed), -(-_INTERVAL_DRAWS // len(self.mean))
        draws = rng.normal(self.mean, self.sd, (repeats, *self.mean.shape))
        return interval(draws.reshape(-1, draws.shape[-1]), level)


def assign_folds(censored: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return each subject's fold, stratified by `censored`."""
    order = np.lexsort((np.random.default_rng(seed).random(len(censored)), censored))
    return np.argsort(order) % fold_count


def compute_scores(
    predictives: Sequence[Predictive],
    outcome: np.ndarray,
    censored: np.ndarray,
    folds: np.ndarray,
    parameter_count: float | None = None,
) -> dict[str, Any]:
    """Score a model's fit and its held-out predictions. Without `parameter_count`, AIC is WAIC.

    Args:
        predictives: Of the fit to all subjects, and then of the fit without each fold.
    """
    fitted, held_out = predictives[0], Predictive.join_held_out(predictives[1:], folds)
    pointwise = fitted.compute_log_likelihoods(outcome, censored)
    parameter_count = parameter_count or float(pointwise.var(0).sum())
    squared_error = np.mean((outcome - held_out.estimate) ** 2)
    scores = {
        "parameters": parameter_count,
        "r2": 1 - np.mean((outcome - fitted.estimate) ** 2) / outcome.var(),
        "aic": 2 * parameter_count - 2 * _compute_log_mean(pointwise).sum(),
        "cv_r2": 1 - squared_error / outcome.var(),
        "cv_rmse": np.sqrt(squared_error),
        "cv_log_loss": -_compute_log_mean(
            held_out.compute_log_likelihoods(outcome, censored)
        ).mean(),
        "cv_c_index": compute_concordance(outcome, censored, held_out.estimate, folds),
    }
    if censored.any():  # a censored time has no residual
        explained = fitted.estimate.var() / (fitted.estimate.var() + np.mean(fitted.sd**2))
        scores |= {"r2": explained, "cv_r2": np.nan, "cv_rmse": np.nan}
    return scores | {"r2": round(scores["r2"], 12) + 0.0}


def compute_concordance(
    outcome: np.ndarray, censored: np.ndarray, predicted: np.ndarray, folds: np.ndarray
) -> float:
    """Harrell's C over pairs within a fold: across folds, the intercepts would bias it down."""
    earlier = (outcome[:, None] < outcome) | ((outcome[:, None] == outcome) & censored)
    first, second = np.nonzero(earlier & ~censored[:, None] & (folds[:, None] == folds))
    order = np.sign(predicted[second] - predicted[first])
    return float(order.mean() + 1) / 2 if len(order) else np.nan


def _compute_log_mean(log_values: np.ndarray) -> np.ndarray:
    return np.asarray(special.logsumexp(log_values, axis=0)) - np.log(len(log_values))

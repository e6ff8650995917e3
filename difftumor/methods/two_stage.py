"""The two-stage baseline: bounded least squares for each subject, and priors from the estimates."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difftumor.core.batching import batch_map
from difftumor.core.model import Model
from difftumor.methods.least_squares import bounded_least_squares

_MIN_LOG_SD = 1e-3  # Estimates that all lie on one bound have an SD of 0.


class BoundedFits(NamedTuple):
    """One row per subject. `estimates` has the model's parameters in their order."""

    estimates: np.ndarray
    predicted: np.ndarray
    sum_of_squares: np.ndarray
    converged: np.ndarray


class EmpiricalPrior(NamedTuple):
    """Independent log-normal priors, and the SD of the noise. A `noise_sd` of 0 disables them."""

    log_mean: Any
    log_sd: Any
    noise_sd: Any


def fit_within_bounds(
    model: Model,
    designs: Any,
    observed: np.ndarray,
    bounds: np.ndarray,
    prior: EmpiricalPrior | None = None,
) -> BoundedFits:
    """Fit each subject by least squares or, with a `prior`, by the MAP of its log parameters.

    All arguments but `model` have one row per subject; `bounds` is shaped (subject, 2, parameter).
    """
    zeros = np.zeros_like(bounds[:, 0])
    prior = prior or EmpiricalPrior(zeros, zeros + 1, zeros[:, 0])
    is_positive = tuple((bounds[:, 0] > 0).all(0).tolist())
    items = designs, observed, bounds, prior
    return BoundedFits(*batch_map(_fit_subject, items, model, is_positive))


def estimate_prior(fits: BoundedFits, counts: np.ndarray, rows: np.ndarray) -> EmpiricalPrior:
    """Pool the fits at `rows`; `counts` holds each subject's number of measurements."""
    rows = rows[counts[rows] > 0]
    logs = np.log(fits.estimates[rows])
    noise_sd = np.sqrt(fits.sum_of_squares[rows].sum() / counts[rows].sum())
    return EmpiricalPrior(logs.mean(0), np.maximum(logs.std(0, ddof=1), _MIN_LOG_SD), noise_sd)


def predict_rows(model: Model, values: np.ndarray, designs: Any) -> np.ndarray:
    """Predict for each row of parameter `values` and of `designs`."""
    return batch_map(_predict, (values, designs), model)


def _predict(item: tuple[Array, Any], model: Model) -> Array:
    return model(dict(zip(model.parameters, item[0], strict=True)), item[1])


def _fit_subject(item: tuple, model: Model, is_positive: tuple[bool, ...]) -> tuple[Array, ...]:
    (design, observed, bounds, prior), is_log = item, np.array(is_positive)

    def constrain(point: Array) -> Array:
        return jnp.where(is_log, jnp.exp(point * is_log), point)

    def compute_residuals(point: Array) -> Array:
        errors = _predict((constrain(point), design), model) - observed
        penalties = prior.noise_sd * (point - prior.log_mean) / prior.log_sd
        return jnp.append(jnp.where(jnp.isnan(observed), 0, errors), penalties)

    bounds = jnp.where(is_log, jnp.log(jnp.abs(bounds)), bounds)
    optimum = bounded_least_squares(compute_residuals, *bounds)
    estimate = constrain(optimum.point)
    predicted = _predict((estimate, design), model)
    errors = jnp.where(jnp.isnan(observed), 0, predicted - observed)
    return estimate, predicted, errors @ errors, optimum.converged

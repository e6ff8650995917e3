"""The baselines: the procedure of Tariq et al. (2016), and two rules of thumb."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.model import quantiles
from difftumor.io.courses import Cohort
from difftumor.methods.two_stage import BoundedFits, EmpiricalPrior, fit_within_bounds
from difftumor.models.radiotherapy import LAWS, Course, Growth, Radiotherapy, scale_priors

BOUNDS = {
    "growth_rate": (0.001, 0.086),
    "radiosensitivity": (0.0338, 0.753),
    "capacity": (1.0, 10.0),  # times the largest volume seen
    "clearance_rate": (0.0045, 0.2),
}
_PRIOR_TAILS = np.array([0.001, 0.999])
_MAX_GRID_SIZE = 500


def fit_patients(
    model: Growth | Radiotherapy, cohort: Cohort, prior: EmpiricalPrior | None = None
) -> BoundedFits:
    """Fit each tumor's relative volumes by least squares or, with a row of priors each, by MAP."""
    progress.status(f"Fitting {model.name} to each patient")
    bounds = compute_bounds(model, cohort)
    return fit_within_bounds(model, Course(*cohort.courses), cohort.relative, bounds, prior)


def compute_bounds(model: Growth | Radiotherapy, cohort: Cohort) -> np.ndarray:
    """The paper's bounds where it has them; else all but the tails of the priors."""
    is_in_paper = isinstance(model, Radiotherapy) and type(model.law) in LAWS.values()
    priors = scale_priors(model, *((1, 1) if cohort.treated else cohort.compute_scales()))
    largest = cohort.volumes.max(1) / cohort.volumes[:, 0]
    bounds = np.empty((len(cohort), 2, len(priors)))
    for index, (name, prior) in enumerate(priors.items()):
        if is_in_paper or name not in model.law.parameters:
            bounds[..., index] = np.outer(largest if name == "capacity" else 1, BOUNDS[name])
        else:
            bounds[..., index] = quantiles(prior, _PRIOR_TAILS)
    return bounds


def build_fits_table(
    model: Growth | Radiotherapy, cohort: Cohort, fits: BoundedFits
) -> pd.DataFrame:
    """Estimates, %RMSE and AIC. They are left empty where the scans cannot determine them."""
    size, counts = len(model.parameters), np.maximum(cohort.counts, 1)
    mean_square = fits.sum_of_squares / counts
    # An exact fit, as of a volume that never changes, would have an infinite likelihood.
    deviance = counts * (np.log(2 * np.pi * np.maximum(mean_square, 1e-12)) + 1)
    on_bound = np.isclose(fits.estimates[:, None], compute_bounds(model, cohort), 1e-6, 0).any(1)
    names, is_determined = np.array(list(model.parameters)), cohort.counts >= size
    estimates = np.where(is_determined[:, None], fits.estimates, np.nan)
    failures = [~is_determined, ~fits.converged]
    columns = {
        "patient": cohort.names,
        "model": model.name,
        "scans": cohort.counts + 1,
        "status": np.select(failures, ["too few scans", "not settled"], "fitted"),
        "rmse_percent": np.where(is_determined, 100 * np.sqrt(mean_square), np.nan),
        "aic": np.where(cohort.counts > size, deviance + 2 * (size + 1), np.nan),
        "on_bound": [" ".join(names[row]) for row in on_bound & is_determined[:, None]],
    }
    return pd.DataFrame(columns | dict(zip(model.parameters, estimates.T, strict=True)))


def predict_last_value(cases: Cohort) -> np.ndarray:
    return np.repeat(cases.last_volumes[:, None], cases.seen.shape[1], 1)


def predict_cohort_change(
    cases: Cohort, cohorts: Sequence[Cohort], cohort_indices: np.ndarray
) -> np.ndarray:
    """The last value, times the change since then in a cohort's mean relative volume."""
    predicted = predict_last_value(cases)
    for index, cohort in enumerate(cohort[cohort.counts > 0] for cohort in cohorts):
        grid, rows = np.unique(cohort.days), cohort_indices == index
        if len(grid) > _MAX_GRID_SIZE:
            grid = np.quantile(grid, np.linspace(0, 1, _MAX_GRID_SIZE))
        series = zip(cohort.days, cohort.volumes, cohort.counts + 1, strict=True)
        mean = np.mean([np.interp(grid, d[:n], v[:n] / v[0]) for d, v, n in series], axis=0)
        before = np.interp(cases.last_days[rows], grid, mean)[:, None]
        after = np.interp(cases.days[rows, 1:], grid, mean)
        predicted[rows] *= np.divide(after, before, out=np.ones_like(after), where=before > 0)
    return predicted

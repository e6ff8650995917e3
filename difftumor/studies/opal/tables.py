"""OPAL's tables of sensitivities, areas, validation and parameters."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import optimize, special

from difftumor import progress
from difftumor.core.fit import interval
from difftumor.methods.opal import Selection
from difftumor.studies.opal.stages import Stage

_DRAWS_OF_OTHER_MODELS = 512


def sensitivity_table(selection: Selection) -> pd.DataFrame:
    return _stacked({name: c.screening.table for name, c in selection.candidates.items()})


def parameter_table(selection: Selection) -> pd.DataFrame:
    """After calibration, and after the update with the validation visits."""
    parts = {}
    for name, candidate in selection.candidates.items():
        fits = {
            "calibration": candidate.calibrated,
            "validation": candidate.validation and candidate.validation.updated,
        }
        if found := {k: fit.summary(selection.settings.level) for k, fit in fits.items() if fit}:
            parts[name] = _stacked(found, "stage")
    return _stacked(parts)


def validation_table(selection: Selection, stage: Stage) -> pd.DataFrame:
    parts = {}
    for name, candidate in selection.candidates.items():
        if (found := candidate.validation) is not None:
            columns = {
                "day": stage.days,
                "observed": stage.observed,
                "predicted": found.forecast.mean(0),
                "error": found.error,
                "error_se": found.error_se,
                "updated": found.refit.mean(0),
                "updated_error": found.refit.mean(0) / stage.observed - 1,
                "kl": found.kl,
                "scaled_kl": found.scaled_kl,
            }
            parts[name] = pd.DataFrame(columns)
    return _stacked(parts)


def area_table(selection: Selection, stages: Sequence[Stage], noise: float) -> pd.DataFrame:
    """Validation rows are predictions from before the update; prediction rows from after it."""
    calibration, validation, prediction = stages
    rows = []
    for name, candidate in selection.candidates.items():
        progress.status(f"Predicting with {name}")
        count, draws = None if name == selection.selected else _DRAWS_OF_OTHER_MODELS, []
        if candidate.calibrated is not None:
            draws += [(calibration, candidate.calibrated.predict(count=count))]
        if (found := candidate.validation) is not None:
            later = found.updated.predict(prediction.scenario, count=count)
            draws += [(validation, found.forecast), (prediction, later)]
        for stage, areas in draws:
            for day, observed, column in zip(stage.days, stage.observed, areas.T, strict=True):
                place = {"model": name, "stage": stage.name, "day": day, "observed": observed}
                rows.append(place | _summary(column, noise, selection.settings.level))
    return pd.DataFrame(rows)


def _summary(areas: np.ndarray, noise: float, level: float) -> dict[str, float]:
    """`lower` and `upper` bound a new measurement, whose SD is a share of the model's area."""

    def quantile(share: float) -> float:
        def excess(area: float) -> float:
            return special.ndtr((area - areas) / (noise * areas)).mean() - share

        reach = areas.max() * (1 + 10 * noise)
        return max(0.0, float(optimize.brentq(excess, -reach, reach)))  # pyright: ignore[reportArgumentType]

    model_lower, model_upper = interval(areas, level)
    return {
        "predicted": areas.mean(),
        "lower": quantile((1 - level) / 2),
        "upper": quantile((1 + level) / 2),
        "model_lower": model_lower,
        "model_upper": model_upper,
    }


def _stacked(parts: dict[str, pd.DataFrame], key: str = "model") -> pd.DataFrame:
    return pd.concat(parts, names=[key]).reset_index(key).reset_index(drop=True)

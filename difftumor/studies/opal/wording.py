"""OPAL's result in words."""

from collections.abc import Sequence
from importlib import metadata

import numpy as np
import pandas as pd

from difftumor.io.visits import Visits
from difftumor.methods.opal import Selection
from difftumor.studies.opal.stages import Stage, listed


def size_words(visits: Visits) -> tuple[str, str]:
    """What a tumor's size is called in these images, and its unit."""
    return ("area", "mm²") if visits.brain.values.ndim == 2 else ("volume", "mm³")


def score_text(selection: Selection, score: float) -> str:
    return f"{score:.1%}" if selection.settings.rule == "error" else f"{score:.3g}"


def score_name(selection: Selection) -> str:
    return "worst validation error" if selection.settings.rule == "error" else "worst D_KL/σ²"


def answer(selection: Selection, areas: pd.DataFrame, visits: Visits) -> list[str]:
    name, validation = selection.selected, selection.validation
    size, unit = size_words(visits)
    verdict = (
        f"{name} is selected: it is the simplest model that passed validation."
        if validation.valid
        else f"{name} came closest to passing."
    )
    lines = [
        f"{verdict} Its {score_name(selection)} is {score_text(selection, validation.score)}, "
        f"against a limit of {score_text(selection, selection.settings.limit)}."
    ]
    status = "" if validation.valid else " (not validated)"
    for row in areas.query("model == @name and stage == 'prediction'").to_dict("records"):
        line = (
            f"Forecast{status} for day {row['day']:g}: a tumor {size} of {row['predicted']:.1f} "
            f"{unit}, {100 * selection.settings.level:g}% interval {row['lower']:.1f} to "
            f"{row['upper']:.1f}."
        )
        if row["observed"] > 0:
            error = row["predicted"] / row["observed"] - 1
            line += f" The image shows {row['observed']:.1f} {unit}: an error of {error:+.1%}."
        lines.append(line)
    return lines


def cautions(selection: Selection, areas: pd.DataFrame) -> list[str]:
    name, validation, settings = selection.selected, selection.validation, selection.settings
    found = []
    if not validation.valid:
        tried = "model" if settings.exhaustive else "category's best model"
        found.append(f"No {tried} passed validation, so the forecast is not validated.")
    elif name != selection.path[-1]:
        found.append(f"No category's best model passed; {name} passed but ranks lower in its own.")
    for step in selection.path if settings.rule == "error" else ():
        checked = selection.candidates[step].validation
        if checked and abs(checked.score - settings.limit) < 2 * np.max(checked.error_se):
            found.append(
                f"{step} is within Monte Carlo error of the limit, so another seed may reverse "
                "its verdict."
            )
    fitted = areas.query("model == @name and stage == 'calibration'")
    missed = fitted["day"][~fitted["observed"].between(fitted["lower"], fitted["upper"])]
    if 2 * len(missed) > len(fitted):
        found.append(
            f"{name} misses even the calibration visits of days {listed(list(missed))}. The "
            "default priors suit a rat; set your own with --prior."
        )
    return found + [f"In {name}, {message}" for message in selection.fit.warnings]


def methods(selection: Selection, stages: Sequence[Stage], noise: float, size: str) -> str:
    settings, (calibration, validation, prediction) = selection.settings, stages
    samplers = " and ".join(sorted({fit.method for fit in selection.fits if fit.draws}))
    rule = (
        f"its mean prediction, made before any update, was within {settings.limit:.0%} of each"
        if settings.rule == "error"
        else f"after an update with them D_KL/σ² was at most {settings.limit:g} at each"
    )
    criterion = {"plausibility": "posterior plausibility", "aic": "AIC", "bic": "BIC"}
    return (
        f"We compared the models {', '.join(selection.candidates)} with the Occam Plausibility "
        f"Algorithm (Lima et al., 2016), using difftumor {metadata.version('difftumor')}. "
        f"Parameters were screened by the Morris method ({settings.trajectories} trajectories, "
        f"{settings.levels} levels). Starting from the tumor outline of day {calibration.start:g}, "
        f"models were calibrated by {samplers} on the tumor {size} of days "
        f"{listed(calibration.days)}, with Gaussian noise whose SD was {100 * noise:g}% of the "
        f"observed {size}, and ranked by {criterion[settings.criterion]} among those with as many "
        f"parameters. Restarted from day {validation.start:g}, a model passed validation on days "
        f"{listed(validation.days)} if {rule} of these visits. The posterior was then updated with "
        f"them, and day {listed(prediction.days)} was predicted from the outline of day "
        f"{prediction.start:g}. Intervals are {100 * settings.level:g}% equal-tailed, and include "
        "measurement noise."
    )

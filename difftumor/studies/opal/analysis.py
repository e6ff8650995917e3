"""From visits to OPAL's result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core.model import Model
from difftumor.core.noise import Normal
from difftumor.errors import InputError
from difftumor.io.images import ImageSource
from difftumor.io.model_files import is_model_reference, load_model
from difftumor.io.visits import Visits, VisitSource, read_visits
from difftumor.methods.opal import OpalSettings, Selection, check_models, opal
from difftumor.models.glioma import GLIOMA_MODELS, Glioma
from difftumor.studies.opal import tables, wording
from difftumor.studies.opal.page import opal_page
from difftumor.studies.opal.stages import Days, Stage, make_stages, split_visits
from difftumor.studies.result import Result, study


class OpalDetails(NamedTuple):
    """The fits, and the calibration, validation and prediction stages."""

    selection: Selection
    visits: Visits
    stages: Sequence[Stage]


@study("opal")
def run_opal(
    visits: VisitSource,
    brain: ImageSource,
    *,
    calibrate: Days | None = None,
    validate: Days | None = None,
    predict: Days | None = None,
    models: Sequence[str | Model] | None = None,
    priors: Mapping[str, Any] | None = None,
    noise: float = 0.1,
    spacing: Any = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Result[OpalDetails]:
    """Select, validate and predict with glioma models, on a series of images.

    Args:
        visits: A table of days and images, or a mapping from days to images.
        brain: The mask of the brain.
        calibrate, validate, predict: The days of each stage. By default the last visit is
            predicted, and the last third of the others validate. A predicted day needs no image.
        models: Names of glioma models, or your own that give sizes on a `Scenario`; all 13 by
            default.
        priors: Replacements for default priors. A number fixes its parameter.
        noise: The SD of a measured size, as a share of it.
        spacing: Voxel size in mm, for images given as arrays.
        settings: `exhaustive`, `seed`, `level` and the other fields of `OpalSettings`.
    """
    chosen = OpalSettings(**settings)
    if not 0 < noise < 1:
        raise InputError(f"The noise is a share of the size, such as 0.1; not {noise}.")
    named = GLIOMA_MODELS if models is None else models
    model_files = {
        str(model): load_model(str(model)) for model in named if is_model_reference(model)
    }
    named = [
        model_files[str(model)].model if is_model_reference(model) else model for model in named
    ]
    candidates = [Glioma(code=model) if isinstance(model, str) else model for model in named]
    if "starts" not in settings and all(isinstance(model, Glioma) for model in candidates):
        # The search for modes would cost these models several times their calibration.
        settings, chosen = settings | {"starts": 0}, replace(chosen, starts=0)
    check_models(candidates, Normal(sd=noise), priors or {})
    series = read_visits(visits, brain, columns=columns, spacing=spacing)
    split = split_visits(series, calibrate, validate, predict)
    progress.note(f"Visits: {split}")
    mechanics = any(getattr(model, "mechanical", False) for model in candidates)
    screening, *stages = make_stages(series, split, mechanics)

    selection = opal(
        candidates,
        stages[0].data(noise),
        stages[1].data(noise),
        priors=priors,
        screening_design=screening.scenario,
        **settings,
    )
    found = {
        "models": selection.table,
        "sensitivity": tables.sensitivity_table(selection),
        "areas": tables.area_table(selection, stages, noise),
        "validation": tables.validation_table(selection, stages[1]),
        "parameters": tables.parameter_table(selection),
    }
    return Result(
        answer=wording.answer(selection, found["areas"], series),
        cautions=[*series.warnings, *wording.cautions(selection, found["areas"])],
        tables=found,
        page=lambda: opal_page(selection, series, stages, found, noise),
        details=OpalDetails(selection, series, stages),
        inputs=[*series.inputs, *model_files.values()],
        failures=selection.failures,
        diagnostics=_diagnostics(selection),
        posterior=selection.fit.to_arviz(),
        settings=vars(chosen) | split._asdict() | {"models": list(selection.candidates)},
    )


def _diagnostics(selection: Selection) -> dict[str, Any]:
    sampled = pd.DataFrame([fit.diagnostics for fit in selection.fits if fit.draws])
    return {
        "selected": selection.selected,
        "validated": selection.validation.valid,
        # Weighted particles form no chains and follow no trajectories.
        "max_r_hat": None,
        "min_ess": sampled["min_ess"].min(),
        "divergences": 0,
        "max_log_evidence_se": np.nanmax(selection.table["log_evidence_se"]),
        "solves": sampled["solves"].sum(),
        "failed_solves": sampled["failed_solves"].sum(),
    }

"""OPAL's report page."""

from collections.abc import Mapping, Sequence

import pandas as pd

from difftumor.equations.pde import PDE
from difftumor.io.visits import Visits
from difftumor.methods.opal import Selection
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.studies.opal import plots, wording
from difftumor.studies.opal.stages import Stage

type Tables = Mapping[str, pd.DataFrame]


def opal_page(
    selection: Selection, visits: Visits, stages: Sequence[Stage], tables: Tables, noise: float
) -> Page:
    size, unit = wording.size_words(visits)
    sensitivity = Plot(
        "sensitivity",
        plots.sensitivity_figure(tables["sensitivity"], unit),
        f"Morris screening of the {size} on day {stages[-1].days[-1]:g}, grown from day "
        f"{stages[0].start:g}. μ* is the mean size of a parameter's effect; a large σ means that "
        "the effect is curved or depends on other parameters.",
    )
    sections = [
        _fit_section(selection, visits, stages, tables),
        _path_section(selection, tables, unit),
        Section(f"What the {size} is sensitive to", [sensitivity]),
        _parameter_section(selection, tables),
        _diagnostics_section(selection),
    ]
    methods = wording.methods(selection, stages, noise, size)
    return Page("Glioma model selection (OPAL)", sections, methods)


def _fit_section(
    selection: Selection, visits: Visits, stages: Sequence[Stage], tables: Tables
) -> Section:
    name, level = selection.selected, f"{100 * selection.settings.level:g}%"
    size, unit = wording.size_words(visits)
    areas = tables["areas"][tables["areas"]["model"] == name]
    headings = {"stage": "stage", "day": "day"} | {
        column: f"{column} ({unit})" for column in ("observed", "predicted", "lower", "upper")
    }
    blocks: list[Plot | Listing] = [
        Plot(
            "areas",
            plots.area_figure(areas, stages, visits, f"tumor {size} ({unit})"),
            f"Each stage starts from an image. Thin bars are {level} intervals for a measurement; "
            "thick bars leave out the measurement noise. Validation shows the prediction made "
            "before those visits were used.",
        ),
        Listing(areas, headings, f"With {level} intervals for a measurement."),
    ]
    model = selection.fit.problem.model
    if isinstance(model, PDE) or hasattr(model, "fields"):
        caption = (
            "Where the posterior mean of the tumor fraction φ passes one half, over the observed "
            f"image and the brain mask. Only the {size} was fitted, not the shape."
        )
        blocks.append(Plot("outlines", plots.outline_figure(selection, stages, visits), caption))
    return Section(f"{name} against the data", blocks)


def _path_section(selection: Selection, tables: Tables, unit: str) -> Section:
    caption = (
        "OPAL validates the best model of each category, simplest first, until one passes. The "
        "selected model has a thick border."
    )
    models = {
        "model": "model",
        "category": "category",
        "log_evidence": "log evidence",
        "log_evidence_se": "its standard error",
        "plausibility": "plausibility",
        "aic_weight": "AIC weight",
        "bic_weight": "BIC weight",
        "valid": "passed",
    }
    checks = {
        "model": "model",
        "day": "day",
        "observed": f"observed ({unit})",
        "predicted": f"predicted ({unit})",
        "error": "error (%)",
        "updated_error": "error after the update (%)",
        "kl": "D_KL",
        "scaled_kl": "D_KL/σ²",
    }
    validation = tables["validation"].copy()
    validation[["error", "updated_error"]] *= 100
    blocks = [
        Plot("path", plots.path_figure(selection), caption),
        Listing(
            tables["models"]
            .dropna(subset="log_evidence")
            .sort_values("category", kind="stable")
            .assign(log_evidence=lambda t: t["log_evidence"].map("{:.2f}".format)),
            models,
            "Plausibilities and weights sum to 1 within a category.",
        ),
        Listing(
            validation,
            checks,
            "D_KL compares each measurement's distribution with the updated prediction's. "
            f"σ is the noise in {unit}, so D_KL/σ² depends on that unit.",
        ),
    ]
    return Section("The path through the categories", blocks)


def _parameter_section(selection: Selection, tables: Tables) -> Section:
    name, level = selection.selected, f"{100 * selection.settings.level:g}%"
    table = tables["parameters"].query("model == @name and stage == 'validation'")
    caption = (
        "A posterior that looks like its prior belongs to a parameter that the data leave open."
    )
    headings = {column: column for column in ("parameter", "estimate", "lower", "upper", "unit")}
    blocks = [
        Plot("posteriors", plots.posterior_figure(selection), caption),
        Listing(table, headings, f"Posterior means and {level} intervals, after validation."),
    ]
    return Section(f"Parameters of {name}", blocks)


def _diagnostics_section(selection: Selection) -> Section:
    rows = [
        {
            "model": fit.problem.model.name,
            "data": "with validation" if fit.problem.earlier else "calibration",
            "method": fit.method,
            **fit.diagnostics,
        }
        for fit in selection.fits
        if fit.draws
    ]
    headings = {column: column for column in ("model", "data", "method", "solves")}
    headings |= {"failed_solves": "failed solves", "min_ess": "effective draws"}
    return Section("Diagnostics", [Listing(pd.DataFrame(rows), headings)])

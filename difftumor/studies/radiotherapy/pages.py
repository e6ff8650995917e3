"""The reports of `fit` and `forecast`, and the words that all four reports share."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from difftumor.core.model import Model
from difftumor.io.courses import Cohort
from difftumor.methods.two_stage import BoundedFits, predict_rows
from difftumor.models.radiotherapy import Course
from difftumor.models.scans import DEGREES_OF_FREEDOM
from difftumor.report import courses as plots
from difftumor.report.page import Listing, Page, Plot, Section, cell_text
from difftumor.report.plots import labelled
from difftumor.studies.radiotherapy.population import Population

type Tables = Mapping[str, pd.DataFrame]

_MAX_PANELS, _MAX_SENTENCES = 12, 3


def describe_methods(population: Population) -> str:
    """Sentences on the default forecaster, for a methods paragraph."""
    source, laws = population.source, ", ".join(population.names)
    curves = f"Volumes followed these growth laws: {laws}."
    if source.fraction_gy:
        curves = (
            f"Volumes followed {laws} (compartments and growth law; Tariq et al., 2016), with "
            "linear-quadratic kill at each fraction and "
            f"α/β = {population.models[0].alpha_beta:g} Gy."
        )
    covariates = " and ".join(source.covariates).replace("_", " ")
    sentences = [
        curves,
        "Parameters varied between tumors"
        + f", and depended on {covariates}" * bool(covariates)
        + ".",
        "Residuals on a shifted log scale were a random walk plus noise. Random effects and "
        f"residuals were Student t with {DEGREES_OF_FREEDOM:g} degrees of freedom.",
        *["A reading could repeat the previous one exactly."] * source.has_repeats,
        "The population was fitted by Fisher scoring of its importance-sampled likelihood, under "
        "weak priors, with a Laplace approximation. "
        "Forecasts are medians and equal-tailed intervals from importance sampling, and include "
        "noise and the uncertainty of the population.",
        *["The default used the law with the highest evidence."] * (len(population.fits) > 1),
        "All was computed with difftumor.",
    ]
    return " ".join(sentences)


def format_interval(middle: float, lower: float, upper: float, level: float) -> str:
    return f"{cell_text(middle)} ({level:.0%} interval {cell_text(lower)} to {cell_text(upper)})"


def format_unit(cohort: Cohort) -> str:
    return "" if cohort.unit == Cohort.unit else f" in {cohort.unit}"


def describe_truncation(shown: int, count: int) -> str:
    return f" The first {shown} of {count} tumors are shown." * (shown < count)


def describe_fit(tables: Tables, population: Population | None) -> list[str]:
    models, sentences = tables["models"], []
    if models["median_aic"].notna().any():
        best = models.sort_values("median_aic").iloc[0]
        sentences.append(
            f"Fitted to each patient, {best['model']} has the lowest median AIC, over the "
            f"{best['patients']} tumors with enough scans. Its median RMSE is "
            f"{best['median_rmse_percent']:.1f}% of the starting volume. In {best['on_bound']} of "
            "these fits a parameter lies on a bound, and is no estimate of biology."
        )
    else:
        sentences.append("No patient has enough scans to compare the models by AIC.")
    if population:
        best = population.names[population.best]
        ranking = f" Its evidence is highest for {best}." * (len(population.models) > 1)
        sentences.append(
            f"A population was fitted jointly to {population.source.patients} tumors.{ranking} "
            "Forecast new patients from its file, population.json."
        )
    return sentences


def build_fit_page(
    tables: Tables,
    cohort: Cohort,
    models: Mapping[str, Model],
    fits: Mapping[str, BoundedFits],
    population: Population | None,
    level: float,
) -> Page:
    comparison = {
        "model": "model",
        "patients": "tumors",
        "median_rmse_percent": "median RMSE (%)",
        "median_aic": "median AIC",
        "lowest_aic": "lowest AIC in",
        "on_bound": "on a bound in",
    } | ({"population_log_evidence": "population's log evidence"} if population else {})
    each = {"patient": "patient", "model": "model", "status": "status", "rmse_percent": "RMSE (%)"}
    each["aic"] = "AIC"
    for model in models.values():
        each |= {n: labelled(n.replace("_", " "), p.unit) for n, p in model.parameters.items()}
    caption = "A number before a law counts its compartments. " * cohort.treated
    caption += "RMSE is relative to the starting volume. Ties in AIC count for each model."
    sections = [
        Section("Data and fits", [_plot_curves(cohort, models, fits)]),
        Section("Models", [Listing(tables["models"], comparison, caption)]),
    ]
    methods = (
        "Each model was fitted to each tumor by bounded least squares from eight starts, on "
        "volumes relative to the starting scan. AIC counts the noise variance as a parameter. "
    )
    if population:
        headers = {name: name for name in tables["population"].columns}
        if len(population.models) == 1:
            del headers["model"]
        caption = (
            f"The typical tumor and the variation between tumors, with approximate "
            f"{level:.0%} intervals. SDs, "
            "and effects per SD of a covariate, are on the log scale for a positive parameter. "
            "Volumes determine the combined effect of the parameters far better than any one."
        )
        sections.append(Section("Population", [Listing(tables["population"], headers, caption)]))
        methods += describe_methods(population)
    sections.append(Section("Each patient", [Listing(tables["fits"], each)]))
    return Page("Tumor volume: model fits", sections, methods)


def _plot_curves(
    cohort: Cohort, models: Mapping[str, Model], fits: Mapping[str, BoundedFits]
) -> Plot:
    rows = np.flatnonzero(cohort.counts > 0)[:_MAX_PANELS]
    shown = cohort[rows]
    days = np.linspace(shown.days[:, 0], shown.last_days, 256, axis=1)
    course = Course(*shown.courses)._replace(days=days, start_volume=shown.volumes[:, 0])
    curves = {
        name: np.where(
            shown.counts[:, None] >= len(model.parameters),
            predict_rows(model, fits[name].estimates[rows], course),
            np.nan,
        )
        for name, model in models.items()
    }
    caption = "Scans and each model's least-squares fit." + describe_truncation(
        len(rows), len(cohort)
    )
    return Plot("fits", plots.plot_fitted_curves(shown, days, curves), caption)


def describe_forecasts(table: pd.DataFrame, cohort: Cohort, level: float) -> list[str]:
    ends = table[table["method"] == "default"].groupby("patient", sort=False).tail(1)
    sentences = [
        f"Patient {row['patient']}: the volume{format_unit(cohort)} on day {row['day']:g} is "
        f"forecast at {format_interval(row['predicted'], row['lower'], row['upper'], level)}, "
        f"{row['predicted'] / row['start_volume']:.0%} of the starting volume."
        for row in ends.head(_MAX_SENTENCES).to_dict("records")
    ]
    more = len(ends) - _MAX_SENTENCES
    return sentences + [f"{more} more tumors are in forecasts.csv."] * (more > 0)


def build_forecast_page(
    table: pd.DataFrame, cohort: Cohort, population: Population, level: float
) -> Page:
    default = table[table["method"] == "default"]
    rows = np.flatnonzero(np.isin(cohort.names, default["patient"]))
    shown = cohort[rows[:_MAX_PANELS]]
    caption = "What later scans would measure." + describe_truncation(len(shown), len(rows))
    headers = {"patient": "patient", "origin_day": "last scan (day)", "day": "day"}
    headers |= {name: labelled(name, cohort.unit) for name in ("predicted", "lower", "upper")}
    blocks = [
        Plot("forecasts", plots.plot_forecasts(shown, default, level), caption),
        Listing(default, headers, f"Medians and {level:.0%} intervals; {cohort.day_label}."),
    ]
    methods = f"The population came from {population.source.patients} tumors. "
    methods += describe_methods(population)
    return Page("Tumor volume: forecasts", [Section("Forecasts", blocks)], methods)

"""The words and plots of `regress`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor.io.regression_tables import EVENTUAL, RegressionTable
from difftumor.models.regression import SIGNIFICANT_PROBABILITY
from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section, cell_text

BAYESIAN, GLM, COVARIATES, NULL = "bayesian", "glm", "glm, covariates only", "intercept only"
_MAX_PLOTTED = 15


def write_summary(
    data: RegressionTable,
    tables: Mapping[str, pd.DataFrame],
    any_factor_probability: float,
    level: float,
) -> list[str]:
    models, coefficients = tables["comparison"].set_index("model"), tables["coefficients"]
    column, score = ("cv_c_index", "C-index") if data.survival else ("cv_r2", "R²")
    alternatives = {GLM: "the GLM", COVARIATES: "the covariates alone"}
    others = [
        f"{models[column][m]:.3f} for {alternatives[m]}" for m in alternatives if m in models.index
    ]
    censored = f", {data.censored.sum()} of them censored" * data.survival
    lines = [
        f"{data.name} in {len(data.outcome)} patients{censored}: the cross-validated {score} is "
        f"{models[column][BAYESIAN]:.3f} for the Bayesian regression, against "
        f"{' and '.join(others)}. Guessing gives {0.5 if data.survival else 0}."
    ]
    if data.features.shape[1]:
        lines.append(
            f"The probability that the features have any effect is {any_factor_probability:.2f}. "
            f"Where it is below {SIGNIFICANT_PROBABILITY}, a fit predicts without them."
        )
    significant = coefficients[coefficients["inclusion_probability"] >= SIGNIFICANT_PROBABILITY]
    lines.append(
        f"{len(significant)} of {len(coefficients)} predictors have an inclusion probability of "
        f"at least {SIGNIFICANT_PROBABILITY}."
    )
    lines += [
        f"{row['predictor']}: {_name_outcome(data)} changes by {cell_text(row['estimate'])} per "
        f"{row['per']} ({level:.0%} interval {cell_text(row['lower'])} to "
        f"{cell_text(row['upper'])})."
        for _, row in significant.head(5).iterrows()
    ]
    if len(left_out := tables["left_out"]):
        lines.append(f"{len(left_out)} columns are no predictors; left_out.csv says why.")
    return lines


def build_page(
    data: RegressionTable, tables: Mapping[str, pd.DataFrame], level: float, folds: int
) -> Page:
    percent, comparison = f"{level:.0%}", tables["comparison"]
    scores = {"model": "model", "parameters": "parameters", "r2": "R²", "aic": "AIC"}
    scores |= {"cv_r2": "CV R²", "cv_rmse": "CV RMSE", "cv_log_loss": "CV log loss"}
    scores |= {"cv_c_index": "CV C-index"}
    scores = {c: heading for c, heading in scores.items() if comparison[c].notna().any()}
    effects = {"predictor": "predictor", "inclusion_probability": "P(included)"}
    effects |= {"estimate": f"change in {_name_outcome(data)}", "lower": f"{percent} from"}
    effects |= {"upper": "to", "per": "per"}
    top = tables["coefficients"].head(_MAX_PLOTTED)
    reasons = tables["left_out"].groupby("reason")["column"]
    reasons = reasons.agg(count="size", first=lambda names: ", ".join(names[:3])).reset_index()
    judged = (
        "Go by the cross-validated (CV) columns: R² and AIC flatter a model that chose its own "
        "predictors. Lower AIC and loss are better. The Bayesian model's AIC is WAIC."
    )
    unseen = "Each patient is predicted by a fit that did not see them."
    sized = "Each change holds if the predictor is included. loadings.csv lists each factor."
    sections = [
        Section(
            "Predictions",
            [
                Plot(
                    "predictions", _plot_predictions(data, tables["predictions"], percent), unseen
                ),
                Listing(comparison, scores, judged),
            ],
        ),
        Section(
            "Predictors",
            [
                Plot(
                    "inclusion", _plot_inclusion(top), f"The {len(top)} most probable predictors."
                ),
                Listing(top, effects, sized),
            ],
        ),
    ]
    if len(reasons):
        headings = {"reason": "reason", "count": "columns", "first": "such as"}
        sections.append(Section("Columns left out", [Listing(reasons, headings)]))
    alone = data.covariates.shape[1]
    kind = "a log-normal accelerated failure time model" if data.survival else "a Gaussian model"
    methods = (
        f"{data.features.shape[1]} standardised features were grouped by average-linkage "
        f"clustering of their correlations into {len(tables['coefficients']) - alone} latent "
        "factors, whose loadings were estimated by EM with missing values left out of the "
        f"likelihood. {data.name} was regressed on the factors and {alone} covariates in {kind}, "
        "with Student t priors and beta-binomial inclusion of the factors (after Das et al., "
        "2023), by Gibbs sampling in four chains. Point predictions used the factors where the "
        f"probability that any had an effect was at least {SIGNIFICANT_PROBABILITY}. The model "
        "was compared with a GLM selected forward by the extended BIC, "
        f"in {folds}-fold cross-validation with scaling, grouping and selection inside each fold."
    )
    return Page(f"Regression of {data.name}", sections, methods)


def _name_outcome(data: RegressionTable) -> str:
    return f"log {data.name}" if data.survival else data.name


def _plot_predictions(data: RegressionTable, predictions: pd.DataFrame, percent: str) -> Figure:
    figure, axes = plots.panels(2, height=3.8, sharex=True, sharey=True)
    label = plots.labelled(data.name, "mm³" if data.name == EVENTUAL else "table's unit")
    observed = predictions["observed"]
    band = observed, predictions["lower"], predictions["upper"]
    axes[0].vlines(*band, color=plots.SKY, alpha=0.35, lw=1, label=f"{percent} interval")
    titles = {"predicted": "Bayesian regression", "predicted_glm": "GLM"}
    for panel, (column, title) in zip(axes, titles.items(), strict=True):
        ends = [observed.min(), observed.max()]
        panel.plot(ends, ends, color=plots.GREY, lw=1, label="perfect prediction")
        for censored, part in predictions.groupby("censored"):
            style = (">", plots.VERMILION, "censored") if censored else ("o", plots.BLUE, "patient")
            panel.plot(part["observed"], part[column], style[0], c=style[1], ms=4, label=style[2])
        panel.set(title=title, xlabel=f"observed {label}")
        if data.survival:
            panel.set(xscale="log", yscale="log")
    axes[0].set_ylabel(f"predicted {label}")
    plots.legend_above(figure, axes[0])
    return figure


def _plot_inclusion(top: pd.DataFrame) -> Figure:
    figure, (axes,) = plots.panels(height=0.9 + 0.24 * len(top))
    names = [n if len(n) < 60 else f"{n[:40]}…{n[-18:]}" for n in top["predictor"]]
    axes.barh(np.arange(len(top)), top["inclusion_probability"], tick_label=names)
    axes.axvline(
        SIGNIFICANT_PROBABILITY, color="black", lw=1, ls="--", label="reported as a finding"
    )
    axes.set(xlabel="inclusion probability", xlim=(0, 1), ylim=(len(top) - 0.4, -0.6))
    plots.legend_above(figure, axes)
    return figure

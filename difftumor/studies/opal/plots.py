"""OPAL's figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor.core.model import Params
from difftumor.equations.pde import PDE
from difftumor.io.visits import Visits
from difftumor.methods.checks import draw_from_prior
from difftumor.methods.opal import Selection
from difftumor.report import plots
from difftumor.report.plots import BLUE, GREEN, GREY, ORANGE, VERMILION
from difftumor.report.slices import Plane
from difftumor.studies.opal.stages import Stage
from difftumor.studies.opal.wording import score_name, score_text

_OUTLINE_DRAWS = 64
_STAGE_STYLES = {
    "calibration": (BLUE, "s"),
    "validation": (GREEN, "^"),
    "prediction": (VERMILION, "D"),
}


def path_figure(selection: Selection) -> Figure:
    """Each model in its category, with its verdict, and arrows along OPAL's path."""
    table = selection.table.dropna(subset="category")
    places: dict[str, Any] = {
        name: (category, -row)
        for category, members in table.groupby("category")
        for row, name in enumerate(members["model"])
    }
    depth = table["category"].value_counts().max()
    figure, (axes,) = plots.panels(height=0.9 + 0.8 * depth)
    boxes = {}
    for model in table.to_dict("records"):
        lines, fill, edge = [model["model"], "not calibrated"], "white", GREY
        if pd.notna(model["plausibility"]):
            lines[1] = f"plausibility {model['plausibility']:.2f}"
        if pd.notna(model["valid"]):
            verdict = "passed" if model["valid"] else "failed"
            lines.append(f"{verdict}: {score_text(selection, model['validation_score'])}")
            fill, edge = ("#dcf1ea", GREEN) if model["valid"] else ("#fbe9dc", VERMILION)
        box = {"boxstyle": "round,pad=0.4", "fc": fill, "ec": edge, "lw": 1 + 2 * model["selected"]}
        x, y = places[model["model"]]
        boxes[model["model"]] = axes.text(
            x, y, "\n".join(lines), ha="center", va="center", size=8.5, bbox=box
        )
    for source, target in zip(selection.path, selection.path[1:], strict=False):
        ends = {"patchA": boxes[source].get_bbox_patch(), "patchB": boxes[target].get_bbox_patch()}
        arrow = {"arrowstyle": "-|>", "color": "black", "lw": 1.3, **ends}
        axes.annotate("", places[target], places[source], arrowprops=arrow)
    counts = table.groupby("category")["parameters"].first()
    axes.set_xticks(counts.index, [f"category {c}\n{n} parameters" for c, n in counts.items()])
    axes.set(xlim=(0.5, len(counts) + 0.5), ylim=(0.5 - depth, 0.5), yticks=[])
    limit = score_text(selection, selection.settings.limit)
    axes.set_title(f"A model passes if its {score_name(selection)} is at most {limit}")
    axes.spines["left"].set_visible(False)
    return figure


def area_figure(areas: pd.DataFrame, stages: Sequence[Stage], visits: Visits, label: str) -> Figure:
    """One model's sizes in each stage, from the image that the stage starts from."""
    figure, (axes,) = plots.panels(height=3.6)
    for stage in stages:
        rows, (color, marker) = areas[areas["stage"] == stage.name], _STAGE_STYLES[stage.name]
        start = visits.size(stage.start)
        axes.plot([stage.start, *rows["day"]], [start, *rows["predicted"]], color=color, lw=1)
        axes.vlines(rows["day"], rows["lower"], rows["upper"], color=color, lw=1.2)
        axes.vlines(rows["day"], rows["model_lower"], rows["model_upper"], color, lw=5, alpha=0.45)
        axes.plot(rows["day"], rows["predicted"], marker, color=color, ms=5, label=stage.name)
    sizes = [visits.size(day) for day in visits.days]
    axes.plot(visits.days, sizes, "o", color="black", ms=5, label="observed")
    axes.set(xlabel="day", ylabel=label, ylim=(0, None))
    plots.legend_above(figure, axes)
    return figure


def outline_figure(selection: Selection, stages: Sequence[Stage], visits: Visits) -> Figure:
    """The selected model's outline over each image that it predicted or was fitted to."""
    calibrated = selection.candidates[selection.selected].calibrated or selection.fit
    count = sum(len(stage.days) for stage in stages)
    figure, panels = plots.panels(count, columns=3 if count <= 6 else 4, height=3.6)
    region, spare = visits.domain(np.inf), iter(panels)
    plane = Plane.through(visits.tumor(stages[-1].start), region, visits.brain.spacing)
    for stage, fit in zip(stages, (calibrated, calibrated, selection.fit), strict=True):
        fields = fit.map(
            _compute_fields, fit.problem.model, stage.scenario, count=_OUTLINE_DRAWS
        ).mean(0)
        for day, field in zip(stage.days, fields, strict=True):
            axes, seen = next(spare), day in visits.days
            image = visits.density(day) if seen else np.zeros(region.shape)
            plane.show(axes, 0.12 * (visits.brain.values > 0) + image, vmin=0, vmax=1.6)
            plane.outline(axes, visits.tumor(stage.start), "start of the stage", plots.SKY, "--")
            plane.outline(axes, image > 0, "observed", "black")
            plane.outline(axes, field, "model, φ = 0.5", VERMILION)
            axes.set_title(f"day {day:g}: {stage.name}")
    plots.legend_above(figure, panels[0])
    return figure


def sensitivity_figure(table: pd.DataFrame, unit: str) -> Figure:
    """μ* with its interval, and σ, for each model."""
    parameters = list(dict.fromkeys(table["parameter"]))
    models = table.groupby("model", sort=False)
    height = 0.8 + 0.17 * len(parameters)
    figure, panels = plots.panels(len(models), columns=5, height=height, sharex=True, sharey=True)
    for axes, (name, rows) in zip(panels, models, strict=True):
        at = [parameters.index(parameter) for parameter in rows["parameter"]]
        axes.barh(at, rows["mu_star"], color=plots.SKY, label="μ*, with its interval")
        axes.hlines(at, rows["mu_star_lower"], rows["mu_star_upper"], color="black", lw=1)
        axes.plot(rows["sigma"], at, "D", color=ORANGE, mec="black", mew=0.4, ms=4, label="σ")
        axes.set_title(str(name))
    panels[0].set_yticks(range(len(parameters)), parameters)
    panels[0].invert_yaxis()
    figure.supxlabel(f"effect over the parameter's whole range ({unit})", size=9.5)
    plots.legend_above(figure, panels[0])
    return figure


def posterior_figure(selection: Selection) -> Figure:
    calibrated = selection.candidates[selection.selected].calibrated or selection.fit
    prior = draw_from_prior(calibrated.problem, 2**14)
    posteriors = {"calibrated": calibrated.samples, "after validation": selection.fit.samples}
    units = {name: unit for name, unit in calibrated.problem.units.items() if prior[name].ndim == 1}
    return plots.priors_and_posteriors(prior, posteriors, units)


def _compute_fields(params: Params, model: Any, scenario: Any) -> Any:
    if isinstance(model, PDE):
        return sum(model.compute_solution(params, scenario).states.values())
    return model.fields(params, scenario)

"""The simulate study's answer and page."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from difftumor.report import plots
from difftumor.report.page import Listing, Page, Picture, Plot, Section, cell_text
from difftumor.report.slices import Plane
from difftumor.studies.simulate.common import Fields, Simulation

type Update = Callable[[int], object]

_MAX_FRAMES = 24
_MAX_CURVES = 200
_FRAME_MS, _LAST_FRAME_MS = 200, 1200


def answer(run: Simulation) -> list[str]:
    name, unit = next(iter(run.units.items()))
    ends = run.series.groupby("time")[name].median().iloc[[0, -1]]
    unit = "" if unit in ("dimensionless", "") else f" {unit}"
    what = f"median {name}" if run.series.time.duplicated().any() else name
    total = "total " if run.fields and not run.fields.grid else ""
    return [
        f"In this simulation of {run.model.name}, the {total}{what} goes from "
        f"{cell_text(ends.iloc[0])} at {_moment(run, ends.index[0])} to "
        f"{cell_text(ends.iloc[-1])}{unit} at {_moment(run, ends.index[-1])}."
    ]


def page(run: Simulation, parameters: pd.DataFrame) -> Page:
    curves, _ = _curves(run)
    figure, update = _pictures(run.fields) if run.fields else _curves(run)
    times = run.series.time.unique()
    animation = _animation(figure, update, [_moment(run, time) for time in times])
    sliced = run.fields is not None and len(run.fields.spacing) == 3
    where = " Each panel is the slice that ends with the most tumor." * sliced
    blocks: list[Any] = [Picture(animation, "image/gif", f"The course of the simulation.{where}")]
    if run.fields:
        blocks += [Plot("fields", figure, "The last state.")]
    totals = " Fields are summed over the domain." * (run.fields is not None)
    blocks += [Plot("series", curves, f"From series.csv.{totals}")]
    methods = (
        f"The model {run.model.name} was simulated with difftumor up to {_moment(run, times[-1])}, "
        "with the parameters in the table and the configuration recorded in run.json."
    )
    listing = Listing(parameters, {name: name for name in map(str, parameters)})
    sections = [Section("Simulation", blocks), Section("Parameters", [listing])]
    return Page(f"Simulation of {run.model.name}", sections, methods)


def _moment(run: Simulation, time: Any) -> str:
    named = {"days": f"day {time:.4g}", "steps": f"step {time:.4g}", "h": f"{time:.4g} h"}
    return named.get(run.time_unit, f"time {time:.4g}")


def _curves(run: Simulation) -> tuple[Figure, Update]:
    """Each quantity against time, and what draws it up to one time."""
    figure, axes = plots.panels(len(run.units), height=2.6 if len(run.units) > 1 else 3.4)
    times, drawn = run.series.time.unique(), []
    for panel, (name, unit) in zip(axes, run.units.items(), strict=True):
        values = run.series[name].to_numpy().reshape(-1, len(times))[:_MAX_CURVES]
        lines = panel.plot(times, values.T, marker="." if len(times) < 50 else "")
        drawn += zip(lines, values, strict=True)
        label = plots.labelled(name.replace("_", " "), unit)
        panel.set(xlabel=plots.labelled("time", run.time_unit), ylabel=label)
        panel.set(
            **({"yscale": "log"} if len(values) > 1 else {"ylim": (min(0, values.min()), None)})
        )
        if len(values) > 1:
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_formatter("")
    return figure, lambda i: [line.set_data(times[: i + 1], y[: i + 1]) for line, y in drawn]


def _pictures(fields: Fields) -> tuple[Figure, Update]:
    """Each field, or three slices of a single one in 3-D, and what shows them at one time."""
    views = [(name, 2) for name in fields.images]
    if len(views) == 1 and len(fields.spacing) == 3:
        views = [(views[0][0], axis) for axis in (2, 1, 0)]
    figure, axes = plots.panels(len(views), height=2.6 if len(views) > 3 else 3.4)
    draw = _profile if len(fields.spacing) == 1 else _slice
    updates = [draw(panel, fields, *view) for panel, view in zip(axes, views, strict=True)]
    return figure, lambda i: [update(i) for update in updates]


def _profile(panel: Axes, fields: Fields, name: str, _: int) -> Update:
    values = fields.images[name]
    (line,) = panel.plot(
        fields.origin[0] + fields.spacing[0] * np.arange(values.shape[1]), values[-1]
    )
    panel.set(xlabel=_axis("x", fields), ylabel=_legend(name, fields))
    panel.set_ylim(0, 1.05 * values.max() or 1)
    return lambda i: line.set_ydata(values[i])


def _slice(panel: Axes, fields: Fields, name: str, axis: int) -> Update:
    values, first = fields.images[name], next(iter(fields.images.values()))
    region = np.ones(values.shape[1:], bool) if fields.backdrop is None else fields.backdrop > 0
    plane = Plane.through(first[-1], region, fields.spacing, axis)
    style: dict[str, Any] = {"cmap": "viridis", "vmin": 0, "vmax": values.max() or 1}
    if fields.backdrop is not None:
        plane.show(panel, np.ma.masked_equal(fields.backdrop, 0), cmap="gray", vmin=-1.2, vmax=1.3)
        style |= {"cmap": "YlOrRd", "vmax": max(1, values.max())}

    def masked(image: np.ndarray) -> np.ndarray:
        return image if fields.backdrop is None else np.ma.masked_less(image, 0.02)

    picture = plane.show(panel, masked(values[-1]), **style)
    panel.set(xlabel=_axis(plane.axis_names[0], fields), ylabel=_axis(plane.axis_names[1], fields))
    if len(fields.images) > 1:
        panel.set_title(name.replace("_", " "))
        panel.figure.colorbar(picture, ax=panel, shrink=0.85)
    elif axis == 0 or values.ndim == 3:
        panel.figure.colorbar(picture, ax=panel, shrink=0.7, label=_legend(name, fields))
    return lambda i: picture.set_data(masked(values[i][plane.index].T))


def _axis(name: str, fields: Fields) -> str:
    return plots.labelled(name, fields.length_unit or "dimensionless")


def _legend(name: str, fields: Fields) -> str:
    units = {"tumor": "volume fraction", "density": "cells/µm²"}
    return plots.labelled(name, units.get(name, "dimensionless"))


def _animation(figure: Figure, update: Update, titles: list[str]) -> bytes:
    """A GIF; the figure is left at its last frame."""
    canvas, title, frames = FigureCanvasAgg(figure), figure.suptitle(titles[-1]), []
    figure.set_dpi(100)
    canvas.draw()
    figure.set_layout_engine("none")
    moving = [title, *(art for panel in figure.axes for art in (*panel.images, *panel.lines))]
    for art in moving:
        art.set_visible(False)
    canvas.draw()
    still = canvas.copy_from_bbox(figure.bbox)  # axes and text are slow to draw
    for i in np.unique(np.linspace(0, len(titles) - 1, _MAX_FRAMES).round().astype(int)):
        update(i)
        title.set_text(titles[i])
        canvas.restore_region(still)
        for art in moving:
            art.set_visible(True)
            figure.draw_artist(art)
        frame = Image.fromarray(np.array(canvas.buffer_rgba())).convert("RGB")
        frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
    content, waits = io.BytesIO(), [_FRAME_MS] * (len(frames) - 1) + [_LAST_FRAME_MS]
    duration = waits if len(frames) > 1 else waits[0]
    frames[0].save(
        content, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
    )
    return content.getvalue()

"""Plots of tumor volumes over a course of treatment: fits, forecasts and plans."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure

from difftumor.report.plots import BLUE, COLORS, GREY, WIDTH, labelled, legend_above, panels

type Cohort = Any  # `io.courses.Cohort`, from a layer that this one may not import.

INK = "#1b1f24"
FAN_COLUMNS = 4
_BANDS = (("lower", "upper", 0.18), ("lower_quartile", "upper_quartile", 0.3))
_CELL_WIDTH, _CELL_HEIGHT = 0.9, 0.72  # shares of a cell that its data may fill
_DASHES = ("-", "--", "-.", ":")


class Fan(NamedTuple):
    """One forecast of the tumor in `row`: its rows of a table of forecasts."""

    title: str
    row: int
    forecasts: pd.DataFrame


def plot_fan_grid(cohort: Cohort, rows: Sequence[Sequence[Fan]], level: float) -> Figure:
    """Rows of small fan charts. They share one Axes: hundreds of them would take many seconds."""
    figure = Figure(figsize=(WIDTH, 1.25 * len(rows) + 0.9), layout="constrained")
    axes, fans = figure.subplots(), [fan for row in rows for fan in row]
    first = min(cohort.days[fan.row, 0] for fan in fans)
    span = max(cohort.last_days[fan.row] for fan in fans) - first
    shapes: dict[str, list[np.ndarray]] = {}
    heights, labels = [], []
    for line, row in enumerate(rows):
        peaks = (cohort.volumes[f.row].max() / cohort.volumes[f.row, 0] for f in row)
        top = 125 * max(peaks)
        ticks = [t for t in ticker.MaxNLocator(3, steps=[1, 2, 5]).tick_values(0, top) if t <= top]
        heights += [tick / top * _CELL_HEIGHT - line for tick in ticks]
        labels += [f"{tick:g}" for tick in ticks]
        for column, fan in enumerate(row):
            axes.text(column, _CELL_HEIGHT + 0.03 - line, fan.title, fontsize=8.5)
            for name, points in _build_fan_shapes(cohort, fan).items():
                shares = np.minimum((points - [first, 0]) / [span, top], 1)
                cell = shares * [_CELL_WIDTH, _CELL_HEIGHT] + [column, -line]
                shapes.setdefault(name, []).append(cell)
            floor = np.array([[column, -line], [column + _CELL_WIDTH, -line]])
            shapes.setdefault("floor", []).append(floor)
    _draw_shapes(axes, shapes, level)

    days = ticker.MaxNLocator(4).tick_values(first, first + span)
    days, columns = days[(days >= first) & (days <= first + span)], max(map(len, rows))
    places = np.arange(columns)[:, None] + (days - first) / span * _CELL_WIDTH
    axes.set_xticks(places.ravel(), [f"{day:g}" for day in days] * columns)
    axes.set_yticks(heights, labels, fontsize=8)
    axes.set(xlim=(-0.04, columns), ylim=(0.95 - len(rows), 0.95), xlabel=cohort.day_label)
    axes.set_ylabel("volume (% of start)")
    axes.spines[:].set_visible(False)
    legend_above(figure, axes)
    return figure


def _build_fan_shapes(cohort: Cohort, fan: Fan) -> dict[str, np.ndarray]:
    """Points in days and % of the starting volume."""
    scans = np.column_stack([cohort.days[fan.row], cohort.volumes[fan.row]])
    seen, days = int(fan.forecasts["scans_seen"].iloc[0]), fan.forecasts["day"].to_numpy()

    def path(column: str) -> np.ndarray:
        return np.vstack(
            [scans[seen - 1], np.column_stack([days, fan.forecasts[column].to_numpy()])]
        )

    shapes = {low: np.vstack([path(low), path(high)[::-1]]) for low, high, _ in _BANDS}
    shapes |= {"median": path("predicted"), "seen": scans[:seen], "later": path("observed")[1:]}
    return {name: points * [1, 100 / scans[0, 1]] for name, points in shapes.items()}


def _draw_shapes(axes: Axes, shapes: Mapping[str, list[np.ndarray]], level: float) -> None:
    axes.add_collection(LineCollection(shapes["floor"], colors=GREY, linewidths=0.6))
    for (name, _, alpha), share in zip(_BANDS, (level, 0.5), strict=True):
        label = f"{share:.0%} interval"
        axes.add_collection(PolyCollection(shapes[name], fc=BLUE, alpha=alpha, lw=0, label=label))
    axes.add_collection(LineCollection(shapes["median"], colors=BLUE, lw=1.3, label="forecast"))
    axes.plot(*np.vstack(shapes["seen"]).T, "o", ms=3.2, color=INK, label="scan seen")
    later = np.vstack(shapes["later"]).T
    axes.plot(*later, "o", ms=3.2, mfc="white", mec=INK, mew=0.8, label="later scan")


def _draw_patient_panels(cohort: Cohort) -> tuple[Figure, list[Axes]]:
    """A panel for each tumor, with its scans and its fractions."""
    figure, axes = panels(len(cohort), height=2.2 if len(cohort) > 1 else 3.6)
    for row, panel in enumerate(axes):
        scans = slice(cohort.counts[row] + 1)
        days, volumes = cohort.days[row, scans], cohort.volumes[row, scans]
        panel.plot(days, volumes, "o", ms=4, color=INK, zorder=3, label="scan")
        if cohort.treated:
            given = cohort.fraction_days[row]
            marks = {"transform": panel.get_xaxis_transform(), "label": "fraction"}
            panel.plot(given, np.full(len(given), 0.02), "|", color=GREY, **marks)
        panel.set_title(shorten_name(cohort.names[row]))
    figure.supxlabel(cohort.day_label, fontsize=9.5)
    figure.supylabel(labelled("volume", cohort.unit), fontsize=9.5)
    return figure, axes


def plot_forecasts(cohort: Cohort, forecasts: pd.DataFrame, level: float) -> Figure:
    figure, axes = _draw_patient_panels(cohort)
    for row, panel in enumerate(axes):
        own = forecasts[forecasts["patient"] == cohort.names[row]]
        days, last = [cohort.last_days[row], *own["day"]], cohort.last_volumes[row]
        for (low, high, alpha), share in zip(_BANDS, (level, 0.5), strict=True):
            ends, label = ([last, *own[low]], [last, *own[high]]), f"{share:.0%} interval"
            panel.fill_between(days, *ends, color=BLUE, alpha=alpha, lw=0, label=label)
        panel.plot(days, [last, *own["predicted"]], color=BLUE, label="forecast")
        panel.set_ylim(bottom=0)
    legend_above(figure, axes[0])
    return figure


def plot_fitted_curves(
    cohort: Cohort, days: np.ndarray, curves: Mapping[str, np.ndarray]
) -> Figure:
    figure, axes = _draw_patient_panels(cohort)
    for row, panel in enumerate(axes):
        for i, (name, volumes) in enumerate(curves.items()):
            panel.plot(
                days[row], volumes[row], _DASHES[i % 4], color=COLORS[i % 6], lw=1.2, label=name
            )
        panel.set_ylim(bottom=0)
    legend_above(figure, axes[0])
    return figure


def plot_errors(scores: pd.DataFrame, names: Mapping[str, str], metric: str, label: str) -> Figure:
    figure, (axes,) = panels(height=3.6)
    for i, (method, name) in enumerate(names.items()):
        own = scores[scores["method"] == method].sort_values("scans_seen")
        look = {"marker": "os^vDP"[i % 6], "ms": 4, "lw": 2.4 if i == 0 else 1.2}
        axes.plot(own["scans_seen"], own[metric], color=COLORS[i % 6], label=name, **look)
    axes.set(xlabel="scans seen, with the starting one", ylabel=label)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_plans(plans: pd.DataFrame, unit: str) -> Figure:
    """One patient's schedules under each α/β."""
    names = list(plans["schedule"].unique())
    figure, axes = panels(2, height=1.3 + 0.5 * len(names), sharey=True)
    outcomes = (
        ("predicted", "lower", "upper", labelled(f"volume on day {plans['day'].iloc[0]:g}", unit)),
        (
            "log10_living",
            "log10_living_lower",
            "log10_living_upper",
            "living volume over that of current (log₁₀)",
        ),
    )
    ratios = sorted(plans["alpha_beta"].unique())
    for panel, (middle, low, high, label) in zip(axes, outcomes, strict=True):
        for i, ratio in enumerate(ratios):
            own = plans[plans["alpha_beta"] == ratio]
            places = np.arange(len(names)) + 0.2 * (i - (len(ratios) - 1) / 2)
            panel.hlines(places, own[low], own[high], color=COLORS[i])
            panel.plot(own[middle], places, "os^D"[i], color=COLORS[i], label=f"α/β = {ratio:g} Gy")
        panel.set_xlabel(label)
    axes[0].set_yticks(range(len(names)), list(map(shorten_name, names)))
    axes[0].set(xlim=(0, None), ylim=(len(names) - 0.5, -0.5))
    axes[1].axvline(0, color=GREY, lw=0.8, zorder=0)
    legend_above(figure, axes[0])
    return figure


def plot_doses(doses: pd.DataFrame, day_label: str) -> Figure:
    figure, (axes,) = panels(height=2.4)
    for i, ratio in enumerate(sorted(doses["alpha_beta"].unique())):
        own, look = doses[doses["alpha_beta"] == ratio], {"ms": 8 - 2 * i, "mfc": "none"}
        axes.plot(
            own["day"], own["dose"], "os^D"[i], color=COLORS[i], label=f"α/β = {ratio:g} Gy", **look
        )
    axes.set(xlabel=day_label, ylabel="dose (Gy)", ylim=(0, 1.15 * doses["dose"].max()))
    legend_above(figure, axes)
    return figure


def shorten_name(name: str, half: int = 9) -> str:
    return name if len(name) <= 2 * half + 1 else f"{name[:half]}…{name[-half:]}"

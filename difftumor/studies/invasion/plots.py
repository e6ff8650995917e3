"""The figures of the invasion report."""

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from difftumor.core.fit import interval
from difftumor.io.units import DAYS
from difftumor.methods.abc import AbcFit
from difftumor.report.plots import BLUE, GREY, VERMILION, labelled, panels
from difftumor.studies.invasion.tables import InvasionDetails

_MAX_TIMES = 12
_MAX_MAPS = 4


def plot_profiles(details: InvasionDetails) -> Figure:
    """Each field's data and fit along the position, coloured by time."""
    data, units = details.setup.profiles, details.setup.units
    line, (fitted, lower, upper) = details.curves
    figure, axes = panels(len(data.fields), columns=1, height=3.6 if len(data.fields) == 1 else 2.5)
    colors = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.88, 256)))
    scale = ScalarMappable(Normalize(data.times[0], data.times[-1]), colors)
    for row, (panel, field) in enumerate(zip(axes, data.fields, strict=True)):
        for time in _select_evenly(len(data.times), _MAX_TIMES):
            color, at = scale.to_rgba(data.times[time]), (time, row)
            panel.plot(data.points[:, 0], data.values[at], ".", ms=4, color=color, alpha=0.7)
            panel.plot(line[:, 0], fitted[at], lw=1.2, color=color)
            panel.fill_between(line[:, 0], lower[at], upper[at], color=color, alpha=0.2, lw=0)
        panel.set(ylabel=labelled(details.setup.defaults.labels.get(field, field), units[field]))
    axes[-1].set(xlabel=labelled("position", units["position"]))
    figure.colorbar(scale, ax=axes, label=labelled("time", units["time"]), aspect=35, pad=0.02)
    return figure


def plot_maps(details: InvasionDetails, row: int) -> Figure:
    """One field in 2-D: the data above, the fit below."""
    data, units = details.setup.profiles, details.setup.units
    times, field = _select_evenly(len(data.times), _MAX_MAPS), data.fields[row]
    figure, axes = panels(2 * len(times), columns=len(times), height=2.3, sharex=True, sharey=True)
    scale = ScalarMappable(Normalize(0, np.nanmax(data.values[:, row])), "viridis")
    shown = {"data": data.values, "fit": details.curves[1][0]}
    size = min(14_000 / len(data.points), 200)
    unit = f" {units['time']}" if units["time"] in DAYS else ""
    for index, panel in enumerate(axes):
        name, time = list(shown)[index // len(times)], times[index % len(times)]
        colors = scale.to_rgba(shown[name][time, row])
        panel.scatter(*data.points.T, s=size, c=colors, marker="s", lw=0, rasterized=True)
        panel.set(title=f"{name}, t = {data.times[time]:g}{unit}", aspect="equal")
    figure.supxlabel(labelled("x", units["position"]), fontsize="medium")
    figure.supylabel(labelled("y", units["position"]), fontsize="medium")
    figure.colorbar(
        scale,
        ax=axes,
        label=labelled(details.setup.defaults.labels.get(field, field), units[field]),
    )
    return figure


def plot_rounds(details: InvasionDetails, fit: AbcFit) -> Figure:
    """The distance, and each parameter's particles, round by round."""
    names, history = details.setup.free_names, fit.history()
    figure, (first, *axes) = panels(1 + len(names), height=2.2)
    for _, stage in history.groupby("stage"):
        first.semilogy(stage["round"], stage["distance"], ".-", color=VERMILION)
    first.set(ylabel="tolerance" if fit.draws else "mean distance")
    for panel, name in zip(axes, names, strict=True):
        particles = np.array([r.samples[name] for r in fit.rounds]).T
        panel.vlines(history["round"], *interval(particles, details.level), color=BLUE)
        panel.plot(history["round"], particles.mean(0), ".", color=BLUE)
        panel.set(ylabel=labelled(name, details.setup.units[name]))
        panel.ticklabel_format(axis="y", useOffset=False)
    for panel in (first, *axes):
        panel.set(xlabel="round")
        panel.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True))
        for last in history.groupby("stage")["round"].max().iloc[:-1]:
            panel.axvline(last + 0.5, color=GREY, lw=0.8, ls=":")
    return figure


def _select_evenly(count: int, limit: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, limit)).round().astype(int)

"""The look that all plots share. Figures are made without pyplot."""

import dataclasses
import io
import math
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from difftumor.core.fit import DEFAULT_LEVEL, Fit, interval
from difftumor.core.trees import flatten_by_key
from difftumor.errors import InputError
from difftumor.report.text import escape_control_characters

# Okabe and Ito's colours, which stay distinct in the common kinds of colour blindness.
BLUE, VERMILION, GREEN, ORANGE, SKY, PURPLE = COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#e69f00", "#56b4e9", "#cc79a7"),
)
GREY = "#8b939c"
WIDTH = 9.0  # inches, which fill the page

_STYLE: Any = {
    "axes.formatter.use_mathtext": False,
    "axes.prop_cycle": mpl.rcsetup.cycler(color=COLORS),  # pyright: ignore[reportAttributeAccessIssue]
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9.5,
    "legend.frameon": False,
    "svg.hashsalt": "difftumor",
    "svg.image_inline": True,
    "text.parse_math": False,  # a user's "$" is a dollar sign
    "text.usetex": False,
}
_STYLE_LOCK = threading.RLock()


@contextmanager
def style() -> Iterator[None]:
    """Make and save figures inside this context. Threads take turns, as `rcParams` is global."""
    with _STYLE_LOCK, mpl.rc_context(_STYLE):
        yield


def panels(
    count: int = 1, *, columns: int = 3, height: float = 2.6, **shared: Any
) -> tuple[Figure, list[Axes]]:
    """A page-wide figure with `count` panels, each `height` inches; `shared` goes to `subplots`."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(WIDTH, height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for spare, above in zip(axes[count:], axes[count - columns :], strict=False):
        spare.remove()
        above.tick_params(labelbottom=True)
    return figure, axes[:count]


def legend_above(figure: Figure, axes: Axes) -> None:
    """One legend for the figure, from the labels in one panel."""
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 5))


def labelled(name: str, unit: str) -> str:
    """An axis label or table heading."""
    return f"{name} ({unit})" if unit else name


def priors_and_posteriors(
    prior: Mapping[str, np.ndarray],
    posteriors: Mapping[str, Mapping[str, np.ndarray]],
    units: Mapping[str, str],
) -> Figure:
    """A histogram of each scalar parameter in `units`, under the prior and each named posterior."""
    figure, axes = panels(len(units), height=2.2)
    for panel, (name, unit) in zip(axes, units.items(), strict=True):
        spans = [np.quantile(d[name], [0.001, 0.999]) for d in (prior, *posteriors.values())]
        bins = np.linspace(np.min(spans), np.max(spans), 31).tolist()
        panel.hist(prior[name], bins, density=True, color="#dfe3e8", label="prior")
        for label, draws in posteriors.items():
            panel.hist(draws[name], bins, density=True, histtype="step", lw=1.6, label=label)
        panel.set(xlabel=labelled(name, unit), ylabel="density", yticks=[])
    legend_above(figure, axes[0])
    return figure


def plot_pairs(samples: Mapping[str, np.ndarray], units: Mapping[str, str]) -> Figure:
    """A histogram of each scalar parameter in `units`, and a scatter plot of each pair."""
    names = list(units)
    side = min(WIDTH, 2.6 * len(names) + 1)
    figure = Figure(figsize=(WIDTH, side * 0.9))
    margins = {"left": 0.11, "right": 0.11 + 0.87 * side / WIDTH, "bottom": 1 / side, "top": 0.99}
    layout = figure.add_gridspec(len(names), len(names), wspace=0.1, hspace=0.1, **margins)
    labels = {name: f"{name}\n({units[name]})" for name in names}
    for row, column in np.transpose(np.tril_indices(len(names))).tolist():
        panel, x, y = figure.add_subplot(layout[row, column]), names[column], names[row]
        if row == column:
            panel.hist(samples[x], 25, color=BLUE, histtype="stepfilled")
        else:
            panel.plot(samples[x][:1500], samples[y][:1500], ".", ms=2, alpha=0.3, rasterized=True)
        bottom, left = row == len(names) - 1, column == 0 and row > 0
        for axis, is_outer, name in ((panel.xaxis, bottom, x), (panel.yaxis, left, y)):
            axis.set_major_locator(ticker.MaxNLocator(3) if is_outer else ticker.NullLocator())
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:.6g}"))
            axis.set_label_text(labels[name] if is_outer else "")
        panel.tick_params("x", labelrotation=40)
        panel.tick_params(labelsize=8)
    return figure


def to_svg(figure: Figure) -> bytes:
    """A figure as SVG, the same each time."""
    for axis in (axis for panel in figure.axes for axis in (panel.xaxis, panel.yaxis)):
        # The default labels of a log axis are written in the maths markup that is turned off.
        if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            axis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(1, 0.4)))
        locations = list(axis.get_majorticklocs())
        labels = axis.get_major_formatter().format_ticks(locations)
        if (escaped_labels := list(map(escape_control_characters, labels))) != labels:
            axis.set_ticks(locations, escaped_labels)
    for text in figure.findobj(Text):
        text.set_text(escape_control_characters(text.get_text()))
    content = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return content.getvalue()


def plot_fit(fit: Fit, x: Any, axes: Any = None, level: float = DEFAULT_LEVEL) -> Any:
    """Measurements against `x`, with the fitted curve and bands for it and for a new measurement.

    It draws on `axes`, or else on pyplot's current ones. After `update`, `x` covers the
    measurements of all data sets, oldest first, or those of the newest alone.

    For a pytree of observations it returns a panel for each leaf, by key. `axes` is then such a
    mapping, which may omit leaves, and `x` is one array or a mapping too.
    """
    from matplotlib import pyplot

    keys = list(flatten_by_key(fit.problem.observed)[0])
    if keys == [""]:
        axes = {"": pyplot.gca() if axes is None else axes}
    elif axes is None:
        row = pyplot.subplots(1, len(keys), figsize=(4.5 * len(keys), 3.6), layout="constrained")[1]
        axes = dict(zip(keys, np.ravel(row), strict=True))
    if not (isinstance(axes, Mapping) and set(axes) <= set(keys)):
        raise InputError(f"axes must map keys of the observations to Axes. The keys are {keys}.")
    parts = [dataclasses.replace(fit, problem=dataset) for dataset in fit.problem.datasets]
    trees = [
        (part.problem.observed, part.predict(count=1000), part.predict(noise=True, count=1000))
        for part in parts
    ]
    for key, panel in axes.items():
        values = np.asarray(x.get(key, ()) if isinstance(x, Mapping) else x)
        leaves = [[flatten_by_key(tree)[0].get(key, ()) for tree in part] for part in trees]
        leaves = [part for part in leaves if np.size(part[0])]
        if values.size != sum(np.size(part[0]) for part in leaves):
            leaves = leaves[-1:]
        if values.size != (count := sum(np.size(part[0]) for part in leaves)):
            raise InputError(f"x has {values.size} values, but {key or 'observed'} has {count}.")
        order = np.argsort(values, kind="stable")
        observed, curves, repeats = zip(*leaves, strict=True)
        curves, repeats = (np.column_stack(draws)[:, order] for draws in (curves, repeats))
        if fit.draws is not None:
            for draws, alpha, name in (repeats, 0.15, "a measurement"), (curves, 0.35, "the curve"):
                label = f"{100 * level:g}% interval of {name}"
                bounds = interval(draws, level)
                panel.fill_between(
                    values[order], *bounds, color=BLUE, alpha=alpha, lw=0, label=label
                )
        panel.plot(values[order], curves.mean(0), color=BLUE, label=fit.problem.model.name)
        panel.plot(values[order], np.hstack(observed)[order], "o", color="black", label="observed")
        panel.legend(frameon=False)
        panel.set_ylabel(panel.get_ylabel() or key)
    return axes.get("", axes)

"""Figures of the measurements, which need no model. Their frames are like `Volumes.frame`."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from scipy import stats

from difftumor.io.volumes import TUMOR_KEYS
from difftumor.report.plots import (
    BLUE,
    COLORS,
    GREEN,
    GREY,
    ORANGE,
    VERMILION,
    legend_above,
    panels,
)
from difftumor.studies.xenograft.comparisons import get_event_times
from difftumor.studies.xenograft.endpoints import FOLDS

_MARKERS = "osD^vP"
_MAX_MEAN_POINTS = 60
_MAX_WATERFALL_CHANGE = 100  # %
_RESPONSE_COLORS = {"CR": BLUE, "PR": GREEN, "SD": ORANGE, "PD": VERMILION}


def create_arm_panels(
    arms: Sequence[str], y_label: str, columns: int = 4, height: float = 1.7, x_label: str = "days"
) -> tuple[Figure, dict[str, Axes]]:
    """A panel for each arm, with its own x axis: one long arm would squeeze the others."""
    columns = 2 if len(arms) == 4 and columns == 3 else columns
    height = max(height, 2.6 * (len(arms) <= columns))
    figure, axes = panels(len(arms), columns=columns, height=height, sharey=True)
    for index, (arm, panel) in enumerate(zip(arms, axes, strict=True)):
        panel.set_title(textwrap.fill(arm, 100 // columns, max_lines=2, placeholder="…"), y=1)
        panel.set_xlabel(x_label if index >= len(arms) - columns else "")
        panel.set_ylabel("" if index % columns else y_label)
        panel.locator_params(nbins=4)
    return figure, dict(zip(arms, axes, strict=True))


def create_volume_panels(frame: pd.DataFrame) -> tuple[Figure, dict[str, Axes]]:
    """`create_arm_panels` with a log axis that holds all of the positive volumes."""
    figure, axes = create_arm_panels(list(frame["arm"].unique()), "volume (mm³)", 3, 2.3)
    first = next(iter(axes.values()))
    first.set(yscale="log", ylim=(frame["volume"].min() / 1.5, frame["volume"].max() * 1.5))
    first.minorticks_off()
    return figure, axes


def plot_spiders(frame: pd.DataFrame) -> tuple[Figure, dict[str, Axes]]:
    """Each tumor's volumes. One that is `below` a limit must hold that limit."""
    figure, axes = create_volume_panels(frame)
    for arm, panel in axes.items():
        rows = frame[frame["arm"] == arm]
        _add_lines(panel, rows, TUMOR_KEYS, "volume", GREY)
        measured, below = (
            rows[~rows["below"]],
            rows[rows["below"]].drop_duplicates(["day", "volume"]),
        )
        panel.plot(measured["day"], measured["volume"], ".", color=GREY, ms=2, label="tumors")
        if frame["below"].any():
            panel.plot(below["day"], below["volume"], "v", color="k", ms=3, label="under the limit")
        days, volumes = _interpolate_tumors(rows)
        panel.plot(days, volumes.median(), "--", color=VERMILION, label="median of those left")
    return figure, axes


def plot_means(frame: pd.DataFrame, controls: Mapping[str, str | None]) -> Figure:
    """Mean ± SEM over mice: all arms in one panel if colours can tell them apart."""
    means = {str(arm): compute_means(rows) for arm, rows in frame.groupby("arm", sort=False)}
    spans = [x.index[-1] - x.index[0] for x in means.values() if len(x) > 1]
    if len(means) <= len(COLORS) and max(spans, default=0) <= 3 * min(spans, default=0):
        figure, (first,) = panels(height=4)
        for (arm, rows), color, marker in zip(means.items(), COLORS, _MARKERS, strict=False):
            _add_means(first, rows, color, marker, shorten_name(arm))
        first.set(xlabel="days", ylabel="volume (mm³)")
        first.legend(first.containers, [shorten_name(arm) for arm in means], loc="best")
    else:
        figure, axes = create_arm_panels(list(means), "volume (mm³)")
        for arm, panel in axes.items():
            if (control := controls.get(arm)) not in (None, arm):
                panel.plot(means[control]["mean"], ":", color=GREY)
            _add_means(panel, means[arm], BLUE, ".", arm)
        first = next(iter(axes.values()))
    first.set_ylim(bottom=0)
    return figure


def compute_means(rows: pd.DataFrame) -> pd.DataFrame:
    """By day, the `mean`, `sem` and `count` of an arm's mice, while half of them are followed."""
    _, volumes = _interpolate_tumors(rows)
    mice = volumes.groupby(level=0).mean()
    means = pd.DataFrame({"mean": mice.mean(), "sem": mice.sem(), "count": mice.count()})
    return means[means["count"] >= means["count"].max() / 2]


def plot_waterfall(tumors: pd.DataFrame) -> Figure:
    """Each tumor's best response, sorted within its arm."""
    figure, axes = create_arm_panels(
        list(tumors["arm"].unique()), "best change (%)", x_label="tumors"
    )
    for arm, panel in axes.items():
        rows = tumors[tumors["arm"] == arm].sort_values("best_response", ascending=False)
        changes, colors = rows["best_response"].to_numpy(), rows["response"].map(_RESPONSE_COLORS)
        panel.bar(range(len(rows)), changes.clip(None, _MAX_WATERFALL_CHANGE), color=list(colors))
        is_clipped = changes > _MAX_WATERFALL_CHANGE
        top = np.full(is_clipped.sum(), _MAX_WATERFALL_CHANGE + 7)
        panel.plot(np.flatnonzero(is_clipped), top, "^", color="k", ms=2.5)
        panel.axhline(0, color="k", lw=0.6)
        panel.set(
            xticks=[], ylim=(-105, _MAX_WATERFALL_CHANGE + 15), yticks=[-100, -50, 0, 50, 100]
        )
    handles = [Patch(color=color, label=name) for name, color in _RESPONSE_COLORS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles))
    return figure


def plot_kaplan_meier(
    mice: Mapping[str, pd.DataFrame], controls: Mapping[str, str | None]
) -> Figure:
    """The fraction of each arm's `mice` with no tumor doubled, and with none tripled."""
    figure, axes = create_arm_panels(list(mice), "mice (%)")
    for arm, panel in axes.items():
        if (control := controls[arm]) is not None:
            _add_survival(panel, mice[control], "doubling", GREY, ":", "control, not doubled")
        for name, color, style in zip(FOLDS, (BLUE, VERMILION), ("-", "--"), strict=True):
            _add_survival(panel, mice[arm], name, color, style, f"not {name[:-3]}ed")
        panel.set(ylim=(-4, 104), yticks=[0, 50, 100])
    legend_above(figure, next(iter(axes.values())))
    return figure


def plot_weights(changes: pd.DataFrame, arms: Sequence[str]) -> Figure:
    """Each mouse's `change` of body weight."""
    weighed = set(changes["arm"])
    figure, axes = create_arm_panels([arm for arm in arms if arm in weighed], "weight change (%)")
    for arm, panel in axes.items():
        panel.axhline(0, color="k", lw=0.6)
        _add_lines(panel, changes[changes["arm"] == arm], ["subject"], "change", BLUE)
    return figure


def shorten_name(arm: str) -> str:
    return arm if len(arm) <= 32 else f"{arm[:15]}…{arm[-16:]}"


def _interpolate_tumors(rows: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
    """An arm's days, and each tumor's volume on them, indexed by mouse; NaN outside its follow-up.

    Without interpolation, a day off the common schedule would show only a few tumors.
    """
    days, volumes = rows["day"].to_numpy(), rows["volume"].to_numpy()
    grid = np.unique(days)
    if len(grid) > _MAX_MEAN_POINTS:
        grid = np.linspace(grid[0], grid[-1], _MAX_MEAN_POINTS)
    tumors: Any = rows.groupby(["subject", "tumor"], sort=False).indices
    values = [np.interp(grid, days[i], volumes[i], np.nan, np.nan) for i in tumors.values()]
    return grid, pd.DataFrame(values, [subject for subject, _ in tumors], grid)


def _add_means(panel: Axes, means: pd.DataFrame, color: str, marker: str, label: str) -> None:
    panel.errorbar(
        means.index,
        means["mean"],
        means["sem"],
        marker=marker,
        color=color,
        ms=4,
        lw=1,
        label=label,
    )
    reduced = means[means["count"] < means["count"].cummax()]
    panel.plot(reduced["mean"], marker, color=color, mfc="w", ms=5, zorder=3)


def _add_lines(panel: Axes, rows: pd.DataFrame, keys: list[str], column: str, color: str) -> None:
    points = rows[["day", column]].to_numpy()
    lines = [points[indices] for indices in rows.groupby(keys).indices.values()]
    panel.add_collection(LineCollection(lines, colors=color, linewidths=0.6, alpha=0.7))
    panel.autoscale_view()


def _add_survival(
    panel: Axes, mice: pd.DataFrame, name: str, color: str, style: str, label: str
) -> None:
    curve = stats.ecdf(get_event_times(mice, name)).sf
    days, percentages = np.append(0, curve.quantiles), 100 * np.append(1, curve.probabilities)
    panel.step(days, percentages, style, where="post", color=color, label=label)
    censored_days = mice["last_day"][mice[f"{name}_day"].isna()]
    panel.plot(censored_days, 100 * curve.evaluate(censored_days), "|", color=color)

"""Figures of the fitted curves, features, differences and dose–response."""

import itertools
import textwrap

import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from difftumor.core.fit import interval
from difftumor.models.changepoint import Course
from difftumor.report.plots import BLUE, COLORS, GREY, VERMILION, legend_above, panels
from difftumor.studies.xenograft import data_plots
from difftumor.studies.xenograft.data_plots import shorten_name
from difftumor.studies.xenograft.features import UNITS, ArmFit
from difftumor.studies.xenograft.findings import NAMES, Findings

_PLOTTED_DRAWS, _PLOTTED_DAYS = 200, 60
_PLOTTED_FEATURES = list(UNITS)[:6]


def plot_arm_curves(findings: Findings) -> Figure:
    """Each arm's measurements, with the fitted median of all its tumors."""
    figure, axes = data_plots.plot_spiders(findings.data.get_plotted_rows())
    label = f"fitted median of all, {findings.percent} range"
    for arm, fit in findings.fits.items():
        days = np.linspace(0, fit.last_days.max(), _PLOTTED_DAYS)
        medians = 2 ** np.median(_evaluate_curves(fit, days), 1)
        bounds = interval(medians, findings.level)
        axes[arm].fill_between(days, *bounds, color=BLUE, alpha=0.25, lw=0, zorder=3)
        axes[arm].plot(days, np.median(medians, 0), color=BLUE, lw=1.6, label=label, zorder=4)
    legend_above(figure, axes[next(iter(findings.fits))])
    return figure


def plot_tumor_curves(findings: Findings) -> Figure:
    """Each tumor's measurements and fitted curve, in one colour."""
    frame = findings.data.get_plotted_rows()
    figure, axes = data_plots.create_volume_panels(frame[frame["arm"].isin(findings.fits)])
    for arm, fit in findings.fits.items():
        rows = frame[frame["arm"] == arm]
        days = np.linspace(0, fit.last_days, _PLOTTED_DAYS, axis=1)
        curves = np.stack([days, 2 ** np.median(_evaluate_curves(fit, days), 0)], -1)
        colors = list(itertools.islice(itertools.cycle(COLORS), len(curves)))
        axes[arm].add_collection(LineCollection(list(curves), colors=colors, linewidths=0.9))
        point_colors = (
            rows.groupby(["subject", "tumor"], sort=False).ngroup().map(colors.__getitem__)
        )
        for (color, is_below), points in rows.groupby([point_colors, "below"]):
            marker = "v" if is_below else "o"
            axes[arm].plot(points["day"], points["volume"], marker, color=color, ms=3, mew=0)
    return figure


def plot_features(findings: Findings) -> Figure:
    """Each feature's median and interval, by arm."""
    table, arms = findings.tables["arms"], list(findings.fits)
    names = [name for name in _PLOTTED_FEATURES if (table["feature"] == name).any()]
    figure, axes = panels(len(names), height=0.9 + 0.2 * len(arms), sharey=True)
    for name, panel in zip(names, axes, strict=True):
        rows = table[table["feature"] == name]
        indices = rows["arm"].map(arms.index)
        colors = np.where(rows["arm"].isin(findings.controls.values()), VERMILION, BLUE).tolist()
        panel.hlines(indices, rows["lower"], rows["upper"], colors)
        panel.scatter(rows["median"], indices, 16, colors)
        x_limit = 1.02 if name.startswith("p_") else None
        panel.set(xlabel=f"{NAMES[name]}\n({UNITS[name]})", xlim=(0, x_limit))
        panel.grid(axis="y", color="#eef0f2")
        panel.set_axisbelow(True)
        panel.locator_params("x", nbins=4)
    labels = [shorten_name(arm) for arm in arms]
    axes[0].set(yticks=range(len(arms)), yticklabels=labels, ylim=(len(arms) - 0.4, -0.6))
    return figure


def plot_differences(findings: Findings) -> Figure:
    """For each feature, which arms are claimed to be above or below which."""
    table, arms = findings.tables["contrasts"], findings.data.arms
    names = [name for name in list(NAMES)[:7] if (table["feature"] == name).any()]
    columns = 3 if len(arms) <= 12 else 2
    figure, axes = panels(len(names), columns=columns, height=1 + 0.15 * len(arms), sharey=True)
    for name, panel in zip(names, axes, strict=True):
        rows = table[table["feature"] == name]
        first, second = (rows[key].map(arms.index).to_numpy() for key in ("arm", "versus"))
        sign = np.where(rows["different"], np.sign(rows["median"]), 0)
        x, y, sign = np.append(second, first), np.append(first, second), np.append(sign, -sign)
        for value, marker, color in ((1, "^", VERMILION), (-1, "v", BLUE), (0, ".", GREY)):
            panel.plot(x[sign == value], y[sign == value], marker, color=color, ms=5)
        panel.set(
            title=NAMES[name], xlabel="compared with arm number", xlim=(-0.6, len(arms) - 0.4)
        )
        panel.set_xticks(range(len(arms)), [str(i + 1) for i in range(len(arms))], fontsize=7)
    labels = [f"{shorten_name(arm)} ({i + 1})" for i, arm in enumerate(arms)]
    axes[0].set(yticks=range(len(arms)), yticklabels=labels, ylim=(len(arms) - 0.4, -0.6))
    return figure


def plot_dose_response(findings: Findings) -> Figure:
    """Each mouse's slope against its dose, with the fitted curve and the ED50."""
    series = findings.dose_series
    figure, axes = panels(len(series), height=3.2 if len(series) < 3 else 2.4, sharey=True)
    for index, (item, panel) in enumerate(zip(series, axes, strict=True)):
        means = pd.Series(item.slopes).groupby(item.doses).mean()
        panel.axhline(0, color="k", lw=0.6)
        panel.plot(item.doses, item.slopes, ".", color=GREY, label="mice")
        panel.plot(means, "_", color="k", ms=12, label="mean")
        smallest = item.doses[item.doses > 0].min()
        if (curve := item.curve) is not None:
            doses = np.append(
                np.linspace(0, smallest, 30), np.geomspace(smallest, item.doses.max())
            )
            panel.plot(doses, curve.predict(doses), color=BLUE)
            if np.isfinite([item.ed50, curve.upper]).all():
                panel.axvline(item.ed50, color=VERMILION)
                panel.axvspan(curve.lower, curve.upper, color=VERMILION, alpha=0.15, lw=0)
        panel.set_xscale("symlog", linthresh=smallest, linscale=0.4)
        panel.set_xticks(means.index, [f"{dose:g}" for dose in means.index])
        panel.set_xticks([], minor=True)
        panel.set(xlabel="dose (#)", xlim=(-0.3 * smallest, 1.3 * item.doses.max()))
        panel.set_title(textwrap.fill(item.name, 33, max_lines=2, placeholder="…"))
        panel.set_ylabel("" if index % 3 else "slope of ln volume (per day)")
    legend_above(figure, axes[0])
    return figure


def _evaluate_curves(fit: ArmFit, days: np.ndarray) -> np.ndarray:
    """log₂ volumes, shaped (draw, tumor, day)."""
    course = Course(*(part[:: len(part) // _PLOTTED_DRAWS, :, None] for part in fit.course))
    return course.at(days).clip(-30, 30)

"""The words and plots of `extent`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section

_MAX_CASES = 6  # that get a sentence and a plot each
_UNITS = {"mm3": "mm³", "cells": "cells"}


def write_summary(extent: pd.DataFrame, level: float) -> list[str]:
    """Each case's first region, and how the back-tests went."""
    lines = [
        f"{row['case']}, {row['region']}: {row['visible_volume']:,.0f} {_UNITS[row['unit']]} seen, "
        f"and {row['eventual_volume']:,.0f} in all ({level:.0%} interval {row['lower']:,.0f} to "
        f"{row['upper']:,.0f}). The probability that nothing is missed is "
        f"{row['p_none_missed']:.2f}."
        for _, row in extent.dropna(subset="eventual_volume").drop_duplicates("case").iterrows()
    ]
    if len(lines) > _MAX_CASES:
        lines = [*lines[:_MAX_CASES], f"extent.csv has all {len(lines)} cases."]
    if len(tests := extent.dropna(subset="backtest_error")):
        lines.append(
            f"Back-test, with the outer third of the steps hidden: the median error is "
            f"{tests['backtest_error'].median():.1%}, against "
            f"{tests['backtest_visible_error'].median():.1%} for what stayed visible, and "
            f"{tests['backtest_covered'].sum()} of {len(tests)} intervals hold the full amount."
        )
    limit = (
        "This extrapolates how the counts thin out. It is no forecast in time, and says nothing "
        "of infiltrating cells that the images do not show."
    )
    return [*lines, limit]


def build_page(
    extent: pd.DataFrame, shells: pd.DataFrame, level: float, width: float, constant: bool
) -> Page:
    unit, percent = _UNITS[extent["unit"].iloc[0]], f"{level:.0%}"
    names = {"case": "case", "region": "region"}
    bounds = {"lower": f"{percent} from", "upper": "to"}
    estimates = names | {
        "visible_volume": f"seen ({unit})",
        "eventual_volume": f"eventual ({unit})",
    }
    estimates |= bounds | {"p_none_missed": "P(none missed)", "newton_volume": f"Newton ({unit})"}
    tests = names | {"backtest_visible": f"left visible ({unit})"}
    tests |= {"backtest_predicted": f"predicted ({unit})"}
    tests |= {f"backtest_{end}": heading for end, heading in bounds.items()}
    tests |= {"visible_volume": f"full ({unit})", "backtest_covered": "covered"}
    step = f"shell ({width:g} mm each)" if unit == "mm³" else "step"
    profiles = [
        Plot(
            f"shells-{position}", _plot_profiles(rows, step, unit, percent), f"The fits to {case}."
        )
        for position, (case, rows) in enumerate(
            list(shells.groupby("case", sort=False))[:_MAX_CASES], 1
        )
    ]
    newton = "Newton: maximum likelihood under constant detection, over the counts that fall."
    checks: list[Plot | Listing] = [Listing(extent, tests)]
    if len(tested := extent.dropna(subset="backtest_error")):
        caption = (
            "Predictions from the inner two thirds of the steps. The line is the right answer."
        )
        checks.insert(0, Plot("backtest", _plot_backtests(tested, percent), caption))
    sections = [
        Section("Counts and fits", profiles),
        Section("Estimates", [Listing(extent, estimates, newton)]),
        Section("Back-test", checks),
    ]
    counted = (
        f"Each region was counted in shells of {width:g} mm, outward from the core (WT, ED) or "
        "from its deepest voxel. Unless the image cut a region off, the three empty shells around "
        "it entered as counts of 0. "
    )
    detection = "was constant" if constant else "changed smoothly with the step"
    remainder = "The remainder had a further coefficient of variation of 1 for extrapolation. "
    methods = (
        f"{counted * (unit == 'mm³')}Counts were modelled as removals from an unknown total (after "
        f"Das et al., 2023), with negative binomial noise and a detection probability that "
        f"{detection}. The posterior was sampled by adaptive importance sampling, or by tempered "
        f"SMC where that failed. {remainder * (not constant)}Estimates minimise the expected "
        f"relative error, and come with {percent} predictive intervals. They were back-tested by "
        "hiding the outer third of the steps."
    )
    return Page("Unseen extent", sections, methods)


def _plot_profiles(shells: pd.DataFrame, step: str, unit: str, percent: str) -> Figure:
    regions = list(shells.groupby("region", sort=False))[:9]
    figure, axes = plots.panels(len(regions), height=2.2 if len(regions) > 3 else 3)
    for panel, (region, rows) in zip(axes, regions, strict=True):
        band = rows["step"], rows["lower"], rows["upper"]
        panel.fill_between(*band, color=plots.SKY, alpha=0.3, lw=0, label=f"{percent} interval")
        panel.plot(rows["step"], rows["predicted"], color=plots.BLUE, label="fit")
        for hidden, label in enumerate(["counted", "counted; hidden in the back-test"]):
            part, face = rows[rows["hidden"] == hidden], "white" if hidden else "black"
            panel.plot(part["step"], part["observed"], "ko", ms=3.5, mfc=face, label=label)
        panel.set(title=region, xlabel=step, ylabel=f"found ({unit})")
        panel.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    plots.legend_above(figure, axes[0])
    return figure


def _plot_backtests(tests: pd.DataFrame, percent: str) -> Figure:
    figure, (axes,) = plots.panels(height=3.2)
    regions, names = pd.factorize(tests["region"])
    cases = pd.factorize(tests["case"])[0]
    position = regions + 0.7 * ((cases + 0.5) / (cases.max() + 1) - 0.5)
    percentages = 100 * tests.filter(regex="^backtest_(visible|predicted|lower|upper)$")
    percentages = percentages.div(tests["visible_volume"], axis=0)
    axes.axhline(100, color=plots.GREY, lw=1)
    axes.vlines(
        position,
        percentages["backtest_lower"],
        percentages["backtest_upper"],
        color=plots.BLUE,
        lw=1,
    )
    axes.plot(
        position,
        percentages["backtest_predicted"],
        "o",
        ms=4,
        label=f"predicted, {percent} interval",
    )
    axes.plot(position, percentages["backtest_visible"], "x", ms=5, label="left visible")
    axes.set_xticks(np.arange(len(names)), names)
    axes.set(xlabel="region", ylabel="share of the full amount (%)")
    plots.legend_above(figure, axes)
    return figure

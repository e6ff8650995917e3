"""The forecast study's answer and page."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section, cell_text
from difftumor.report.slices import Plane
from difftumor.studies.forecast.prediction import Forecast
from difftumor.studies.forecast.series import Series

type Tables = Mapping[str, pd.DataFrame]

_METHODS = {
    "default": "forecast",
    "last_image": "last image carried forward",
    "linear_trend": "last size plus linear trend",
}
_MAX_MAPS = 9


def answer(series: Series, tables: Tables, level: float) -> list[str]:
    size, unit = _size(series)
    if "scores" in tables:
        own, last, trend = (tables["scores"].set_index("method").loc[name] for name in _METHODS)
        return [
            f"Over {own.forecasts:.0f} forecasts, each from earlier visits only, the {size} was "
            f"off by {own.mean_absolute_error:.1%} on average. Carrying the last image forward was "
            f"off by {last.mean_absolute_error:.1%}, and a linear trend by "
            f"{trend.mean_absolute_error:.1%}.",
            f"The mean Dice overlap was {own.dice:.3f}, beside {last.dice:.3f} for the last image. "
            f"{own.covered:.0f} of the {level:.0%} intervals held the observed {size}; the mean "
            f"interval score was {cell_text(own.interval_score)} {unit}.",
        ]
    return [
        f"On day {row['day']:g}, from the visits up to day {row['origin_day']:g}, the tumor's "
        f"{size} is forecast to be {cell_text(row['predicted'])} {unit} ({level:.0%} interval "
        f"{cell_text(row['lower'])} to {cell_text(row['upper'])})."
        + f" That day's image shows {cell_text(row['observed'])} {unit}."
        * (row["observed"] >= 0)
        for row in tables["forecasts"].to_dict("records")
    ]


def cautions(series: Series, day: float, background: float) -> list[str]:
    observed, ahead = np.ptp(series.days), day - series.days[-1]
    shrunk = series.days[1:][series.sizes[1:] < 0.95 * series.sizes[:-1]]
    checks = {
        f"The images have a faint background, so densities up to {background:g} were taken as no "
        "tumor. Set that level with --threshold.": background > 0,
        f"The tumor had shrunk on day {', '.join(f'{d:g}' for d in shrunk)}. The models only grow: "
        "this forecast does not hold under treatment.": shrunk.size > 0,
        f"The forecast looks {ahead:g} days ahead from {observed:g} days of visits.": (
            ahead > observed
        ),
    }
    return [message for message, applies in checks.items() if applies]


def page(series: Series, forecasts: list[Forecast], tables: Tables, level: float) -> Page:
    size, unit = _size(series)
    ends = {"lower": f"{level:.0%} from", "upper": "to"}
    rows = tables["forecasts"].assign(method=lambda t: t.method.map(_METHODS))
    rows["error"] *= 100
    headings = {"method": "method", "origin_day": "from day", "day": "day"}
    headings |= {name: f"{name} ({unit})" for name in ("observed", "predicted")} | ends
    headings |= {"error": "error (%)", "dice": "Dice"}
    shown = {name: text for name, text in headings.items() if rows[name].notna().any()}
    origin = forecasts[-1].ensemble.series
    where = " In 3-D, the slice with the most tumor." * (series.brain.ndim == 3)
    forecast = [
        Plot("sizes", _sizes(series, forecasts, tables), f"Bars are {level:.0%} intervals."),
        Plot(
            "maps", _maps(series, forecasts), f"Each voxel's probability of showing tumor.{where}"
        ),
        Listing(rows, shown),
    ]
    names = {"model": "model", "parameter": "parameter", "estimate": "estimate"}
    models = {name: name.replace("_", " ") for name in map(str, tables["models"])}
    fit = [
        Listing(
            tables["parameters"],
            names | ends | {"unit": "unit"},
            f"From the visits up to day {origin.days[-1]:g}. Rates are means over those days"
            + ", and the diffusivity is that of white matter" * (series.tissue is not None)
            + "."
            + " These images show where the front is but not its slope, so they tell its speed "
            "much better than either rate." * (not origin.graded),
        ),
        Listing(
            tables["models"],
            models,
            "A steady front keeps its speed; a slowing one loses speed as the tumor widens. "
            "Correlated voxels are how many count as one independent measurement.",
        ),
    ]
    return Page(
        f"Forecast of the tumor's outline and {size}",
        [Section("Forecast", forecast), Section("Calibration", fit)],
        _methods(sorted(set(tables["models"].model)), level),
    )


def _size(series: Series) -> tuple[str, str]:
    return ("area", "mm²") if series.brain.ndim == 2 else ("volume", "mm³")


def _sizes(series: Series, forecasts: list[Forecast], tables: Tables) -> Figure:
    figure, (axes,) = plots.panels(height=3.4)
    ensemble, by_method = forecasts[-1].ensemble, dict(iter(tables["forecasts"].groupby("method")))
    fitted = ensemble.plausibilities @ [each.fitted_sizes for each in ensemble.calibrations]
    axes.plot(series.days, series.sizes, "o", color="black", label="observed", zorder=3)
    axes.plot(ensemble.series.days[1:], fitted, "_", ms=16, color=plots.GREY, label="fitted")
    own = by_method.pop("default")
    axes.vlines(own.day, own.lower, own.upper, color=plots.BLUE, alpha=0.35, lw=6)
    axes.plot(own.day, own.predicted, "D", color=plots.BLUE, label=_METHODS["default"])
    for (method, rows), marker, color in zip(
        by_method.items(), "x+", plots.COLORS[1:], strict=False
    ):
        axes.plot(rows.day, rows.predicted, marker, ms=8, color=color, label=_METHODS[str(method)])
    axes.set(xlabel="time (days)", ylabel=plots.labelled(*_size(series)), ylim=(0, None))
    plots.legend_above(figure, axes)
    return figure


def _maps(series: Series, forecasts: list[Forecast]) -> Figure:
    forecasts = forecasts[-_MAX_MAPS:]
    figure, axes = plots.panels(len(forecasts), height=3.8)
    for panel, forecast in zip(axes, forecasts, strict=True):
        region = series.brain | series.images.any(0)
        plane = Plane.through(forecast.probability, region, series.spacing)
        image = plane.show(panel, forecast.probability, cmap="Blues", vmin=0, vmax=1)
        plane.outline(panel, series.brain, "brain", plots.GREY)
        plane.outline(
            panel, forecast.ensemble.series.images[-1] > 0, "last visit", plots.ORANGE, "--"
        )
        for truth in series.images[series.days == forecast.day]:
            plane.outline(panel, truth > 0, "observed", plots.VERMILION)
        panel.set_title(f"day {forecast.day:g}")
        if panel is axes[-1]:
            figure.colorbar(image, panel.inset_axes((1.05, 0.1, 0.05, 0.8)), label="probability")
    plots.legend_above(figure, axes[0])
    return figure


def _methods(codes: list[str], level: float) -> str:
    return (
        f"Tumor growth was modelled by {', '.join(codes)} of Lima et al. (2016), solved by finite "
        "volumes with difftumor. Each image was predicted from the one before, with a hidden "
        "margin of cells below the detection limit. The likelihood of a voxel was that of its "
        "detection, under a smooth threshold on density, and of its density if detected; it was "
        "divided by the number of correlated voxels, estimated from the residuals. The posterior "
        "was taken as Gaussian around its peak; the rates' intervals were widened for voxel size, "
        "noise and the detection limit. The pace of growth was fitted per interval, and "
        "predicted for the next one by a log-normal model in which the front is steady or slows "
        "with the tumor's radius; models were averaged by plausibility. Size is the sum of the "
        f"voxels' probabilities, and intervals are equal-tailed at {level:.0%}."
    )

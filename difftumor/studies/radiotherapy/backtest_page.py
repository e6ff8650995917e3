"""The report of a backtest."""

import itertools

import pandas as pd

from difftumor.io.courses import Cohort
from difftumor.report import courses as plots
from difftumor.report.page import Listing, Page, Plot, Section, cell_text
from difftumor.report.plots import labelled
from difftumor.studies.radiotherapy.pages import (
    Tables,
    describe_methods,
    describe_truncation,
    format_interval,
)
from difftumor.studies.radiotherapy.population import Population

_NAMES = {
    "default": "default (population)",
    "map": "paper's MAP",
    "maximum_likelihood": "maximum likelihood",
    "prior": "paper's prior alone",
    "cohort_change": "last value × cohort's mean change",
    "last_value": "last value",
    "fit_to_all": "fit to all scans (no forecast)",
}
_MAX_TUMORS, _ROWS_PER_FIGURE = 60, 8


def describe_scores(tables: Tables, cohort: Cohort, level: float) -> list[str]:
    scores, metric = tables["scores"].set_index("method"), _select_metric(cohort)
    own = scores.loc["default"]
    error = (
        f"an RMSE of {own['score']:.1f}% of the starting volume"
        if cohort.treated
        else f"a mean absolute error of {cell_text(own[metric])} ({cohort.unit})"
    )
    sentences = [
        f"Over {own['forecasts']:.0f} forecasts for {own['patients']:.0f} tumors, the default "
        f"method has {error}. Its {level:.0%} intervals hold {own['coverage']:.1%} of the scans."
    ]
    gaps, unit = tables["differences"], "%" if cohort.treated else ""
    for row in gaps[(gaps["method"] == "default") & (gaps["metric"] == metric)].to_dict("records"):
        verdict = "is better than" if row["upper"] < 0 else "cannot be told from"
        verdict = "is worse than" if row["lower"] > 0 else verdict
        sentences.append(
            f"It {verdict} the {_NAMES[row['versus']]}, which has "
            f"{cell_text(scores[metric][row['versus']])}{unit}: the difference is "
            f"{format_interval(row['difference'], row['lower'], row['upper'], level)}."
        )
    return sentences


def build_page(
    tables: Tables, cohort: Cohort, population: Population, design: str, level: float
) -> Page:
    scores = tables["scores"].assign(coverage=100 * tables["scores"]["coverage"])
    headers = {
        "method": "method",
        "score": "RMSE (% of start)",
        "mean_absolute_error": labelled("mean absolute error", cohort.unit),
        "coverage": f"inside the {level:.0%} interval (%)",
        "interval_score": "interval score (%)",
    }
    caption = (
        "RMSE is taken per patient and origin, in % of the starting volume, and then averaged. The "
        "interval score is the width plus a penalty for misses. Lower is better."
    )
    gaps = tables["differences"][tables["differences"]["metric"] == _select_metric(cohort)]
    gap_headers = {name: name for name in ("method", "versus", "difference", "lower", "upper")}
    gap_caption = (
        f"Differences in {headers[_select_metric(cohort)]}, with {level:.0%} intervals from "
        "resampling patients. Under 0, the method is the better one."
    )
    shown = {
        method: name
        for method, name in _NAMES.items()
        if method in set(tables["forecasts"]["method"])
    }
    by_scans = Plot(
        "error_by_scans",
        plots.plot_errors(
            tables["scores_by_scan"], shown, _select_metric(cohort), headers[_select_metric(cohort)]
        ),
        "Error in the later scans. Tumors with more scans seen also have fewer left to forecast.",
    )
    listings = [
        Listing(_label_methods(scores), headers, caption),
        Listing(_label_methods(gaps), gap_headers, gap_caption),
    ]
    sections = [
        Section("Error against scans seen", [by_scans]),
        Section("Scores", [design, *listings]),
        Section("Forecasts", _plot_fans(tables["forecasts"], cohort, level)),
    ]
    comparison = (
        "The methods of Tariq et al. (2016) used two compartments with exponential growth, and "
        "log-normal priors from bounded least-squares fits to the same patients as the population."
        if cohort.treated
        else "Each law was also fitted to each tumor alone, by bounded least squares."
    )
    return Page(
        "Tumor volume: backtest",
        sections,
        f"{design} {comparison} {describe_methods(population)}",
    )


def _select_metric(cohort: Cohort) -> str:
    return "score" if cohort.treated else "mean_absolute_error"


def _label_methods(table: pd.DataFrame) -> pd.DataFrame:
    def name(method: str) -> str:
        return _NAMES.get(method, method.replace("_", " "))

    return table.assign(**{c: table[c].map(name) for c in ("method", "versus") if c in table})


def _plot_fans(forecasts: pd.DataFrame, cohort: Cohort, level: float) -> list[Plot]:
    default = forecasts[forecasts["method"] == "default"]
    names, index = default["patient"].unique(), {name: i for i, name in enumerate(cohort.names)}
    tumors = [
        [
            plots.Fan(f"{plots.shorten_name(name, 4)}, from day {origin:g}", index[name], rows)
            for origin, rows in default[default["patient"] == name].groupby("origin_day")
        ]
        for name in names[:_MAX_TUMORS]
    ]
    if max(map(len, tumors)) == 1:
        # A row has one scale, so like tumors go together.
        peaks = cohort.volumes.max(1) / cohort.volumes[:, 0]
        tumors = [sorted((fan for (fan,) in tumors), key=lambda fan: peaks[fan.row])]
    rows = [
        row for fans in tumors for row in itertools.batched(fans, plots.FAN_COLUMNS, strict=False)
    ]
    caption = "The default forecast from each origin. Intervals are cut at the top of a chart."
    caption += describe_truncation(min(len(names), _MAX_TUMORS), len(names))
    return [
        Plot(f"fans_{number}", plots.plot_fan_grid(cohort, part, level), caption)
        for number, part in enumerate(itertools.batched(rows, _ROWS_PER_FIGURE, strict=False), 1)
    ]

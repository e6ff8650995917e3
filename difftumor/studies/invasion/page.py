"""The invasion report."""

import numpy as np
import pandas as pd

from difftumor.methods.abc import AbcFit
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.report.plots import plot_pairs
from difftumor.studies.invasion import messages, plots
from difftumor.studies.invasion.tables import InvasionDetails

_TRADE_OFF = 0.9  # a correlation between two parameters
_NOISE_HEADERS = {
    "field": "field",
    "sd": "absolute SD (the field's unit)",
    "cv": "relative SD",
    "correlation_fraction": "correlated fraction of the variance",
    "correlation_scale": "correlation length",
}
_DIAGNOSTICS = {
    "max_r_hat": "largest R-hat",
    "min_ess": "least effective sample size",
    "divergences": "divergences",
    "tolerance": "last tolerance",
    "distance": "last mean distance",
    "laplace_misfit": "misfit of the Laplace approximation (SD)",
    "relative_residual": "residual, as a share of the time derivatives",
    "solves": "solves",
    "failed_solves": "failed solves",
}


def build_page(details: InvasionDetails) -> Page:
    sections = [
        Section("Profiles and fit", _plot_profiles(details)),
        _build_parameter_section(details),
    ]
    if isinstance(details.fit, AbcFit):
        sections.append(_build_round_section(details, details.fit))
    sections.append(_build_diagnostic_section(details))
    return Page(
        f"Invasion: the {details.setup.model.name} model",
        sections,
        messages.describe_methods(details),
    )


def _plot_profiles(details: InvasionDetails) -> list[Plot]:
    data = details.setup.profiles
    if data.points.shape[1] > 1:
        return [
            Plot(
                f"profiles_{name}",
                plots.plot_maps(details, row),
                f"The {details.setup.defaults.labels.get(name, name)}.",
            )
            for row, name in enumerate(data.fields)
        ]
    caption = "Dots are the data, and lines the model at the estimate."
    if details.fit.draws:
        caption += f" Bands hold {100 * details.level:g}% of the curves that the parameters give."
    return [Plot("profiles", plots.plot_profiles(details), caption)]


def _build_parameter_section(details: InvasionDetails) -> Section:
    fit, table = details.fit, details.parameters.copy()
    table["meaning"] = table["parameter"].map(details.setup.defaults.labels).fillna("")
    estimates = ["estimate", "lower", "upper"] if fit.draws else ["estimate"]
    rows = table.to_dict("records")
    table[estimates] = [
        [messages.format_value(row[column], row) for column in estimates] for row in rows
    ]
    columns = ["parameter", "meaning", *estimates, "unit", "status", "prior_low", "prior_high"]
    caption = (
        "A parameter is undetermined if its 90% interval covers half of its prior or spans a "
        "factor of three."
        if details.reference
        else "A parameter is undetermined if it appears in no equation whose fields were measured."
    )
    units = {name: details.setup.units[name] for name in details.setup.free_names}
    blocks: list = [Listing(table, {c: c.replace("_", " ") for c in columns}, caption)]
    if fit.draws:
        blocks.append(Plot("pairs", plot_pairs(fit.samples, units), "Posterior draws."))
        blocks += _describe_trade_offs(details)
    elif isinstance(fit, AbcFit):
        caption = (
            "The last particles. Their spread shows where the search stopped, not uncertainty."
        )
        blocks.append(Plot("pairs", plot_pairs(fit.rounds[-1].samples, units), caption))
    return Section("Parameters", blocks)


def _describe_trade_offs(details: InvasionDetails) -> list[str]:
    names, samples = details.setup.free_names, details.fit.samples
    correlation = np.atleast_2d(np.corrcoef([samples[name] for name in names]))
    pairs = [
        f"{names[i]} and {names[j]} ({correlation[i, j]:+.2f})"
        for i, j in np.argwhere(np.triu(np.abs(correlation) > _TRADE_OFF, 1))
    ]
    text = f"Strongly correlated, so that knowing one would narrow the other: {'; '.join(pairs)}."
    return [text] * bool(pairs)


def _build_round_section(details: InvasionDetails, fit: AbcFit) -> Section:
    caption = f"Each round's particles: their mean, and the middle {100 * details.level:g}%."
    caption += "" if fit.draws else " Dotted lines part the stages."
    headers = {
        "round": "round",
        **({} if fit.draws else {"stage": "stage"}),
        "distance": "tolerance" if fit.draws else "mean distance",
        "solves": "solves",
        "failed_solves": "failed solves",
        "ess": "effective particles",
    }
    plot = Plot("rounds", plots.plot_rounds(details, fit), caption)
    return Section("ABC rounds", [plot, Listing(fit.history(), headers)])


def _build_diagnostic_section(details: InvasionDetails) -> Section:
    diagnostics, reference, blocks = details.fit.diagnostics, details.reference, []
    rows = {label: diagnostics[name] for name, label in _DIAGNOSTICS.items() if name in diagnostics}
    if reference is not None:
        rows["cells along each axis"] = reference.resolution.cells
        rows["largest effect of the solver's error on a parameter (%)"] = (
            100 * reference.solver_shift
        )
        blocks.append(Listing(details.noise, _NOISE_HEADERS, "The noise of one replicate."))
    table = pd.DataFrame({"check": list(rows), "value": np.array(list(rows.values()), float)})
    return Section("Diagnostics", [Listing(table, {"check": "check", "value": "value"}), *blocks])

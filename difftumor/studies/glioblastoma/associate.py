"""How each region's volume goes with groups of features."""

import re
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor.imaging.regions import REGIONS
from difftumor.io.cohorts import Patients, read_patients
from difftumor.io.regression_tables import match_patterns
from difftumor.io.tables import TableSource, heading_key
from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.statistics.canonical import canonical_correlation
from difftumor.studies.result import Result, study

DEFAULT_GROUPS = {"spatial": ["SPATIAL_*"], "histogram": ["HISTO_{region}_*_Bin1"]}
_MAX_PLOTTED = 4  # features beside the volume in a scatterplot matrix
_PERCENTAGE_PREFIXES = ("SPATIAL_", "HISTO_")
_ALPHA = 0.05


@study("glioblastoma")
def run_glioblastoma_associate(
    table: TableSource,
    *,
    groups: Mapping[str, Sequence[str]] | None = None,
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
) -> Result[None]:
    """The canonical correlation of each `VOLUME_<region>` with each group, and Wilks' test.

    Args:
        table: One row per patient.
        groups: Patterns of column names by group, such as `{"shape": ["SOLIDITY_{region}"]}`.
            By default the spatial columns, and the first histogram bin of each modality.
        seed: Recorded only: nothing here is random.
    """
    patients = read_patients(table, columns)
    patients.require_one_row_each()
    volumes, rows, data = _find_volume_columns(patients), [], {}
    for group, patterns in (groups or DEFAULT_GROUPS).items():
        for region, volume in volumes.items():
            templates = [patterns] if isinstance(patterns, str) else patterns
            globs = [pattern.replace("{region}", region) for pattern in templates]
            if names := [
                name for name in match_patterns(patients.numbers, globs) if name != volume
            ]:
                data[region, group] = complete = patients.numbers[[volume, *names]].dropna()
                rows.append(
                    {"region": region, "group": group, **_test_association(complete.to_numpy())}
                )
        if groups and not any(row["group"] == group for row in rows):
            raise patients.table.refusal(f"no column of numbers is in the group {group!r}.")
    if not rows:
        raise patients.table.refusal(
            "it has no SPATIAL_* or HISTO_<region>_*_Bin1 columns. Name a group of columns with "
            "--group NAME=PATTERN."
        )
    tests = pd.DataFrame(rows)
    ordered = tests["p"].dropna().sort_values()
    holm = (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1)
    tests.insert(5, "p_holm", holm)
    sizes = patients.numbers[list(volumes.values())].agg(["count", "mean", "std", "median"]).T
    sizes = sizes.set_axis(["n", "mean", "sd", "median"], axis=1).astype({"n": int})
    sizes = sizes.set_axis(pd.Index(volumes, name="region")).reset_index()
    return Result(
        _write_summary(tests),
        {"associations": tests, "volume_summary": sizes},
        lambda: _build_page(tests, sizes, data),
        None,
        inputs=[patients.table],
        cautions=patients.notes + _list_warnings(tests, len(patients.numbers)),
    )


def _find_volume_columns(patients: Patients) -> dict[str, str]:
    columns = {}
    for region in sorted(REGIONS):
        keys = {heading_key(f"volume {region}"), heading_key(f"{region} volume")}
        names = [name for name in patients.numbers if heading_key(str(name)) in keys]
        if len(names) > 1:
            raise patients.table.refusal(f"{names} could all be the {region} volume. Keep one.")
        if names:
            columns[region] = names[0]
    if not columns:
        raise patients.table.refusal(
            "no column of numbers is called VOLUME_WT, VOLUME_TC, VOLUME_ET, VOLUME_NET or "
            "VOLUME_ED. Rename the volumes."
        )
    return columns


def _test_association(complete: np.ndarray) -> dict[str, float]:
    volume, features = complete[:, :1], complete[:, 1:]
    test = canonical_correlation(volume, features)
    return {
        **{name: getattr(test, name) for name in ("rho", "wilks_lambda", "p", "f", "df1", "df2")},
        "n": len(complete),
        "features": features.shape[1],
        "rho_all_columns": canonical_correlation(volume, features, tolerance=1e-12).rho,
    }


def _list_warnings(tests: pd.DataFrame, patients: int) -> list[str]:
    cautions = []
    for _, test in tests.iterrows():
        name = f"{test['region']}, {test['group']}"
        if np.isnan(test["rho"]):
            cautions.append(
                f"{name}: no test. Its {test['n']} complete patients are too few for "
                f"{test['features']} features, or do not vary."
            )
        elif test["n"] < patients:
            cautions.append(
                f"{name}: {patients - test['n']} patients lack a value, and are left out."
            )
    return cautions


def _write_summary(tests: pd.DataFrame) -> list[str]:
    if (tests := tests.dropna(subset="p")).empty:
        return ["The patients are too few for any test."]
    best = tests.sort_values("p").iloc[0]
    return [
        f"Of {len(tests)} associations, {(tests['p'] < _ALPHA).sum()} have p < {_ALPHA}, and "
        f"{(tests['p_holm'] < _ALPHA).sum()} after Holm's correction for testing them all. The "
        f"clearest is of {best['region']} volume with the {best['group']} features: "
        f"ρ = {best['rho']:.3f}, Wilks' Λ = {best['wilks_lambda']:.3f}, p = {best['p']:.2g}."
    ]


def _build_page(
    tests: pd.DataFrame, sizes: pd.DataFrame, data: Mapping[tuple[str, str], pd.DataFrame]
) -> Page:
    headings = {"region": "region", "group": "group", "n": "patients", "features": "features"}
    headings |= {"df1": "rank", "rho": "ρ", "wilks_lambda": "Wilks' Λ", "f": "F", "p": "p"}
    headings |= {"p_holm": "p, Holm"}
    volumes = {"region": "region", "n": "patients"}
    volumes |= {"mean": "mean (mm³)", "sd": "SD (mm³)", "median": "median (mm³)"}
    matrices = [
        Plot(
            re.sub(r"\W+", "-", f"scatter-{region}-{group}"),
            _plot_scatter_matrix(data[region, group]),
            f"{region} volume and the {group} features that correlate most with it. "
            "The diagonal has histograms.",
        )
        for region, group in tests.dropna(subset="rho")[["region", "group"]].to_numpy()
    ]
    caption = "ρ is above 0 even without any association, the more so with many features."
    sections = [
        Section("Canonical correlations", [Listing(tests, headings, caption)]),
        Section("Volumes", [Listing(sizes, volumes)]),
        Section("Scatterplot matrices", matrices),
    ]
    methods = (
        "The canonical correlation of each region's volume with each group of features was "
        "computed on the patients with complete values, at the group's numerical rank, and tested "
        "by Wilks' Λ with Rao's F, which assumes Gaussian residuals. p values are given with and "
        "without Holm's correction."
    )
    return Page("Volumes and features", sections, methods)


def _plot_scatter_matrix(complete: pd.DataFrame) -> Figure:
    strength = complete.loc[:, complete.nunique() > 1].corr().iloc[0].abs()
    plotted = complete[
        strength.sort_values(ascending=False, kind="stable").index[: _MAX_PLOTTED + 1]
    ]
    plotted = plotted / [1000, *[1] * (plotted.shape[1] - 1)]
    units = [
        "mL",
        *("%" * name.upper().startswith(_PERCENTAGE_PREFIXES) for name in plotted.columns[1:]),
    ]
    labels = list(map(plots.labelled, plotted.columns.str.replace("_", " "), units, strict=True))
    count = len(labels)
    # Fixed margins: constrained layout takes a second for each of these figures.
    figure = Figure(figsize=(plots.WIDTH, 6.2))
    grid = figure.add_gridspec(count, count, left=0.1, right=0.99, bottom=0.08, top=0.99)
    for row, column in np.transpose(np.tril_indices(count)).tolist():
        panel = figure.add_subplot(grid[row, column])
        if row == column:
            panel.hist(plotted.iloc[:, row], 12, color=plots.GREY, histtype="stepfilled")
        else:
            panel.plot(plotted.iloc[:, column], plotted.iloc[:, row], ".", ms=3, color=plots.BLUE)
        panel.locator_params(nbins=3)
        panel.tick_params(labelsize=8, labelbottom=row == count - 1, labelleft=column == 0)
        if column == 0:
            panel.set_ylabel(textwrap.fill(labels[row], 14) if row else "patients", size=8)
        else:
            panel.set_yticks([])
        if row == count - 1:
            panel.set_xlabel(textwrap.fill(labels[column], 22), size=8)
    return figure

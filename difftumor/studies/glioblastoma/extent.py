"""How much of a region may lie beyond what is seen, by the removal model."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, Fit, check_level, interval
from difftumor.core.problem import Problem
from difftumor.errors import InputError
from difftumor.imaging import regions
from difftumor.imaging.labels import LabelNames, parse_label_names, read_native_labels
from difftumor.imaging.shells import Shells, count_image_shells
from difftumor.io.cases import Case, Cohort, find_cases
from difftumor.io.cohorts import read_counts
from difftumor.io.tables import TableSource
from difftumor.methods.entry import fit_with_fallback
from difftumor.methods.importance import importance_sampling
from difftumor.methods.smc import smc
from difftumor.models.removal import estimate_constant_total, predict_remainder, removal_problem
from difftumor.studies.glioblastoma import cohort, extent_page
from difftumor.studies.result import Result, study

MIN_STEPS = 3
# The empty shells around a complete region are observed counts of 0. With fewer than three, the
# noise model explains them as outliers; more do not change the estimate.
EMPTY_SHELL_COUNT = 3
_STORED_DRAWS = 500
_COLUMNS = (
    *("case", "region", "unit", "steps", "visible_volume", "eventual_volume", "lower", "upper"),
    *("p_none_missed", "newton_volume", "backtest_visible", "backtest_predicted", "backtest_lower"),
    *("backtest_upper", "backtest_error", "backtest_visible_error", "backtest_covered", "note"),
)


class ExtentSettings(NamedTuple):
    shell_width: float = 2.0
    constant: bool = False
    level: float = DEFAULT_LEVEL
    seed: int = 0


class _Counted(NamedTuple):
    name: str
    shells: dict[str, Shells]


@study("glioblastoma")
def run_glioblastoma_extent(
    cases: Cohort | None = None,
    *,
    counts: TableSource | None = None,
    shell_width: float = 2.0,
    constant: bool = False,
    labels: LabelNames | None = None,
    spacing: Any = None,
    columns: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[None]:
    """Each region's eventual volume: what is seen, and what the removal model says is missed.

    Args:
        cases: Case folders or mask files, a folder of cases, or a mapping from names to cases.
        counts: In their place, a table of step and count, and perhaps subject and region.
        shell_width: In mm.
        constant: Assume one detection probability for all steps, seen and unseen.
        labels: The region (NET, ED, ET or none) of each value in the masks, if not as in BraTS.
        spacing: The voxel size in mm, for arrays.
    """
    check_level(level)
    if not 0.5 <= shell_width <= 20:
        raise InputError(f"Shells must be from 0.5 to 20 mm wide, not {shell_width}.")
    settings = ExtentSettings(shell_width, constant, level, seed)
    if cases is not None and counts is None:
        sources, mapping = find_cases(cases, spacing), parse_label_names(labels)
        rows, tables = cohort.run_cases(_fit_case, sources, settings, mapping), []
    elif counts is not None and cases is None:
        table, series = read_counts(counts, columns)
        subjects: dict[str, _Counted] = {}
        for (subject, region), values in series.items():
            subjects.setdefault(subject, _Counted(subject, {})).shells[region] = Shells(values)
        rows, tables = cohort.run_cases(_fit_counts, list(subjects.values()), settings), [table]
    else:
        raise InputError("Give either case folders, or a table with --counts.")
    extent = rows.tables["extent"].reindex(columns=list(_COLUMNS))
    extent["backtest_covered"] = extent["backtest_covered"].astype("boolean")
    fits, shells = rows.tables["fits"], rows.tables["shells"]
    return Result(
        extent_page.write_summary(extent, level),
        {"extent": extent, "shells": shells, "cases": rows.tables["cases"]},
        lambda: extent_page.build_page(extent, shells, level, shell_width, constant),
        None,
        inputs=[*rows.inputs, *tables],
        failures=rows.failures,
        cautions=rows.warnings,
        diagnostics={"min_ess": fits["min_ess"].min(), "max_r_hat": None, "divergences": 0},
        posterior=_build_posterior(fits),
    )


def fit_removal(problem: Problem, seed: int) -> Fit:
    """Run importance sampling; if it fails, again from its draws, and then the far slower SMC."""
    sample = functools.partial(importance_sampling, evidence_se=0.05, starts=0)
    first = sample(problem, seed=seed)
    restart = functools.partial(sample, seed=seed + 1, start=first)
    methods = [lambda _: first, restart, functools.partial(smc, seed=seed, evidence_se=0.1)]
    return fit_with_fallback(problem, methods)


def _fit_case(
    case: Case, settings: ExtentSettings, mapping: Mapping[int, int] | None
) -> cohort.CaseRows:
    image, record = read_native_labels(case, mapping, settings.seed)
    if not image.values.any():
        hint = " ".join(record.notes) or "Mark the tumor with 1, 2 and 4."
        raise InputError(f"The mask of {case.name} is empty. {hint}")
    masks = regions.region_masks(image.values[regions.box(image.values > 0)])
    volumes = {region: mask.sum() * image.voxel_size for region, mask in masks.items()}
    shells = count_image_shells(image.values, image.spacing, settings.shell_width)
    rows = _fit_regions(case.name, shells, volumes, "mm3", settings)
    notes = [*record.notes, *rows.notes]
    if truncated := [region for region in shells if not shells[region].is_complete]:
        notes.append(
            f"The border of the image cuts off {', '.join(truncated)}. The estimates extrapolate "
            "beyond the last shell, and omit what is cut off from earlier shells."
        )
    return rows._replace(inputs=record.inputs, notes=notes)


def _fit_counts(subject: _Counted, settings: ExtentSettings) -> cohort.CaseRows:
    totals = {region: shells.counts.sum() for region, shells in subject.shells.items()}
    return _fit_regions(subject.name, subject.shells, totals, "cells", settings)


def _fit_regions(
    name: str,
    shells: Mapping[str, Shells],
    volumes: Mapping[str, float],
    unit: str,
    settings: ExtentSettings,
) -> cohort.CaseRows:
    tables: dict[str, list[dict[str, Any]]] = {"extent": [], "shells": [], "fits": []}
    notes, failures, seed, level = [], [], settings.seed, settings.level

    @functools.cache  # WT and ED have the same shells
    def fit_counts(*counts: float) -> tuple[Fit, np.ndarray, float]:
        problem = removal_problem(np.array(counts), constant=settings.constant)
        fit = fit_removal(problem, seed)
        failures.extend(f"{region}: {failure}" for failure in fit.failures)
        return fit, *predict_remainder(fit, seed)

    for region, (counts, inside, is_complete) in shells.items():
        progress.status(f"{name}: fitting {region}")
        volume = volumes[region]
        row = {"region": region, "unit": unit, "steps": len(counts), "visible_volume": volume}
        tables["extent"].append(row)
        if not _has_enough_steps(counts):
            row["note"] = f"has under {MIN_STEPS} steps" if volume else "is empty"
            notes.append(f"{region} {row['note']}, so it has no estimate.")
            continue
        size = volume / (inside + counts.sum())
        fit, remainder, row["p_none_missed"] = fit_counts(
            *counts, *[0] * EMPTY_SHELL_COUNT * is_complete
        )
        row |= _summarize_totals(totals := volume + size * remainder, level, "eventual_volume")
        # Constant detection can only describe counts that fall, so it starts at their maximum.
        first = 0 if settings.constant else int(counts.argmax())
        total = inside + counts[:first].sum() + estimate_constant_total(counts[first:])
        row |= {"newton_volume": size * total, "note": "has too few steps for a back-test"}
        training = counts[: len(counts) - len(counts) // 3]
        if _has_enough_steps(training):
            visible = size * (inside + training.sum())
            row |= _score_backtest(volume, visible, size * fit_counts(*training)[1], level)
        simulated = size * fit.predict(noise=True, count=512, seed=seed)
        bands = np.column_stack([np.median(simulated, 0), *interval(simulated, level)])
        tables["shells"] += [
            {"region": region, "step": i + 1, "observed": size * n, "hidden": i >= len(training)}
            | dict(zip(("predicted", "lower", "upper"), bands[i], strict=True))
            for i, n in enumerate(counts)
        ]
        kept = np.linspace(0, len(fit.samples["total"]), _STORED_DRAWS, endpoint=False).astype(int)
        draws = {n: x[kept] for n, x in (fit.samples | {"eventual_volume": totals}).items()}
        tables["fits"].append({"region": region, "min_ess": fit.diagnostics["min_ess"], **draws})
    if not tables["fits"]:
        raise InputError(f"{name} has no region with {MIN_STEPS} steps and a count above 0.")
    return cohort.CaseRows(tables, notes=notes, failures=failures)


def _has_enough_steps(counts: np.ndarray) -> bool:
    return len(counts) >= MIN_STEPS and bool(counts.any())


def _summarize_totals(totals: np.ndarray, level: float, name: str) -> dict[str, Any]:
    """The estimate has the least expected relative error: the median under weights 1 / total."""
    estimate = float(np.quantile(totals, 0.5, weights=1 / totals, method="inverted_cdf"))
    return dict(zip((name, "lower", "upper"), (estimate, *interval(totals, level)), strict=True))


def _score_backtest(truth: float, visible: float, remainder: np.ndarray, level: float) -> dict:
    row = _summarize_totals(visible + remainder, level, "predicted")
    row |= {"visible": visible, "visible_error": 1 - visible / truth}
    row["error"] = abs(row["predicted"] - truth) / truth
    row["covered"] = row["lower"] * (1 - 1e-12) <= truth <= row["upper"] * (1 + 1e-12)
    return {f"backtest_{name}": value for name, value in row.items()} | {"note": ""}


def _build_posterior(fits: pd.DataFrame) -> xr.DataTree:
    names = fits.columns.drop(["case", "region", "min_ess"])
    draws = {n: (("chain", "draw", "fit"), np.stack(list(fits[n]), axis=1)[None]) for n in names}
    coords = {"chain": [0], "draw": np.arange(_STORED_DRAWS)}
    coords["fit"] = list(fits["case"] + " " + fits["region"])
    return xr.DataTree.from_dict({"posterior": xr.Dataset(draws, coords)})

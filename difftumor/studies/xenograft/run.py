"""The xenograft study, from a table to a result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from difftumor import progress
from difftumor.core.fit import DEFAULT_LEVEL, check_level
from difftumor.errors import InputError
from difftumor.io.tables import TableSource
from difftumor.io.volumes import Duplicates, read_volumes
from difftumor.studies.result import Result, study
from difftumor.studies.xenograft import features, planning
from difftumor.studies.xenograft.arms import (
    Stratum,
    find_arm,
    find_strata,
    join_names,
    select_combinations,
)
from difftumor.studies.xenograft.comparisons import Comparisons
from difftumor.studies.xenograft.data import Experiment, Start, prepare
from difftumor.studies.xenograft.features import ArmFit
from difftumor.studies.xenograft.findings import NAMES, Findings, classify_outcome
from difftumor.studies.xenograft.fitting import MIN_GAIN, Group, build_model, fit_arms
from difftumor.studies.xenograft.page import build_page
from difftumor.studies.xenograft.preview import build_preview, build_volume_table

MAX_ARMS = 200
_VAGUENESS = 10.0  # as in the paper's check
_MIN_MICE = 3
_UNEQUAL_FOLLOW_UP = 1.5  # the ratio of two arms' median last days that gets a warning


@study("xenograft")
def run_xenograft(
    table: TableSource,
    *,
    limit: float | None = None,
    control: str | None = None,
    start: Start = None,
    until: float | None = None,
    pieces: Literal[2, 3] | None = None,
    priors: Literal["default", "paper"] = "default",
    slopes_per_tumor: bool = False,
    borrow: Literal["all"] | Sequence[Sequence[str]] = (),
    sensitivity: bool = False,
    combinations: Mapping[str, Sequence[str]] | None = None,
    power: bool = False,
    effects: Sequence[float] | None = None,
    preview: bool = False,
    sheet: str | None = None,
    by: str | None = None,
    where: Mapping[str, str] | None = None,
    duplicates: Duplicates = "refuse",
    columns: Mapping[str, str] | None = None,
    level: float = DEFAULT_LEVEL,
    seed: int = 0,
) -> Result[Any]:
    """Estimate how each arm's tumors regressed and regrew, and compare the arms.

    Args:
        table: Volumes or calipers by arm, mouse, tumor and day; long or wide.
        limit: The limit of quantitation in mm³; by default what the table implies.
        control: The control arm; by default the one that is named like a control.
        start: The day on which treatment starts, or "first" for each mouse's first measurement.
            By default day 0, or the first day if that is later.
        until: The day, counted from the start, up to which slopes, areas and T/C are compared;
            by default the last on which every arm has half of its mice.
        pieces: Of the curve; by default what predicts each arm better.
        priors: "paper" is the model of Zhao et al. as published.
        slopes_per_tumor: Whether the tumors of one mouse can have different rates.
        borrow: Groups of similar arms that share information, or "all".
        sensitivity: Whether to fit again with vaguer priors, and show what moves.
        combinations: For an arm, the two that it combines; by default what the names imply.
        power: Whether to compute the mice per arm that a further study needs.
        effects: The reductions in % that it must detect; by default 25, 50 and 75. Implies `power`.
        preview: Whether to return only the table as it was read, with its plots.
        sheet: The sheet or Prism table to read.
        by: A column, such as the tumor model, each of whose values has its own control.
        where: For some columns, the values of the rows to keep, with commas between.
        duplicates: What to do with two volumes for one tumor on one day.
        columns: The heading for some roles.
    """
    check_level(level)
    if priors not in ("default", "paper"):
        raise InputError(f"priors must be 'default' or 'paper', not {priors!r}.")
    if power or effects is not None:
        effects = planning.DEFAULT_EFFECTS if effects is None else effects
        planning.validate_effects(effects)
        if preview:
            raise InputError("--preview writes only the table. Omit it to compute --power.")
    volumes = read_volumes(
        table, columns=columns, duplicates=duplicates, sheet=sheet, by=by, where=where
    )
    if volumes.frame["arm"].nunique() > MAX_ARMS:
        raise volumes.table.refusal(f"it has over {MAX_ARMS} arms. Is this the arm?", column="arm")
    if preview:
        return build_preview(volumes, limit, start)
    data = prepare(volumes, limit, start)
    strata, warnings = find_strata(data.frame, control, until)
    data = data.reorder_arms([arm for stratum in strata for arm in stratum.arms])
    selected_combinations = select_combinations(strata, combinations)
    groups = _group_arms(data, borrow)
    model = build_model(
        data, pieces=pieces or 2, paper=priors == "paper", slopes_per_tumor=slopes_per_tumor
    )
    for note in data.notes[len(volumes.notes) :]:
        progress.note(note)

    choose_shape = pieces is None and priors != "paper"
    fits, shapes = fit_arms(data, dict.fromkeys(groups, model), seed, choose_shape=choose_shape)
    progress.status("Comparing the arms")
    comparisons = Comparisons(data, strata, fits, selected_combinations, until, level)
    tables = {
        "arms": features.build_arm_table(fits, level),
        "tumors": features.build_tumor_table(fits, level),
        "shapes": shapes.assign(outcome=[classify_outcome(fit) for fit in fits.values()]),
        **comparisons.tables,
        "volumes": build_volume_table(volumes),
    }
    warnings += _list_warnings(data, strata, fits) + describe_close_shapes(shapes)
    if dose_series := planning.fit_dose_series(data, strata, comparisons, level):
        tables["dose_response"] = planning.build_dose_table(dose_series)
    if effects is not None:
        tables["power"] = planning.build_power_table(strata, comparisons, fits, effects, level)
        if tables["power"].empty:
            warnings.append("No sample size is given: that needs two or more mice in some arm.")
    if sensitivity:
        tables["sensitivity"], messages = _check_sensitivity(data, fits, groups, level, seed)
        warnings += messages
    borrowing = [group for group in groups if len(group) > 1]
    findings = Findings(data, strata, fits, comparisons, dose_series, tables, level, borrowing)
    failures = {
        f"{join_names(group)}: {text}": None
        for group in groups
        for text in fits[group[0]].fit.failures
    }
    return Result(
        answer=findings.build_answer(),
        tables=tables,
        page=lambda: build_page(findings),
        details=findings,
        inputs=[volumes.table],
        failures=list(failures),
        cautions=[*data.cautions, *warnings],
        diagnostics={
            "max_r_hat": tables["arms"]["r_hat"].max(),
            "min_ess": tables["arms"]["ess"].min(),
            "divergences": 0,
        },
        posterior=_build_posterior(fits),
        settings={
            "limit": data.limit,
            "control": _get_setting(strata, "control"),
            "start": start if data.start is None else data.start,
            "until": _get_setting(strata, "until"),
        },
    )


def _get_setting(strata: Sequence[Stratum], name: str) -> Any:
    """A field of the only stratum, or a mapping by stratum."""
    values = {stratum.name: getattr(stratum, name) for stratum in strata}
    return values if len(strata) > 1 else values[strata[0].name]


def _group_arms(data: Experiment, borrow: str | Sequence[Sequence[str]]) -> list[Group]:
    """The arms that can be fitted: together where they borrow, else each alone."""
    fittable = [arm for arm in data.arms if not data.explain_unfittable(arm)]
    if not fittable:
        raise InputError(
            f"No arm can be fitted. In {data.arms[0]!r}, {data.explain_unfittable(data.arms[0])}."
        )
    borrow = [fittable] if borrow == "all" else borrow
    if any(isinstance(group, str) or len(group) < 2 for group in borrow):
        raise InputError("Borrowing needs 'all', or groups of two or more arms.")
    groups = [[find_arm(name, data.arms) for name in group] for group in borrow]
    joined = [arm for group in groups for arm in group]
    if repeated := [arm for arm in joined if joined.count(arm) > 1]:
        raise InputError(f"The arm {repeated[0]!r} is named repeated for borrowing. Name it once.")
    groups += [[arm] for arm in fittable if arm not in joined]
    return [
        members for group in groups if (members := tuple(arm for arm in fittable if arm in group))
    ]


def _list_warnings(
    data: Experiment, strata: Sequence[Stratum], fits: Mapping[str, ArmFit]
) -> list[str]:
    warnings = [
        f"No curve is fitted to {arm}: {why}."
        for arm in data.arms
        if (why := data.explain_unfittable(arm))
    ]
    if small_arms := [arm for arm, fit in fits.items() if fit.mouse_count < _MIN_MICE]:
        warnings.append(
            f"With under {_MIN_MICE} mice in {join_names(small_arms)}, the ranges there rest on "
            "an assumption about how much mice differ."
        )
    unfinished_arms = [
        arm
        for arm, fit in fits.items()
        if "nadir_volume" in fit.features and fit.count_tumors("nadir_volume") < 1
    ]
    if unfinished_arms:
        warnings.append(
            f"In {join_names(unfinished_arms)}, tumors were still shrinking when last measured. "
            "The nadir is extrapolated."
        )
    for stratum in strata:
        last_days = {
            arm: np.median(fits[arm].last_days)
            for arm in stratum.arms
            if arm in fits and "regression_rate" not in fits[arm].features
        }
        arms = sorted(last_days, key=last_days.__getitem__)
        if arms and last_days[arms[-1]] > _UNEQUAL_FOLLOW_UP * last_days[arms[0]]:
            warnings.append(
                f"Follow-up is unequal: typically to day {last_days[arms[0]]:g} in {arms[0]}, and "
                f"to day {last_days[arms[-1]]:g} in {arms[-1]}. An arm's growth rate is an average "
                "over its own follow-up, so it is lower where growth had time to slow. Differences "
                "are tested over common days only."
            )
    return warnings


def describe_close_shapes(shapes: pd.DataFrame) -> list[str]:
    """A caution for arms within one standard error of the gain that chooses three pieces."""
    close = (shapes["three_piece_gain"] / shapes["three_piece_gain_se"]).between(
        MIN_GAIN - 1, MIN_GAIN + 1
    )
    if not close.any():
        return []
    return [
        f"In {join_names(shapes['arm'][close])}, the choice between two and three pieces was "
        "close, and the ranges hold only for the shape chosen. Compare --pieces 2 with --pieces 3."
    ]


def _check_sensitivity(
    data: Experiment, fits: Mapping[str, ArmFit], groups: Sequence[Group], level: float, seed: int
) -> tuple[pd.DataFrame, list[str]]:
    models = {group: replace(fits[group[0]].model, vagueness=_VAGUENESS) for group in groups}
    vague, _ = fit_arms(data, models, seed, choose_shape=False)
    table, warnings = features.build_sensitivity_table(fits, vague, level), []
    if len(moved := table[table["sensitive"]]):
        which = join_names(
            f"{NAMES[name]} in {arm}" for arm, name in moved[["arm", "feature"]].to_numpy()
        )
        warnings.append(f"These depend on the priors, not on the data alone: {which}.")
    if unconverged := [arm for arm, fit in vague.items() if fit.fit.failures]:
        warnings.append(
            f"With vaguer priors, the chains of {join_names(unconverged)} did not converge."
        )
    return table, warnings


def _build_posterior(fits: Mapping[str, ArmFit]) -> xr.DataTree:
    """The features by chain, draw and arm; NaN where an arm has none."""
    arms: list[Any] = [
        xr.Dataset({name: (("chain", "draw"), x) for name, x in fit.features.items()})
        for fit in fits.values()
    ]
    posterior = xr.concat(arms, pd.Index(list(fits), name="arm", dtype=object)).transpose(
        ..., "arm"
    )
    coordinates = {name: np.arange(posterior.sizes[name]) for name in ("chain", "draw")}
    return xr.DataTree.from_dict({"posterior": posterior.assign_coords(coordinates)})

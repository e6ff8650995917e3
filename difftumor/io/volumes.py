"""Tumor volumes over time, in any layout, as one checked row per tumor and day."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io import values
from difftumor.io.arms import assign_arms
from difftumor.io.measurements import TUMOR_KEYS as TUMOR_KEYS
from difftumor.io.measurements import Measurements, Where, list_unused, read_measurements
from difftumor.io.messages import format_list
from difftumor.io.roles import count_groups
from difftumor.io.sizes import ABOVE, BELOW, read_sizes, read_weights
from difftumor.io.tables import Table, TableSource

type Duplicates = Literal["refuse", "mean"]

_COLUMNS = [*TUMOR_KEYS, "day", "volume", "below", "row", "column", "stratum", "treatment", "dose"]


@dataclass(frozen=True)
class Volumes:
    """Checked measurements. What 0 or a heap of values at the minimum means is left open.

    Attributes:
        frame: One row per tumor and day, sorted by them, with the columns
            `arm`, `subject`, `tumor`: text, empty where the table has none;
            `day`;
            `volume`: as recorded, so 0 stays 0 and `<10` is 10; NaN for `BLQ`;
            `below`: whether the cell says `<…` or `BLQ`, or CENS is 1;
            `row`, `column`: where the volume stands in the table, for `Table.refusal`;
            `stratum`, `treatment`, `dose`: the parts of the arm, whose name is unique over them.
        weights: `arm`, `subject`, `day` and `weight`, wherever one was recorded.
        start: The date of day 0, if the table has dates.
        has_unit: Whether the table gives the unit of its volumes.
        notes: What was left out, merged or converted.
        cautions: What may be misread.
        dose_unit: That of `dose`, if the table gives it.
        has_dose_rows: Whether some rows state a dose and no volume.
    """

    table: Table
    frame: pd.DataFrame
    weights: pd.DataFrame
    start: pd.Timestamp | None
    has_unit: bool
    notes: tuple[str, ...]
    cautions: tuple[str, ...] = ()
    dose_unit: str = ""
    has_dose_rows: bool = False


def read_volumes(
    source: TableSource,
    *,
    columns: Mapping[str, str] | None = None,
    duplicates: Duplicates = "refuse",
    unit: Literal["mm3", "cm3"] = "mm3",
    required: Collection[str] = ("subject",),
    label: str = "table of volumes",
    sheet: str | int | None = None,
    by: str | None = None,
    where: Where | None = None,
    compare_arms: bool = True,
) -> Volumes:
    """Read volumes or calipers in any of the layouts of docs/inputs.md.

    Args:
        columns: The user's choice of heading for some roles.
        duplicates: What to do with different volumes for one tumor on one day.
        unit: That of the result, and of volumes whose heading names none.
        required: The roles that must be found, besides times and volumes.
        label: What messages call a DataFrame.
        sheet: As for `read_workbook`.
        by: The column whose values each have their own arms, or "none". By default a column that
            names tumor models or experiments.
        where: For some columns, the value or values of the rows to read. A name that ends in `!`
            selects the other rows.
        compare_arms: Whether to divide arms by strata and doses, with cautions that suit mice.
    """
    if duplicates not in ("refuse", "mean"):
        raise InputError(f"duplicates must be 'refuse' or 'mean', not {duplicates!r}.")
    data = read_measurements(
        source, columns=columns, sheet=sheet, where=where, required=required, label=label
    )
    rows, dose_unit = assign_arms(data, by, compare_arms=compare_arms)
    frame, stated_unit = read_sizes(data, rows, unit)
    cause = "is a lower bound, which this study cannot use. Give the volume, or leave it empty."
    data.table.check(frame["censoring"] == ABOVE, frame, cause)
    frame = merge_duplicates(data, frame, duplicates)
    frame = frame.sort_values([*TUMOR_KEYS, "day"], key=rank_naturally, ignore_index=True)
    frame["below"] = frame["censoring"] == BELOW
    weights = read_weights(data, rows)
    if compare_arms:
        data.cautions.extend(_check_plausibility(frame, has_unit=bool(stated_unit)))
    for note in data.notes:
        progress.note(f"{data.table.name}: {note}")
    return Volumes(
        data.table,
        frame[_COLUMNS],
        weights,
        data.start,
        bool(stated_unit),
        tuple(data.notes),
        tuple(data.cautions),
        dose_unit,
        _has_dose_rows(data),
    )


def natural_key(text: str) -> list[tuple[float, str]]:
    """Sorts `dose 2` before `dose 10`."""
    parts = re.findall(r"([0-9]+(?:\.[0-9]+)?)|([^0-9]+)", text.casefold())
    return [(float(number), "") if number else (np.inf, word) for number, word in parts]


def rank_naturally(column: pd.Series) -> pd.Series:
    """A key for `sort_values` that orders names by `natural_key`."""
    if pd.api.types.is_numeric_dtype(column):
        return column
    names = sorted(sorted(column.unique()), key=natural_key)
    return column.map({name: rank for rank, name in enumerate(names)})


def merge_duplicates(
    data: Measurements, frame: pd.DataFrame, duplicates: Duplicates
) -> pd.DataFrame:
    """Keep one row per tumor and day: drop exact repeats, and reject or average the others."""
    keys = [*TUMOR_KEYS, "day"]
    distinct = frame.drop_duplicates([*keys, "volume", "censoring"])
    if repeat_count := len(frame) - len(distinct):
        data.notes.append(f"{repeat_count} measurements repeat another exactly, and count once.")
    conflicts = distinct[distinct.duplicated(keys, keep=False)].sort_values([*keys, "row"])
    is_censored = (conflicts["censoring"] != 0).groupby([conflicts[key] for key in keys])
    unmergeable = conflicts if duplicates == "refuse" else conflicts[is_censored.transform("any")]
    if len(unmergeable):
        first, second = unmergeable.iloc[0], unmergeable.iloc[1]
        raise data.table.refusal(
            f"a second, different volume for {first['subject'] or 'the tumor'!r} on day "
            f"{first['day']:g}; the first is in row {first['row']}, column {first['column']!r}. "
            + _suggest_resolution(data, conflicts, len(distinct), duplicates),
            second["row"],
            second["column"],
        )
    if len(conflicts):
        data.notes.append(f"{len(conflicts)} volumes that share a tumor and a day were averaged.")
        means = frame.groupby(keys)["volume"].transform("mean")
        distinct = frame.assign(volume=means).drop_duplicates(keys)
    return distinct


def _suggest_resolution(
    data: Measurements, conflicts: pd.DataFrame, row_count: int, duplicates: Duplicates
) -> str:
    keys = conflicts[[*TUMOR_KEYS, "day"]].add_prefix("\0")
    cells = data.table.cells.loc[conflicts.index].join(keys)
    is_systematic = len(conflicts) > max(row_count / 4, 2)
    for heading in list_unused(data.table) if is_systematic else []:
        is_resolving = count_groups(cells, [*keys, heading]) == len(cells)
        if is_resolving and cells[heading].nunique() <= len(cells) / 2:
            return (
                f"The column {heading!r} tells them apart ({format_list(cells[heading], 4)}). "
                f"Select one with --where {heading}=VALUE, analyse each with --by {heading}, or, "
                f"if they are two tumors, use --column tumor={heading}."
            )
    hint = "Delete one; if they are two tumors, add a column 'tumor'"
    hint += "; if they are two tables, select one as in --sheet A1:H20" * is_systematic
    return hint + ("; or average them with --duplicates mean." if duplicates == "refuse" else ".")


def _has_dose_rows(data: Measurements) -> bool:
    """Whether the dose column lists fractions, and is not a subject's total in each of its rows."""
    if "dose" not in data.table.mapping:
        return False
    has_dose = ~values.is_missing(data.table.text("dose"))
    is_dose_row = has_dose & ~data.frame["has_size"].groupby(data.frame["row"]).transform("any")
    return bool(is_dose_row.any() and (is_dose_row.mean() > 0.5 or not has_dose.all()))


def _check_plausibility(frame: pd.DataFrame, *, has_unit: bool) -> list[str]:
    """Cautions about values that may be no volumes."""
    cautions = []
    tumors = frame.groupby(TUMOR_KEYS, sort=False)["volume"]
    initial, volume = tumors.first(), frame["volume"]
    if len(initial) > 2 and not has_unit and any((initial == value).all() for value in (1, 100)):
        cautions.append(
            f"Every tumor starts at exactly {initial.iloc[0]:g}, so these may be relative volumes."
        )
    if len(volume) > 10 and not has_unit and volume.between(14, 45).all():
        cautions.append("All volumes lie between 14 and 45, as body weights of mice in grams do.")
    # The last volume over 0 is the tumor's largest, and only zeros follow.
    is_final = volume[::-1].groupby([frame[key] for key in TUMOR_KEYS]).cummax()[::-1] == 0
    previous = tumors.shift()
    is_abrupt = (
        is_final
        & (previous == tumors.transform("max"))
        & (previous > 3 * tumors.transform("first"))
    )
    is_abrupt &= previous > volume.median()
    if is_abrupt.any():
        names = format_list(frame["subject"][is_abrupt], 10)
        cautions.append(
            f"The volumes of {names} fall from their largest to 0, and stay there. They are read "
            "as measured; if 0 means that the animal died, leave those cells empty."
        )
    return cautions

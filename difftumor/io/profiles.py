"""Profiles: fields measured at positions and times, in the file's own units."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.io import units
from difftumor.io.headers import parse_header
from difftumor.io.labels import refuse_summaries
from difftumor.io.messages import format_list
from difftumor.io.tables import TIME_NAMES, Table, TableSource, heading_key, read_table
from difftumor.io.values import is_missing

MAX_TIMES = 500
MAX_VALUES = 1_000_000  # times × fields × distinct positions
_FIELD_NAMES = {
    "n": ("cells", "tumor", "tumor_cells", "tumour_cells", "tumor_cell_density"),
    "f": ("ecm", "matrix", "ecm_density"),
    "m": ("mde", "enzyme", "mmp", "mde_concentration"),
    "density": ("u", "dens", "avg_dens", "mean_density", "average_density", "cell_density"),
}
_ROLES = {
    "time": (*TIME_NAMES, "time_hr", "time_min", "minutes"),
    "position": ("x", "pos", "distance", "location", "x_position", "position_x", "x_um", "x_mm"),
    "y": ("y_position", "position_y", "y_um", "y_mm"),
    "replicate": ("rep", "repeat", "well", "replicate_id"),
    **_FIELD_NAMES,
}
_UNIT_WORDS = {"h": "h", "hr": "h", "hour": "h", "day": "day", "week": "week", "min": "min"}
_UNIT_WORDS |= {"minute": "min", "month": "month", "d": "day", "um": "µm", "μm": "µm", "mm": "mm"}


@dataclass(frozen=True)
class Profiles:
    """Means over replicates.

    Attributes:
        points: One row of coordinates per position, in rising order.
        values: Shaped (time, field, point); NaN where nothing was measured.
        counts: How many replicates each value is the mean of.
        units: Of "time", "position" and each field; empty where the file does not say.
        notes: What was left out or merged.
    """

    name: str
    digest: str
    times: np.ndarray
    points: np.ndarray
    fields: tuple[str, ...]
    values: np.ndarray
    counts: np.ndarray
    units: dict[str, str]
    notes: tuple[str, ...]

    def renamed(self, field: str) -> Profiles:
        """These profiles of one field, with that field under another name."""
        stated = self.units | {field: self.units[self.fields[0]]}
        return replace(self, fields=(field,), units=stated)


def read_profiles(
    source: TableSource,
    choices: Sequence[Sequence[str]] = (("n", "f", "m"), ("density",)),
    columns: Mapping[str, str] | None = None,
) -> Profiles:
    """Read a table with a time, a position and a column per field.

    Replicates are further rows, or numbered columns such as `Dens1` and `Dens2`.

    Args:
        choices: Groups of fields. The table must have some of one group, or `columns` name them.
    """
    roles = {field.lower(): () for fields in choices for field in fields} | _ROLES
    table = read_table(source, roles, required=["position"], columns=columns, label="profiles")
    if "time" not in table.mapping:
        table = _melt_times(table, choices)
    refuse_summaries(table, "replicate")
    headings = _field_headings(table, choices, {role.lower() for role in columns or {}})
    times, time_unit = _times(table)
    axes = [role for role in ("position", "y") if role in table.mapping]
    positions = {axis: _coordinates(table, axis) for axis in axes}
    places = pd.DataFrame({"time": times, **{axis: positions[axis][0] for axis in axes}})
    numbers = {field: _values(table, own) for field, own in headings.items()}
    measured = pd.concat(numbers, axis=1).notna().any(axis=1)
    notes = list(table.notes)
    notes += [f"Rows without a value were left out: {(~measured).sum()}."] * (not measured.all())
    kept = measured & ~_repeated(table, places, pd.concat(numbers, axis=1), measured, notes)
    unique_times, when = np.unique(places["time"][kept], return_inverse=True)
    points, where = np.unique(places[axes][kept], axis=0, return_inverse=True)
    shape = len(unique_times), len(headings), len(points)
    if shape[0] > MAX_TIMES or np.prod(shape) > MAX_VALUES:
        raise table.refusal(
            f"it has {shape[0]:,} times and {shape[2]:,} positions. The limits are {MAX_TIMES} "
            f"times, and {MAX_VALUES:,} times × fields × positions. Average the data in bins."
        )
    sums, counts = np.zeros(shape), np.zeros(shape, int)
    for row, own in enumerate(numbers.values()):
        np.add.at(sums[:, row], (when, where), own[kept].sum(axis=1).to_numpy())
        np.add.at(counts[:, row], (when, where), own[kept].count(axis=1).to_numpy())
    means = np.divide(sums, counts, np.full(shape, np.nan), where=counts > 0)
    if len(axes) > 1 and np.ptp(points[:, 1]) == 0:
        points = points[:, :1]
    if counts.max() > 1:
        progress.note(f"{table.name}: fitting the means of up to {counts.max()} replicates")
    stated = {"time": time_unit, "position": positions["position"][1]}
    stated |= {field: table.unit(own[0]) for field, own in headings.items()}
    found = unique_times, points, tuple(headings), means, counts, stated, tuple(notes)
    return Profiles(table.name, table.digest, *found)


def _melt_times(table: Table, choices: Sequence[Sequence[str]]) -> Table:
    """A table with a column per time, as one with a row per time and position."""
    labels = list(table.mapping.values())
    times = {h: parse_header(h).time for h in table.cells.columns if h not in labels}
    fields = [group[0].lower() for group in choices if len(group) == 1]
    if sum(map(bool, times.values())) < 2:
        raise table.missing("time")
    if not fields:
        raise table.refusal("a column per time holds one field, and the model has several.")
    parts = [
        table.cells[labels].assign(**{"time": time, fields[0]: table.cells[heading]})
        for heading, time in times.items()
        if time
    ]
    for heading in filter(times.get, times):
        table.numbers(heading)  # rejects stray text while its column is still known
    cells = pd.concat(parts)
    others = [heading for heading, time in times.items() if not time]
    notes = [f"These columns name no time, and are not used: {format_list(others)}."] * bool(others)
    return replace(
        table,
        cells=cells.reset_index(drop=True),
        mapping=table.mapping | {"time": "time", fields[0]: fields[0]},
        notes=(*table.notes, *notes),
        row_numbers=pd.Series(cells.index),
    )


def _field_headings(
    table: Table, choices: Sequence[Sequence[str]], chosen: set[str]
) -> dict[str, list[str]]:
    """For each field that the table has, its column or its numbered columns."""

    def headings(field: str) -> list[str]:
        field = field.lower()
        if field in table.mapping and is_missing(table.text(field)).all():
            progress.note(f"{table.name}: the column {table.mapping[field]!r} is empty")
            return []
        if field in table.mapping:
            return [table.mapping[field]]
        stems = "|".join(map(heading_key, (field, *_FIELD_NAMES.get(field, ()))))
        numbered = re.compile(rf"(?:{stems})(?:rep|replicate)?\d+")
        free = [h for h in table.cells.columns if h not in table.mapping.values()]
        if found := [h for h in free if numbered.fullmatch(heading_key(h))]:
            progress.note(f"{table.name}: {field} = {', '.join(found)}")
        return found

    groups = [{field: own for field in fields if (own := headings(field))} for fields in choices]
    groups = [group for group in groups if chosen & set(group)] or list(filter(None, groups))
    # Beside a density, `n` may as well be the number of replicates.
    if len(groups) > 1 and len(groups[0]) == 1:
        (first, (one, *_)), (second, (other, *_)) = (next(iter(g.items())) for g in groups[:2])
        raise table.refusal(
            f"the columns {one!r} and {other!r} could both be the cells. Choose one with "
            f"--column {first}=NAME or --column {second}=NAME."
        )
    if groups:
        return groups[0]
    wanted = [field for fields in choices for field in fields]
    listed = ", ".join(repr(heading[:40]) for heading in table.cells.columns[:20])
    raise table.refusal(
        f"no column looks like a measured field ({', '.join(wanted)}). Its columns are {listed}. "
        f"Name one with --column {wanted[0]}=NAME."
    )


def _times(table: Table) -> tuple[pd.Series, str]:
    text = table.text("time")
    in_cells = units.split_cells(text[text != "0"], units.DAYS)[1]
    if table.dates("time") is not None or in_cells.nunique(dropna=False) > 1:
        return table.days(), "day"
    return _coordinates(table, "time")


def _coordinates(table: Table, role: str) -> tuple[pd.Series, str]:
    """A column's numbers, and the unit that its cells share or its heading names."""
    for unit in dict.fromkeys(_UNIT_WORDS.values()):
        words = [
            word + end for word in _UNIT_WORDS if _UNIT_WORDS[word] == unit for end in ("", "s")
        ]
        text, stated = units.split_cells(table.text(role), dict.fromkeys(words, 1.0))
        if stated.notna().any() and (stated.notna() | (text == "0")).all():
            return table.numbers(role, text, required=True), unit
    words = [word.removesuffix("s") for word in re.findall("[a-z]+", table.mapping[role].lower())]
    unit = table.unit(role) or next((_UNIT_WORDS[w] for w in words if w in _UNIT_WORDS), "")
    return table.numbers(role, required=True), unit


def _values(table: Table, headings: Sequence[str]) -> pd.DataFrame:
    values = pd.DataFrame({heading: table.numbers(heading) for heading in headings})
    largest = values.max(axis=None)
    if not largest > 0:  # pyright: ignore[reportOperatorIssue]
        raise table.refusal("it has no value above 0. Delete the column.", column=headings[0])
    for heading in headings:
        cause = "is too far below 0 to be noise. Correct it, or leave it empty."
        table.check(values[heading] <= -0.9 * largest, heading, cause)  # pyright: ignore[reportOperatorIssue]
    return values


def _repeated(
    table: Table, places: pd.DataFrame, values: pd.DataFrame, rows: pd.Series, notes: list[str]
) -> pd.Series:
    """The rows that repeat an earlier one of the same replicate."""
    named = "replicate" in table.mapping
    keys = places.assign(replicate=table.text("replicate")) if named else places
    clashes = pd.concat(
        [keys[rows & values[column].notna()].duplicated() for column in values], axis=1
    ).any(axis=1)
    clashes = clashes.reindex(keys.index, fill_value=False)
    if not named:
        if clashes.any():
            notes.append("Rows with the same time and position were taken as replicates.")
        return clashes & False
    copies = clashes & pd.concat([keys, values], axis=1).duplicated()
    cause = "repeats the time, position and replicate of an earlier row. Delete one of them."
    table.check(clashes & ~copies, "position", cause)
    notes += [f"Rows that repeat an earlier one were left out: {copies.sum()}."] * bool(
        copies.any()
    )
    return copies

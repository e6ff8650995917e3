"""Fractions of radiation: those that patients get, and schedules to compare."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io import units, values
from difftumor.io.headers import SIZES, parse_headers
from difftumor.io.labels import read_labels, refuse_summaries
from difftumor.io.tables import TIME_NAMES, Table, TableSource, heading_key, read_table

USUAL_GY = 2.0
MAX_GY = 40.0  # a fraction; the largest in body radiosurgery are 34 Gy
OWN_ROLES = ("patient", "schedule", "fraction_time", "dose")

_PATIENT_NAMES = [
    *("id", "pt_hashid", "usubjid"),
    *(
        stem + suffix
        for stem in ("subject", "mouse", "animal", "patient", "rat", "pt", "eartag", "tag")
        for suffix in ("", "id", "no", "nr", "number", "name")
    ),
]
_TIMES = ("time", "times", "day", "days", "date", "datetime")
_KINDS = ("dose", "fraction", "treatment", "rt", "fx")
_FRACTION_TIMES = ("time", *TIME_NAMES, *(kind + time for kind in _KINDS for time in _TIMES))
_DOSES = [
    name + unit
    for name in ("dose", "doses", "fraction_dose", "fraction_size", "dose_per_fraction", "")
    for unit in ("", "gy", "cgy")
    if name + unit
]
_COUNTS = r"(?:n|no|num|number)?(?:of)?fractions|(?:n|num)(?:fraction|fx)"


@dataclass(frozen=True)
class Fractions:
    """Checked fractions.

    Attributes:
        frame: One row per fraction, sorted by day: `owner` (a patient or a schedule), `day`,
            `dose` in Gy and `row`.
        notes: What was assumed, left out or converted.
    """

    table: Table
    frame: pd.DataFrame
    notes: tuple[str, ...]


def read_doses(
    source: TableSource,
    *,
    start: pd.Timestamp | None = None,
    gy: float | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | int | None = None,
) -> Fractions:
    """Read one row per patient and fraction. Rows with a volume and no dose are scans.

    Args:
        start: The date of day 0, if the scans have dates; the fractions must then have dates too.
        gy: The dose of fractions that state none; 2 by default, if none states any.
        columns: Headings for `patient`, `fraction_time` and `dose`. Those chosen for the
            `subject` and the `time` of the volumes are recognised here as well.
    """
    table = _read(source, "patient", _PATIENT_NAMES, columns, "table of doses", sheet)
    table = _drop_scans(table)
    dates = table.dates("fraction_time")
    if (dates is None) != (start is None):
        dated, other = ("scans", "fractions") if dates is None else ("fractions", "scans")
        raise table.refusal(
            f"the {dated} have dates and the {other} have day numbers, so they cannot be lined up. "
            "Use dates in both tables, or days from one origin in both.",
            column="fraction_time",
        )
    if dates is None or start is None:
        return _fractions(table, "patient", table.days("fraction_time"), gy)
    return _fractions(table, "patient", (dates - start) / pd.Timedelta(days=1), gy)


def read_schedules(
    source: TableSource, *, gy: float | None = None, columns: Mapping[str, str] | None = None
) -> Fractions:
    """Read one row per schedule and fraction, with days that count from the first fraction."""
    names = ["plan", "regimen", "scheme", "name", "schedule_name", "schedule_id"]
    table = _read(source, "schedule", names, columns, "table of schedules")
    remedy = "Count days from the first fraction, which is day 0."
    if table.dates("fraction_time") is not None:
        raise table.refusal(f"a schedule cannot have dates. {remedy}", column="fraction_time")
    days = table.days("fraction_time")
    table.check(days < 0, "fraction_time", f"is negative. {remedy}")
    return _fractions(table, "schedule", days, gy)


def _read(
    source: TableSource,
    owner: str,
    names: list[str],
    columns: Mapping[str, str] | None,
    label: str,
    sheet: str | int | None = None,
) -> Table:
    chosen = {role.lower(): heading for role, heading in (columns or {}).items()}
    roles = {owner: names, "fraction_time": _FRACTION_TIMES, "dose": _DOSES}
    for role, shared in (("patient", "subject"), ("fraction_time", "time")):
        if role in roles and shared in chosen:
            roles[role] = [*roles[role], chosen[shared]]
    own = {role: heading for role, heading in chosen.items() if role in roles}
    required = owner, "fraction_time"
    table = read_table(source, roles, required=required, columns=own, label=label, sheet=sheet)
    refuse_summaries(table, *required)
    return table


def _drop_scans(table: Table) -> Table:
    """Without the rows of a combined table that have a size and no dose."""
    parsed = zip(table.cells.columns, parse_headers(table.cells.columns), strict=True)
    sizes = [heading for heading, header in parsed if header.measure in SIZES]
    sizes = [heading for heading in sizes if heading not in table.mapping.values()]
    if not sizes or "dose" not in table.mapping:
        return table
    has_size = ~table.cells[sizes].apply(values.is_missing).all(axis=1)
    is_scan = has_size & values.is_missing(table.text("dose"))
    return table if is_scan.all() else replace(table, cells=table.cells[~is_scan])


def _fractions(table: Table, owner: str, days: pd.Series, gy: float | None) -> Fractions:
    if gy is not None and not 0 < gy <= MAX_GY:
        hint = f" If that is in cGy, give --gy {gy / 100:g}." if gy > MAX_GY else ""
        raise InputError(f"--gy must be above 0 and at most {MAX_GY:g}, not {gy:g}.{hint}")
    notes: list[str] = []
    owners = read_labels(table, owner, notes)
    _refuse_counts(table, owners)
    doses = _stated_doses(table, gy, notes)
    frame = pd.DataFrame({"owner": owners, "day": days, "dose": doses, "row": table.cells.index})
    frame = frame.sort_values(["day", "dose"], kind="stable")
    _check_sizes(table, frame)

    if unstated := int(doses.isna().sum()):
        notes.append(
            f"{unstated} fractions state no dose, and count as {gy or USUAL_GY:g} Gy each."
        )
    elif gy is not None:
        notes.append("Every fraction states its dose, so --gy is not used.")
    if skipped := int((doses == 0).sum()):
        notes.append(f"{skipped} rows have a dose of 0, and count as no fraction.")
    frame = frame[frame["dose"] != 0].fillna({"dose": gy or USUAL_GY})
    if frame.empty:
        raise table.refusal("every dose is 0. Give the dose of each fraction in Gy.", column="dose")
    if repeats := int(frame.duplicated(["owner", "day"]).sum()):
        notes.append(f"{repeats} fractions share their time with another; each of them counts.")
    for note in notes:
        progress.note(f"{table.name}: {note}")
    return Fractions(table, frame.reset_index(drop=True), (*table.notes, *notes))


def _refuse_counts(table: Table, owners: pd.Series) -> None:
    """Refuse a row that stands for a whole course."""
    for heading in table.cells.columns:
        if re.fullmatch(_COUNTS, heading_key(heading)):
            counts = pd.to_numeric(table.text(heading), errors="coerce")
            cause = (
                "counts more fractions than there are rows. Give each fraction a row of its own."
            )
            table.check(counts > 2 * owners.map(owners.value_counts()) - 1, heading, cause)


def _stated_doses(table: Table, gy: float | None, notes: list[str]) -> pd.Series:
    if "dose" not in table.mapping:
        others = [name for name in table.cells.columns if name not in table.mapping.values()]
        hints = [heading for heading in others if re.search(r"(?i)dos|(?<![a-z])c?gy", heading)]
        if hints and gy is None:
            raise table.refusal(
                "is this the dose of each fraction? If so, choose it with --column dose=NAME; "
                "if not, give that dose with --gy.",
                column=hints[0],
            )
        return pd.Series(float("nan"), table.cells.index)
    heading, text = table.mapping["dose"], table.text("dose")
    unit = heading_key(table.unit("dose")) or ("cgy" if "cgy" in heading_key(heading) else "")
    unit = re.sub(r"(per)?(fraction|fx)$", "", unit)
    if unit and unit not in units.GY:
        raise table.refusal(f"the unit {unit!r} is unknown. Use Gy or cGy.", column="dose")
    text, stated = units.split_cells(text, units.GY)
    factors = stated.fillna(units.GY[unit or "gy"])
    if (factors != 1).any():
        notes.append("Doses in cGy are converted to Gy.")
    doses = table.numbers("dose", text) * factors
    table.check(doses < 0, "dose", "is negative. Give the dose of that fraction in Gy.")
    if gy is None and doses.notna().any():
        cause = "states no dose. Fill it in, write 0 for a missed fraction, or give it with --gy."
        table.check(doses.isna(), "dose", cause)
    return doses


def _check_sizes(table: Table, frame: pd.DataFrame) -> None:
    if "dose" not in table.mapping:
        return
    doses = frame[frame["dose"] > 0].groupby("owner")["dose"]
    rising = doses.diff().fillna(1).gt(0).groupby(frame["owner"]).transform("all")
    totals = (
        rising
        & (doses.transform("size") >= 5)
        & (doses.transform("max") >= 4 * doses.transform("min"))
    )
    cause = "starts a run of doses that only rise, like running totals. Give each fraction's own."
    table.check(totals, "dose", cause)
    table.check(
        (frame["dose"] > MAX_GY).sort_index(),
        "dose",
        f"is over {MAX_GY:g} Gy in one fraction, and looks like cGy or a course's total. Give "
        "each fraction in Gy, or write the heading as 'dose (cGy)'.",
    )

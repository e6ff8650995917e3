"""Sizes over time with their doses and covariates, as population models take them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io import events, values
from difftumor.io.arms import get_constant_columns
from difftumor.io.measurements import Measurements, Where, list_unused, read_measurements
from difftumor.io.messages import format_list
from difftumor.io.roles import count_groups
from difftumor.io.sizes import ABOVE, BELOW, read_sizes
from difftumor.io.tables import Table, TableSource
from difftumor.io.volumes import merge_duplicates, rank_naturally

_DOSE_COLUMNS = ["subject", "day", "amount", "duration", "compartment", "precedes_observation"]


@dataclass(frozen=True)
class GrowthTable:
    """A checked table. A subject is one tumor, and its name is unique.

    Attributes:
        observations: Sorted by subject and day, with the columns
            `subject`, `day`, `volume`;
            `censoring`: -1 if the size is under `volume`, 1 if it is over it, and else 0;
            `limit`: the other end of a censored interval (LIMIT), or NaN;
            `row`, `column`: where the volume stands, for `Table.refusal`;
            `arm`, if the table has arms.
        doses: Sorted likewise: `subject`, `day`, `amount`, `duration` in days (0 for a bolus),
            `compartment` (NaN if not stated), and `precedes_observation` for a dose that the file
            lists before an observation at the same time.
        covariates: The columns that are constant within subjects, as numbers where possible.
            Indexed by subject, including those without an observation.
        unit: That of `volume`, such as `mm3` or `mm`; empty if the table states none.
        notes: What was left out, merged or converted.
        cautions: What may be misread.
    """

    table: Table
    observations: pd.DataFrame
    doses: pd.DataFrame
    covariates: pd.DataFrame
    unit: str
    notes: tuple[str, ...]
    cautions: tuple[str, ...]


def read_growth_table(
    source: TableSource,
    *,
    columns: Mapping[str, str] | None = None,
    sheet: str | int | None = None,
    where: Where | None = None,
    duplicates: Literal["keep", "refuse", "mean"] = "keep",
) -> GrowthTable:
    """Read sizes in any layout that `read_volumes` takes, or a NONMEM or Monolix table.

    Args:
        columns: The user's choice of heading for some roles.
        sheet: A sheet's name or number.
        where: For some columns, the value or values of the rows to read.
        duplicates: What to do with several sizes of one subject at one time.
    """
    if duplicates not in ("keep", "refuse", "mean"):
        raise InputError(f"duplicates must be 'keep', 'refuse' or 'mean', not {duplicates!r}.")
    data = read_measurements(
        source, columns=columns, sheet=sheet, where=where, required=(), label="table of sizes"
    )
    table, notes = data.table, data.notes
    is_read = data.frame["measure"] != "weight"
    rows = data.frame[is_read]
    rows = rows.assign(name=_name_subjects(data, rows))
    _reject_occasions(table, rows)
    sizes, unit = read_sizes(data, rows.assign(subject=rows["name"], tumor=""), None)
    repeat_count = int(sizes.duplicated(["subject", "day"]).sum())
    if "subject" not in table.mapping and repeat_count:
        raise table.missing("subject")
    if duplicates != "keep" or repeat_count >= len(sizes) / 2 > 1:
        # Where every time is repeated, two tables or two quantities are mixed up.
        sizes = merge_duplicates(data, sizes, "refuse" if duplicates == "keep" else duplicates)
    elif repeat_count:
        notes.append(f"{repeat_count} sizes share their subject and time with another; all count.")
    observations = _build_observations(data, sizes)
    doses = _read_doses(data, rows, observations)
    covariates = _read_covariates(data, rows, has_dose_events=not doses.empty)
    if not is_read.all():
        notes.append("Body weights are not used.")
    for note in notes:
        progress.note(f"{table.name}: {note}")
    return GrowthTable(table, observations, doses, covariates, unit, (*notes,), (*data.cautions,))


def _name_subjects(data: Measurements, rows: pd.DataFrame) -> pd.Series:
    """Each row's subject, with the labels that it takes to make the name unique."""
    has_size = rows["has_size"]
    names = rows["subject"].replace("", "1")
    parts = [rows["arm"], *(data.table.cells.loc[rows.index, h] for h in data.qualifiers)]
    for part in [*parts, rows["tumor"]]:
        pairs = pd.DataFrame({"name": names, "part": part})[has_size]
        if count_groups(pairs, ["name", "part"]) > count_groups(pairs, ["name"]):
            names = (names + " / " + part).str.removesuffix(" / ")
    return names


def _reject_occasions(table: Table, rows: pd.DataFrame) -> None:
    if "occasion" in table.mapping:
        occasions = events.read_event_column(table, "occasion", np.nan)[rows.index]
        cause = "starts a second occasion, which is not supported. Give each an ID of its own."
        is_later = occasions.notna() & (
            occasions != occasions.groupby(rows["name"]).transform("first")
        )
        table.check(is_later, "occasion", cause)


def _build_observations(data: Measurements, sizes: pd.DataFrame) -> pd.DataFrame:
    table, volume, censoring = data.table, sizes["volume"], sizes["censoring"]
    if volume.isna().any():
        smallest = volume[volume > 0].min()
        table.check(volume.isna() & pd.isna(smallest), sizes, "states no limit. Write it as <10.")
        data.notes.append(f"Sizes under an unstated limit are taken as under {smallest:g}.")
        volume = volume.fillna(smallest)
    limit = events.read_event_column(table, "limit", np.nan)[sizes.index].where(censoring != 0)
    is_reversed = ((censoring == BELOW) & (limit >= volume)) | (
        (censoring == ABOVE) & (limit <= volume)
    )
    table.check(is_reversed, "limit", "is on the wrong side of the censored value. Correct it.")
    names = ["subject", "day", "volume", "censoring", "limit", "row", "column"]
    sizes = sizes.assign(volume=volume, limit=limit)[names + ["arm"] * bool(sizes["arm"].any())]
    return sizes.sort_values(["subject", "day", "row"], key=rank_naturally, ignore_index=True)


def _read_doses(data: Measurements, rows: pd.DataFrame, observations: pd.DataFrame) -> pd.DataFrame:
    # A row of the file with several size columns states its dose once.
    rows = rows[~rows.duplicated(["row", "name", "day"])]
    table = replace(data.table, cells=data.table.cells.loc[rows.index])
    role = "amount" if "amount" in table.mapping else "dose"
    if role == "dose" and role in table.mapping:
        stated = table.text("dose")
        is_constant = (stated.groupby(rows["name"]).nunique() == 1).all()
        is_beside_size = rows["has_size"][~values.is_missing(stated)].any()
        if is_constant and is_beside_size and "evid" not in table.mapping:
            role = "amount"  # the column labels each subject, and lists no doses
        else:
            data.notes.append(f"Each value over 0 under {table.mapping[role]!r} is one dose.")
    if "evid" in table.mapping and role not in table.mapping:
        cause = "marks a dose, but no column has its amount. Name one with --column amount=NAME."
        table.check(events.read_event_column(table, "evid") == 1, "evid", cause)
    doses = events.read_dose_events(table, rows["day"], role)
    source = rows.loc[doses.index]
    doses = doses.assign(subject=source["name"].to_numpy(), row=source["row"].to_numpy())
    measured = rows["subject"][rows["name"].isin(observations["subject"])]
    is_shared = ~source["name"].isin(observations["subject"]) & source["subject"].isin(measured)
    table.check(
        is_shared, "subject", "has a dose row that names none of its tumors. Add a row for each."
    )
    last_rows = observations.groupby(["subject", "day"])["row"].max()
    last_row = last_rows.reindex(pd.MultiIndex.from_frame(doses[["subject", "day"]])).to_numpy()
    doses["precedes_observation"] = (doses["row"] < last_row) & ~doses["is_additional"]
    doses = doses.sort_values(["subject", "day", "row"], key=rank_naturally, ignore_index=True)
    return doses[_DOSE_COLUMNS]


def _read_covariates(
    data: Measurements, rows: pd.DataFrame, *, has_dose_events: bool
) -> pd.DataFrame:
    table = data.table
    headings = [*list_unused(table), *filter(None, [table.mapping.get("arm")])]
    if "dose" in table.mapping and ("amount" in table.mapping or not has_dose_events):
        headings.append(table.mapping["dose"])
    cells = table.cells.loc[rows.index, headings]
    if "arm" in table.mapping:
        cells[table.mapping["arm"]] = rows["arm"]
    covariates = get_constant_columns(cells, rows["name"]).reindex(rows["name"].unique())
    if varying := [heading for heading in headings if heading not in covariates]:
        data.notes.append(
            f"Columns that vary within a subject are not used: {format_list(varying)}."
        )
    for heading in covariates:
        text = covariates[heading].fillna("")
        numbers, unclear = values.parse_numbers(text, table.separator, table.decimal_mark)
        is_numeric = ((numbers.notna() & ~unclear) | values.is_missing(text)).all()
        covariates[heading] = numbers if is_numeric else text.mask(text == "")
    return covariates.rename_axis("subject").sort_index(
        key=lambda names: rank_naturally(pd.Series(names))
    )

"""The three steps that every table of sizes over time goes through: cells, layout, roles."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io import events, headers, units, values
from difftumor.io.headers import SIZES, heading_key, match_role
from difftumor.io.labels import read_labels
from difftumor.io.layout.blocks import find_role_headings
from difftumor.io.layout.header_rows import find_headed_table
from difftumor.io.layout.selection import NoSizesError, find_layout
from difftumor.io.messages import format_list, format_numbers
from difftumor.io.roles import HOUSING, LABEL_ROLES, count_groups, map_label_roles
from difftumor.io.tables import (
    Table,
    TableSource,
    build_missing_error,
    format_mapping,
    validate_columns,
)
from difftumor.io.workbooks import Workbook, read_workbook

type Where = Mapping[str, object]

TUMOR_KEYS = ["arm", "subject", "tumor"]
ROLES = (*LABEL_ROLES, *SIZES, "weight", *events.EVENT_ROLES)
_LAYOUTS = (
    "A table needs a row per measurement, with a time and a volume (or --column length=NAME and "
    "--column width=NAME); or days such as 'Day 7' along one side and the animals along the other."
)


@dataclass(frozen=True)
class Measurements:
    """A table in long form, with its labels checked and its values still text.

    Attributes:
        table: The label columns, with the index of `frame`.
        frame: One row per value cell: `arm`, `subject`, `tumor`, `day`, `text`, `measure`,
            `unit`, `row`, `column`, `is_size` for the cell of an observed size, and `has_size`
            if that is not empty.
        qualifiers: Further columns that it takes to tell the subjects apart.
        start: The date of day 0, if the table has dates.
    """

    table: Table
    frame: pd.DataFrame
    qualifiers: list[str]
    start: pd.Timestamp | None
    notes: list[str]
    cautions: list[str]


def read_measurements(
    source: TableSource,
    *,
    columns: Mapping[str, str] | None,
    sheet: str | int | None,
    where: Where | None,
    required: Collection[str],
    label: str,
) -> Measurements:
    """Read any layout of sizes and body weights. The arguments are those of `read_volumes`."""
    selected = validate_columns(columns, ROLES)
    workbook = read_workbook(source, label, sheet)
    try:
        layout = find_layout(workbook, selected, join_sheets=sheet is not None)
    except NoSizesError as error:
        raise _explain_missing_sizes(workbook, selected, str(error)) from None
    notes, cautions = list(layout.notes), list(layout.cautions)
    frame = layout.values.assign(measure=layout.values["measure"].replace("", "volume"))
    sample = pd.Series(
        [*frame["text"].head(20_000), *layout.labels.head(500).to_numpy().ravel()], dtype=str
    )
    table = Table(
        workbook.name,
        workbook.digest,
        layout.labels,
        {},
        layout.separator,
        values.decimal_mark(sample),
        row_numbers=frame["row"],
    )
    is_size = frame["measure"] != "weight"
    mapping = map_label_roles(replace(table, cells=table.cells[is_size]), selected, notes)
    table = replace(table, mapping=mapping)
    mapping = mapping | events.map_event_roles(table, selected, frame["column"].iloc[0])
    table = replace(table, mapping=mapping | _map_measures(workbook, frame, selected))
    for role in required:
        if role not in table.mapping:
            raise table.missing(role, _LAYOUTS)
    progress.note(f"{table.name}: {format_mapping(table.mapping)}")

    table = _drop_summaries(_fill_by_subject(table, ["arm"]), notes)
    is_selected = pd.Series(True, table.cells.index)
    for name, requested in (where or {}).items():
        is_selected &= _match_rows(table, frame["text"], name, requested, notes)
    if not is_selected.any():
        raise table.refusal("no row matches all of --where.")
    table = replace(table, cells=table.cells[is_selected])
    frame, is_size = frame.loc[table.cells.index], is_size.loc[table.cells.index]
    is_observed = events.find_observations(table, frame["text"])
    events.check_observations(table, frame["text"].where(is_size, ""), is_observed, notes)
    frame["is_size"] = is_size & is_observed
    frame["has_size"] = frame["is_size"] & ~values.is_missing(frame["text"])
    table, frame = _drop_unlabelled(table, frame, notes)
    frame = frame.assign(**_read_names(table, frame, notes))
    timed = replace(table, row_numbers=frame["time_row"])
    frame["day"], dates = timed.days(), timed.dates("time")
    cautions += _check_times(table, frame)
    qualifiers = _find_qualifiers(table, frame, selected)
    start = None if dates is None else dates.min()
    return Measurements(table, frame, qualifiers, start, notes, cautions)


def find_column(table: Table, name: str, option: str) -> str:
    """The heading of the label column that the user calls `name`, by its heading or its role."""
    headings = list(table.cells.columns)
    matches = [heading for heading in headings if heading == name]
    matches += [heading for heading in headings if heading_key(heading) == heading_key(name)]
    matches += [table.mapping[name.lower()]] if table.mapping.get(name.lower()) in headings else []
    if not matches:
        raise table.refusal(
            f"{option}: no column is called {name!r}. Use one of {format_list(headings)}."
        )
    return matches[0]


def list_unused(table: Table) -> list[str]:
    """The label columns that have no role, and are not empty."""
    unused = table.cells.drop(columns=list(table.mapping.values()), errors="ignore")
    return list(unused.columns[(unused != "").any()])


def _explain_missing_sizes(workbook: Workbook, selected: dict[str, str], detail: str) -> InputError:
    """The error for a workbook without sizes over time, in terms of its likeliest header."""
    sheet = max(workbook.sheets, key=lambda own: np.count_nonzero(own.cells.astype(bool)))
    texts = {text for text in sheet.cells[:100].ravel() if text}
    keys = {
        role: set(map(heading_key, find_role_headings(texts, role, selected))) for role in ROLES
    }
    headings = list(find_headed_table(replace(workbook, sheets=(sheet,)), keys).cells.columns)
    name = f"{workbook.name}, sheet {sheet.name!r}" if len(workbook.sheets) > 1 else workbook.name
    roles = {match_role(heading, selected)[0] for heading in headings}
    has_times = "time" in roles or sum(bool(headers.parse_header(h).time) for h in headings) > 1
    absent = [role for role in selected if role not in roles]
    role = absent[0] if absent else "volume" if has_times or detail else "time"
    if values.UNCALCULATED in texts:
        detail += " Its formulas were never calculated: save it with a spreadsheet program."
    return build_missing_error(
        name, headings, role, selected.get(role), f"{detail} {_LAYOUTS}".strip()
    )


def _map_measures(
    workbook: Workbook, frame: pd.DataFrame, selected: dict[str, str]
) -> dict[str, str]:
    """For each measure, its heading or the range of its headings."""
    for role in set(selected) & {*SIZES, "weight"}:
        texts = {text for sheet in workbook.sheets for text in sheet.cells[:100].ravel() if text}
        if heading_key(selected[role]) not in set(
            map(heading_key, {*texts, *frame["column"].unique()})
        ):
            headings = list(frame["column"].unique())
            raise build_missing_error(workbook.name, headings, role, selected[role])
    headings = frame.groupby("measure", sort=False)["column"].unique()
    return {
        str(m): own[0] if len(own) == 1 else f"{own[0]} … {own[-1]}" for m, own in headings.items()
    }


def _fill_by_subject(table: Table, columns: Sequence[str]) -> Table:
    """Fill an empty label with the only one that the subject's other rows have."""
    cells = table.cells.copy()
    for heading in (table.mapping.get(column, column) for column in columns):
        if "subject" in table.mapping and heading in cells:
            is_empty = cells[heading].str.lower().isin(("", ".", "na", "n/a", "nan"))
            stated = cells[heading].mask(is_empty).groupby(table.text("subject"))
            if is_empty.any():
                only = stated.transform("first").where(stated.transform("nunique") == 1)
                is_filled = is_empty & only.notna() & (table.text("subject") != "")
                cells[heading] = cells[heading].mask(is_filled, only)
    return replace(table, cells=cells)


def _drop_rows(table: Table, is_dropped: pd.Series, reason: str, notes: list[str]) -> Table:
    if is_dropped.any() and table.row_numbers is not None:
        numbers = format_numbers(table.row_numbers[is_dropped.index[is_dropped]])
        notes.append(f"Rows left out {reason}: {numbers}.")
    return replace(table, cells=table.cells[~is_dropped])


def _drop_summaries(table: Table, notes: list[str]) -> Table:
    is_summary = pd.Series(False, table.cells.index)
    for role in filter(table.mapping.__contains__, ("subject", "tumor", "arm", "time")):
        text = table.text(role)
        is_summary |= text.isin(headers.find_statistics(text.unique()))
    if "subject" in table.mapping and (is_unnamed := table.text("subject") == "").any():
        unnamed = table.cells[is_unnamed]
        is_total = unnamed.isin(headers.find_statistics(unnamed.to_numpy().ravel())).any(axis=1)
        is_summary |= is_total.reindex(is_summary.index, fill_value=False)
    if is_summary.all():
        raise table.refusal("it holds only means or other summaries. Give each animal's values.")
    table = _drop_rows(table, is_summary, "as summaries", notes)
    first = table.cells.columns[0]
    is_comment = table.text("comment") == "C" if "comment" in table.mapping else None
    if is_comment is None and {"evid", "amount", "mdv"} & set(table.mapping):
        is_comment = table.cells[first].str.startswith("#")
    return table if is_comment is None else _drop_rows(table, is_comment, "as comments", notes)


def _match_rows(
    table: Table, sizes: pd.Series, name: str, requested: object, notes: list[str]
) -> pd.Series:
    """The rows whose column `name` has a requested value; after `name!`, the other rows."""
    is_negated = name.endswith("!")
    heading = find_column(table, name.removesuffix("!").strip(), "--where")
    is_type = heading in (table.mapping.get("dvid"), table.mapping.get("cmt"))
    text = (table if is_type else _fill_by_subject(table, [heading])).cells[heading]
    keys = text.map({cell: _get_value_key(cell) for cell in text.unique()})
    if isinstance(requested, str):
        items = [requested] if (keys == _get_value_key(requested)).any() else requested.split(",")
    else:
        items = list(map(str, requested if isinstance(requested, Collection) else [requested]))
    for item in items:
        if not (keys == _get_value_key(item)).any():
            cause = f"--where: no row has {item.strip()!r}. Use one of {format_list(text)}."
            raise table.refusal(cause, column=heading)
    is_kept = keys.isin(list(map(_get_value_key, items))) != is_negated
    if is_type:  # a dose has no type of observation
        sizes = sizes.loc[text.index]
        is_kept |= ~events.find_observations(table, sizes) | values.is_missing(sizes)
    if not is_kept.all():
        notes.append(f"Left out by --where: {heading} = {format_list(text[~is_kept])}.")
    return is_kept


def _get_value_key(text: str) -> str:
    try:
        return repr(float(text.replace(",", ".")))
    except ValueError:
        return text.strip().casefold()


def _drop_unlabelled(
    table: Table, frame: pd.DataFrame, notes: list[str]
) -> tuple[Table, pd.DataFrame]:
    """Drop rows that hold no size and lack a subject or a time."""
    roles = [table.mapping[role] for role in ("subject", "time") if role in table.mapping]
    is_unlabelled = table.cells[roles].isin(("", ".")).any(axis=1)
    is_unlabelled |= values.is_missing(table.text("time"))
    has_value = ~values.is_missing(frame["text"])
    is_dosed = ~values.is_missing(table.text("amount")) if "amount" in table.mapping else False
    is_dropped = is_unlabelled & ~frame["has_size"] & ~np.asarray(is_dosed)
    _drop_rows(table, is_dropped & has_value, "because a weight has no subject or time", notes)
    if is_dropped.all():
        raise table.refusal("it holds no volume. Check that the right columns were found.")
    return replace(table, cells=table.cells[~is_dropped]), frame[~is_dropped]


def _read_names(table: Table, frame: pd.DataFrame, notes: list[str]) -> dict[str, pd.Series]:
    """The arm, subject and tumor of each row. Only a size must have all that the table uses."""
    has_size = frame["has_size"]
    names = {}
    for role in TUMOR_KEYS:
        names[role] = pd.Series("", frame.index, dtype=str)
        if role in table.mapping and (table.text(role)[has_size] != "").any():
            is_read = has_size | (table.text(role) != "")
            labels = read_labels(replace(table, cells=table.cells[is_read]), role, notes)
            names[role] = labels.reindex(frame.index, fill_value="")
    arms = names["arm"].unique()
    shortened = dict(zip(arms, map(headers.remove_sample_size, arms), strict=True))
    if len(set(shortened.values())) == len(arms):
        names["arm"] = names["arm"].map(shortened)
    names["tumor"] = (names["tumor"] + " " + frame["site"]).str.strip()
    return names


def _check_times(table: Table, frame: pd.DataFrame) -> list[str]:
    days = np.unique(frame["day"][frame["is_size"]])
    heading, text = table.mapping["time"], table.text("time")
    cautions = ["'Baseline' is read as day 0."] * bool((text.str.lower() == "baseline").any())
    has_unit = (
        units.time_unit(heading) or units.time_unit(text.iloc[-1]) or "date" in heading.lower()
    )
    if not has_unit and len(days) > 2 and days[0] in (0, 1) and (np.diff(days) == 1).all():
        cautions.append(
            f"The times {days[0]:g} to {days[-1]:g} have no unit, and are read as days. If they "
            "count visits, rates are per visit: write each visit's day in its place."
        )
    return cautions


def _find_qualifiers(table: Table, frame: pd.DataFrame, selected: dict[str, str]) -> list[str]:
    """The columns, such as a cage or a tumor model, within which subjects' names are reused."""
    is_read = frame["has_size"]
    keys = frame.loc[is_read, [*TUMOR_KEYS, "day", "measure"]].add_prefix("\0")
    cells, qualifiers = table.cells[is_read].join(keys), []
    count = count_groups(cells, list(keys))
    unused = [*list_unused(table), *filter(None, [table.mapping.get("dose")])]
    for heading in sorted(unused, key=lambda own: not match_role(own, selected)[0]):
        role = match_role(heading, selected)[0]
        if role in ("stratum", "arm", "dose") or HOUSING.search(heading):
            new_count = count_groups(cells, [*keys, *qualifiers, heading])
            is_model = role == "stratum" and (cells[heading] != "").all()
            if new_count > count + 1 or is_model:
                qualifiers.append(heading)
                count = new_count
    return qualifiers

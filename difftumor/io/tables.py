"""Step 3 of reading a table: the column for each role, and its cells as checked values."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io import units, values
from difftumor.io.headers import heading_key as heading_key
from difftumor.io.layout.header_rows import find_headed_table
from difftumor.io.messages import format_list
from difftumor.io.workbooks import TableSource as TableSource
from difftumor.io.workbooks import read_workbook

type Roles = Mapping[str, Collection[str]]

_EVENTS = ("treatment", "implant", "implantation", "inoculation", "injection")
TIME_NAMES = (
    *("day", "days", "t", "t_days", "time_days", "time_point", "day_of_study", "study_day"),
    *("date", "measurement_date", "scan_date", "visit_date", "week", "weeks", "hour", "hours"),
    *("month", "months", "time_weeks", "time_months", "time_hours", "time_h"),
    *(f"days_{word}_{event}" for word in ("post", "after") for event in _EVENTS),
)
MAX_DAYS = 100_000
_UNCALCULATED = "was never calculated. Open the workbook in a spreadsheet program, and save it."


@dataclass(frozen=True)
class Table:
    """A table's cells as text.

    Attributes:
        name: What messages call it.
        digest: The SHA-256 of its content.
        cells: Indexed by their row in the file, unless `row_numbers` gives that.
        mapping: The column of each role that was found.
        decimal_mark: That of the table's numbers, if they settle it.
        notes: What was left out.
    """

    name: str
    digest: str
    cells: pd.DataFrame
    mapping: dict[str, str]
    separator: str
    decimal_mark: str | None
    notes: tuple[str, ...] = ()
    row_numbers: pd.Series | None = None

    def refusal(self, cause: str, row: object = None, column: str | None = None) -> InputError:
        """An error that names the place. `column` is a role or a heading."""
        place = [self.name, row is not None and f"row {row}"]
        place += [column and f"column {self.mapping.get(column, column)!r}"]
        return InputError(f"{', '.join(part for part in place if part)}: {cause}")

    def missing(self, role: str, advice: str = "") -> InputError:
        """The error for a role that no column has."""
        return build_missing_error(self.name, list(self.cells.columns), role, None, advice)

    def check(self, wrong: pd.Series, column: str | pd.DataFrame, cause: str) -> None:
        """Reject the first cell that `wrong` marks; `cause` follows the cell's text.

        Args:
            column: A role or a heading; or the `text`, `row` and `column` of each of `wrong`.
        """
        if not wrong.any():
            return
        first = int(wrong.to_numpy(bool).argmax())
        if isinstance(column, str):
            index = wrong.index[first]
            text, heading = self.text(column)[index], column
            row = index if self.row_numbers is None else self.row_numbers[index]
        else:
            text, row, heading = column[["text", "row", "column"]].iloc[first]
        if text == values.UNCALCULATED:
            raise self.refusal(f"its formula {_UNCALCULATED}", row, heading)
        raise self.refusal(f"{repr(text[:60]) if text else 'an empty cell'} {cause}", row, heading)

    def text(self, column: str) -> pd.Series:
        """The cells of a role, or under a heading."""
        return self.cells[self.mapping.get(column, column)]

    def unit(self, column: str) -> str:
        """What a heading such as `Volume (mm3)` has in brackets."""
        return units.split_heading(self.mapping.get(column, column))[1]

    def numbers(
        self, column: str | pd.DataFrame, text: pd.Series | None = None, *, required: bool = False
    ) -> pd.Series:
        """A column's numbers, NaN where there is none. Stray text is rejected.

        Args:
            column: As for `check`.
            text: Stands in for the cells, once marks such as `<` are taken off them.
            required: Whether to reject cells without a value.
        """
        if text is None:
            text = self.text(column) if isinstance(column, str) else column["text"]
        numbers, unclear = values.parse_numbers(text, self.separator, self.decimal_mark)
        cause = "could be a decimal or thousands. Write numbers without a thousands separator."
        self.check(unclear, column, cause)
        remedy = "Correct it, or delete the row." if required else "Correct it, or leave it empty."
        wrong = numbers.isna() & (required | ~values.is_missing(text))
        if wrong.sum() > 1:
            remedy += f" There are {wrong.sum()} such cells: {format_list(text[wrong], 5)}."
        self.check(wrong, column, f"is not a number. {remedy}")
        return numbers

    def dates(self, column: str) -> pd.Series | None:
        """A column's dates, or None if it holds none."""
        text = self.text(column)
        if not text.drop_duplicates().map(values.looks_like_date).mean() >= 0.5:
            dated = "date" in self.mapping.get(column, column).lower()
            return values.serial_dates(text) if dated else None
        dates, unclear = values.parse_dates(text)
        remedy = "Write dates as 2024-01-31."
        self.check(unclear, column, f"could be year, day or month first. {remedy}")
        self.check(dates.isna(), column, f"is not a date with a year. {remedy}")
        return dates

    def days(self, column: str = "time") -> pd.Series:
        """Times in days. Dates count from the earliest; cells or heading may name another unit."""
        if (dates := self.dates(column)) is not None:
            progress.note(f"{self.name}: days count from {dates.min():%Y-%m-%d}")
            return (dates - dates.min()) / pd.Timedelta(days=1)
        is_baseline = self.text(column).str.lower() == "baseline"
        text = self.text(column).mask(is_baseline, "0")
        # If every time has a dash, as in `Day-3`, and there are several, it is no minus sign.
        if (has_dash := text.str.match(r"[A-Za-z]+-\d")).all():
            cause = "could have a minus sign or a hyphen. Write 'Day 7'."
            self.check(has_dash & (text.nunique() == 1), column, cause)
            text = text.str.replace("-", " ", n=1)
        text, stated = units.split_cells(text, units.DAYS)
        numbers, usual = self.numbers(column, text, required=True), self.get_days_per_unit(column)
        cause = "would be day 0, but other times are 0 or less. Write its day."
        self.check(is_baseline & bool((numbers[~is_baseline] <= 0).any()), column, cause)
        if usual is None and (stated.dropna() != 1).any():
            self.check(stated.isna() & (numbers != 0), column, units.UNLIKE_OTHERS)
        days = numbers * stated.fillna(usual or 1.0)
        self.check(days.abs() > MAX_DAYS, column, f"is over {MAX_DAYS:,} days. Check its unit.")
        return days

    def get_days_per_unit(self, column: str) -> float | None:
        """The size of the unit of time that a heading names."""
        unit = units.time_unit(self.mapping.get(column, column))
        if unit is None and re.fullmatch(r"[^\W\d]+", stated := self.unit(column)):
            cause = f"the unit {stated!r} is unknown. Use days, weeks, months, years, h or min."
            raise self.refusal(cause, column=column)
        return units.DAYS[unit] if unit else None


def read_table(
    source: TableSource,
    roles: Roles,
    *,
    required: Collection[str] = (),
    columns: Mapping[str, str] | None = None,
    label: str = "table",
    sheet: str | int | None = None,
) -> Table:
    """Read a table with a header, from any format that `read_workbook` takes.

    Args:
        roles: For each role, the headings that mean it besides its own name. Case, spaces,
            punctuation and a unit in brackets do not matter.
        required: Roles that must be found.
        columns: The user's choice of heading for some roles.
        label: What messages call a DataFrame.
    """
    selected = validate_columns(columns, roles)
    keys = {
        role: set(map(heading_key, [selected[role]] if role in selected else [role, *names]))
        for role, names in roles.items()
    }
    workbook = read_workbook(source, label, sheet)
    headed = find_headed_table(workbook, keys)
    name, cells = workbook.name, headed.cells
    mapping = _map_roles(name, cells, keys, selected, required)
    decimal_mark = values.decimal_mark(pd.Series(cells.head(2000).to_numpy().ravel(), dtype=str))
    table = Table(
        name, workbook.digest, cells, mapping, headed.separator, decimal_mark, headed.notes
    )
    for heading in cells.columns[(cells == values.UNCALCULATED).any()]:
        table.check(cells[heading] == values.UNCALCULATED, heading, "")
    for note in [*table.notes, *[format_mapping(mapping)] * bool(mapping)]:
        progress.note(f"{name}: {note}")
    return table


def validate_columns(columns: Mapping[str, str] | None, roles: Collection[str]) -> dict[str, str]:
    """The user's choice of headings, by roles in lower case."""
    selected = {role.lower(): str(heading) for role, heading in (columns or {}).items()}
    if unknown := sorted(set(selected) - set(roles)):
        raise InputError(f"{unknown[0]!r} is no role of a column here. Use: {', '.join(roles)}.")
    return selected


def format_mapping(mapping: Mapping[str, str]) -> str:
    return ", ".join(f"{role} = {heading}" for role, heading in mapping.items())


def build_ambiguity_error(name: str, role: str, headings: Sequence[str]) -> InputError:
    return InputError(
        f"{name}: the columns {headings[0]!r} and {headings[1]!r} could both be the {role}. "
        f"Choose one with --column {role}=NAME."
    )


def build_missing_error(
    name: str, headings: Sequence[str], role: str, requested: str | None, advice: str = ""
) -> InputError:
    """The error for a role without a column. `requested` is the user's heading for it, if any."""
    if len(headings) == 1 and re.search(r"[\s,;]", headings[0]):
        advice = "Separate them by commas, semicolons or tabs, with no quotes around a whole row."
    expected = f"is called {requested!r}" if requested else f"looks like the {role}"
    sentences = [f"{name}: no column {expected}.", f"Its columns are {format_list(headings)}."]
    sentences += [advice, f"Name one with --column {role}=NAME."]
    return InputError(" ".join(filter(None, sentences)))


def _map_roles(
    name: str,
    cells: pd.DataFrame,
    keys: dict[str, set[str]],
    selected: dict[str, str],
    required: Collection[str],
) -> dict[str, str]:
    mapping: dict[str, str] = {}
    heading_keys = {heading: heading_key(heading) for heading in cells.columns}
    for role in sorted(keys, key=lambda role: role not in selected):
        matches = [h for h, key in heading_keys.items() if key in keys[role]]
        matches = [heading for heading in matches if heading not in mapping.values()]
        matches = [heading for heading in matches if heading == selected.get(role)] or matches
        matches = [heading for heading in matches if (cells[heading] != "").any()] or matches[:1]
        if len(matches) > 1:
            raise build_ambiguity_error(name, role, matches)
        if matches:
            mapping[role] = matches[0]
        elif role in required or role in selected:
            raise build_missing_error(name, list(cells.columns), role, selected.get(role))
    return {role: mapping[role] for role in keys if role in mapping}

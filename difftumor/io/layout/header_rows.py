"""Columns under a header: its rows, and the data under them."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io import units, values
from difftumor.io.cells import Sheet
from difftumor.io.headers import heading_key, parse_header
from difftumor.io.layout.blocks import number_duplicates
from difftumor.io.messages import format_list, format_numbers
from difftumor.io.workbooks import Workbook

HEADER_DEPTH = 100
_REMARK = re.compile(r"[*#†`].*|.*\w: .*|.+ .+ .+")


@dataclass(frozen=True)
class HeadedTable:
    """A table's cells as text, indexed by their row in the file; empty rows are left out."""

    cells: pd.DataFrame
    separator: str
    notes: tuple[str, ...]


def find_headed_table(workbook: Workbook, keys: Mapping[str, Collection[str]]) -> HeadedTable:
    """The table under the row, of all sheets, that names the most roles.

    Args:
        keys: For each role, the `heading_key` of each heading that names it.
    """
    scores = {
        sheet: [_score_header(row, keys) for row in sheet.cells[:HEADER_DEPTH]]
        for sheet in workbook.sheets
    }
    sheet = max(scores, key=lambda candidate: max(scores[candidate]))
    best_score = max(scores[sheet])
    tied = [other.name for other in scores if max(scores[other])[0] == best_score[0] > 0]
    if len(tied) > 1:
        raise InputError(
            f"{workbook.name}: the sheets {tied[0]!r} and {tied[1]!r} both look like the data. "
            "Hide the other one, or save the one to analyse as a file of its own."
        )
    notes = list(workbook.notes + workbook.cautions)
    if others := [other.name for other in scores if other is not sheet]:
        notes.append(f"Reading the sheet {sheet.name!r}, and not {format_list(others)}.")
    header_row = scores[sheet].index(best_score)
    if error := find_split_row(sheet, header_row, range(header_row + 1, len(sheet.cells))):
        raise InputError(f"{workbook.name}, {error}")
    cells = _read_body(workbook.name, sheet, header_row, notes)
    notes += describe_marks(sheet, cells.index - sheet.first_row_number, [])
    return HeadedTable(cells, sheet.separator, tuple(notes))


def read_header(cells: np.ndarray, row: int) -> tuple[list[str], int]:
    """The headings in `row`, joined with a row under or over it. Also the last header row."""
    header = list(cells[row])
    if row + 1 < len(cells) and _continues_header(header, following := list(cells[row + 1])):
        return _join_header_rows(header, following), row + 1
    return (_prefix_captions(header, _spread_right(cells[row - 1])) if row else header), row


def find_split_row(sheet: Sheet, header_row: int, rows: range | np.ndarray) -> str:
    """Describe the first of `rows` that a stray separator has made longer than the header."""
    if sheet.row_lengths is None:
        return ""
    width, indices = sheet.row_lengths[header_row], np.asarray(rows, int)
    lengths, is_filled = sheet.row_lengths[indices], sheet.cells[indices] != ""
    # Where only some rows end in a further comma, it may be a decimal comma that moved the rest.
    is_exact = sheet.separator == "," and ((lengths == width) & is_filled.any(axis=1)).any()
    is_split = (lengths > width) & is_filled[:, 0 if is_exact else width :].any(axis=1)
    if not is_split.any():
        return ""
    first = is_split.argmax()
    return (
        f"row {indices[first] + 1}: it has {lengths[first]} cells, and the header {width}. "
        f"Put quotes around cells that hold {sheet.separator!r}, and head every column."
    )


def describe_marks(sheet: Sheet, rows: Collection[int], columns: Collection[int]) -> list[str]:
    """Messages on those of the `rows` and `columns` read that are hidden or struck through."""
    messages = []
    for axis, indices, marks in (
        ("row", rows, sheet.marked_rows),
        ("column", columns, sheet.marked_columns),
    ):
        for mark, marked in marks.items():
            if numbers := [index + 1 for index in set(marked).intersection(indices)]:
                messages.append(
                    f"Sheet {sheet.name!r}: the {mark} {axis}{'s' * (len(numbers) > 1)} "
                    f"{format_numbers(numbers)} {'are' if len(numbers) > 1 else 'is'} read like "
                    "any other. Delete the values that are meant to be excluded."
                )
    return messages


def _score_header(row: np.ndarray, keys: Mapping[str, Collection[str]]) -> tuple[int, int]:
    """The count of roles and of filled cells; without any role, the count of words."""
    filled = [cell for cell in row if cell.lower() not in values.MISSING]
    words = [cell for cell in filled if not values.NUMBER.fullmatch(cell)]
    # A row with decimals is data, even if one of its cells says `case`.
    if any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in filled):
        return 0, len(words)
    row_keys = set(map(heading_key, filled))
    role_count = sum(not row_keys.isdisjoint(role_keys) for role_keys in keys.values())
    return role_count, len(filled if role_count else words)


def _read_body(name: str, sheet: Sheet, header_row: int, notes: list[str]) -> pd.DataFrame:
    is_filled = (sheet.cells != "").any(axis=1)
    rows = np.flatnonzero(is_filled)
    header, last = read_header(sheet.cells[rows], first := int(np.searchsorted(rows, header_row)))
    body = rows[last + 1 :]
    for repeated in sheet.cells[rows[first : last + 1]]:
        body = body[(sheet.cells[body] != repeated).any(axis=1)]
    while len(body) and _is_remark(sheet.cells[body[-1]]):
        notes.append(f"Row {body[-1] + sheet.first_row_number} is left out as a remark.")
        body = body[:-1]
    if not len(body):
        raise InputError(f"{name} has a header in row {header_row + 1}, but no data under it.")
    cells = sheet.labels[body]
    used = [index for index, heading in enumerate(header) if heading or cells[:, index].any()]
    headings = number_duplicates([header[index] or f"column {index + 1}" for index in used])
    return pd.DataFrame(cells[:, used], body + sheet.first_row_number, headings, dtype=str)


def _spread_right(row: Sequence[str] | np.ndarray) -> list[str]:
    """A cell that was merged across holds for the empty ones to its right."""
    return list(itertools.accumulate(row, lambda left, cell: cell or left))


def _is_unit(cell: str) -> bool:
    return units.word_key(cell) in {"", *units.KNOWN} or not units.split_heading(cell)[0]


def _continues_header(header: list[str], row: list[str]) -> bool:
    """Whether a row is the header's second: it holds units, or divides a heading in columns."""
    pairs = [(upper, cell) for upper, cell in zip(_spread_right(header), row, strict=True) if upper]
    if not pairs or row == header or not any(row):
        return False
    if all(_is_unit(cell) or cell == upper for upper, cell in pairs):
        return True
    part_counts = Counter(upper for upper, cell in pairs if cell)
    has_data = any(values.NUMBER.fullmatch(cell) for u, cell in pairs if part_counts[u] == 1)
    return pairs[0][1] in ("", pairs[0][0]) and not has_data and max(part_counts.values()) > 1


def _join_header_rows(header: list[str], row: list[str]) -> list[str]:
    uppers = _spread_right(header)
    part_counts = Counter(upper for upper, cell in zip(uppers, row, strict=True) if cell)

    def join_cells(heading: str, upper: str, cell: str) -> str:
        if cell == heading or not units.word_key(cell):
            return heading
        if part_counts[upper] == 1 and _is_unit(cell):
            return f"{units.split_heading(upper)[0]} ({cell.strip('()[]')})"
        return _prefix_caption(upper, cell)

    return list(map(join_cells, header, uppers, row, strict=True))


def _prefix_captions(header: list[str], captions: list[str]) -> list[str]:
    """Headings that repeat, such as `L` under `Left` and under `Right`, with their captions."""
    counts = Counter(filter(None, header))
    pairs = list(zip(captions, header, strict=True))
    divided = {caption for caption, heading in pairs if counts[heading] > 1}
    return [
        _prefix_caption(caption, heading)
        if len(divided) > 1 and (counts[heading] > 1 or (heading and parse_header(caption).site))
        else heading
        for caption, heading in pairs
    ]


def _prefix_caption(caption: str, heading: str) -> str:
    name, unit = units.split_heading(caption)
    return f"{name} {heading}{f' ({unit})' if unit else ''}".strip()


def _is_remark(row: np.ndarray) -> bool:
    return len(row) > 1 and not any(row[1:]) and bool(_REMARK.fullmatch(row[0]))

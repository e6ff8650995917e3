"""Step 1 of reading a table, for text files and DataFrames: a grid of text cells."""

import csv
import datetime
import io
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from bs4 import UnicodeDammit

from difftumor.errors import InputError
from difftumor.io.values import NUMBER

MAX_BYTES = 100 * 2**20  # of a file, and of a workbook once unpacked
MAX_ROWS = 1_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 20_000_000
SEPARATORS = "\t;|,"  # in order of precedence
_SAMPLE_LINE_COUNT = 200
# Pasting, joining files and old exports leave these.
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u202a\u202c\ufeff\x1a"))
# The names that pandas and R give to columns without a header.
_PLACEHOLDER = re.compile(r"Unnamed: \d+(?:_level_\d+)?|\.\.\.\d+")

# It would print a line of its own before the error for an empty or binary file.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


@dataclass(frozen=True, eq=False)
class Sheet:
    """A grid of text cells.

    Attributes:
        name: Empty for a text file or a DataFrame.
        cells: A merged range has its text in its first cell only.
        labels: `cells`, with the text of a merged range in each of its cells.
        separator: Of a text file; a tab otherwise.
        row_lengths: The number of fields in each row of a text file.
        first_row_number: The number that messages give to row 0.
        marked_rows: Row indices by their formatting, such as "hidden".
        marked_columns: The same for columns.
        is_cropped: Whether the user selected a range of it.
    """

    name: str
    cells: np.ndarray
    labels: np.ndarray
    separator: str = "\t"
    row_lengths: np.ndarray | None = None
    first_row_number: int = 1
    marked_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    marked_columns: Mapping[str, Sequence[int]] = field(default_factory=dict)
    is_cropped: bool = False


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """The content of a table or configuration file."""
    limit = limit or MAX_BYTES
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the file's name.") from error
    if len(content) > limit:
        raise InputError(f"{path} is over the limit of {limit >> 20} MB. Make it smaller.")
    return content


def decode_text(content: bytes, name: str) -> tuple[str, str]:
    """Decode UTF-8, UTF-16 or Windows-1252. Return the text and the encoding."""
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    if decoded.unicode_markup is None or "\0" in decoded.unicode_markup:
        raise InputError(f"{name} is not a text file. Save it as UTF-8.")
    return decoded.unicode_markup, decoded.original_encoding or "utf-8"


def parse_text(name: str, text: str) -> Sheet:
    """Split delimited text into cells."""
    check_size(name, rows=max(map(text.count, "\r\n")), cells=max(map(text.count, SEPARATORS)))
    lines = io.StringIO(text, newline="").readlines()
    sample = list(itertools.islice(filter(str.strip, lines), _SAMPLE_LINE_COUNT))
    separator = max(SEPARATORS, key=lambda candidate: _score_separator(sample, candidate))
    if _is_space_separated(name, sample):
        separator, lines = " ", [line.strip() for line in lines]
    rows = _split_lines(name, lines, separator)
    if separator != "," and _has_row_names(rows):
        rows[0].insert(0, "")
    _check_quotes(name, rows, separator)
    cells = build_grid(name, rows)
    return Sheet("", cells, cells, separator, np.array(list(map(len, rows))))


def convert_frame(name: str, frame: pd.DataFrame) -> Sheet:
    """A DataFrame as a file would hold it; a named index counts as columns."""
    check_size(name, *frame.shape, frame.size)
    frame = frame.reset_index() if any(frame.index.names) else frame
    header = [frame.columns.get_level_values(level) for level in range(frame.columns.nlevels)]
    rows = [*header, *frame.itertuples(index=False, name=None)]
    cells = build_grid(name, [list(map(format_cell, row)) for row in rows])
    return Sheet("", cells, cells, first_row_number=-len(header))  # as `iloc` counts rows


def build_grid(name: str, rows: Sequence[Sequence[str]]) -> np.ndarray:
    """Pad `rows` to one length, with single spaces between words and nothing invisible."""
    column_count = max(map(len, rows), default=0)
    check_size(name, len(rows), column_count, len(rows) * column_count)
    grid = np.full((len(rows), column_count), "", object)
    for index, row in enumerate(rows):
        if not "".join(row).isprintable():
            row = [cell.translate(_INVISIBLE) for cell in row]
        if not "".join(row).isascii():
            row = [unicodedata.normalize("NFC", cell) for cell in row]
        grid[index, : len(row)] = [" ".join(cell.split()) for cell in row]
    for row in grid[:2]:
        row[:] = ["" if _PLACEHOLDER.fullmatch(cell) else cell for cell in row]
    return grid


def check_size(name: str, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS or cells > MAX_CELLS:
        raise InputError(
            f"{name} is over the limit of {MAX_ROWS:,} rows, {MAX_COLUMNS:,} columns or "
            f"{MAX_CELLS:,} cells. Delete what is not needed, or split it."
        )


def format_cell(cell: Any) -> str:
    """A stored value as it would be typed."""
    if isinstance(cell, str):
        return cell
    if cell is None or pd.isna(cell) is True:
        return ""
    if isinstance(cell, datetime.date):
        return cell.isoformat().removesuffix("T00:00:00")
    if isinstance(cell, datetime.timedelta):
        return f"{format_cell(cell / datetime.timedelta(days=1))} d"
    text = str(cell).removesuffix(".0")
    # A fourth decimal keeps a stored 1.234 from ever being read as a typed thousand.
    return (
        text + "0" if isinstance(cell, float) and text[-4:-3] == "." and "e" not in text else text
    )


def format_column_letters(index: int) -> str:
    """A spreadsheet's name for the column with this index: A for 0, AA for 26."""
    prefix = format_column_letters(index // 26 - 1) if index >= 26 else ""
    return prefix + chr(ord("A") + index % 26)


def _score_separator(lines: Iterable[str], separator: str) -> int:
    """Count the fields that `separator` splits off whole, in lines that contain it."""
    score = 0
    for line in lines:
        fields = re.sub(r'"[^"]*"', "x", line).strip("\r\n").split(separator)
        if len(fields) > 1:
            score += sum(
                bool(NUMBER.fullmatch(text.strip())) or not any(map(text.__contains__, SEPARATORS))
                for text in fields
            )
    return score


def _is_space_separated(name: str, lines: list[str]) -> bool:
    """Whether no line has another separator, and spaces split all data lines alike."""
    if any(separator in line for line in lines for separator in SEPARATORS):
        return False
    lengths = [len(row) for row in _split_lines(name, [line.strip() for line in lines], " ")]
    return len(set(lengths[1:])) == 1 and lengths[1] - lengths[0] in (0, 1) and lengths[0] > 1


def _split_lines(name: str, lines: list[str], separator: str) -> list[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        return list(reader)
    except csv.Error as error:
        raise InputError(
            f"{name}, row {reader.line_num}: {error}. Look above it for an unclosed quote."
        ) from error


def _has_row_names(rows: list[list[str]]) -> bool:
    """Whether the header lacks the cell over unique row numbers, as R's write.table leaves it."""
    body = [row for row in rows[1:] if row]
    return (
        len(body) > 1
        and len(rows[0]) > 1
        and all(len(row) == len(rows[0]) + 1 and row[0].isdigit() and row[-1] for row in body)
        and len({row[0] for row in body}) == len(body)
    )


def _check_quotes(name: str, rows: list[list[str]], separator: str) -> None:
    """Reject a row that an unclosed quote has joined to the next."""
    lengths = Counter(len(row) for row in rows if len(row) > 1)
    separator_count = max(lengths, key=lambda n: (lengths[n], n), default=2) - 1
    for number, row in enumerate(rows, 1):
        if not "".join(row).isprintable():
            further_lines = (line for cell in row for line in cell.splitlines()[1:])
            if any(line.count(separator) >= separator_count for line in further_lines):
                raise InputError(
                    f'{name}, row {number}: a quote (") is not closed, so the next row becomes '
                    "part of a cell. Close the quote, or delete it."
                )

"""The grid that layouts are found in, and the blocks that they give."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from difftumor.io import headers, units, values
from difftumor.io.cells import Sheet, format_column_letters

# The kinds of cell. A MARKER stands in for a value: NA, dead, BLQ.
BLANK, NUMBER, MARKER, TEXT = range(4)
# The headings of the columns that say which block a value is from.
BLOCK, PANEL = "block", "panel"
CAGE = re.compile(r"(?i)cage|box")
REMARK = re.compile(r"(?i)[*#†`].*|(?:notes?|comments?|remarks?|source)\b.*")
_SIZE_UNIT = "|".join([*units.MM3, *units.MM, *units.GRAMS, r"[cm]m\^?[23²³]", "µl"])
_SIZE = re.compile(
    rf"(?i)(?:(?:['<>≤≥=+−-]* ?[\d.,][\d.,'’ ]*(?:e[+-]?\d+)?(?:{_SIZE_UNIT})? ?)(?:[x×*] ?|$))+"
)


class Bounds(NamedTuple):
    """The first and last row and column indices of a rectangle."""

    top: int
    left: int
    bottom: int
    right: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom + 1), slice(self.left, self.right + 1)

    def extend_to(self, other: Bounds) -> Bounds:
        """The smallest rectangle that holds both."""
        top, left = min(self.top, other.top), min(self.left, other.left)
        return Bounds(top, left, max(self.bottom, other.bottom), max(self.right, other.right))

    def format_range(self) -> str:
        left, right = map(format_column_letters, (self.left, self.right))
        return f"{left}{self.top + 1}:{right}{self.bottom + 1}"


@dataclass(frozen=True, eq=False)
class Grid:
    """A sheet or its transpose, with the kind of each cell."""

    sheet: Sheet
    cells: np.ndarray
    labels: np.ndarray
    kinds: np.ndarray
    is_transposed: bool = False

    @classmethod
    def from_sheet(cls, sheet: Sheet) -> Self:
        return cls(
            sheet, sheet.cells, sheet.labels, map_cells(sheet.cells, _classify_cell, np.int8)
        )

    def transpose(self) -> Self:
        flipped = {name: getattr(self, name).T for name in ("cells", "labels", "kinds")}
        return replace(self, **flipped, is_transposed=not self.is_transposed)

    def clear_cells(self, mask: np.ndarray) -> Self:
        cells, labels = (np.where(mask, "", grid) for grid in (self.cells, self.labels))
        return replace(self, cells=cells, labels=labels, kinds=np.where(mask, BLANK, self.kinds))

    def format_row(self, index: int) -> str:
        """What messages call a row of this grid: a row or a column of the sheet."""
        if self.is_transposed:
            return f"column {format_column_letters(index)}"
        return f"row {index + self.sheet.first_row_number}"

    def format_column(self, index: int) -> str:
        return self.transpose().format_row(index)

    def join_row(self, row: int, left: int, right: int) -> str:
        return " ".join(filter(None, self.cells[row, left : right + 1]))


@dataclass(frozen=True, eq=False)
class Block:
    """A rectangle of a sheet in long form: every array has one entry per value cell.

    Attributes:
        titles: The texts over it, from the farthest to the nearest.
        labels: The columns that describe a value, such as its subject and time, by heading.
        values: `text`, `measure`, `site` and `unit`; `row` and `time_row`, the row indices of the
            value and its time; `column_index`; and `column`, what messages call that.
        error: Why the block cannot be read; raised only if the block is needed.
        panel: The key of the figure panel that it belongs to.
    """

    sheet: Sheet
    bounds: Bounds
    titles: tuple[str, ...]
    labels: dict[str, np.ndarray]
    values: dict[str, np.ndarray]
    notes: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    error: str = ""
    panel: str = ""

    def __len__(self) -> int:
        return len(self.values["text"])

    def select_values(self, mask: np.ndarray) -> Self:
        labels, selected = (
            {name: column[mask] for name, column in columns.items()}
            for columns in (self.labels, self.values)
        )
        return replace(self, labels=labels, values=selected)

    def add_label(self, heading: str, text: str) -> Self:
        return replace(self, labels=self.labels | {heading: np.full(len(self), text, object)})


def map_cells(cells: np.ndarray, function: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
    """Apply `function` once to each distinct cell."""
    codes, distinct = pd.factorize(cells.ravel())
    return np.array(list(map(function, distinct)), dtype)[codes].reshape(cells.shape)


def parse_float(text: str) -> float:
    """A cell's number, as far as the layout needs it; NaN for any other text."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return np.nan


def fill_forward(texts: np.ndarray) -> np.ndarray:
    """Give each empty text the last one before it that is not empty."""
    return texts[np.maximum.accumulate(np.where(texts != "", np.arange(len(texts)), 0))]


def is_sparse(texts: np.ndarray) -> bool:
    """Whether a label is written once for the rows that follow it, and not in each of them."""
    is_blank = texts == ""
    is_repeated = (texts[1:] == texts[:-1]) & ~is_blank[1:]
    return bool(is_blank.any() and (is_blank.mean() >= 0.5 or not is_repeated.any()))


def collect_titles(grid: Grid, rows: Iterable[int], left: int, right: int) -> list[str]:
    """The texts of `rows`, which go upwards, as far as the data of another table. Nearest last."""
    titles = []
    for row in itertools.islice(rows, 100):
        kinds = grid.kinds[row, left : right + 1]
        if np.count_nonzero(kinds == NUMBER) > 1:
            break
        if kinds.any() and not REMARK.fullmatch(title := grid.join_row(row, left, right)):
            titles.append(title)
    return titles[::-1]


def find_sections(
    grid: Grid, rows: np.ndarray, has_value: np.ndarray, left: int, right: int, headed: set[int]
) -> dict[int, str]:
    """The rows among `rows` that hold a title for those under them, with that title.

    A row without values is no title if it looks like the row of an animal that was not measured,
    or if it holds a label that is written once for the rows under it.

    Args:
        has_value: For each of `rows`, whether it holds a number.
        headed: The columns whose heading names a role.
    """
    cells = grid.cells[rows, left : right + 1]
    kinds = grid.kinds[rows, left : right + 1]
    candidates = np.flatnonzero(~has_value & (kinds == TEXT).any(axis=1))
    if not len(candidates) or not has_value.any():
        return {}
    patterns = [set(map(_get_pattern, set(column))) for column in cells[has_value].T]
    value_indices, sections = np.flatnonzero(has_value), {}
    for index in candidates[candidates < value_indices[-1]]:
        following = cells[value_indices[np.searchsorted(value_indices, index)]]
        is_label = [
            _get_pattern(cells[index, column]) in patterns[column]
            or (not following[column] and (left + column in headed or len(patterns[column]) > 1))
            for column in np.flatnonzero(kinds[index] == TEXT)
        ]
        if not any(is_label) and not (kinds[index] == MARKER).any():
            sections[int(rows[index])] = grid.join_row(int(rows[index]), left, right)
    return sections


def split_sections(block: Block, sections: dict[int, str]) -> list[Block]:
    """Split `block` at the rows of its section titles. Remarks split nothing."""
    titled = {row: title for row, title in sections.items() if not REMARK.fullmatch(title)}
    if remarks := sorted(set(sections) - set(titled)):
        numbers = ", ".join(str(row + block.sheet.first_row_number) for row in remarks[:20])
        block = replace(block, notes=(*block.notes, f"Rows left out as remarks: {numbers}."))
    parts, titles, top = [], list(block.titles), block.bounds.top
    for start, stop in itertools.pairwise([-1, *titled, block.bounds.bottom + 1]):
        titles += [titled[start]] if start >= 0 else []
        mask = (start < block.values["row"]) & (block.values["row"] < stop)
        if mask.any():
            bounds = block.bounds._replace(top=top, bottom=stop - 1)
            parts.append(replace(block.select_values(mask), titles=tuple(titles), bounds=bounds))
            titles, top = [], stop
    return parts


def number_duplicates(headings: Sequence[str]) -> list[str]:
    """Make `headings` unique: the second `Day` becomes `Day [2]`."""
    counts: dict[str, int] = {}
    numbered = []
    for heading in headings:
        counts[heading] = counts.get(heading, 0) + 1
        numbered.append(heading if counts[heading] == 1 else f"{heading} [{counts[heading]}]")
    return numbered


def find_role_headings(headings: Iterable[str], role: str, selected: dict[str, str]) -> list[str]:
    """Those of `headings` that name `role`, from the best match to the worst."""
    matches = {heading: headers.match_role(heading, selected) for heading in headings}
    return sorted((h for h in matches if matches[h][0] == role), key=lambda h: matches[h][1])


def _get_pattern(text: str) -> str:
    return re.sub(r"\d+", "0", text.lower())


def _classify_cell(text: str) -> int:
    if not text:
        return BLANK
    if values.NUMBER.fullmatch(text) or text == values.UNCALCULATED:
        return NUMBER
    if text.lower() in values.MISSING or values.BELOW_LIMIT.fullmatch(text):
        return MARKER
    if len(text) < 40 and re.search(r"\d", text) and _SIZE.fullmatch(text):
        return NUMBER
    return MARKER if len(text) < 40 and values.NOT_MEASURED.fullmatch(text) else TEXT

"""How far a cross table extends around its times."""

import bisect
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from difftumor.io import headers
from difftumor.io.headers import match_role, parse_header
from difftumor.io.layout import blocks
from difftumor.io.layout.blocks import BLANK, MARKER, NUMBER, TEXT, Grid
from difftumor.io.layout.header_rows import find_split_row
from difftumor.io.layout.time_axes import TimeAxis

_MAX_HEADER_ROW_COUNT = 5
_MAX_GAP = 5


@dataclass
class Extent:
    """Where the parts of a cross table lie in its grid.

    Attributes:
        header_rows: The rows that label the columns, but for that of the times.
        rows: The body, with its empty rows.
        time_indices: For each column of values, the index of its time in the axis.
    """

    axis: TimeAxis
    header_rows: list[int]
    rows: np.ndarray
    time_indices: dict[int, int]
    label_columns: list[int]
    title_columns: list[int]
    left: int
    right: int


def find_extent(
    grid: Grid,
    axis: TimeAxis,
    header_axes: list[TimeAxis],
    beside: Extent | None,
    following: TimeAxis | None,
    selected: dict[str, str],
) -> Extent | None:
    first, last = axis.columns[0], axis.columns[-1]
    left_limit = beside.right + 1 if beside else 0
    has_neighbor = following is not None and following.row == axis.row
    right_limit = following.columns[0] if following and has_neighbor else grid.cells.shape[1]
    below = _find_rows_below(grid, axis, left_limit, selected)
    start = max([axis.row, *below]) + 1
    later = header_axes[bisect.bisect_left(header_axes, start, key=lambda other: other.row) :]
    stop = next(
        (min((a.row, *a.other_rows)) for a in later if a.overlaps(first, last)), len(grid.cells)
    )
    rows = _find_body(grid, axis, start, stop, left_limit, below)
    if not len(rows):
        return None
    time_indices = _spread_times(grid, axis, below, rows, right_limit)
    right = max(time_indices)
    above = _find_rows_above(grid, axis, right, left_limit, selected)
    top = min([axis.row, *above])
    labels, titles = _find_label_columns(grid, first, left_limit, top, rows, selected)
    left = min([first, *labels, *titles])
    if beside and not labels:
        labels = beside.label_columns
    trailing = []
    for column in range(right + 1, right_limit):
        heading = " ".join(filter(None, grid.cells[[axis.row, *below], column]))
        if not heading or (grid.is_transposed and not match_role(heading, selected)[0]):
            break
        trailing.append(column)
    if has_neighbor and right + len(trailing) + 1 == right_limit:
        trailing = []
    labels, right = [*labels, *trailing], right + len(trailing)
    return Extent(axis, above + below, rows, time_indices, labels, titles, left, right)


def _find_rows_below(
    grid: Grid, axis: TimeAxis, left_limit: int, selected: dict[str, str]
) -> list[int]:
    """The header rows under the times."""
    first, span, rows = axis.columns[0], slice(axis.columns[0], axis.columns[-1] + 1), []
    for row in range(axis.row + 1, min(axis.row + _MAX_HEADER_ROW_COUNT + 1, len(grid.cells))):
        kinds, cells = grid.kinds[row, span], grid.cells[row, span]
        left = [text for text in grid.cells[row, max(left_limit, first - 6) : first] if text]
        roles = {match_role(text, selected)[0] for text in left}
        texts = cells[kinds == TEXT]
        if (kinds == NUMBER).any() and not len(texts) > (kinds == NUMBER).sum():
            counts = Counter(filter(None, cells))
            is_replicates = "1" in counts and all(
                text.isdigit() and int(text) <= len(counts) for text in counts
            )
            is_repeating = len(counts) <= len(cells) / 2 and bool(left or cells[0] == "1")
            is_labelled = bool(left) and roles <= {"subject", "arm", "dose", "stratum"}
            is_header = (is_repeating and (is_labelled or (is_replicates and not left))) or (
                roles == {"subject"} and not re.search(r"\d", "".join(left))
            )
        elif len(texts):
            is_header = len(texts) > 1 or (grid.is_transposed and bool(left))
            is_header |= any(parse_header(texts[0])[1:4]) and not parse_header(texts[0]).remainder
        else:
            is_header = bool(roles - {""}) and not kinds.any() and "" not in roles
        if is_header or row in axis.other_rows:
            rows.append(row)
        elif kinds.any() or left:
            break
    return rows


def _find_body(
    grid: Grid, axis: TimeAxis, start: int, stop: int, left_limit: int, header_rows: list[int]
) -> np.ndarray:
    """The rows from `start` to the last with a value, ending before another table or panel."""
    first, last = axis.columns[0], axis.columns[-1]
    kinds = grid.kinds[start:stop, first : last + 1]
    has_number = (kinds == NUMBER).any(axis=1)
    left = max(left_limit, first - 6)
    # Numbers just outside the span, where the table had none, belong to another table.
    margins = [c for c in (first - 1, last + 1) if left <= c < grid.cells.shape[1]]
    has_margin = grid.kinds[start:stop, margins] == NUMBER
    end = 0
    for index in range(len(kinds)):
        if end and (index > end or not has_number[index]):
            text = grid.join_row(start + index, left, last)
            is_header = not has_number[index] and np.count_nonzero(kinds[index] == TEXT) > 1
            is_header &= index > end
            is_shifted = has_number[index] and (has_margin[index] > has_margin[:end].any(0)).any()
            is_shifted &= not headers.find_statistics(grid.cells[start + index, left:first])
            is_far = index > end + _MAX_GAP and not grid.is_transposed
            if headers.find_panel(text) or is_header or is_shifted or is_far:
                break
        has_texts = np.count_nonzero(kinds[index] == TEXT) > 1 and not grid.is_transposed
        has_markers = (kinds[index] == MARKER).any() or has_texts
        if has_number[index] or (has_markers and index == end > 0):
            end = index + 1
    # An animal without any value can end the table.
    while 0 < end < len(kinds) and not kinds[end].any() and first > left_limit:
        previous, text = grid.cells[start + end - 1 : start + end + 1, first - 1]
        if not text or re.sub(r"\d+", "", text) != re.sub(r"\d+", "", previous):
            break
        end += 1
    return np.arange(start, start + end)


def _spread_times(
    grid: Grid, axis: TimeAxis, below: list[int], rows: np.ndarray, right_limit: int
) -> dict[int, int]:
    """A time also holds for the columns to its right that divide it into measures or animals."""
    widths = np.diff(axis.columns)
    stops = [*axis.columns[1:], min(axis.columns[-1] + widths.max(), right_limit)]
    span = slice(axis.columns[0], stops[-1])
    has_label = dict(enumerate((grid.kinds[below, span] != BLANK).any(axis=0), span.start))
    has_value = dict(enumerate((grid.kinds[rows, span] == NUMBER).any(axis=0), span.start))
    followers = []
    for column, stop in zip(axis.columns, stops, strict=True):
        headed = np.flatnonzero(grid.kinds[axis.row, column + 1 : stop])
        followers.append(range(column + 1, column + 1 + headed[0] if len(headed) else stop))
    is_spread = np.mean([any(has_value[c] for c in columns[:2]) for columns in followers]) > 0.5
    indices = {}
    for index, (column, columns) in enumerate(zip(axis.columns, followers, strict=True)):
        own = [c for c in columns if has_label[c] or (is_spread and has_value[c])]
        last = max(own, default=column)
        indices |= dict.fromkeys([column, *(range(column, last + 1) if is_spread else own)], index)
    # A time that is centred over its columns starts where their labels start.
    shift, first = 0, axis.columns[0]
    if below and is_spread:
        labels = grid.cells[below[-1]]
        inner = set(labels[first + 1 : axis.columns[1]]) - {""}
        while shift < first and labels[first - shift - 1] in inner:
            shift += 1
    if shift:
        width = widths.min()
        return {
            column - shift + offset: index
            for index, column in enumerate(axis.columns)
            for offset in range(min(width, right_limit - column + shift))
        }
    return indices


def _find_rows_above(
    grid: Grid, axis: TimeAxis, right: int, left_limit: int, selected: dict[str, str]
) -> list[int]:
    """The header rows over the times: those with several labels, or one with a heading."""
    first, rows = axis.columns[0], []
    for row in range(axis.row - 1, max(axis.row - _MAX_HEADER_ROW_COUNT - 1, -1), -1):
        kinds = grid.kinds[row, first : right + 1]
        left = [text for text in grid.cells[row, max(left_limit, first - 6) : first] if text]
        has_role = any(match_role(text, selected)[0] for text in left[-1:])
        has_role &= grid.is_transposed and len(left) == 1
        if row in axis.other_rows or (kinds.any() and has_role):
            rows.append(row)
        elif (kinds == NUMBER).sum() > 1 or not (kinds.any() or left):
            break
        elif np.count_nonzero(kinds) > 1:
            rows.append(row)
    return rows[::-1]


def _find_label_columns(
    grid: Grid, first: int, left_limit: int, top: int, rows: np.ndarray, selected: dict[str, str]
) -> tuple[list[int], list[int]]:
    """The columns left of the values with a label for their rows, and those with a title only."""
    labels, titles, has_gap = [], [], False
    first_row = rows[(grid.kinds[rows, first:] == NUMBER).any(axis=1).argmax()]
    for column in range(first - 1, left_limit - 1, -1):
        kinds = grid.kinds[rows, column]
        headings = [text for text in grid.cells[top : rows[0], column] if text]
        has_role = any(match_role(text, selected)[0] for text in headings)
        if not kinds.any():
            has_title = grid.kinds[max(top - 2, 0) : rows[0], column].any()
            titles += [column] * bool(has_title)
            has_gap |= not has_title and bool(labels or first - column > 1)
            if grid.is_transposed and first - column > 2 * _MAX_HEADER_ROW_COUNT:
                break
            continue
        if grid.is_transposed and any(text.endswith(":") for text in grid.cells[rows, column]):
            titles.append(column)  # `Study:, 12, Operator:, AB`
            continue
        numbers = grid.cells[rows, column][kinds == NUMBER]
        is_data = len(numbers) > 1 and not has_role
        is_decimal = not all(map(str.isdigit, numbers))
        if is_data and (has_gap or (is_decimal and grid.is_transposed and bool(labels or titles))):
            break
        if has_gap and not has_role and not grid.kinds[rows[0] : first_row + 1, column].any():
            if np.count_nonzero(kinds) > 2:
                break
            titles.append(column)
        else:
            labels.append(column)
    return labels[::-1], titles[::-1]


def find_error(grid: Grid, extent: Extent) -> str:
    """Describe values that may be sizes but have no time, or a row that a separator has split."""
    axis, first, last = extent.axis, min(extent.time_indices), max(extent.time_indices)
    if grid.is_transposed:
        lengths = grid.sheet.row_lengths
        if lengths is not None and grid.sheet.separator == ",":
            header = max(extent.label_columns, key=lengths.__getitem__, default=first)
            body = lengths[first : last + 1]
            if body.max() > max(lengths[header], np.median(body)):
                return find_split_row(grid.sheet, header, range(first, last + 1))
    elif grid.sheet.separator == "," and (
        error := find_split_row(grid.sheet, axis.row, extent.rows)
    ):
        beyond = grid.kinds[extent.rows, min(extent.right + 1, grid.cells.shape[1] - 1)]
        if not extent.header_rows and (beyond == NUMBER).any():
            return error
    for column in range(max(first - 1, 0), min(last + 2, grid.cells.shape[1])):
        heading = grid.cells[axis.row, column]
        if column in extent.time_indices or not (grid.kinds[extent.rows, column] == NUMBER).any():
            continue
        if _has_unclear_day(grid, extent, column):
            name = grid.format_column(column) + f" ({heading!r})" * bool(heading)
            return (
                f"{name}: its day is unclear. "
                "Head it like 'Day 7' if it holds volumes, or delete it."
            )
    return ""


def _has_unclear_day(grid: Grid, extent: Extent, column: int) -> bool:
    """Whether the numbers in `column`, which is among or next to the times, look like sizes."""
    heading = grid.cells[extent.axis.row, column]
    header = parse_header(heading)
    if header.measure not in ("", "volume") or headers.find_statistics([heading]):
        return False
    columns = np.array(list(extent.time_indices))
    if columns[0] < column < columns[-1]:
        return not heading or bool(re.search(r"\d", header.remainder))
    neighbor = columns[0] if column < columns[0] else columns[-1]
    numbers = blocks.map_cells(
        grid.cells[np.ix_(extent.rows, [column, neighbor])], blocks.parse_float, float
    )
    numbers = numbers[(numbers > 0).all(axis=1)]
    if not len(numbers) or not 1 / 3 < np.median(numbers[:, 0] / numbers[:, 1]) < 3:
        return False
    if re.search(r"\d", header.remainder):
        is_timed = re.match(r"(?i)day|week|d?\d", heading) or (numbers[:, 0] % 1 != 0).any()
        return bool(is_timed) and not headers.find_panel(heading)
    if column > columns[-1] or (numbers[:, 0] == numbers[:, 1]).all():
        return False
    is_unheaded = not grid.cells[[extent.axis.row, *extent.header_rows], column].any()
    is_initial = re.match(r"(?i)initial|pre\b|start", heading) and extent.axis.numbers[0] > 0
    return bool(is_initial or (is_unheaded and (numbers[:, 0] % 1 != 0).mean() > 0.5))

"""Find the runs of times that head cross tables."""

import functools
import re
from dataclasses import dataclass, replace

import numpy as np

from difftumor.io import headers, units, values
from difftumor.io.headers import match_role, parse_header
from difftumor.io.layout import blocks
from difftumor.io.layout.blocks import BLANK, NUMBER, TEXT, Grid

# The evidence that a run of cells holds times.
UNCAPTIONED, HEADED, CAPTION_ABOVE, EXPLICIT = 1.0, 2.0, 2.5, 3.0
_PEEK_ROW_COUNT = 8
_MAX_FIRST_TIME = 60  # without a caption; a row of volumes rarely starts so low
_MAX_BARE_TIME = 20_000
_CLEAR_TIME = re.compile(
    rf"(?i)\d\D+\d|\d ?\(?[dh]\b|(?<![a-z])(?:{'|'.join(u for u in units.DAYS if len(u) > 1)}|time)"
)
_CAPTION_WORD = re.compile(r"(?i)(?<![a-z])(?:days|weeks|hours|months|dpi)(?![a-z])")


@dataclass(frozen=True)
class TimeAxis:
    """Times in one row of a grid.

    Attributes:
        caption: The text that says what the times are, such as `Weeks after injection`.
        is_header: Whether the row cannot be a data row of a table above it.
        other_rows: Adjacent rows with other numbers for the same columns, such as their dates.
    """

    row: int
    columns: tuple[int, ...]
    times: tuple[str, ...]
    evidence: float
    caption: str = ""
    is_header: bool = True
    other_rows: tuple[int, ...] = ()

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        return np.array(list(map(_get_number, self.times)))

    @property
    def disorder(self) -> float:
        """The fraction of steps that go back, other than to the first time."""
        return float(
            np.mean(~(np.diff(self.numbers) >= 0) & ~(self.numbers[1:] <= self.numbers[0]))
        )

    @property
    def is_whole(self) -> bool:
        return bool(np.mean(self.numbers % 0.5 == 0) > 0.7)

    @property
    def is_dated(self) -> bool:
        return bool(np.isnan(self.numbers[-1])) or self.is_serial

    @property
    def is_serial(self) -> bool:
        return bool(((self.numbers > _MAX_BARE_TIME) & (self.numbers < 80_000)).all())

    @property
    def is_count(self) -> bool:
        """Whether the times could number animals: they go up in steps of 1, and not from 0."""
        return bool(self.numbers[0] != 0 and np.mean(np.diff(self.numbers) == 1) >= 0.5)

    def overlaps(self, first: int, last: int) -> bool:
        return self.columns[0] <= last and first <= self.columns[-1]


def find_time_axes(grid: Grid, selected: dict[str, str]) -> list[TimeAxis]:
    """The runs of cells in the rows of `grid` that could be times, in reading order."""
    texts = np.where(grid.kinds == TEXT, grid.cells, "")
    explicit = blocks.map_cells(texts, _parse_time)
    times = np.where(grid.kinds == NUMBER, grid.cells, explicit)
    is_number = grid.kinds == NUMBER
    is_role = blocks.map_cells(texts, lambda text: bool(_get_role(text, selected)), bool)
    # A row of numbers under another one is data, unless it has headings or repeats an axis.
    is_candidate = (explicit != "").any(axis=1) | is_role.any(axis=1)
    is_candidate[1:] |= (is_number[1:] & ~is_number[:-1]).sum(axis=1) > 1
    is_candidate[0] = True
    axes: list[TimeAxis] = []
    latest: dict[int, TimeAxis] = {}  # by column
    for row in np.flatnonzero((times != "").sum(axis=1) > 1).tolist():
        is_adjacent = bool(axes) and axes[-1].row == row - 1
        repeats = any(times[row, axis.columns[0]] == axis.times[0] for axis in latest.values())
        if not (is_candidate[row] or is_adjacent or repeats):
            continue
        for columns in _split_runs(grid, times[row], is_role[row], row):
            axis = TimeAxis(row, tuple(columns), tuple(times[row, columns]), 0.0)
            beside = axes[-1] if axes and axes[-1].row == row else None
            above = latest.get(columns[0]) or latest.get(columns[-1])
            if rated := _rate_axis(grid, axis, above, beside, selected):
                axes.append(rated)
                latest |= dict.fromkeys(columns, rated if rated.is_header or not above else above)
    return _merge_adjacent(grid, axes)


def is_time_caption(text: str, selected: dict[str, str]) -> bool:
    """Whether `text` says that the numbers beside it are times."""
    if text in ("D", "T") and "time" not in selected:  # more often an arm or an animal
        return False
    if "time" in selected and re.fullmatch(r"\D*\d+", text):  # one day's column is no caption
        return False
    if any(match_role(part, selected)[0] == "time" for part in [text, *re.split(r"[/\\]", text)]):
        return True
    return bool(_CAPTION_WORD.search(text)) and not re.search(
        r"(?i)\d ?(?:d|w|h|mo)|age|surviv|death|to end|doubl", text
    )


def _get_role(text: str, selected: dict[str, str]) -> str:
    return "time" if text and is_time_caption(text, selected) else match_role(text, selected)[0]


def _parse_time(text: str) -> str:
    if not text or len(text) > 80:
        return ""
    return (
        parse_header(text).time or parse_header(text, "lwhv").time or parse_header(text, "lr").time
    )


@functools.lru_cache(maxsize=2**16)
def _get_number(time: str) -> float:
    """The number in a time; NaN for a date."""
    if time == "baseline":
        return 0.0
    match = re.fullmatch(
        r"[A-Za-z]*(?:(?<=[A-Za-z])-)? ?([-−+]?\d+(?:[.,]\d*)?(?:[eE].\d+)?)", time
    )
    is_number = match and not values.looks_like_date(time)
    return float(match[1].replace(",", ".").replace("−", "-")) if match and is_number else np.nan


def _split_runs(grid: Grid, times: np.ndarray, is_role: np.ndarray, row: int) -> list[list[int]]:
    """Split the columns with a time where another table starts."""
    runs: list[list[int]] = []
    for column in map(int, np.flatnonzero(times != "")):
        starts_run = not runs
        if runs:
            previous = runs[-1][-1]
            number, previous_number = _get_number(times[column]), _get_number(times[previous])
            gap = slice(previous + 1, column)
            if column > previous + 1:
                kinds = grid.kinds[row : row + _PEEK_ROW_COUNT, gap]
                restarts = number < previous_number or (
                    times[column] == times[runs[-1][0]] != times[previous]
                )
                has_labels = (kinds[0] == TEXT) | (
                    (kinds == TEXT).sum(0) > (kinds == NUMBER).sum(0)
                )
                has_blank = (kinds == BLANK).all(axis=0).any()
                starts_run = restarts or is_role[gap].any() or (has_blank and has_labels.any())
            # Beside bare numbers, `Day 0` is one of them, but a date or `T1` is a label.
            if grid.kinds[row, column] != grid.kinds[row, previous]:
                text = grid.cells[row, column if grid.kinds[row, column] == TEXT else previous]
                starts_run |= bool(np.isnan(number + previous_number)) or column > previous + 1
                starts_run |= not re.search(r"(?i)day|week|baseline|^d ?0$", text)
        if starts_run:
            runs.append([])
        runs[-1].append(column)
    return runs


def _rate_axis(
    grid: Grid,
    axis: TimeAxis,
    above: TimeAxis | None,
    beside: TimeAxis | None,
    selected: dict[str, str],
) -> TimeAxis | None:
    """Give `axis` its evidence and caption; None if its cells are no times.

    Args:
        above: The last axis in the same columns.
        beside: The last axis in the same row.
    """
    if len(set(axis.times)) < 2:
        return None
    columns = list(axis.columns)
    left = _list_left_texts(grid, axis.row, columns[0], beside)
    caption = next((text for text in left[::-1][:4] if is_time_caption(text, selected)), "")
    has_heading = grid.is_transposed and bool(left)
    caption_above = "" if has_heading else _find_caption_above(grid, axis, above, selected)
    axis = replace(axis, caption=caption or caption_above)
    explicit = grid.cells[axis.row, columns][grid.kinds[axis.row, columns] == TEXT]
    if len(explicit) > len(columns) / 2:
        is_dated_label = has_heading and axis.is_dated and not _is_title(left[-1])
        if caption or (_CLEAR_TIME.search(explicit[-1]) and not is_dated_label):
            return replace(axis, evidence=EXPLICIT)
        # `D1` and `T1` could name animals, and `Dec 1` a dose of decitabine.
        if has_heading and match_role(left[-1], selected)[0] and axis.numbers[0] != 0:
            return None
        return replace(axis, evidence=HEADED, is_header=not grid.is_transposed)
    if all(map(values.looks_like_date, axis.times)):
        return replace(axis, evidence=EXPLICIT)
    if np.nanmax(np.abs(axis.numbers), initial=0) > _MAX_BARE_TIME and not axis.is_serial:
        return None
    if (
        caption.endswith(":")
        and grid.is_transposed
        and grid.cells[axis.row, columns[0] - 1] != caption
    ):
        return None  # `Date:` in a line of metadata over the table
    if caption or len(explicit):
        is_ordered = axis.disorder <= 0.25 or (np.diff(axis.numbers) < 0).all()
        # In a row of data, a text such as `3 days a week` is an arm's name.
        is_heading = caption and match_role(caption, selected)[0] == "time"
        is_heading = is_heading and (
            axis.is_whole or not (axis.numbers[1:] > _MAX_FIRST_TIME).all()
        )
        is_ordered &= bool(is_heading or (axis.is_whole and (len(explicit) or _is_top(grid, axis))))
        if above and not axis.is_serial and not len(explicit):
            is_adjacent = above.row == axis.row - 1
            is_ordered &= above.columns[0] <= columns[0] or not is_adjacent
            is_ordered &= is_adjacent or _is_top(grid, axis) or axis.numbers[0] <= _MAX_FIRST_TIME
        return replace(axis, evidence=EXPLICIT) if is_ordered else None
    is_series = has_heading and not _is_top(grid, axis)  # whose values can equal the times
    for other in filter(None, (None if is_series else above, beside)):
        if other.is_header and _repeats_times(axis, other, is_beside=other is beside):
            return replace(axis, evidence=other.evidence, caption=axis.caption or other.caption)
    return _rate_bare_numbers(grid, axis, left, above, selected)


def _rate_bare_numbers(
    grid: Grid, axis: TimeAxis, left: list[str], above: TimeAxis | None, selected: dict[str, str]
) -> TimeAxis | None:
    """Rate numbers without a caption in their row, by the headings and cells around them."""
    row, numbers = axis.row, axis.numbers
    roles = {match_role(text, selected)[0] for text in left}
    is_increasing = axis.is_whole and axis.disorder == 0
    if above is not None and above.row == row - 1 and above.is_header:
        is_days = above.is_dated and above.columns == axis.columns and is_increasing
        is_days = is_days and all(roles) and (bool(left) or numbers[0] < 50)
        return replace(axis, evidence=EXPLICIT) if is_days else None
    if grid.is_transposed and roles - {""} and not (numbers[0] == 0 and numbers[1] > 1):
        return None  # the column holds what its heading names
    is_top = _is_top(grid, axis)
    if not left and row and not grid.is_transposed:
        upper = _list_left_texts(grid, row - 1, axis.columns[0], None)
        roles = {match_role(text, selected)[0] for text in upper} if is_top else roles
    is_headed = "subject" in roles and not re.search(r"\d", "".join(left[-2:]))
    if is_headed and (is_increasing or (is_top and (axis.is_whole or axis.disorder == 0))):
        return replace(axis, evidence=CAPTION_ABOVE if axis.caption else HEADED)
    if not is_top or axis.disorder > 0:
        return None
    if axis.caption and len(numbers) > 2:
        return replace(axis, evidence=CAPTION_ABOVE)
    if not is_increasing or numbers[0] > _MAX_FIRST_TIME:
        return None
    if roles - {""}:
        return replace(axis, evidence=HEADED, is_header=False)
    corner = grid.cells[row, axis.columns[0] - 1] if left else ""
    is_corner = corner in ("", "X", "x", "D", "T") or _is_title(corner)
    if not is_corner and not any(parse_header(corner)[:4]) and "(" not in corner:  # a name
        is_first = row == 0 or not grid.kinds[row - 1, list(axis.columns)].any()
        is_corner = is_first and len(numbers) > 3 and numbers[-1] < _MAX_FIRST_TIME * 4
        is_corner = is_corner and not axis.is_count and above is None
    if (np.diff(numbers) != 0).all() and len(numbers) > 2 and is_corner:
        is_header = above is None or (not left and above.row < row - 3)
        return replace(axis, evidence=UNCAPTIONED, is_header=is_header)
    return None


def _is_top(grid: Grid, axis: TimeAxis) -> bool:
    """Whether the cells over `axis` are mostly no numbers."""
    return axis.row == 0 or (grid.kinds[axis.row - 1, list(axis.columns)] == NUMBER).mean() < 0.5


def _is_title(text: str) -> bool:
    is_volume = parse_header(text).measure == "volume"
    return is_volume or bool(headers.find_panel(text)) or headers.has_control([text])


def _list_left_texts(grid: Grid, row: int, column: int, beside: TimeAxis | None) -> list[str]:
    """The cells left of `column`, as far as another axis or a number past an empty cell."""
    texts, has_gap = [], False
    for index in range(column - 1, max(beside.columns[-1] if beside else -1, column - 30), -1):
        if has_gap and grid.kinds[row, index] == NUMBER:
            break
        has_gap |= grid.kinds[row, index] == BLANK
        texts.append(grid.cells[row, index])
    return list(filter(None, reversed(texts)))


def _find_caption_above(
    grid: Grid, axis: TimeAxis, above: TimeAxis | None, selected: dict[str, str]
) -> str:
    span = slice(max(axis.columns[0] - 1, 0), axis.columns[-1] + 1)
    for row in range(axis.row - 1, max(axis.row - 3, -1), -1):
        if (above and above.row == row) or (grid.kinds[row, span] == NUMBER).any():
            break
        texts = list(filter(None, grid.cells[row, span]))
        if sum(bool(match_role(text, selected)[0]) for text in grid.cells[row, span][1:]) > 1:
            break  # each of these headings belongs to one column
        for text in texts:
            if is_time_caption(text, selected):
                return text
    return ""


def _repeats_times(axis: TimeAxis, other: TimeAxis, *, is_beside: bool) -> bool:
    count = min(len(axis.times), len(other.times), 3)
    if axis.times[:count] == other.times[:count]:
        return True
    is_increasing = (np.diff(axis.numbers) > 0).all() and (axis.numbers % 1 == 0).all()
    return bool(is_beside and is_increasing and axis.times[0] == other.times[0])


def _merge_adjacent(grid: Grid, axes: list[TimeAxis]) -> list[TimeAxis]:
    """Of axes for the same columns with no data between them, keep the most precise."""
    merged: list[TimeAxis] = []
    for axis in axes:
        first, last = axis.columns[0], axis.columns[-1]
        for index in range(len(merged) - 1, -1, -1):
            other = merged[index]
            if other.row < axis.row - 4:
                merged.append(axis)
                break
            start = max((other.row, *other.other_rows)) + 1
            between = grid.kinds[start : axis.row, first : last + 1]
            is_adjacent = start <= axis.row <= start + 1 and not (between == NUMBER).any()
            if is_adjacent and other.overlaps(first, last) and axis.is_header and other.is_header:
                pair = axis, other
                if axis.columns == other.columns and axis.is_dated != other.is_dated:
                    pair = [replace(a, evidence=EXPLICIT) if a.disorder == 0 else a for a in pair]
                worse, better = sorted(pair, key=_rank_precision)
                rows = (worse.row, *worse.other_rows, *better.other_rows)
                merged[index] = replace(better, other_rows=rows)
                break
        else:
            merged.append(axis)
    return sorted(merged, key=lambda axis: (axis.row, axis.columns))


def _rank_precision(axis: TimeAxis) -> tuple[bool | float, ...]:
    unit = units.time_unit(axis.times[-1]) or units.time_unit(axis.caption)
    return (
        axis.evidence >= CAPTION_ABOVE and (axis.is_dated or bool(unit) or not axis.is_count),
        len(set(axis.times)),
        not axis.is_dated,
        units.DAYS.get(unit or "") == 1,
        0 if axis.is_dated else -abs(axis.numbers[0]),
    )

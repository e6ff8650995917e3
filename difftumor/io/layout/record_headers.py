"""The header of a block with a row per measurement: its extent, and its columns of sizes."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from difftumor.io import headers
from difftumor.io.headers import SIDES, SIZES, Header, heading_key, match_role, parse_header
from difftumor.io.layout import blocks
from difftumor.io.layout.blocks import BLANK, NUMBER, Grid
from difftumor.io.layout.header_rows import read_header

_PEEK_ROW_COUNT = 200
# How a heading names a size, from the most to the least specific.
_EXACT, _QUALIFIED, _EXTENT, _GENERIC, _LETTER = range(5)
_GENERIC_KEY = re.compile(r"dv|y|obs|observations?|observed|values?|results?|measure(?:ment)?s?")
_NUMBERED_TUMOR = re.compile(r"(?:tumou?r|lesion|site|flank)([1-4])")
_NUMBERED_SIDE = re.compile(r"(?:tumou?r)?(?:d|diam(?:eter)?|dim(?:ension)?|axis)([12])(?:mm)?")
_NOT_A_SIZE = re.compile(
    r"(?i)init|base|final|start|end|enrol|random|dos|inj|max|min|pred|group|sample|blood|cage|litter"
    r"|effect|\d|spleen|liver|lung|unit"
)
_SUFFIX = re.compile(r"(.*?[^\W\d_]\)?)[ _.]*(\d+)((?: ?\(.*\))?)")


class Record(NamedTuple):
    """A header. `headings` and `measures` are by column index."""

    row: int
    first_data_row: int
    headings: dict[int, str]
    measures: dict[int, Header]
    error: str


def split_header(
    grid: Grid, row: int, selected: dict[str, str]
) -> list[tuple[dict[int, str], int]]:
    """The headings and the first data row of each of the tables side by side in `row`."""
    cells = grid.cells[row]
    fill_counts = (grid.kinds[row : row + _PEEK_ROW_COUNT] != BLANK).sum(axis=0)
    used = np.flatnonzero(fill_counts)
    keys = [
        heading_key(cell) if match_role(cell, selected)[0] in ("subject", "time", "arm") else ""
        for cell in cells
    ]
    segments: list[list[int]] = []
    for part in np.split(used, np.flatnonzero(np.diff(used) > 1) + 1):
        # Past an empty column, a table continues with new headings over as many rows.
        if not segments or not (
            not {keys[c] for c in part} & {keys[c] for c in segments[-1]} - {""}
            and fill_counts[part].max() >= 0.9 * fill_counts[segments[-1]].max()
        ):
            segments.append([])
        for column in part:
            if keys[column] and keys[column] in [keys[c] for c in segments[-1][:-1]]:
                segments.append([])
            segments[-1].append(int(column))
    tables = []
    top = max(row - 1, 0)
    for columns in segments:
        header, last_row = read_header(grid.cells[top : row + 2, columns], row - top)
        for headings in _split_numbered(dict(zip(columns, header, strict=True))):
            # `Mouse, Day, Volume, Day, Volume`: the columns before the first time are shared.
            if tables and not blocks.find_role_headings(headings.values(), "subject", selected):
                shared = _get_leading_labels(tables[0][0], selected)
                has_time = blocks.find_role_headings(headings.values(), "time", selected)
                headings = shared | headings if has_time else headings
            tables.append((headings, top + last_row + 1))
    return tables


def _get_leading_labels(headings: dict[int, str], selected: dict[str, str]) -> dict[int, str]:
    times = [c for c, heading in headings.items() if match_role(heading, selected)[0] == "time"]
    return {c: heading for c, heading in headings.items() if c < min(times, default=0)}


def _split_numbered(headings: dict[int, str]) -> list[dict[int, str]]:
    """Split `time0, volume0, time1, volume1` into one table per number."""
    parts = {c: match for c, heading in headings.items() if (match := _SUFFIX.fullmatch(heading))}
    stems = {column: match[1] + match[3] for column, match in parts.items()}
    times = {parts[c][2] for c in stems if headers.match_default_role(stems[c])[0] == "time"}
    sizes = zip(stems, headers.parse_headers(stems.values()), strict=True)
    if not times or times != {parts[c][2] for c, size in sizes if size.measure in SIZES}:
        return [headings]
    groups: dict[str, dict[int, str]] = {}
    for column, heading in headings.items():
        if column in parts or heading in stems.values():
            number = parts[column][2] if column in parts else ""
            groups.setdefault(number, {})[column] = stems.get(column, heading)
    grouped = {column for group in groups.values() for column in group}
    shared = {column: heading for column, heading in headings.items() if column not in grouped}
    return [shared | group for group in groups.values()]


def _rank_measures(
    headings: dict[int, str], selected: dict[str, str], has_time: bool
) -> dict[int, tuple[int, Header]]:
    """The columns that could hold a measure, each with the rank of its heading."""
    free = {
        column: heading
        for column, heading in headings.items()
        if match_role(heading, selected)[0] in ("", "tumor", *SIZES, "weight")
    }
    ranked = {}
    for (column, heading), header in zip(
        free.items(), headers.parse_headers(free.values()), strict=True
    ):
        key, (role, rank) = heading_key(heading), match_role(heading, selected)
        if rank < 0 and role != "tumor":
            ranked[column] = rank, Header(measure=role, unit=header.unit)
            continue
        if has_time and (match := _NUMBERED_SIDE.fullmatch(key)):
            rank, header = _QUALIFIED, Header(measure=SIDES[int(match[1]) - 1], unit=header.unit)
        elif has_time and header.measure in SIZES and header.time in ("1", "2", "3", "4"):
            rank, header = _QUALIFIED, header._replace(site=header.time)
        elif has_time and (match := _NUMBERED_TUMOR.fullmatch(key)):
            rank, header = _GENERIC, Header("", "volume", match[1], header.unit)
        elif header.time or header.measure == headers.OTHER or rank < 0:
            continue
        elif header.measure and not header.remainder:
            is_extent = header.measure == "volume" and re.search("(?i)area|surf|diam|sld", heading)
            rank = _EXTENT if is_extent else _EXACT
        elif header.measure in SIZES and not _NOT_A_SIZE.search(header.remainder):
            rank = _QUALIFIED
        elif _GENERIC_KEY.fullmatch(key) or (header.site and not header.remainder):
            rank, header = _GENERIC, header._replace(measure="volume")
        elif key in ("v", "tumor", "tumour"):
            rank, header = _LETTER, header._replace(measure="volume")
        else:
            continue
        if header.measure not in selected and not headers.find_statistics([heading]):
            ranked[column] = rank, header
    return ranked


def _name_time_column(grid: Grid, row: int, headings: dict[int, str]) -> dict[int, str] | None:
    """`headings`, with `time` for the one column without a role whose cells are like `Day 7`."""
    rows, columns = slice(row + 1, row + _PEEK_ROW_COUNT), []
    for column, heading in headings.items():
        texts = set(grid.cells[rows, column]) - {""}
        if len(texts) > 1 and not headers.match_default_role(heading)[0]:
            columns += [column] * all(re.match(r"(?i)(day|week)\W?_?\d+$", text) for text in texts)
    return headings | {columns[0]: "time"} if len(columns) == 1 else None


def match_record(
    grid: Grid, row: int, first_data_row: int, headings: dict[int, str], selected: dict[str, str]
) -> Record | None:
    roles = {match_role(heading, selected)[0] for heading in headings.values()}
    if not roles & {"subject", "time"}:
        return None
    if "time" not in {*roles, *selected} and (named := _name_time_column(grid, row, headings)):
        headings, roles = named, roles | {"time"}
    ranked = _rank_measures(headings, selected, "time" in roles)
    kinds = grid.kinds[first_data_row:]
    filled = {
        column: (rank, header)
        for column, (rank, header) in ranked.items()
        if rank < 0 or header.measure in SIDES[:2] or (kinds[:, column] == NUMBER).any()
    }
    # A column of sizes without any number gets its message in the next step.
    ranked = filled or {c: entry for c, entry in ranked.items() if entry[0] == _EXACT}
    best = {
        measure: min(rank for rank, header in ranked.values() if header.measure == measure)
        for measure in {header.measure for _, header in ranked.values()}
    }
    if not {"length", "width"} <= set(best):
        best = {measure: rank for measure, rank in best.items() if measure not in SIDES}
    elif best.get("volume", 0) >= (0 if max(best["length"], best["width"]) < 0 else _EXTENT):
        best.pop("volume", None)
    measures = {
        c: header for c, (rank, header) in ranked.items() if best.get(header.measure) == rank
    }
    slots = Counter((header.measure, header.site) for header in measures.values())
    tied = [column for column, header in measures.items() if slots[header.measure, header.site] > 1]
    if "subject" not in roles:
        # Otherwise the columns are animals, and this is a cross table.
        has_unheaded = any(not headings.get(column + 1, "-") for column in measures)
        has_numbered = any(header.site.isdigit() for header in measures.values())
        is_generic = best.get("volume", 0) >= _GENERIC and "arm" not in roles
        if tied or has_unheaded or has_numbered or is_generic:
            return None
    if "time" not in roles and (tied or min(best.values(), default=_GENERIC) >= _GENERIC):
        return None
    error = ""
    if tied:
        measure = measures[tied[0]].measure
        first, second, *_ = (headings[c] for c in tied if measures[c].measure == measure)
        error = (
            f"the columns {first!r} and {second!r} could both be the {measure}. "
            f"Choose one with --column {measure}=NAME."
        )
    day_count = sum(bool(parse_header(heading).time) for heading in headings.values())
    if not measures or (set(best) == {"weight"} and day_count > 1):
        return None
    if best.get("volume", 0) >= _GENERIC:  # a title may say what the values are
        measures = {
            column: header._replace(measure="") if header.measure == "volume" else header
            for column, header in measures.items()
        }
    return Record(row, first_data_row, headings, measures, error)

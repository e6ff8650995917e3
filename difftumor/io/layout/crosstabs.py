"""Cross tables: times along one side, animals along the other.

The code reads times in a row. A table with times in a column is read from the transposed grid.
"""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from difftumor.io import headers, units
from difftumor.io.headers import match_role, parse_header
from difftumor.io.layout import blocks, time_axes
from difftumor.io.layout.blocks import BLANK, NUMBER, Block, Bounds, Grid
from difftumor.io.layout.extents import Extent, find_error, find_extent
from difftumor.io.layout.levels import (
    PARTS,
    Side,
    assign_roles,
    build_level,
    find_unlabelled_means,
    interpret_side,
)
from difftumor.io.layout.time_axes import TimeAxis
from difftumor.io.messages import format_list, join_texts


def find_crosstab_blocks(grid: Grid, selected: dict[str, str]) -> list[Block]:
    """Find the cross tables in both orientations. Of two that overlap, the likelier is kept."""
    candidates: list[tuple[float, Bounds, list[Block]]] = []
    for oriented in (grid, grid.transpose()):
        axes = time_axes.find_time_axes(oriented, selected)
        header_axes = [axis for axis in axes if axis.is_header]
        covered = np.zeros(oriented.cells.shape, bool)
        previous = None
        for index, axis in enumerate(axes):
            if not axis.is_header and covered[axis.row, axis.columns[0]]:
                continue
            following = axes[index + 1] if index + 1 < len(axes) else None
            beside = previous if previous and previous.axis.row == axis.row else None
            extent = find_extent(oriented, axis, header_axes, beside, following, selected)
            if extent and (candidate := _read_crosstab(oriented, extent, selected)):
                candidates.append(candidate)
                covered[axis.row : extent.rows[-1] + 1, axis.columns[0] : extent.right + 1] = True
                previous = extent
    claimed, found = np.zeros(grid.cells.shape, bool), []
    for _, bounds, parts in sorted(candidates, key=lambda candidate: -candidate[0]):
        if not claimed[bounds.slices].any():
            claimed[bounds.slices] = True
            found += parts
    return found


def _read_crosstab(
    grid: Grid, extent: Extent, selected: dict[str, str]
) -> tuple[float, Bounds, list[Block]] | None:
    """The blocks of a cross table, its score, and the bounds of its values in the sheet."""
    axis, columns = extent.axis, np.array(list(extent.time_indices))
    rows, sections = extent.rows, {}
    has_value = (grid.kinds[np.ix_(rows, columns)] == NUMBER).any(axis=1)
    times, time_side, taken, notes = _read_time_side(grid, extent, columns, selected)
    # A heading in a header row belongs to the labels in that row, or else to those under it.
    header = grid.cells[sorted([axis.row, *extent.header_rows])]
    headings = {
        column: [text for text in header[:, column] if text and text not in taken]
        for column in extent.label_columns
    }
    if not grid.is_transposed:
        for column in [c for c, texts in headings.items() if not texts and axis.row]:
            above = grid.cells[axis.row - 1, column]
            headings[column] = [above] * bool(match_role(above, selected)[0])
        headed = {c for c in headings if any(match_role(t, selected)[0] for t in headings[c])}
        sections = blocks.find_sections(grid, rows, has_value, extent.left, columns[-1], headed)
    titles = _collect_titles(grid, extent)
    series, corner_titles = _read_series_side(grid, extent, headings, has_value, sections, selected)
    numbers = blocks.map_cells(grid.cells[np.ix_(rows, columns)], blocks.parse_float, float)
    series.is_summary |= find_unlabelled_means(series, numbers)
    slots = pd.Series(times + "|" + time_side.parts["measure"] + time_side.parts["site"])
    replicate_count = _count_replicates(slots, time_side)
    if not _is_crosstab(grid, series, time_side, slots):
        return None
    assign_roles(series, time_side, replicate_count)
    is_named = np.any(
        [has_value, *(lv.texts != "" for lv in series.levels if lv.role == "subject")], 0
    )
    is_kept = is_named & ~series.is_summary & ~np.isin(rows, list(sections))
    notes += _describe_omissions(grid, extent, series, time_side, has_value)
    block = _melt_crosstab(grid, extent, times, series, time_side, sections, is_kept, selected)
    cautions = []
    if axis.evidence == time_axes.UNCAPTIONED:
        cautions.append(
            f"The numbers {', '.join(axis.times[:3])}, … in {grid.format_row(axis.row)} have no "
            "heading, and are read as days."
        )
    block = replace(
        block,
        titles=(*titles, *time_side.titles, *corner_titles, *series.titles),
        notes=(*block.notes, *notes),
        cautions=tuple(cautions),
        error=find_error(grid, extent),
    )
    if not len(block):
        block = replace(
            block, error="it holds only means or other summaries. Give each animal's values."
        )
    core = Bounds(rows[0], columns[0], rows[-1], columns[-1])
    core = _transpose_bounds(core) if grid.is_transposed else core
    parts = blocks.split_sections(block, sections) if len(block) and sections else [block]
    return _score_crosstab(axis, numbers[has_value]), core, parts


def _collect_titles(grid: Grid, extent: Extent) -> list[str]:
    axis = extent.axis
    top = min([axis.row, *extent.header_rows])
    left = extent.left
    while left and not grid.kinds[top : extent.rows[-1] + 1, left - 1].any():
        left -= 1
    rows = [row for row in range(axis.row - 1, -1, -1)[:100] if row not in extent.header_rows]
    if not grid.is_transposed:
        own = [t for t in grid.cells[top : extent.rows[0]][:, extent.title_columns].ravel() if t]
        upper = blocks.collect_titles(grid, rows, left, extent.right)
        return upper + [text for text in own if text not in " ".join(upper)]
    span = slice(max(top - 2, 0), extent.rows[-1] + 1)
    upper = [" ".join(filter(None, grid.cells[span, column])) for column in extent.title_columns]
    # A title in the column left of the times, unless that belongs to another table.
    rows = [
        row for row in rows[:2] if np.count_nonzero(grid.kinds[row, left : extent.right + 1]) == 1
    ]
    beside = [grid.join_row(row, left, extent.right) for row in reversed(rows)]
    return upper + [text for text in beside if text not in " ".join(upper)]


def _read_series_side(
    grid: Grid,
    extent: Extent,
    headings: dict[int, list[str]],
    has_value: np.ndarray,
    sections: dict[int, str],
    selected: dict[str, str],
) -> tuple[Side, list[str]]:
    """The labels of the body's rows, and the texts over them that are titles, not headings."""
    rows, levels, titles = extent.rows, [], []
    is_section = np.isin(rows, list(sections))
    for column, texts in headings.items():
        labels = np.where(is_section, "", grid.labels[rows, column])
        texts = [
            text
            for text in texts
            if not time_axes.is_time_caption(text, selected) or "/" in text or "\\" in text
        ]
        corner = [
            text
            for text in texts
            if not match_role(text, selected)[0]
            and (
                headers.has_control([text])
                or headers.find_panel(text)
                or parse_header(text).measure
                or re.search(r"\d", text)
            )
            and column < extent.axis.columns[0]
            and (
                grid.is_transposed
                or not (grid.kinds[rows, column] == NUMBER).any()
                or not parse_header(text).measure
            )
        ]
        if corner and grid.is_transposed and not labels[: has_value.argmax() + 1].any():
            labels[0] = corner[-1]
        else:
            titles += corner
        texts = [text for text in texts if text not in corner]
        levels.append(build_level(texts, grid.format_column(column), labels, selected))
    is_gap = ~(grid.kinds[rows, extent.left : extent.right + 1] != BLANK).any(axis=1) | is_section
    side = interpret_side(levels, has_value, is_gap, [])
    # An unknown heading over the only labels, such as `Drug A` over its mice, names the block.
    if len(side.levels) == 1 and side.levels[0].has_heading and side.levels[0].role != "subject":
        titles += [side.levels[0].name] * side.levels[0].is_identifier
    return side, titles


def _read_time_side(
    grid: Grid, extent: Extent, columns: np.ndarray, selected: dict[str, str]
) -> tuple[np.ndarray, Side, set[str], list[str]]:
    """The time of each column of values, its other labels, their headings, and notes."""
    axis, indices = extent.axis, list(extent.time_indices.values())
    parsed = headers.parse_headers(grid.cells[axis.row, list(axis.columns)])
    axis_times = [header.time or time for header, time in zip(parsed, axis.times, strict=True)]
    times = np.array(axis_times, object)[indices]
    levels, notes = [], []
    for row in extent.header_rows:
        texts = grid.labels[row, columns]
        left = grid.cells[row, max(extent.left, columns[0] - 6) : columns[0]]
        if row in axis.other_rows and len(set(times)) == len(set(texts) - {""}):
            notes.append(f"Times are from {grid.format_row(axis.row)}, not {grid.format_row(row)}.")
        elif texts.any():
            # Across columns, a heading to the left belongs to the column of labels under it.
            is_own = grid.is_transposed or (grid.kinds[row, columns] == NUMBER).any()
            is_own &= not any(
                h.measure in headers.SIZES or h.site for h in headers.parse_headers(texts)
            )
            headings = list(filter(None, left))[-1:] if is_own else []
            levels.append(build_level(headings, grid.format_row(row), texts, selected))
    has_value = (grid.kinds[np.ix_(extent.rows, columns)] != BLANK).any(axis=0)
    initial = [parsed[index] for index in indices]
    side = interpret_side(levels, has_value, np.zeros(len(columns), bool), initial)
    # Labels that tell no two values of one time apart, such as phases, name no animal or arm.
    slots = (times + "|" + side.parts["measure"] + side.parts["site"])[~side.is_summary]
    for level in list(side.levels):
        if len(set(slots)) == len(slots) and not (level.role and len(set(level.filled)) == 1):
            side.levels.remove(level)
            notes.append(f"The labels in {level.name!r} are not used.")
    return times, side, {level.name for level in levels}, notes


def _count_replicates(slots: pd.Series, side: Side) -> int:
    """The usual number of columns that share a time, a measure, a site and any group label."""
    groups = [level.filled for level in side.levels if not level.is_identifier]
    keys = sum(groups, slots.to_numpy(object))[~side.is_summary]
    return int(np.median(list(Counter(keys).values()))) if len(keys) else 1


def _is_crosstab(grid: Grid, series: Side, time_side: Side, slots: pd.Series) -> bool:
    """Tell a cross table from a table of records whose column of sizes has an unknown heading."""
    if not grid.is_transposed:
        return True
    for level in time_side.levels:
        if level.role == "subject" and len(set(level.filled)) > 0.75 * len(level.filled):
            return False  # each row is an animal, and the times are dates of its own
    if series.is_summary.any() or series.parts["measure"].any():
        return True
    labels = [text for level in series.levels for text in level.texts if text]
    if headers.has_control(labels) or len(series.levels) > 1:
        return True
    if any(level.role == "subject" for level in time_side.levels):
        return False
    if not series.levels:
        return len(series.is_summary) > 1 or any(re.search(r"\d", t) for t in series.titles)
    is_numbered = np.mean([bool(re.search(r"\d", text)) for text in labels]) > 0.7
    return bool(
        is_numbered or slots.is_unique or not series.levels[0].is_identifier or len(labels) > 3
    )


def _melt_crosstab(
    grid: Grid,
    extent: Extent,
    times: np.ndarray,
    series: Side,
    time_side: Side,
    sections: dict[int, str],
    is_kept: np.ndarray,
    selected: dict[str, str],
) -> Block:
    """The values of a cross table in long form, each with the labels of its row and column."""
    axis, all_columns = extent.axis, np.array(list(extent.time_indices))
    series_index, time_index = np.indices((len(extent.rows), len(all_columns))).reshape(2, -1)
    rows, columns = extent.rows[series_index], all_columns[time_index]
    values = {"text": grid.cells[rows, columns]}
    for part in PARTS:
        outer, inner = time_side.parts[part][time_index], series.parts[part][series_index]
        is_inner = (inner != "") & ((outer == "") | (outer == "volume") | (part != "measure"))
        values[part] = np.where(is_inner, inner, outer)
    indexed = [(level, time_index) for level in time_side.levels]
    indexed += [(level, series_index) for level in series.levels]
    names = blocks.number_duplicates([level.name for level, _ in indexed])
    labels = {
        name: level.filled[index] for name, (level, index) in zip(names, indexed, strict=True)
    }
    is_used = ~series.is_summary[series_index] & ~time_side.is_summary[time_index]
    notes = []
    if not any(level.role == "subject" for level, _ in indexed):
        # Positions are counted anew for each label, so that a second block with a label that
        # was already used conflicts with the first and does not add animals.
        keys = [times[time_index], values["measure"], values["site"], is_used]
        keys.append(np.searchsorted(list(sections), rows))
        for level, index in indexed:
            if level.role in ("arm", "stratum", "dose") or not level.has_heading:
                is_once = (level.texts == "").any() and index is series_index
                changes = np.r_[0, np.cumsum(level.filled[1:] != level.filled[:-1])]
                keys.append((changes if is_once else level.filled)[index])
        is_counted = (is_kept | grid.is_transposed)[series_index]
        positions = pd.Series(is_counted.astype(int)).groupby(keys).cumsum().to_numpy()
        if positions.max() > 1 or not series.titles:
            labels["subject"] = positions.astype(str).astype(object)
            notes.append("The animals have no names, and are numbered by their position.")
    unit = units.time_unit(axis.caption)
    heading = "date" if axis.is_dated else f"time ({unit})" if unit else "time"
    labels[selected.get("time", heading)] = times[time_index]
    if grid.is_transposed:
        values |= {"row": columns, "time_row": columns, "column_index": rows}
        names = [grid.format_row(row).removeprefix("column ") for row in extent.rows]
        values["column"] = np.array(names, object)[series_index]
    else:
        values |= {"row": rows, "time_row": np.full(len(rows), axis.row), "column_index": columns}
        names = [
            grid.cells[axis.row, c] or grid.format_column(c).removeprefix("column ")
            for c in all_columns
        ]
        values["column"] = np.array(names, object)[time_index]
    top = min([axis.row, *extent.header_rows])
    left = min([all_columns[0], *(c for c in extent.label_columns if c >= extent.left)])
    bounds = Bounds(top, left, extent.rows[-1], extent.right)
    bounds = _transpose_bounds(bounds) if grid.is_transposed else bounds
    block = Block(grid.sheet, bounds, (), labels, values, tuple(notes))
    return block.select_values(is_used & is_kept[series_index])


def _describe_omissions(
    grid: Grid, extent: Extent, series: Side, time_side: Side, has_value: np.ndarray
) -> list[str]:
    columns = np.array(list(extent.time_indices))
    summaries = [grid.format_row(row) for row in extent.rows[series.is_summary & has_value]]
    summaries += [grid.format_column(column) for column in columns[time_side.is_summary]]
    unused = [
        grid.cells[extent.axis.row, column]
        for column in range(columns[0], columns[-1])
        if column not in extent.time_indices and grid.cells[extent.axis.row, column]
    ]
    notes = []
    if summaries:
        listed = join_texts(summaries, 40)
        notes.append(f"Left out as summaries or derived values: {listed}.")
    return notes + [f"Left out, because they name no time: {format_list(unused)}."] * bool(unused)


def _score_crosstab(axis: TimeAxis, numbers: np.ndarray) -> float:
    """The evidence for the axis, plus how steadily the series change along it."""
    signs = np.sign(np.diff(numbers, axis=1))
    counts = np.isfinite(signs).sum(axis=1)
    trend = np.mean(np.abs(np.nansum(signs, axis=1)) / (counts + 1)) if len(numbers) else 0
    return axis.evidence + float(trend) - 0.4 * axis.is_count + 0.3 * (axis.times[0] == "0")


def _transpose_bounds(bounds: Bounds) -> Bounds:
    return Bounds(bounds.left, bounds.top, bounds.right, bounds.bottom)

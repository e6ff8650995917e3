"""Select the blocks of a workbook, and join them into one long table."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io import headers, units, values
from difftumor.io.cells import Sheet
from difftumor.io.headers import OTHER, SIZES, heading_key
from difftumor.io.layout.assignments import add_assigned_arms
from difftumor.io.layout.blocks import NUMBER, Block, Bounds, Grid, find_role_headings, parse_float
from difftumor.io.layout.crosstabs import find_crosstab_blocks
from difftumor.io.layout.header_rows import describe_marks
from difftumor.io.layout.records import find_record_blocks
from difftumor.io.layout.titles import add_title_labels, apply_title_measures, get_labels
from difftumor.io.messages import format_list, join_texts
from difftumor.io.workbooks import Workbook

_RANGE_HINT = "Select one with --sheet, as in --sheet {!r}."


@dataclass(frozen=True)
class Layout:
    """One row per value cell, in `labels` and `values` as `Block` describes them.

    In `values`, `row` and `time_row` are the numbers that messages give.
    """

    labels: pd.DataFrame
    values: pd.DataFrame
    separator: str
    notes: tuple[str, ...]
    cautions: tuple[str, ...]


class NoSizesError(InputError):
    """No block of a workbook holds sizes. The message lists what its blocks do hold."""


def find_layout(workbook: Workbook, selected: dict[str, str], *, join_sheets: bool) -> Layout:
    """Find the sizes and body weights in `workbook`.

    Args:
        selected: The user's choice of heading for some roles.
        join_sheets: Whether the user has selected all of the workbook's sheets.
    """
    notes, cautions = list(workbook.notes), list(workbook.cautions)
    found = {sheet: _find_blocks(sheet, selected) for sheet in workbook.sheets}
    usable = {sheet: _select_blocks(own, selected) for sheet, (_, own) in found.items()}
    sheets = _select_sheets(workbook.name, usable, selected, join_sheets)
    if not sheets:
        summaries = [b for _, own in found.values() for b in own if not len(b)]
        if summaries:
            raise InputError(
                f"{_name_sheet(workbook.name, summaries[0].sheet)}: {summaries[0].error}"
            )
        titles = [
            t for _, own in found.values() for b in own for t in (b.sheet.name, *b.titles) if t
        ]
        raise NoSizesError(f"Its tables are titled {format_list(titles, 5)}." * bool(titles))
    size_blocks = [block for sheet in sheets for block in usable[sheet] if _has_sizes(block)]
    _check_blocks(workbook.name, size_blocks)
    # The weights of another sheet cannot be assigned if that sheet could be another study's.
    is_sole_study = not any(_has_sizes(b) for s in usable if s not in sheets for b in usable[s])
    weight_blocks = [
        block
        for sheet in (usable if is_sole_study else sheets)
        for block in usable[sheet]
        if not _has_sizes(block)
        and not block.error
        and _is_dated(block, selected) == _is_dated(size_blocks[0], selected)
    ]
    used = [*size_blocks, *weight_blocks]
    for sheet, (grid, own) in found.items():
        if any(block.sheet is sheet for block in used):
            _describe_sheet(grid, own, [b for b in used if b.sheet is sheet], notes, cautions)
    if others := [sheet.name for sheet in found if all(b.sheet is not sheet for b in used)]:
        read = format_list(block.sheet.name for block in used)
        notes.append(f"Reading the sheet {read}, and not {format_list(others)}.")
    if weight_blocks:
        ranges = [f"{b.sheet.name}!".lstrip("!") + b.bounds.format_range() for b in weight_blocks]
        notes.append(f"Read as body weights: {join_texts(ranges)}.")
    for block in used:
        prefix = f"Sheet {block.sheet.name!r}: " * (block.sheet is not used[0].sheet)
        notes += [prefix + note for note in block.notes if note not in notes]
        cautions += block.cautions
    labelled = add_title_labels(size_blocks, selected, notes)
    if not any(len(get_labels(block, "arm", selected)) for block in labelled):
        labelled = add_assigned_arms(
            labelled, [grid for grid, _ in found.values()], selected, notes
        )
    labelled = [*labelled, *add_title_labels(weight_blocks, selected, [])]
    labels, cells = _concatenate_blocks(labelled, len(size_blocks), selected)
    messages = (tuple(dict.fromkeys(texts)) for texts in (notes, cautions))
    return Layout(labels, cells, sheets[0].separator, *messages)


def _find_blocks(sheet: Sheet, selected: dict[str, str]) -> tuple[Grid, list[Block]]:
    grid = Grid.from_sheet(sheet)
    records = find_record_blocks(grid, selected)
    remaining = grid.clear_cells(_mask_blocks(grid, records))
    crosstabs = find_crosstab_blocks(remaining, selected) if remaining.kinds.any() else []
    found = sorted([*records, *crosstabs], key=lambda block: block.bounds)
    return grid, apply_title_measures(found, selected)


def _mask_blocks(grid: Grid, found: list[Block]) -> np.ndarray:
    mask = np.zeros(grid.cells.shape, bool)
    for block in found:
        mask[block.bounds.slices] = True
    return mask


def _has_sizes(block: Block) -> bool:
    return not set(block.values["measure"]).isdisjoint(("", *SIZES))


def _is_dated(block: Block, selected: dict[str, str]) -> bool:
    heading = find_role_headings(block.labels, "time", selected)[0]
    return "date" in heading.lower() or values.looks_like_date(max(block.labels[heading], key=len))


def _select_blocks(found: list[Block], selected: dict[str, str]) -> list[Block]:
    """The blocks of one sheet that hold single animals' sizes or weights."""
    found = [b for b in found if len(b) and not (b.values["measure"] == OTHER).all()]
    absolute = [block for block in found if not _is_normalized(block, selected)]
    found = absolute if any(map(_has_sizes, absolute)) else found
    names = [_get_series_names(block, selected) for block in found]
    arms = {
        units.word_key(text)
        for block, own in zip(found, names, strict=True)
        for text in {*get_labels(block, "arm", selected), *block.titles}
        if text not in own
    }
    found = [
        block
        for block, own in zip(found, names, strict=True)
        if not (len(own) > 1 and set(map(units.word_key, own)) <= arms)
        and not (headers.has_control(own) and headers.find_statistics(block.titles[-2:]))
    ]
    if any(_has_sizes(block) and block.values["measure"].all() for block in found):
        return [block for block in found if block.values["measure"].all() or not block.titles]
    return found


def _is_normalized(block: Block, selected: dict[str, str]) -> bool:
    """Whether all of a block's series start at 1, or all at 100, without a unit."""
    times = get_labels(block, "time", selected)
    initial = list(map(parse_float, block.values["text"][times == times[0]]))
    is_uniform = set(initial) in ({1}, {100}) and not block.values["unit"].any()
    return len(initial) > 2 and is_uniform and not block.values["measure"].all()


def _get_series_names(block: Block, selected: dict[str, str]) -> set[str]:
    """The names of a block's series if each could be a whole arm; else nothing."""
    arms, subjects = (get_labels(block, role, selected) for role in ("arm", "subject"))
    if len(arms) and len(subjects):
        return set(arms) if len(set(zip(arms, subjects, strict=True))) == len(set(arms)) else set()
    names = set(arms) or set(subjects)
    stems = Counter(re.sub(r"[\W_]*\d+$", "", name) for name in names)
    return set() if any(stems[stem] > 1 for stem in stems if headers.has_control([stem])) else names


def _select_sheets(
    name: str, usable: dict[Sheet, list[Block]], selected: dict[str, str], join_sheets: bool
) -> list[Sheet]:
    sheets = [sheet for sheet, own in usable.items() if any(map(_has_sizes, own))]
    if len(sheets) < 2 or join_sheets:
        return sheets
    names = [sheet.name for sheet in sheets]
    own_blocks = [block for sheet in sheets for block in usable[sheet]]
    has_arms = any(len(set(get_labels(block, "arm", selected))) > 1 for block in own_blocks)
    is_per_arm = not has_arms and sum(headers.has_control([name]) for name in names) == 1
    is_per_time = all(len(set(get_labels(block, "time", selected))) == 1 for block in own_blocks)
    measures = [{m for block in usable[s] for m in set(block.values["measure"])} for s in sheets]
    is_per_measure = all(len(own) == 1 for own in measures) and len(
        set.union(*measures) - {""}
    ) == len(sheets)
    if is_per_arm or is_per_time or is_per_measure:
        return sheets
    raise InputError(
        f"{name}: the sheets {format_list(names, 40)} all look like the data. Select one with "
        "--sheet NAME, or several with --sheet A,B."
    )


def _name_sheet(name: str, sheet: Sheet) -> str:
    return f"{name}, sheet {sheet.name!r}" if sheet.name else name


def _check_blocks(name: str, size_blocks: list[Block]) -> None:
    for block in size_blocks:
        if block.error:
            separator = ", " if re.match("row|column ", block.error) else ": "
            raise InputError(_name_sheet(name, block.sheet) + separator + block.error)
    untitled = [block for block in size_blocks if not block.values["measure"].all()]
    if len({(block.panel, block.sheet) for block in untitled}) > len({b.sheet for b in untitled}):
        ranges: dict[str, Bounds] = {}
        for block in untitled:
            first = ranges.get(block.panel, block.bounds)
            ranges[block.panel] = first.extend_to(block.bounds)
        listed = ", ".join(
            f"{panel or 'untitled'} ({own.format_range()})" for panel, own in ranges.items()
        )
        sheet = untitled[0].sheet
        example = f"{sheet.name}!" * bool(sheet.name) + next(iter(ranges.values())).format_range()
        raise InputError(
            f"{_name_sheet(name, sheet)}: no title says which of the panels {listed} holds tumor "
            f"volumes. {_RANGE_HINT.format(example)}"
        )


def _describe_sheet(
    grid: Grid, found: list[Block], used: list[Block], notes: list[str], cautions: list[str]
) -> None:
    """Name the cells of a sheet that are left out, and those that are hidden but read."""
    sheet, used_bounds = grid.sheet, {block.bounds for block in used}
    prefix = f"Sheet {sheet.name!r}: " * bool(sheet.name)
    for block in found:
        if block.bounds not in used_bounds:
            title = f" ({block.titles[-1][:60]!r})" if block.titles else ""
            is_unknown = len(block) and not block.values["measure"].all() and block.titles
            is_unknown = is_unknown and not headers.find_statistics(block.titles)
            reason = "no title calls it volumes" if is_unknown else "it holds no animal's sizes"
            (cautions if is_unknown else notes).append(
                f"{prefix}The block {block.bounds.format_range()}{title} is left out: {reason}."
            )
    titles = "\n".join({title for block in found for title in block.titles})
    is_left_out = (grid.kinds != 0) & ~_mask_blocks(grid, found)
    regions: dict[bool, list[str]] = {False: [], True: []}
    for bounds in _find_regions(is_left_out):
        mask = is_left_out[bounds.slices]
        if not all(text in titles for text in grid.cells[bounds.slices][mask]):
            number_count = np.count_nonzero(grid.kinds[bounds.slices][mask] == NUMBER)
            regions[bool(number_count > 2)].append(bounds.format_range())
    for has_numbers, ranges in regions.items():
        if ranges:
            (cautions if has_numbers else notes).append(
                f"{prefix}The {'numbers' if has_numbers else 'cells'} in "
                f"{join_texts(ranges)} belong to no table of sizes, and are left out."
            )
    rows, columns = (
        {index for block in used for index in set(block.values[key])}
        for key in ("row", "column_index")
    )
    cautions += describe_marks(sheet, rows, columns)


def _find_regions(mask: np.ndarray) -> list[Bounds]:
    if not mask.any():
        return []
    from scipy import ndimage  # slow to import

    labelled = np.zeros(mask.shape, np.int32)
    ndimage.label(mask, np.ones((3, 3)), labelled)
    return [
        Bounds(rows.start, columns.start, rows.stop - 1, columns.stop - 1)
        for rows, columns in ndimage.find_objects(labelled)
    ]


def _concatenate_blocks(
    used: list[Block], size_count: int, selected: dict[str, str]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Join blocks, with each role under the heading that it has in the first block with it."""
    canonical: dict[str, str] = {}
    spellings: dict[str, str] = {}
    tables = []
    for block in used:
        labels = {
            spellings.setdefault(heading_key(h) + units.split_heading(h)[1] or h, h): t
            for h, t in block.labels.items()
        }
        labels = labels if len(labels) == len(block.labels) else dict(block.labels)
        for role in ("subject", "arm", "time", "tumor"):
            for heading in find_role_headings(labels, role, selected)[:1]:
                if (target := canonical.setdefault(role, heading)) not in labels:
                    labels[target] = labels.pop(heading)
                    unit = units.time_unit(heading) or "day"
                    if role == "time" and unit != (units.time_unit(target) or "day"):
                        labels[target] = np.array(
                            [
                                t + f" {unit}" * bool(values.NUMBER.fullmatch(t))
                                for t in labels[target]
                            ],
                            object,
                        )
        tables.append(labels)
    headings = dict.fromkeys(heading for labels in tables[:size_count] for heading in labels)
    labels = {
        heading: np.concatenate(
            [
                own.get(heading, np.full(len(b), "", object))
                for own, b in zip(tables, used, strict=True)
            ]
        )
        for heading in headings
    }
    has_sheets = len({block.sheet for block in used[:size_count]}) > 1
    located = [
        _locate_values(block, has_sheets or block.sheet is not used[0].sheet) for block in used
    ]
    cells = {
        key: np.concatenate([block.values[key] for block in located]) for key in used[0].values
    }
    return pd.DataFrame(labels, dtype=str), pd.DataFrame(cells)


def _locate_values(block: Block, names_sheet: bool) -> Block:
    located = {key: block.values[key] + block.sheet.first_row_number for key in ("row", "time_row")}
    if names_sheet:
        located["column"] = f"{block.sheet.name}!" + block.values["column"]
    return replace(block, values=block.values | located)

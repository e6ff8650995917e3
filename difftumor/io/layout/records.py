"""Blocks with a row per measurement under a header."""

from dataclasses import replace

import numpy as np

from difftumor.io import headers
from difftumor.io.cells import format_column_letters
from difftumor.io.headers import SIZES, Header, heading_key, match_role, parse_header
from difftumor.io.layout import blocks
from difftumor.io.layout.blocks import BLANK, MARKER, NUMBER, TEXT, Block, Bounds, Grid
from difftumor.io.layout.header_rows import find_split_row
from difftumor.io.layout.record_headers import Record, match_record, split_header
from difftumor.io.messages import format_list


def find_record_blocks(grid: Grid, selected: dict[str, str]) -> list[Block]:
    """Find the blocks under headers that name a size, and a time or else a subject."""
    texts = np.where(grid.kinds == TEXT, grid.cells, "")
    roles = blocks.map_cells(texts, lambda text: match_role(text, selected)[0])
    is_key = (roles == "subject") | (roles == "time")
    records = [
        record
        for row in np.flatnonzero(is_key.any(axis=1) & ((texts != "").sum(axis=1) > 1)).tolist()
        for headings, first_data_row in split_header(grid, row, selected)
        if (record := match_record(grid, row, first_data_row, headings, selected))
    ]
    next_rows = np.full(grid.cells.shape[1], len(grid.cells))
    found: list[Block] = []
    for record in reversed(records):
        own = [column for column in record.headings if column in record.measures]
        found = _read_record(grid, record, next_rows[own].min(), is_key, selected) + found
        next_rows[own] = record.row
    # Without a time column, the titles must give several times.
    times = {_find_time(block) for block in found if not _has_time(block, selected)} - {""}
    return [
        block if _has_time(block, selected) else block.add_label("time", _find_time(block))
        for block in found
        if _has_time(block, selected) or (_find_time(block) and _is_one_of_many(block, times))
    ]


def _has_time(block: Block, selected: dict[str, str]) -> bool:
    return bool(blocks.find_role_headings(block.labels, "time", selected))


def _find_time(block: Block) -> str:
    titles = reversed([block.sheet.name, *block.titles])
    return next(filter(None, map(headers.find_title_time, titles)), "")


def _is_one_of_many(block: Block, times: set[str]) -> bool:
    return len(times) > 1 or bool(headers.find_title_time(block.sheet.name))


def _find_data_rows(
    grid: Grid, record: Record, stop: int, is_key: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a record that are not empty, and whether each holds a measurement."""
    columns, start = list(record.headings), record.first_data_row
    kinds, cells = grid.kinds[start:stop, columns], grid.cells[start:stop, columns]
    sizes = grid.kinds[start:stop, list(record.measures)]
    fill_counts = (kinds != BLANK).sum(axis=1)
    has_value = np.isin(sizes, (NUMBER, MARKER)).any(axis=1) | (
        (fill_counts > 1) & ((kinds == NUMBER).any(axis=1) | (sizes == TEXT).any(axis=1))
    )
    end, previous = len(kinds), None
    for index in np.flatnonzero(fill_counts):
        if previous is not None and index > previous + 1:
            is_new_key = is_key[start + index, columns] & (cells[index] != cells[previous])
            is_header = (sizes[index] == TEXT).any() and not (kinds[index] == NUMBER).any()
            is_header &= fill_counts[index] > 1
            if is_new_key.any() or is_header or headers.find_panel(" ".join(cells[index])):
                end = index
                break
        if has_value[index]:
            previous = index
        elif previous is not None and headers.find_panel(" ".join(cells[index])):
            end = index
            break
    end = max(np.flatnonzero(has_value[:end]), default=-1) + 1
    indices = np.flatnonzero(fill_counts[:end])
    return start + indices, has_value[indices]


def _read_record(
    grid: Grid, record: Record, stop: int, is_key: np.ndarray, selected: dict[str, str]
) -> list[Block]:
    rows, has_value = _find_data_rows(grid, record, stop, is_key)
    if not len(rows):
        return []
    left, right = min(record.headings), max(record.headings)
    headed = {c for c, heading in record.headings.items() if match_role(heading, selected)[0]}
    sections = blocks.find_sections(grid, rows, has_value, left, right, headed)
    rows = rows[~np.isin(rows, list(sections))]
    columns = [
        column
        for column, heading in record.headings.items()
        if column not in record.measures and (heading or grid.cells[rows, column].any())
    ]
    names = [record.headings[c] or f"column {format_column_letters(c)}" for c in columns]
    labels = dict(
        zip(blocks.number_duplicates(names), grid.labels[rows][:, columns].T, strict=True)
    )
    notes = _fill_sparse_labels(labels, selected)
    for heading in blocks.find_role_headings(labels, "time", selected):
        labels[heading] = blocks.map_cells(labels[heading], _normalize_time)
    values = {
        "text": grid.cells[rows][:, list(record.measures)].ravel("F"),
        "row": np.tile(rows, len(record.measures)),
        "column_index": np.repeat(list(record.measures), len(rows)),
        "column": np.array([record.headings[c] for c in record.measures], object).repeat(len(rows)),
    }
    values["time_row"] = values["row"]
    for part in ("measure", "site", "unit"):
        texts = [getattr(header, part) for header in record.measures.values()]
        values[part] = np.array(texts, object).repeat(len(rows))
    labels = {name: np.tile(column, len(record.measures)) for name, column in labels.items()}
    block = Block(
        grid.sheet,
        Bounds(record.row, left, rows[-1], right),
        tuple(blocks.collect_titles(grid, range(record.row - 1, -1, -1), left, right)),
        labels,
        values,
        tuple(notes),
        error=record.error or find_split_row(grid.sheet, record.row, rows),
    )
    return blocks.split_sections(_apply_measure_column(block, selected), sections)


def _normalize_time(text: str) -> str:
    """`T7` and `Day 7 post-dose` as a time; any other text as it is."""
    if not text[:1].isalpha() and "(" not in text:
        return text
    header = parse_header(text)
    return header.time if header.time and header.measure != headers.OTHER else text


def _fill_sparse_labels(labels: dict[str, np.ndarray], selected: dict[str, str]) -> list[str]:
    """Fill the labels that are written only in the first of their rows. Return a note."""
    filled = []
    for role in ("subject", "time", "arm", "stratum", "dose", ""):
        matches = blocks.find_role_headings(labels, role, selected)
        for heading in matches if role else filter(blocks.CAGE.search, matches):
            texts = labels[heading]
            if not texts[0] or (texts == "").mean() < 1 / 3 or not blocks.is_sparse(texts):
                continue
            if role in ("subject", "time") or not _is_stated_per_subject(labels, texts, selected):
                is_arm_filled = blocks.find_role_headings(filled, "arm", selected)
                if role != "dose" or is_arm_filled:
                    labels[heading] = blocks.fill_forward(texts)
                    filled.append(heading)
    return [f"Empty cells under {format_list(filled)} take the label above them."] * bool(filled)


def _is_stated_per_subject(
    labels: dict[str, np.ndarray], texts: np.ndarray, selected: dict[str, str]
) -> bool:
    """Whether each subject has exactly one of `texts`, in any of its rows."""
    for heading in blocks.find_role_headings(labels, "subject", selected)[:1]:
        pairs = {pair for pair in zip(labels[heading], texts, strict=True) if pair[1]}
        return len(pairs) == len(dict(pairs)) == len(set(labels[heading]))
    return False


def _apply_measure_column(block: Block, selected: dict[str, str]) -> Block:
    """Take each value's measure and unit from its row, where columns state them."""
    if len(set(block.values["column_index"][block.values["measure"] != "weight"])) != 1:
        return block
    labels, values, notes = dict(block.labels), dict(block.values), block.notes
    is_value = values["measure"] != "weight"
    for heading, texts in block.labels.items():
        if heading_key(heading) in ("unit", "units"):
            values["unit"] = np.where(is_value & (texts != ""), labels.pop(heading), values["unit"])
            continue
        distinct = list(dict.fromkeys(texts[is_value & (values["text"] != "")]))
        if match_role(heading, selected)[0] or not 0 < len(distinct) <= 20:
            continue
        parsed = dict(zip(distinct, headers.parse_headers(distinct), strict=True))
        exact = {t: h for t, h in parsed.items() if h.measure and not (h.remainder or h.time)}
        is_remark = (texts[is_value] == "").mean() > 0.25
        if is_remark or not any(header.measure in SIZES for header in exact.values()):
            continue
        default = Header(measure=headers.OTHER)
        for part in ("measure", "site", "unit"):
            stated = np.array([getattr(exact.get(text, default), part) for text in texts], object)
            values[part] = np.where(is_value & (stated != ""), stated, values[part])
        if others := [t for t in distinct if exact.get(t, default).measure == headers.OTHER]:
            notes += (f"Rows left out, because {heading!r} is {format_list(others)}.",)
        del labels[heading]
    block = replace(block, labels=labels, values=values, notes=notes)
    return block.select_values(values["measure"] != headers.OTHER)

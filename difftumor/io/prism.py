"""The data tables of a GraphPad Prism file (pzfx), laid out as Prism exports them."""

import itertools
import re
from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from difftumor.io.cells import Sheet, build_grid


def parse_tables(name: str, content: bytes) -> list[Sheet]:
    """One sheet per table. An excluded value ends in `*`."""
    sheets, title_counts = [], Counter()
    for table in ElementTree.fromstring(content):
        if table.tag.endswith("Table"):
            title = _get_text(table.find("{*}Title")) or "Table"
            title_counts[title] += 1
            title += f" ({title_counts[title]})" * (title_counts[title] > 1)
            rows = list(itertools.zip_longest(*_list_columns(table), fillvalue=""))
            grid = build_grid(name, rows)
            sheets.append(Sheet(title, grid, grid, first_row_number=-1))  # as Prism counts rows
    return sheets


def _list_columns(table: Element) -> list[list[str]]:
    """Each subcolumn as its column's title, its own title and its values."""
    columns = []
    # The XColumn of dates and elapsed times counts in a unit that the file does not state.
    x_tag = "XAdvancedColumn" if table.get("XFormat") in ("date", "time") else "XColumn"
    for tag, default_title in (("RowTitlesColumn", ""), (x_tag, "Time")):
        for column in table.findall("{*}" + tag):
            if any(values := _list_values(column.find("{*}Subcolumn"))):
                title = _get_text(column.find("{*}Title"))
                columns.append([default_title if title in ("", "X") else title, "", *values])
    label_count = len(columns)
    has_replicates = table.get("YFormat", "replicates") in ("replicates", "text")
    subtitles = list(map(_list_values, table.findall("{*}SubColumnTitles/{*}Subcolumn")))
    is_shared = table.find("{*}SubColumnTitles[@OwnSet='1']") is None
    for column_index, column in enumerate(table.findall("{*}YColumn")):
        title = _get_text(column.find("{*}Title")) or f"Data Set {column_index + 1}"
        for index, subcolumn in enumerate(column.findall("{*}Subcolumn")):
            titles = subtitles[index] if index < len(subtitles) else []
            subtitle = "".join(titles[0 if is_shared else column_index :][:1])
            if not has_replicates:
                subtitle = "SD" if index else "Mean"
            columns.append([title, subtitle, *_list_values(subcolumn)])
    # Subcolumn titles name the animals only if every subcolumn with values has one.
    if not all(column[1] for column in columns[label_count:] if any(column[2:])):
        columns = [[title, "", *values] for title, _, *values in columns]
    return columns


def _list_values(subcolumn: Element | None) -> list[str]:
    cells = [] if subcolumn is None else subcolumn.findall("{*}d")
    texts = [re.sub(r"(?<=\d)[.,]$", "", _get_text(cell)) for cell in cells]
    return [
        text + "*" * (bool(text) and cell.get("Excluded") == "1")
        for cell, text in zip(cells, texts, strict=True)
    ]


def _get_text(element: Element | None) -> str:
    return "" if element is None else "".join(element.itertext()).strip()

"""Step 1 of reading a table: any supported file as sheets of text cells."""

import functools
import hashlib
import io
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io import cells, prism, units
from difftumor.io.cells import Sheet
from difftumor.io.messages import format_list
from difftumor.io.values import UNCALCULATED

type TableSource = str | os.PathLike[str] | pd.DataFrame
# By name: whether the sheet is visible, and a function that loads it.
type SheetLoaders = dict[str, tuple[bool, Callable[[], Sheet]]]

_RANGE = re.compile(r"(?i)(?:(.*)!)?([A-Z]{1,3}[1-9]\d*:[A-Z]{1,3}[1-9]\d*)")
# In read-only mode, which bounds its memory, openpyxl reports none of these.
_MERGED = re.compile(rb'mergeCell ref="([A-Z]+\d+:[A-Z]+\d+)"')
_HIDDEN = re.compile(rb'<(?:\w+:)?(row|col) ([^>]*hidden="(?:1|true)"[^>]*)>')
_FORMULA = re.compile(
    rb'<c r="([A-Z]+\d+)"([^>]*)>\s*<f(?: [^>]*)?(?:/>|>[^<]*</f>)\s*(<v ?/>|<v>[^<]*</v>)?'
)


@dataclass(frozen=True)
class Workbook:
    """The selected sheets of a file, none of them empty.

    Attributes:
        name: What messages call the file.
        digest: The SHA-256 of its content.
    """

    name: str
    digest: str
    sheets: tuple[Sheet, ...]
    notes: tuple[str, ...]
    cautions: tuple[str, ...]


def read_workbook(source: TableSource, label: str, sheet: str | int | None = None) -> Workbook:
    """Read text, xlsx, xls, xlsb, ods, pzfx or a DataFrame. The content decides the format.

    Args:
        label: What messages call a DataFrame.
        sheet: A sheet's name or number, or several with commas between; optionally followed by a
            range, as in `Fig 2!A3:M20`. By default all visible sheets.
    """
    notes: list[str] = []
    cautions: list[str] = []
    if isinstance(source, pd.DataFrame):
        name, content = f"the {label}", source.to_csv().encode()
        loaders: SheetLoaders = {"": (True, lambda: cells.convert_frame(name, source))}
    else:
        name, content = str(source), cells.read_bytes(Path(source))
        loaders = _open_file(name, content, notes, cautions)
    selected, cell_range = _select_sheets(name, loaders, sheet)
    if others := [title for title in loaders if title not in selected]:
        reason = "they are hidden" if sheet is None else "--sheet selects another"
        notes.append(f"Sheets left out, because {reason}: {format_list(others)}.")
    sheets = [_crop_sheet(loaders[title][1](), cell_range) for title in selected]
    sheets = [loaded for loaded in sheets if loaded.cells.astype(bool).any()]
    if not sheets:
        raise InputError(f"{name} is empty. It needs a header row, and data under it.")
    digest = hashlib.sha256(content).hexdigest()
    return Workbook(name, digest, tuple(sheets), tuple(notes), tuple(cautions))


def _open_file(name: str, content: bytes, notes: list[str], cautions: list[str]) -> SheetLoaders:
    if content.startswith(b"PK\3\4"):
        with _reject_damage(name):
            archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(part.file_size for part in archive.infolist()) > cells.MAX_BYTES:
            raise InputError(f"{name} unpacks to over {cells.MAX_BYTES >> 20} MB. Save it as CSV.")
        if "xl/workbook.xml" in archive.namelist():
            return _open_xlsx(name, content, archive)
    if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return _open_with_calamine(name, content)
    if b"<GraphPadPrismFile" in content[:1000]:
        with _reject_damage(name):
            tables = prism.parse_tables(name, content)
        return {table.name: (True, lambda table=table: table) for table in tables}
    text, encoding = cells.decode_text(content, name)
    if not encoding.startswith("utf") and (match := re.search(r"[^\0-\x7f]+", text)):
        (cautions if re.search(r"[^\0-\x7f]{3}", text) else notes).append(
            f"The encoding is not UTF-8, and is taken as {encoding}. If {match[0][:20]!r} is "
            "garbled, save the file as UTF-8."
        )
    return {"": (True, lambda: cells.parse_text(name, text))}


def _select_sheets(
    name: str, loaders: SheetLoaders, selection: str | int | None
) -> tuple[list[str], str | None]:
    """The names of the selected sheets, and the selected range."""
    requested, cell_range = "" if selection is None else str(selection), None
    if requested not in loaders and (match := _RANGE.fullmatch(requested)):
        requested, cell_range = (match[1] or "").strip("'"), match[2].upper()
    if not requested:
        return [title for title, (is_visible, _) in loaders.items() if is_visible], cell_range
    titles = {str(number): title for number, title in enumerate(loaders, 1)}
    titles |= {title.strip().casefold(): title for title in loaders}
    for parts in ([requested], requested.split(",")):
        keys = [part.strip().casefold() for part in parts]
        if all(key in titles for key in keys):
            return list(dict.fromkeys(titles[key] for key in keys)), cell_range
    available = "Omit --sheet" if "" in loaders else f"Use one of: {format_list(loaders, 40)}"
    raise InputError(f"{name} has no sheet {requested!r}. {available}.")


def _parse_range(text: str) -> tuple[slice, slice]:
    from openpyxl.utils import range_boundaries  # slow to import

    left, top, right, bottom = (bound or 1 for bound in range_boundaries(text))
    return slice(top - 1, bottom), slice(left - 1, right)


def _crop_sheet(sheet: Sheet, cell_range: str | None) -> Sheet:
    """Clear the cells outside `cell_range`, so that the others keep their coordinates."""
    if cell_range is None:
        return sheet
    inside = np.zeros(sheet.cells.shape, bool)
    inside[_parse_range(cell_range)] = True
    cropped, labels = (np.where(inside, grid, "") for grid in (sheet.cells, sheet.labels))
    return replace(sheet, cells=cropped, labels=labels, row_lengths=None, is_cropped=True)


def _build_sheet(
    name: str, title: str, rows: Sequence[Sequence[str]], merged: Iterable[tuple[slice, slice]]
) -> Sheet:
    grid = cells.build_grid(name, rows)
    labels = grid.copy()
    for merged_range in merged:
        if grid[merged_range].size:
            labels[merged_range] = grid[merged_range][0, 0]
    return Sheet(title, grid, labels)


def _open_with_calamine(name: str, content: bytes) -> SheetLoaders:
    from python_calamine import (
        CalamineWorkbook,
        MergedCellsNotSupported,
        SheetTypeEnum,
        SheetVisibleEnum,
    )

    def load_sheet(title: str) -> Sheet:
        with _reject_damage(name):
            sheet = book.get_sheet_by_name(title)
            last_row, last_column = sheet.end or (0, 0)
            cells.check_size(name, last_row, last_column, last_row * last_column)
            rows = [list(map(cells.format_cell, row)) for row in sheet.to_python(False)]
            merged = []
            with suppress(MergedCellsNotSupported):  # in ods and xlsb
                merged = [
                    (slice(top, bottom + 1), slice(left, right + 1))
                    for (top, left), (bottom, right) in sheet.merged_cell_ranges or []
                ]
        return _build_sheet(name, title, rows, merged)

    with _reject_damage(name):
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    return {
        sheet.name: (
            sheet.visible == SheetVisibleEnum.Visible,
            functools.partial(load_sheet, sheet.name),
        )
        for sheet in book.sheets_metadata
        if sheet.typ == SheetTypeEnum.WorkSheet
    }


def _open_xlsx(name: str, content: bytes, archive: zipfile.ZipFile) -> SheetLoaders:
    import openpyxl  # slow to import

    with _reject_damage(name):
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    return {
        sheet.title: (
            sheet.sheet_state == "visible",
            functools.partial(_load_xlsx_sheet, name, sheet, archive),
        )
        for sheet in book.worksheets
    }


def _load_xlsx_sheet(name: str, worksheet: Any, archive: zipfile.ZipFile) -> Sheet:
    from openpyxl.utils.escape import unescape

    rows: list[list[str]] = []
    struck_rows: dict[int, None] = {}
    styles: dict[int, tuple[str, bool]] = {}
    with _reject_damage(name):
        xml = archive.read(worksheet._worksheet_path)
        cells.check_size(name, rows=xml.count(b"</row>"))
        uncalculated = _find_uncalculated(xml, archive.read("xl/workbook.xml"))
        worksheet.reset_dimensions()  # the stated ones can be wrong, and include empty cells
        for index, stored in enumerate(worksheet.iter_rows()):
            row: list[str] = []
            for cell in stored:
                if uncalculated and getattr(cell, "coordinate", None) in uncalculated:
                    text = UNCALCULATED
                elif (value := cell.value) is None:
                    continue
                else:
                    if cell._style_id not in styles:
                        is_struck = bool(cell.font and cell.font.strike)
                        styles[cell._style_id] = _get_unit_template(cell.number_format), is_struck
                    template, is_struck = styles[cell._style_id]
                    text = unescape(value) if isinstance(value, str) else cells.format_cell(value)
                    text = template.format(text) if isinstance(value, int | float) else text
                    struck_rows |= {index: None} if is_struck else {}
                row += [""] * (cell.column - 1 - len(row)) + [text]
            if row:
                cells.check_size(name, index + 1, len(row), (index + 1) * len(row))
                rows += [[]] * (index - len(rows)) + [row]
        merged = [_parse_range(text.decode()) for text in _MERGED.findall(xml)]
        hidden: dict[bytes, list[int]] = {b"row": [], b"col": []}
        for tag, attributes in _HIDDEN.findall(xml):
            bounds = list(map(int, re.findall(rb'\b(?:r|min|max)="(\d+)"', attributes)))
            hidden[tag] += range(min(bounds, default=1) - 1, max(bounds, default=0))
    return replace(
        _build_sheet(name, worksheet.title, rows, merged),
        marked_rows={"hidden": hidden[b"row"], "struck through": list(struck_rows)},
        marked_columns={"hidden": hidden[b"col"]},
    )


def _find_uncalculated(sheet_xml: bytes, workbook_xml: bytes) -> set[str]:
    """The coordinates of formulas without a stored result."""
    formulas = _FORMULA.findall(sheet_xml) if b"<f" in sheet_xml else []
    # XlsxWriter stores 0 for every formula, and asks for a calculation on loading.
    has_placeholders = re.search(rb'fullCalcOnLoad="(?:1|true)"', workbook_xml) and all(
        result == b"<v>0</v>" for *_, result in formulas
    )
    return {
        coordinate.decode()
        for coordinate, attributes, result in formulas
        if has_placeholders
        or not result
        or (result in (b"<v/>", b"<v />", b"<v></v>") and b't="str"' not in attributes)
    }


def _get_unit_template(number_format: str | None) -> str:
    """A template that adds the unit which a number format such as `"Week "0` displays."""
    parts = re.fullmatch(r"([^0#]*)[0#][0#.,]*([^0#]*)", (number_format or "").split(";")[0])
    before, after = (re.sub(r'["\\]|[_*].', "", text) for text in parts.groups()) if parts else "  "
    if units.word_key(before) in units.DAYS:
        return units.word_key(before) + " {}"
    return "{} " + units.word_key(after) if units.word_key(after) in units.KNOWN else "{}"


@contextmanager
def _reject_damage(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises errors of many kinds
        raise InputError(
            f"{name} is no readable xlsx, xls, ods or pzfx file. Save it as one of these without "
            "a password, or as CSV."
        ) from error

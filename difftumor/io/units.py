"""Units as people write them, in headings and beside numbers."""

import re
import unicodedata
from collections.abc import Mapping

import pandas as pd

type Sizes = Mapping[str, float]

_BRACKETS = re.compile(r"\s*[(\[（]([^()\[\]]*)[)\]）]\s*$")
_AFTER = re.compile(r"^(?P<number>[^A-Za-z]*\d(?:[eE][+-]?\d+)?) ?(?P<unit>[^\W\d].*)$")
_BEFORE = re.compile(r"^(?P<unit>[A-Za-z]+)[ _.]?(?P<number>[-−]?\d.*)$")


def _sizes(spellings: Mapping[str, float]) -> dict[str, float]:
    return {word: size for words, size in spellings.items() for word in words.split()}


DAYS = _sizes(
    {"d day days dpi dpt": 1.0, "w wk wks week weeks": 7.0, "h hr hrs hour hours": 1 / 24}
)
DAYS |= _sizes({"min mins minute minutes": 1 / 1440, "sec seconds": 1 / 86400})
DAYS |= _sizes({"mo month months": 365.25 / 12, "y yr yrs year years": 365.25})
MM3 = _sizes({"mm3 ul μl cmm cubicmm": 1.0, "cm3 cc ccm ml cubiccm": 1e3})
MM = {"mm": 1.0, "cm": 10.0}
GRAMS = {"g": 1.0, "kg": 1e3}
GY = {"gy": 1.0, "gray": 1.0, "cgy": 0.01}
KNOWN = frozenset([*DAYS, *MM3, *MM, *GRAMS, *GY, "um", "μm"])
UNLIKE_OTHERS = "has no unit, unlike other cells. Give it one, or name it in the heading."


def word_key(text: str) -> str:
    """Text without its case, spaces and punctuation: `mm^3` and `MM³` are `mm3`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def split_heading(heading: str) -> tuple[str, str]:
    """A heading such as `Volume (mm3)` as its name, and what it has in brackets."""
    found = _BRACKETS.search(heading)
    return (heading[: found.start()], found[1].strip()) if found else (heading, "")


def split_cells(cells: pd.Series, sizes: Sizes) -> tuple[pd.Series, pd.Series]:
    """Cells such as `5 mm³` or `Week 2` without their unit, and its size; NaN if they name none."""
    numbers, stated = {}, {}
    for cell in cells.unique():
        found = _AFTER.match(cell) or _BEFORE.match(cell)
        if found and (unit := word_key(found["unit"])) in sizes:
            numbers[cell], stated[cell] = found["number"], sizes[unit]
    bare = cells.map(lambda cell: numbers.get(cell, cell)) if numbers else cells
    return bare, cells.map(stated).astype(float)


def time_unit(heading: str) -> str | None:
    """The key in `DAYS` that a heading names: `h` for `Time (h)`, `day` for `Day (week 1)`."""
    words = [word_key(split_heading(heading)[1]), *re.findall("[a-z]+", heading.lower())]
    return next((word for word in words if word in DAYS), None)

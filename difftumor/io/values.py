"""Numbers and dates as people type them. What can be read in two ways is reported, not guessed."""

import re
import warnings

import pandas as pd

MISSING = frozenset(
    [
        *("", "na", "n/a", "n.a.", "nan", "#n/a", "null", "none", "-", "–", "—", ".", "--", "'--"),
        *("<na>", "[not available]", "[not applicable]", "[unknown]"),
    ]
)
NUMBER = re.compile(r"[-+−<]?[\d.,]*\d[.,]?(?:[eE][+-]?\d+)?")
UNCALCULATED = "=(formula without a result)"
# What a spreadsheet writes where a formula has no value.
FORMULA_ERROR = r"#(?:div/0!|num!|value!|ref!|name\?|null!)"
# In place of a size: why the tumor was not measured, and that it was too small to measure.
NOT_MEASURED = re.compile(
    rf"(?i)[x†✝+*/\\?_-]+|{FORMULA_ERROR}|fd|nm|eos|end|(?:.*\W)?(?:dead|died?|death|deceased|sac"
    r"|sack?'?e?d|sacrific\w+|euth\w*|cull\w*|kill\w*|terminat\w+|removed|end ?point|missing|missed"
    r"|not (?:measured|done|available)|no data|exclu\w+|ulcer\w*|harvest\w*|collected|moribund"
    r"|off study|take[n ]*down|censored)(?:\W.*)?|死亡|处死"
    r"|[a-z]{2,4} on \d+/\d+/\d+"
)
BELOW_LIMIT = re.compile(
    r"(?i)blq|bloq|bql|blod|<\s*l?lo[qd]|no tumou?r|tumou?r[ -]free|(?:not |non-?|un|im)palpable"
)
MAX_NUMBER = 1e30  # past it are the fill values that stand for missing data, such as 9.97e36

_AS_ASCII = str.maketrans("−–０１２３４５６７８９．，", "--0123456789.,")
_PLAIN = r"(?a)(?:-?\d{1,15}(?:\.(?:\d\d?|\d{4,}))?)?"  # one reading in any convention
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:%s\d{3})+"
_EITHER = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
_DECIMAL = r"[+-]?\d*%s\d+(?:[eE][+-]?\d+)?"
_SHORT_DATE = r"^(\d{1,2})([./-]) ?(\d{1,2})[./-] ?(\d{4}|\d{2})\b(.*)$"
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = re.compile(
    rf"(?i){_SHORT_DATE}|^\d{{4}}[./-]\d\d?[./-]\d|^(?:19|20)\d\d[01]\d[0-3]\d$"
    rf"|(?<![a-z])(?:{_MONTH})(?:r?uary|ch|il|e|y|ust|t|t?ember|ober)?(?![a-z])"
)
_SERIALS = (20_000, 80_000)  # a spreadsheet's numbers for the dates from 1954 to 2119


def is_missing(cells: pd.Series) -> pd.Series:
    """Which cells say that there is no value."""
    return cells.str.lower().isin(MISSING)


def decimal_mark(cells: pd.Series) -> str | None:
    """The decimal mark, where cells that allow one reading only all have the same."""
    marked = cells[cells.str.contains(r"[.,]\d")].drop_duplicates()
    clear = marked[~marked.str.fullmatch(_EITHER)]
    found = {
        mark
        for mark, other in (".,", ",.")
        if clear.str.fullmatch(
            f"(?:{_GROUPED % re.escape(other)})?{_DECIMAL % re.escape(mark)}"
        ).any()
    }
    return found.pop() if len(found) == 1 else None


def parse_numbers(
    cells: pd.Series, separator: str, table_mark: str | None
) -> tuple[pd.Series, pd.Series]:
    """Each cell's number, NaN if it has none; and which cells, like 1,234, allow two readings."""
    codes, distinct = pd.factorize(cells)
    text = pd.Series(distinct, dtype=str)
    if text.str.fullmatch(_PLAIN).all():
        numbers = pd.to_numeric(text, errors="coerce").to_numpy(float)
        return pd.Series(numbers[codes], cells.index), pd.Series(False, cells.index)
    text = text.str.translate(_AS_ASCII).str.removeprefix("'")
    spaced = text.str.fullmatch(_GROUPED % "[ '’]" + r"(?:[.,]\d+)?")
    text = text.mask(spaced, text[spaced].str.replace("[ '’]", "", regex=True))
    either = text.str.fullmatch(_EITHER)
    mark = (
        (decimal_mark(text) or table_mark or _usual_mark(text, either, separator))
        if either.any()
        else None
    )
    for group, decimal in (",.", ".,"):
        grouped = text.str.fullmatch(_GROUPED % re.escape(group) + rf"(?:{re.escape(decimal)}\d+)?")
        grouped &= ~either | (mark == decimal)
        text = text.mask(grouped, text[grouped].str.replace(group, ""))
    numbers = pd.to_numeric(text.str.replace(",", "."), errors="coerce").astype(float)
    numbers, unclear = numbers.where(numbers.abs() <= MAX_NUMBER), either & (mark is None)
    return numbers.iloc[codes].set_axis(cells.index), unclear.iloc[codes].set_axis(cells.index)


def _usual_mark(text: pd.Series, either: pd.Series, separator: str) -> str | None:
    """With no clear cell to go by: what the separator and the column's other numbers imply."""
    marks = set(text[either].str[-4])
    # A fixed number of decimals marks every value; thousands marks would spare the small ones.
    spared = text.str.fullmatch(r"[+-]?[1-9]\d*").any()
    if (marks == {"."} and separator != ";") or (separator == "," and spared):
        return "."
    return marks.pop() if len(marks) == 1 and separator == ";" and not spared else None


def looks_like_date(text: str) -> bool:
    return bool(_DATE.search(text))


def serial_dates(cells: pd.Series) -> pd.Series | None:
    """The dates, if the cells are a spreadsheet's numbers for dates."""
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce")
    if not numbers.between(*_SERIALS).all():
        return None
    return pd.to_datetime(numbers, unit="D", origin="1899-12-30")


def parse_dates(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Each cell's date, NaT if it has none; and which cells leave the order of parts open."""
    parts = cells.str.extract(_SHORT_DATE)
    first, second = parts[0].astype(float), parts[2].astype(float)
    day_first = bool((first > 12).any() or (parts[1] == ".").any())
    unclear = first.notna() & (first != second) & (day_first == bool((second > 12).any()))
    month, day = (parts[2], parts[0]) if day_first else (parts[0], parts[2])
    ordered = (month + "/" + day + "/" + parts[3] + parts[4]).fillna(cells)
    dates = _dates(ordered.where(cells.map(looks_like_date).astype(bool)))
    # As year, month and day, 24-03-04 and 24-03-07 lie closer together than the other way round.
    reverse = _dates(
        "20" + parts[0].where(parts[3].str.len() == 2) + "-" + parts[2] + "-" + parts[3]
    )
    if reverse.notna().all() and reverse.max() - reverse.min() < dates.max() - dates.min():
        unclear |= True
    return dates, unclear


def _dates(text: pd.Series) -> pd.Series:
    with warnings.catch_warnings(action="ignore"):
        dates = pd.to_datetime(text, format="mixed", errors="coerce", utc=True)
    # Without a year, a date lands in the year 1.
    return dates.where(dates.dt.year > 1900).dt.tz_localize(None)

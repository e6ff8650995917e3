"""Columns that name things: subjects, arms, schedules, regions."""

import re
import unicodedata

import pandas as pd

from difftumor.io.tables import Table
from difftumor.io.values import UNCALCULATED

_STATISTIC = r"mean|average|avg|median|sem|sum|total|st(?:an)?d(?:ard)?\.? ?(?:dev|err)[a-z]*\.?"
_SUMMARY = rf"(?i)(?:(?:group|grand|geo\w*) ?)?(?:{_STATISTIC})(?: ?[:(±+].*| of .*)?"
# Alone, these can be a subject's initials, or an arm's name.
_PERHAPS_SUMMARY = r"(?i)s\.?[de]\.?|std|min|max"
_TIME_HEADING = r"(?i)(?:study )?(?:days?|weeks?|date)"


def read_labels(table: Table, role: str, notes: list[str]) -> pd.Series:
    """Each row's name, in the spelling that most rows use."""
    text = table.text(role)
    table.check(text == "", role, f"names no {role}. Fill it in on every row.")
    table.check(text == UNCALCULATED, role, "")
    headings = [n for n in text.unique() if role == "subject" and re.fullmatch(_TIME_HEADING, n)]
    headings += [table.mapping[role]] * (role == "subject" and text.iloc[0] != table.mapping[role])
    cause = "starts a second header, unlike the first. Put all rows under one header."
    table.check(text.isin(headings) & (text.nunique() > 1), role, cause)
    return unify_spellings(text, role, notes)


def unify_spellings(text: pd.Series, role: str, notes: list[str]) -> pd.Series:
    """Replace the names that differ only in case or by a final `.0` with the most frequent one."""
    counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    usual: dict[str, str] = {}
    for name in counts.index:
        if (known := usual.setdefault(_get_label_key(name), name)) != name:
            notes.append(f"The {role} {name!r} is read as {known!r}.")
    if all(re.fullmatch(r"\d+\.0", name) for name in usual.values()):
        usual = {key: key for key in usual}
    return text.map({name: usual[_get_label_key(name)] for name in counts.index})


def refuse_summaries(table: Table, *roles: str) -> None:
    """Refuse a row that is labelled `Mean`, `SD` or the like, for those roles that were found."""
    for role in filter(table.mapping.__contains__, roles):
        text = table.text(role)
        names = text.drop_duplicates()
        if (summary := names.str.fullmatch(_SUMMARY)).any() and len(names) > 1:
            wrong = text.isin(names[summary | names.str.fullmatch(_PERHAPS_SUMMARY)])
            table.check(wrong, role, "looks like a summary of other rows. Delete the row.")


def _get_label_key(name: str) -> str:
    """What `Drug A` and `drug a.` have in common, or 7 and 7.0."""
    return re.sub(r"(?<=\d)\.0$|\.$", "", unicodedata.normalize("NFKC", name).casefold())

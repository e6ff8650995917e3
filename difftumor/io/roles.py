"""Step 3 of reading sizes: which label columns hold the subject, tumor, arm, dose and time."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io import headers, units, values
from difftumor.io.headers import match_role
from difftumor.io.layout.blocks import find_role_headings
from difftumor.io.tables import Table, build_ambiguity_error, build_missing_error

LABEL_ROLES = ("subject", "tumor", "arm", "time", "dose")
# Columns within whose values animals are often numbered anew.
HOUSING = re.compile(r"(?i)cage|box|cohort|batch|sex|gender|block|panel|round|repeat|replicate|run")


def map_label_roles(table: Table, selected: dict[str, str], notes: list[str]) -> dict[str, str]:
    """The column of each role. Of two candidates, one is taken only if both agree."""
    cells = table.cells
    filled = [h for h in cells.columns if not values.is_missing(cells[h].drop_duplicates()).all()]
    candidates = {role: find_role_headings(filled, role, selected) for role in LABEL_ROLES}
    for role in LABEL_ROLES:
        if role in selected and not candidates[role]:
            raise build_missing_error(table.name, list(cells.columns), role, selected[role])
    if not candidates["time"]:
        raise table.missing("time")
    context = [*candidates["arm"], *find_role_headings(filled, "stratum", selected)]
    mapping = {}
    if subject := _select_subject(table, candidates, context, selected, notes):
        mapping["subject"] = subject
    if tumors := [heading for heading in candidates["tumor"] if heading != subject]:
        mapping["tumor"] = _select_equivalent(table, "tumor", tumors, [subject] * bool(subject))
    if arms := [heading for heading in candidates["arm"] if heading != subject]:
        mapping["arm"] = _select_arm(table, arms, candidates["dose"][:1], selected)
    mapping["time"] = _select_time(table, candidates["time"], mapping, selected)
    return mapping | ({"dose": candidates["dose"][0]} if candidates["dose"] else {})


def count_groups(cells: pd.DataFrame, headings: Sequence[Hashable]) -> int:
    """The number of distinct combinations of the labels under `headings`."""
    return len(cells[list(dict.fromkeys(headings))].drop_duplicates()) if headings else 1


def _keep_best(headings: list[str], selected: dict[str, str]) -> list[str]:
    return [h for h in headings if match_role(h, selected) == match_role(headings[0], selected)]


def _is_equivalent(cells: pd.DataFrame, first: str, second: str, context: list[str]) -> bool:
    """Whether two columns, each together with `context`, group the rows alike."""
    cells = cells[(cells[first] != "") & (cells[second] != "")]
    groupings = [first], [second], [first, second]
    return len({count_groups(cells, [*context, *grouping]) for grouping in groupings}) == 1


def _select_equivalent(table: Table, role: str, headings: list[str], context: list[str]) -> str:
    """Of columns that group the rows alike, the one with the most distinct labels."""
    for other in headings[1:]:
        if not _is_equivalent(table.cells, headings[0], other, context):
            raise build_ambiguity_error(table.name, role, [headings[0], other])
    return max(headings, key=lambda heading: table.cells[heading].nunique())


def _select_subject(
    table: Table,
    candidates: dict[str, list[str]],
    context: list[str],
    selected: dict[str, str],
    notes: list[str],
) -> str:
    cells, time = table.cells, candidates["time"][0]

    def is_followed(heading: str) -> bool:
        """A row number has one time for each of its values."""
        return count_groups(cells, [heading, time]) > count_groups(cells, [heading])

    # Xeva's `model.id` is a mouse, and its `patient.id` a tumor model.
    named = candidates["subject"]
    mice = [heading for heading in context if headers.heading_key(heading) == "modelid"]
    if mice and all(match_role(heading, selected)[1] > 0 for heading in named):
        return mice[0]
    subjects = list(filter(is_followed, named)) or [
        h for h in named if match_role(h, selected)[1] < 2
    ]
    if subjects := subjects or list(filter(is_followed, candidates["tumor"])):
        subjects = [heading for heading in subjects if cells[heading].nunique() > 1] or subjects
        housing = [h for h in cells.columns if HOUSING.search(h) and h not in subjects]
        return _select_equivalent(
            table, "subject", _keep_best(subjects, selected), context + housing
        )
    rows = cells.assign(**{"\0": table.row_numbers}).drop_duplicates()
    identifying = [
        heading
        for heading in cells.columns
        if not match_role(heading, selected)[0]
        and 1 < cells[heading].nunique() <= len(rows) / 2
        and count_groups(rows, [*context, time]) < len(rows)
        and count_groups(rows, [*context, heading, time]) == len(rows)
        and count_groups(rows, [*context, heading]) <= len(rows) / 2
    ]
    if len(identifying) != 1:
        return ""
    notes.append(
        f"{identifying[0]!r} is taken as the subject: it alone tells the rows of a day apart."
    )
    return identifying[0]


def _select_arm(table: Table, arms: list[str], dose: list[str], selected: dict[str, str]) -> str:
    cells = table.cells
    arms = [heading for heading in arms if cells[heading].nunique() > 1] or arms
    best = _keep_best(arms, selected)
    _select_equivalent(table, "arm", best, dose)
    equivalent = [h for h in arms if h in best or _is_equivalent(cells, best[0], h, dose)]

    def rank_names(heading: str) -> tuple[bool, float]:
        names = cells[heading][cells[heading] != ""].drop_duplicates()
        is_numbered = names.str.fullmatch(r"(?i)(?:group|grp|g|arm)?\W*\d+|[a-z]")
        return headers.has_control(names), -is_numbered.mean()

    return max(equivalent, key=rank_names)


def _select_time(
    table: Table, times: list[str], mapping: dict[str, str], selected: dict[str, str]
) -> str:
    """Days take precedence over weeks and dates; two columns of days must agree."""
    if len(times) == 1:
        return times[0]
    cells, subject = table.cells, [mapping[role] for role in ("arm", "subject") if role in mapping]
    count = count_groups(cells, subject)
    times = [h for h in times if count_groups(cells, [*subject, h]) > count] or times
    days = {}
    for heading in times:
        rows = cells[~values.is_missing(cells[heading])]
        try:
            if replace(table, cells=rows).dates(heading) is None and len(rows) > len(cells) / 2:
                days[heading] = replace(table, cells=rows).days(heading)
        except InputError:
            continue  # weekdays, or times of day
    if not days:
        dated = [h for h in times if cells[h].head(100).map(values.looks_like_date).any()]
        return _select_equivalent(table, "time", dated or times, [])
    # Beside another time, 1, 2, 3 without a unit count the visits.
    counts = [h for h in days if not units.time_unit(h) and set(np.diff(np.unique(days[h]))) == {1}]
    days = {heading: own for heading, own in days.items() if heading not in counts} or days
    finest = [h for h in days if units.DAYS[units.time_unit(h) or "d"] == 1]
    first, *others = _keep_best(finest, selected)[:1] + finest if finest else list(days)
    for other in others:
        if not days[first].sub(days[other]).abs().dropna().lt(1e-6).all():
            is_treatment = [bool(re.search(r"(?i)treat|dos|tx", h)) for h in (first, other)]
            if sum(is_treatment) == 1:
                first = first if is_treatment[0] else other
                continue
            since_implant = [
                h for h in (first, other) if re.search(r"(?i)impl|inoc|inj|graft|dpi", h)
            ]
            if len(since_implant) != 1:
                raise build_ambiguity_error(table.name, "time", [first, other])
            first = first if other in since_implant else other
    return first

"""From one or two patient tables to an outcome and the columns that may predict it."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io.cohorts import Patients, read_patients
from difftumor.io.tables import Table, TableSource, heading_key

MIN_PATIENTS = 20
MIN_VALUES = 10  # of a predictor, and of uncensored outcomes
EVENTUAL = "eventual_volume"
_MAX_LEVELS = 6
_MAX_COVARIATES = 100
_RESTATES = 0.95  # rank correlation with the outcome

# These are matched against a column name's words, in lower case and joined by "_".
_ENDPOINT = "os|pfs|pfi|dss|dfi|dfs|rfs"
_TIME = rf"(({_ENDPOINT})_?(time|days|months)|(overall_)?survival(_(time|length))?(_in)?"
_TIME += r"(_(days|months|years))?|time|days_to_death)"
_EVENT = (
    rf"({_ENDPOINT})(_(status|event))?|(vital_|survival_)?status|event|dead|death|died|deceased"
)
_FOLLOW_UP = r"(days_to_)?last_(follow_?up|contact)(_days_to)?"
_DEAD, _ALIVE = "dead|death|died|deceased|event", "alive|living|censored"
_CODED_EVENT = rf"(.*_)?([01]_({_DEAD}|{_ALIVE})|({_DEAD}|{_ALIVE})_[01])(_.*)?"
_LATER = rf"{_TIME}|{_EVENT}|.*(survival|death|follow_?up|censor|progression|recurrence).*"
_VOLUME = r"(.*_)?(volumes?|vol)(_.*)?"
_CLINICAL = r"(.*_)?(age|sex|gender|kps|karnofsky|ecog|mgmt|idh1?|resection|grade)(_.*)?"
_DATE = r"(.*_)?date(_.*)?"
_EVENT_VALUES = {"1", "1.0", "true", "yes", "dead", "deceased", "died", "event", "1:deceased"}
_CENSORED_VALUES = {"0", "0.0", "false", "no", "alive", "living", "censored", "0:living"}


@dataclass(frozen=True)
class RegressionTable:
    """The patients that have an outcome, in the order of their names.

    Attributes:
        outcome: As given; for survival, the logarithm of the time.
        covariates: Columns that enter on their own. `features` go through the factors.
        left_out: Each other column, and why.
    """

    name: str
    survival: bool
    outcome: pd.Series
    censored: np.ndarray
    covariates: pd.DataFrame
    features: pd.DataFrame
    left_out: pd.DataFrame
    tables: list[Table]
    notes: list[str]


def match_patterns(names: Iterable[Any], patterns: Sequence[str]) -> list[str]:
    """The names that fit any of the patterns, in which * is any text; case does not matter."""
    folded = [pattern.casefold().replace("[", "[[]") for pattern in _to_list(patterns)]
    return [n for n in names if any(fnmatch.fnmatchcase(n.casefold(), p) for p in folded)]


def read_regression_table(
    table: TableSource,
    *,
    join: TableSource | None = None,
    outcome: str | None = None,
    event: str | None = None,
    region: str = "WT",
    predictors: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    covariates: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
) -> RegressionTable:
    """See `run_glioblastoma_regress` for the arguments."""
    exclude, covariates = _to_list(exclude), _to_list(covariates)
    predictors = None if predictors is None else _to_list(predictors)
    parts = [_read_patients(table, columns, "table", region, join is not None)]
    parts += [] if join is None else [_read_patients(join, columns, "joined table", region, True)]
    numbers, texts, notes = _join_tables(parts)
    name = _find_outcome_column(parts, outcome)
    source = next(part for part in parts if name in part.numbers)
    survival = event is not None or _is_survival_time(source.numbers[name])
    event = _find_event_column(parts, name, event) if survival else None
    events = _read_events(parts, event).reindex(numbers.index) if event else None
    times = numbers[name]
    if events is not None and _matches_words(name, "days_to_death"):  # The GDC's layout
        for column in (n for n in numbers.columns if _matches_words(n, _FOLLOW_UP)):
            times = times.fillna(numbers[column].where(events == 0))
            notes.append(f"The living are censored at {column}.")
    values, censored, outcome_notes = _select_outcomes(source, times, survival, events)
    progress.note(f"outcome = {name}" + (f", event = {event}" if event else ""))
    numbers, texts = (
        frame.loc[values.index].drop(columns=[name, event], errors="ignore")
        for frame in (numbers, texts)
    )
    reasons = _find_exclusions(numbers, texts, values, name, predictors, exclude, covariates)
    numbers, texts = (f.drop(columns=list(reasons), errors="ignore") for f in (numbers, texts))
    covariate_names = {
        *match_patterns(numbers, covariates),
        *(n for n in numbers.columns if _matches_words(n, _CLINICAL)),
    }
    dummies = [_encode_levels(texts[name]) for name in sorted(texts.columns)]
    covariate_columns = pd.concat([numbers[sorted(covariate_names)], *dummies], axis=1)
    features = numbers[sorted(set(numbers.columns) - covariate_names)]
    if covariate_columns.shape[1] > _MAX_COVARIATES:
        raise source.table.refusal(f"over {_MAX_COVARIATES} covariates. Drop some with --exclude.")
    if covariate_columns.empty and features.empty:
        raise source.table.refusal(f"no column is left to predict {name}. Use --predictors.")
    left_out = pd.DataFrame(list(reasons.items()), columns=["column", "reason"], dtype=str)
    original_names = _index_by_patient(parts[0], parts[0].subjects)
    values = values.rename(index=original_names)
    tables = [part.table for part in parts]
    return RegressionTable(
        name,
        survival,
        values,
        censored,
        covariate_columns,
        features,
        left_out,
        tables,
        notes + outcome_notes,
    )


def _to_list(patterns: Sequence[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def _select_outcomes(
    source: Patients, values: pd.Series, survival: bool, events: pd.Series | None
) -> tuple[pd.Series, np.ndarray, list[str]]:
    """The known outcomes, which of them are censored, and notes."""
    name, notes = str(values.name), []
    if survival:
        source.table.check(source.numbers[name] < 0, name, "is a negative time. Correct it.")
        if events is None:
            notes.append("No column tells who is censored, so all count as dead; see --event.")
        if zeros := int((values == 0).sum()):
            notes.append(f"{zeros} survival times of 0 count as half of the shortest other time.")
        values = values.clip(lower=values[values > 0].min() / 2).map(np.log)
    events = pd.Series(1.0, values.index) if events is None else events
    known = values.notna() & events.notna()
    if not known.all():
        notes.append(f"{(~known).sum()} patients have no {name} or status, and are left out.")
    values, censored = values[known], (events[known] == 0).to_numpy()
    if known.sum() < MIN_PATIENTS or (~censored).sum() < MIN_VALUES or values.nunique() < 3:
        raise source.table.refusal(
            f"{known.sum()} patients have it, {(~censored).sum()} uncensored, with "
            f"{values.nunique()} different values. The regression needs a continuous outcome for "
            f"{MIN_PATIENTS} patients, {MIN_VALUES} of them uncensored.",
            column=name,
        )
    return values, censored, notes


def _read_patients(
    source: TableSource, columns: Mapping[str, str] | None, label: str, region: str, joined: bool
) -> Patients:
    """With two tables, `--column subject=NAME` may fit just one, or name both as A,B."""
    roles = {role.lower(): name for role, name in (columns or {}).items()}
    if joined and "subject" in roles:
        names = roles["subject"].split(",")
        try:
            patients = read_patients(source, roles | {"subject": names[-(label != "table")]}, label)
        except InputError:
            patients = read_patients(source, None, label)
            if "subject" not in patients.table.mapping:
                raise
    else:
        patients = read_patients(source, roles, label)
    if joined and "subject" not in patients.table.mapping:
        raise patients.table.missing("subject", "Tables are joined by patient.")
    if EVENTUAL in patients.numbers and "region" in patients.texts:
        # extent.csv has a row per region, and all its other columns restate the outcome.
        rows = patients.texts["region"].str.casefold() == region.casefold()
        if not rows.any():
            raise patients.table.refusal(f"it has no region {region!r}. Choose one with --region.")
        table = replace(patients.table, cells=patients.table.cells[rows])
        numbers = patients.numbers.loc[rows, [EVENTUAL]]
        patients = Patients(table, numbers, patients.texts.loc[rows, []], patients.notes)
    patients.require_one_row_each()
    return patients


def _index_by_patient(part: Patients, frame: Any) -> Any:
    return frame.set_axis(part.subjects.str.casefold())


def _join_tables(parts: list[Patients]) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    notes = [note for part in parts for note in part.notes]
    numbers, texts = (
        pd.concat([_index_by_patient(p, getattr(p, kind)) for p in parts], axis=1, join="inner")
        for kind in ("numbers", "texts")
    )
    if len(numbers) == 0:
        first, second = (f"{p.table.name} ({p.subjects.iloc[0]!r}, …)" for p in parts)
        raise InputError(f"{first} and {second} share no patient. Spell the names alike.")
    for part in parts:
        if len(unmatched := part.subjects[~part.subjects.str.casefold().isin(numbers.index)]):
            examples = ", ".join(unmatched.sort_values()[:3]) + ", …" * (len(unmatched) > 3)
            notes.append(f"Only in {part.table.name}, so left out: {len(unmatched)} ({examples}).")
    combined = pd.concat([numbers, texts], axis=1)
    for name in combined.columns[combined.columns.duplicated()]:
        if not combined[name].iloc[:, 0].equals(combined[name].iloc[:, 1]):
            raise InputError(f"Both tables have a column {name!r}, and they differ. Rename one.")
    numbers, texts = (f.loc[:, ~f.columns.duplicated()].sort_index() for f in (numbers, texts))
    return numbers, texts, notes


def _matches_words(column_name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, "_".join(re.findall(r"[^\W_]+", column_name.casefold()))))


def _is_survival_time(column: pd.Series) -> bool:
    """A bare endpoint such as OS names the time in some tables, and the status in others."""
    name = str(column.name)
    is_endpoint = _matches_words(name, rf"({_ENDPOINT})") and column.nunique() > 2
    return is_endpoint or _matches_words(name, _TIME)


def _read_death_code(column_name: str) -> float:
    """The number for a death that a header such as `1-dead 0-alive` states; by default 1."""
    words = re.findall(rf"\b([01]|{_DEAD}|{_ALIVE})\b", column_name.casefold().replace("_", " "))
    codes = [word for word in words if word.isdigit()]
    if not codes or not _matches_words(column_name, _CODED_EVENT):
        return 1.0
    states = [word for word in words if not word.isdigit()][-len(codes) :]
    return float(codes[0]) if re.fullmatch(_DEAD, states[0]) else 1 - float(codes[0])


def _find_column(parts: list[Patients], requested: str) -> str:
    names = [str(name) for part in parts for name in (*part.numbers, *part.texts)]
    matches = {n for n in names if n == requested} or {
        n for n in names if heading_key(n) == heading_key(requested)
    }
    if len(matches) != 1:
        examples = ", ".join(sorted(matches) or [*names[:8], "…", *names[8:][-8:]])
        where = " or ".join(part.table.name for part in parts)
        raise InputError(
            f"No single column of {where} is called {requested!r}. Choose from {examples}."
        )
    return matches.pop()


def _find_outcome_column(parts: list[Patients], outcome: str | None) -> str:
    names = [str(name) for part in parts for name in part.numbers]
    if outcome is not None:
        if (name := _find_column(parts, outcome)) not in names:
            table = next(part.table for part in parts if name in part.texts)
            raise table.refusal("it holds text. Choose an outcome of numbers.", column=name)
        return name
    times = [str(n) for part in parts for n, x in part.numbers.items() if _is_survival_time(x)]
    matches = [n for n in names if n == EVENTUAL] or times
    if len(matches) != 1:
        raise InputError(
            f"Name the outcome with --outcome{''.join(f', such as {n}' for n in matches[:1])}, or "
            "--join the extent.csv of `glioblastoma extent` or a table with one survival time."
        )
    return matches[0]


def _find_event_column(parts: list[Patients], time: str, event: str | None) -> str | None:
    if event is not None:
        return _find_column(parts, event)
    names = [str(name) for part in parts for name in (*part.numbers, *part.texts) if name != time]
    matches = [name for name in names if _matches_words(name, f"{_EVENT}|{_CODED_EVENT}")]
    matches = [
        name for name in matches if heading_key(name)[:2] == heading_key(time)[:2]
    ] or matches
    unclear = [name for name in names if _matches_words(name, ".*(censor|alive).*")]
    if len(matches) > 1 or (unclear and not matches):
        raise InputError(
            f"It is unclear whether {' or '.join(matches or unclear)} marks the events of {time}. "
            "Name a column with --event that has 1 for an event and 0 for censored."
        )
    return matches[0] if matches else None


def _read_events(parts: list[Patients], name: str) -> pd.Series:
    part = next(part for part in parts if name in part.numbers or name in part.texts)
    if name in part.numbers:
        words = part.numbers[name].astype(str).where(part.numbers[name].notna(), "")
    else:
        words = part.texts[name].str.casefold()
    is_invalid = ~words.isin(_EVENT_VALUES | _CENSORED_VALUES | {""})
    part.table.check(is_invalid, name, "is no status. Write 1 for an event and 0 for censored.")
    is_reversed = name in part.numbers and _read_death_code(name) == 0
    is_event = words.isin(_CENSORED_VALUES if is_reversed else _EVENT_VALUES)
    return _index_by_patient(part, is_event.astype(float).where(words != ""))


def _find_exclusions(
    numbers: pd.DataFrame,
    texts: pd.DataFrame,
    values: pd.Series,
    outcome: str,
    predictors: Sequence[str] | None,
    exclude: Sequence[str],
    covariates: Sequence[str],
) -> dict[str, str]:
    """Why each column that is no predictor is none. What the user names is never second-guessed."""
    combined = pd.concat([numbers, texts.map(str.casefold).replace("", np.nan)], axis=1)
    for pattern in [*(predictors or []), *exclude, *covariates]:
        if not match_patterns(combined, [pattern]):
            raise InputError(f"No column besides the outcome fits {pattern!r}. Check its spelling.")
    requested = set(match_patterns(combined, [*(predictors or []), *covariates]))
    excluded, value_counts, distinct = (
        set(match_patterns(combined, exclude)),
        combined.count(),
        combined.nunique(),
    )
    with np.errstate(all="ignore"):
        rank_correlations = numbers.rank().corrwith(values.rank()).abs()
    reasons = {}
    for name in map(str, combined):
        is_unrequested = name not in requested
        checks = {
            "not chosen": name in excluded or (predictors is not None and is_unrequested),
            f"under {MIN_VALUES} values": value_counts[name] < MIN_VALUES,
            "constant": distinct[name] < 2,
            "a date or free text": (name in texts and distinct[name] > _MAX_LEVELS)
            or (is_unrequested and _matches_words(name, _DATE)),
            "unknown at diagnosis": is_unrequested and _matches_words(name, _LATER),
            "restates the outcome": is_unrequested
            and (
                (_matches_words(name, _VOLUME) and _matches_words(outcome, _VOLUME))
                or rank_correlations.get(name, 0) > _RESTATES
            ),
        }
        if reason := next((reason for reason, holds in checks.items() if holds), None):
            reasons[name] = reason
    return reasons


def _encode_levels(text: pd.Series) -> pd.DataFrame:
    """A 0/1 column for each level but the alphabetically first."""
    folded = text.str.casefold()
    levels = sorted(set(folded) - {""})[1:]
    columns = {f"{text.name}={level}": (folded == level).where(text != "") for level in levels}
    return pd.DataFrame(columns).astype(float)

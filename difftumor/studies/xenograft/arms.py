"""The design of a study, as its names state it: strata, controls, combinations and doses."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from difftumor import progress
from difftumor.errors import InputError

_CONTROL = r"control|ctrl|vehicle|veh|untreated|placebo|saline|pbs|dmso|sham|no treatment"
_NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
_DOSE_UNIT = re.compile(r"(?i)[ _]*(?:[mµμun]?g|mpk|c?gy|[mµμun]m|iu|[mk]bq)(?![a-z])")
_MIN_SERIES_SIZE = 3


class Stratum(NamedTuple):
    """Arms that are compared with each other, such as those of one tumor model.

    Attributes:
        labels: Each arm's name without that of the stratum, by arm. The control is first.
        until: The last day of the window for slopes, areas and T/C.
    """

    name: str
    labels: Mapping[str, str]
    control: str | None
    until: float

    @property
    def arms(self) -> list[str]:
        return list(self.labels)

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """(arm, versus): each arm with the control, and then with each earlier arm."""
        return [(arm, versus) for versus, arm in itertools.combinations(self.labels, 2)]


def join_names(names: Iterable[str], max_count: int = 12) -> str:
    """Join names as prose: `A, B and C`."""
    names = list(names)
    if len(names) > max_count + 1:
        names[max_count:] = [f"{len(names) - max_count} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def find_strata(
    frame: pd.DataFrame, control: str | None, until: float | None
) -> tuple[list[Stratum], list[str]]:
    """Return the strata of an `Experiment.frame`, and warnings about missing controls."""
    if until is not None and not 0 < until <= (last_day := frame["day"].max()):
        raise InputError(
            f"--until must be after the start, and at most day {last_day:g}; not {until}."
        )
    strata, warnings = [], []
    for name, rows in frame.groupby("stratum", sort=False):
        labels = {arm: arm.removeprefix(f"{name}: ") for arm in rows["arm"].unique()}
        if control is None:
            candidates = find_controls(list(labels.values()))
            matches = [arm for arm in labels if labels[arm] in candidates]
        else:
            matches = _match_arms(control, labels)
        selected = matches[0] if len(matches) == 1 else None
        if selected and control is None:
            progress.note(f"The control is {selected!r} (see --control).")
        if not selected and len(labels) > 1:
            scope = f" of {name}" if name else ""
            cause = (
                f"No arm{scope} is named {'like a control' if control is None else repr(control)}"
            )
            cause = f"{join_names(matches)} all look like controls" if matches else cause
            warnings.append(
                f"{cause}, so T/C and growth inhibition are left out. Name one with --control."
            )
        labels = dict(sorted(labels.items(), key=lambda item: item[0] != selected))
        strata.append(Stratum(str(name), labels, selected, until or find_common_day(rows)))
    if control is not None and not any(stratum.control for stratum in strata):
        find_arm(control, list(frame["arm"].unique()))
    return strata, warnings


def find_common_day(frame: pd.DataFrame) -> float:
    """The last day of measurement on which every arm of three or more still has half its mice."""
    last_days = frame.groupby(["arm", "subject"])["day"].max()
    arms = last_days[last_days > 0].groupby("arm").agg(["median", "size"])
    end = arms["median"][arms["size"] >= min(3, arms["size"].max())].min()
    return float(frame["day"][frame["day"] <= end].max())


def find_arm(name: str, arms: Sequence[str]) -> str:
    """The arm that the user means, whatever its letter case and spacing."""
    if matches := _match_arms(name, {arm: arm for arm in arms}):
        return matches[0]
    raise InputError(f"There is no arm {name!r}. The arms are: {', '.join(map(repr, arms[:40]))}.")


def find_controls(arms: Sequence[str]) -> list[str]:
    """Arms that are named like a control, or like the dose 0 of a series."""
    pattern = re.compile(rf"(?i)(?<![a-z])(?:{_CONTROL})s?(?![a-z])")
    named = [arm for arm in arms if all(map(pattern.search, arm.split("+")))]
    return named or [arm for arm, doses in _parse_dose_grid(arms).items() if not any(doses)]


def find_combinations(arms: Sequence[str]) -> list[tuple[str, str, str]]:
    """Each arm that joins two others, with those two: `A+B`, or a cell in a grid of doses."""
    agents = {arm: {part.strip().casefold() for part in arm.split("+")} for arm in arms}
    for arm, doses in _parse_dose_grid(arms).items():
        agents[arm] = {f"{index}:{dose}" for index, dose in enumerate(doses) if dose}
    by_agents = {frozenset(parts): arm for arm, parts in agents.items()}
    return [
        (by_agents[frozenset(a | b)], first, second)
        for (first, a), (second, b) in itertools.combinations(agents.items(), 2)
        if a and b and not a & b and frozenset(a | b) in by_agents
    ]


def select_combinations(
    strata: Sequence[Stratum], given: Mapping[str, Sequence[str]] | None
) -> list[tuple[str, ...]]:
    """(combination, first, second, control), as `given` or else as the names imply."""
    selected: list[tuple[str, ...]] = []
    for stratum in strata if not given else ():
        arms = {label: arm for arm, label in stratum.labels.items()}
        for labels in find_combinations(list(arms)):
            if stratum.control not in (None, *map(arms.get, labels)):
                selected.append((*(arms[label] for label in labels), str(stratum.control)))
    for name, parts in (given or {}).items():
        members = [stratum for stratum in strata if _match_arms(name, stratum.labels)]
        for stratum in members or strata[:1]:
            if stratum.control is None:
                raise InputError("Synergy is measured against a control. Name one with --control.")
            names = [
                (_match_arms(part, stratum.labels) or [find_arm(part, stratum.arms)])[0]
                for part in (name, *parts)
            ]
            if len(names) != 3 or len({*names, stratum.control}) != 4:
                raise InputError(
                    f"The combination {names[0]!r} needs two other treated arms as parts."
                )
            selected.append((*names, stratum.control))
    return selected


def find_dose_series(stratum: Stratum, frame: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Each arm's dose, by series. A series' name is that of its arms, with `#` for the dose.

    A number is a dose if it is from a dose column, has a unit, follows the word "dose", or is 0 in
    one arm. Otherwise `Group 1` to `Group 4` would be a series.
    """
    stated = frame.drop_duplicates("arm").set_index("arm")["dose"]
    candidates: dict[str, dict[str, float]] = defaultdict(dict)
    is_dose: dict[str, bool] = defaultdict(bool)
    for arm, label in stratum.labels.items():
        for number in _NUMBER.finditer(label):
            before, after, dose = label[: number.start()], label[number.end() :], float(number[0])
            name = f"{arm.removesuffix(label)}{before}#{after}"
            candidates[name][arm] = dose
            has_marker = _DOSE_UNIT.match(after) or re.search(r"(?i)dose[\W_]*$", before)
            is_dose[name] |= bool(has_marker) or dose in (0, stated[arm])
    series = {}
    for name, doses in candidates.items():
        if stratum.control not in (None, *doses) and min(doses.values()) > 0 and "+" not in name:
            doses[str(stratum.control)] = 0.0
        if is_dose[name] and len(set(doses.values())) >= _MIN_SERIES_SIZE:
            series[name] = dict(sorted(doses.items(), key=lambda item: item[1]))
    return series


def _match_arms(name: str, labels: Mapping[str, str]) -> list[str]:
    key = " ".join(str(name).split()).casefold()
    return [arm for arm, label in labels.items() if key in (arm.casefold(), label.casefold())]


def _parse_dose_grid(arms: Sequence[str]) -> dict[str, list[float]]:
    """The numbers that vary among the names that differ in nothing else, if most do so."""
    patterns = [tuple(_NUMBER.split(arm)[::2]) for arm in arms]
    mode = max(patterns, key=patterns.count)
    series = [arm for arm, pattern in zip(arms, patterns, strict=True) if pattern == mode]
    if len(series) < max(2, len(arms) / 2) or any("+" in arm for arm in series):
        return {}
    numbers = [[float(x) for x in _NUMBER.findall(arm)] for arm in series]
    varying = [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]
    return {arm: [column[i] for column in varying] for i, arm in enumerate(series) if varying}

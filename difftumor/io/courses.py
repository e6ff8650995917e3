"""Patients' scans and fractions, joined and padded into arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.errors import InputError
from difftumor.io.doses import MAX_GY, OWN_ROLES, Fractions, read_doses
from difftumor.io.tables import Table, TableSource
from difftumor.io.volumes import TUMOR_KEYS, Duplicates, Volumes, read_volumes

_DECIMALS = 8  # of a day: a scan and a fraction at one time must be equal after any conversion
_JUMP_RATIO = 3
_MIN_SCAN_WIDTH, _MIN_FRACTION_WIDTH = 8, 40


@dataclass(frozen=True)
class Cohort:
    """One row per tumor. Days count from the first fraction; without doses, from the first scan.

    Attributes:
        names: What tables call each tumor.
        people: The same number for tumors of one patient.
        days: Of the starting scan, which is the last one up to the first fraction, and of those
            after it. Padded with the last day.
        volumes: Padded with the starting volume.
        limits: Of each volume that is recorded as below a limit; −∞ for the others.
        counts: How many scans there are after the starting one.
        earlier_growth: The slope of log volume up to the starting scan, per day; NaN if unknown.
        doses: Padded with 0.
    """

    names: np.ndarray
    people: np.ndarray
    days: np.ndarray
    volumes: np.ndarray
    limits: np.ndarray
    counts: np.ndarray
    earlier_growth: np.ndarray
    fraction_days: np.ndarray
    doses: np.ndarray
    unit: str = "table's unit"
    inputs: tuple[Table, ...] = ()
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Any) -> Cohort:
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays)

    @property
    def treated(self) -> bool:
        return self.doses.shape[1] > 0

    @property
    def day_label(self) -> str:
        return f"days from the first {'fraction' if self.treated else 'scan'}"

    @property
    def seen(self) -> np.ndarray:
        """Which of the scans after the starting one are real."""
        return np.arange(self.days.shape[1] - 1) < self.counts[:, None]

    @property
    def relative(self) -> np.ndarray:
        """The volumes after the starting scan, as multiples of it; NaN where there is none."""
        return np.where(self.seen, self.volumes[:, 1:] / self.volumes[:, :1], np.nan)

    @property
    def last_days(self) -> np.ndarray:
        return self.days[np.arange(len(self)), self.counts]

    @property
    def last_volumes(self) -> np.ndarray:
        return self.volumes[np.arange(len(self)), self.counts]

    @property
    def courses(self) -> tuple[np.ndarray, ...]:
        """The fields of each tumor's `Course`, the design that predicts `relative`."""
        return self.days[:, 1:], self.fraction_days, self.doses, np.ones(len(self)), self.days[:, 0]

    @property
    def repeat_counts(self) -> np.ndarray:
        """How many of each tumor's scans equal the previous one exactly."""
        return np.sum((np.diff(self.volumes) == 0) & self.seen, axis=1)

    @property
    def followed_patient_count(self) -> int:
        """How many patients have a scan after their starting one."""
        return len(np.unique(self.people[self.counts > 0]))

    @property
    def covariates(self) -> np.ndarray:
        """The log of the starting volume, and `earlier_growth`."""
        return np.column_stack([np.log(self.volumes[:, 0]), self.earlier_growth])

    def compute_scales(self) -> tuple[float, float]:
        """Return the days over which tumors change, and the multiple to which they grow.

        The first is the median follow-up or, if shorter, the time in which the upper quartile of
        growth is e-fold.
        """
        followed = self[self.counts > 0]
        growth = np.quantile(followed.volumes.max(1) / followed.volumes[:, 0], 0.75)
        duration = np.median(followed.last_days - followed.days[:, 0])
        return float(max(duration, 1e-3) / max(np.log(growth), 1)), float(growth)

    def select_patients(self, names: Sequence[str] | None) -> Cohort:
        """Only these patients; all by default."""
        if names is None:
            return self
        rows = {name.casefold(): row for row, name in enumerate(self.names)}
        for name in map(str, names):
            if name.casefold() not in rows:
                known = ", ".join(self.names[:10]) + ", …" * (len(self) > 10)
                raise InputError(f"There is no patient {name!r}. Choose from: {known}.")
        return self[np.unique([rows[str(name).casefold()] for name in names])]

    def hide_scans(self, counts: np.ndarray) -> Cohort:
        """Keep only `counts` scans after the starting one. The days of later scans stay."""
        known = np.arange(self.days.shape[1]) <= counts[:, None]
        volumes = np.where(known, self.volumes, self.volumes[:, :1])
        limits = np.where(known, self.limits, -np.inf)
        return replace(self, volumes=volumes, limits=limits, counts=counts)

    def append_days(self, days: Sequence[np.ndarray]) -> Cohort:
        """With further days to predict, after each tumor's scans."""
        rows = [np.append(self.days[i, : n + 1], days[i]) for i, n in enumerate(self.counts)]
        known = (
            [x[i, : n + 1] for i, n in enumerate(self.counts)] for x in (self.volumes, self.limits)
        )
        all_days, volumes, limits = _pad_scans(rows, *known)
        return replace(self, days=all_days, volumes=volumes, limits=limits)

    @classmethod
    def from_arrays(
        cls,
        names: Sequence[str],
        scans: Sequence[tuple[np.ndarray, ...]],
        fractions: Sequence[tuple[np.ndarray, np.ndarray]] | None = None,
    ) -> Cohort:
        """From each tumor's sorted days, volumes and optional limits, and its days and doses."""
        days, volumes, limits, growth, shifted = [], [], [], [], []
        for i, (name, (day, volume, *limit)) in enumerate(zip(names, scans, strict=True)):
            origin = (fractions[i][0] if fractions else day)[0]
            if fractions:
                shifted.append(np.round(fractions[i][0] - origin, _DECIMALS))
                day = _move_before_fractions(day, fractions[i][0])
            day = np.round(day - origin, _DECIMALS)
            start = _find_starting_scan(name, day, volume)
            days.append(day[start:])
            volumes.append(volume[start:])
            limits.append(limit[0][start:] if limit else np.full(len(day) - start, -np.inf))
            growth.append(_compute_log_slope(day[: start + 1], volume[: start + 1]))
        none = np.zeros((len(names), 0))
        return cls(
            np.array(names, object),
            np.arange(len(names)),
            *_pad_scans(days, volumes, limits),
            np.array([len(day) - 1 for day in days]),
            np.array(growth),
            *(pad_fractions(shifted, [f[1] for f in fractions]) if fractions else (none, none)),
        )


def read_cohort(
    volumes: TableSource,
    doses: TableSource | None = None,
    *,
    gy: float | None = None,
    columns: Mapping[str, str] | None = None,
    duplicates: Duplicates = "refuse",
    sheet: str | None = None,
    where: Mapping[str, str] | None = None,
) -> Cohort:
    """Read and join the two tables."""
    own = {role: name for role, name in (columns or {}).items() if role.lower() not in OWN_ROLES}
    read = read_volumes(
        volumes,
        columns=own,
        duplicates=duplicates,
        unit="cm3",
        compare_arms=False,
        sheet=sheet,
        where=where,
    )
    doses = volumes if doses is None and read.has_dose_rows else doses
    if doses is None and gy is not None:
        raise InputError("--gy needs the times of the fractions. Give them with --doses.")
    frame, notes, inputs = read.frame, [*read.cautions, *read.notes], [read.table]
    smallest = frame["volume"][(frame["volume"] > 0) & ~frame["below"]].min()
    limits = np.where(frame["below"], frame["volume"].fillna(smallest), -np.inf)
    if below := int(frame["below"].sum()):
        notes.append(
            f"{below} volumes are under a limit. The population treats them as censored at that "
            f"limit or, where none is given, at the smallest volume ({smallest:g}). As a starting "
            "scan, and in least squares, scores and plots, they count as half the limit, or as 0."
        )
        progress.note(f"{read.table.name}: {notes[-1]}")
    sizes = frame["volume"].fillna(0).to_numpy() * np.where(frame["below"], 0.5, 1)
    firsts = np.flatnonzero(~frame.duplicated(TUMOR_KEYS))
    tumors = frame.iloc[firsts]
    scans = (np.split(x, firsts[1:]) for x in (frame["day"].to_numpy(float), sizes, limits))

    fractions = None
    if doses is not None:
        given = read_doses(doses, start=read.start, gy=gy, columns=columns)
        fractions = _match_fractions(tumors, read, given)
        notes, inputs = [*notes, *given.notes], [*inputs, given.table]
    try:
        cohort = Cohort.from_arrays(_build_names(tumors), list(zip(*scans, strict=True)), fractions)
    except InputError as error:
        raise read.table.refusal(str(error)) from None
    people = pd.factorize(tumors["subject"])[0]
    notes += _describe_jumps(cohort) if cohort.treated else []
    unit = "cm³" if read.has_unit else Cohort.unit
    return replace(cohort, people=people, unit=unit, inputs=(*inputs,), notes=(*notes,))


def build_cohort(days: Any, volumes: Any, fraction_days: Any, doses: Any) -> Cohort:
    """Validate the arrays of one patient. `fraction_days` is None without radiation."""
    scans, fractions = _sort_pairs(days, volumes, "scan", np.inf), None
    if fraction_days is not None:
        fraction_days, doses = _sort_pairs(fraction_days, doses, "fraction", MAX_GY)
        if not doses.any():
            raise InputError("Every dose is 0. Give the dose of each fraction in Gy.")
        fractions = [(fraction_days[doses > 0], doses[doses > 0])]
    return Cohort.from_arrays(["patient"], [scans], fractions)


def _sort_pairs(days: Any, values: Any, kind: str, upper: float) -> tuple[np.ndarray, np.ndarray]:
    days, values = np.atleast_1d(np.asarray(days, float)), np.asarray(values, float)
    if not days.size or days.ndim > 1 or values.shape not in (days.shape, ()):
        raise InputError(f"Give one day and one value for each {kind}, and at least one {kind}.")
    if not (np.isfinite(days + values).all() and (values >= 0).all()):
        raise InputError(f"Each {kind} needs a finite day, and a finite value of 0 or more.")
    if values.max() > upper:
        raise InputError(f"A {kind} of {values.max():g} looks like cGy. Give doses in Gy.")
    order = np.argsort(days, kind="stable")
    return days[order], np.broadcast_to(values, days.shape)[order]


def _describe_jumps(cohort: Cohort) -> list[str]:
    """A note on scans that are more likely a slipped decimal point than growth."""
    rows, scans = np.nonzero(
        cohort.volumes[:, 1:] > _JUMP_RATIO * np.maximum.accumulate(cohort.volumes, 1)[:, :-1]
    )
    if not rows.size:
        return []
    return [
        f"Check patient {cohort.names[rows[0]]!r} on day {cohort.days[rows[0], scans[0] + 1]:g}: "
        f"the volume is over {_JUMP_RATIO} times any before it, and forecasts take that for "
        f"growth. Scans like this: {rows.size}."
    ]


def pad_fractions(
    days: Sequence[np.ndarray], doses: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """One row of days and one of doses per course, in one of a few widths."""
    width = _select_width(max(map(len, days)), _MIN_FRACTION_WIDTH)
    return _pad_rows(days, width, -1), _pad_rows(doses, width, None)


def _pad_scans(
    days: list[np.ndarray], volumes: list[np.ndarray], limits: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    width = 1 + _select_width(max(map(len, days)) - 1, _MIN_SCAN_WIDTH)
    return (
        _pad_rows(days, width, -1),
        _pad_rows(volumes, width, 0),
        _pad_rows(limits, width, None, -np.inf),
    )


def _select_width(count: int, min_width: int) -> int:
    return min_width * 2 ** int(np.ceil(np.log2(max(count / min_width, 1))))


def _pad_rows(
    rows: Sequence[np.ndarray], width: int, fill_from: int | None, fill: float = 0.0
) -> np.ndarray:
    table = np.empty((len(rows), width))
    for out, row in zip(table, rows, strict=True):
        out[: len(row)], out[len(row) :] = row, fill if fill_from is None else row[fill_from]
    return table


def _move_before_fractions(days: np.ndarray, fraction_days: np.ndarray) -> np.ndarray:
    """Where fractions have no time of day, a scan on their day comes before them."""
    whole = np.floor(days)
    untimed = np.all(fraction_days == np.floor(fraction_days))
    return np.where(np.isin(whole, fraction_days), whole, days) if untimed else days


def _find_starting_scan(name: str, days: np.ndarray, volumes: np.ndarray) -> int:
    start = int(np.sum(days <= 0)) - 1
    if start < 0:
        raise InputError(
            f"the first scan of patient {name!r} is {days[0]:g} days after the first fraction, so "
            "the starting volume is unknown. Add a scan up to that fraction, and check that both "
            "tables count days from one origin."
        )
    if volumes[start] == 0:
        raise InputError(
            f"patient {name!r} starts with a volume of 0, from which nothing can grow or shrink. "
            "Delete that row, or that patient."
        )
    return start


def _compute_log_slope(days: np.ndarray, volumes: np.ndarray) -> float:
    days, volumes = days[volumes > 0], volumes[volumes > 0]
    if np.ptp(days) < 1:
        return np.nan
    centred = days - days.mean()
    return float(centred @ np.log(volumes) / (centred @ centred))


def _build_names(tumors: pd.DataFrame) -> list[str]:
    """The patient's name, with the tumor and the arm where it takes them to tell rows apart."""
    parts = ["subject"]
    for part in ("tumor", "arm"):
        if tumors.duplicated([*parts, part]).sum() < tumors.duplicated(parts).sum():
            parts.append(part)
    return [" / ".join(names) for names in zip(*(tumors[part] for part in parts), strict=True)]


def _match_fractions(
    tumors: pd.DataFrame, read: Volumes, given: Fractions
) -> list[tuple[np.ndarray, np.ndarray]]:
    subjects, frame = tumors["subject"], given.frame
    keys, owners = subjects.str.casefold(), frame["owner"].str.casefold()
    if not (unknown := frame[~owners.isin(keys)]).empty:
        raise given.table.refusal(
            f"there are doses for an unknown patient: {_format_first(unknown['owner'])} has no "
            f"volume in {read.table.name}. Spell each patient alike in both tables, or delete "
            "these rows.",
            unknown["row"].min(),
            "patient",
        )
    if not (untreated := subjects[~keys.isin(owners)]).empty:
        raise given.table.refusal(
            f"there are no doses for patient {_format_first(untreated)}. Add the fractions, or "
            f"delete the patient from {read.table.name}."
        )
    if not (split := subjects[tumors.groupby("subject")["arm"].transform("nunique") > 1]).empty:
        raise read.table.refusal(
            f"patient {_format_first(split)} is in two arms, so it is unclear whose the doses are. "
            "Give each patient a name of their own."
        )
    rows, days, doses = (
        owners.groupby(owners).indices,
        frame["day"].to_numpy(),
        frame["dose"].to_numpy(),
    )
    return [(days[rows[key]], doses[rows[key]]) for key in keys]


def _format_first(names: pd.Series) -> str:
    first, *others = names.unique()
    return repr(first) + (f" (and {len(others)} more)" if others else "")

"""From a table of volumes to a study: its limit of quantitation, its day 0 and its arms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from difftumor.errors import InputError
from difftumor.io.volumes import TUMOR_KEYS, Volumes
from difftumor.studies.xenograft.arms import join_names
from difftumor.studies.xenograft.typos import describe_typos

type Start = float | Literal["first"] | None

MAX_TUMORS_PER_MOUSE, MAX_VISITS = 8, 512
_FLOOR_COUNT, _FLOOR_FRACTION = 5, 0.02
_BASELINE_DAYS = 3  # a first volume this close to the start still counts as measured at it
_LATE_FRACTION = 0.25
_MOUSE = ["arm", "subject"]


@dataclass(frozen=True)
class Experiment:
    """A study's measurements, with days counted from the start of treatment.

    Attributes:
        frame: The columns of `Volumes.frame`, from each tumor's baseline on. `below` marks all
            that is under a limit, and `limit` gives that limit. `is_modelled` is false for a
            baseline from long before the start.
        limit: The study's limit of quantitation in mm³, if it has one.
        start: Day 0 in the table's own count; None if each mouse has its own.
        notes: How the table was read.
        cautions: What to know before the answer.
    """

    frame: pd.DataFrame
    weights: pd.DataFrame
    limit: float | None
    start: float | None
    notes: tuple[str, ...]
    cautions: tuple[str, ...]

    @property
    def arms(self) -> list[str]:
        return list(self._indices)

    @cached_property
    def _indices(self) -> dict[Any, Any]:
        indices = self.frame.groupby("arm").indices
        return {arm: indices[arm] for arm in self.frame["arm"].unique()}

    def get_rows(self, *arms: str) -> pd.DataFrame:
        return self.frame.iloc[np.concatenate([self._indices[arm] for arm in arms])]

    def get_plotted_rows(self) -> pd.DataFrame:
        """`frame`, with its limit in place of each volume that is under one."""
        return self.frame.assign(
            volume=self.frame["limit"].where(self.frame["below"], self.frame["volume"])
        )

    def reorder_arms(self, arms: Sequence[str]) -> Experiment:
        return replace(self, frame=self.get_rows(*arms))

    def explain_unfittable(self, arm: str) -> str | None:
        """Why no curve can be fitted to an arm; None if one can."""
        rows = self.get_rows(arm).query("is_modelled")
        if rows["below"].all():
            return "all its volumes are under the limit of quantitation"
        return (
            None if rows.duplicated(TUMOR_KEYS).any() else "none of its tumors was measured twice"
        )


def prepare(volumes: Volumes, limit: float | None = None, start: Start = None) -> Experiment:
    """Determine what is under the limit, and which day is day 0."""
    if limit is not None and not 0 < limit < np.inf:
        raise InputError(f"The limit of quantitation must be a volume over 0 mm³, not {limit}.")
    notes, warnings = list(volumes.notes), [*volumes.cautions, *describe_typos(volumes.frame)]
    if (volumes.frame["arm"] == "").all():
        warnings.append(
            "No column looks like the arm, so all mice form one. If there are several, name the "
            "column with --column arm=NAME."
        )
    frame, weights = (
        t.assign(arm=t["arm"].replace("", "all")) for t in (volumes.frame, volumes.weights)
    )
    frame, limit = _mark_censored(volumes, frame, limit, notes, warnings)
    start_days = _find_start_days(volumes, frame, start, notes)
    frame, weights = (_subtract_start_days(start_days, table) for table in (frame, weights))
    frame = _trim_to_baselines(volumes, frame, notes, warnings)
    frame = _add_slots(volumes, frame)
    common = None if start == "first" else float(start_days.iloc[0])
    return Experiment(frame, weights, limit, common, tuple(notes), tuple(warnings))


def _mark_censored(
    volumes: Volumes,
    frame: pd.DataFrame,
    limit: float | None,
    notes: list[str],
    warnings: list[str],
) -> tuple[pd.DataFrame, float | None]:
    volume, marked = frame["volume"], frame["below"] | (frame["volume"] == 0)
    stated = volume.where(marked & (volume > 0))
    if marked.all() or volume[~marked].max() < (limit or 0):
        raise volumes.table.refusal("every volume is under the limit. Check --limit, and the unit.")
    smallest, reason = volume[volume > 0].min(), "as given"
    is_floor = ~marked & (volume == smallest)
    # A nominal volume that all tumors start with is no floor.
    later = is_floor & frame.duplicated(TUMOR_KEYS)
    is_floor &= is_floor.sum() >= max(_FLOOR_COUNT, _FLOOR_FRACTION * len(frame)) and later.any()
    if is_floor.any() and limit is None:
        limit, reason = smallest, "the floor that the table repeats"
        warnings.append(
            f"The smallest volume, {smallest:g} mm³, occurs {is_floor.sum()} times. It is taken as "
            "the limit of quantitation, not as a measurement. Use --limit to set another."
        )
    elif is_floor.any() and smallest > limit:
        warnings.append(
            f"{is_floor.sum()} volumes of exactly {smallest:g} mm³ are taken as measured."
        )
        is_floor &= False
    elif limit is None and marked.any():
        limit = smallest
        reason = "as the table says" if smallest == stated.min() else "its smallest positive volume"
    if limit is None:
        return frame.assign(limit=np.nan), None
    below = marked | is_floor | (volume < limit)
    notes.append(
        f"The limit of quantitation is {limit:g} mm³ ({reason}). Of {below.sum()} volumes, the "
        "model knows only that they are under their limit."
    )
    limits = stated.fillna(limit).clip(lower=limit)
    return frame.assign(volume=volume.fillna(limit), below=below, limit=limits), float(limit)


def _find_start_days(
    volumes: Volumes, frame: pd.DataFrame, start: Start, notes: list[str]
) -> pd.Series:
    """The day on which each mouse's treatment starts."""
    first = frame.groupby(_MOUSE)["day"].min()
    if start == "first":
        notes.append("Days count from each mouse's first measurement.")
        return first
    if start is None:
        start = max(float(first.min()), 0.0)
        # Dates count from the earliest, so their day 0 is no choice of the lab's.
        is_explicit = first.min() <= 0 and volumes.start is None
        if not is_explicit and (first > start + _BASELINE_DAYS).mean() > _LATE_FRACTION:
            raise volumes.table.refusal(
                f"the mice are first measured from day {first.min():g} to day {first.max():g}, so "
                "the start of treatment is unclear. Give it with --start DAY, or use --start first "
                "to count from each mouse's first measurement."
            )
    if isinstance(start, str) or not np.isfinite(start):
        raise InputError(f"The start must be a day or 'first', not {start!r}.")
    if start or volumes.start is not None:
        date = volumes.start and volumes.start + pd.Timedelta(days=start)
        when = f"{date:%Y-%m-%d}" if date else f"the table's day {start:g}"
        notes.append(f"Days count from {when}, taken as the start of treatment (see --start).")
    return pd.Series(float(start), first.index)


def _subtract_start_days(start_days: pd.Series, table: pd.DataFrame) -> pd.DataFrame:
    offsets = start_days.reindex(pd.MultiIndex.from_frame(table[_MOUSE])).to_numpy()
    # A mouse that was weighed but never measured has no start.
    return table.assign(day=table["day"] - offsets).dropna(subset="day")


def _trim_to_baselines(
    volumes: Volumes, frame: pd.DataFrame, notes: list[str], warnings: list[str]
) -> pd.DataFrame:
    """Keep each tumor from its baseline on: its last volume up to day 0, or else its first."""
    days = frame.groupby(TUMOR_KEYS)["day"]
    is_treated = days.transform("max") >= 0
    kept = frame[is_treated & ~(days.shift(-1) <= 0)]
    kept = kept.assign(is_modelled=kept["day"] >= -_BASELINE_DAYS)
    if not (kept["day"] > 0).any():
        raise volumes.table.refusal(
            "nothing was measured after the start. Check the days and --start."
        )
    if early_count := len(frame) - kept["is_modelled"].sum():
        notes.append(f"{early_count} volumes from before the start are not modelled.")
    if ended_count := len(frame[~is_treated].groupby(TUMOR_KEYS)):
        warnings.append(
            f"{ended_count} tumors were measured only before the start, and are left out."
        )
    first_rows = kept.drop_duplicates(TUMOR_KEYS)
    if len(late := first_rows[first_rows["day"] > max(1, first_rows["day"].min())]):
        names = (
            f"{row['subject']} ({row['arm']}, day {row['day']:g})"
            for row in late.drop_duplicates(_MOUSE).to_dict("records")
        )
        warnings.append(
            f"{len(late)} tumors have a late baseline, as they were first measured after the "
            f"start: {join_names(names)}. Growth is compared over the days that tumors have in "
            "common; response classes count from each tumor's own baseline."
        )
    if kept.groupby(TUMOR_KEYS)["below"].first().mean() > 0.5:
        warnings.append(
            "Most tumors start under the limit. If days count from implantation, give the first "
            "day of treatment with --start."
        )
    return kept


def _add_slots(volumes: Volumes, frame: pd.DataFrame) -> pd.DataFrame:
    """Each measurement's indices in its arm's arrays."""
    frame = frame.assign(
        mouse_slot=(~frame.duplicated(_MOUSE)).groupby(frame["arm"]).cumsum() - 1,
        tumor_slot=(~frame.duplicated(TUMOR_KEYS)).groupby([frame[k] for k in _MOUSE]).cumsum() - 1,
        visit_slot=frame.groupby(TUMOR_KEYS).cumcount(),
    )
    limits = {"tumor_slot": (MAX_TUMORS_PER_MOUSE, "tumors"), "visit_slot": (MAX_VISITS, "visits")}
    for slot, (maximum, unit) in limits.items():
        for _, row in frame[frame[slot] >= maximum].head(1).iterrows():
            cause = f"mouse {row['subject']!r} has over {maximum} {unit}. Check the columns' roles."
            raise volumes.table.refusal(cause, row["row"])
    return frame

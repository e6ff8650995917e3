"""Endpoints that need no model: response classes, doubling times, slopes, areas, body weight."""

from typing import Any

import numpy as np
import pandas as pd

from difftumor.io.volumes import TUMOR_KEYS
from difftumor.studies.xenograft.data import Experiment

FOLDS = {"doubling": 2, "tripling": 3}
# The mRECIST of Gao et al. (2015): what the best and the best average response must stay under.
RESPONSES = {"CR": (-95, -40), "PR": (-50, -20), "SD": (35, 30), "PD": (np.inf, np.inf)}
MIN_WINDOW_FRACTION = 1 / 3  # of a window, that a tumor's measurements must span
_FIRST_RESPONSE_DAY = 10


def find_baseline_day(rows: pd.DataFrame) -> float:
    """The first day by which over half of an arm's tumors were measured."""
    return float(rows.groupby(TUMOR_KEYS)["day"].min().quantile(0.5, interpolation="higher"))


def compute_log_volumes(volumes: np.ndarray, data: Experiment) -> np.ndarray:
    """ln volume. A volume of 0 counts as the limit, and all others as recorded."""
    return np.log(np.where(volumes > 0, volumes, data.limit or np.nan))


def compute_tumor_endpoints(
    data: Experiment, arm: str, until: float, since: float | None = None
) -> pd.DataFrame:
    """One row per tumor. Fold changes run from day `since`, by default the arm's baseline day."""
    arm_rows, rows = data.get_rows(arm), []
    since = find_baseline_day(arm_rows) if since is None else since
    for names, tumor in arm_rows.groupby(TUMOR_KEYS, sort=False):
        days, volumes = tumor["day"].to_numpy(), tumor["volume"].to_numpy()
        row: dict[str, Any] = dict(zip(TUMOR_KEYS, names, strict=True))
        row |= {"baseline": volumes[0], "baseline_day": days[0], "last_day": days[-1]}
        row |= _classify_response(days, 100 * (volumes / (volumes[0] or np.nan) - 1))
        rows.append(row | _summarize_window(days, volumes, data, since, until))
    return pd.DataFrame(rows)


def add_weight_changes(tumors: pd.DataFrame, data: Experiment) -> pd.DataFrame:
    """Join each mouse's lowest and last change of weight to its tumors' rows."""
    weights = compute_weight_changes(data).groupby(["arm", "subject"])["change"]
    changes = weights.agg(worst_weight_change="min", final_weight_change="last")
    return tumors.join(changes, on=["arm", "subject"]) if len(changes) else tumors


def compute_weight_changes(data: Experiment) -> pd.DataFrame:
    """From day 0 on, each body weight's change in % from the mouse's weight at the start."""
    weights = data.weights
    is_first = ~weights.duplicated(["arm", "subject"])
    candidates = weights["weight"].where((weights["day"] <= 0) | is_first)
    baseline = candidates.groupby([weights["arm"], weights["subject"]]).transform("last")
    return weights.assign(change=100 * (weights["weight"] / baseline - 1))[weights["day"] >= 0]


def _classify_response(days: np.ndarray, change: np.ndarray) -> dict[str, Any]:
    is_eligible = days >= _FIRST_RESPONSE_DAY
    is_eligible[0] = False  # a late baseline is no response
    averages = change.cumsum() / np.arange(1, len(days) + 1)
    best, average = (
        np.fmin.reduce(x, where=is_eligible, initial=np.nan) for x in (change, averages)
    )
    classes = (name for name, (a, b) in RESPONSES.items() if best < a and average < b)
    # The values that Gao et al. published skip day 10, although their definition includes it.
    is_later = days > _FIRST_RESPONSE_DAY
    return {
        "best_response": best,
        "best_average_response": average,
        "response": next(classes, ""),
        "best_average_after_day_10": np.fmin.reduce(averages, where=is_later, initial=np.nan),
    }


def _summarize_window(
    days: np.ndarray, volumes: np.ndarray, data: Experiment, since: float, until: float
) -> dict[str, Any]:
    """Outside its measurements a tumor follows its own slope: survivors alone would mislead."""
    logs, is_inside = compute_log_volumes(volumes, data), days <= until
    span = min(days[-1], until) - max(days[0], since)
    is_usable = is_inside.sum() > 1 and span > 0 and span >= MIN_WINDOW_FRACTION * (until - since)
    slope = np.polyfit(days[is_inside], logs[is_inside], 1)[0] if is_usable else np.nan

    def estimate_volume(day: float) -> float:
        distance = day - np.clip(day, days[0], days[-1])
        return np.exp(np.interp(day, days, logs) + (slope * distance if distance else 0))

    initial = volumes[days == since][0] if since in days else estimate_volume(since)
    row: dict[str, Any] = {}
    for name, fold in FOLDS.items():
        threshold = fold * ((volumes[0] if np.isnan(initial) else initial) or np.nan)
        is_reached = (volumes >= threshold) & (days > since)
        row[f"{name}_day"] = days[is_reached.argmax()] if is_reached.any() else np.nan
    final = estimate_volume(until) if is_usable else np.nan
    is_inside &= days > 0
    at_start = volumes[0] if days[0] <= 0 else estimate_volume(0)
    area = np.trapezoid(
        np.r_[at_start, volumes[is_inside], final], np.r_[0, days[is_inside], until]
    )
    return row | {
        "slope": slope,
        "start_volume": initial,
        "end_volume": final,
        "fold_change": final / (initial or data.limit or np.nan),
        "auc": area,
        "carried_on": bool(is_usable and days[-1] < until),
    }

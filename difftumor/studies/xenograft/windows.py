"""Growth compared over common days: each pair of tumors, for as long as both were measured.

Where growth slows, a tumor that is followed for longer has a lower mean rate. Within a common
window, two tumors that follow one law have the same distribution, whatever that law is.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import pandas as pd

from difftumor.io.volumes import TUMOR_KEYS
from difftumor.statistics.means import Estimate, average_pairs
from difftumor.studies.xenograft.data import Experiment
from difftumor.studies.xenograft.endpoints import MIN_WINDOW_FRACTION, compute_log_volumes

type Statistic = Literal["slope", "change"]


class CommonWindows:
    """The slope and the change of each tumor's ln volume, in the days that it shares with another.

    Args:
        rows: Of `data.frame`, sorted by mouse within each arm.
        until: The last day of any window.
    """

    def __init__(self, data: Experiment, rows: pd.DataFrame, until: float = np.inf) -> None:
        groups = rows.groupby(TUMOR_KEYS, sort=False)
        tumors = groups["day"].agg(["min", "max"]).clip(upper=until).reset_index()
        # Tumors with the same first and last day share their windows.
        self._spans, self._span_indices = np.unique(
            tumors[["min", "max"]].to_numpy(), axis=0, return_inverse=True
        )
        self._indices: Mapping = tumors.groupby("arm").indices
        self._is_first_of_mouse = ~tumors.duplicated(["arm", "subject"]).to_numpy()
        self._values = np.array(
            [
                self._summarize_window(
                    x["day"].to_numpy(), compute_log_volumes(x["volume"].to_numpy(), data)
                )
                for _, x in groups
            ]
        )

    def compare(self, arm: str, versus: str, statistic: Statistic) -> tuple[Estimate, float]:
        """Estimate `arm` minus `versus`, with the mouse as the unit; and return a p-value.

        Slopes that are all positive are tested as square roots. That lies between raw slopes, which
        suit measurement error, and their logarithms, which suit rates that vary by a factor.
        """
        if arm not in self._indices or versus not in self._indices:
            return Estimate(np.nan, np.nan, np.nan), 1.0
        first, second = self._indices[arm], self._indices[versus]
        row = ("slope", "change").index(statistic)
        a = self._values[first][:, :, self._span_indices[second]]
        b = self._values[second][:, :, self._span_indices[first]].T
        durations = a[:, 2]
        is_usable = durations > 0
        if is_usable.any():
            is_usable &= durations >= MIN_WINDOW_FRACTION * np.median(durations[is_usable])

        def sum_by_mouse(values: np.ndarray) -> np.ndarray:
            values = np.where(is_usable, values, 0.0)
            for axis, indices in enumerate((first, second)):
                values = np.add.reduceat(
                    values, np.flatnonzero(self._is_first_of_mouse[indices]), axis
                )
            return values

        with np.errstate(invalid="ignore"):
            a, b = (sum_by_mouse(x[:, row]) / sum_by_mouse(np.ones(1)) for x in (a, b))
        estimate = average_pairs(a - b)
        if statistic == "slope" and not (np.fmin(a, b) <= 0).any():
            roots = average_pairs(np.sqrt(a) - np.sqrt(b))
            return estimate, roots.p_value if roots.value * estimate.value > 0 else 1.0
        return estimate, estimate.p_value

    def _summarize_window(self, days: np.ndarray, logs: np.ndarray) -> np.ndarray:
        """The slope, the change and the duration (rows) within each of the spans (columns)."""
        # Visits outside a window move to its bounds, where the volume is interpolated.
        t = days.clip(*self._spans.T[..., None])
        y, weights = np.interp(t, days, logs), np.diff(t, prepend=-np.inf) > 0
        centered = (t - t.mean(1, where=weights, keepdims=True)) * weights
        with np.errstate(invalid="ignore"):
            slopes = (centered * (y - y[:, :1])).sum(1) / (centered**2).sum(1)
        return np.array([slopes, y[:, -1] - y[:, 0], t[:, -1] - t[:, 0]])

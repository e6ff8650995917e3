"""Volumes that are probably mistyped, such as by a lost decimal point."""

import numpy as np
import pandas as pd

from difftumor.io.volumes import TUMOR_KEYS
from difftumor.studies.xenograft.arms import join_names

_MIN_FACTOR = 5.0  # from the line through the two nearest volumes
_MIN_JUMP = 3.0  # from each adjacent volume
_MIN_VOLUME = 50.0  # mm³; calipers give smaller ones only to within such factors


def describe_typos(frame: pd.DataFrame) -> list[str]:
    """A warning that names each volume of `Volumes.frame` that is far off its tumor's curve."""
    logs = frame["volume"].where((frame["volume"] > 0) & ~frame["below"]).transform(np.log)
    groups = frame.assign(log=logs).groupby(TUMOR_KEYS, sort=False)[["day", "log"]]
    neighbors = {offset: groups.shift(-offset) for offset in (-2, -1, 1, 2)}

    def find_outliers(near: pd.DataFrame, far: pd.DataFrame, *adjacent: pd.DataFrame) -> pd.Series:
        slope = (far["log"] - near["log"]) / (far["day"] - near["day"])
        residual = logs - near["log"] - slope * (frame["day"] - near["day"])
        is_outlier = abs(residual) > np.log(_MIN_FACTOR)
        for rows in adjacent:
            is_outlier &= np.sign(residual) * (logs - rows["log"]) > np.log(_MIN_JUMP)
        return is_outlier & (np.minimum(near["log"], far["log"]).clip(logs) > np.log(_MIN_VOLUME))

    is_typo = find_outliers(neighbors[-1], neighbors[1], neighbors[-1], neighbors[1])
    # A first or last volume is judged by extrapolation, which a typo elsewhere would distort.
    has_typo = is_typo.groupby([frame[key] for key in TUMOR_KEYS]).transform("any")
    for side in (1, -1):
        is_end = neighbors[-side]["day"].isna() & ~has_typo
        is_typo |= is_end & find_outliers(neighbors[side], neighbors[2 * side], neighbors[side])
    items = [
        f"row {row['row']} ({row['subject']}, day {row['day']:g}: {row['volume']:g} mm³)"
        for row in frame[is_typo].to_dict("records")
    ]
    if not items:
        return []
    return [
        f"Probable typo in {join_names(items)}: over {_MIN_FACTOR:g} times above or below the "
        "same tumor's adjacent volumes. It is used as it stands, so check it."
    ]

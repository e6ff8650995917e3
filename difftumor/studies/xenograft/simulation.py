"""Simulated xenograft studies with a known truth."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

LIMIT, HUMANE_LIMIT, START_VOLUME = 10.0, 800.0, 100.0  # mm³
DOSING_DAYS = 21
VISITS = np.sort(np.append(np.arange(0, 121, 7), np.arange(3, 121, 7)))


class Truth(NamedTuple):
    """An arm's features. It only grows if `regression_days`, the day of the nadir, is 0."""

    regrowth_rate: float
    regression_days: float = 0.0
    nadir_volume: float = START_VOLUME
    regression_rate: float = 0.0
    p_no_regrowth: float = 0.0
    delay_days: float = 0.0


# The estimates of Zhao et al. (2011), Table 1.
ARMS = {
    "Control": Truth(0.06),
    "AZD7762": Truth(0.05),
    "GEM": Truth(0.05),
    "GEM+AZD7762": Truth(0.05),
    "1Gy": Truth(0.06),
    "AZD7762+1Gy": Truth(0.06, 26, 186, 0.005),
    "GEM+1Gy": Truth(0.07, 27, 206, 0.005),
    "GEM+AZD7762+1Gy": Truth(0.07, 22, 80, 0.04),
    "2Gy": Truth(0.07, 34, 8, 0.16, 0.25),
    "AZD7762+2Gy": Truth(0.04, 33, 8, 0.15, 0.25),
    "GEM+2Gy": Truth(0.09, 32, 16, 0.13),
    "GEM+AZD7762+2Gy": Truth(0.06, 40, 3, 0.16, 0.25),
}


def simulate_study(
    arms: Mapping[str, Truth] = ARMS, seed: int = 0, mice: int | None = None
) -> pd.DataFrame:
    """A table as a lab keeps it: two flanks, twice a week, to day 120.

    Once dosing is over, a mouse leaves when one of its tumors reaches 800 mm³.

    Args:
        mice: Per arm; by default 6 and 7 in turn.
    """
    random, rows, number = np.random.default_rng(seed), [], 0
    for index, (arm, truth) in enumerate(arms.items()):
        for _ in range(mice or 6 + index % 2):
            number += 1
            volumes = _mouse(truth, random)
            too_large = (volumes >= HUMANE_LIMIT).any(0) & (VISITS >= DOSING_DAYS)
            last = np.append(np.flatnonzero(too_large), len(VISITS))[0]
            weights = random.normal(24, 1.5) + 0.02 * VISITS + random.normal(0, 0.3, len(VISITS))
            rows += [
                (arm, number, flank, day, f"{volume:.1f}" if volume >= LIMIT else "<10", weight)
                for flank, course in zip(("left", "right"), volumes, strict=True)
                for day, volume, weight in zip(
                    VISITS[: last + 1], course, weights.round(1), strict=False
                )
            ]
    return pd.DataFrame(
        rows, columns=["Treatment", "Mouse", "Flank", "Day", "Volume (mm3)", "Weight (g)"]
    )


def _mouse(truth: Truth, random: np.random.Generator) -> np.ndarray:
    rates = [truth.regression_rate, truth.regrowth_rate]
    falling, rising = rates * np.exp(random.normal(0, 0.25, 2))
    nadir = random.normal(np.log2(truth.nadir_volume), 0.5, (2, 1))
    since = VISITS - random.normal(truth.regression_days, 4 * (truth.regression_days > 0), (2, 1))
    regrows = (since >= 0) & (random.random((2, 1)) >= truth.p_no_regrowth)
    early = (falling + rising) * (truth.delay_days - VISITS).clip(0)
    curve = nadir + np.where(regrows, rising, -falling) * since - early
    return 2 ** random.normal(curve, 0.25)

"""A simulated NONMEM table of mice, of which two thirds get a drug."""

from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.studies.growth.analysis import GrowthDetails, run_growth
from difftumor.studies.result import Result

_DAYS = np.array([0.0, 3, 7, 10, 14, 17, 21, 24, 28])
_DOSE_DAYS = np.arange(1.0, 23, 3)


def simulate_mice(seed: int, mouse_count: int = 18) -> pd.DataFrame:
    """Exponential growth, and doses that each kill at once, with an effect that wanes."""
    rng, rows = np.random.default_rng(seed), []
    for mouse in range(1, mouse_count + 1):
        initial, rate, potency = np.exp(rng.normal(np.log([100, 0.09, 0.008]), [0.3, 0.2, 0.3]))
        dose = (0, 25, 50)[mouse % 3]
        exposure = dose * (_DAYS[:, None] > _DOSE_DAYS) @ np.exp(-0.06 * _DOSE_DAYS)
        volumes = initial * np.exp(
            rate * _DAYS - potency * exposure + rng.normal(0, 0.1, len(_DAYS))
        )
        rows += [
            (mouse, day, round(size, 1), None, None, None)
            for day, size in zip(_DAYS, volumes, strict=True)
        ]
        rows += [(mouse, _DOSE_DAYS[0], None, dose, len(_DOSE_DAYS) - 1, 3)] * (dose > 0)
    table = pd.DataFrame(rows, columns=["ID", "TIME", "DV", "AMT", "ADDL", "II"])
    return table.sort_values(["ID", "TIME"], ignore_index=True)


def write_example(folder: Path, seed: int) -> str:
    simulate_mice(seed).to_csv(folder / "mice.csv", index=False, na_rep=".", float_format="%g")
    return "difftumor growth mice.csv --models claret,stein --backtest"


def demo(folder: Path, seed: int) -> Result[GrowthDetails]:
    return run_growth(folder / "mice.csv", models=["claret", "stein"], backtest=True, seed=seed)

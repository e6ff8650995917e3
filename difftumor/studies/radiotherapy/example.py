"""A simulated cohort under daily fractions, a new patient, and two schedules to compare."""

from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.core import runtime
from difftumor.io.folders import write_table
from difftumor.methods.two_stage import predict_rows
from difftumor.models.radiotherapy import Course, Radiotherapy
from difftumor.studies.radiotherapy.backtest import run_radiotherapy_backtest
from difftumor.studies.result import Result

MEDIANS = {"growth_rate": 0.015, "radiosensitivity": 0.08, "clearance_rate": 0.035}
_LOG_SD, _NOISE, _WALK = 0.45, 0.04, 0.015
_WEEKDAYS = np.array([day for day in range(47) if day % 7 < 5], float)
_NEW_PATIENT_DAY = 16


def simulate_cohort(count: int, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables of volumes and doses: 30 to 35 fractions of 2 Gy, and 4 to 6 weekly scans."""
    runtime.configure_once()
    rng = np.random.default_rng(seed)
    values = np.array(list(MEDIANS.values())) * rng.lognormal(0, _LOG_SD, (count, 3))
    days = np.column_stack([np.zeros(count), 7 * np.arange(1, 7) + rng.integers(-1, 2, (count, 6))])
    doses = 2.0 * (np.arange(len(_WEEKDAYS)) < rng.integers(30, 36, (count, 1)))
    fraction_days, starts = np.tile(_WEEKDAYS, (count, 1)), rng.lognormal(np.log(18), 0.7, count)
    course = Course(days, fraction_days, doses, starts, np.zeros(count))
    true = predict_rows(Radiotherapy(), values, course)
    true = true * np.exp(np.cumsum(rng.normal(0, _WALK * np.sqrt(np.diff(days, prepend=0))), 1))

    # A planning scan comes first, and the table counts days from it.
    wait = rng.integers(8, 20, (count, 1))
    true = np.hstack([starts[:, None] * np.exp(-values[:, :1] * wait), true])
    days = np.hstack([np.zeros((count, 1)), days + wait])
    measured = np.round(true * rng.lognormal(0, _NOISE, true.shape), 2)
    taken = np.arange(days.shape[1]) < rng.choice([6, 7, 8], (count, 1), p=[0.1, 0.3, 0.6])
    names = np.array([f"P{number + 1}" for number in range(count)])
    scans = {
        "patient": names[taken.nonzero()[0]],
        "day": days[taken],
        "volume (cm3)": measured[taken],
    }
    given = doses > 0
    fractions = {
        "patient": names[given.nonzero()[0]],
        "day": (fraction_days + wait)[given],
        "dose (Gy)": doses[given],
    }
    return pd.DataFrame(scans), pd.DataFrame(fractions)


def write_example(folder: Path, seed: int) -> str:
    volumes, doses = simulate_cohort(21, seed)
    new = "P21"
    last_day = doses.loc[doses["patient"] == new, "day"].min() + _NEW_PATIENT_DAY
    rest = _WEEKDAYS[_WEEKDAYS >= _NEW_PATIENT_DAY]
    schedules = [
        pd.DataFrame({"schedule": "larger fractions", "day": rest[:14], "dose (Gy)": 2.75}),
        pd.DataFrame(
            {"schedule": "twice daily", "day": np.sort([*rest, *rest + 0.25]), "dose (Gy)": 1.15}
        ),
    ]
    tables = {
        "volumes": volumes[volumes["patient"] != new],
        "doses": doses[doses["patient"] != new],
        "new_volumes": volumes[(volumes["patient"] == new) & (volumes["day"] <= last_day)],
        "new_doses": doses[doses["patient"] == new],
        "schedules": pd.concat(schedules),
    }
    for name, table in tables.items():
        write_table(table, folder / f"{name}.csv")
    return "difftumor radiotherapy backtest volumes.csv --doses doses.csv"


def demo(folder: Path, seed: int) -> Result:
    return run_radiotherapy_backtest(folder / "volumes.csv", folder / "doses.csv", seed=seed)

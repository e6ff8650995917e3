"""Backtest on three rats.

`difftumor forecast --backtest` forecasts each visit from the fourth on, from earlier visits only.
The method was developed with these three series in view, so new data may score worse.
"""

import tempfile

import pandas as pd

from benchmarks.harness import SCRATCH, Row, data, time_command
from difftumor.studies.forecast.tables import scores

TARGETS = {"default": ("under 7.4%; aim 5%", "above 0.894")}


def run():
    tables = []
    with tempfile.TemporaryDirectory() as cache:
        for rat in ("rat05", "rat06", "rat09"):
            folder, out = data("rat_glioma", rat), SCRATCH / f"backtest-{rat}"
            inputs = folder / "visits.csv", "--brain", folder / "brain.nii.gz"
            cost = time_command("forecast", *inputs, "--backtest", "--out", out, cache=cache)
            state = "after the rats above" if tables else "empty cache"
            yield Row(f"{rat}, {state}", f"{cost} ({cost.cpu_seconds:.0f} CPU s)")
            tables.append(pd.read_csv(out / "forecasts.csv"))
    for row in scores(pd.concat(tables, ignore_index=True)).itertuples():
        error, dice = TARGETS.get(row.method, ("", ""))
        yield Row(
            f"{row.method}: mean absolute area error", f"{row.mean_absolute_error:.1%}", error
        )
        if pd.notna(row.dice):
            yield Row(f"{row.method}: mean Dice", f"{row.dice:.3f}", dice)
        if pd.notna(row.covered):
            yield Row(
                "90% intervals that cover", f"{row.covered:.0f} of {row.forecasts}", "9 of 12"
            )
            yield Row("mean interval score", f"{row.interval_score:.1f} mm²")

"""Killed and resumed.

Each command runs on its simulated example, with a warm compilation cache. It is killed with SIGKILL
at a random moment and run again, ten times in all, and its tables are compared byte for byte with
those of an undisturbed run.
"""

import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row
from difftumor.io.folders import read_record
from difftumor.io.replacement import check_unedited_result

JOBS = [
    ("opal", "opal visits.csv --brain brain.nii.gz --models RD01", 3),
    ("opal", "opal visits.csv --brain brain.nii.gz --models RD01 --sampler smc", 2),
    ("invasion", "invasion profiles.csv --method abc-bcd --particles 2000", 2),
    ("radiotherapy", "radiotherapy backtest volumes.csv --doses doses.csv", 1),
    ("glioblastoma", "glioblastoma extent cases", 2),
]


def command(arguments, out):
    return [sys.executable, "-m", "difftumor", *arguments.split(), "--out", out]


def finish(arguments, out):
    started = time.perf_counter()
    subprocess.run(command(arguments, out), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def tables(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}


def trial(arguments, out, delay):
    """Whether the kill left no half-written folder, and whether the rerun gave the same tables."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command(arguments, out), timeout=delay, stdout=subprocess.DEVNULL)
    # Rejects a directory that differs from its own list of files.
    check_unedited_result(Path(out), read_record(Path("whole"))["command"])
    whole = not Path(out).exists() or tables(out) == tables("whole")
    finish(arguments, out)
    return whole, tables(out) == tables("whole") and not list(Path().glob(f".{out}*"))


def run():
    moments = random.Random(0)
    for study, arguments, kills in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            finish(f"example {study}", os.fspath(Path(folder, "in")))
            with contextlib.chdir(Path(folder, "in")):
                seconds = min(finish(arguments, "whole") for _ in range(2))
                trials = [
                    trial(arguments, f"out{n}", moments.uniform(0, seconds)) for n in range(kills)
                ]
        whole, same = map(sum, zip(*trials, strict=True))
        measured = f"{same} of {kills} the same; {kills - whole} half-written"
        yield Row(f"`{arguments}`", measured, "all; none")

"""What benchmarks share: result rows, timers and the place of the public data."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

PAGES = Path(__file__).parents[1] / "docs" / "benchmarks"
SCRATCH = Path(__file__).parents[1] / "results" / "benchmarks"


class Row(NamedTuple):
    what: str
    measured: str
    target: str = ""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_gb: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_gb:.1f} GB"


def data(*parts):
    """A path in the folder of public data sets."""
    if not os.environ.get("DIFFTUMOR_DATA"):
        sys.exit("Set DIFFTUMOR_DATA to the folder of public data sets; see docs/data.md.")
    return Path(os.environ["DIFFTUMOR_DATA"], *parts)


def best_times(functions, repeats=3, clock=time.perf_counter):
    """Each function's shortest warm call, in seconds. They must wait for their results.

    They take turns, so that a slow spell of the machine is shared.
    """
    times = [[] for _ in functions]
    for _ in range(repeats + 1):
        for function, own in zip(functions, times, strict=True):
            started = clock()
            function()
            own.append(clock() - started)
    return [min(own[1:]) for own in times]


def best_time(function, repeats=3, clock=time.perf_counter):
    return best_times([function], repeats, clock)[0]


def time_python(*arguments, cache=None):
    """The cost of a new Python process; with an empty compilation cache unless one is given."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache or empty)}
        started = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)


def time_command(*arguments, cache=None):
    """`time_python` for a `difftumor` command."""
    return time_python("-m", "difftumor", *arguments, cache=cache)

"""Starting and refusing.

A refusal is that of a table with none of the wanted columns, the slowest of all commands.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, best_time

REFUSING = [
    *("opal {0} --brain {0}", "forecast {0} --brain {0} --backtest", "simulate {0}"),
    *("xenograft {0}", "radiotherapy backtest {0}", "invasion {0}", "glioblastoma regress {0}"),
]


def seconds_to_exit(arguments, code):
    def call():
        command = [sys.executable, "-m", "difftumor", *arguments.split()]
        assert subprocess.run(command, capture_output=True).returncode == code, arguments

    return best_time(call, repeats=1)


def run():
    yield Row("`difftumor --help`", f"{seconds_to_exit('--help', 0):.2f} s", "0.5 s")
    with tempfile.TemporaryDirectory() as folder:
        (wrong := Path(folder, "wrong.csv")).write_text("a,b\n1,2\n")
        slowest = max(seconds_to_exit(line.format(wrong), 2) for line in REFUSING)
        yield Row("a refusal", f"{slowest:.1f} s", "3 s")

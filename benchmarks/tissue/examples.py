"""The two examples of `difftumor simulate`, through the command line.

Times include start-up, the files and the page; the cold ones also compiling.
"""

import tempfile

import pandas as pd

from benchmarks.harness import SCRATCH, Row, time_command
from difftumor.studies.simulate.example import write_example

CASES = {
    "glioma": ("treated 3-D glioma at 2 mm, 240 days", ""),
    "vascular": ("mixture model, 128 × 128, to a vascularised tumor", "60 s"),
}


def run():
    folder = SCRATCH / "simulate"
    folder.mkdir(parents=True, exist_ok=True)
    write_example(folder, 0)
    for name, (what, target) in CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            command = "simulate", folder / f"{name}.toml", "--out", folder / name
            cold, warm = (time_command(*command, cache=cache) for _ in range(2))
        yield Row(what, f"cold {cold} ({cold.cpu_seconds:.0f} CPU s); warm {warm}", target)
    last = pd.read_csv(folder / "vascular" / "series.csv").iloc[-1]
    counts = ", ".join(f"{last[name]:.0f} {name}" for name in ("sprouts", "branches", "joins"))
    yield Row("its vessels", counts)

"""Speed.

Whole commands, from start to written report, on the BraTS case with the largest tumor. Cold runs
have an empty compilation cache, as after installation.
"""

import os
import tempfile
from unittest import mock

from benchmarks.glioblastoma.regression import simulate
from benchmarks.harness import Row, best_time, data, time_command
from difftumor.studies import glioblastoma as steps

LARGEST = "Brats18_2013_20_1"


def time_commands(*commands):
    """Each (name, arguments, target) in turn, with caches that start empty."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        for name, arguments, target in commands:
            cost = time_command(
                "glioblastoma", *arguments, "--out", tempfile.mkdtemp(dir=cache), cache=cache
            )
            yield Row(name, f"{cost}; {cost.cpu_seconds:.0f} CPU s", target)


def run():
    case = data("glioblastoma", "brats", LARGEST)
    table = data("glioblastoma", "TCGA_GBM_radiomicFeatures.csv")
    survival = "regress", table, "--join", table.with_name("tcga_survival.csv")
    yield from time_commands(
        ("segment, one case", ("segment", case), "at most 15 s"),
        ("extent, one case, cold", ("extent", case), ""),
        ("extent, one case, warm", ("extent", case), ""),
        ("associate, TCGA-GBM", ("associate", table), ""),
        ("regress, TCGA-GBM survival with cross-validation, cold", survival, "at most 120 s"),
    )
    seconds = best_time(lambda: steps.run_glioblastoma_segment(case), 1)
    yield Row("segment in Python, warm", f"{seconds:.1f} s")
    for patients in (100, 1000):
        own = simulate(0, patients=patients)
        seconds = best_time(lambda own=own: steps.run_glioblastoma_regress(own, outcome="y"), 1)
        yield Row(f"regress in Python, warm, {patients} simulated patients", f"{seconds:.1f} s")

"""Convergence of simulated 12-arm studies.

The example's design with the seeds 0 to 19, in one process, so that only the first study compiles.
Times are for `run_xenograft`, without the report.
"""

import time

import numpy as np

from benchmarks.harness import Row
from benchmarks.xenograft.coverage import check_coverage
from difftumor.studies.xenograft import run_xenograft
from difftumor.studies.xenograft.simulation import ARMS, simulate_study

COUNT = 20


def run():
    seconds, covered, converged_count = [], [], 0
    for seed in range(COUNT):
        start_time = time.process_time()
        result = run_xenograft(simulate_study(seed=seed))
        seconds.append(time.process_time() - start_time)
        converged_count += result.converged
        covered += list(check_coverage(result.tables["arms"], ARMS))
    yield Row("converged", f"{converged_count} of {COUNT}", "all")
    times = f"median {np.median(seconds):.0f} s; longest {max(seconds):.0f} s"
    yield Row("CPU time", times, "60 s")
    yield Row("90% intervals that cover", f"{np.mean(covered):.1%} of {len(covered)}", "85–95%")

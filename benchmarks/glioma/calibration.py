"""Calibration.

Simulation-based calibration of importance sampling, OPAL's sampler: RD01 on the design of rat09,
with 100 data sets simulated from the prior. The p-value is that of uniform ranks.
"""

from benchmarks.glioma import rat
from benchmarks.harness import Row
from difftumor import importance_sampling, simulation_based_calibration


def run():
    problem = rat.problem("RD01", rat.calibration())
    found = simulation_based_calibration(problem, importance_sampling)
    for row in found.table.itertuples():
        measured = f"p = {row.p_value:.2f}; 90% intervals cover {row.coverage:.0%}"
        yield Row(f"`{row.parameter}`", measured, "p above 0.01")
    yield Row("fits that did not converge", f"{found.unconverged} of {len(found.ranks)}")

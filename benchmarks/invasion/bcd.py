"""ABC-BCD with 10,000 particles.

`run_invasion(converged.csv, method="abc-bcd")` with five seeds.
The error is that of the worst parameter. Before the polish, it is that of the mean of the 1,000
particles on record.
"""

import numpy as np

from benchmarks.harness import Row
from benchmarks.invasion.reference import bcd_errors, converged, worst
from difftumor.studies.invasion import run_invasion


def run():
    found = []
    for seed in range(5):
        fit = run_invasion(converged(), method="abc-bcd", seed=seed).details.fit
        published, polished = bcd_errors(fit)
        found.append(np.abs([published, polished]).max(1))
        solves = fit.diagnostics["solves"]
        measured = f"{worst(polished)}; before the polish {worst(published)}; {solves:,} solves"
        yield Row(f"seed {seed}", measured)
    published, polished = np.median(found, 0)
    yield Row("median error", f"{polished:.1%}", "at most 5%")
    yield Row("the same after the published stages alone", f"{published:.1%}", "the paper's 4.6%")

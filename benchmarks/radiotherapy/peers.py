"""Time of fits per patient, beside SciPy.

The model with two compartments and exponential growth is fitted to 10,000 simulated patients within
the paper's bounds. difftumor descends from eight starts. SciPy's `least_squares` descends from one,
on the closed form in NumPy and on one core; its time is scaled up from the first 1,000 patients.
"""

import time

import numpy as np
from scipy.optimize import least_squares

from benchmarks.harness import Row
from difftumor.io.courses import read_cohort
from difftumor.models.radiotherapy import Radiotherapy
from difftumor.studies.radiotherapy import paper
from difftumor.studies.radiotherapy.example import simulate_cohort

COUNT, TIMED = 10_000, 1_000
MODEL = Radiotherapy()
LOWER, UPPER = np.log([paper.BOUNDS[name] for name in MODEL.parameters]).T


def scipy_fit(cohort, row, start=0.5):
    """The least sum of squares from a start, which is a share of the way between the bounds."""
    scans, given = cohort.seen[row], cohort.doses[row] > 0
    days, observed = cohort.days[row, 1:][scans], cohort.relative[row, scans]
    times, doses = cohort.fraction_days[row, given], cohort.doses[row, given]
    effects, since = doses * (1 + doses / 10), days[:, None] - times
    after, before = since > 0, np.cumsum(effects) - effects
    since, total = since * after, after @ effects

    def residuals(point):
        growth, alpha, clearance = np.exp(point)
        killed = np.exp(growth * times - alpha * before) * -np.expm1(-alpha * effects)
        dead = (after * np.exp(-clearance * since)) @ killed
        return np.exp(growth * days - alpha * total) + dead - observed

    first = LOWER + start * (UPPER - LOWER)
    return 2 * least_squares(residuals, first, bounds=(LOWER, UPPER)).cost


def timed(function):
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return np.array([time.perf_counter() - wall, time.process_time() - cpu])


def run():
    cohort = read_cohort(*simulate_cohort(COUNT))
    first, own = (timed(lambda: paper.fit_patients(MODEL, cohort)) for _ in range(2))
    peer = timed(lambda: [scipy_fit(cohort, row) for row in range(TIMED)]) * COUNT / TIMED
    yield Row("difftumor, first call and warm", f"{first[0]:.1f} s and {own[0]:.1f} s")
    yield Row("SciPy", f"{peer[0]:.0f} s")
    yield Row("times as fast, warm", f"{peer[0] / own[0]:.1f}", "at least 10")
    yield Row("the same by CPU time", f"{peer[1] / own[1]:.1f}")

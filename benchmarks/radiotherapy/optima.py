"""Optima of fits per patient, beside SciPy.

The same 10,000 simulated patients and model as for the time of these fits. An optimum is worse if
its sum of squares is higher by more than one part in a million.
"""

import numpy as np

from benchmarks.harness import Row
from benchmarks.radiotherapy.peers import COUNT, MODEL, scipy_fit
from difftumor.io.courses import read_cohort
from difftumor.studies.radiotherapy import paper
from difftumor.studies.radiotherapy.example import simulate_cohort

THOROUGH = 1_000


def run():
    cohort = read_cohort(*simulate_cohort(COUNT))
    fits, rng = paper.fit_patients(MODEL, cohort), np.random.default_rng(0)
    one = np.array([scipy_fit(cohort, row) for row in range(COUNT)])
    more = [
        [scipy_fit(cohort, row, start) for start in rng.random((4, 3))] for row in range(THOROUGH)
    ]
    five = np.minimum(one[:THOROUGH], np.min(more, axis=1))
    for name, peer in (("from one start", one), ("from five starts", five)):
        own = fits.sum_of_squares[: len(peer)]
        no_worse, better = np.mean(own <= peer * (1 + 1e-6)), np.mean(own < peer * 0.99)
        text = f"{no_worse:.2%} of {len(peer):,}; over 1% better in {better:.1%}"
        yield Row(f"no worse than SciPy {name}", text, "at least 99.9%")
    yield Row("fits that settled", f"{fits.converged.mean():.2%}")

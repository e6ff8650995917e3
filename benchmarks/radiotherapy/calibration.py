"""Coverage of 90% intervals on simulated cohorts.

The simulation has log-normal parameters and Gaussian errors, so it is not the population model
itself. Each of 40 cohorts of a size is fitted, and forecasts five new patients from their first
three scans.
"""

import numpy as np

from benchmarks.harness import Row
from difftumor.io.courses import read_cohort
from difftumor.studies.radiotherapy.example import MEDIANS, simulate_cohort
from difftumor.studies.radiotherapy.population import fit_populations, forecast_cases, select_models

COHORTS, NEW = 40, 5


def run():
    new = read_cohort(*simulate_cohort(COHORTS * NEW, seed=100))
    cases = new.hide_scans(np.full(len(new), 2))
    for size in (5, 20, 50):
        every = read_cohort(*simulate_cohort(COHORTS * size, seed=size))
        cohorts = [every[rows] for rows in np.arange(len(every)).reshape(COHORTS, size)]
        fitted = fit_populations(select_models(True, None)[0], cohorts, seed=0)
        found = forecast_cases([p for p in fitted for _ in range(NEW)], cases, 0.9, 0, 1024)
        lower, *_, upper = found.volumes["default"]
        inside = (lower <= new.volumes[:, 1:]) & (new.volumes[:, 1:] <= upper)
        yield Row(f"{size} patients: later scans", f"{inside[new.seen & ~cases.seen].mean():.1%}")

        fits = [population.fits[0] for population in fitted]
        ranks = np.array([[np.mean(f.samples[n] < x) for n, x in MEDIANS.items()] for f in fits])
        text = ", ".join(f"{x:.0%}" for x in np.mean(abs(ranks - 0.5) < 0.45, axis=0))
        yield Row(f"{size} patients: the population's median λ, α and c", text)
        converged_count = sum(fit.converged for fit in fits)
        yield Row(f"{size} patients: fits that converged", f"{converged_count} of {COHORTS}")

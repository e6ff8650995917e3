"""Time against the number of subjects.

Simulated Gompertz growth with two correlated effects and 8 visits for each mouse. Each figure is
the CPU time of a warm `fit_mixed_effects`.
"""

import time

import numpy as np

import difftumor as dt
from benchmarks.harness import Row, best_times
from benchmarks.populations.models import NOISE, Gompertz


def simulate_problem(count):
    rng = np.random.default_rng(count)
    days = np.sort(rng.uniform(8, 36, (count, 8)))
    covariance = [[0.04, 0.045], [0.045, 0.07]]
    alpha, beta = np.exp(rng.multivariate_normal(np.log([0.58, 0.072]), covariance, count)).T
    medians = -(alpha / beta)[:, None] * np.expm1(-beta[:, None] * days)
    population = dt.HierarchicalModel(Gompertz(), ["alpha", "beta"])
    return population.build_problem(days, rng.lognormal(medians, 0.19), NOISE)


def fit_problem(problem):
    fit = dt.fit_mixed_effects(problem)
    assert fit.converged, fit.failures


def run():
    problems = [simulate_problem(count) for count in (100, 1000)]
    calls = [lambda problem=problem: fit_problem(problem) for problem in problems]
    small, large = best_times(calls, 1, time.process_time)
    measured = f"{large:.1f} s against {small:.1f} s: {large / small:.1f} times"
    yield Row("1,000 subjects against 100", measured, "at most 12 times")

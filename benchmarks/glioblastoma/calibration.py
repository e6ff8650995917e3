"""Calibration of the removal model.

Simulation-based calibration: parameters from the priors, 12 simulated counts and a remainder from
the model, then the default fit. Each true value's rank among the draws must be uniform, which a
Kolmogorov-Smirnov test checks.
"""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.harness import Row
from difftumor import batch_map
from difftumor.models.removal import predict_remainder, removal_problem
from difftumor.studies.glioblastoma.extent import fit_removal

DATA_SETS = 200
STEPS = 12


def simulate(key, problem):
    keys = jax.random.split(key)
    truth = problem.sample_prior(keys[0])
    counts = problem.simulate(keys[1], truth)
    return truth, counts, counts[-1]


def run():
    template, rng = removal_problem(np.full(STEPS, 1000)), np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), DATA_SETS)
    truths, counts, remainders = batch_map(simulate, keys, template)
    rows, failed = [], 0
    for index in range(DATA_SETS):
        observed = np.where(np.isnan(template.observed), np.nan, counts[index])
        problem = eqx.tree_at(lambda p: p.observed, template, jax.numpy.asarray(observed))
        fit = fit_removal(problem, index)
        draws, _ = predict_remainder(fit, index)
        failed += not fit.converged
        row = {name: np.mean(values < truths[name][index]) for name, values in fit.samples.items()}
        ties = rng.random() * np.mean(draws == remainders[index])
        rows.append(row | {"remainder": np.mean(draws < remainders[index]) + ties})
    for name, ranks in pd.DataFrame(rows).items():
        p, inside = stats.kstest(ranks, "uniform").pvalue, ranks.between(0.05, 0.95).mean()
        yield Row(name, f"p = {p:.2f}; 90% intervals cover {inside:.1%}", "p above 0.01")
    yield Row("fits that did not converge", f"{failed} of {DATA_SETS}")

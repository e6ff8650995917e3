"""Evidence.

The calibration of rat09. Each model is sampled with 4 seeds, as OPAL does it; the pooled SD joins
all 13. Quadrature is Gauss–Legendre on 64 × 64 points. The cost of each sampler is scaled to a
standard error of 0.05, from the root mean square error of 12 seeds against the quadrature.
"""

import numpy as np
from scipy.special import logsumexp

from benchmarks.glioma import rat
from benchmarks.harness import Row
from difftumor import batch_map, importance_sampling, smc
from difftumor.models.glioma import GLIOMA_MODELS


def quadrature(problem):
    nodes, weights = np.polynomial.legendre.leggauss(64)
    axes = np.meshgrid(*(problem.priors[name].icdf((nodes + 1) / 2) for name in problem.names))
    grid = {name: axis.ravel() for name, axis in zip(problem.names, axes, strict=True)}
    heights = batch_map(problem.log_likelihood, grid)
    return logsumexp(heights, b=np.outer(weights, weights).ravel() / 4)


def run():
    stage = rat.calibration()
    problem = rat.problem("RD01", stage)
    exact = quadrature(problem)
    yield Row("RD01: log evidence by quadrature", f"{exact:.3f}")
    for sampler in (importance_sampling, smc):
        fits = [sampler(problem, seed=seed) for seed in range(12)]
        errors = np.array([fit.log_evidence - exact for fit in fits])
        solves = np.mean([fit.diagnostics["solves"] for fit in fits])
        name, squared = fits[0].method, np.mean(errors**2)
        target = "0.05" if sampler is importance_sampling else ""
        spread = f"{squared**0.5:.3f}, worst {abs(errors).max():.3f}"
        yield Row(f"RD01 by {name}: error", spread, target)
        yield Row(f"RD01 by {name}: solves for 0.05", f"{solves * squared / 0.05**2:,.0f}")

    spreads, reported = [], []
    for code in GLIOMA_MODELS:
        problem = rat.problem(code, stage)
        fits = [importance_sampling(problem, seed=seed) for seed in range(4)]
        spreads.append(np.std([fit.log_evidence for fit in fits], ddof=1))
        reported += [fit.log_evidence_se for fit in fits]
    for what, values in ("reported standard error", reported), ("SD between seeds", spreads):
        pooled = np.sqrt(np.mean(np.square(values)))
        yield Row(f"all models: {what}", f"{pooled:.3f} pooled, {max(values):.3f} at most", "0.05")

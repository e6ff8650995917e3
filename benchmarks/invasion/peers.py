"""ABC-SMC beside pyABC.

Both fit `converged.csv` with 500 particles, the paper's priors and the Euclidean distance over all
values, without noise, down to the same tolerance. pyABC has its default kernel, its multicore
sampler, the same quantile for its tolerances, and a Numba splitting solver with fixed steps.
Times include compiling.
"""

import logging
import tempfile
import time
import warnings

import jax
import numpy as np

from benchmarks.harness import Row, best_time
from benchmarks.invasion.numba_solver import build_solver
from benchmarks.invasion.reference import NAMES, as_array, converged
from difftumor import Problem, abc_smc, batch_map, noise
from difftumor.models.invasion import PAPER_VALUES, Assay, Haptotaxis

PARTICLES, TOLERANCE, QUANTILE = 500, 0.6, 0.3


def with_pyabc(solver, observed, priors, cores):
    import pyabc

    logging.getLogger("ABC").setLevel(logging.WARNING)
    prior = {n: pyabc.RV("uniform", p.low, p.high - p.low) for n, p in priors.items()}

    def simulate(params):
        return {"gap": np.linalg.norm(solver([params[name] for name in NAMES]) - observed)}

    class DownToTolerance(pyabc.QuantileEpsilon):
        def __call__(self, t):
            return max(super().__call__(t), TOLERANCE)

    sampler = pyabc.ABCSMC(
        simulate,
        pyabc.Distribution(**prior),
        lambda simulated, _: simulated["gap"],
        population_size=PARTICLES,
        eps=DownToTolerance(alpha=QUANTILE),
        sampler=pyabc.sampler.MulticoreEvalParallelSampler(cores),
    )
    # Its workers are forked, and never touch JAX.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        sampler.new(f"sqlite:///{folder}/abc.db", {"gap": 0.0})
        history = sampler.run(minimum_epsilon=TOLERANCE)
        particles, weights = history.get_distribution()
        return (
            weights @ particles[NAMES].to_numpy(),
            1 / np.sum(weights**2),
            history.total_nr_simulations,
        )


def described(seconds, means, ess, solves):
    return f"{seconds:.1f} s, {solves:,} solves, ESS {ess:.0f}; " + ", ".join(
        f"{x:.3g}" for x in means
    )


def predict(params, model, assay):
    return model(params, assay)[-1, 0, 0]


def run():
    jax.config.update("jax_enable_compilation_cache", False)
    observed, model, assay = as_array(converged()), Haptotaxis(refine=0.5), Assay()
    problem, truth = (
        Problem(model, assay, observed, noise.Normal(sd=1.0)),
        list(PAPER_VALUES.values()),
    )
    cores = jax.device_count()

    started = time.perf_counter()
    solver = build_solver(assay)
    peer_gap = np.abs(solver(truth) - observed).max()
    theirs = with_pyabc(solver, observed, problem.priors, cores)
    their_time, started = time.perf_counter() - started, time.perf_counter()
    fit = abc_smc(problem, particles=PARTICLES, tolerance=TOLERANCE, quantile=QUANTILE, noise=False)
    our_time = time.perf_counter() - started
    ours = fit.estimate.values(), fit.diagnostics["min_ess"], fit.diagnostics["solves"]

    gap = np.abs(model(PAPER_VALUES, assay) - observed).max()
    yield Row("solver error: difftumor; Numba", f"{gap:.4f}; {peer_gap:.4f}", "equal")
    yield Row(f"difftumor to tolerance {TOLERANCE}; means", described(our_time, *ours))
    yield Row(f"pyABC to tolerance {TOLERANCE}; means", described(their_time, *theirs))
    yield Row("times as fast as pyABC", f"{their_time / our_time:.1f}", "at least 2; aim for 5")
    draws = {name: np.full(256, value) for name, value in PAPER_VALUES.items()}
    batched = best_time(lambda: batch_map(predict, draws, model, assay)) * cores / 256
    alone = best_time(lambda: solver(truth), 20)
    yield Row(
        "one solve on one core: difftumor; Numba", f"{1e3 * batched:.2f} ms; {1e3 * alone:.2f} ms"
    )

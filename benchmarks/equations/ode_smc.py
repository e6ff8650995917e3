"""ODEs: `smc` beside NUTS on a predator–prey model.

Lotka–Volterra has 8 parameters here: 4 rates, 2 initial values and 2 noise SDs. The data are 21
simulated yearly counts of each species. Each method runs with its defaults in a new process with no
compilation cache, and then again with another seed. Times are CPU seconds, because other jobs
shared the cores. The reference evidence is from importance sampling, started at the NUTS fit.
"""

import multiprocessing
import time

import numpy as np
import numpyro.distributions as dist

import difftumor as dt
from benchmarks.equations.ode_models import PredatorPrey
from benchmarks.harness import Row
from difftumor.core.noise import LogNormal


def build_problem():
    model, years = PredatorPrey(), np.arange(21.0)
    truth = dict(zip(model.parameters, [0.55, 0.028, 0.8, 0.024, 34, 5.9], strict=True))
    observed = model(truth, years) * np.random.default_rng(0).lognormal(0, 0.25, (21, 2))
    return dt.Problem(model, years, observed, LogNormal(sd=dist.LogNormal(-np.ones(2), 1)))


def describe_evidence(fit):
    failures = "".join(f"; {failure}" for failure in fit.failures)
    return f"{fit.log_evidence:.2f} ± {fit.log_evidence_se:.2f}{failures}"


def measure_method(name):
    """Return the seconds of a first and a second run, and the evidence."""
    dt.configure(cache=False)
    problem, seconds, fits = build_problem(), [], []
    for seed in 0, 1:
        started = time.process_time()
        fits.append(getattr(dt, name)(problem, seed=seed))
        seconds.append(time.process_time() - started)
    if name == "nuts":
        fits = [dt.importance_sampling(problem, start=fits[0])]
    return seconds, " and ".join(map(describe_evidence, fits))


def run():
    results = []
    for name in "nuts", "smc":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(pool.apply(measure_method, (name,)))
    (nuts_seconds, reference), (smc_seconds, evidence) = results
    for label, smc, nuts in zip(("first", "second"), smc_seconds, nuts_seconds, strict=True):
        measured = f"{smc:.0f} s against {nuts:.0f} s: {smc / nuts:.1f} times"
        yield Row(f"`smc` against `nuts`, {label} run", measured, "at most 2")
    yield Row("log evidence from `smc`", evidence, reference)

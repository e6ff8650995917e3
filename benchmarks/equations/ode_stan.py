"""ODEs: NUTS beside CmdStan.

Both get the same simulated data and priors, 4 chains of 500 warm-up steps and 500 draws, a dense
mass matrix and a target acceptance of 0.85. Stan uses `ode_rk45` with its default tolerances of
1e-6, and starts at the prior medians. The drug is a state on both sides. The rate is the smallest
bulk ESS of any parameter per CPU second, with warm-up and without compilation; ours includes the
search for other modes. CPU time is used because other jobs shared the cores. `CMDSTAN` is CmdStan's
directory; with conda-forge's build, run this in its activated environment.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import arviz
import numpy as np
import pandas as pd

import difftumor as dt
from benchmarks.equations.ode_models import CASES, NOISE_SD
from benchmarks.harness import Row

CHAIN_COUNT, WARMUP_COUNT, DRAW_COUNT = 4, 500, 500
TEMPLATE = """
functions {{ vector compute_derivatives(real t, vector y, vector p) {{ {derivatives} }} }}
data {{ int N; int P; array[N] real times; vector[N] observed; vector[P] loc, scale; real noise; }}
parameters {{ vector[P] z; }}
transformed parameters {{ vector[P] p = exp(loc + z); }}
model {{
  vector[N] predicted;
  {prediction}
  z ~ normal(0, scale);
  observed ~ lognormal(log(predicted), noise);
}}
"""
PROGRAMS = {
    "Simeoni": TEMPLATE.format(
        derivatives="""
  real growth = p[1] * y[2] / (1 + (p[1] * sum(y[2:5]) / p[2])^20)^0.05;
  real kill = p[4] * y[1] * y[2];
  return [-2 * y[1], growth - kill, kill - p[3] * y[3], p[3] * (y[3] - y[4]),
          p[3] * (y[4] - y[5])]';""",
        prediction="""
  vector[5] y = [0, p[5], 0, 0, 0]';
  array[4] real starts = {0, 8, 12, 16};
  array[4] int first = {1, 4, 6, 8}, last = {3, 5, 7, N};
  for (k in 1:4) {
    int n = last[k] - first[k] + 1;
    array[n + (k < 4)] real stops;
    stops[1:n] = times[first[k]:last[k]];
    if (k < 4) stops[n + 1] = starts[k + 1];
    array[size(stops)] vector[5] path = ode_rk45(compute_derivatives, y, starts[k], stops, p[1:4]);
    for (i in 1:n) predicted[first[k] + i - 1] = sum(path[i][2:5]);
    y = path[size(stops)];
    y[1] += 60;
  }""",
    ),
    # In millions of cells, which suits Stan's absolute tolerance.
    "Kuznetsov": TEMPLATE.format(
        derivatives="""
  real tumor = 1e6 * y[2];
  return [1e-6 * p[1] + (p[2] * tumor / (p[3] + tumor) - p[4] * tumor - p[5]) * y[1],
          (p[6] * (1 - tumor / p[7]) - 1e6 * p[8] * y[1]) * y[2]]';""",
        prediction="""
  array[N] vector[2] path = ode_rk45(compute_derivatives, [0.32, 5]', 0, times, p);
  predicted = 1e6 * to_vector(path[:, 2]);""",
    ),
}


def run_command(*command, directory):
    """Run a command, and return its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def sample_with_stan(name, problem, directory):
    """Return draws of shape (chain, draw, parameter), and the seconds to sample and to compile."""
    priors = [problem.priors[parameter] for parameter in problem.names]
    times = np.asarray(getattr(problem.design, "observation_times", problem.design))
    data = {"N": len(times), "P": len(priors), "times": times.tolist(), "noise": NOISE_SD}
    data |= {"observed": problem.observed.tolist()}
    data |= {key: [float(getattr(prior, key)) for prior in priors] for key in ("loc", "scale")}
    (directory / "data.json").write_text(json.dumps(data))
    (directory / "model.stan").write_text(PROGRAMS[name])
    compile_seconds = run_command("make", directory / "model", directory=os.environ["CMDSTAN"])
    options = f"sample num_warmup={WARMUP_COUNT} num_samples={DRAW_COUNT} adapt delta=0.85 "
    options += "algorithm=hmc metric=dense_e data file=data.json init=0 random seed=1"
    seconds, chains = 0, []
    for chain in range(1, CHAIN_COUNT + 1):
        seconds += run_command("./model", f"id={chain}", *options.split(), directory=directory)
        chains.append(pd.read_csv(directory / "output.csv", comment="#").filter(regex=r"^p\."))
    return np.array(chains), seconds, compile_seconds


def sample_with_nuts(problem):
    started = time.process_time()
    fit = dt.nuts(problem, seed=1, chains=CHAIN_COUNT, warmup=WARMUP_COUNT, draws=DRAW_COUNT)
    return fit, time.process_time() - started


def compute_min_ess(draws):
    return min(float(arviz.ess(column)) for column in np.moveaxis(draws, -1, 0))


def run():
    if not os.environ.get("CMDSTAN"):
        sys.exit("Set CMDSTAN to CmdStan's directory.")
    dt.configure(cache=False)
    for name, case in CASES.items():
        problem = case.simulate_problem()
        with tempfile.TemporaryDirectory() as directory:
            theirs, stan_seconds, compile_seconds = sample_with_stan(name, problem, Path(directory))
        first_seconds = sample_with_nuts(problem)[1]
        fit, seconds = sample_with_nuts(problem)
        ours = np.stack([fit.draws[parameter] for parameter in problem.names], -1)
        rates = []
        for label, draws, cost in ("CmdStan", theirs, stan_seconds), ("difftumor", ours, seconds):
            ess = compute_min_ess(draws)
            rates.append(ess / cost)
            yield Row(f"{name}: {label}", f"ESS {ess:.0f} in {cost:.1f} s: {rates[-1]:.0f} per s")
        yield Row(f"{name}: ratio", f"{rates[1] / rates[0]:.1f} times", "at least 2")
        totals = f"{first_seconds:.0f} s; CmdStan {compile_seconds + stan_seconds:.0f} s"
        yield Row(f"{name}: first run, with compilation", totals)
        ours, theirs = np.log(ours), np.log(theirs)
        difference = np.abs(ours.mean((0, 1)) - theirs.mean((0, 1))) / theirs.std((0, 1))
        yield Row(
            f"{name}: largest difference of mean log parameters", f"{difference.max():.2f} SD"
        )
        yield Row(f"{name}: failures of our fit", "; ".join(fit.failures) or "none")

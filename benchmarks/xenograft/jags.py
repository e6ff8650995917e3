"""The model of Zhao et al. (2011) in JAGS, through its command line."""

import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

MODEL = """
model {
  for (n in 1:length(day)) {
    since[n] <- day[n] - r[tumor[n]]
    slope[n] <- ifelse(since[n] < 0, -rate[mouse[n], 1], rate[mouse[n], 2])
    y[n] ~ dnorm(a[tumor[n]] + slope[n] * since[n], precision)
  }
  for (n in 1:hidden) { above[n] ~ dinterval(y[censored[n]], limit) }
  for (k in 1:max(tumor)) {
    a[k] ~ dnorm(nadir, nadir_precision)
    r[k] ~ dnorm(time, time_precision)
  }
  for (i in 1:max(mouse)) {
    b[i, 1:2] ~ dmnorm(log_rate, rate_precision)
    for (j in 1:2) { rate[i, j] <- exp(b[i, j]) }
  }
  log_rate ~ dmnorm(c(-3, -3), 0.1 * identity)
  rate_precision ~ dwish(2 * identity, 2)
  nadir ~ dnorm(0, 0.01)
  time ~ dnorm(20, 0.001)
  nadir_precision ~ dgamma(0.1, 0.1)
  time_precision ~ dgamma(0.1, 0.1)
  precision ~ dgamma(0.01, 0.01)
  feature <- c(exp(log_rate[1]), time, pow(2, nadir), exp(log_rate[2]))
}
"""
FEATURES = ["regression_rate", "regression_days", "nadir_volume", "regrowth_rate"]


def sample(rows, limit, truth, draws, warmup=1000, chains=4):
    """Draws (chain, draw) of each feature for one arm's rows, and the CPU seconds they took.

    The chains start at the arm's `truth`, which favours JAGS.
    """
    tumor = rows.groupby(["subject", "tumor"], sort=False).ngroup() + 1
    below, limit = rows["below"].to_numpy(), np.log2(limit or 1)
    data = {"day": rows["day"], "tumor": tumor, "mouse": rows["mouse_slot"] + 1}
    data |= {"y": np.log2(rows["volume"]).mask(below), "hidden": below.sum(), "limit": limit}
    if below.any():
        data |= {"censored": np.flatnonzero(below) + 1, "above": np.zeros(below.sum())}
    start = {"y": np.where(below, limit - 0.5, np.nan), "time": truth.regression_days}
    start |= {"nadir": np.log2(truth.nadir_volume)}
    start |= {"log_rate": np.log([truth.regression_rate or 0.05, truth.regrowth_rate])}
    script = ["model in model.bug", "data in data.R", f"compile, nchains({chains})"]
    script += [f"parameters in start{c}.R, chain({c})" for c in range(1, chains + 1)]
    script += ["initialize", f"update {warmup}", "monitor feature", f"update {draws}", "coda *"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.bug").write_text(MODEL)
        identity = "identity <- structure(c(1, 0, 0, 1), .Dim = c(2, 2))\n"
        (folder / "data.R").write_text(_dump(data) + identity)
        for c in range(1, chains + 1):
            seed = f'".RNG.name" <- "base::Mersenne-Twister"\n".RNG.seed" <- {c}\n'
            (folder / f"start{c}.R").write_text(_dump(start) + seed)
        (folder / "script").write_text("\n".join([*script, "exit\n"]))
        before = _children_seconds()
        subprocess.run(["jags", "script"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        seconds = _children_seconds() - before
        files = [folder / f"CODAchain{c}.txt" for c in range(1, chains + 1)]
        values = np.array([pd.read_csv(f, sep=r"\s+", header=None)[1] for f in files])
    return dict(zip(FEATURES, values.reshape(chains, 4, -1).swapaxes(0, 1), strict=True)), seconds


def _dump(arrays):
    text = {n: ", ".join(map(str, np.ravel(x))).replace("nan", "NA") for n, x in arrays.items()}
    return "".join(f"{name} <- c({values})\n" for name, values in text.items())


def _children_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

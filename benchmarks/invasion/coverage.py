"""Coverage of the default method.

`run_invasion` with all defaults, on copies of `converged.csv` with gamma noise. Then `map` on an
exact solution of Fisher's equation, from its noisy first profile. Its correlated noise is white
noise under a moving average, which the noise model does not contain.
"""

import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.harness import Row
from benchmarks.invasion.reference import converged
from difftumor.models.invasion import PAPER_VALUES
from difftumor.studies.invasion import run_invasion
from difftumor.studies.invasion.example import with_noise

DATA_SETS = 30
FISHER_VALUES = {"D": 300.0, "lambda": 0.02}


def simulate_fisher(seed, window):
    """A cosine that decays and grows, with noise of SD 0.03 averaged over `window` positions."""
    time, x = np.meshgrid(np.arange(0, 50, 12), np.linspace(0, 600, 31), indexing="ij")
    decay = np.exp(-FISHER_VALUES["D"] * (np.pi / 600) ** 2 * time)
    density = np.exp(FISHER_VALUES["lambda"] * time) * (1 + 0.8 * np.cos(np.pi * x / 600) * decay)
    white = np.random.default_rng(seed).normal(0, 0.03 * window**0.5, (len(x), 62))
    density += ndimage.uniform_filter1d(white, window)[:, 15:46]
    return pd.DataFrame({"time": time.ravel(), "x": x.ravel(), "density": density.ravel()})


def measure_coverage(label, tables, truth, **options):
    results = [run_invasion(table, seed=seed, **options) for seed, table in enumerate(tables)]
    rows = pd.concat(result.tables["parameters"] for result in results).dropna(subset="lower")
    expected = rows.parameter.map(truth)
    coverage = np.mean((rows.lower <= expected) & (expected <= rows.upper))
    error = np.sqrt(np.mean(((rows.estimate - expected) / rows.sd) ** 2))
    converged = sum(result.converged for result in results)
    text = f"{coverage:.0%}; {error:.2f}; {converged} of {len(results)}"
    return Row(f"{label}: 90% coverage; RMS error in SDs; converged", text, "82–97%; 1; all")


def run(data_sets=DATA_SETS, method="nuts"):
    for cv in (0.05, 0.01):
        tables = [with_noise(converged(), cv, seed) for seed in range(data_sets)]
        yield measure_coverage(f"haptotaxis, CV {cv}", tables, PAPER_VALUES, method=method)
    for label, window in (("independent", 1), ("correlated", 5)):
        tables = [simulate_fisher(seed, window) for seed in range(3 * data_sets)]
        options = {"method": "map", "priors": {"K": 1e9}}
        yield measure_coverage(f"Fisher, {label} noise", tables, FISHER_VALUES, **options)

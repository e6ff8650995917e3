"""The paper's preset against JAGS.

One simulated regrowing arm (GEM+2Gy), under the same model and priors in both. The gap is the
largest among the posterior's 5%, 50% and 95% quantiles and its mean, in Monte Carlo errors.
"""

import numpy as np
from arviz_stats.base.array import array_stats

from benchmarks.harness import Row
from benchmarks.xenograft import jags
from difftumor.studies.xenograft import run_xenograft
from difftumor.studies.xenograft.simulation import ARMS, simulate_study

ARM, SHARES = "GEM+2Gy", (0.05, 0.5, 0.95)


def summaries(draws):
    axes = {"chain_axis": 0, "draw_axis": 1}
    errors = [array_stats.mcse(draws, method="quantile", prob=p, **axes) for p in SHARES]
    errors.append(array_stats.mcse(draws, method="mean", **axes))
    return np.append(np.quantile(draws, SHARES), draws.mean()), np.array(errors)


def run():
    found = run_xenograft(simulate_study({ARM: ARMS[ARM]}, mice=7), priors="paper").details
    theirs, _ = jags.sample(
        found.data.get_rows(ARM), found.data.limit, ARMS[ARM], 8000, warmup=2000
    )
    for name in jags.FEATURES:
        (a, a_error), (b, b_error) = map(summaries, (found.fits[ARM].features[name], theirs[name]))
        ours, peer = (f"{x[1]:.3g} ({x[0]:.3g} to {x[2]:.3g})" for x in (a, b))
        gap = max(abs(a - b) / np.hypot(a_error, b_error))
        yield Row(f"`{name}`", f"{ours}; JAGS {peer}; gap {gap:.1f}", "gap under 3")

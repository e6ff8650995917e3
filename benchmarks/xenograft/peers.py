"""CPU time beside JAGS.

The simulated 12-arm study. JAGS runs the paper's two-piece model in four chains from the true
values, for 1,000 steps of warm-up and 15,000 draws. Its time to 400 effective draws is scaled from
that for each arm. A run this short overrates chains that have not mixed, which favours JAGS.
difftumor is timed to full convergence, with all its tables.
"""

import sys
import tempfile
import time

import jax

from benchmarks.harness import Row
from benchmarks.xenograft import jags
from difftumor.core.diagnostics import r_hat_and_ess
from difftumor.studies.xenograft import run_xenograft
from difftumor.studies.xenograft.simulation import ARMS, simulate_study

WARMUP, DRAWS, ESS = 1000, 15_000, 400


def run():
    ours = {}
    with tempfile.TemporaryDirectory() as empty:
        jax.config.update("jax_compilation_cache_dir", empty)
        for when, pieces in {"default, cold": None, "two pieces, compiled": 2}.items():
            started = time.process_time()
            found = run_xenograft(simulate_study(), pieces=pieces).details
            ours[when] = time.process_time() - started
            yield Row(f"difftumor, {when}", f"{ours[when]:.1f} s")
    theirs = {"the features that are reported": 0.0, "all four features of every arm": 0.0}
    for arm, truth in ARMS.items():
        draws, seconds = jags.sample(
            found.data.get_rows(arm), found.data.limit, truth, DRAWS, WARMUP
        )
        ess = {name: float(r_hat_and_ess(x)[1]) for name, x in draws.items()}
        print(arm, f"{seconds:.1f} s", ess, file=sys.stderr)
        reported = min(ess[name] for name in ess if name in found.fits[arm].features)
        for which, least in zip(theirs, (reported, min(ess.values())), strict=True):
            theirs[which] += seconds * (WARMUP + DRAWS * ESS / least) / (WARMUP + DRAWS)
    for which, seconds in theirs.items():
        ratios = "; ".join(f"{seconds / own:.1f} times ours ({when})" for when, own in ours.items())
        yield Row(f"JAGS, {which}", f"{seconds:,.0f} s: {ratios}", "at least 10 times")

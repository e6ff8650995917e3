"""Coverage.

200 simulated arms of each kind, of 6 or 7 mice with two flanks. The truths are the arms of that
kind in the paper's Table 1, in turn. To save time, curves have two pieces and each chain stops
after 400 draws. A feature that is not reported counts as missed. Shares whose truth is 0 or 1 are
left out, as they are nearly always covered.
"""

import itertools

import pandas as pd

from benchmarks.harness import Row
from difftumor.io.volumes import read_volumes
from difftumor.methods.changepoint import sampler
from difftumor.studies.xenograft import features, fitting
from difftumor.studies.xenograft.data import prepare
from difftumor.studies.xenograft.simulation import ARMS, simulate_study

COUNT, PER_STUDY = 200, 50
KINDS = {
    "growth only": [t for t in ARMS.values() if not t.regression_days],
    "regrowing": [t for t in ARMS.values() if t.regression_days and not t.p_no_regrowth],
    "censored with cures": [t for t in ARMS.values() if t.p_no_regrowth],
}


def score_study(truths, seed):
    """For one study: whether each feature is covered."""
    arms = {f"arm {i}": truth for i, truth in zip(range(1, PER_STUDY + 1), truths, strict=False)}
    data = prepare(read_volumes(simulate_study(arms, seed)))
    models = {(arm,): fitting.build_model(data) for arm in arms}
    fits, _ = fitting.fit_arms(data, models, seed, choose_shape=False)
    return check_coverage(features.build_arm_table(fits, 0.9), arms)


def check_coverage(table, arms):
    """Whether each true feature of `arms` is inside its interval in `table`, by feature."""
    truths = {
        (arm, name): value
        for arm, truth in arms.items()
        for name, value in truth._asdict().items()
        if value and (truth.regression_days or name == "regrowth_rate")
    }
    table = table.set_index(["arm", "feature"]).reindex(truths)
    covered = pd.Series(list(truths.values()), table.index).between(table["lower"], table["upper"])
    return covered.droplevel("arm")


def run():
    sampler.MAX_SWEEPS = sampler.DRAW_COUNT = 400
    for number, (kind, truths) in enumerate(KINDS.items()):
        turns, seeds = itertools.cycle(truths), range(10 * number, 10 * number + COUNT // PER_STUDY)
        covered = pd.concat([score_study(turns, seed) for seed in seeds])
        each = covered.groupby(level=0, sort=False).mean()
        yield Row(f"{kind}: 90% intervals that cover", f"{covered.mean():.1%}", "85–95%")
        listed = ", ".join(f"`{name}` {share:.1%}" for name, share in each.items())
        yield Row(f"{kind}: by feature", listed, "none under 80%")

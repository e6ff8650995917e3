"""Regression on simulated data.

50 data sets of 100 patients, with 8 factors of 5 features each, loadings of 0.7 to 0.9 and 10% of
the cells missing. Three factors act on the outcome, by 0.6, −0.5 and 0.4 beside noise of SD 0.7.
In 50 more, none does. A factor counts as found at an inclusion probability above 0.5.
"""

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from difftumor.studies.glioblastoma import run_glioblastoma_regress

DATA_SETS = 50
EFFECTS = np.array([0.6, -0.5, 0.4, 0, 0, 0, 0, 0])


def simulate(seed, effects=EFFECTS, patients=100):
    """A table, in which the column `f2_3` is the fourth feature of the third factor."""
    rng = np.random.default_rng(seed)
    factors, columns = rng.standard_normal((patients, len(effects))), {}
    for factor, feature in np.ndindex(len(effects), 5):
        loading, noise = rng.uniform(0.7, 0.9), rng.standard_normal(patients)
        values = loading * factors[:, factor] + np.sqrt(1 - loading**2) * noise
        columns[f"f{factor}_{feature}"] = np.where(rng.random(patients) < 0.1, np.nan, values)
    return pd.DataFrame(columns | {"y": factors @ effects + rng.normal(0, 0.7, patients)})


def by_factor(result):
    """For each true factor, the row of the largest group that is named after a feature of it."""
    table = result.tables["coefficients"].sort_values("features", ascending=False, kind="stable")
    return table.groupby(table["predictor"].str[1].astype(int)).first().reindex(range(len(EFFECTS)))


def analyse(seeds, effects):
    return [run_glioblastoma_regress(simulate(s, effects), outcome="y", seed=s) for s in seeds]


def mean_cv_r2(results):
    scores = np.mean([result.tables["comparison"]["cv_r2"][:2] for result in results], axis=0)
    return "{:.3f} (GLM {:.3f})".format(*scores)


def run():
    results = analyse(range(DATA_SETS), EFFECTS)
    table, truth = pd.concat(map(by_factor, results)), np.tile(EFFECTS, DATA_SETS)
    for name, rows in (("true predictors", truth != 0), ("factors without effect", truth == 0)):
        chance = table["inclusion_probability"][rows]
        measured = f"{(chance > 0.5).sum()} of {rows.sum()}; {(chance >= 0.9).sum()} at 0.9 or more"
        yield Row(f"{name} found", measured)
    covered = (table["lower"] <= truth) & (truth <= table["upper"])
    yield Row("90% intervals that cover, all coefficients", f"{covered.mean():.1%}", "85–95%")
    yield Row("the same, true predictors alone", f"{covered[truth != 0].mean():.1%}")
    averaged = (table["averaged_lower"] <= truth) & (truth <= table["averaged_upper"])
    yield Row("the same, all, averaged over being in and out", f"{averaged.mean():.1%}")
    held = pd.concat(result.tables["predictions"] for result in results)
    inside = held["observed"].between(held["lower"], held["upper"]).mean()
    yield Row("90% intervals that cover, held-out outcomes", f"{inside:.1%}", "85–95%")
    yield Row("mean cross-validated R²", mean_cv_r2(results))
    noise = analyse(range(DATA_SETS, 2 * DATA_SETS), 0 * EFFECTS)
    yield Row("the same on pure noise", mean_cv_r2(noise), "at most 0.01")
    converged = sum(result.converged for result in results + noise)
    yield Row("analyses that converged", f"{converged} of {2 * DATA_SETS}")

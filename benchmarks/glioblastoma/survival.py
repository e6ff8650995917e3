"""Survival beside the covariates alone.

Overall survival on all radiomic features, age and sex, with 5-fold cross-validation. Differences
are of the C-index, from the GLM of the covariates alone. The low-grade table has 17 deaths, so one
pair of patients moves its C-index by 0.01. Each simulated table has 120 patients, 60% of them
censored, and 40 factors; its times are Weibull, which the model does not assume. Where two factors
act, each changes log time by 0.5 per SD.
"""

import numpy as np
import pandas as pd

from benchmarks.harness import Row, data
from difftumor.studies.glioblastoma import run_glioblastoma_regress

REPLICATES = 10


def simulate_survival(seed, effect, patients=120, factor_count=40):
    """A table with three features per factor, in which `f0_*` and `f1_*` change log time."""
    rng = np.random.default_rng(seed)
    factors = rng.standard_normal((factor_count, patients))
    columns = {
        f"f{factor}_{feature}": factors[factor] + rng.normal(0, 0.5, patients)
        for factor, feature in np.ndindex(factor_count, 3)
    }
    age, sex = rng.normal(60, 12, patients).round(), rng.choice(["f", "m"], patients)
    log_scale = -0.04 * (age - 60) - 0.15 * (sex == "m") + effect * (factors[0] - factors[1])
    days, followed = (
        900 * np.exp(log_scale) * rng.weibull(1.6, patients),
        rng.uniform(0, 1100, patients),
    )
    columns |= {"survival_days": np.minimum(days, followed), "event": 1 * (days <= followed)}
    return pd.DataFrame(columns | {"age": age, "sex": sex})


def get_concordances(result):
    return result.tables["comparison"].set_index("model")["cv_c_index"][:3]


def list_findings(result):
    return list(result.tables["coefficients"].query("inclusion_probability >= 0.9")["predictor"])


def summarize_differences(name, results):
    differences = np.array([np.subtract(*get_concordances(r).iloc[[0, 2]]) for r in results])
    measured = (
        f"mean {differences.mean():+.3f}, least {differences.min():+.3f}; "
        f"{np.sum(differences >= -0.005)} of {len(results)} on target; "
        f"{sum(result.converged for result in results)} converged"
    )
    return Row(f"{name}: difference", measured, "at least −0.005")


def run():
    survival = data("glioblastoma", "tcga_survival.csv")
    for cohort in ("GBM", "LGG"):
        table = data("glioblastoma", f"TCGA_{cohort}_radiomicFeatures.csv")
        results = [
            run_glioblastoma_regress(table, join=survival, seed=s) for s in range(REPLICATES)
        ]
        scores = get_concordances(results[0]).items()
        yield Row(f"{cohort}, C-index", "; ".join(f"{m} {c:.3f}" for m, c in scores))
        findings = ", ".join(list_findings(results[0])) or "none"
        yield Row(f"{cohort}, inclusion probability of 0.9 or more", findings)
        yield summarize_differences(f"{cohort}, {REPLICATES} splits", results)
    for name, effect in (("no factor acts", 0), ("two factors act", 0.5)):
        tables = (simulate_survival(seed, effect) for seed in range(1, REPLICATES + 1))
        results = list(map(run_glioblastoma_regress, tables))
        yield summarize_differences(f"simulated, {name}", results)
        names = [n for result in results for n in list_findings(result) if n.startswith("f")]
        true_count = sum(bool(effect) and n.startswith(("f0_", "f1_")) for n in names)
        measured = (
            f"{true_count} of {2 * REPLICATES * bool(effect)} true; {len(names) - true_count} false"
        )
        yield Row("the same: factors at 0.9 or more", measured)

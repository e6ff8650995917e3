"""False claims and power.

Simulated studies of 2 to 12 arms, with 5 to 8 mice an arm and two visits a week. Growth slows
(Gompertz, at 0 to 0.06 a day), initial rates vary by 10% to 25% between mice, and volumes are
measured with an error of 8% to 18%. Each arm ends on day 14, 21, 28 or 42. A mouse leaves at
2,000 mm³, and one in ten at random. A study claims an effect if any table marks a difference. For
power, one arm has half the growth rate throughout, and all arms have 8 mice.
"""

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from difftumor.studies.xenograft import run_xenograft

NULL_COUNT, POWER_COUNT = 200, 100
VISITS = np.sort(np.r_[0:43:7, 3:43:7])


def simulate_growth(seed, has_effect=False):
    rng, rows = np.random.default_rng([seed, has_effect]), []
    deceleration, rate_sd, noise_sd = rng.uniform([0, 0.1, 0.08], [0.06, 0.25, 0.18])
    for index in range(rng.integers(2, 13)):
        days = VISITS[rng.choice([14, 21, 28, 42]) >= VISITS]
        growth = 0.12 * -np.expm1(-deceleration * days) / deceleration
        growth *= 0.5 if has_effect and index == 1 else 1
        for mouse in range(8 if has_effect else rng.integers(5, 9)):
            curve = rng.normal(np.log(130), 0.2) + rng.lognormal(0, rate_sd) * growth
            volumes = np.exp(rng.normal(curve, noise_sd)).round(1)
            count = np.append(np.flatnonzero(volumes > 2000), len(days))[0] + 1
            count = rng.integers(2, count + 1) if rng.random() < 0.1 else count
            arm = f"Drug {index}" if index else "Vehicle"
            rows += [(arm, mouse, *row) for row in zip(days[:count], volumes, strict=False)]
    return pd.DataFrame(rows, columns=["Group", "Mouse", "Day", "Volume"])


def has_claim(tables):
    return any(table["different"].any() for table in tables.values() if "different" in table)


def finds_effect(tables):
    rows = tables["contrasts"].query("arm == 'Drug 1' and with_control and median < 0")
    return rows["different"][rows["feature"] == "net_growth_rate"].any()


def run():
    claimed = [has_claim(run_xenograft(simulate_growth(i)).tables) for i in range(NULL_COUNT)]
    yield Row(
        f"{NULL_COUNT} studies with no effect: any claim", f"{np.mean(claimed):.1%}", "at most 8%"
    )
    studies = (simulate_growth(seed, has_effect=True) for seed in range(POWER_COUNT))
    found = [finds_effect(run_xenograft(table).tables) for table in studies]
    yield Row(
        f"{POWER_COUNT} studies with a halved rate: found", f"{np.mean(found):.1%}", "at least 90%"
    )

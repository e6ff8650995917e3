"""Which differences are claimed. The chance of any false claim in a study is at most `ALPHA`.

`ALPHA` is divided among the pairs of arms (Bonferroni). Within a pair, Holm's weighted procedure
passes the part of each claimed difference on to the remaining ones.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from difftumor.statistics.multiplicity import adjust_p_values

ALPHA = 0.05
NET_GROWTH = "net_growth_rate"
# The parts of ALPHA for each kind of comparison, and for each test within a pair; others have 1.
_KIND_WEIGHTS = {"control": 8, "treated": 2, "synergy": 2}
_TEST_WEIGHTS = {NET_GROWTH: 24, "t_over_c": 8, "regrowth_rate": 4}
TEST_COLUMNS = ["arm", "versus", "kind", "test", "p"]


def adjust_tests(tests: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Join tables of `TEST_COLUMNS`, and add `p_adjusted`, `different` and `alpha`.

    `alpha` is the p-value under which a test is claimed whatever the others show. The index is
    the table's key, and then its own index.
    """
    table = pd.concat({name: rows[TEST_COLUMNS] for name, rows in tests.items()})
    keys = [table[key] for key in ("kind", "arm", "versus")]
    pair_counts = table.drop_duplicates(["kind", "arm", "versus"])["kind"].value_counts()
    kind_weights = pd.Series(_KIND_WEIGHTS)[pair_counts.index]
    pair_fractions = (
        table["kind"].map(kind_weights / kind_weights.sum() / pair_counts).astype(float)
    )
    weights = table["test"].map(_TEST_WEIGHTS).astype(float).fillna(1)
    adjusted = table["p"].astype(float).fillna(1).to_numpy(copy=True)
    for indices in table.groupby(keys).indices.values():
        adjusted[indices] = adjust_p_values(adjusted[indices], weights.to_numpy()[indices])
    p_adjusted = np.minimum(adjusted / pair_fractions.to_numpy(), 1)
    alpha = ALPHA * pair_fractions * weights / weights.groupby(keys).transform("sum")
    return table.assign(p_adjusted=p_adjusted, different=p_adjusted <= ALPHA, alpha=alpha)

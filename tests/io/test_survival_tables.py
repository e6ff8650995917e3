import numpy as np
import pandas as pd
import pytest

from difftumor.io.regression_tables import read_regression_table

RNG = np.random.default_rng(0)
DAYS, IS_DEAD = RNG.integers(50, 900, 30), np.arange(30) % 3 > 0
PATIENTS = pd.DataFrame({"patient": [f"P{n:02}" for n in range(30)], "shape": RNG.normal(size=30)})


@pytest.mark.parametrize(
    "columns",
    [
        {
            "vital_status": np.where(IS_DEAD, "Dead", "Alive"),
            "days_to_death": np.where(IS_DEAD, DAYS, np.nan),
            "days_to_last_follow_up": np.where(IS_DEAD, 10, DAYS),
        },
        {"OS": DAYS, "1-dead 0-alive": 1 * IS_DEAD},
        {"OS": DAYS, "Status (0=dead, 1=alive)": 1 - IS_DEAD},
        {"OS": DAYS, "Event (alive: 0, dead: 1)": 1 * IS_DEAD},
        {"OS.time": DAYS, "OS": 1 * IS_DEAD},
    ],
)
def test_the_living_are_censored_however_the_table_marks_them(columns):
    table = read_regression_table(PATIENTS.assign(**columns))
    np.testing.assert_allclose(np.exp(table.outcome), DAYS)
    np.testing.assert_array_equal(table.censored, ~IS_DEAD)
    assert [*table.features, *table.covariates] == ["shape"]

import numpy as np
import pytest

from difftumor.core.fit import interval


@pytest.mark.parametrize("count", [19, 127, 600])
def test_an_interval_holds_its_level_however_few_the_draws(count):
    lower, upper = interval(np.random.default_rng(0).random((count, 4000)), 0.9)
    assert np.mean(upper - lower) == pytest.approx(0.9, abs=0.005)

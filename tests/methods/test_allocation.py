import jax
import jax.numpy as jnp
import numpy as np
import pytest

from difftumor.methods.allocation import allocate

WORTH = np.array([1.0, 2.0, 3.0, 4.0])


@jax.jit
def share_out(upper, budget):
    return allocate(lambda x: -WORTH @ jnp.log1p(x), jnp.ones(4), upper, budget)


@pytest.mark.parametrize(
    ("upper", "budget", "exact"),
    [
        ([9.0, 9, 9, 9], 16.0, [1, 3, 5, 7]),  # 1 + x in proportion to the worth
        ([9.0, 9, 9, 2], 11.0, [1, 3, 5, 2]),
        ([9.0, 9, 9, 9], 1.5, [0, 0, 0.5, 1]),
        ([1.0, 0, 1, 1], 50.0, [1, 0, 1, 1]),
    ],
)
def test_the_optimum_is_that_of_water_filling(upper, budget, exact):
    np.testing.assert_allclose(share_out(np.array(upper), budget), exact, atol=1e-4)

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import lsq_linear

from difftumor.methods.least_squares import bounded_least_squares


def test_linear_problems_with_active_bounds_match_scipy():
    rng = np.random.default_rng(0)
    matrices, targets = rng.normal(size=(100, 6, 4)), rng.normal(0, 2, (100, 6))
    matrices[:, :, 1] += 5 * matrices[:, :, 0]
    lower, upper = np.array([-1.0, 0, -0.5, 0.2]), np.array([1.0, 3, 0.5, 9])

    def solve(matrix, target):
        return bounded_least_squares(lambda x: matrix @ x - target, lower, upper)

    found = jax.jit(jax.vmap(solve))(matrices, targets)
    exact = [
        lsq_linear(a, b, (lower, upper), "bvls").x for a, b in zip(matrices, targets, strict=True)
    ]
    assert found.converged.all()
    np.testing.assert_allclose(found.point, exact, atol=1e-5)


def test_the_best_of_several_minima_is_found_past_failed_solves():
    times = np.linspace(0, 3, 20)

    def residuals(x):
        return jnp.where(x[0] < 2, jnp.nan, jnp.sin(x[0] * times) - np.sin(7.3 * times))

    found = jax.jit(lambda: bounded_least_squares(residuals, jnp.zeros(1), jnp.full(1, 12.0)))()
    assert found.converged
    np.testing.assert_allclose(found.point, 7.3, atol=1e-6)

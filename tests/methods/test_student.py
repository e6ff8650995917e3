import jax
import numpy as np
import pytest
from scipy import stats

from difftumor.methods.student import Proposal

CENTERS = np.array([[0.0, 1.0], [9.0, -2.0]])
SCALES = np.array([[[1.0, 0.6], [0.6, 2.0]], [[0.3, -0.1], [-0.1, 0.2]]])
MIXTURE = Proposal.join(
    [Proposal.from_moments(CENTERS[0], SCALES[0]), Proposal.from_moments(CENTERS[1], SCALES[1])],
    [0.3, 0.7],
)


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_density_is_that_of_scipy_on_the_host_and_under_jit(is_shared):
    proposal = Proposal(CENTERS, MIXTURE.factors[: 2 - is_shared], MIXTURE.fractions)
    points = np.random.default_rng(0).normal(3, 5, (7, 2))
    expected = 0.3 * stats.multivariate_t(CENTERS[0], SCALES[0], df=8).pdf(points)
    expected += 0.7 * stats.multivariate_t(CENTERS[1], SCALES[1 - is_shared], df=8).pdf(points)
    np.testing.assert_allclose(np.exp(proposal.log_density(points)), expected)
    np.testing.assert_allclose(np.exp(jax.jit(jax.vmap(proposal.log_density))(points)), expected)


def test_both_samplers_follow_the_density():
    marginals = stats.t(8, CENTERS[:, 1:], np.sqrt(SCALES[:, 1, 1:]))
    for draws in (
        MIXTURE.from_unit_cube(np.random.default_rng(0).random((8000, 4))),
        jax.jit(jax.vmap(MIXTURE.sample))(jax.random.split(jax.random.key(0), 8000)),
    ):
        assert stats.kstest(draws[:, 1], lambda x: [0.3, 0.7] @ marginals.cdf(x)).statistic < 0.02

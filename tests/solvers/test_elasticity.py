import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

from difftumor.equations.solvers.elasticity import Elasticity
from difftumor.equations.solvers.grid import Grid


@pytest.mark.parametrize(("ndim", "size", "tolerance"), [(2, 81, 0.02), (3, 13, 0.08)])
def test_a_swelling_ball_in_a_clamped_ball_matches_the_exact_solution(ndim, size, tolerance):
    radius = np.linalg.norm(np.indices((size,) * ndim) - size // 2, axis=0)
    domain, source = radius < size / 2, np.exp(-((radius / (0.2 * size)) ** 2))
    grid, poisson_ratio = Grid(domain, 0.3), 0.35
    elasticity, modulus = Elasticity(grid), 1 + 1 / (1 - 2 * poisson_ratio)
    field = grid.to_field(source)

    # A radial w has no curl, so (1 + β) ∇·w is φ less its mean.
    dilation = (source - source[domain].mean()) / modulus
    found = grid.to_image(elasticity.dilation(field, poisson_ratio))
    assert abs(found - dilation)[radius < size / 3].max() < tolerance * dilation.max()
    if ndim == 2:
        width = (radius / (0.2 * size)) ** 2 + 1e-12
        hoop = (-np.expm1(-width) / width - source[domain].mean()) / (2 * modulus)
        radial = dilation - hoop
        exact = np.sqrt(2 * ((radial - hoop) ** 2 + radial**2 + hoop**2))
        stress = grid.to_image(elasticity.von_mises(field, poisson_ratio))
        assert abs(stress - exact)[radius < size / 3].max() < tolerance * exact.max()


@pytest.mark.parametrize("poisson_ratio", [0.2, 0.49])
def test_the_factorisation_matches_a_sparse_solve_on_a_rectangle(poisson_ratio):
    shape, spacing = (7, 10), (0.5, 0.3)
    source = np.random.default_rng(0).random(shape)
    slopes = [
        sparse.csr_array(np.diff(np.eye(n), axis=0) / h)
        for n, h in zip(shape, spacing, strict=True)
    ]
    walls = [
        sparse.diags_array(2 * np.isin(np.arange(n), (0, n - 1)) / h**2)
        for n, h in zip(shape, spacing, strict=True)
    ]
    along = [slope @ slope.T for slope in slopes]
    across = [slope.T @ slope + wall for slope, wall in zip(slopes, walls, strict=True)]
    laplacian = sparse.block_diag(
        [sparse.kronsum(across[1], along[0]), sparse.kronsum(along[1], across[0])]
    )
    gradient = sparse.vstack(
        [sparse.kron(slopes[0], sparse.eye(shape[1])), sparse.kron(sparse.eye(shape[0]), slopes[1])]
    )
    matrix = laplacian + gradient @ gradient.T / (1 - 2 * poisson_ratio)
    expected = gradient.T @ spsolve(matrix.tocsc(), gradient @ source.ravel())

    grid = Grid(np.ones(shape), spacing)
    found = grid.to_image(Elasticity(grid).dilation(grid.to_field(source), poisson_ratio))
    np.testing.assert_allclose(found.ravel(), expected, atol=1e-11)

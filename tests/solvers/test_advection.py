import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difftumor.equations.solvers.advection import advect
from difftumor.equations.solvers.grid import ImageGrid
from difftumor.equations.terms import Medium, Taxis


@jax.jit(static_argnums=4)
def carried(grid, density, potential, step, steps):
    speeds = tuple(map(grid.pad, Taxis(1.0, potential).compute_speeds(Medium.build(grid, None))))
    start = grid.to_field(density)
    return grid.to_image(
        jax.lax.fori_loop(0, steps, lambda _, u: advect(grid, u, speeds, step), start)
    )


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_contracting_flow_converges_at_second_order(ndim):
    # Under the velocity −x, u(x, t) = exp(ndim t) u(x exp(t), 0).
    def error(cells):
        x = np.stack(np.meshgrid(*[(np.arange(cells) + 0.5) * 2 / cells - 1] * ndim))
        grid, squared = ImageGrid(np.ones(x.shape[1:]), 2 / cells), np.sum(x**2, 0)
        found = carried(grid, np.exp(-12 * squared), -squared / 2, 0.3 / cells, cells)
        return np.abs(found - np.exp(0.3 * ndim - 12 * squared * np.exp(0.6))).mean()

    assert np.log2(error(48) / error(96)) > 1.8


@given(st.integers(0, 1000), st.floats(1e-3, 1e3))
def test_any_step_keeps_mass_and_sign_inside_a_mask(seed, step):
    rng = np.random.default_rng(seed)
    mask = np.random.default_rng(0).random((9, 7)) < 0.8
    density = mask * rng.random(mask.shape) ** 4
    found = carried(ImageGrid(mask, 1.0), density, rng.normal(size=mask.shape), step, 3)
    assert found.min() >= 0 and not np.any(found[~mask])
    assert found.sum() == pytest.approx(density.sum(), rel=1e-10)

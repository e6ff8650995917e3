import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from difftumor.equations.solvers.fluxes import (
    build_face_mobility,
    compute_conductance,
    compute_diffusion,
)
from difftumor.equations.solvers.grid import Grid
from difftumor.equations.solvers.legendre import Polynomial, compute_diffusion_change


@pytest.mark.parametrize("lengths", [(1.0,), (1.0, 2.0), (1.0, 2.0, 1.5)])
def test_a_cosine_decays_with_second_order_error_in_any_dimension(lengths):
    def error(cells):
        spacing = np.array(lengths) / cells
        centres = np.indices((cells,) * len(lengths)) + 0.5
        mode = np.cos(np.pi * centres / cells).prod(0)
        grid = Grid(np.ones(mode.shape), spacing)
        faces = compute_conductance(grid, 0.1)
        polynomial = Polynomial.build(jnp.array(1 / 50), 0.1 * grid.laplacian_radius, 256)

        def step(_, field):
            return field + compute_diffusion_change(grid, field, faces, polynomial)

        final = grid.to_image(jax.lax.fori_loop(0, 50, step, grid.to_field(mode)))
        exact = mode * np.exp(-0.1 * sum((np.pi / length) ** 2 for length in lengths))
        return np.sqrt(np.mean((final - exact) ** 2))

    assert np.log2(error(8) / error(16)) == pytest.approx(2, abs=0.1)


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_fluxes_conserve_mass_and_stay_inside_any_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((5, 6, 4)) < 0.7
    mask[0, 0, 0] = mask[-1, -1, -1] = True
    grid = Grid(mask, (0.5, 1.0, 2.0))
    field, coefficient = (grid.to_field(rng.random(mask.shape)) for _ in range(2))
    mobility = build_face_mobility(grid, field, jnp.square)
    rate = compute_diffusion(grid, field, compute_conductance(grid, coefficient), mobility)
    assert abs(rate.sum()) < 1e-12
    assert not np.any(grid.to_image(rate)[~mask])
    assert field @ rate <= 0

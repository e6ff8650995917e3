import jax
import jax.numpy as jnp
import numpy as np
import pytest

from difftumor.equations.solvers import legendre
from difftumor.equations.solvers.adjoints import iterate
from difftumor.equations.solvers.fluxes import compute_conductance, compute_diffusion
from difftumor.equations.solvers.grid import Grid, require_memory
from difftumor.errors import InputError


def compute_change(compute_rates, arguments, state, step, stiffness):
    polynomial = legendre.Polynomial.build(jnp.asarray(step), stiffness, 32)
    return legendre.compute_nonlinear_change(compute_rates, arguments, state, polynomial)


@pytest.mark.parametrize(("shape", "stage_count"), [((30,), 30.5), ((5, 6, 4), 7.2)])
def test_the_diffusion_adjoint_gives_the_derivatives_of_the_general_step(shape, stage_count):
    rng = np.random.default_rng(0)
    grid = Grid(rng.random(shape) < 0.9, rng.uniform(1, 2, len(shape)).tolist())
    field, weights, coefficient = (grid.to_field(rng.random(shape)) for _ in range(3))
    radius = grid.laplacian_radius
    point = field, coefficient, legendre.compute_stable_span(stage_count) / radius

    def change_generally(field, faces, step):
        return compute_change(
            lambda k, u: compute_diffusion(grid, u, k), faces, field, step, radius
        )

    def change_linearly(field, faces, step):
        polynomial = legendre.Polynomial.build(step, radius, 256)
        return legendre.compute_diffusion_change(grid, field, faces, polynomial)

    def differentiate(change):
        def compute_loss(field, coefficient, step):
            return weights @ change(field, compute_conductance(grid, coefficient), step) ** 2

        both = jax.value_and_grad(compute_loss, (0, 1, 2))
        return jax.tree.leaves(jax.jit(lambda *point: jax.jvp(both, point, point))(*point))

    for found, expected in zip(
        *map(differentiate, (change_linearly, change_generally)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


def test_steps_are_stable_over_their_whole_span_and_continuous_in_it():
    def compute_factors(stiffness, rates):
        return 1 + compute_change(jnp.multiply, rates, jnp.ones_like(rates), 1.0, stiffness)

    spans = legendre.compute_stable_span(np.linspace(2, 32, 601))
    rates = -spans[:, None] * np.linspace(0, 1, 500)
    assert abs(jax.vmap(compute_factors)(spans, rates)).max() <= 1 + 1e-9
    factors = jax.vmap(compute_factors, (0, None))(np.array([9 - 1e-9, 9 + 1e-9]), rates[40])
    np.testing.assert_allclose(*factors, atol=1e-8)


def test_steps_are_of_second_order():
    errors = [
        1 + compute_change(lambda _, u: -(u**2), (), jnp.ones(1), h, 17 / h)[0] - 1 / (1 + h)
        for h in (0.02, 0.01)
    ]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(3, abs=0.1)


def test_reverse_mode_recomputes_the_states_that_it_does_not_store():
    def compute_power(x):
        return iterate(lambda x, _, y: x * y, lambda _, index, y: index < 11, x, jnp.ones(()), 3)

    assert jax.grad(compute_power)(jnp.array(1.1)) == pytest.approx(11 * 1.1**10)


def test_a_large_grid_keeps_its_images():
    image = np.random.default_rng(0).random((41, 45, 43))
    grid = Grid(image > 0.1, 1.0)
    assert grid.inside.size % 96 == 0
    np.testing.assert_array_equal(grid.to_image(grid.to_field(image)), image * (image > 0.1))


def test_a_grid_beyond_memory_is_refused_with_the_estimate():
    with pytest.raises(InputError, match=r"needs about 74,505.8 GB .* larger voxels"):
        require_memory((10_000,) * 3, 10)

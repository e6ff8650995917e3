from types import SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from difftumor import solve_elasticity
from difftumor.equations.solvers import iterative_elasticity as iterative
from difftumor.equations.solvers.elasticity import Elasticity
from difftumor.equations.solvers.grid import Grid
from difftumor.equations.solvers.iterative_elasticity import Material
from difftumor.equations.solvers.strain import ClampedBody


def compute_stress(body, phi, inclusion=(9.0, 0.3)):
    design, image = SimpleNamespace(elasticity=body), body.grid.to_image(phi)
    return list(
        map(body.grid.to_field, solve_elasticity(design, image, 0.003, 2.0, 0.45, inclusion))
    )


def ragged(shape, spacing):
    rng = np.random.default_rng(0)
    grid = Grid(rng.random(shape) < 0.9, spacing)
    return grid, grid.to_field(rng.uniform(0.05, 0.95, shape))


@pytest.mark.parametrize(("shape", "spacing"), [((13, 10), (0.3, 0.5)), ((6, 7, 5), (1, 1.5, 2))])
def test_equal_stiffness_matches_the_direct_solver(shape, spacing):
    grid, phi = ragged(shape, spacing)
    respond = eqx.filter_jit(compute_stress)
    direct = respond(Elasticity(grid), phi, None)
    for found, exact in zip(respond(ClampedBody(grid), phi, (2.0, 0.45)), direct, strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-6 * np.abs(exact).max())


def test_a_stiff_round_tumor_swells_as_lame_says():
    x = (np.arange(96) - 47.5) / 48
    radius = np.hypot(*np.meshgrid(x, x))
    grid = Grid(radius < 1, 1 / 48)
    phi = grid.to_field(radius < 0.4)
    (g, lame), (g_out, lame_out) = Material.of(10.0, 0.3), Material.of(2.0, 0.4)
    material = Material(g_out + phi * (g - g_out), lame_out + phi * (lame - lame_out))
    body = ClampedBody(grid)
    w = eqx.filter_jit(iterative.solve_equilibrium)(body, material, phi)
    # u = Ar inside and B(1/r − r) outside, with u and the radial stress continuous.
    a2 = float(grid.integrate(phi)) / np.pi
    outside = (2 * (lame_out + g_out) + 2 * g_out / a2) / (1 / a2 - 1)
    exact = 2 / (2 * (lame + g) + outside)
    dilation = sum(body.strain(w).stretches) @ phi / phi.sum()
    assert float(dilation) == pytest.approx(float(exact), rel=0.02)


def test_the_potential_and_the_implicit_gradient_match_finite_differences():
    grid, phi = ragged((9, 8), (0.3, 0.5))
    body, nudge = ClampedBody(grid), 1e-4 * grid.inside * np.cos(np.arange(phi.size))
    shear = 2.0 / 2.9

    @jax.jit
    def least_energy(phi):
        share = phi**2 * (3 - 2 * phi)
        ends = zip(Material.of(2 / shear, 0.45), Material.of(9 / shear, 0.3), strict=True)
        material = Material(*(a + share * (b - a) for a, b in ends))
        w = iterative.solve_equilibrium(body, material, phi)
        return 0.003**2 / shear * iterative.compute_elastic_energy(body, material, phi, w)

    @jax.jit
    @jax.value_and_grad
    def stress(phi):
        return jnp.sum(compute_stress(body, phi)[1] ** 2)

    potential, _ = jax.jit(lambda phi: compute_stress(body, phi))(phi)
    change = (least_energy(phi + nudge) - least_energy(phi - nudge)) / 2
    assert float(potential @ nudge) == pytest.approx(float(change), rel=1e-5, abs=0)
    change = (stress(phi + nudge)[0] - stress(phi - nudge)[0]) / 2
    assert float(stress(phi)[1] @ nudge) == pytest.approx(float(change), rel=1e-3, abs=0)


def test_an_iteration_that_does_not_converge_gives_nan(monkeypatch):
    monkeypatch.setattr(iterative, "MAX_ITERATIONS", 2)
    grid, phi = ragged((9, 8), 1.0)
    solve = jax.jit(lambda phi: iterative.solve_equilibrium(body, Material.of(2.0, 0.45), phi))
    body = ClampedBody(grid)
    assert np.isnan(solve(phi)).all()

"""`SharedPhaseField` and `Exchange`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import difftumor as dt
from difftumor.equations.terms import Medium


def build_shared_term(total):
    potential = 0.2 * total * (1 - total) * (1 - 2 * total)
    return dt.SharedPhaseField(0.5, potential, 0.15, lambda u: u * (1 - u), total=total)


def test_the_parts_sum_to_the_phase_field_of_the_total_and_each_is_conserved():
    x = (np.arange(400) + 0.5) / 100
    total, fraction = 0.5 + 0.3 * np.cos(np.pi * x), x / 4
    medium = Medium.build(dt.SpatialDesign(x > 0, total, 0.01, [1]).grid, None)
    term = build_shared_term(total)
    whole = dt.PhaseField(0.5, term.potential, 0.15, lambda u: (u * (1 - u)) ** 2)
    rates = [term.compute_rate(medium, jnp.asarray(f * total)) for f in (fraction, 1 - fraction)]
    expected = whole.compute_rate(medium, jnp.asarray(total))
    np.testing.assert_allclose(sum(rates), expected, atol=0.03 * abs(expected).max())
    np.testing.assert_allclose(np.sum(rates, 1), 0, atol=1e-10)

    def differentiate(image):
        return jnp.gradient(image, 0.01)[None]

    flux = term.compute_flux(fraction * total, differentiate)
    np.testing.assert_allclose(
        flux, fraction * whole.compute_flux(total, differentiate), atol=1e-12
    )


def test_nothing_leaves_an_empty_cell_or_enters_a_full_one():
    rng = np.random.default_rng(0)
    total = np.clip(rng.normal(0.5, 0.6, (12, 12)), 0, 1)
    part = total * rng.integers(2, size=total.shape)
    grid = dt.SpatialDesign(total >= 0, total, 0.2, [1]).grid
    rate = build_shared_term(total).compute_rate(Medium.build(grid, None), grid.to_field(part))
    rate = np.asarray(grid.to_image(rate))
    assert rate[part == 0].min() == 0 == rate[total == 1].max()


@pytest.mark.parametrize("solver", [dt.SplittingSolver(), dt.PDE.solver], ids=["split", "adaptive"])
def test_exchange_and_diffusion_damp_a_cosine_at_the_sum_of_their_rates(solver):
    class Perfusion(dt.PDE):
        species = ("oxygen",)
        parameters = {}

        def build_transport_terms(self, params, state, t):
            return {"oxygen": [dt.Diffusion(0.1), dt.Exchange(2.0, 0.7)]}

    Perfusion.solver = solver
    mode = np.cos(np.pi * (np.arange(32) + 0.5) / 32)
    design = dt.SpatialDesign(np.ones(32, bool), 0.7 + mode, 1 / 32, [0.5])
    oxygen = jax.jit(Perfusion().compute_solution)({}, design).states["oxygen"][0]
    np.testing.assert_allclose(oxygen, 0.7 + np.exp(-1 - 0.05 * np.pi**2) * mode, atol=2e-3)

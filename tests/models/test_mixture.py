import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Uniform
from scipy.integrate import solve_ivp

from difftumor import Fit, InputError, Problem, SpatialDesign, morris, noise
from difftumor.methods.abc_smc import abc_smc
from difftumor.models.mixture import DEFAULTS, Microenvironment, Mixture

SIDE, SPACING = 64, 0.2
TIMES = (8, 14, 20, 24, 28, 32)
COARSE = {name: np.asarray(value) for name, value in DEFAULTS.items()}
RADIUS = np.hypot(*(np.indices((SIDE, SIDE)) - (SIDE - 1) / 2)) * SPACING
history = eqx.filter_jit(Mixture.history)


@pytest.fixture(scope="module")
def solve():
    def solve_mixture(params, design):
        params = jax.tree.map(np.asarray, {"vessel_seed": 0.5} | params)
        return jax.tree.map(np.asarray, history(Mixture(), params, design))

    return solve_mixture


@pytest.fixture(scope="module")
def grow(solve):
    design = Microenvironment.between_vessels((SIDE, SIDE), TIMES, spacing=SPACING)
    return lambda params: solve(COARSE | params, design)


@pytest.fixture(scope="module")
def vascular(grow):
    return grow({})


@pytest.fixture(scope="module")
def avascular(grow):
    return grow({"sprouting_rate": jnp.asarray(0.0)})


def test_an_avascular_tumor_has_a_rim_a_shell_and_a_core(avascular):
    species, counts = avascular
    assert counts["sprouts"][-1] == 0
    states = np.stack(species[:3])[:, 2]
    leading = np.where(species.tumor[2] > 0.5, states.argmax(0), -1)
    rim, shell, core = (RADIUS[leading == state] for state in range(3))
    assert core.min() < SPACING
    assert core.max() < shell.mean() < rim.min()


def test_vessels_grow_toward_the_tumor_branch_join_and_speed_it(vascular, avascular):
    (species, counts), (starved, _) = vascular, avascular
    assert counts["sprouts"][0] == 0  # the factor has not passed its threshold
    assert min(counts[name][-1] for name in ("sprouts", "branches", "joins")) > 0
    vessels = species.endothelium > 0.5
    nearest = np.array([RADIUS[each].min() for each in vessels])
    assert nearest[-1] < nearest[0] - 2.5
    assert np.sum(vessels[-1] & (species.tumor[-1] > 0.5)) > 20
    assert species.nutrient[-1].mean() > 1.1 * starved.nutrient[-1].mean()
    assert species.tumor[-1].sum() > 1.1 * starved.tumor[-1].sum()


@pytest.mark.parametrize("seed", range(3))
def test_fractions_stay_in_bounds_at_the_corners_of_the_priors(grow, seed):
    rng = np.random.default_rng(seed)
    species, _ = grow({name: value * rng.choice([0.75, 1.25]) for name, value in COARSE.items()})
    for fraction in (*species, species.tumor):
        assert 0 <= fraction.min() <= fraction.max() <= 1 + 1e-12
    assert np.all(species.hypoxic + species.necrotic <= species.tumor + 1e-15)
    assert species.matrix[-1, SIDE // 2, SIDE // 2] < 0.5 < species.matrix[0, 0, 0]


def test_well_mixed_tissue_follows_the_sources_of_the_paper():
    p = DEFAULTS | {"supply_rate": 1.0, "proliferation_rate": 1.0, "necrosis_threshold": 0.2}

    def sources(_, y):
        tumor, hypoxic, necrotic, nutrient, factor, lining, enzyme, matrix = y
        step = lambda x: (1 + np.tanh(x / 0.02)) / 2  # noqa: E731
        room = lambda x: np.tanh((1 - x) / 0.1)  # noqa: E731
        viable, active = tumor - necrotic, lining * step(factor - 0.05)
        cells, dying = viable - hypoxic, step(0.2 - nutrient) * hypoxic
        turning = 2 * step(0.22 - nutrient) * cells - step(nutrient - 0.3) * hypoxic
        supply = 0.005 * viable * room(nutrient) + (1 - nutrient) * lining
        return [
            nutrient * cells * room(tumor) - 0.005 * viable,
            turning - dying - 0.005 * hypoxic,
            dying,
            supply - nutrient * (cells + 2 * hypoxic),
            (1 - factor) * hypoxic - factor * active,
            0.5 * factor * active * room(lining),
            (1 - enzyme) * viable - 0.5 * enzyme - matrix * enzyme,
            0.1 * viable * (1 - matrix) - matrix * enzyme,
        ]

    exact = solve_ivp(sources, (0, 8), [0.2, 0, 0, 1, 0, 0.05, 0, 1], rtol=1e-9).y[:, -1]
    design = Microenvironment(np.full(4, 0.2), np.full(4, 0.05), 1.0, [8])
    s, _ = history(Mixture(tip_cells=0, refine=40), p, design)
    assert exact[2] > 0.1
    np.testing.assert_allclose(np.array([s.tumor, *s[1:]])[:, 0, 0], exact, atol=2e-3)


@pytest.mark.slow
def test_gradients_of_the_continuum_match_finite_differences():
    design = Microenvironment.between_vessels((24,), [6], spacing=0.25, radius=1.5)
    params = COARSE | {"supply_rate": jnp.asarray(1.0)}

    @jax.jit
    @jax.value_and_grad
    def total(params):
        species, _ = Mixture(tip_cells=0).history(params, design)
        return sum((i + 1) * jnp.sum(fraction**2) for i, fraction in enumerate(species))

    slopes = total(params)[1]
    for name, value in params.items():
        up, down = (total(params | {name: value * (1 + side)})[0] for side in (1e-6, -1e-6))
        assert float(slopes[name] * value) == pytest.approx(
            float((up - down) / 2e-6), rel=1e-3, abs=1e-6
        ), name


@pytest.mark.slow
def test_steps_follow_parameters_far_outside_the_priors(grow, avascular):
    species, _ = grow({"nutrient_diffusivity": jnp.asarray(50.0), "mobility": jnp.asarray(1.5)})
    assert 0 <= np.min(species) <= np.max(species) <= 1 + 1e-12
    assert species.tumor[0].sum() > avascular[0].tumor[0].sum()


def test_parameters_that_need_more_than_max_steps_give_nan(grow):
    assert np.isnan(grow({"tip_speed": jnp.asarray(1e6)})[0].nutrient).all()


def test_the_default_steps_are_within_half_a_percent_of_the_converged_size(avascular):
    # Extrapolated from an independent first-order scheme with 320 and 640 steps per unit of time.
    expected = [12.322, 21.909, 32.930, 41.314, 50.854, 61.813]
    sizes = avascular[0].tumor.sum((1, 2)) * SPACING**2
    np.testing.assert_allclose(sizes, expected, rtol=5e-3)


def test_a_sharp_initial_tumor_stays_in_bounds(solve):
    vessels = np.pad(np.zeros((SIDE - 2, SIDE - 2)), 1, constant_values=1)
    design = Microenvironment(1.0 * (RADIUS < 2), vessels, SPACING, [0.05, 0.2, 0.5, 1, 2, 4])
    species, _ = solve(COARSE, design)
    assert 0 <= np.min(species) <= max(np.max(species), species.tumor.max()) <= 1 + 1e-12


def test_other_times_and_seeds_do_not_recompile(solve, vascular, caplog):
    design = Microenvironment.between_vessels((SIDE, SIDE), range(3, 9), spacing=SPACING, seed=1)
    with jax.log_compiles():
        species, _ = solve(COARSE, design)
    assert "history" not in caplog.text
    np.testing.assert_allclose(species.tumor[-1].sum(), vascular[0].tumor[0].sum(), rtol=1e-3)


def test_the_seeds_determine_the_vessels(solve, grow, vascular):
    design = Microenvironment.between_vessels((SIDE, SIDE), TIMES, spacing=SPACING, seed=1)
    expected = vascular[0].endothelium
    np.testing.assert_array_equal(grow({})[0].endothelium, expected)
    for species, _ in grow({"vessel_seed": jnp.asarray(0.5001)}), solve(COARSE, design):
        assert np.sum(abs(species.endothelium[-1] - expected[-1]) > 0.5) > 20


def test_each_draw_of_a_fit_has_its_own_vessels():
    design = Microenvironment.between_vessels((12, 12), [0.1, 8], spacing=0.4, radius=1.0)
    model = Mixture(tip_cells=4)
    priors = DEFAULTS | {"angiogenic_threshold": 0}
    problem = Problem(model, design, [np.pi, np.nan], noise.Normal(sd=1.0), priors)
    assert problem.names == ("vessel_seed",)
    draws = jax.vmap(problem.sample_prior)(jax.random.split(jax.random.key(0), 32))
    fit = Fit.from_draws(problem, "prior", {"vessel_seed": draws["vessel_seed"][None]}, failures=())
    sizes = fit.predict()
    assert sizes[:, 1].std() > 1e-3 * sizes[:, 1].mean()
    assert len(np.unique(sizes[:, 1].round(6))) > 16


def test_only_the_continuum_runs_on_a_plain_spatial_design():
    design = SpatialDesign(np.ones(4, bool), {"proliferating": 0.2, "nutrient": 1.0}, 1.0, [1.0])
    assert "vessel_seed" not in Mixture(tip_cells=0).parameters
    assert jax.eval_shape(Mixture(tip_cells=0), COARSE, design).shape == (1,)
    with pytest.raises(InputError, match="need a Microenvironment"):
        Mixture()(COARSE, design)


@pytest.mark.slow
def test_morris_and_abc_run_on_it():
    design = Microenvironment.between_vessels((12, 12), [0.5, 1], spacing=0.4, radius=1.0)
    model = Mixture(tip_cells=2)
    observed = eqx.filter_jit(model)(COARSE, design)
    free = {"proliferation_rate": Uniform(1, 2.5), "enzyme_decay": Uniform(0.3, 0.6)}
    problem = Problem(model, design, observed, noise.Normal(cv=0.02), DEFAULTS | free)
    effects = morris(problem, trajectories=4).table.set_index("parameter").mu_star
    assert effects["proliferation_rate"] > 0.5 > 1e-9 > effects["enzyme_decay"]
    fit = abc_smc(problem, particles=100, tolerance=0.5)
    assert fit.estimate["proliferation_rate"] == pytest.approx(2, abs=0.15)

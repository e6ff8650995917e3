import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from difftumor import InputError
from difftumor.core.model import bounds
from difftumor.models.glioma import GLIOMA_MODELS, Glioma, Scenario
from tests.toys import round_brain


@pytest.fixture(scope="module")
def scenario():
    return Scenario(*round_brain(), 0.25, [0.5, 1.5])


def at(model, shares=0.5, **changes):
    """The parameters at a point of the priors' unit cube."""
    ends = {name: bounds(parameter.prior) for name, parameter in model.parameters.items()}
    shares = jnp.broadcast_to(shares, len(ends))
    return {
        n: low + s * (high - low) for (n, (low, high)), s in zip(ends.items(), shares, strict=True)
    } | changes


def test_parameter_counts_form_the_papers_categories():
    counts = [len(Glioma(code).parameters) for code in GLIOMA_MODELS]
    assert counts == [2, 6, 6, 7, 6, 7, 7, 8, 4, 7, 8, 8, 9]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(
            code, marks=[pytest.mark.slow] * (code not in ("RD01", "RD04", "MD04", "PF05"))
        )
        for code in GLIOMA_MODELS
    ],
)
def test_gradient_matches_finite_differences_and_mass_is_conserved(code, scenario):
    model = Glioma(code)
    point = np.random.default_rng(0).uniform(0.1, 0.9, len(model.parameters))
    area = jax.jit(jax.value_and_grad(lambda shares: model(at(model, shares), scenario)[-1]))
    gradient = area(point)[1]
    steps = 1e-5 * np.eye(len(point))
    differences = [(area(point + step)[0] - area(point - step)[0]) / 2e-5 for step in steps]
    assert np.linalg.norm(gradient - np.array(differences)) < 1e-5 * np.linalg.norm(gradient)

    point[list(model.parameters).index("growth_rate")] = -0.2 / 1.4  # a rate of 0
    assert area(point)[0] == pytest.approx(round_brain()[1].sum() / 16, rel=1e-12)


@pytest.mark.parametrize("code", ["RD01", "MD04", "PF05"])
def test_default_steps_match_steps_eight_times_finer(code, scenario):
    model = Glioma(code)
    params = jax.vmap(lambda s: at(model, s))(
        np.random.default_rng(0).random((8, len(model.parameters)))
    )
    default, fine = (
        jax.jit(jax.vmap(m, (0, None)))(params, scenario) for m in (model, Glioma(code, 8))
    )
    np.testing.assert_allclose(default, fine, rtol=0.005)


def test_every_transformation_gives_the_same_derivative(scenario):
    model = Glioma("PF05")

    def area(rate):
        return model(at(model, growth_rate=rate), scenario)[-1]

    rates = jnp.array([0.5, 1.0])
    forward = jax.jit(jax.vmap(lambda rate: jax.jvp(area, (rate,), (1.0,))[1]))(rates)
    np.testing.assert_allclose(jax.pmap(jax.grad(area))(rates), forward, rtol=1e-10)
    split = PartitionSpec("rates")
    mesh = Mesh(np.array(jax.devices()), ("rates",))
    sharded = jax.shard_map(jax.vmap(jax.grad(area)), mesh=mesh, in_specs=split, out_specs=split)
    np.testing.assert_allclose(jax.jit(sharded)(rates), forward, rtol=1e-10)


def test_stress_acts_but_does_not_depend_on_stiffness(scenario):
    model = Glioma("RD04")
    area = jax.jit(lambda **changes: model(at(model) | changes, scenario)[-1])
    soft, stiff, unstressed = (
        float(area(young_modulus=e, growth_stress=s))
        for e, s in ((1.2, 0.003), (2.8, 0.003), (2.8, 0.0))
    )
    plain = Glioma("RD01", refine=4)
    assert soft == pytest.approx(stiff, rel=1e-12)
    assert stiff < 0.98 * unstressed
    assert unstressed == pytest.approx(float(plain(at(plain), scenario)[-1]), rel=0.003)


def test_the_phase_field_energy_never_rises_without_growth():
    domain, start = round_brain()
    model, params = Glioma("PF01"), at(Glioma("PF01"), growth_rate=0.0)
    scenario = Scenario(domain, start, 0.25, np.arange(0, 3, 0.1), mechanics=False)
    fields = np.where(domain, model.fields(params, scenario), np.nan)
    well = params["well_height"] * np.nansum((fields * (1 - fields)) ** 2, (1, 2))
    slopes = sum(np.nansum((np.diff(fields, axis=a) / 0.25) ** 2, (1, 2)) for a in (1, 2))
    energy = well + params["interface_scale"] ** 2 / 2 * slopes
    assert np.all(np.diff(energy) < 0)


def test_a_front_tends_to_the_fisher_speed():
    x = np.arange(2000) * 0.05
    scenario = Scenario(x >= 0, x < 1, 0.05, [70, 90], mechanics=False)
    lengths = Glioma("RD01")({"diffusivity": 0.2, "growth_rate": 1.0}, scenario)
    assert (lengths[1] - lengths[0]) / 20 == pytest.approx(2 * np.sqrt(0.2), rel=0.03)


@pytest.mark.parametrize("code", ["RD01", "MD04", "PF01"])
def test_second_order_convergence_in_space_from_a_smooth_start(code):
    def solve(cells):
        x, y = (np.indices((cells, 2 * cells)) + 0.5) / cells
        start = 0.5 + 0.3 * np.cos(np.pi * x) * np.cos(np.pi * y / 2)
        scenario = Scenario(start > 0, start, 4 / cells, [0.5], mechanics=code == "MD04")
        model = Glioma(code, refine=8)
        field = np.asarray(model.fields(at(model), scenario)[0])
        return field.reshape(8, cells // 8, 16, cells // 8).mean((1, 3))

    coarse, middle, fine = map(solve, (8, 16, 32))
    order = np.log2(np.linalg.norm(coarse - middle) / np.linalg.norm(middle - fine))
    assert order == pytest.approx(2, abs=0.25)


def test_parameters_far_beyond_the_priors_are_solved(scenario):
    areas = Glioma("RD01")({"diffusivity": 30.0, "growth_rate": 1.0}, scenario)
    # So fast a spread leaves a uniform fraction, which grows logistically.
    domain, start = round_brain()
    share = 1 / (1 + (domain.sum() / start.sum() - 1) * np.exp(-1.5))
    assert areas[-1] == pytest.approx(share * domain.sum() / 16, rel=0.02)


def test_mistakes_are_named():
    domain, start = round_brain()
    with pytest.raises(InputError, match="No model is called RD09"):
        Glioma("rd09")
    with pytest.raises(InputError, match="Days must rise"):
        Scenario(domain, start, 0.25, [2, 1])
    with pytest.raises(InputError, match="outside the domain"):
        Scenario(start, domain, 0.25, [1])

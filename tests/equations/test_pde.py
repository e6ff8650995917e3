"""PDEs as users write them, against exact solutions."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import integrate, optimize

import difftumor as dt
from benchmarks.equations.pde_models import (
    FisherGlioma,
    Invasion,
    PhaseFieldGlioma,
    declare_uniform,
)
from difftumor.equations.solution import Status
from difftumor.models.invasion import PAPER_VALUES
from tests.toys import round_brain


class Equation(dt.PDE):
    """One species u, from functions of the parameters, u and t."""

    transport: Callable = lambda params, u, t: []
    reaction: Callable = lambda params, u, t: 0.0
    species = ("u",)
    parameters = {}

    def build_transport_terms(self, params, state, t):
        return {"u": self.transport(params, state["u"], t)}

    def compute_reaction_rates(self, params, state, t):
        return {"u": self.reaction(params, state["u"], t)}

    def apply_jump(self, params, state, amount):
        return {"u": amount * state["u"]}


compute_solution = eqx.filter_jit(dt.PDE.compute_solution)


def solve(model, initial_state, spacing, time, mask=None, **options):
    mask = np.ones(np.shape(initial_state)) if mask is None else mask
    solution = compute_solution(
        model, {}, dt.SpatialDesign(mask, initial_state, spacing, [time], **options)
    )
    assert solution.is_successful
    return np.asarray(solution.states["u"][0])


def build_points(cell_count, half_width, ndim=1):
    """The cell centres, shaped (*image, axis), and the spacing."""
    spacing = 2 * half_width / cell_count
    return np.moveaxis(np.indices([cell_count] * ndim) + 0.5, 0, -1) * spacing - half_width, spacing


def compute_gaussian(points, covariance):
    exponent = np.sum(points @ np.linalg.inv(covariance) * points, -1)
    return np.exp(-exponent / 2) / np.sqrt(np.linalg.det(covariance))


def solve_by_scipy(compute_rate, start, time):
    path = integrate.solve_ivp(compute_rate, (0, time), [start], "DOP853", rtol=1e-11, atol=1e-12)
    return path.y[0, -1]


def measure_error(found, expected):
    return abs(found - expected).max() / abs(expected).max()


@pytest.mark.parametrize("ndim", [1, 2, 3])
def test_diffusion_spreads_a_gaussian(ndim):
    (points, spacing), identity = build_points(44, 6.0, ndim), np.eye(ndim)
    model = Equation(lambda params, u, t: dt.Diffusion(0.5))
    found = solve(model, compute_gaussian(points, identity), spacing, 1.0)
    assert measure_error(found, compute_gaussian(points, 2 * identity)) < 0.01


def test_a_fisher_wave_converges_at_second_order_in_space_and_time():
    def compute_wave(x, t):  # Ablowitz and Zeppetella (1979)
        return (1 + np.exp((x - 5 * t / 6**0.5) / 6**0.5)) ** -2

    def solve_wave(cell_count, refine):
        points, spacing = build_points(cell_count, 40.0)
        model = Equation(
            lambda p, u, t: dt.Diffusion(1.0), lambda p, u, t: u * (1 - u), refine=refine
        )
        return solve(model, compute_wave(points[:, 0], 0), spacing, 8.0), compute_wave(
            points[:, 0], 8
        )

    coarse, (fine, exact) = solve_wave(80, 32), solve_wave(160, 32)
    assert np.log2(measure_error(*coarse) / measure_error(fine, exact)) == pytest.approx(
        2, abs=0.15
    )
    assert measure_error(solve_wave(160, 1)[0], exact) < 0.01
    errors = [measure_error(solve_wave(160, refine)[0], fine) for refine in (4, 8)]
    assert np.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.3)


def test_a_state_dependent_diffusivity_gives_barenblatts_solution():
    points, spacing = build_points(400, 3.0)

    def compute_profile(t):  # of u_t = (u² u_x)_x
        return np.sqrt(np.maximum(t**-0.5 - points[:, 0] ** 2 / (4 * t), 0))

    found = solve(Equation(lambda p, u, t: dt.Diffusion(u**2)), compute_profile(0.1), spacing, 1.9)
    assert abs(found - compute_profile(2)).sum() < 0.01 * found.sum()


@pytest.mark.parametrize("per_voxel", [False, True])
def test_an_oblique_tensor_spreads_a_gaussian_and_keeps_a_point_source_positive(per_voxel):
    points, spacing = build_points(96, 8.0, 2)
    rotation = np.array([[3**0.5, -1], [1, 3**0.5]]) / 2
    tensor = rotation @ np.diag([1.0, 0.1]) @ rotation.T
    tensors = np.broadcast_to(tensor, (96, 96, 2, 2)) if per_voxel else tensor
    model = Equation(lambda p, u, t: dt.Diffusion(tensor=tensors))
    found = solve(model, compute_gaussian(points, np.eye(2)), spacing, 1.0)
    assert measure_error(found, compute_gaussian(points, np.eye(2) + 2 * tensor)) < 0.01
    radius = np.linalg.norm(points, axis=-1)
    found = solve(model, 1.0 * (radius < 0.2), spacing, 0.5, mask=radius < 1.5)
    assert found.sum() == pytest.approx(4, rel=1e-12)
    assert found.min() > -1e-3 * found.max()


def test_taxis_reaches_the_boltzmann_distribution():
    points, spacing = build_points(40, 1.0, 2)
    signal, mask = np.cos(2 * points[..., 0]) + points[..., 1], np.linalg.norm(points, axis=-1) < 1
    model = Equation(lambda p, u, t: [dt.Diffusion(0.5), dt.Taxis(0.75, signal=signal)])
    expected = mask * np.exp(1.5 * signal)
    found = solve(model, 1.0 * mask, spacing, 20.0, mask)
    assert measure_error(found, expected * mask.sum() / expected.sum()) < 0.01


def test_advection_translates_a_gaussian_and_a_step_without_new_extrema():
    points, spacing = build_points(200, 6.0, 2)
    model = Equation(lambda p, u, t: dt.Advection([1.0, -0.5]))
    found = solve(model, compute_gaussian(points, np.eye(2)), spacing, 1.0)
    assert measure_error(found, compute_gaussian(points - [1, -0.5], np.eye(2))) < 0.01
    found = solve(model, 1.0 * (abs(points).max(-1) < 1), spacing, 1.0)
    assert found.min() > -1e-12 and found.max() < 1 + 1e-12


def test_fixed_values_hold_on_the_boundary_and_in_a_region():
    points, spacing = build_points(41, 1.0)
    x = points[:, 0]
    on_boundary = Equation(
        lambda p, u, t: [dt.Diffusion(1.0), dt.FixedValue(2.0)], lambda p, u, t: -4 * u
    )
    assert (
        measure_error(solve(on_boundary, 0 * x, spacing, 5.0), 2 * np.cosh(2 * x) / np.cosh(2))
        < 0.005
    )
    in_region = eqx.tree_at(
        lambda model: model.transport,
        on_boundary,
        lambda p, u, t: [dt.Diffusion(1.0), dt.FixedValue(2.0, abs(x) < 0.01)],
    )
    expected = 2 * np.cosh(2 * (1 - abs(x))) / np.cosh(2)
    assert measure_error(solve(in_region, 0 * x, spacing, 5.0), expected) < 0.005


@pytest.mark.parametrize("unit", [1e-8, 1e9])
def test_a_stiff_reaction_follows_its_forcing_in_any_unit(unit):
    model = Equation(reaction=lambda p, u, t: 1e5 * (unit * (2 + jnp.sin(t)) - u))
    assert solve(model, np.full(4, unit), 1.0, 3.0) == pytest.approx(
        unit * (2 + np.sin(3)), rel=1e-3
    )


def test_steps_are_refined_where_an_instability_amplifies_small_errors():
    # A bistable reaction: the start's distance from the threshold decides when it switches.
    def compute_rate(t, u):
        return 8 * u * (1 - u) * (u - 0.5) + 0.3 * jnp.exp(-4 * t)

    start = optimize.brentq(
        lambda u: solve_by_scipy(compute_rate, u, 2) - 0.6, 0.3, 0.5, xtol=1e-14
    )
    model = Equation(reaction=lambda p, u, t: compute_rate(t, u))
    assert solve(model, np.full(1, start), 1.0, 2.0) == pytest.approx(0.6, rel=0.01)


def test_jumps_follow_observations_and_gradients_reach_all_times():
    def predict(times, jump_times, amounts):
        design = dt.SpatialDesign(
            np.ones(1), 1.0, 1.0, times, jump_times=jump_times, jump_amounts=amounts
        )
        return Equation(reaction=lambda p, u, t: u * (1 - u / 5), refine=8)({}, design)

    def predict_exactly(times, jump_times, amounts):
        def grow(u, duration):
            return 5 / (1 + (5 / u - 1) * jnp.exp(-duration))

        after_jump = amounts[1] * grow(1, jump_times[1])
        return jnp.array(
            [grow(after_jump, times[0] - jump_times[1]), grow(1, times[1]), grow(1, times[2])]
        )

    arguments = jnp.array([3.0, 0.0, 1.0]), jnp.array([9.0, 1.5]), jnp.array([0.1, 0.5])
    found = jax.jit(lambda *a: (predict(*a), jax.jacrev(predict, (0, 1, 2))(*a)))(*arguments)
    expected = predict_exactly(*arguments), jax.jacrev(predict_exactly, (0, 1, 2))(*arguments)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0.005, atol=0.001), found, expected
    )
    simultaneous = jax.jit(predict)(jnp.zeros(1), jnp.zeros(1), 0.5)
    assert simultaneous == pytest.approx(1)


def test_a_batch_falls_back_from_splitting_only_where_the_reaction_is_stiff():
    model = Equation(reaction=lambda p, u, t: p["rate"] * (2 - u) - u)
    design = dt.SpatialDesign(np.ones(1), 0.1, 1.0, [1.0])

    def solve_exactly(rate):
        limit = 2 * rate / (rate + 1)
        return limit + (0.1 - limit) * jnp.exp(-rate - 1)

    rates = np.array([0.5, 3e4])
    found, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(function)))(rates)
        for function in (lambda rate: model({"rate": rate}, design)[0], solve_exactly)
    )
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_frequent_observations_do_not_hide_the_error_of_a_split_step():
    x, times = np.arange(300.0), np.linspace(0.5, 60, 120)
    design = dt.SpatialDesign(np.ones(300), 1.0 * (x < 10), 1.0, times)
    model = Equation(lambda p, u, t: dt.Diffusion(3.0), lambda p, u, t: u * (1 - u))
    expected = integrate.solve_ivp(
        lambda t, u: 3 * np.diff(np.pad(u, 1, "edge"), 2) + u * (1 - u),
        (0, 60),
        1.0 * (x < 10),
        t_eval=times,
        rtol=1e-8,
        atol=1e-30,
    ).y.T
    assert measure_error(compute_solution(model, {}, design).states["u"], expected) < 0.01


class SeasonalGlioma(FisherGlioma):
    """Its rate depends on the time, so it is never split."""

    def compute_reaction_rates(self, params, state, t):
        return {"tumor": jnp.cos(t / 3) * super().compute_reaction_rates(params, state, t)["tumor"]}


@pytest.mark.parametrize(
    "model",
    [SeasonalGlioma(), pytest.param(FisherGlioma(), marks=pytest.mark.slow)],
    ids=["unsplit", "split"],
)
def test_all_transformations_agree_with_finite_differences(model):
    mask, tumor = round_brain(9, 2)
    design = dt.SpatialDesign(mask, 0.5 * tumor, 0.1, np.linspace(0.1, 3, 30) ** 2 / 3)

    def predict(values):
        return model({"diffusivity": values[0], "growth_rate": values[1]}, design)[-1]

    points, plain = np.array([[0.1, 0.5], [3.0, 1.5]]), jax.jit(predict)
    expected = [[(plain(p + h) - plain(p - h)) / 2e-7 for h in 1e-7 * np.eye(2)] for p in points]
    split, mesh = PartitionSpec("rows"), Mesh(np.array(jax.devices()), ("rows",))
    for transformed in (
        jax.jit(jax.vmap(jax.jacfwd(predict))),
        jax.jit(jax.grad(lambda points: jax.vmap(predict)(points).sum())),
        jax.pmap(jax.grad(predict)),
        jax.jit(
            jax.shard_map(jax.vmap(jax.grad(predict)), mesh=mesh, in_specs=split, out_specs=split)
        ),
    ):
        np.testing.assert_allclose(transformed(points), expected, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(
        jax.jit(jax.vmap(predict))(points), list(map(plain, points)), rtol=1e-10
    )


def test_other_times_masks_and_tissue_compile_nothing():
    traces = []

    @jax.jit
    def predict(design):
        traces.append(design)
        return FisherGlioma()({"diffusivity": 1.0, "growth_rate": 0.0}, design)

    for radius, times in [(2, [1, 2]), (3, [0.5, 40])]:
        mask = round_brain(9, radius)[1]
        sizes = predict(dt.SpatialDesign(mask, np.eye(9, 11), 1.0, times, tissue=radius * mask))
        np.testing.assert_allclose(sizes, np.sum(mask * np.eye(9, 11)))
    assert len(traces) == 1


def test_a_large_image_is_cropped_without_changing_the_solution():
    mask, tumor = round_brain(15, 3)
    growth_rates = np.random.default_rng(0).uniform(size=mask.shape)

    def solve_padded(width):
        rates = np.pad(growth_rates, width)
        model = Equation(lambda p, u, t: dt.Diffusion(rates), lambda p, u, t: rates * u)
        return solve(model, np.pad(1.0 * tumor, width), 1.0, 2.0, np.pad(mask, width))

    assert dt.SpatialDesign(np.pad(mask, 130), 0.0, 1.0, [1]).grid.shape == (24, 24)
    assert measure_error(solve_padded(130), np.pad(solve_padded(0), 130)) < 1e-3


class TreatedGlioma(FisherGlioma):
    treated_species = ("tumor",)
    parameters = dt.Glioma("RD01", radiotherapy=True, chemotherapy=True).parameters


def test_a_users_copy_matches_the_built_in_model_on_a_treated_scenario():
    mask, tumor = round_brain()
    ramp = np.linspace(0, 1, 17) * np.ones((15, 1))
    scenario = dt.Scenario(
        mask,
        tumor,
        0.25,
        [1, 3],
        mechanics=False,
        tissue=ramp,
        fractions={1: 8, 2: 4},
        dose_map=ramp,
        drug_doses={0.5: 1, 2: 2},
    )
    params = {"diffusivity": 0.2, "growth_rate": 0.8, "radiosensitivity": 0.1, "alpha_beta": 10.0}
    params |= {"drug_kill_rate": 0.5, "drug_half_life": 0.5}
    built_in = dt.Glioma("RD01", refine=8, radiotherapy=True, chemotherapy=True)
    found, expected = (
        eqx.filter_jit(model)(params, scenario) for model in (TreatedGlioma(), built_in)
    )
    np.testing.assert_allclose(found, expected, rtol=0.005)
    with pytest.raises(dt.InputError, match="treated_species"):
        FisherGlioma()(params, scenario)


def test_a_users_phase_field_matches_the_built_in_one():
    scenario = dt.Scenario(*round_brain(), 0.25, [1, 2], mechanics=False)
    params = {"mobility": 0.6, "growth_rate": 0.9, "well_height": 0.25, "interface_scale": 0.6}
    found, expected = (
        eqx.filter_jit(m)(params, scenario)
        for m in (PhaseFieldGlioma(), dt.Glioma("PF01", refine=8))
    )
    np.testing.assert_allclose(found, expected, rtol=0.005)


def test_a_users_haptotaxis_matches_the_converged_reference(data):
    table = pd.read_csv(data / "invasion/converged.csv")
    found = eqx.filter_jit(Invasion())(PAPER_VALUES, dt.Assay(cells=160))
    expected = table[["n", "f", "m"]].to_numpy().reshape(11, 80, 3).swapaxes(1, 2)
    assert measure_error(found, expected) < 0.01


@pytest.mark.slow
def test_a_fit_recovers_the_rate_of_data_from_another_solver():
    class Logistic(dt.PDE):
        species = ("u",)
        parameters = declare_uniform(rate=(0.1, 2))

        def compute_reaction_rates(self, params, state, t):
            return {"u": params["rate"] * state["u"] * (1 - state["u"])}

    initial_state, times = np.array([0.01, 0.1, 0.3]), np.arange(1.0, 7)
    path = integrate.solve_ivp(
        lambda t, u: 0.7 * u * (1 - u), (0, 6), initial_state, t_eval=times, rtol=1e-9
    )
    design = dt.SpatialDesign(np.ones(3), initial_state, 1.0, times)
    fit = dt.maximum_a_posteriori(
        dt.Problem(Logistic(), design, path.y.sum(0), dt.noise.Normal(cv=0.03))
    )
    assert fit.converged
    assert fit.estimate["rate"] == pytest.approx(0.7, rel=0.01)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Equation(lambda p, u, t: dt.Diffusion(-p["x"])), Status.negative_diffusivity),
        (
            Equation(lambda p, u, t: dt.Diffusion(tensor=p["x"] * np.array([[1, 2], [2, 1]]))),
            Status.indefinite_tensor,
        ),
        (Equation(reaction=lambda p, u, t: jnp.log(p["x"] - t)), Status.nonfinite),
        (Equation(reaction=lambda p, u, t: u**2), Status.max_steps_reached),
        (Equation(reaction=lambda p, u, t: 5 * u, max_steps=10), Status.max_steps_reached),
    ],
)
def test_a_failed_solve_has_a_cause_and_no_numbers(model, cause):
    solution = compute_solution(
        model, {"x": jnp.ones(())}, dt.SpatialDesign(np.ones((3, 3)), 1.0, 1.0, [2])
    )
    assert solution.status == cause
    assert np.isnan(solution.states["u"]).all()


@pytest.mark.parametrize(
    ("model", "initial_state", "message"),
    [
        (Equation(), {"v": 1.0}, "initial_state names 'v'"),
        (Equation(reaction=lambda p, u, t: u[0]), 1.0, r"reaction rate of u has shape \(3,\)"),
        (
            Equation(lambda p, u, t: dt.Diffusion(-1.0)),
            1.0,
            "transport of u: A diffusivity is negative",
        ),
        (Equation(lambda p, u, t: dt.Diffusion(tensor=-np.eye(2))), 1.0, "not positive definite"),
        (
            Equation(lambda p, u, t: dt.Diffusion(tensor=np.eye(3))),
            1.0,
            r"tensor has shape \(3, 3\)",
        ),
        (Equation(lambda p, u, t: 0.5), 1.0, "transport of u must be a term"),
    ],
)
def test_a_mistake_is_named(model, initial_state, message):
    with pytest.raises(dt.InputError, match=message):
        model({}, dt.SpatialDesign(np.ones((3, 3)), initial_state, 1.0, [1]))

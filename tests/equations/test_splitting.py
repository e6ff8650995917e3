"""`SplittingSolver`, elasticity and traced scenarios, against exact solutions and the default."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import difftumor as dt
from benchmarks.equations.pde_models import FisherGlioma, StressedGlioma, sample_parameters
from difftumor.equations.system import System
from tests.equations.test_pde import (
    Equation,
    build_points,
    compute_gaussian,
    compute_solution,
    measure_error,
    solve,
)
from tests.toys import round_brain

TREATED = {"diffusivity": 0.1, "growth_rate": 0.5, "radiosensitivity": 0.05, "alpha_beta": 10.0}
TREATED |= {"drug_kill_rate": 0.3, "drug_half_life": 0.5}


class SplitEquation(Equation):
    solver = dt.SplittingSolver()


def test_a_state_dependent_diffusivity_gives_barenblatts_solution():
    points, spacing = build_points(400, 3.0)
    profiles = [np.sqrt(np.maximum(t**-0.5 - points[:, 0] ** 2 / (4 * t), 0)) for t in (0.1, 2)]
    model = SplitEquation(lambda p, u, t: dt.Diffusion(u**2))
    assert abs(solve(model, profiles[0], spacing, 1.9) - profiles[1]).sum() < 0.01 * sum(
        profiles[1]
    )


def test_a_tensor_and_a_drift_spread_and_translate_a_gaussian():
    (points, spacing), tensor = build_points(96, 8.0, 2), np.array([[0.8, 0.4], [0.4, 0.3]])
    model = SplitEquation(lambda p, u, t: [dt.Diffusion(tensor=tensor), dt.Advection([1.0, -0.5])])
    found = solve(model, compute_gaussian(points, np.eye(2)), spacing, 1.0)
    assert measure_error(found, compute_gaussian(points - [1, -0.5], np.eye(2) + 2 * tensor)) < 0.01


def test_a_fixed_value_holds_in_its_region():
    points, spacing = build_points(41, 1.0)
    x = points[:, 0]
    model = SplitEquation(
        lambda p, u, t: [dt.Diffusion(1.0), dt.FixedValue(2.0, abs(x) < 0.01)],
        lambda p, u, t: -4 * u,
        refine=8,
    )
    expected = 2 * np.cosh(2 * (1 - abs(x))) / np.cosh(2)
    assert measure_error(solve(model, 0 * x, spacing, 5.0), expected) < 0.01


def test_logistic_growth_from_its_steepest_point_is_accurate():
    model = SplitEquation(reaction=lambda p, u, t: u * (1 - u))
    assert solve(model, np.full(1, 0.5), 1.0, 4.0) == pytest.approx(1 / (1 + np.exp(-4)), rel=1e-4)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (SplitEquation(lambda p, u, t: dt.Diffusion(0.5 - t)), dt.Status.negative_diffusivity),
        (SplitEquation(reaction=lambda p, u, t: jnp.log(1 - t)), dt.Status.nonfinite),
        (SplitEquation(reaction=lambda p, u, t: -1e9 * u), dt.Status.max_steps_reached),
    ],
)
def test_a_failed_solve_has_a_cause_and_no_numbers(model, cause):
    solution = compute_solution(model, {}, dt.SpatialDesign(np.ones((3, 3)), 1.0, 1.0, [2]))
    assert solution.status == cause
    assert np.isnan(solution.states["u"]).all()


def test_sizes_are_continuous_in_the_parameters_and_independent_of_the_batch():
    scenario = dt.Scenario(*round_brain(), 0.25, [1, 3], mechanics=False)

    def compute_size(rate):
        return dt.Glioma("RD01")({"diffusivity": rate / 4, "growth_rate": rate}, scenario)[-1]

    rates = np.linspace(0.2, 1.6, 2001)
    sizes = jax.jit(jax.vmap(compute_size))(rates)
    assert abs(np.diff(np.log(sizes), 2)).max() < 1e-5
    assert sizes[300] == pytest.approx(float(jax.jit(compute_size)(rates[300])), rel=1e-12)


def test_a_users_rd04_on_the_default_solver_matches_the_built_in_one():
    design = dt.SpatialDesign(*round_brain(), 0.25, [1, 2], mechanics=True)
    params = {name: values[0] for name, values in sample_parameters(StressedGlioma(), 1).items()}
    found, expected = (
        eqx.filter_jit(m)(params, design) for m in (StressedGlioma(), dt.Glioma("RD04"))
    )
    np.testing.assert_allclose(found, expected, rtol=0.005)
    with pytest.raises(dt.InputError, match="mechanics=True"):
        StressedGlioma()(params, dt.SpatialDesign(*round_brain(), 0.25, [1]))


def test_gradients_reach_all_arrays_of_a_scenario():
    (mask, tumor), model = round_brain(), dt.Glioma("RD01", 4, radiotherapy=True, chemotherapy=True)
    ramp = np.linspace(0.2, 1, mask.size).reshape(mask.shape)

    @jax.jit
    @jax.value_and_grad
    def compute_size(x):
        scenario = dt.Scenario(
            mask,
            tumor,
            0.25,
            x[:2],
            mechanics=False,
            fractions=(x[2:3], x[3]),
            drug_doses=(x[4:5], x[5]),
            dose_map=ramp * x[6],
            tissue=ramp ** x[7],
        )
        return model(TREATED, scenario)[-1]

    point = np.array([0.5, 3, 1, 2, 1.5, 1, 0.9, 1])
    steps = 1e-6 * np.eye(8)
    expected = [(compute_size(point + h)[0] - compute_size(point - h)[0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(compute_size(point)[1], expected, rtol=1e-4, atol=1e-7)
    # A fraction on the day of a report moves on its own, and the report changes no later size.
    gradient, later_gradient = (compute_size(np.r_[day, point[1:]])[1] for day in (1, 0.999))
    np.testing.assert_allclose(gradient, later_gradient, atol=2e-3)


def test_other_days_doses_and_masks_compile_nothing():
    traces = []

    @jax.jit
    def compute_sizes(scenario):
        traces.append(scenario)
        return dt.Glioma("RD01", radiotherapy=True)(TREATED | {"growth_rate": 0.0}, scenario)

    for radius, day, dose in (3, 1, 2.0), (5, 30, 8.0):
        mask, tumor = round_brain(15, radius)[1], round_brain(15, 2)[1]
        sizes = compute_sizes(
            dt.Scenario(mask, tumor, 1.0, [day, 2 * day], fractions={day: dose}, mechanics=False)
        )
        survival = np.exp(-0.05 * dose * (1 + dose / 10))
        np.testing.assert_allclose(sizes, tumor.sum() * np.array([1, survival]))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("reaction", "can_crop"),
    [
        (lambda p, u, t: p["rates"] * u * jnp.exp(-u), True),
        (lambda p, u, t: u * u.mean(), False),
        (lambda p, u, t: u * jnp.arange(80) / 80, False),
        (lambda p, u, t: u * np.eye(80), False),
    ],
)
def test_only_a_pointwise_model_is_evaluated_on_the_crop(reaction, can_crop):
    mask = np.pad(np.ones((5, 5)), [(30, 45), (33, 42)])
    params, model = {"rates": jnp.tri(80)}, SplitEquation(reaction=reaction)
    designs = [dt.Scenario(mask, mask, 1.0, [1], mechanics=False, tight=t) for t in (True, False)]
    assert System.build(model, params, designs[0]).can_crop == can_crop
    np.testing.assert_allclose(*(eqx.filter_jit(model)(params, d) for d in designs), rtol=1e-12)


def test_a_grid_that_is_too_coarse_for_the_front_gives_a_warning():
    class SplitFisher(FisherGlioma):
        solver = dt.SplittingSolver()

    design = dt.SpatialDesign(np.ones(40), np.arange(40) < 3, 1.0, [10])
    resolved, coarse = (
        SplitFisher().list_warnings({"diffusivity": np.array(d), "growth_rate": 0.5}, design)
        for d in (1.0, 0.05)
    )
    assert resolved == () and "too coarse for the front of tumor" in coarse[0]

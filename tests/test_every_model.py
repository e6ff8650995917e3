"""Every method on every model, through one code path, against quadrature.

Two parameters of each model are free, and the data are simulated from the middle of their priors.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy.special import softmax

import difftumor as dt
from difftumor.core.model import quantiles
from difftumor.models.image_series import ImageSeries, Intervals
from difftumor.models.mixture import Microenvironment, Mixture
from difftumor.models.radiotherapy import Course, Radiotherapy
from difftumor.models.removal import Removal, Steps
from tests.toys import round_brain


class Bertalanffy(dt.Model):
    parameters = {
        "rate": dt.Parameter(dist.Uniform(0.1, 0.5), "1/day"),
        "limit": dt.Parameter(dist.LogNormal(2.0, 0.3), "mm"),
    }

    def __call__(self, params, days):
        return (1 + params["limit"] * -jnp.expm1(-params["rate"] * days)) ** 3


def image_series():
    domain, start = round_brain(7, 2)
    scenario = dt.Scenario(domain, start, 0.5, [1], mechanics=False)
    depth = scenario.grid.to_field(start - 0.5)[None]
    design = Intervals(scenario, scenario.start[None], depth, np.ones(1), 0.1, 0.1)
    ranges = {"growth_rate": (0.3, 1.0), "front_width": (0.3, 0.5), "capacity": (0.5, 1.0)}
    ranges |= {"margin": (0.9, 1.1), "pace": (-0.1, 0.1)}
    parameters = {name: dt.Parameter(dist.Uniform(*ends)) for name, ends in ranges.items()}
    model = ImageSeries(dt.Glioma("RD01"), parameters, graded=False)
    return model, design, ("growth_rate", "capacity")


def sprouting():
    """With angiogenic factor from the start, so that tips sprout within a few steps."""
    design = Microenvironment.between_vessels((6, 6), [0.8], spacing=0.5, seed=11)
    factor = 0.5 * design.start.tumor + 0.2 * design.grid.inside
    design = eqx.tree_at(lambda design: design.start.angiogenic_factor, design, factor)
    # More slots for tips would stay empty, and only cost time.
    return Mixture(tip_cells=4), design, ("proliferation_rate", "tip_speed")


CASES = {
    "own": lambda: (Bertalanffy(), np.array([2.0, 9.0]), ("rate", "limit")),
    "glioma": lambda: (
        dt.Glioma("PF05"),
        dt.Scenario(*round_brain(7, 1.5), 0.5, [0.3, 0.6]),
        ("growth_rate", "growth_feedback"),
    ),
    "image series": image_series,
    "mixture": sprouting,
    "mixture without tips": lambda: (
        Mixture(tip_cells=0),
        Microenvironment.between_vessels((6, 6), [0.6], spacing=0.3),
        ("proliferation_rate", "hypoxia_threshold"),
    ),
    "radiotherapy": lambda: (
        Radiotherapy(),
        Course(np.array([5.0, 12.0]), np.arange(5.0), np.full(5, 2.0)),
        ("radiosensitivity", "clearance_rate"),
    ),
    "haptotaxis": lambda: (dt.Haptotaxis(), dt.Assay([0.2], [0.1, 0.3], cells=8), ("r", "eta")),
    "fisher": lambda: (
        dt.Fisher(),
        dt.Assay([0.5], [0.1, 0.6], start=lambda x: {"density": 5e-4 * (1 - x[..., 0])}, cells=8),
        ("lambda", "K"),
    ),
    "changepoint": lambda: (
        dt.ChangepointModel(mice=1),
        np.array([[[20.0, 40.0]]]),
        ("log_regrowth_rate", "nadir"),
    ),
    "removal": lambda: (Removal(), Steps.up_to(6), ("total", "detection")),
}


SMOOTH = [name for name in CASES if name != "mixture"]
# These share the solver of "fisher", and each of their gradients takes seconds to compile.
COSTLY_GRADIENTS = ("glioma", "image series", "mixture", "mixture without tips", "haptotaxis")
WHOLE = [name for name in CASES if name != "mixture without tips"]


def mark_gradient_case(name, *arguments):
    return pytest.param(*arguments, name, marks=[pytest.mark.slow] * (name in COSTLY_GRADIENTS))


def nodes(problem):
    """Equally likely points of the prior, and the log likelihood at each."""
    axes = [quantiles(problem.priors[key], (np.arange(64) + 0.5) / 64) for key in problem.names]
    grid = dict(zip(problem.names, np.reshape(np.meshgrid(*axes), (2, -1)), strict=True))
    return grid, dt.batch_map(problem.log_likelihood, grid)


@functools.cache
def case(name, free=None):
    """The problem, and its posterior's means and SDs by quadrature."""
    model, design, usual = CASES[name]()
    priors = {key: parameter.prior for key, parameter in model.parameters.items()}
    truth = {key: quantiles(prior, np.array([0.5]))[0] for key, prior in priors.items()}
    observed = np.asarray(jax.jit(model)(truth, design))
    noise = dt.noise.Normal(sd=0.1 * np.sqrt(observed.size) * abs(observed).mean())
    fixed = {key: value for key, value in truth.items() if key not in (free or usual)}
    problem = dt.Problem(model, design, observed, noise, fixed)
    grid, heights = nodes(problem)
    grid = np.array(list(grid.values()))
    mean = grid @ softmax(heights)
    return problem, mean, np.sqrt((grid - mean[:, None]) ** 2 @ softmax(heights))


def mean_of(prediction):
    return prediction.mean()


SAMPLERS = {
    "NUTS": functools.partial(dt.nuts, chains=2, warmup=150, draws=600, max_draws=600),
    # The search for modes would repeat that of NUTS, with the same seed.
    "SMC": functools.partial(dt.smc, particles=512, max_particles=512, starts=0),
    "ABC": functools.partial(dt.abc_smc, particles=400, min_acceptance=0.08),
}


def assert_finds_the_posterior(method, problem, mean, sd):
    samples = SAMPLERS[method](problem).samples
    draws = np.array([samples[key] for key in problem.names])
    np.testing.assert_array_less(abs(draws.mean(1) - mean), 0.4 * sd)
    np.testing.assert_array_less(0.75 * sd, draws.std(1))


@pytest.mark.parametrize(
    ("method", "name"),
    [mark_gradient_case(name, "NUTS") for name in SMOOTH]
    + [
        pytest.param(method, name, marks=[pytest.mark.slow] * (name == "mixture"))
        for method in ("SMC", "ABC")
        for name in WHOLE
    ],
)
def test_each_method_finds_the_posterior(name, method):
    assert_finds_the_posterior(method, *case(name))


@pytest.mark.parametrize("method", ["SMC", "ABC"])
def test_methods_without_gradients_cross_a_jump(method):
    assert_finds_the_posterior(method, *case("changepoint", ("nadir", "p_regression")))


@pytest.mark.parametrize(
    "method", [dt.nuts, dt.hmc, dt.maximum_a_posteriori, dt.maximum_likelihood, dt.gauss_newton]
)
def test_methods_with_gradients_refuse_a_jump(method):
    with pytest.raises(dt.InputError, match=r"jumps with p_regression\. Fix"):
        method(case("changepoint", ("nadir", "p_regression"))[0])
    with pytest.raises(dt.InputError, match=r"jumps with .*`Mixture\(tip_cells=0\)`, or use `smc`"):
        method(case("mixture")[0])


def test_the_tips_of_the_mixture_case_make_its_prediction_jump():
    problem = case("mixture")[0]
    speeds = {"tip_speed": np.linspace(0.75, 1.25, 64), "proliferation_rate": np.full(64, 2.0)}
    changes = np.diff(dt.batch_map(problem.log_likelihood, speeds))
    assert 0 < np.count_nonzero(changes) < len(changes) / 2


@pytest.mark.parametrize("name", [mark_gradient_case(name) for name in SMOOTH])
def test_map_is_at_least_as_high_as_any_node_of_the_quadrature(name):
    problem = case(name)[0]
    fit = dt.maximum_a_posteriori(problem, starts=2, intervals=False)
    grid, heights = nodes(problem)
    heights += jax.vmap(problem.log_prior)(grid)
    assert fit.converged
    assert (
        fit.diagnostics["log_likelihood"] + problem.log_prior(fit.estimate) > heights.max() - 1e-6
    )


@pytest.mark.parametrize("name", [mark_gradient_case(name) for name in CASES])
def test_morris_runs_and_a_users_shard_map_and_pmap_agree_with_plain_solves(name):
    problem, mean, sd = case(name)

    def output(values):
        return problem.predict(dict(zip(problem.names, values, strict=True))).mean()

    plain = jax.jit(output)
    screening = dt.morris(problem, output=mean_of, trajectories=4)
    assert screening.failed_solves == 0
    assert screening.table["mu_star"].max() > 0

    points = np.array([mean, mean + 0.1 * sd])
    steps = 1e-4 * np.diag(sd)
    changes = np.array([[plain(at + h) - plain(at - h) for h in steps] for at in points]) / 2e-4
    split, mesh = PartitionSpec("rows"), Mesh(np.array(jax.devices()), ("rows",))
    sharded = jax.shard_map(jax.vmap(jax.grad(output)), mesh=mesh, in_specs=split, out_specs=split)
    gradients = jax.jit(sharded)(points)
    np.testing.assert_allclose(gradients * sd, changes, atol=1e-4 * abs(changes).max())

    values, mapped = jax.pmap(jax.value_and_grad(output))(points)
    np.testing.assert_allclose(values, [plain(at) for at in points], rtol=1e-9)
    np.testing.assert_allclose(mapped * sd, changes, atol=1e-4 * abs(changes).max())

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

from difftumor import InputError, batch_map
from difftumor.equations.solution import Status
from difftumor.methods import abc
from difftumor.models.invasion import PAPER_VALUES, Assay, Fisher, Haptotaxis, paper_start


def table_as_array(path):
    return pd.read_csv(path)[["n", "f", "m"]].to_numpy().reshape(11, 80, 3).transpose(0, 2, 1)


def test_the_solver_matches_the_converged_solution(data):
    found = Haptotaxis()(PAPER_VALUES, Assay())
    assert np.abs(found - table_as_array(data / "invasion/converged.csv")).max() < 0.003


def test_the_solver_matches_central_differences_with_decay():
    cells, params = 200, PAPER_VALUES | {"beta": 0.3, "gamma": 0.08}
    x, (dn, gamma, r, eta, dm, alpha, beta) = (np.arange(cells) + 0.5) / cells, params.values()

    def rate(_, state):
        n, f, m = state.reshape(3, -1)
        fluxes = dn * np.diff(n) - gamma * (n[1:] + n[:-1]) / 2 * np.diff(f), dm * np.diff(m)
        move_n, move_m = (np.diff(np.pad(flux, 1)) * cells**2 for flux in fluxes)
        return np.ravel([move_n + r * n * (1 - n - f), -eta * m * f, move_m + alpha * n - beta * m])

    start = np.ravel(list(paper_start(x[:, None]).values()))
    exact = solve_ivp(rate, (0, 3), start, t_eval=[3], rtol=1e-6, atol=1e-9).y.reshape(3, -1)
    assert np.abs(Haptotaxis(decay=True)(params, Assay([3], x))[0] - exact).max() < 0.002


def lowest(params, model, assay):
    return model.fields(params, assay).min()


def test_every_corner_of_the_prior_is_finite_and_positive():
    model = Haptotaxis(refine=0.5)
    ends = [(p.prior.low, p.prior.high) for p in model.parameters.values()]
    corners = dict(zip(model.parameters, np.array(list(itertools.product(*ends))).T, strict=True))
    assert np.all(batch_map(lowest, corners, model, Assay()) >= 0)


def test_parameters_beyond_the_priors_are_solved_accurately():
    params, assay = PAPER_VALUES | {"dm": 0.2, "r": 30.0}, Assay([1], cells=40)
    expected = Haptotaxis(refine=8)(params, assay)
    assert np.abs(Haptotaxis()(params, assay) - expected).max() < 0.003


def test_a_failed_solve_has_a_status_and_no_values():
    solve = eqx.filter_jit(Haptotaxis().compute_solution)
    for changes, expected in [
        ({"r": 1e9}, Status.max_steps_reached),
        ({"dn": -0.01}, Status.negative_diffusivity),
    ]:
        solution = solve(jax.tree.map(np.asarray, PAPER_VALUES | changes), Assay([1], cells=8))
        assert solution.status == expected and np.isnan(solution.states["n"]).all()


def test_one_long_interval_is_solved():
    assay = Assay([2000], [0.5], ["n"], cells=8)
    assert Haptotaxis(decay=True)(PAPER_VALUES | {"beta": 1.0}, assay) == pytest.approx(1)


def build_cosine_start(points):
    return {"density": 2 + np.cos(np.pi * points[..., 0])}


def test_times_can_be_traced():
    def predict(time):
        assay = Assay([time / 2, time], [0.0], start=build_cosine_start)
        return Fisher()({"D": 0.1, "lambda": 0.0, "K": 1.0}, assay)[-1, 0, 0]

    rate = 0.1 * np.pi**2
    expected = 2 + np.exp(-rate), -rate * np.exp(-rate)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(predict))(1.0), expected, rtol=0.005)


def test_other_times_of_the_same_count_do_not_compile_again():
    @eqx.filter_jit
    @eqx.debug.assert_max_traces(max_traces=1)
    def predict(assay):
        return Fisher()({"D": 0.1, "lambda": 0.0, "K": 1.0}, assay)[:, 0, 0]

    for times in range(2), [0.5, 3], np.array([1, 40]):
        expected = 2 + np.exp(-0.1 * np.pi**2 * np.array(times))
        found = predict(Assay(times, [0.0], start=build_cosine_start))
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_fields_follow_the_species_and_an_omitted_one_starts_at_zero():
    assay = Assay([0], [0.5], ["m", "f", "n"], start=lambda _: {"m": 0.3, "n": 0.1}, cells=4)
    model = Haptotaxis()
    fields, predicted = eqx.filter_jit(
        lambda assay: (model.fields(PAPER_VALUES, assay), model(PAPER_VALUES, assay))
    )(assay)
    np.testing.assert_allclose(fields[0, :, 0], [0.1, 0, 0.3])
    np.testing.assert_allclose(predicted[0, :, 0], [0.3, 0, 0.1])


def test_gradients_match_finite_differences():
    assay, truth = Assay([1, 2], cells=24), jnp.array(list(PAPER_VALUES.values()))

    @jax.jit
    def size(scales):
        return jnp.sum(
            Haptotaxis()(dict(zip(PAPER_VALUES, scales * truth, strict=True)), assay) ** 2
        )

    differences = [(size(1 + step) - size(1 - step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    np.testing.assert_allclose(jax.grad(size)(jnp.ones(6)), differences, rtol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_plane_front_in_2d_is_the_1d_solution(axis):
    x, model = np.linspace(0, 1, 9), Haptotaxis(refine=2)
    points = np.roll(np.column_stack([x, x[::-1]]), axis, 1)
    plane = Assay(
        [1], points, start=lambda p: paper_start(p[..., [axis]]), cells=np.roll([32, 5], axis)
    )
    line = Assay([1], x, cells=32)
    np.testing.assert_allclose(model(PAPER_VALUES, plane), model(PAPER_VALUES, line), atol=1e-4)


def test_fisher_follows_its_exact_travelling_wave():
    # Ablowitz and Zeppetella (1979)
    def wave(x, time):
        return 2e-3 / (1 + np.exp(x * np.sqrt(0.06 / 3000) - 5 * 0.06 * time / 6)) ** 2

    x = np.linspace(-500, 1500, 21)
    assay = Assay(
        [48], x, start=lambda p: {"density": wave(p[..., 0], 0)}, box=(-3000, 3000), cells=160
    )
    found = Fisher()({"D": 500.0, "lambda": 0.06, "K": 2e-3}, assay)
    np.testing.assert_allclose(found[0, 0], wave(x, 48), atol=2e-6)


def test_bad_assays_are_refused():
    with pytest.raises(InputError, match="Times must rise"):
        Assay([2, 1])
    with pytest.raises(InputError, match="in the box"):
        Assay(points=[0.5, 1.5])
    with pytest.raises(InputError, match=r"measures 'n', but Fisher has the species \('density'"):
        Fisher()({"D": 1.0, "lambda": 0.1, "K": 1e-3}, Assay())
    with pytest.raises(InputError, match="starts 'n', but Fisher"):
        Fisher()({"D": 1.0, "lambda": 0.1, "K": 1e-3}, Assay(fields=["density"]))


@jax.jit
def published_scheme(p):
    """The paper's first-order differences on 80 nodes, at times 1 to 10."""

    def advance(_, state):
        n, f, m = state

        def moved(u, rate):
            return jnp.pad(u[1:-1] + 0.001 * rate, 1, mode="edge")

        def bend(u):
            return jnp.diff(u, 2) * 79**2

        inner = n[1:-1]
        f = f.at[1:-1].add(-0.001 * p["eta"] * (m * f)[1:-1])
        m = moved(m, p["dm"] * bend(m) + p["alpha"] * inner)
        climb = (jnp.diff(n) * jnp.diff(f))[1:] * 79**2 + inner * bend(f)
        growth = p["rn"] * inner * (1 - inner - f[1:-1])
        return moved(n, p["dn"] * bend(n) - p["gamma"] * climb + growth), moved(f, 0), m

    def unit(state, _):
        state = jax.lax.fori_loop(0, 1000, advance, state)
        return state, jnp.stack(state)

    start = tuple(paper_start(np.linspace(0, 1, 80)[:, None]).values())
    return jax.lax.scan(unit, start, length=10)[1]


def test_the_distance_gives_the_published_values(data):
    reference = table_as_array(data / "invasion/published_scheme.csv")[1:]
    np.testing.assert_allclose(published_scheme(PAPER_VALUES | {"rn": 5.0}), reference, atol=1e-9)
    summaries = np.loadtxt(data / "invasion/published_summaries.txt").T.reshape(2, 3, 80)
    np.testing.assert_allclose(abc.time_moments(reference), summaries, atol=5.1e-5)
    rows = pd.read_csv(data / "invasion/published_distances.csv").dropna()
    solved = jax.vmap(published_scheme)({name: rows[name].to_numpy() for name in rows})
    found = jax.vmap(lambda x: abc.bhattacharyya(abc.time_moments(x), summaries).sum())(solved)
    np.testing.assert_allclose(found, rows["rho_all3"], rtol=1e-6)

import dataclasses
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

from benchmarks.tissue import brain
from difftumor.errors import InputError
from difftumor.models import cropping
from difftumor.models.glioma import Glioma, Scenario

TREATED = {
    "diffusivity": 0.4,
    "growth_rate": 0.1,
    "radiosensitivity": 0.06,
    "alpha_beta": 10.0,
    "drug_kill_rate": 0.3,
    "drug_half_life": 1.5,
}
FRACTIONS, DRUG = {0: 2, 1: 2, 4.5: 6, 30: 9}, {10: 1, 11: 0.5}
sizes, fields = eqx.filter_jit(Glioma.__call__), eqx.filter_jit(Glioma.fields)


def head(shape=(9, 8, 6)):
    rng = np.random.default_rng(0)
    start = np.zeros(shape)
    start[3:6, 3:6, 2:4] = 0.6
    return rng.choice([0, 0.1, 1], shape, p=[0.1, 0.4, 0.5]), start, rng.random(shape)


def treated_scenario(days, spacing=(1.0, 1.5, 2.0)):
    tissue, start, dose_map = head()
    courses = {"fractions": FRACTIONS, "dose_map": dose_map, "drug_doses": DRUG}
    return Scenario(tissue >= 0, start, spacing, days, mechanics=False, tissue=tissue, **courses)


def test_treatment_in_tissue_matches_an_adaptive_solver():
    (tissue, start, dose_map), spacing, days = head(), (1.0, 1.5, 2.0), [0, 4.5, 12, 30]

    def rate(time, flat):
        u = flat.reshape(start.shape)
        kill = sum(0.3 * dose * 2 ** ((d - time) / 1.5) for d, dose in DRUG.items() if time > d)
        change = 0.1 * u * (1 - u) - kill * u
        for axis, step in enumerate(spacing):
            a, b = np.delete(tissue, 0, axis), np.delete(tissue, -1, axis)
            flux = 0.4 * (a + b) / 2 * (a * b > 0) * np.diff(u, axis=axis) / step**2
            change += np.diff(flux, axis=axis, prepend=0, append=0)
        return change.ravel()

    exact, stops = {0: start}, sorted({*days, *FRACTIONS, *DRUG})
    for begin, end in itertools.pairwise(stops):
        dose = FRACTIONS.get(begin, 0) * dose_map
        left = exact[begin] * np.exp(-0.06 * dose - 0.006 * dose**2)
        solved = solve_ivp(rate, (begin, end), left.ravel(), rtol=1e-8, atol=1e-10)
        exact[end] = solved.y[:, -1].reshape(start.shape)
    model = Glioma("RD01", radiotherapy=True, chemotherapy=True)
    found, exact = (
        fields(model, TREATED, treated_scenario(days)),
        np.array([exact[d] for d in days]),
    )
    np.testing.assert_allclose(found.sum((1, 2, 3)), exact.sum((1, 2, 3)), rtol=3e-3)
    np.testing.assert_allclose(found, exact, atol=5e-3)


@pytest.mark.slow
def test_gradients_reach_parameter_fields_the_start_and_the_treatment():
    scenario, (_, start, share) = treated_scenario([12]), head()
    model = Glioma("RD01", radiotherapy=True, chemotherapy=True)
    point = {name: jnp.asarray(value) for name, value in TREATED.items()}
    point |= {"diffusivity": 0.3 * share, "growth_rate": 0.1 * (1 - share), "start": start + 0.01}

    @jax.jit
    @jax.value_and_grad
    def size(point):
        return model(point, scenario.starting_from(point["start"]))[0]

    slopes = size(point)[1]
    for name, value in point.items():
        nudge = 1e-5 * value * np.cos(np.arange(np.size(value))).reshape(np.shape(value))
        change = size(point | {name: value + nudge})[0] - size(point | {name: value - nudge})[0]
        assert float(np.sum(slopes[name] * nudge)) == pytest.approx(
            float(change / 2), rel=1e-4, abs=0
        ), name


@pytest.mark.parametrize("code", ["MD04", "PF01"])
def test_the_other_families_conserve_mass_and_are_killed_in_3d(code):
    tissue, start, _ = head()
    mechanics = "iterative" if code == "MD04" else False
    options = {"tissue": tissue, "fractions": {1: 3}, "drug_doses": {2: 1}, "mechanics": mechanics}
    scenario = Scenario(tissue >= 0, start, (1.0, 1.5, 2.0), [1, 5], **options)
    model = Glioma(code, radiotherapy=True, chemotherapy=True, stiffening=bool(mechanics))
    params = {name: p.prior.mean for name, p in model.parameters.items()}
    params |= TREATED | {"growth_rate": 0.0}
    found = fields(model, params, scenario)
    left = np.exp(-0.06 * 3 * 1.3 - 0.3 * 1.5 / np.log(2) * (1 - 2**-2))
    np.testing.assert_allclose(found.sum((1, 2, 3)), start.sum() * np.array([1, left]), rtol=1e-10)
    assert found[0][start == 0].sum() > 1e-3
    np.testing.assert_array_equal(found[0][tissue == 0], start[tissue == 0])


def test_cropping_keeps_the_answer_and_a_tumor_at_the_cut_gives_nan(monkeypatch):
    monkeypatch.setattr(cropping, "_PILOT_CELLS", 1500)
    start = np.zeros((110, 100))
    start[4:10, 50:56] = 1
    scenario = Scenario(start >= 0, start, 1.0, [10, 30], mechanics=False)
    params = {"diffusivity": 0.4, "growth_rate": 0.1}
    model = Glioma("RD01")
    part = model.within_reach(params, scenario)
    assert part.grid.inside.size < scenario.grid.inside.size / 2
    np.testing.assert_allclose(
        fields(model, params, part), fields(model, params, scenario), atol=1e-3
    )
    assert np.isnan(sizes(model, params, scenario.cropped(np.s_[0:14, 40:70]))[-1])


def test_treatment_is_never_ignored():
    with pytest.raises(InputError, match="radiotherapy=True"):
        Glioma("RD01")(TREATED, treated_scenario([1]))


def test_the_atlas_problem_matches_the_toolkit_and_converged_euler(data):
    problem = brain.atlas(data, 2)
    scenario = problem.scenario()
    coarse, fine = (brain.numpy_euler(problem.within(scenario.grid), n) for n in (300, 600))
    assert coarse == pytest.approx(brain.TOOLKIT_VOLUME, abs=5e-4)
    model = Glioma("RD01")
    assert float(sizes(model, brain.PARAMS, scenario)[0]) == pytest.approx(
        2 * fine - coarse, rel=5e-3
    )
    refined = sizes(dataclasses.replace(model, refine=4), brain.PARAMS, scenario)[0]
    assert float(refined) == pytest.approx(2 * fine - coarse, rel=2e-3)

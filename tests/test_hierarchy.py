"""HierarchicalModel: its parameters, its ragged data and its errors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import difftumor as dt
from difftumor.core.hierarchy_design import pad_designs

NOISE = dt.noise.Normal(sd=0.5)


class Line(dt.Model):
    parameters = {
        "intercept": dt.Parameter(dist.Normal(0.0, 2.0)),
        "slope": dt.Parameter(dist.LogNormal(0.0, 1.0)),
        "fraction": dt.Parameter(dist.Uniform(0.0, 1.0)),
    }

    def __call__(self, params, times):
        return params["intercept"] + params["slope"] * params["fraction"] * times

    def list_warnings(self, params, times):
        return ("the line is steep.",) if params["slope"] > 2 else ()


class Decay(dt.ODE):
    parameters = {"rate": dt.Parameter(dist.LogNormal(-1.0, 0.5))}

    def compute_initial_state(self, params):
        return {"depot": 0.0, "drug": 1.0}

    def compute_derivatives(self, params, state, t):
        return {"depot": 0.0, "drug": -params["rate"] * state["drug"]}

    def apply_dose(self, params, state, compartment, amount):
        return {compartment: 2 * state[compartment] + amount}  # A dose of 0 has an effect too.

    def compute_observables(self, params, state, design):
        return state["drug"] + state["depot"]


def build_line_problem(effects=("slope",), observed=([1.0], [2.0, 3.0]), **options):
    keywords = {name: options.pop(name) for name in ("covariates", "priors") if name in options}
    designs = options.pop("designs", None) or [np.arange(len(y), dtype=float) for y in observed]
    noise = options.pop("noise", NOISE)
    population = dt.HierarchicalModel(Line(), effects, **options)
    return population.build_problem(designs, observed, noise, **keywords)


def test_effects_add_on_the_scale_of_each_prior():
    frame = pd.DataFrame(
        {"weight": [20, 30, 40], "is_male": [0, 1, 1], "cage": [1, 1, 1], "arm": list("AAB")},
        index=["x", "y", "z"],
    )
    problem = build_line_problem(
        {"intercept": 2.0, "slope": 0.5, "fraction": 1.0},
        [[0.0, 1.0]] * 3,
        covariance="diagonal",
        covariate_effects={"slope": {"weight": 0.1}, "intercept": {"is_male": 3.0}},
        levels={"cage": {"intercept": 10.0}, "arm": []},
        covariates=frame,
    )
    params = {"intercept": 1.0, "slope": 2.0, "fraction": 0.5}
    params |= {"subject_effects": np.eye(3), "cage_effects": np.array([[1.0], [-1.0]])}
    subjects = eqx.filter_jit(problem.compute_subject_parameters)(params)
    np.testing.assert_allclose(subjects["intercept"], [13, 14, -6])
    np.testing.assert_allclose(subjects["slope"], 2 * np.exp([-1, 0.5, 1]))
    np.testing.assert_allclose(subjects["fraction"], [0.5, 0.5, 1 / (1 + np.exp(-1))])
    assert {"subject_effects[y, slope]", "cage_effects[B/1, intercept]"} < set(problem.labels)


@pytest.mark.parametrize("degrees_of_freedom", [None, 8])
def test_the_default_prior_gives_uniform_correlations_and_unit_variances(degrees_of_freedom):
    problem = build_line_problem(
        dict.fromkeys(Line.parameters, 1.0), degrees_of_freedom=degrees_of_freedom
    )
    hierarchy, rng = problem.hierarchy, np.random.default_rng(0)
    params = dict(problem.fixed)
    for name in (name for name in problem.names if name.endswith("correlation")):
        shape = getattr(getattr(problem.priors[name], "base_dist", None), "concentration0", 1.0)
        params[name] = 2 * rng.beta(shape, shape, 2000) - 1
    axes = {name: 0 if np.ndim(value) else None for name, value in params.items()}
    factors = jax.vmap(lambda p: hierarchy.compute_factor(hierarchy.levels[0], p), (axes,))(params)
    for correlations in np.asarray(factors @ factors.mT)[:, *np.triu_indices(3, 1)].T:
        # Each entry of a uniform 3 × 3 correlation matrix has this distribution.
        assert stats.kstest(correlations, stats.beta(1.5, 1.5, -1, 2).cdf).pvalue > 0.001
    effects = problem.priors["subject_effects"].sample(jax.random.key(0), (4000,))
    np.testing.assert_allclose(np.var(effects), 1, rtol=0.05)


def test_ragged_data_give_the_sum_of_the_subjects_likelihoods():
    designs = [[0, 1, 1, 4], [2], [], pd.Series([3.0, 1.0]), [1, 2, 3, 4, 5]]
    observed = [[0.1, 1.0, 1.4, np.nan], [2.0], [], pd.Series([3.0, 0.5]), []]
    noises = [dt.noise.Normal(sd=np.linspace(1, 2, len(times))) for times in designs]
    problem = build_line_problem(observed=observed, designs=designs, noise=noises)
    effects = np.linspace(-1, 1, 5)[:, None]
    params = {"intercept": 0.3, "slope": 2.0, "fraction": 0.5, "slope_between_subject_sd": 0.7}
    expected = sum(
        np.nansum(stats.norm.logpdf(y, 0.3 + np.exp(0.7 * z) * np.array(times), noise.sd))
        for times, y, z, noise in zip(designs, observed, effects, noises, strict=True)
        if len(y)
    )
    actual = eqx.filter_jit(problem.log_likelihood)(params | {"subject_effects": effects})
    assert actual == pytest.approx(expected)
    assert problem.observation_count == 6


def test_padded_regimens_predict_as_the_originals_and_report_failures():
    designs = [
        dt.DosingRegimen([3.0, 1.0, 3.0], [0.5, 1.0, 3.0], 1.0, ["drug", "depot", "drug"]),
        dt.DosingRegimen([2.0], [-1.0], 4.0, "drug", dose_durations=2.0, initial_time=-1.0),
        [1.0, 2.0],
    ]
    population = dt.HierarchicalModel(Decay(), {"rate": 1.0})
    problem = population.build_problem(designs, [[1.0] * 3, [1.0], [1.0] * 2], NOISE)
    assert len(problem.design.batches) == 1

    @jax.jit
    def solve(effects):
        params = problem.complete_parameters({"rate": 1.0, "subject_effects": effects})
        return problem.predict(params), problem.model.compute_status(params, problem.design)

    predicted = solve(np.zeros((3, 1)))[0]
    first = 2 * np.exp(-0.5) + 1
    np.testing.assert_allclose(predicted[0], first * np.exp([-2.5, -0.5, -2.5]) + [1, 0, 1], 1e-5)
    np.testing.assert_allclose(predicted[1], np.exp(-3) + 2 * (np.exp(-1) - np.exp(-3)), 1e-5)
    np.testing.assert_allclose(predicted[2], np.exp([-1, -2, -2]), 1e-5)
    status = solve(np.array([[0.0], [np.nan], [0.0]]))[1]
    assert (status == dt.Status.successful).tolist() == [True, False, True]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), min_size=1, max_size=4))
def test_padding_keeps_each_regimen_and_adds_doses_only_after_its_visits(counts):
    designs = [
        dt.DosingRegimen(np.arange(n)[::-1], np.arange(m), np.ones(m), "drug") for n, m in counts
    ]
    padded = pad_designs(designs)
    assert len({tuple(map(np.shape, jax.tree.leaves(design))) for design in padded}) == 1
    for (visit_count, dose_count), old, new in zip(counts, designs, padded, strict=True):
        assert new.observation_times[:visit_count].tolist() == old.observation_times.tolist()
        assert new.dose_times[:dose_count].tolist() == old.dose_times.tolist()
        assert np.all(new.dose_times[dose_count:] == visit_count - 1)
        assert new.dose_amounts.sum() == dose_count


def test_designs_of_other_shapes_keep_the_order_of_the_subjects():
    class Total(dt.Model):
        parameters = {"scale": dt.Parameter(dist.LogNormal(0.0, 1.0))}

        def __call__(self, params, design):
            return params["scale"] * design["doses"].sum() * design["times"]

    designs = [{"times": [1.0, 2.0][:n], "doses": [1.0] * m} for n, m in [(2, 3), (1, 5), (2, 3)]]
    population = dt.HierarchicalModel(Total(), {"scale": np.log(2)})
    problem = population.build_problem(designs, [[1.0, 1.0], [1.0], [1.0, 1.0]], NOISE)
    predicted = eqx.filter_jit(problem.predict)(
        {"scale": 1.0, "subject_effects": np.arange(3.0)[:, None]}
    )
    np.testing.assert_allclose(predicted, [[3, 6], [10, 10], [12, 24]])


def test_a_model_that_padding_would_change_is_rejected():
    class Centered(Line):
        def __call__(self, params, times):
            return super().__call__(params, times - jnp.mean(times))

    population = dt.HierarchicalModel(Centered(), ["slope"])
    with pytest.raises(dt.InputError, match="cannot be padded"):
        population.build_problem([[0, 1, 2], [0, 1, 2, 3]], [[1.0] * 3, [1.0] * 4], NOISE)


def test_warnings_name_their_subjects():
    frame = pd.DataFrame(index=["left", "right"])
    problem = build_line_problem(
        {"slope": 1.0, "fraction": 1.0}, covariance="diagonal", covariates=frame
    )
    params = {"slope": 1.0, "fraction": 0.5, "subject_effects": np.array([[1.0, 0.0], [0.0, 4.0]])}
    steep, bound = problem.model.list_warnings(problem.complete_parameters(params), problem.design)
    assert steep == "subject left: the line is steep."
    assert bound.startswith("subject right: fraction is at the upper bound of its prior, 1.")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effects": ["slop"]}, "no parameter 'slop' to vary"),
        ({"effects": ["noise_sd"]}, "no parameter 'noise_sd' to vary"),
        ({"effects": []}, "random_effects is empty"),
        ({"effects": {"slope": -1.0}}, "slope_between_subject_sd must stay between 0"),
        ({"covariance": "block"}, "covariance must be"),
        ({"degrees_of_freedom": 2}, "degrees_of_freedom must be > 2"),
        ({"designs": [[0.0]]}, "designs has 1 entries, but observed has 2"),
        ({"designs": [[0.0], [1.0]]}, "Subject 1 has 1 times in its design, but 2 measurements"),
        ({"observed": [[1.0], [np.inf]]}, r"Subject 1: observed\[0\] is infinite"),
        ({"levels": {"cage": ["slope"]}}, "needs the column 'cage'"),
        ({"covariates": pd.DataFrame(index=[7, 7])}, "two rows for subject 7"),
        ({"noise": [NOISE, dt.noise.Normal(sd=dist.HalfNormal(1.0))]}, "may differ only in"),
        (
            {
                "covariate_effects": {"slope": ["sex"]},
                "covariates": pd.DataFrame({"sex": list("fm")}),
            },
            "'sex' of subject 0 is 'f', not a finite number",
        ),
        (
            {
                "covariate_effects": {"slope": ["age"]},
                "covariates": pd.DataFrame({"age": [1, None]}),
            },
            "Subject 1 has no value of 'age'",
        ),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(options, message):
    with pytest.raises(dt.InputError, match=message):
        build_line_problem(**options)

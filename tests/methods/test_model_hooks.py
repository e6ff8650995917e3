"""What a Fit learns from its model: causes of failed solves, warnings, and edits to its code."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import difftumor as dt
from difftumor.core.tracing import freeze_user_code
from difftumor.methods.failed_solves import FailedSolves
from difftumor.methods.importance import reweigh
from difftumor.methods.particles import describe_non_finite_values, get_likelihood_version

SETTINGS = {"gain": 1.0}
OBSERVED = {"scaled": 1.0, "unobserved": [np.nan, np.nan]}


class Constant(dt.Model):
    parameters = {"level": dt.Parameter(dist.Normal()), "limit": dt.Parameter(dist.Normal())}

    def __call__(self, params, design):
        level = jnp.where(params["level"] < params["limit"], params["level"], np.nan)
        return {"scaled": SETTINGS["gain"] * level, "unobserved": jnp.full(2, level)}

    def compute_status(self, params, design):
        is_slow = params["level"] > params["limit"] + 0.5
        return dt.Status.where(is_slow, dt.Status.max_steps_reached, dt.Status.successful)

    def list_warnings(self, params, design):
        return (f"level {params['level']:.1f} exceeds {design}",) * bool(params["level"] > design)


def build_problem(limit, threshold=9.0):
    return dt.Problem(
        Constant(), np.array(threshold), OBSERVED, dt.noise.Normal(1.0), {"limit": limit}
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (dt.importance_sampling, {"starts": 0}),
        (dt.smc, {"starts": 0, "evidence_se": 0.1}),
        (dt.abc_smc, {"particles": 200, "tolerance": 0.5}),
    ],
)
def test_failed_solves_are_counted_by_cause(method, options):
    fit = method(build_problem(limit=0.5), **options)
    counts = [fit.diagnostics[f"failed_solves: {name}"] for name in ("max_steps_reached", "other")]
    assert min(counts) > 0 and sum(counts) == fit.diagnostics["failed_solves"]
    assert "solves failed" in fit.failures[0] and "increase max_steps" in fit.failures[0]


def test_an_ode_gives_its_status():
    class Root(dt.ODE):
        parameters = {"rate": dt.Parameter(dist.Normal())}

        def compute_initial_state(self, params):
            return {"volume": 1.0}

        def compute_derivatives(self, params, state, t):
            return {"volume": jnp.sqrt(params["rate"])}

    problem = dt.Problem(Root(), np.ones(1), {"volume": [2.0]}, dt.noise.Normal(1.0))
    failed = FailedSolves(problem).add(np.array([[-1.0], [1], [-2]]), np.array([True, False, True]))
    assert failed.build_diagnostics() == {"failed_solves": 2, "failed_solves: nonfinite": 2}


def test_failures_near_a_fit_name_their_causes():
    positions = np.array([[0.0], [0.7], [2.0], [3.0]])
    (message,) = describe_non_finite_values(build_problem(limit=0.5), positions)
    assert "at 3 of 4" in message and "(2 max_steps_reached: " in message and "1 other: " in message


def test_no_status_is_computed_without_a_failure(monkeypatch):
    monkeypatch.delattr("difftumor.methods.failed_solves.batch_map")
    fit = dt.importance_sampling(build_problem(limit=1e9), starts=0)
    assert [key for key in fit.diagnostics if "failed" in key] == ["failed_solves"]


def test_a_model_warns_once_at_the_posterior_median():
    problem = build_problem(limit=1e9, threshold=0.25)
    with pytest.warns(UserWarning, match="level 0.5 exceeds 0.25") as record:
        fit = dt.importance_sampling(problem, starts=0)
    assert len(record) == 1 and fit.warnings == ("level 0.5 exceeds 0.25",) and fit.converged
    with freeze_user_code():  # as inside another method
        assert dt.importance_sampling(problem, starts=0).warnings == ()


def test_nested_fits_record_the_version_of_their_code(monkeypatch):
    problem, design = build_problem(limit=1e9), np.array(9.0)
    with freeze_user_code():
        fit = dt.importance_sampling(problem, starts=0)
        updated = reweigh(fit, problem.then(design, OBSERVED), fit.predict(design))[0]
    assert updated.code_version is not None
    assert fit.code_version == dt.importance_sampling(problem, starts=0).code_version
    monkeypatch.setitem(SETTINGS, "gain", 2.0)
    assert fit.code_version not in (None, get_likelihood_version(problem))

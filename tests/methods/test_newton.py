import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Normal
from scipy import optimize, stats

from difftumor import Model, Parameter, Problem, noise
from difftumor.methods.gauss_newton import compute_fisher_information
from difftumor.methods.laplace import MAX_MISFIT, fit_laplace, sample_laplace
from difftumor.methods.modes import compute_hessian
from difftumor.methods.newton import maximize_with_gradients, newton_laplace
from tests.toys import DAYS, exact_line, line_problem

X = np.linspace(0, 1, 12)
DESIGN = np.column_stack([np.ones_like(X), X])
Y = 1 + 2 * X + 0.1 * np.random.default_rng(0).standard_normal(len(X))


class Line(Model):
    @property
    def parameters(self):
        return {"line": Parameter(Normal(jnp.zeros(2), 3.0))}

    def __call__(self, params, design):
        return jnp.where(params["line"][0] < 50, design @ params["line"], jnp.nan)


def test_a_linear_model_gives_the_exact_posterior_and_evidence():
    fit = newton_laplace(Problem(Line(), DESIGN, Y, noise.Normal(0.1)), {"line": np.zeros(2)})
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / 0.01 + np.eye(2) / 9)
    np.testing.assert_allclose(fit.estimate["line"], covariance @ DESIGN.T @ Y / 0.01, atol=0.01)
    np.testing.assert_allclose(np.cov(fit.samples["line"].T), covariance, rtol=0.1)
    marginal = stats.multivariate_normal(cov=9 * DESIGN @ DESIGN.T + 0.01 * np.eye(len(X)))
    assert fit.converged
    assert fit.log_evidence == pytest.approx(marginal.logpdf(Y), abs=0.02)


def test_a_start_where_the_solve_fails_is_reported():
    fit = newton_laplace(Problem(Line(), DESIGN, Y, noise.Normal(0.1)), {"line": np.full(2, 60.0)})
    assert fit.failures == ("the optimiser found no peak",)


def test_bfgs_follows_a_curved_valley_to_the_exact_mode_and_hessian():
    def evaluate(positions):
        return -optimize.rosen(positions.T), -optimize.rosen_der(positions.T).T

    mode, hessian, converged = maximize_with_gradients(evaluate, np.array([-1.2, 1.0]), 1e-8)
    assert converged
    np.testing.assert_allclose(mode, 1, atol=1e-3)
    np.testing.assert_allclose(hessian, optimize.rosen_hess(np.ones(2)), rtol=0.01)


@pytest.mark.parametrize("curvature", [compute_hessian, compute_fisher_information])
def test_each_curvature_gives_the_exact_evidence(curvature):
    problem = line_problem()
    mean, sd, log_evidence = exact_line(DAYS, problem.observed)
    position = np.asarray(problem.unconstrain({"level": mean[0], "slope": mean[1]}))
    fit = fit_laplace(problem, position, curvature=curvature)
    assert fit.converged and fit.log_evidence == pytest.approx(log_evidence, abs=1e-4)
    np.testing.assert_allclose(fit.summary()["sd"], sd, rtol=0.05)


@pytest.mark.parametrize(("sd", "is_too_narrow"), [(3.0, True), (0.5, False)])
def test_weights_show_a_wrong_curvature_and_its_direction(sd, is_too_narrow):
    sample = sample_laplace(lambda x: stats.norm(0, sd).logpdf(x[:, 0]), np.zeros(1), np.eye(1))
    assert sample.misfit > MAX_MISFIT and (sample.excess > MAX_MISFIT) == is_too_narrow
    assert sample.positions.std() == pytest.approx(1, abs=0.05)

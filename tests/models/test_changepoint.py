import jax
import numpy as np
import pytest
from scipy import stats

from difftumor import InputError, gauss_newton
from difftumor.models.changepoint import ChangepointModel, Fate

DAYS = np.array([0.0, 5, 15, 25])


def typical(model, **changes):
    params = {
        n: np.full(p.prior.shape(), 0.0 if n.endswith("_z") else 0.5)
        for n, p in model.parameters.items()
    }
    params |= {"log_regression_rate": np.log(0.2), "log_regrowth_rate": np.log(0.1), "nadir": 4.0}
    params |= {"regression_time": np.log(10), "start": 7.0}
    return params | {"log_early_rate": np.log(0.05), "log_delay": np.log(5)} | changes


@pytest.mark.parametrize(
    ("pieces", "fate", "expected"),
    [
        (2, 0.4, [7, 7.5, 8.5, 9.5]),
        (2, 0.6, [6, 5, 4.5, 5.5]),
        (2, 0.8, [6, 5, 4, 4]),
        (2, 0.9, [6, 5, 3, 1]),
        (3, 0.4, [7, 7.5, 8.5, 9.5]),
        (3, 0.6, [5.75, 6, 4, 5]),
    ],
)
def test_each_fate_has_its_lines(pieces, fate, expected):
    model = ChangepointModel(1, pieces=pieces)
    assert model(typical(model, fate=np.array([[fate]])), DAYS)[0, 0] == pytest.approx(expected)


def test_tumors_scatter_as_their_parameters_say():
    model, random = ChangepointModel(40_000, 2), np.random.default_rng(0)
    params = typical(model, nadir_mouse_share=0.8, rate_concordance=0.2, p_regression=1.0)
    params |= {n: random.normal(size=x.shape) for n, x in params.items() if n.endswith("_z")}
    course = model.course(params | {"p_lasting": 0.0})
    assert np.cov(course.nadir.T) == pytest.approx(0.25 * np.array([[1, 0.6], [0.6, 1]]), abs=0.01)
    rates = np.log([course.regression_rate[:, 0], course.late_rate[:, 1]])
    assert np.cov(rates) == pytest.approx(0.25 * np.array([[1, -0.6], [-0.6, 1]]), abs=0.01)


def test_the_papers_priors_make_up_its_wishart():
    model, count = ChangepointModel(1, paper=True), 5000
    names = ["log_regression_rate_sd", "log_regrowth_rate_sd", "rate_concordance"]
    levels = np.random.default_rng(0).random((3, count))
    first, second, concordance = (
        stats.gamma(1).ppf(levels[0]) ** -0.5,
        stats.gamma(1).ppf(levels[1]) ** -0.5,
        stats.beta(0.5, 0.5).ppf(levels[2]),
    )
    expected = [stats.gamma(1).logpdf(0.7**-2) + np.log(2 / 0.7**3)] * 2 + [
        stats.beta(0.5, 0.5).logpdf(0.7)
    ]
    assert [model.parameters[n].prior.log_prob(0.7) for n in names] == pytest.approx(expected)
    sds, rho = np.stack([first, second, first, first], 1), 2 * concordance - 1
    a, b = jax.vmap(model.scales, (0, None, 0))(sds, None, rho)[:, :2, 0].T
    wishart = np.linalg.inv(stats.wishart(2, np.eye(2) / 2).rvs(count, random_state=1))
    assert stats.ks_2samp(a**2, wishart[:, 0, 0]).pvalue > 0.01
    assert stats.ks_2samp(rho * a * b, wishart[:, 0, 1]).pvalue > 0.01


def test_the_gradient_with_censoring_matches_finite_differences():
    volumes = np.array([[[90, 40, 0, np.nan], [80, 30, 12, 25]]] * 2)
    model = ChangepointModel(2, 2, pieces=3, slopes_per_tumor=True)
    problem, random = model.problem(DAYS, volumes, limit=10), np.random.default_rng(0)
    at, direction = random.normal(0, 0.3, (2, problem.dimension))
    value_and_grad = jax.jit(jax.value_and_grad(problem.log_density))
    ends = [float(value_and_grad(at + step * direction)[0]) for step in (1e-6, -1e-6)]
    assert float(value_and_grad(at)[1] @ direction) == pytest.approx(
        (ends[0] - ends[1]) / 2e-6, rel=1e-6
    )


def test_a_volume_under_the_limit_is_censored_and_one_at_the_limit_is_not():
    model, volumes = ChangepointModel(1), np.array([[[64, 10, 9, 0]]])
    params = typical(model, fate=np.array([[0.6]]), noise_sd=0.5)
    terms = model.problem(DAYS, volumes, limit=10).pointwise_log_likelihood(params)[0, 0]
    normal, values = stats.norm([6, 5, 4.5, 5.5], 0.5), np.log2([64, 10, 10, 10])
    assert terms == pytest.approx([*normal.logpdf(values)[:2], *normal.logcdf(values)[2:]])


def test_the_regressing_tumors_of_a_mouse_are_beta_binomial():
    model, rng = ChangepointModel(40_000, 3), np.random.default_rng(0)
    params = typical(model, p_regression=0.3, p_regression_mouse_correlation=0.2)
    fates = np.asarray(model.course(params | {"fate": rng.random((40_000, 3))}).fate)
    frequencies = np.bincount((fates != Fate.GROWS).sum(1)) / len(fates)
    assert frequencies == pytest.approx(stats.betabinom(3, 1.2, 2.8).pmf(range(4)), abs=0.007)


def test_a_growing_tumor_follows_its_line_before_day_zero():
    model = ChangepointModel(1)
    assert model(typical(model, fate=np.array([[0.1]])), np.array([-2.0])) == pytest.approx(6.8)


def test_known_fates_leave_a_problem_for_gradient_methods():
    model, fates = ChangepointModel(2, 2), np.reshape(list(Fate), (2, 2))
    problem = model.problem(DAYS, np.full((2, 2, 4), 100.0), fates=fates)
    np.testing.assert_array_equal(model.course(typical(model) | problem.fixed).fate, fates)
    assert not set(model.discontinuous_in) & set(problem.names)
    with pytest.raises(InputError, match="one `Fate`"):
        model.problem(DAYS, np.full((2, 2, 4), 100.0), fates=4)


def test_gauss_newton_refuses_censored_noise():
    problem = ChangepointModel(1).problem(DAYS, np.full((1, 1, 4), 100.0), fates=Fate.REGROWS)
    with pytest.raises(InputError, match="Censored"):
        gauss_newton(problem)


def test_a_zero_needs_a_limit():
    with pytest.raises(InputError, match="limit"):
        ChangepointModel(1).problem(DAYS, np.zeros((1, 1, 4)))

"""Fisher scoring against a closed form, and its new subjects against the general method."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import difftumor as dt
from difftumor.methods.scoring.new_subjects import sample_new_subjects
from difftumor.methods.scoring.population import fit_by_fisher_scoring

TIMES = np.arange(1.0, 6.0)
WALK = np.minimum.outer(TIMES, TIMES) * 0.3**2
PRIORS = {"slope": (0.0, 3.0), "slope_between_subject_sd": (0.0, 1.0), "noise_sd": (-1.0, 1.0)}


class Line(dt.Model):
    parameters = {"slope": dt.Parameter(dist.Normal(*PRIORS["slope"]))}

    def __call__(self, params, times):
        return params["slope"] * times


def compute_covariance(between_sd, noise_sd):
    return between_sd**2 * np.outer(TIMES, TIMES) + WALK + noise_sd**2 * np.eye(5)


def build_problem(observed, noise=None):
    model = dt.HierarchicalModel(Line(), {"slope": dist.LogNormal(0.0, 1.0)})
    noise = noise or dt.noise.RandomWalk(dt.noise.Normal(dist.LogNormal(-1.0, 1.0)), 0.3)
    return model.build_problem([TIMES] * len(observed), list(observed), noise)


@pytest.fixture(scope="module")
def cohorts():
    joint = stats.multivariate_normal(2 * TIMES, compute_covariance(0.7, 0.5), seed=0)
    observed = [joint.rvs(count) for count in (40, 25)]
    return observed, fit_by_fisher_scoring(list(map(build_problem, observed)))


def test_the_mode_the_curvature_and_the_evidence_match_the_closed_form(cohorts):
    for observed, fit in zip(*cohorts, strict=True):

        def compute_cost(x, observed=observed):
            joint = stats.multivariate_normal(x[0] * TIMES, compute_covariance(*np.exp(x[1:])))
            prior = stats.norm.logpdf(x, *np.transpose(list(PRIORS.values())))
            return -joint.logpdf(observed).sum() - prior.sum()

        best = optimize.minimize(compute_cost, np.zeros(3))
        hessian = optimize.approx_fprime(
            best.x, lambda x: optimize.approx_fprime(x, compute_cost, 1e-5), 1e-4
        )
        sds = np.diag(np.linalg.inv(hessian)) ** 0.5
        draws = np.array([fit.samples[name] for name in PRIORS])
        draws[1:] = np.log(draws[1:])
        assert fit.converged
        np.testing.assert_array_less(abs(draws.mean(1) - best.x), 0.15 * sds)
        np.testing.assert_allclose(draws.std(1), sds, rtol=0.1)
        expected = -best.fun - np.linalg.slogdet(hessian / (2 * np.pi))[1] / 2
        assert fit.log_evidence == pytest.approx(expected, abs=0.3)


@pytest.mark.slow
def test_each_new_subject_has_the_posterior_under_its_own_population(cohorts):
    observed, fits = np.array([[1.0, 2.5, *[np.nan] * 3], [np.nan] * 5]), cohorts[1]
    subjects = sample_new_subjects(fits, [TIMES] * 2, observed, np.zeros((2, 0)), draws=4096)
    general = dt.fit_new_subject(fits[0], TIMES, observed[0]).samples["slope"]
    slopes = [subject.samples["slope"] for subject in subjects]
    assert slopes[0].mean() == pytest.approx(general.mean(), abs=0.02)
    assert slopes[0].std() == pytest.approx(general.std(), rel=0.06)
    population = fits[1].samples
    variance = population["slope"].var() + np.mean(population["slope_between_subject_sd"] ** 2)
    assert slopes[1].mean() == pytest.approx(population["slope"].mean(), abs=0.03)
    assert slopes[1].var() == pytest.approx(variance, rel=0.06)


def test_an_unsupported_problem_is_rejected():
    with pytest.raises(dt.InputError, match=r"dependent noise model\. Use fit_mixed_effects"):
        fit_by_fisher_scoring([build_problem(np.ones((3, 5)), dt.noise.Normal(1.0))])

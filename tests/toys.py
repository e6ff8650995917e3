"""Small problems whose answers are known."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from difftumor import Model, Parameter, Problem, noise

DAYS = np.arange(8.0)


class Line(Model):
    parameters = {
        "level": Parameter(dist.Normal(0.0, 2.0), "mm"),
        "slope": Parameter(dist.Normal(0.0, 2.0), "mm/day"),
    }

    def __call__(self, params, days):
        return params["level"] + params["slope"] * days


class Rates(Model):
    """Counts with a rate on a half line, and one between bounds."""

    parameters = {
        "skewed": Parameter(dist.Gamma(1.5, 1.0)),
        "bounded": Parameter(dist.Uniform(0.0, 3.0)),
    }

    def __call__(self, params, design):
        return jnp.array([params["skewed"], params["bounded"]])


def line_problem(seed=0, days=DAYS):
    observed = 1 + 0.5 * days + np.random.default_rng(seed).normal(0, 0.4, len(days))
    return Problem(Line(), days, observed, noise.Normal(sd=0.4))


def exact_line(days, observed):
    """The posterior mean and SD, and the log evidence."""
    basis = np.column_stack([np.ones(len(days)), days])
    covariance = np.linalg.inv(basis.T @ basis / 0.4**2 + np.eye(2) / 4)
    marginal = stats.multivariate_normal(cov=4 * basis @ basis.T + 0.4**2 * np.eye(len(days)))
    mean = covariance @ basis.T @ np.asarray(observed) / 0.4**2
    return mean, np.sqrt(np.diag(covariance)), marginal.logpdf(observed)


def rates_problem():
    return Problem(Rates(), None, [1, 4], noise.Poisson())


def exact_rates():
    """Each parameter's posterior distribution function, and the log evidence."""
    cut = stats.gamma(5).cdf(3)
    functions = {
        "skewed": stats.gamma(2.5, scale=0.5).cdf,
        "bounded": lambda x: stats.gamma(5).cdf(x) / cut,
    }
    return functions, stats.nbinom(1.5, 0.5).logpmf(1) + np.log(cut / 3)


def round_brain(size=15, radius=3.0):
    """A small disc at 0.25 mm, with a tumor off its centre."""
    x, y = np.indices((size, size + 2)) - (size - 1) / 2
    return np.hypot(x, y - 1) < size / 2, np.hypot(x - 1, y) < radius

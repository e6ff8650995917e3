"""The changepoint sampler against the Problem that it samples, and against general methods."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import difftumor as dt
from difftumor.core.diagnostics import r_hat_and_ess
from difftumor.methods.changepoint.kernel import GroupState, update_group
from difftumor.methods.changepoint.sampler import changepoint_gibbs, convert_problem
from difftumor.methods.changepoint.state import STAGE_NAMES, Arm, State, log_normal_cdf
from difftumor.models.changepoint import ChangepointModel, Fate, SimilarArms
from difftumor.studies.xenograft.simulation import Truth, simulate_study

DAYS, LIMIT, ARM_COUNT, REPLICATES, SWEEPS = np.array([-2.0, 6, 18, 35]), 6.0, 2, 3000, 12
MODEL = ChangepointModel(mice=4, tumors=2, pieces=3)
PRESENT = np.array([[True, True], [False, True], [True, True], [False, False]])


def get_arm_parameters(params):
    means = {n: params[n] + params[f"{n}_arm_sd"] * params[f"{n}_arm_z"] for n in MODEL.effects}
    arm_params = {name: means.get(name, params[name]) for name in MODEL.parameters}
    return arm_params | {"noise_sd": params["noise_sd"].ravel()}


def convert_to_state(params):
    mean, sd = (jnp.array([params[n + suffix] for n in MODEL.effects]) for suffix in ("", "_sd"))
    share = jnp.array([params.get(f"{n}_mouse_share", 0.5) for n in MODEL.effects])
    rho = 2 * params["rate_concordance"] - 1
    z = jnp.stack([jnp.broadcast_to(params[f"{n}_z"].T, PRESENT.T.shape) for n in MODEL.effects])
    z = z.at[1, 0].set(rho * z[0, 0] + (1 - rho**2) ** 0.5 * z[1, 0])
    parts = (MODEL.scales(sd, share, rho)[..., None] * z).at[:, 0].add(mean[:, None])
    log_scales = jnp.stack([jnp.log(sd), jax.scipy.special.logit(share)], 1)
    logits = jax.scipy.special.logit(jnp.array([params[name] for name in STAGE_NAMES]))
    fate = MODEL.course(params).fate.T
    return State(parts, fate, mean, log_scales, rho, logits.reshape(2, 3), params["noise_sd"])


def run_sweeps(item, problem, data, priors):
    """A draw from the prior is a draw from the posterior of the data that it simulates."""
    key, params = item
    observed = problem.simulate(jax.random.fold_in(key, SWEEPS), params)
    values, is_present = observed.swapaxes(1, 3), data.visits.measured
    visits = data.visits._replace(
        values=values,
        measured=is_present & (values > LIMIT),
        censored=is_present & (values <= LIMIT),
    )
    data = data._replace(visits=visits)
    common = [jnp.array([params[n + suffix] for n in MODEL.effects]) for suffix in ("", "_arm_sd")]
    group = jax.lax.fori_loop(
        0,
        SWEEPS,
        lambda i, group: update_group(jax.random.fold_in(key, i), group, data, MODEL, priors),
        GroupState(jax.vmap(convert_to_state)(get_arm_parameters(params)), *common),
    )
    state, arm_visits = jax.tree.map(lambda x: x[0], (group.states, visits))
    arm = Arm(MODEL, priors, arm_visits, *common, data.is_delayed, visits.ranges)
    after = arm.to_params(state, jax.random.uniform(key, PRESENT.T.shape))
    before = {name: values[0] for name, values in get_arm_parameters(params).items()}

    def summarize(params, mean, sd):
        noise = dt.noise.Censored(dt.noise.Normal(params["noise_sd"]), lower=LIMIT)
        terms = noise(params, MODEL(params, DAYS)).log_prob(observed[0])
        fit = (terms * PRESENT[..., None]).sum()
        return {name: params[name] for name in before} | {"fit": fit, "mean": mean, "sd": sd}

    return summarize(before, *common), summarize(after, *group[1:])


def draw_from_prior(rng, prior, count=REPLICATES):
    """With NumPy, since compiling each prior's sampler would take longer than the test."""
    base = prior.base_dist if isinstance(prior, dist.ExpandedDistribution) else prior
    shape = count, *prior.shape()
    if isinstance(base, dist.Beta):
        return rng.beta(base.concentration1, base.concentration0, shape)
    if isinstance(base, dist.Uniform):
        return rng.random(shape)
    normal = float(getattr(base, "loc", 0)) + float(base.scale) * rng.normal(size=shape)
    return {dist.HalfNormal: abs, dist.LogNormal: np.exp}.get(type(base), np.asarray)(normal)


def test_sweeps_move_everything_and_leave_the_joint_distribution_unchanged():
    rng = np.random.default_rng(0)
    volumes = np.where(PRESENT[..., None], np.full((ARM_COUNT, 1, 1, len(DAYS)), 100), np.nan)
    problem = SimilarArms(MODEL, ARM_COUNT).problem(DAYS, volumes, 2**LIMIT)
    data, _, priors = convert_problem(problem)
    archive = rng.normal(0, 0.2, (ARM_COUNT, 8, 7, *PRESENT.T.shape))
    archive[:, :, ~MODEL.per_tumor, 1] = 0
    params = {name: draw_from_prior(rng, prior) for name, prior in problem.priors.items()}
    items = jax.random.split(jax.random.key(0), REPLICATES), params
    data = data._replace(archive=archive)
    before, after = dt.batch_map(run_sweeps, items, problem, data, priors, chunk=50)
    for name in before:
        old, new = (x[name].reshape(REPLICATES, -1) for x in (before, after))
        assert (old != new).mean() > 0.7, name
        old, new = np.split(stats.rankdata(np.vstack([old, new]), axis=0) / REPLICATES - 1, 2)
        for power in (1, 2):
            assert abs(stats.ttest_rel(old**power, new**power).statistic).max() < 4, (name, power)


def assert_posteriors_agree(fit, reference, reference_ess):
    assert fit.converged
    for name, theirs in reference.items():
        ours = fit.draws[name]
        error = ours.std() * (1 / r_hat_and_ess(ours)[1] + 1 / reference_ess(theirs)) ** 0.5
        assert ours.mean() == pytest.approx(theirs.mean(), abs=4 * error), name
        assert stats.iqr(ours) == pytest.approx(stats.iqr(theirs), rel=0.3), name


@pytest.mark.slow
def test_the_papers_posterior_is_that_of_nuts():
    table = simulate_study({"A": Truth(0.09, 20, 10, 0.13)}, seed=1, mice=8).query("Day < 45")
    volumes = table["Volume (mm3)"].replace("<10", "0").to_numpy(float).reshape(8, 2, -1)
    assert (volumes == 0).sum() > 5
    model = ChangepointModel(8, 2, paper=True)
    problem = model.problem(np.unique(table["Day"]), volumes, 10.0)
    fit = changepoint_gibbs(problem)
    reference = dt.nuts(problem, start=fit, chains=2, warmup=200, draws=500, max_draws=500)
    draws = {name: x for name, x in reference.draws.items() if x.ndim == 2}
    assert_posteriors_agree(fit, draws, lambda x: r_hat_and_ess(x)[1])


@pytest.mark.slow
def test_the_posterior_with_unknown_fates_is_that_of_importance_sampling():
    volumes = np.array([[[150, 0], [120, 20]], [[140, 900], [170, 600]]])
    default = ChangepointModel(2, 2).problem([0, 30], volumes, 10.0)
    noise = dt.noise.Censored(dt.noise.Normal(dist.LogNormal(0.3, 0.1)), lower=np.log2(10))
    priors = {"p_regression": dist.Beta(3.0, 1.0), "nadir": dist.Normal(4.0, 1.5)}
    priors |= dict.fromkeys(["log_regression_rate", "log_regrowth_rate"], dist.Normal(-2.5, 0.5))
    problem = dt.Problem(default.model, default.design, default.observed, noise, priors)
    rng = np.random.default_rng(0)
    params = {name: draw_from_prior(rng, p, 300_000) for name, p in problem.priors.items()}
    weights = special.softmax(jax.jit(jax.vmap(problem.log_likelihood))(params))
    ess, indices = 1 / (weights**2).sum(), rng.choice(len(weights), 20_000, p=weights)
    assert ess > 300
    reference = {name: x[indices] for name, x in params.items() if x.ndim == 1}
    assert_posteriors_agree(changepoint_gibbs(problem), reference, lambda _: ess)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"nadir": dist.Uniform(0, 8)}, "prior of nadir is"),
        ({"nadir_sd": dist.Uniform(0, 2)}, "prior of nadir_sd"),
        ({"nadir_z": dist.Normal(0, 2).expand((1, 1))}, "prior of nadir_z"),
        ({"p_regression": dist.Uniform(0.5, 1)}, "prior of p_regression"),
        ({"nadir": 3.0}, "no parameter can be fixed"),
    ],
)
def test_priors_that_the_steps_do_not_support_are_rejected(priors, message):
    noise = dt.noise.Normal(dist.HalfNormal(1.0))
    problem = dt.Problem(ChangepointModel(1), DAYS, np.ones((1, 1, 4)), noise, priors)
    with pytest.raises(dt.InputError, match=message):
        changepoint_gibbs(problem)


def test_known_fates_and_other_noise_are_rejected():
    model, values = ChangepointModel(1), np.ones((1, 1, 4))
    with pytest.raises(dt.InputError, match="no parameter can be fixed"):
        changepoint_gibbs(model.problem(DAYS, values, fates=Fate.GROWS))
    with pytest.raises(dt.InputError, match="noise must be Normal"):
        changepoint_gibbs(dt.Problem(model, DAYS, values, dt.noise.StudentT(dist.HalfNormal(1.0))))


def test_the_fast_normal_tail_is_accurate():
    z = np.append(np.linspace(-60, 10, 701), np.geomspace(10, 1e9))
    np.testing.assert_allclose(
        jax.jit(log_normal_cdf)(z), stats.norm.logcdf(z), rtol=3e-5, atol=1e-6
    )

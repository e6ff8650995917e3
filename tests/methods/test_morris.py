import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from SALib.analyze import morris as peer

import difftumor as dt
from tests.toys import DAYS, Line


class Ishigami(dt.Model):
    parameters = {name: dt.Parameter(dist.Uniform(-3.0, 3.0)) for name in "abc"}

    def __call__(self, params, design):
        a, b, c = (params[name] for name in "abc")
        return jnp.sin(a) * (1 + 0.1 * c**4) + 7 * jnp.sin(b) ** 2


@pytest.mark.parametrize("levels", [2, 4, 6, 10])
def test_effects_match_salib_on_the_same_trajectories(levels):
    found = dt.morris(dt.Problem(Ishigami(), None, 0.0, dt.noise.Normal(1.0)), levels=levels)
    space = {"num_vars": 3, "names": list("abc"), "bounds": [[0, 1]] * 3}
    expected = peer.analyze(
        space, found.points.reshape(-1, 3), found.outputs.ravel(), num_levels=levels, seed=1
    )
    for column in ("mu_star", "mu", "sigma"):
        np.testing.assert_allclose(found.table[column], expected[column], atol=1e-10)
    assert found.table.eval("mu_star_lower <= mu_star + 1e-12 <= mu_star_upper + 2e-12").all()


def test_a_model_without_a_free_parameter_is_refused():
    noise = dt.noise.Normal(dist.HalfNormal(1.0))
    with pytest.raises(dt.InputError, match="none is screened"):
        dt.morris(dt.Problem(Line(), DAYS, DAYS, noise, {"level": 1.0, "slope": 0.5}))


def test_a_linear_effect_is_its_slope_times_the_range():
    priors = {"level": dist.Uniform(1.0, 4.0), "slope": dist.Uniform(0.0, 2.0)}
    table = dt.morris(dt.Problem(Line(), DAYS, DAYS, dt.noise.Normal(1.0), priors)).table
    np.testing.assert_allclose(table[["mu_star", "sigma"]], [[3, 0], [14, 0]], atol=1e-10)

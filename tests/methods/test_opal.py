import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import difftumor as dt

RATE = {"rate": dt.Parameter(dist.Uniform(0.0, 1.0), "1/day")}
CAPACITY = {"capacity": dt.Parameter(dist.Uniform(2.0, 40.0))}


class Exponential(dt.Model):
    parameters = RATE

    def __call__(self, params, days):
        return jnp.exp(params["rate"] * days)


class Idle(Exponential):
    parameters = RATE | CAPACITY


class Logistic(Idle):
    def __call__(self, params, days):
        return 1 / (
            1 / params["capacity"] + (1 - 1 / params["capacity"]) / super().__call__(params, days)
        )


def select(truth, models=(Exponential, Idle, Logistic), **settings):
    stages = [
        dt.Data(days, truth(days), dt.noise.Normal(sd=0.04 * np.asarray(truth(days))))
        for days in (np.arange(1.0, 7), np.array([8.0, 9.0]))
    ]
    return dt.opal([model() for model in models], *stages, **settings)


def saturating(days):
    return Logistic()({"rate": 0.6, "capacity": 10.0}, days)


@pytest.mark.parametrize("criterion", ["plausibility", "aic", "bic"])
def test_the_path_climbs_to_the_generating_model(criterion):
    selection = select(saturating, criterion=criterion)
    assert selection.path == ("Exponential", "Logistic")
    assert selection.selected == "Logistic"
    assert not selection.failures
    table = selection.table.set_index("model")
    assert list(table["category"]) == [1, 2, 2]
    assert table["valid"].isna()["Idle"]
    sums = table.groupby("category")[["plausibility", "aic_weight", "bic_weight"]].sum()
    np.testing.assert_allclose(sums, 1)
    assert selection.fit.estimate["capacity"] == pytest.approx(10, rel=0.03)


def test_it_stops_at_the_first_category_that_passes_unless_exhaustive():
    first, every = (select(lambda days: np.exp(0.2 * days), exhaustive=e) for e in (False, True))
    assert first.selected == every.selected == "Exponential"
    assert list(first.table["log_evidence"].notna()) == [True, False, False]
    assert every.table["valid"].notna().all()
    assert first.table["log_evidence"][0] == every.table["log_evidence"][0]


def test_when_no_model_passes_it_says_so():
    selection = select(saturating, models=(Exponential,))
    assert not selection.validation.valid
    assert "no model passed" in repr(selection)


def test_a_threshold_drops_a_model_whose_added_parameter_does_nothing():
    table = select(saturating, threshold=0.01).table.set_index("model")
    assert list(table["category"].isna()) == [False, True, False]


def test_the_papers_rule_is_the_divergence_over_the_variance():
    validation = select(saturating, rule="kl", models=(Logistic,)).validation
    observed = np.asarray(saturating(np.array([8.0, 9.0])))
    spread = 0.04 * observed
    predicted = dist.Normal(validation.refit.mean(0), validation.refit.std(0))
    divergence = dist.kl_divergence(dist.Normal(observed, spread), predicted)
    assert validation.score == pytest.approx(max(divergence / spread**2))
    assert validation.valid == (validation.score <= 0.7)

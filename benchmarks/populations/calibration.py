"""Simulation-based calibration of `fit_mixed_effects`.

Each data set has 12 mice with 1 to 6 visits, drawn from the prior of a logistic model with two
correlated effects, a shared capacity and an unknown noise SD. A p-value is that of a
Kolmogorov–Smirnov test that the ranks of the true values are uniform. Failed fits are counted in.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import difftumor as dt
from benchmarks.harness import Row


class Logistic(dt.Model):
    parameters = {
        "initial_volume": dt.Parameter(dist.LogNormal(4.5, 0.5), "mm³"),
        "growth_rate": dt.Parameter(dist.LogNormal(-2, 0.4), "1/day"),
        "capacity": dt.Parameter(dist.LogNormal(7.5, 0.5), "mm³"),
    }

    def __call__(self, params, days):
        remaining = jnp.exp(-params["growth_rate"] * days)
        return 1 / (remaining / params["initial_volume"] + (1 - remaining) / params["capacity"])


def run(dataset_count=200):
    days = [5.0 * np.arange(count) for count in (6, 6, 6, 6, 6, 5, 5, 4, 4, 3, 2, 1)]
    effects = dict.fromkeys(["initial_volume", "growth_rate"], dist.HalfNormal(0.4))
    noise = dt.noise.LogNormal(sd=dist.LogNormal(np.log(0.15), 0.3))
    problem = dt.HierarchicalModel(Logistic(), effects).build_problem(days, days, noise)
    result = dt.simulation_based_calibration(problem, dt.fit_mixed_effects, datasets=dataset_count)
    table = result.table.set_index("parameter")
    yield Row("fits that failed", f"{result.unconverged} of {dataset_count}")
    for name in problem.population_names:
        measured = f"{table.coverage[name]:.0%}, p = {table.p_value[name]:.2f}"
        yield Row(f"`{name}`: coverage of 90% intervals", measured, "85 to 95%")
    effects = table.drop(problem.population_names)
    measured = f"{effects.coverage.mean():.1%}, least p = {effects.p_value.min():.3f}"
    yield Row(f"the {len(effects)} effects of the mice", measured, "85 to 95%")

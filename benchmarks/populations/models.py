"""The two growth models of the population benchmarks, and their public data."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import difftumor as dt
from benchmarks.harness import data

NOISE = dt.noise.LogNormal(sd=dist.HalfNormal(0.3))


class Gompertz(dt.Model):
    """Growth from 1 mm³ at day 0."""

    parameters = {
        "alpha": dt.Parameter(dist.LogNormal(-0.5, 1.0), "1/day"),
        "beta": dt.Parameter(dist.LogNormal(-2.5, 1.0), "1/day"),
    }

    def __call__(self, params, days):
        return jnp.exp(-params["alpha"] / params["beta"] * jnp.expm1(-params["beta"] * days))


class Koch(dt.ODE):
    """Exponential, then linear growth, under a drug that is cleared at 4 per day."""

    parameters = {
        "growth_rate": dt.Parameter(dist.LogNormal(-2, 1), "1/day"),
        "linear_rate": dt.Parameter(dist.LogNormal(4, 1.5), "mm³/day"),
        "potency": dt.Parameter(dist.LogNormal(-7, 1.5), "1/(µg day)"),
        "initial_volume": dt.Parameter(dist.LogNormal(4.7, 1), "mm³"),
    }

    def compute_initial_state(self, params):
        return {"drug": 0.0, "volume": params["initial_volume"]}

    def compute_derivatives(self, params, state, t):
        a, b, volume = params["growth_rate"], params["linear_rate"], state["volume"]
        growth = 2 * a * b * volume / (2 * a * volume + b)
        kill = params["potency"] * state["drug"] * volume
        return {"drug": -4 * state["drug"], "volume": growth - kill}

    def compute_observables(self, params, state, design):
        return state["volume"]


def build_breast_problem():
    """66 untreated mice. The two volumes of 0 have no logarithm, and count as missing."""
    table = pd.read_csv(data("growth", "breast_lm2.txt"), sep="\t")
    mice = [rows for _, rows in table.groupby("ID")]
    volumes = [rows["Observation"].replace(0, np.nan) for rows in mice]
    population = dt.HierarchicalModel(Gompertz(), ["alpha", "beta"])
    return population.build_problem([rows["Time"] for rows in mice], volumes, NOISE)


def read_erlotinib():
    """The regimens and volumes of the 32 mice that had erlotinib or no drug."""
    table = pd.read_csv(data("growth", "erlotinib_gefitinib.csv"), sep=";", na_values=".")
    regimens, volumes = [], []
    for _, rows in table[(table["DRUG"] == 1) | (table["DOSE GROUP"] == 0)].groupby("#ID"):
        visits = rows[rows["Y"].notna() & (rows["YTYPE"] == 2)].sort_values("TIME")
        doses = [
            (row.TIME + repeat * row.II, row.DOSE)
            for row in rows[rows["DOSE"] > 0].fillna(0).itertuples()
            for repeat in range(int(row.ADDL) + 1)
        ]
        times, amounts = np.reshape(doses, (-1, 2)).T
        regimens.append(dt.DosingRegimen(visits["TIME"], times, amounts, "drug"))
        volumes.append(visits["Y"].to_numpy())
    return regimens, volumes


def build_erlotinib_problem():
    population = dt.HierarchicalModel(Koch(), list(Koch.parameters), "diagonal")
    return population.build_problem(*read_erlotinib(), NOISE)

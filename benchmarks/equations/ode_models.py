"""ODEs from the literature that are not built in, each with a design and simulated data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import difftumor as dt
from difftumor.core.noise import LogNormal

NOISE_SD = 0.1


def build_parameter(median, log_sd, unit=""):
    return dt.Parameter(dist.LogNormal(np.log(median), log_sd), unit)


class Simeoni(dt.ODE):
    """Xenograft growth, with three transit compartments and a one-compartment drug."""

    parameters = {
        "exponential_rate": build_parameter(0.25, 0.5, "1/day"),
        "linear_rate": build_parameter(0.6, 0.7, "g/day"),
        "transit_rate": build_parameter(0.6, 0.7, "1/day"),
        "potency": build_parameter(0.03, 1.0, "kg/(mg day)"),
        "initial_weight": build_parameter(0.04, 0.7, "g"),
    }

    def compute_initial_state(self, params):
        return {"drug": 0.0, "cycling": params["initial_weight"], "damaged": jnp.zeros(3)}

    def compute_derivatives(self, params, state, t):
        cycling, damaged = state["cycling"], state["damaged"]
        rate, weight = params["exponential_rate"], cycling + damaged.sum()
        growth = rate * cycling / (1 + (rate * weight / params["linear_rate"]) ** 20) ** (1 / 20)
        kill, transit = (
            params["potency"] * state["drug"] * cycling,
            params["transit_rate"] * damaged,
        )
        return {
            "drug": -2 * state["drug"],
            "cycling": growth - kill,
            "damaged": jnp.append(kill, transit[:-1]) - transit,
        }

    def compute_observables(self, params, state, design):
        return state["cycling"] + state["damaged"].sum()


class PredatorPrey(dt.ODE):
    """Lotka–Volterra."""

    parameters = {
        "birth_rate": build_parameter(0.7, 0.5, "1/year"),
        "predation_rate": build_parameter(0.04, 0.7, "1/year"),
        "death_rate": build_parameter(0.7, 0.5, "1/year"),
        "conversion_rate": build_parameter(0.04, 0.7, "1/year"),
        "initial_prey": build_parameter(10, 1.0),
        "initial_predators": build_parameter(10, 1.0),
    }

    def compute_initial_state(self, params):
        return {"prey": params["initial_prey"], "predators": params["initial_predators"]}

    def compute_derivatives(self, params, state, t):
        prey, predators = state["prey"], state["predators"]
        return {
            "prey": (params["birth_rate"] - params["predation_rate"] * predators) * prey,
            "predators": (params["conversion_rate"] * prey - params["death_rate"]) * predators,
        }

    def compute_observables(self, params, state, design):
        return jnp.stack([state["prey"], state["predators"]])


class Kuznetsov(dt.ODE):
    """Effector cells against a tumor, in cells. The cells' counts range over nine decades."""

    parameters = {
        "supply": build_parameter(1.3e4, 0.5, "cells/day"),
        "recruitment_rate": build_parameter(0.1245, 0.5, "1/day"),
        "half_saturation": build_parameter(2.019e7, 0.5, "cells"),
        "inactivation_rate": build_parameter(3.422e-10, 0.5, "1/(cell day)"),
        "death_rate": build_parameter(0.0412, 0.5, "1/day"),
        "growth_rate": build_parameter(0.18, 0.5, "1/day"),
        "capacity": build_parameter(5e8, 0.5, "cells"),
        "kill_rate": build_parameter(1.101e-7, 0.5, "1/(cell day)"),
    }

    def compute_initial_state(self, params):
        return {"effectors": 3.2e5, "tumor": 5e6}

    def compute_derivatives(self, params, state, t):
        effectors, tumor = state["effectors"], state["tumor"]
        recruitment = params["recruitment_rate"] * tumor / (params["half_saturation"] + tumor)
        loss = params["inactivation_rate"] * tumor + params["death_rate"]
        growth = params["growth_rate"] * (1 - tumor / params["capacity"])
        return {
            "effectors": params["supply"] + (recruitment - loss) * effectors,
            "tumor": (growth - params["kill_rate"] * effectors) * tumor,
        }

    def compute_observables(self, params, state, design):
        return state["tumor"]


class Case(NamedTuple):
    model: dt.ODE
    design: Any

    def get_medians(self):
        return {name: np.exp(p.prior.loc) for name, p in self.model.parameters.items()}

    def simulate_problem(self):
        """A Problem with data that are simulated at the prior medians."""
        expected = jax.device_get(self.model(self.get_medians(), self.design))
        observed = expected * np.random.default_rng(0).lognormal(0, NOISE_SD, expected.shape)
        return dt.Problem(self.model, self.design, observed, LogNormal(sd=NOISE_SD))


CASES = {
    "Simeoni": Case(Simeoni(), dt.DosingRegimen(np.arange(3.0, 41, 2), [8, 12, 16], 60, "drug")),
    "Kuznetsov": Case(Kuznetsov(), np.arange(5.0, 101, 5)),
}

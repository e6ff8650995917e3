"""Five PDEs from the literature and three of the library's own, written as a user would."""

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import LogUniform, Uniform

import difftumor as dt


def declare_uniform(**bounds):
    return {name: dt.Parameter(Uniform(*pair)) for name, pair in bounds.items()}


class GoOrGrow(dt.PDE):
    species = ("migrating", "proliferating")
    parameters = declare_uniform(
        diffusivity=(0.01, 1), growth_rate=(0.01, 0.3), switch_rate=(0.01, 1)
    )

    def build_transport_terms(self, params, state, t):
        return {"migrating": dt.Diffusion(params["diffusivity"])}

    def compute_reaction_rates(self, params, state, t):
        migrating, proliferating = state["migrating"], state["proliferating"]
        growth = params["growth_rate"] * proliferating * (1 - migrating - proliferating)
        exchange = params["switch_rate"] * (proliferating - migrating)
        return {"migrating": exchange, "proliferating": growth - exchange}


class GatenbyGawlinski(dt.PDE):
    """Acid-mediated invasion, without dimensions. The acid is stiff."""

    species = ("healthy", "tumor", "acid")
    parameters = declare_uniform(toxicity=(0.5, 12.5), growth_rate=(0.5, 2), clearance=(20, 200))
    parameters |= {"motility": dt.Parameter(LogUniform(4e-5, 4e-3))}

    def build_transport_terms(self, params, state, t):
        tumor = dt.Diffusion(params["motility"] * (1 - state["healthy"]))
        return {"tumor": tumor, "acid": dt.Diffusion(1.0)}

    def compute_reaction_rates(self, params, state, t):
        healthy, tumor, acid = (state[name] for name in self.species)
        return {
            "healthy": healthy * (1 - healthy - params["toxicity"] * acid),
            "tumor": params["growth_rate"] * tumor * (1 - tumor),
            "acid": params["clearance"] * (tumor - acid),
        }


class KellerSegel(dt.PDE):
    """Chemotaxis with logistic growth, which forms spots from a nearly uniform state."""

    species = ("cells", "signal")
    parameters = declare_uniform(diffusivity=(0.1, 0.5), sensitivity=(1, 4), growth_rate=(0.2, 1))

    def build_transport_terms(self, params, state, t):
        taxis = dt.Taxis(params["sensitivity"], signal=state["signal"])
        return {"cells": [dt.Diffusion(params["diffusivity"]), taxis], "signal": dt.Diffusion(1.0)}

    def compute_reaction_rates(self, params, state, t):
        cells, signal = state["cells"], state["signal"]
        return {"cells": params["growth_rate"] * cells * (1 - cells), "signal": cells - signal}


class SherrattChaplain(dt.PDE):
    """An avascular tumor with quiescence and necrosis, whose nutrient follows from the cells."""

    species = ("proliferating", "quiescent", "necrotic")
    parameters = declare_uniform(motility=(0.3, 2), nutrient=(0.6, 1.4), uptake=(0.2, 0.9))

    def build_transport_terms(self, params, state, t):
        proliferating, quiescent = state["proliferating"], state["quiescent"]
        total = abs(proliferating) + abs(quiescent) + 1e-12
        return {
            name: dt.Diffusion(params["motility"] * abs(state[name]) / total, offset=other)
            for name, other in (("proliferating", quiescent), ("quiescent", proliferating))
        }

    def compute_reaction_rates(self, params, state, t):
        proliferating, quiescent, necrotic = (state[name] for name in self.species)
        total = proliferating + quiescent + necrotic
        nutrient = params["nutrient"] * 10 * (1 - params["uptake"] * total) / (10 + proliferating)
        arrest_rate = (1 - jnp.tanh(4 * nutrient - 2)) / 2
        growth = jnp.exp(0.1 * nutrient) * proliferating * (1 - total)
        return {
            "proliferating": growth - arrest_rate * proliferating,
            "quiescent": arrest_rate * (proliferating - quiescent / 2),
            "necrotic": arrest_rate * quiescent / 2,
        }


class DegenerateAllee(dt.PDE):
    """Porous-medium invasion with an Allee threshold, under which a small tumor dies out."""

    species = ("tumor",)
    parameters = declare_uniform(diffusivity=(0.05, 2), growth_rate=(0.05, 1), threshold=(0, 0.4))

    def build_transport_terms(self, params, state, t):
        return {"tumor": dt.Diffusion(params["diffusivity"] * state["tumor"])}

    def compute_reaction_rates(self, params, state, t):
        tumor = state["tumor"]
        return {
            "tumor": params["growth_rate"] * tumor * (1 - tumor) * (tumor - params["threshold"])
        }


class FisherGlioma(dt.PDE):
    """RD01."""

    species = ("tumor",)
    parameters = declare_uniform(diffusivity=(0.05, 0.35), growth_rate=(0.2, 1.6))

    def build_transport_terms(self, params, state, t):
        return {"tumor": dt.Diffusion(params["diffusivity"])}

    def compute_reaction_rates(self, params, state, t):
        return {"tumor": params["growth_rate"] * state["tumor"] * (1 - state["tumor"])}


class PhaseFieldGlioma(FisherGlioma):
    """PF01."""

    parameters = dt.Glioma("PF01").parameters

    def build_transport_terms(self, params, state, t):
        tumor = state["tumor"]
        potential = 2 * params["well_height"] * tumor * (1 - tumor) * (1 - 2 * tumor)
        term = dt.PhaseField(
            params["mobility"], potential, params["interface_scale"], lambda u: (u * (1 - u)) ** 2
        )
        return {"tumor": term}


class StressedGlioma(FisherGlioma):
    """RD04."""

    parameters = dt.Glioma("RD04").parameters

    def compute_auxiliary_fields(self, params, state, design):
        moduli = params["young_modulus"], params["poisson_ratio"]
        stress = dt.solve_elasticity(design, state["tumor"], params["growth_stress"], *moduli)
        return {"stress": stress.von_mises}

    def build_transport_terms(self, params, state, t):
        damping = jnp.exp(-params["mobility_feedback"] * state["stress"])
        return {"tumor": dt.Diffusion(params["diffusivity"] * damping)}

    def compute_reaction_rates(self, params, state, t):
        rate = params["growth_rate"] * jnp.exp(-params["growth_feedback"] * state["stress"])
        return {"tumor": rate * state["tumor"] * (1 - state["tumor"])}


class Invasion(dt.PDE):
    """Haptotaxis."""

    species = ("n", "f", "m")
    parameters = dt.Haptotaxis().parameters

    def build_transport_terms(self, params, state, t):
        cells = [dt.Diffusion(params["dn"]), dt.Taxis(params["gamma"], signal=state["f"])]
        return {"n": cells, "m": dt.Diffusion(params["dm"])}

    def compute_reaction_rates(self, params, state, t):
        n, f, m = (state[name] for name in self.species)
        return {
            "n": params["r"] * n * (1 - n - f),
            "f": -params["eta"] * m * f,
            "m": params["alpha"] * n,
        }


def with_solver(model_class, solver):
    """An instance of a subclass that sets `solver`."""
    return type(model_class.__name__, (model_class,), {"solver": solver})()


def build_brain():
    """An elliptic mask of 41 × 61 voxels, and a tumor off its centre."""
    x, y = np.indices((41, 61))
    return np.hypot(x / 20 - 1, y / 30 - 1) < 1, 1.0 * (np.hypot(x - 15, y - 25) < 6)


def build_cases():
    """Each model with its design."""
    mask, tumor = build_brain()
    x = (np.arange(200) + 0.5) / 100 - 1
    front = 1 / (1 + np.exp((x + 0.5) / 0.02))
    acid_state = {"healthy": 1 - front, "tumor": front}
    cells = np.exp(-(((np.arange(80) + 0.5) / 80) ** 2) / 0.01)
    invasion_state = {"n": cells, "f": 1 - cells / 2, "m": cells / 2}
    noise = np.random.default_rng(0).normal(0, 0.01, (32, 32))
    uniform_state = {"cells": 1 + noise, "signal": 1.0}
    spheroid_state = {"proliferating": 0.01 * np.exp(-0.05 * np.arange(200))}
    return [
        (GoOrGrow(), dt.SpatialDesign(mask, {"proliferating": tumor}, 1.0, [20, 40, 60])),
        (GatenbyGawlinski(), dt.SpatialDesign(np.ones(200), acid_state, 0.01, [2, 5, 10])),
        (KellerSegel(), dt.SpatialDesign(np.ones((32, 32)), uniform_state, 0.3, [5, 10, 15])),
        (FisherGlioma(), dt.SpatialDesign(mask, tumor, 0.25, [2, 4, 5])),
        (PhaseFieldGlioma(), dt.SpatialDesign(mask, tumor, 0.25, [2, 4, 5])),
        (Invasion(), dt.SpatialDesign(np.ones(80), invasion_state, 1 / 80, np.arange(1.0, 11))),
        (SherrattChaplain(), dt.SpatialDesign(np.ones(200), spheroid_state, 0.5, [5, 10, 20])),
        (DegenerateAllee(), dt.SpatialDesign(mask, tumor, 1.0, [10, 30, 60])),
    ]


def sample_parameters(model, count, seed=0):
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(parameter.prior.icdf(jnp.asarray(rng.random(count))))
        for name, parameter in model.parameters.items()
    }

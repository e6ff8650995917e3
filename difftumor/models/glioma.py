"""The 13 glioma models of Lima et al. (2016): one transport law, plus optional mechanics.

∂φ/∂t = ∇·(M m(φ) ∇μ) + kφ(1−φ) for the tumor volume fraction φ, in mm and days.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import Uniform

from difftumor.core.model import Parameter, Params
from difftumor.equations.mechanics import solve_elasticity
from difftumor.equations.pde import PDE
from difftumor.equations.spatial_design import Images
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.equations.terms import Diffusion, PhaseField
from difftumor.errors import InputError
from difftumor.models.cropping import crop_to_reach
from difftumor.models.scenario import Scenario as Scenario

# Name: the ends of the uniform prior, which suit a rat, and the unit. Stresses are in kPa.
_PARAMETERS = {
    "mobility": (0.2, 1.0, "mm²/(kPa·day)"),  # M
    "diffusivity": (0.05, 0.35, "mm²/day"),  # M*
    "crowding": (0.1, 0.55, "kPa"),  # c
    "growth_rate": (0.2, 1.6, "1/day"),  # k
    "well_height": (0.15, 0.35, "kPa"),  # Ē
    "interface_scale": (0.5, 0.7, "mm·√kPa"),  # ε
    "young_modulus": (1.2, 2.8, "kPa"),  # E
    "poisson_ratio": (0.2, 0.49, ""),  # ν
    "growth_stress": (0.001, 0.004, "kPa"),  # λ
    "mobility_feedback": (80.0, 320.0, "1/kPa"),  # γ
    "growth_feedback": (80.0, 320.0, "1/kPa"),  # γ_g
    "tumor_young_modulus": (1.2, 12.0, "kPa"),
    "tumor_poisson_ratio": (0.2, 0.49, ""),
    "radiosensitivity": (0.005, 0.15, "1/Gy"),  # α
    "alpha_beta": (3.0, 15.0, "Gy"),  # α/β
    "drug_kill_rate": (0.0, 1.0, "1/day"),  # just after a standard dose
    "drug_half_life": (0.05, 2.0, "day"),
}
_DIVISORS = ("crowding", "young_modulus", "tumor_young_modulus", "alpha_beta", "drug_half_life")
_POSSIBLE: dict[str, tuple[float, float]] = dict.fromkeys(_DIVISORS, (1e-12, np.inf))
_POSSIBLE |= dict.fromkeys(("poisson_ratio", "tumor_poisson_ratio"), (0.0, 0.4999))
_EXTENSIONS = {
    "stiffening": ("tumor_young_modulus", "tumor_poisson_ratio"),
    "radiotherapy": ("radiosensitivity", "alpha_beta"),
    "chemotherapy": ("drug_kill_rate", "drug_half_life"),
}
_TRANSPORT_PARAMETERS = {
    "RD": ("diffusivity",),
    "MD": ("mobility", "crowding"),
    "PF": ("mobility", "well_height", "interface_scale"),
}
_MECHANICS = ("young_modulus", "poisson_ratio", "growth_stress")
_ON_MOBILITY = (*_MECHANICS, "mobility_feedback")
_ON_GROWTH = (*_MECHANICS, "growth_feedback")
_ON_BOTH = (*_MECHANICS, "mobility_feedback", "growth_feedback")
_COUPLINGS = {
    "RD01": (),
    "RD02": _ON_MOBILITY,
    "RD03": _ON_GROWTH,
    "RD04": _ON_BOTH,
    "MD01": _MECHANICS,
    "MD02": _ON_MOBILITY,
    "MD03": _ON_GROWTH,
    "MD04": _ON_BOTH,
    "PF01": (),
    "PF02": _MECHANICS,
    "PF03": _ON_MOBILITY,
    "PF04": _ON_GROWTH,
    "PF05": _ON_BOTH,
}
GLIOMA_MODELS = tuple(_COUPLINGS)


class Glioma(PDE):
    """One of `GLIOMA_MODELS`. On a `Scenario`, it gives the tumor's size ∫φ on each day.

    The mobility or diffusivity and the growth rate may be images.

    Args:
        code: The model's name, such as "RD01".
        refine: How many times more steps to take than by default.
        stiffening: Whether the tumor has elastic moduli of its own.
        radiotherapy: Whether it responds to a scenario's `fractions`.
        chemotherapy: Whether it responds to a scenario's `drug_doses`.
    """

    species: ClassVar = ("tumor",)
    treated_species: ClassVar = ("tumor",)
    code: str = eqx.field(static=True)
    stiffening: bool = eqx.field(static=True, default=False)
    radiotherapy: bool = eqx.field(static=True, default=False)
    chemotherapy: bool = eqx.field(static=True, default=False)

    def __init__(
        self,
        code: str,
        refine: float = 1.0,
        *,
        stiffening: bool = False,
        radiotherapy: bool = False,
        chemotherapy: bool = False,
        max_steps: int = 8192,
    ) -> None:
        self.code, self.refine, self.max_steps = code.upper(), refine, max_steps
        self.stiffening, self.radiotherapy, self.chemotherapy = (
            stiffening,
            radiotherapy,
            chemotherapy,
        )
        if self.code not in _COUPLINGS:
            raise InputError(
                f"No model is called {self.code}. Choose from {', '.join(_COUPLINGS)}."
            )
        if self.stiffening and not self.mechanical:
            raise InputError(f"{self.code} has no mechanics, so its tumor cannot stiffen.")

    @property
    def name(self) -> str:
        return self.code

    @property
    def mechanical(self) -> bool:
        """Whether the model needs a Scenario with mechanics."""
        return bool(_COUPLINGS[self.code])

    @property
    def parameters(self) -> dict[str, Parameter]:
        names = {*_TRANSPORT_PARAMETERS[self.code[:2]], "growth_rate", *_COUPLINGS[self.code]}
        names.update(*(added for flag, added in _EXTENSIONS.items() if getattr(self, flag)))
        return {
            name: Parameter(Uniform(low, high), unit, _POSSIBLE.get(name, (0.0, np.inf)))
            for name, (low, high, unit) in _PARAMETERS.items()
            if name in names
        }

    @property
    def solver(self) -> SplittingSolver:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Steps that keep the size within about a quarter of a percent."""
        if self.code.startswith("PF"):
            return SplittingSolver(2.0, 1.5)
        return SplittingSolver(1.4 if self.mechanical else 1.1, 1.3)

    def compute_auxiliary_fields(self, params: Params, state: Images, design: Any) -> Images:
        if not self.mechanical:
            return {}
        tissue = params["growth_stress"], params["young_modulus"], params["poisson_ratio"]
        tumor = None
        if self.stiffening:
            tumor = params["tumor_young_modulus"], params["tumor_poisson_ratio"]
        return solve_elasticity(design, state["tumor"], *tissue, inclusion=tumor)._asdict()

    def build_transport_terms(self, params: Params, state: Images, t: Array) -> dict[str, Any]:
        phi, damping = state["tumor"], self._compute_damping(params, state, "mobility_feedback")
        if self.code.startswith("RD"):
            return {"tumor": Diffusion(params["diffusivity"] * damping)}
        mobility, elastic_potential = params["mobility"] * damping, state.get("potential", 0.0)
        if self.code.startswith("MD"):
            crowding = params["crowding"]
            return {"tumor": Diffusion(mobility * crowding, offset=elastic_potential / crowding)}
        potential = 2 * params["well_height"] * phi * (1 - phi) * (1 - 2 * phi) + elastic_potential
        epsilon = params["interface_scale"]
        return {"tumor": PhaseField(mobility, potential, epsilon, lambda u: (u * (1 - u)) ** 2)}

    def compute_reaction_rates(self, params: Params, state: Images, t: Array) -> Images:
        phi, damping = state["tumor"], self._compute_damping(params, state, "growth_feedback")
        return {"tumor": params["growth_rate"] * damping * phi * (1 - phi)}

    def _compute_damping(self, params: Params, state: Images, feedback: str) -> Any:
        is_coupled = feedback in _COUPLINGS[self.code]
        return jnp.exp(-params[feedback] * state["von_mises"]) if is_coupled else 1.0

    def fields(self, params: Params, design: Scenario) -> Float[Array, "days ..."]:
        """The volume fraction on each day, as images."""
        return self.compute_solution(params, design).states["tumor"]

    def solve(self, params: Params, design: Scenario, observe: Callable[[Array], Array]) -> Array:
        """`observe(φ)` on each day, where φ is a field of the scenario's grid."""
        return self.observe_states(
            params, design, lambda state: observe(design.grid.to_field(state["tumor"]))
        )[0]

    def within_reach(self, params: Params, design: Scenario) -> Scenario:
        """A large scenario, cropped to where a coarse solve finds that the tumor can get.

        Call it outside `jit`, with the largest parameters to be used. Should the tumor reach the
        cut after all, the solve gives NaN. Stress is felt everywhere, so mechanics is not cropped.
        """
        return design if self.mechanical else crop_to_reach(self, params, design)

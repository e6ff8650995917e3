"""The mixture model of Lima et al. (2016), eq. 2.9 and 2.11: a tumor that recruits its own vessels.

All is dimensionless. The paper gives no parameter values, so those here are illustrative.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree
from numpyro.distributions import Uniform

from difftumor.core.model import Parameter, Params
from difftumor.equations.exchange import Exchange
from difftumor.equations.pde import PDE
from difftumor.equations.shared_phase_field import SharedPhaseField
from difftumor.equations.solution import Status
from difftumor.equations.solvers.grid import ImageGrid, require_memory
from difftumor.equations.spatial_design import (
    AbstractSpatialDesign,
    Images,
    SpatialDesign,
    convert_rising_times,
)
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.equations.terms import Diffusion
from difftumor.errors import InputError
from difftumor.models.tip_cells import Tips, advance_tips, compute_step_rate

DEFAULTS = {
    "mobility": 0.15,  # M
    "well_height": 0.1,  # Ē
    "interface_scale": 0.15,  # ε
    "proliferation_rate": 2.0,  # λ_T^prol
    "apoptosis_rate": 0.005,  # λ_T^apop and λ_H^apop
    "hypoxia_rate": 2.0,  # λ_PH
    "recovery_rate": 1.0,  # λ_HP
    "necrosis_rate": 1.0,  # λ_HN
    "hypoxia_threshold": 0.22,  # σ_PH
    "recovery_threshold": 0.3,  # σ_HP
    "necrosis_threshold": 0.12,  # σ_HN
    "hypoxic_uptake": 2.0,  # λ_H^cons
    "supply_rate": 10.0,  # α_R
    "nutrient_diffusivity": 1.0,
    "factor_release": 1.0,  # λ_TAF
    "factor_uptake": 1.0,  # α_TAF
    "factor_diffusivity": 1.0,
    "angiogenic_threshold": 0.05,  # φ_TAFc
    "endothelial_growth": 0.5,  # α_P is this times the factor
    "enzyme_release": 1.0,  # λ_prod^MDE
    "enzyme_decay": 0.5,  # λ_decay^MDE
    "enzyme_diffusivity": 0.1,
    "matrix_degradation": 1.0,  # λ_decay^ECM
    "matrix_remodelling": 0.1,  # λ_rem^ECM
    "tip_speed": 1.0,
    "tip_wander": 0.4,
    "tip_spacing": 1.0,
    "sprouting_rate": 0.04,  # per unit of time and of vessel length
    "branching_rate": 0.2,
}
_PRIOR_HALF_WIDTH = 0.25
_DEFAULT_VESSEL_SEED = 0.5  # the median of its prior
_CROWDING_WIDTH = 0.1  # Growth decays to 0 within this distance of a volume fraction of 1.
_STEPS_PER_UPTAKE_TIME = 5.0
_FIELDS_TO_SOLVE = 60


class Species(NamedTuple):
    """Volume fractions. The tumor is held as its three states, so that each stays within it."""

    proliferating: Any
    hypoxic: Any
    necrotic: Any
    nutrient: Any
    angiogenic_factor: Any
    endothelium: Any
    enzyme: Any
    matrix: Any

    @classmethod
    def from_state(cls, state: Images) -> Species:
        return cls._make(state[name] for name in cls._fields)

    @property
    def tumor(self) -> Any:
        return self.proliferating + self.hypoxic + self.necrotic


class Microenvironment(AbstractSpatialDesign):
    """The design of `Mixture`: a closed box of tissue with a tumor and the vessels that feed it.

    Args:
        tumor: The tumor's volume fraction at time 0, as an image; all of it proliferates.
        vessels: The endothelium's, likewise.
        spacing: Cell size, one number or one per axis.
        times: When to report.
        seed: Of the tip cells' random moves, together with the parameter `vessel_seed`.
    """

    start: Species
    key: PRNGKeyArray
    times: Array

    def __init__(
        self,
        tumor: ArrayLike,
        vessels: ArrayLike,
        spacing: float | Sequence[float],
        times: ArrayLike | Sequence[float],
        seed: int = 0,
    ) -> None:
        field_count = _FIELDS_TO_SOLVE + 2 * len(Species._fields) * np.size(times)
        require_memory(np.shape(tumor), field_count)
        if not all(np.min(image) >= 0 and np.max(image) <= 1 for image in (tumor, vessels)):
            raise InputError("The tumor and the vessels are volume fractions, from 0 to 1.")
        self.grid = grid = ImageGrid(np.ones(np.shape(tumor), bool), spacing)
        self.times = convert_rising_times("Times", times)
        zeros, ones = jnp.zeros_like(grid.inside), grid.inside
        cells, endothelium = grid.to_field(tumor), grid.to_field(vessels)
        self.start = Species(cells, zeros, zeros, ones, zeros, endothelium, zeros, ones)
        self.key = jax.random.PRNGKey(seed)

    @classmethod
    def between_vessels(
        cls,
        shape: Sequence[int],
        times: ArrayLike | Sequence[float],
        *,
        spacing: float | Sequence[float] = 0.1,
        radius: float = 0.6,
        seed: int = 0,
    ) -> Microenvironment:
        """A round tumor in the middle of a box that has a vessel along each wall."""
        require_memory(shape, _FIELDS_TO_SOLVE)
        axes = zip(
            np.ogrid[tuple(map(slice, shape))],
            shape,
            np.broadcast_to(spacing, len(shape)),
            strict=True,
        )
        distance = np.sqrt(sum(((i - (n - 1) / 2) * step) ** 2 for i, n, step in axes))
        tumor = np.clip(0.5 + (radius - distance) / (4 * np.max(spacing)), 0, 1)
        vessels = np.pad(np.zeros(np.subtract(shape, 2)), 1, constant_values=1)
        return cls(tumor, vessels, spacing, times, seed)

    def to_spatial_design(self, model: Any) -> SpatialDesign:
        images = jax.tree.map(self.grid.to_image, self.start._asdict())
        return SpatialDesign(self.grid, images, self.grid.spacing, self.times)


class Mixture(PDE):
    """On a `Microenvironment`, it gives the tumor's size ∫φ_T at each time.

    Priors reach a quarter either way from `DEFAULTS`. With tips there is one more parameter,
    `vessel_seed`, uniform from 0 to 1: each value selects independent random moves, so each draw
    of a Problem has its own vessels. A direct call may omit it.

    Args:
        tip_cells: How many can live at once; 0 leaves the continuum alone, without angiogenesis.
            With tips the prediction jumps, so methods that follow gradients refuse it.
        switch_width: Of the smoothed Heaviside functions.
        refine: How many times more steps to take than by default.
        max_steps: Between two report times.
    """

    species: ClassVar = Species._fields
    solver: ClassVar = SplittingSolver(1.0, 1.0)
    tip_cells: int = eqx.field(static=True, default=128)
    switch_width: float = eqx.field(static=True, default=0.02)

    def __init__(
        self,
        tip_cells: int = 128,
        switch_width: float = 0.02,
        refine: float = 1.0,
        *,
        max_steps: int = 100_000,
    ) -> None:
        self.tip_cells, self.switch_width = tip_cells, switch_width
        self.refine, self.max_steps = refine, max_steps

    @property
    def parameters(self) -> dict[str, Parameter]:
        parameters = {
            name: Parameter(
                Uniform((1 - _PRIOR_HALF_WIDTH) * value, (1 + _PRIOR_HALF_WIDTH) * value),
                possible=(0.0, 1.0 if name.endswith("threshold") else np.inf),
            )
            for name, value in DEFAULTS.items()
        }
        if self.tip_cells:
            parameters["vessel_seed"] = Parameter(Uniform(0.0, 1.0))
        return parameters

    @property
    def discontinuous_in(self) -> tuple[str, ...]:
        # Every parameter affects the fields that decide which cell a tip enters.
        return tuple(self.parameters) if self.tip_cells else ()

    @property
    def mechanical(self) -> bool:
        return False

    @property
    def jump_remedy(self) -> str:
        return "Its tip cells move in discrete steps. Leave them out with `Mixture(tip_cells=0)`"

    def compute_auxiliary_fields(self, params: Params, state: Images, design: Any) -> Images:
        """The rates that the solutes control. A split reaction step would bias their levels."""

        def compute_switch(excess: Array) -> Array:
            return (1 + jnp.tanh(excess / self.switch_width)) / 2

        p, nutrient, factor = params, state["nutrient"], state["angiogenic_factor"]
        return {
            "proliferation": p["proliferation_rate"] * nutrient,
            "hypoxia": p["hypoxia_rate"] * compute_switch(p["hypoxia_threshold"] - nutrient),
            "recovery": p["recovery_rate"] * compute_switch(nutrient - p["recovery_threshold"]),
            "necrosis": p["necrosis_rate"] * compute_switch(p["necrosis_threshold"] - nutrient),
            "active_endothelium": state["endothelium"]
            * compute_switch(factor - p["angiogenic_threshold"]),
        }

    def build_transport_terms(self, params: Params, state: Images, t: Array) -> dict[str, Any]:
        """Eq. 2.9. The tumor's mobility is Mφ²(1 − φ)², of which the term supplies φ(1 − φ)."""
        phi = Species.from_state(state).tumor
        potential = 2 * params["well_height"] * phi * (1 - phi) * (1 - 2 * phi)
        tumor_flux = SharedPhaseField(
            params["mobility"],
            potential,
            params["interface_scale"],
            lambda u: u * (1 - u),
            total=phi,
        )
        supply = Exchange(params["supply_rate"] * state["endothelium"], 1.0)
        uptake = Exchange(params["factor_uptake"] * state["active_endothelium"], 0.0)
        decay = Exchange(params["enzyme_decay"], 0.0)
        return {
            **dict.fromkeys(("proliferating", "hypoxic", "necrotic"), tumor_flux),
            "nutrient": [Diffusion(params["nutrient_diffusivity"]), supply],
            "angiogenic_factor": [Diffusion(params["factor_diffusivity"]), uptake],
            "enzyme": [Diffusion(params["enzyme_diffusivity"]), decay],
        }

    def compute_reaction_rates(self, params: Params, state: Images, t: Array) -> Images:
        """The sources of eq. 2.11, except those that are `Exchange` terms."""

        def compute_crowding(fraction: Array) -> Array:
            return jnp.tanh((1 - fraction) / _CROWDING_WIDTH)

        p, species = params, Species.from_state(state)
        proliferating, hypoxic, _, nutrient, factor, endothelium, enzyme, matrix = species
        viable, apoptosis = proliferating + hypoxic, p["apoptosis_rate"]
        hypoxia, recovery, necrosis = state["hypoxia"], state["recovery"], state["necrosis"]

        birth = state["proliferation"] * proliferating * compute_crowding(species.tumor)
        uptake = (
            p["proliferation_rate"] * proliferating + p["hypoxic_uptake"] * hypoxic
        ) * nutrient
        thickening = p["endothelial_growth"] * factor * state["active_endothelium"]
        secretion = p["enzyme_release"] * viable * (1 - enzyme)
        degradation = p["matrix_degradation"] * matrix * enzyme
        return {
            "proliferating": birth + recovery * hypoxic - (hypoxia + apoptosis) * proliferating,
            "hypoxic": hypoxia * proliferating - (recovery + necrosis + apoptosis) * hypoxic,
            "necrotic": necrosis * hypoxic,
            "nutrient": apoptosis * viable * compute_crowding(nutrient) - uptake,
            "angiogenic_factor": p["factor_release"] * hypoxic * (1 - factor),
            "endothelium": thickening * compute_crowding(endothelium),
            "enzyme": secretion - degradation,
            "matrix": p["matrix_remodelling"] * viable * (1 - matrix) - degradation,
        }

    def build_agents(self, params: Params, state: Images, design: Any) -> Tips | None:
        if not self.tip_cells:
            return None
        if not isinstance(design, Microenvironment):
            raise InputError(f"Tip cells need a Microenvironment; got {type(design).__name__}.")
        return Tips.build(design.grid, design.grid.to_field(state["endothelium"]), self.tip_cells)

    def advance_agents(
        self, params: Params, state: Images, agents: Tips, step: Array, design: Any
    ) -> tuple[Images, Tips]:
        grid, seed = design.grid, jnp.asarray(params["vessel_seed"], jnp.float32)
        key = jax.random.fold_in(design.key, jax.lax.bitcast_convert_type(seed, jnp.uint32))
        fields = [grid.to_field(state[n]) for n in ("angiogenic_factor", "matrix", "necrotic")]
        tips = advance_tips(grid, agents, params, fields, step, key)
        is_new_vessel = grid.to_image(tips.owner) > 0
        return {"endothelium": jnp.where(is_new_vessel, 1.0, state["endothelium"])}, tips

    def compute_min_step_rate(self, params: Params, design: Any) -> ArrayLike:
        """Auxiliary fields are constant in a step, so little nutrient may be consumed in one."""
        rate = _STEPS_PER_UPTAKE_TIME * jnp.maximum(
            params["proliferation_rate"], params["hypoxic_uptake"]
        )
        return jnp.maximum(rate, compute_step_rate(design.grid, params)) if self.tip_cells else rate

    def compute_observables(self, params: Params, state: Images, design: Any) -> Float[Array, ""]:
        return design.integrate(Species.from_state(state).tumor)

    def observe_states(
        self, params: Params, design: AbstractSpatialDesign, observe: Callable[[Images], PyTree]
    ) -> tuple[PyTree, Status]:
        return super().observe_states(
            {"vessel_seed": _DEFAULT_VESSEL_SEED, **params}, design, observe
        )

    def history(self, params: Params, design: Microenvironment) -> tuple[Species, dict[str, Array]]:
        """Each species as an image at each time, and the counts of tip cells and their events."""

        def observe(state: dict[str, Any]) -> tuple[Species, dict[str, Array]]:
            tips = state.get("agents") or Tips.build(design.grid, design.start.endothelium, 0)
            counts = {"tip_cells": tips.is_alive.sum(), "sprouts": tips.sprouts}
            counts |= {"branches": tips.branches, "joins": tips.joins}
            return Species.from_state(state), counts

        return self.observe_states(params, design, observe)[0]

"""Partial differential equations that are stated by their terms."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree

from difftumor.core.batching import call_on_best_device
from difftumor.core.model import Model, Params
from difftumor.equations.checked_solver import CheckedSolver
from difftumor.equations.solution import Solution, Status
from difftumor.equations.spatial_design import AbstractSpatialDesign, Images
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.equations.system import System
from difftumor.errors import InputError

# A Fisher front this steep is 1.6 voxels per decay length, and its speed errs by about a tenth.
_MAX_VOXEL_RISE = 0.2


class PDE(Model):
    """∂u/∂t = transport + reaction for each of `species`, on a mask with no-flux boundaries.

    Give `species`, `parameters`, and either or both of `build_transport_terms` and
    `compute_reaction_rates`. A `state` maps each species to an image, which is 0 outside the mask.
    The default `solver` controls its error in time; the error in space is that of the grid.

    Args:
        refine: How many times more steps to take than by default.
        max_steps: Between two observations or jumps.
    """

    if TYPE_CHECKING:  # type checkers would take it for an argument of the constructor
        species: ClassVar[Sequence[str]]
    else:
        species: eqx.AbstractVar[Sequence[str]]
    treated_species: ClassVar[Sequence[str]] = ()
    solver: ClassVar[CheckedSolver | SplittingSolver] = CheckedSolver()
    refine: float = eqx.field(static=True, default=1.0, kw_only=True)
    max_steps: int = eqx.field(static=True, default=8192, kw_only=True)

    @property
    def mechanical(self) -> bool:
        """Whether a command prepares elasticity for this model: if it has auxiliary fields."""
        return type(self).compute_auxiliary_fields is not PDE.compute_auxiliary_fields

    def build_transport_terms(self, params: Params, state: Images, t: Array) -> Mapping[str, Any]:
        """The term, or list of terms, of each species that moves."""
        return {}

    def compute_reaction_rates(self, params: Params, state: Images, t: Array) -> Mapping[str, Any]:
        """The local rate of change of each species that reacts."""
        return {}

    def compute_auxiliary_fields(self, params: Params, state: Images, design: Any) -> Images:
        """Images that follow from the species at once, such as a stress. They join `state`."""
        return {}

    def apply_jump(self, params: Params, state: Images, amount: Array) -> Mapping[str, Any]:
        """The new image of each species that changes at one of the design's `jump_times`."""
        raise InputError(f"The design has jump_times, but {self.name} defines no `apply_jump`.")

    def build_agents(self, params: Params, state: Images, design: Any) -> PyTree[Array]:
        """Discrete state at time 0, as a pytree of floats; observed as `state["agents"]`.

        By default there is none. Agents need `SplittingSolver`.
        """
        return None

    def advance_agents(
        self, params: Params, state: Images, agents: PyTree[Array], step: Array, design: Any
    ) -> tuple[Mapping[str, Any], PyTree[Array]]:
        """After a step of length `step`: the new image of each changed species, and the agents."""
        return {}, agents

    def compute_min_step_rate(self, params: Params, design: Any) -> ArrayLike:
        """The fewest steps per unit of time that agents or auxiliary fields need, if split."""
        return 0.0

    def compute_observables(self, params: Params, state: Images, design: Any) -> PyTree[Array]:
        """What is measured at one time; by default the integral of all species."""
        return design.measure_state({name: state[name] for name in self.species})

    def compute_solution(self, params: Params, design: AbstractSpatialDesign) -> Solution:
        """Each species' image at each observation time, and the status; NaN after a failure."""
        images, status = self.observe_states(params, design, lambda state: state)
        return Solution({name: images[name] for name in self.species}, status)

    def __call__(self, params: Params, design: AbstractSpatialDesign) -> PyTree[Array]:
        return self.observe_states(
            params, design, lambda state: self.compute_observables(params, state, design)
        )[0]

    def compute_status(self, params: Params, design: AbstractSpatialDesign) -> Status:
        return self.observe_states(params, design, lambda _: ())[1]

    def list_warnings(self, params: Params, design: AbstractSpatialDesign) -> tuple[str, ...]:
        return tuple(
            f"the grid is too coarse for the front of {name}, which changes by {rise:.0%} of its "
            "maximum from one voxel to the next. Refit with half the spacing to see the bias"
            for name, rise in call_on_best_device(_measure_rises, self, params, design).items()
            if rise > _MAX_VOXEL_RISE
        )

    def observe_states(
        self, params: Params, design: AbstractSpatialDesign, observe: Callable[[Images], PyTree]
    ) -> tuple[PyTree, Status]:
        """`observe(state)` at each observation time, and the status; NaN after a failure."""
        _validate_arguments(self, params, design)
        system = System.build(self, params, design)
        if not isinstance(self.solver, SplittingSolver) and system.build_agents() is not None:
            raise InputError(f"{self.name} has agents, so its solver must be a SplittingSolver.")

        def observe_fields(t: Array, fields: Array, agents: PyTree) -> PyTree:
            images = system.to_images(t, fields)
            return observe(images if agents is None else images | {"agents": agents})

        values, status = self.solver.solve(system, observe_fields)
        factor = jnp.where(status == Status.successful, 1, jnp.nan)
        return jax.tree.map(lambda leaf: factor * leaf, values), status


def _measure_rises(model: PDE, params: Params, design: AbstractSpatialDesign) -> dict[str, Array]:
    """Each moving species' largest change across a face at the last time, over its maximum."""
    system, states = (
        System.build(model, params, design),
        model.compute_solution(params, design).states,
    )
    medium, times = system.medium, system.spatial.observation_times
    fields = {name: medium.grid.to_field(states[name][times.argmax()]) for name in model.species}
    terms = system.build_terms(times.max(), system.evaluate_images(times.max(), [*fields.values()]))
    return {
        name: abs(jnp.stack(medium.compute_differences(fields[name]))).max()
        / abs(fields[name]).max()
        for name, species_terms in terms.items()
        if species_terms
    }


def _validate_arguments(model: PDE, params: Params, design: Any) -> None:
    species = model.species
    if isinstance(species, str) or not species or len(set(species)) < len(species):
        raise InputError(
            f"{model.name}.species must be a tuple of distinct names; got {species!r}."
        )
    if not isinstance(design, AbstractSpatialDesign):
        raise InputError(
            f"{model.name} needs a SpatialDesign, Scenario or Assay; got {type(design).__name__}."
        )
    if missing := [name for name in model.parameters if name not in params]:
        raise InputError(f"{model.name} needs a value for the parameter {missing[0]}.")

"""A PDE with its parameters and design, discretised in space: what a solver integrates."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, Float, PyTree

from difftumor.core.model import Params
from difftumor.equations.solution import Status
from difftumor.equations.solvers.grid import Field
from difftumor.equations.solvers.loops import mark_varying, scan
from difftumor.equations.solvers.pointwise import is_image, is_pointwise, list_inputs
from difftumor.equations.spatial_design import AbstractSpatialDesign, Images, SpatialDesign
from difftumor.equations.terms import FixedValue, Medium, Term
from difftumor.errors import InputError

type State = Float[Array, "species cells"]
type Terms = dict[str, list[Any]]
type Observe = Callable[[Array, State, PyTree], PyTree]

_MAX_HISTORY_BYTES = 5 * 2**26
_SMALL_HISTORY_BYTES = 2**21


class System(NamedTuple):
    """Methods that take `images` expect all species and the model's auxiliary fields."""

    model: Any
    params: Params
    design: AbstractSpatialDesign
    spatial: SpatialDesign
    medium: Medium
    interval_start: Array
    has_fixed_regions: bool = False
    can_crop: bool = False

    @classmethod
    def build(cls, model: Any, params: Params, design: AbstractSpatialDesign) -> System:
        spatial = design.to_spatial_design(model)
        tissue = None if spatial.tissue is None else spatial.grid.to_field(spatial.tissue)
        zero = jnp.zeros(())
        system = cls(model, dict(params), design, spatial, Medium.build(spatial.grid, tissue), zero)
        grid, images = spatial.grid, system.evaluate_images(zero, system.build_initial_state())
        system.list_checks(terms := system.build_terms(zero, images))

        def evaluate_model(params: Params, images: Images, t: Array) -> tuple:
            methods = model.build_transport_terms, model.compute_reaction_rates
            return tuple(method(params, dict(images), t) for method in methods)

        return system._replace(
            has_fixed_regions=any(map(_list_fixed_regions, terms.values())),
            can_crop=grid.shape != grid.image_shape
            and len(images) == len(model.species)
            and system.build_agents() is None
            and is_pointwise(evaluate_model, grid.image_shape, params, images, zero),
        )

    def is_autonomous(self, images: Images) -> bool:
        """Whether neither the model's terms nor its reactions depend on the time."""
        return not list_inputs(
            lambda x: (self.build_terms(x["t"], images), self.compute_reactions(x["t"], images)),
            {"t": self.interval_start},
        )

    def crop(self) -> System:
        """This system on images of the grid's box, if the model is pointwise."""
        if not self.can_crop:
            return self
        grid = self.medium.grid
        params = jax.tree.map(
            lambda leaf: leaf[grid.window] if is_image(leaf, grid.image_shape) else leaf,
            self.params,
        )
        medium = self.medium._replace(grid=grid.to_box_grid())
        return self._replace(params=params, medium=medium, can_crop=False)

    def build_initial_state(self) -> State:
        images, species = self.spatial.initial_state, self.model.species
        if not isinstance(images, Mapping):
            if len(species) > 1:
                raise InputError(f"initial_state must be a dict, since the species are {species}.")
            images = {species[0]: images}
        return jnp.stack(self.to_fields("initial_state", images))

    def build_agents(self) -> PyTree:
        images = self.to_images(jnp.zeros(()), self.build_initial_state())
        return self.model.build_agents(self.params, images, self.design)

    def to_fields(self, source: str, images: Mapping[str, Any]) -> list[Field]:
        """One field per species, 0 for an omitted one; `source` is named in errors."""
        self.check_species(source, images)
        return [
            self.medium.to_field(f"{name} in {source}", images.get(name, 0.0))
            for name in self.model.species
        ]

    def to_images(
        self, t: Array, fields: State | Sequence[Field], auxiliary: Images | None = None
    ) -> Images:
        """The images of all species, with fixed values in place."""
        grid = self.medium.grid
        images = dict(zip(self.model.species, map(grid.to_image, fields), strict=True))
        if not self.has_fixed_regions:
            return images
        auxiliary = self.compute_auxiliary(images) if auxiliary is None else auxiliary
        for name, terms in self.build_terms(t, images | auxiliary).items():
            for term in _list_fixed_regions(terms):
                region = self.medium.to_field(f"The region of {name}", term.region) > 0
                value = self.medium.to_field(f"The fixed value of {name}", term.value)
                images[name] = jnp.where(grid.to_image(region), grid.to_image(value), images[name])
        return images

    def compute_auxiliary(self, images: Images) -> Images:
        auxiliary = dict(
            self.model.compute_auxiliary_fields(self.params, dict(images), self.design)
        )
        if shared := sorted(auxiliary.keys() & images.keys()):
            raise InputError(f"compute_auxiliary_fields names the species {shared[0]!r}.")
        return auxiliary

    def evaluate_images(self, t: Array, fields: State | Sequence[Field]) -> Images:
        """The images of all species and auxiliary fields."""
        images = self.to_images(t, fields)
        return images | self.compute_auxiliary(images)

    def check_species(self, source: str, values: Any) -> None:
        species = tuple(self.model.species)
        if not isinstance(values, Mapping):
            raise InputError(f"{source} must be a dict with keys among the species {species}.")
        if unknown := [name for name in values if name not in species]:
            raise InputError(
                f"{source} names {unknown[0]!r}, but {self.model.name} has the species {species}."
            )

    def build_terms(self, t: Array, images: Images) -> Terms:
        terms = self.model.build_transport_terms(self.params, dict(images), t)
        self.check_species("build_transport_terms", terms)
        lists = {n: list(x) if isinstance(x, Sequence) else [x] for n, x in terms.items()}
        for name, species_terms in lists.items():
            if not all(isinstance(term, Term | FixedValue) for term in species_terms):
                raise InputError(f"The transport of {name} must be a term, such as Diffusion(D).")
        return lists

    def compute_reactions(self, t: Array, images: Images) -> list[Field]:
        rates = self.model.compute_reaction_rates(self.params, dict(images), t)
        self.check_species("compute_reaction_rates", rates)
        return [
            self.medium.to_field(f"The reaction rate of {name}", rates.get(name, 0.0))
            for name in self.model.species
        ]

    def compute_transport(self, terms: Sequence[Any], image: Array) -> Field:
        """The rate of change of one species by its terms."""
        medium, field = self.medium, self.medium.grid.to_field(image)
        rate = jnp.zeros_like(field)
        for term in terms:
            if isinstance(term, Term):
                rate += term.compute_rate(medium, field)
            elif term.region is None:
                rate += term.compute_boundary_rate(medium, field, terms)
        return rate

    def mask_fixed_regions(self, terms: Sequence[Any], rate: Field) -> Field:
        """Set one species' rate to 0 where its terms fix its value."""
        for term in _list_fixed_regions(terms):
            rate = jnp.where(self.medium.grid.to_field(term.region) > 0, 0.0, rate)
        return rate

    def compute_exposures(self, t: Array) -> dict[str, Array]:
        """The integral up to `t` of the rate at which the design removes each species."""
        return self.design.compute_exposures(self.model, self.params, t, self.interval_start)

    def list_checks(self, terms: Terms) -> list[tuple[Array, Status]]:
        """Whether each coefficient is invalid, with its status; InputError if that is concrete."""
        checks = []
        for name, species_terms in terms.items():
            for term in species_terms:
                for check in term.list_checks(self.medium) if isinstance(term, Term) else ():
                    if not isinstance(check[0], Tracer) and check[0]:
                        raise InputError(f"In the transport of {name}: {Status[check[1]]}")
                    checks.append(check)
        return checks

    def count_saved_steps(self, expected_step_count: int, state_bytes: int) -> int:
        """How many states of each interval reverse mode holds at a time."""
        stop_count = len(self.spatial.observation_times) + len(self.spatial.jump_times)
        count = max(expected_step_count, min(_SMALL_HISTORY_BYTES // state_bytes, 2048))
        return max(3, min(count // stop_count, _MAX_HISTORY_BYTES // state_bytes))

    def run_intervals(
        self,
        integrate: Callable[..., tuple],
        memory: PyTree,
        observe: Observe,
        get_agents: Callable[[PyTree], PyTree] = lambda memory: None,
    ) -> tuple[PyTree, Status]:
        """Integrate from stop to stop (an observation or a jump), and `observe(t, state, agents)`.

        `integrate(system, end, last_jump_time, state, memory, status)` returns its last three
        arguments at `end`. `last_jump_time` is 0 before the first jump.
        """
        model, params, design, spatial = self[:4]
        state, observation_count = self.build_initial_state(), len(spatial.observation_times)
        horizon = spatial.observation_times.max()
        times = jnp.concatenate([spatial.observation_times, spatial.jump_times])
        are_times_valid = jnp.all(jnp.isfinite(times) & (times >= 0))
        status = Status.where(are_times_valid, Status.successful, Status.invalid_times)
        times = jnp.where(times <= horizon, times, jax.lax.stop_gradient(horizon))
        order, cropped = jnp.argsort(times, stable=True), self.crop()

        @jax.checkpoint
        def handle_stop(end: Array, index: Array, state: State, agents: PyTree) -> tuple:
            observation = observe(end, state, agents)
            if len(spatial.jump_times):
                images = self.to_images(end, state)
                amount = spatial.jump_amounts[jnp.maximum(index - observation_count, 0)]
                changed = design.apply_jump(model, params, dict(images), amount)
                self.check_species("apply_jump", changed)
                jumped = jnp.stack(self.to_fields("apply_jump", images | dict(changed)))
                state = jnp.where(index >= observation_count, jumped, state)
            return state, observation

        def run_interval(carry: tuple, stop: tuple[Array, Array]) -> tuple[tuple, None]:
            (start, last_jump_time, *progress, observed), (end, index) = carry, stop
            system = cropped._replace(interval_start=start)
            state, memory, status = integrate(system, end, last_jump_time, *progress)
            status = design.check_state(state, status)
            state, observation = handle_stop(end, index, state, get_agents(memory))
            observed = jax.tree.map(
                lambda rows, row: rows.at[index].set(row, mode="drop"), observed, observation
            )
            last_jump_time = jnp.where(index >= observation_count, end, last_jump_time)
            return mark_varying((end, last_jump_time, state, memory, status, observed)), None

        observed = jax.tree.map(
            lambda row: jnp.zeros((observation_count, *row.shape), row.dtype),
            jax.eval_shape(observe, horizon, state, get_agents(memory)),
        )
        carry = jnp.zeros(()), jnp.zeros(()), state, memory, status, observed
        *_, status, observed = scan(run_interval, carry, (times[order], order))[0]
        return observed, status


def _list_fixed_regions(terms: Sequence[Any]) -> list[FixedValue]:
    return [term for term in terms if isinstance(term, FixedValue) and term.region is not None]

"""The design of a glioma model: a brain, a start, treatment, and the days to report on."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike
from scipy import ndimage

from difftumor.core.model import Params
from difftumor.equations.solution import Status, record_failure
from difftumor.equations.solvers.elasticity import build_body
from difftumor.equations.solvers.grid import Field, ImageGrid, compute_max_norm, require_memory
from difftumor.equations.solvers.strain import ClampedBody
from difftumor.equations.spatial_design import (
    AbstractSpatialDesign,
    Images,
    SpatialDesign,
    convert_rising_times,
)
from difftumor.errors import InputError
from difftumor.models import treatment
from difftumor.models.treatment import Doses, DosesByDay

MAX_RIM_FRACTION = 2e-3  # the volume fraction that may reach the cut of a cropped scenario
_FIELDS_TO_SOLVE, _FIELDS_WITH_MECHANICS = 24, 100


class Scenario(AbstractSpatialDesign):
    """Where the tumor grows, from what, under which treatment, and for how long.

    For a `PDE`, `start` is its first species, and the treatment acts on its `treated_species`.
    All but `domain` and `spacing` may be traced, and gradients reach it.

    Args:
        domain: True where the tumor can be.
        start: The volume fraction at day 0, as an image.
        spacing: Voxel size in mm, one number or one per axis.
        days: When to report, counted from the start. A report comes before that day's treatment.
        mechanics: Whether to prepare for the models with mechanics. True factorises the elasticity
            if the grid is small enough, which pays over many solves; "iterative" never does.
        tissue: An image of how freely cells move, relative to the model's mobility. No cell
            enters or leaves a voxel of 0.
        fractions: The dose in Gy on each day of radiotherapy: a mapping, or arrays `(days, doses)`.
        dose_map: An image of the share of each dose that a voxel receives; by default all of it.
        drug_doses: The dose on each day of chemotherapy, as a multiple of a standard one.
        tight: False keeps the whole of a large image, not the domain's bounding box. Scenarios
            with one image shape then share a compiled program, as small ones always do.
    """

    start: Field
    elasticity: ClampedBody | None
    tissue: Field | None
    fractions: Doses | None
    dose_map: Field | None
    drug_doses: Doses | None
    rim: Field | None  # where `cropped` has cut through the domain
    days: Array

    def __init__(
        self,
        domain: ArrayLike,
        start: ArrayLike,
        spacing: float | Sequence[float],
        days: ArrayLike | Sequence[float],
        *,
        mechanics: bool | Literal["iterative"] = True,
        tissue: ArrayLike | None = None,
        fractions: DosesByDay | None = None,
        dose_map: ArrayLike | None = None,
        drug_doses: DosesByDay | None = None,
        tight: bool = True,
    ) -> None:
        self.days = convert_rising_times("Days", days)
        fields = _FIELDS_WITH_MECHANICS if mechanics else _FIELDS_TO_SOLVE
        self.grid = ImageGrid(domain, spacing, tight)
        require_memory(self.grid.shape, fields + len(self.days))
        self.start = self.grid.to_field(start)
        is_traced = isinstance(start, Tracer) or isinstance(domain, Tracer)
        if not is_traced and np.any(np.not_equal(np.asarray(start), 0) > np.asarray(domain, bool)):
            raise InputError("The start has tumor outside the domain. Join it to the domain.")
        self.tissue = self._convert_factors("tissue", tissue)
        if dose_map is not None and not fractions:
            raise InputError("A dose map needs `fractions`: the dose in Gy on each day.")
        self.fractions = Doses("fractions", fractions) if fractions else None
        self.dose_map = self._convert_factors("dose_map", dose_map)
        self.drug_doses = Doses("drug_doses", drug_doses) if drug_doses else None
        self.rim = None
        self.elasticity = build_body(self.grid, mechanics)

    def to_spatial_design(self, model: Any) -> SpatialDesign:
        treatment.check_responds(model, self.fractions, self.drug_doses)
        jumps = [jnp.zeros((2, 0))]
        if self.fractions:
            jumps.append(jnp.stack([self.fractions.days, self.fractions.amounts]))
        if self.drug_doses:  # A drug dose changes only a rate, so it is a jump of 0 Gy.
            jumps.append(jnp.stack([self.drug_doses.days, jnp.zeros_like(self.drug_doses.days)]))
        jump_times, jump_amounts = jnp.concatenate(jumps, 1)
        return SpatialDesign(
            self.grid,
            {model.species[0]: self.grid.to_image(self.start)},
            self.grid.spacing,
            self.days,
            tissue=None if self.tissue is None else self.grid.to_image(self.tissue),
            jump_times=jump_times,
            jump_amounts=jump_amounts,
        )

    def apply_jump(self, model: Any, params: Params, state: Images, amount: Array) -> Images:
        if not self.fractions:
            return {}
        dose = amount if self.dose_map is None else amount * self.grid.to_image(self.dose_map)
        survival = treatment.compute_survival(params, dose)
        return {name: survival * state[name] for name in model.treated_species}

    def compute_exposures(
        self, model: Any, params: Params, t: Array, interval_start: Array
    ) -> dict[str, Array]:
        if not self.drug_doses:
            return {}
        exposure = treatment.compute_drug_exposure(params, self.drug_doses, t, interval_start)
        return dict.fromkeys(model.treated_species, exposure)

    def check_state(self, state: Array, status: Status) -> Status:
        if self.rim is None:
            return status
        has_reached_cut = compute_max_norm(self.rim * state[0]) > MAX_RIM_FRACTION
        return record_failure(status, has_reached_cut, Status.crop_reached)

    def starting_from(self, start: ArrayLike) -> Scenario:
        """This scenario from another image, which may be traced: gradients reach it."""
        return eqx.tree_at(lambda scenario: scenario.start, self, self.grid.to_field(start))

    def with_elasticity(self, elasticity: Any) -> Scenario:
        """This scenario with the `elasticity` of another on the same domain."""
        return eqx.tree_at(lambda s: s.elasticity, self, elasticity, is_leaf=lambda x: x is None)

    def cropped(self, window: Sequence[slice]) -> Scenario:
        """This scenario in a box, without mechanics. A tumor that reaches the cut gives NaN."""
        to_image = self.grid.to_image
        domain = np.asarray(to_image(self.grid.inside)) > 0
        kept = np.zeros_like(domain)
        kept[*window] = domain[*window]
        images = {name: kept * np.asarray(to_image(f)) for name, f in self._get_fields().items()}
        part = self._replace_domain(kept, self.grid.spacing, images)
        rim = part.grid.to_field(ndimage.binary_dilation(domain & ~kept))
        return eqx.tree_at(lambda s: s.rim, part, rim, is_leaf=lambda leaf: leaf is None)

    def coarsened(self, factors: Sequence[int]) -> Scenario:
        """A rough copy without mechanics, whose voxels are blocks of those of `grid.shape`."""

        def sum_blocks(field: Field) -> np.ndarray:
            image = np.asarray(field).reshape(self.grid.shape)
            for axis, factor in enumerate(factors):
                image = np.add.reduceat(image, range(0, image.shape[axis], factor), axis, float)
            return image

        count = sum_blocks(self.grid.inside)
        means = {n: sum_blocks(f) / np.maximum(count, 1) for n, f in self._get_fields().items()}
        return self._replace_domain(count > 0, np.multiply(self.grid.spacing, factors), means)

    def _replace_domain(self, domain: np.ndarray, spacing: Any, images: dict[str, Any]) -> Scenario:
        courses = {"fractions": self.fractions, "drug_doses": self.drug_doses}
        doses: dict[str, Any] = {n: (c.days, c.amounts) for n, c in courses.items() if c}
        return Scenario(domain, spacing=spacing, days=self.days, mechanics=False, **images, **doses)

    def _get_fields(self) -> dict[str, Field]:
        fields = {"start": self.start, "tissue": self.tissue, "dose_map": self.dose_map}
        return {name: field for name, field in fields.items() if field is not None}

    def _convert_factors(self, name: str, image: ArrayLike | None) -> Field | None:
        if image is None:
            return None
        if not (isinstance(image, Tracer) or (np.isfinite(image).all() and np.min(image) >= 0)):
            raise InputError(f"`{name}` has negative or missing values. Use numbers from 0 up.")
        return self.grid.to_field(image)

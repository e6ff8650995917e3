"""Cells that spread through a box with closed walls, in one dimension or more.

`Haptotaxis` is the three-field invasion model of Xiao, Thomas and Chaplain (2021), and `Fisher` the
usual model of a scratch assay.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpyro.distributions import LogUniform, Uniform

from difftumor.core.model import Parameter, Params
from difftumor.equations.pde import PDE
from difftumor.equations.solvers.grid import Field, Grid, ImageGrid
from difftumor.equations.spatial_design import (
    AbstractSpatialDesign,
    Images,
    SpatialDesign,
    convert_rising_times,
)
from difftumor.equations.splitting_solver import SplittingSolver
from difftumor.equations.terms import Diffusion, Taxis
from difftumor.errors import InputError

type Start = Callable[[np.ndarray], Mapping[str, np.ndarray]]

PAPER_VALUES = {"dn": 0.01, "gamma": 0.05, "r": 5.0, "eta": 10.0, "dm": 0.01, "alpha": 0.1}
_HAPTOTAXIS_RANGES = {
    "dn": (6.9e-5, 0.02),
    "gamma": (0.005, 0.26),
    "r": (3.5, 9.0),
    "eta": (7.0, 18.0),
    "dm": (1e-4, 0.033),
    "alpha": (0.07, 0.18),
}
_NOT_NEGATIVE = 0.0, np.inf


def paper_start(points: np.ndarray) -> dict[str, np.ndarray]:
    """The paper's cluster of cells at the origin, at points shaped (..., axis)."""
    squared = np.sum(points**2, axis=-1)
    cells = np.where(squared <= 0.25**2, np.exp(-squared / 0.01), 0.0)
    return {"n": cells, "f": 1 - cells / 2, "m": cells / 2}


class _BoxGrid(ImageGrid):
    """A grid with every cell inside. Not masking its fields saves a tenth of a solve."""

    def to_field(self, image: ArrayLike) -> Field:
        if np.shape(image) not in ((), self.image_shape):
            raise InputError(f"The image has shape {np.shape(image)}, the box {self.image_shape}.")
        return jnp.broadcast_to(jnp.asarray(image, float), self.image_shape).ravel()


class Assay(AbstractSpatialDesign):
    """The design of an invasion model: a box, what it holds at time 0, and what is measured.

    A model then predicts an array shaped (time, field, point). The defaults are the paper's.

    Args:
        times: When to measure, counted from the start. They may be traced.
        points: Where to measure: positions, or one row of coordinates each.
        fields: Which fields to measure; by default all that `start` gives.
        start: Gives each field's values at points shaped (..., axis). Other species start at 0.
        box: The two ends of each axis; by default 0 and 1.
        cells: The number of finite volumes, for all axes or for each.
    """

    start: dict[str, Field]
    points: Float[Array, "points axes"]
    neighbours: Array
    weights: Array
    times: Array
    fields: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self,
        times: ArrayLike | Sequence[float] = range(11),
        points: ArrayLike | Sequence[float] | None = None,
        fields: Sequence[str] | None = None,
        *,
        start: Start = paper_start,
        box: ArrayLike | Sequence[Sequence[float]] | Sequence[float] = (0.0, 1.0),
        cells: int | Sequence[int] = 80,
    ) -> None:
        self.times = convert_rising_times("Times", times)
        ends = np.asarray(box, float).reshape(-1, 2)
        where = (
            np.linspace(ends[:, 0], ends[:, 1], 80) if points is None else np.asarray(points, float)
        )
        where = where.reshape(len(where), -1)
        low, high = np.broadcast_to(ends, (where.shape[1], 2)).T
        if not (np.all(low < high) and np.all((low <= where) & (where <= high))):
            raise InputError(f"Every point must lie in the box {ends.tolist()}. Widen the box.")
        shape = np.broadcast_to(cells, low.shape)
        if shape.min() < 4:
            raise InputError(f"Use at least 4 cells along each axis, not {cells}.")
        spacing = (high - low) / shape
        self.grid = _BoxGrid(np.ones(shape, bool), spacing.tolist())  # pyright: ignore[reportCallIssue]
        images = start(low + spacing * (np.moveaxis(np.indices(shape.tolist()), 0, -1) + 0.5))
        self.start = {name: self.grid.to_field(image) for name, image in images.items()}
        self.fields = tuple(fields or images)
        self.points = jnp.asarray(where)
        neighbours, weights = _cubic_stencils((where - low) / spacing - 0.5, self.grid)
        self.neighbours, self.weights = jnp.asarray(neighbours), jnp.asarray(weights)

    def to_spatial_design(self, model: Any) -> SpatialDesign:
        for verb, names in (("measures", self.fields), ("starts", self.start)):
            if unknown := [name for name in names if name not in model.species]:
                raise InputError(
                    f"The assay {verb} {unknown[0]!r}, but {model.name} has the species "
                    f"{tuple(model.species)}."
                )
        grid = self.grid
        images = {name: grid.to_image(field) for name, field in self.start.items()}
        return SpatialDesign(grid, images, grid.spacing, self.times)

    def measure_state(self, state: Images) -> Float[Array, "fields points"]:
        return jnp.stack([self.measure(self.grid.to_field(state[name])) for name in self.fields])

    def measure(self, field: Field) -> Float[Array, " points"]:
        """A field's values at the points."""
        # Next to a sharp front, a cubic can dip below zero.
        return jnp.maximum(jnp.sum(field[self.neighbours] * self.weights, axis=0), 0)


def _cubic_stencils(places: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The cells around each place, and their Lagrange weights. Walls act as mirrors."""
    first = np.floor(places).astype(int) - 1
    sizes, neighbours, weights = np.array(grid.image_shape), [], []
    for offsets in map(np.array, itertools.product(range(4), repeat=grid.ndim)):
        index = first + offsets
        index = np.minimum(np.maximum(index, -1 - index), 2 * sizes - 1 - index)
        neighbours.append(index @ grid.strides)
        others = [(offsets + shift) % 4 for shift in (1, 2, 3)]
        weights.append(np.prod([(places - first - k) / (offsets - k) for k in others], (0, 2)))
    return np.array(neighbours), np.array(weights)


class Spreading(PDE):
    """What the invasion models share.

    Args:
        refine: How many times more steps to take than by default.
        max_steps: Between two observations.
    """

    refine: float = eqx.field(static=True, default=1.0)
    max_steps: int = eqx.field(static=True, default=10**6, kw_only=True)

    def fields(self, params: Params, design: Assay) -> Float[Array, "times fields ..."]:
        """All fields at each time, as images in the order of `species`."""
        states = self.compute_solution(params, design).states
        return jnp.stack([states[name] for name in self.species], 1)


class Haptotaxis(Spreading):
    """Cells n, matrix f and enzyme m, all without dimensions.

        n_t = dn ∇²n − γ ∇·(n ∇f) + r n (1 − n − f)
        f_t = −η m f
        m_t = dm ∇²m + α n − β m

    Args:
        decay: Whether the enzyme decays. If not, as in the paper, β is 0 and no parameter.
    """

    species: ClassVar = ("n", "f", "m")
    solver: ClassVar = SplittingSolver(3.0, 20.0)
    decay: bool = eqx.field(static=True, default=False)

    @property
    def parameters(self) -> dict[str, Parameter]:
        ranges = _HAPTOTAXIS_RANGES | ({"beta": (0.0, 1.0)} if self.decay else {})
        return {name: Parameter(Uniform(*ends), "", _NOT_NEGATIVE) for name, ends in ranges.items()}

    def build_transport_terms(self, params: Params, state: Images, t: Array) -> dict[str, Any]:
        cells = [Diffusion(params["dn"]), Taxis(params["gamma"], signal=state["f"])]
        return {"n": cells, "m": Diffusion(params["dm"])}

    def compute_reaction_rates(self, params: Params, state: Images, t: Array) -> Images:
        n, f, m = (state[name] for name in self.species)
        return {
            "n": params["r"] * n * (1 - n - f),
            "f": -params["eta"] * m * f,
            "m": params["alpha"] * n - (params["beta"] * m if self.decay else 0),
        }


class Fisher(Spreading):
    """A density u with u_t = D ∇²u + λ u (1 − u / K). The default priors are in µm and hours."""

    species: ClassVar = ("density",)
    solver: ClassVar = SplittingSolver(4.0, 8.0)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {
            "D": Parameter(Uniform(0.0, 1e4), "µm²/h", _NOT_NEGATIVE),
            "lambda": Parameter(Uniform(0.0, 0.5), "1/h", _NOT_NEGATIVE),
            "K": Parameter(LogUniform(1e-4, 0.1), "1/µm²", (1e-300, np.inf)),
        }

    def build_transport_terms(self, params: Params, state: Images, t: Array) -> dict[str, Any]:
        return {"density": Diffusion(params["D"])}

    def compute_reaction_rates(self, params: Params, state: Images, t: Array) -> Images:
        density = state["density"]
        return {"density": params["lambda"] * density * (1 - density / params["K"])}

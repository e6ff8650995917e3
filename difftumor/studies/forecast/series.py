"""From visits to the arrays that the model takes."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from difftumor.equations.solvers.grid import Field, Grid, bounding_box, radius_of, require_memory
from difftumor.errors import InputError
from difftumor.io.visits import Visits
from difftumor.models.glioma import Scenario
from difftumor.models.image_series import Intervals
from difftumor.studies.forecast.margin import hidden_depths

type Spacing = tuple[float, ...]

_SMALL_IMAGE = 2**13  # voxels; such an image is not cropped
_FIELDS_PER_GRADIENT = 250
_JUMP = 0.6  # of the plateau: an edge above it shows nothing of the front's slope
_FAR = 1e4  # mm, for voxels that no cell can reach


@dataclass(frozen=True)
class Series:
    """Densities or masks, 0 outside the tumor, in a brain.

    Attributes:
        tissue: The relative diffusivity, if it varies.
    """

    days: np.ndarray
    images: np.ndarray
    brain: np.ndarray
    tissue: np.ndarray | None
    spacing: tuple[float, ...]

    @classmethod
    def of(cls, visits: Visits, tissue: np.ndarray | None, threshold: float) -> Series:
        images = np.stack([visits.density(day) for day in visits.days])
        images[images <= threshold] = 0
        brain, spacing = visits.brain.values > 0, visits.brain.spacing
        return cls(np.array(visits.days), images, brain, tissue, spacing)

    def before(self, day: float) -> Series:
        count = int(np.sum(self.days < day))
        return replace(self, days=self.days[:count], images=self.images[:count])

    @cached_property
    def voxel_size(self) -> float:
        return math.prod(self.spacing)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.array([np.count_nonzero(image) for image in self.images]) * self.voxel_size

    @cached_property
    def radii(self) -> np.ndarray:
        """Of the disc or ball of each size."""
        return radius_of(self.sizes, len(self.spacing))

    @cached_property
    def shown(self) -> np.ndarray:
        """The densities in all tumor voxels."""
        return self.images[self.images > 0]

    @cached_property
    def masks(self) -> bool:
        """Whether the images show only where the tumor is."""
        return all(np.ptp(image[image > 0]) < 1e-6 for image in self.images)

    @cached_property
    def graded(self) -> bool:
        """Whether the density falls off towards the visible edge."""
        rims = [image[_rim(image > 0)] for image in self.images]
        return bool(np.median(np.concatenate(rims)) < _JUMP * self.plateau) and not self.masks

    @cached_property
    def plateau(self) -> float:
        """The density of full tumor, roughly."""
        return float(np.quantile(self.shown, 0.95))

    @cached_property
    def edge(self) -> float:
        """The lowest density that the images show."""
        return float(np.quantile(self.shown, 0.01))

    @cached_property
    def grain(self) -> float:
        """The noise of a voxel, from second differences inside the tumor."""
        first, middle, last = self.images[..., :-2], self.images[..., 1:-1], self.images[..., 2:]
        bends = (first - 2 * middle + last)[(first > 0) & (middle > 0) & (last > 0)]
        return max(float(np.median(np.abs(bends))) / 0.675 / 6**0.5 if bends.size else 0, 1e-4)

    def window(self, reach: float) -> tuple[slice, ...]:
        """A box around the tumor and `reach` mm more, in one of a few shapes."""
        if self.brain.size <= _SMALL_IMAGE or np.isinf(reach):
            return tuple(slice(0, n) for n in self.brain.shape)
        seen = self.images.any(0)
        near = bounding_box(seen, np.ceil(reach / np.array(self.spacing)).astype(int))
        window = []
        for part, whole, size in zip(
            near, bounding_box(self.brain | seen), seen.shape, strict=True
        ):
            start, stop = max(part.start, whole.start), min(part.stop, whole.stop)
            length = min((stop - start) | 7, size)  # with the grid's outer layer, a multiple of 8
            start = min(max((start + stop - length) // 2, 0), size - length)
            window.append(slice(start, start + length))
        return tuple(window)

    def intervals(
        self, window: tuple[slice, ...], starts: Any, durations: Any, mechanics: bool
    ) -> Intervals:
        """The design that grows the images numbered `starts`, within `window`."""
        images = self.images[:, *window]
        require_memory(images.shape[1:], _FIELDS_PER_GRADIENT * len(starts), "Use larger voxels.")
        seen, tissue = images.any(0), None
        if self.tissue is not None:
            # Wherever tumor has been seen, its cells can move, whatever the label says.
            slowest = self.tissue[self.tissue > 0].min()
            tissue = np.maximum(self.tissue[window] * self.brain[window], seen * slowest)
        domain = self.brain[window] | seen
        scenario = Scenario(
            domain, 0.0 * seen, self.spacing, [1], mechanics=mechanics, tissue=tissue, tight=False
        )
        freedom, grid = domain * 1.0 if tissue is None else tissue, scenario.grid
        depths = {
            i: hidden_depths(images[i], scenario, self.plateau, self.edge, self.grain)
            if self.graded
            else _signed_distance(images[i] > 0, freedom, grid)
            for i in set(starts)
        }
        return Intervals(
            scenario,
            jnp.stack([grid.to_field(images[i]) for i in starts]),
            jnp.stack([depths[i] for i in starts]),
            jnp.asarray(durations, float),
            jnp.asarray(self.edge, float),
            jnp.asarray(self.grain, float),
        )


def _signed_distance(tumor: np.ndarray, freedom: np.ndarray, grid: Grid) -> Field:
    inward = _distance(~tumor & (freedom > 0), freedom, grid.spacing)
    return grid.to_field(inward - _distance(tumor, freedom, grid.spacing))


def _rim(region: np.ndarray, neighbours: np.ndarray | None = None) -> np.ndarray:
    return np.greater(
        region, np.asarray(ndimage.binary_erosion(region, neighbours, border_value=1))
    )


def _distance(region: np.ndarray, freedom: np.ndarray, spacing: Spacing) -> np.ndarray:
    """From a region's edge along the easiest path; a front's width goes with √diffusivity."""
    from skimage.graph import MCP_Geometric  # slow to import

    if not region.any():
        return np.full(region.shape, _FAR)
    rim = _rim(region, np.ones((3,) * region.ndim))
    costs = np.divide(1, np.sqrt(freedom), np.full(region.shape, np.inf), where=freedom > 0)
    costs[region] = np.where(rim, 0, np.inf)[region]
    found, _ = MCP_Geometric(costs, sampling=spacing).find_costs(np.argwhere(rim))
    return np.minimum(found, _FAR) * ~region


def background_level(visits: Visits, until: float) -> float:
    """The density up to which voxels are background: 0, unless the images have no clear edge.

    Such images, with noise or a simulation's far tail outside the tumor, are mostly near 0.
    """
    images = [visits.density(day) for day in visits.days if day < until]
    shown = np.concatenate([image[image > 0] for image in images])
    peak = max(float(ndimage.uniform_filter(image, 2).max()) for image in images)
    if not shown.size or np.median(shown) > peak / 8:
        return 0.0
    noise = np.median(shown) / 0.675  # the median of a half-normal
    return float(f"{max(5 * noise, peak / 20):.2g}")


def require_tumor(series: Series, name: str) -> None:
    """Refuse a visit that the model would have to grow a tumor from, and that shows none."""
    if empty := series.days[series.sizes == 0].tolist():
        raise InputError(
            f"{name}: the image of day {empty[0]:g} shows no tumor, so none can grow from it. "
            "Remove that visit."
        )

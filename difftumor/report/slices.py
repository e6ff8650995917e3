"""Images and outlines in one plane, with axes in mm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

_MARGIN = 2  # voxels around the region


@dataclass(frozen=True)
class Plane:
    """A window on 2-D images, or on one slice of 3-D images."""

    index: tuple[slice | int, ...]
    x: np.ndarray
    y: np.ndarray
    axis_names: tuple[str, ...]

    @classmethod
    def through(
        cls, target: np.ndarray, region: np.ndarray, spacing: Sequence[float], axis: int = 2
    ) -> Plane:
        """The slice across `axis` that holds most of `target`, cropped to `region`."""
        index: list[slice | int] = [
            slice(max(int(at.min()) - _MARGIN, 0), min(int(at.max()) + 1 + _MARGIN, size))
            for at, size in zip(region.nonzero(), region.shape, strict=True)
        ]
        shown = [0, 1] if region.ndim == 2 else [other for other in range(3) if other != axis]
        if region.ndim == 3:
            index[axis] = int(target.sum(tuple(shown)).argmax())
        x, y = (np.arange(region.shape[a])[index[a]] * spacing[a] for a in shown)
        return cls(tuple(index), x, y, tuple("xyz"[a] for a in shown))

    def show(self, axes: Axes, image: np.ndarray, **style: Any) -> Any:
        """Draw an image; `style` goes to `imshow`."""
        ends = [
            (at[0] - (at[1] - at[0]) / 2, at[-1] + (at[1] - at[0]) / 2) for at in (self.x, self.y)
        ]
        extent = (*ends[0], *ends[1])
        axes.set(xlabel=f"{self.axis_names[0]} (mm)", ylabel=f"{self.axis_names[1]} (mm)")
        style = {"cmap": "Greys", "interpolation": "none", **style}
        return axes.imshow(image[self.index].T, origin="lower", extent=extent, **style)

    def outline(
        self, axes: Axes, image: np.ndarray, label: str, color: str, linestyle: str = "-"
    ) -> None:
        """Draw the line where a mask ends, or where an image passes one half."""
        values = np.asarray(image[self.index].T, float)
        if values.min() < 0.5 < values.max():
            axes.contour(
                self.x, self.y, values, [0.5], colors=color, linestyles=linestyle, linewidths=1.4
            )
        axes.plot([], [], color=color, linestyle=linestyle, label=label)

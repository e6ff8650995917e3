"""TumorGrowthToolkit's example problem on the MNI152 atlas, and plain Euler solvers for it."""

from typing import NamedTuple

import nibabel as nib
import numpy as np
from scipy import ndimage

from difftumor.models.glioma import Scenario

PARAMS = {"diffusivity": 1.0, "growth_rate": 0.1}
DAYS = 100.0
TOOLKIT_VOLUME = 37_720.846  # mm³ after 300 Euler steps at 2 mm


class Brain(NamedTuple):
    tissue: np.ndarray
    start: np.ndarray
    spacing: float

    def scenario(self, days=(DAYS,)):
        domain = (self.tissue > 0) | (self.start > 0)
        return Scenario(domain, self.start, self.spacing, days, tissue=self.tissue, mechanics=False)

    def within(self, grid):
        """The part in a grid's box, with an empty layer around it."""
        window = tuple(slice(*ends) for ends in grid.box)
        return Brain(np.pad(self.tissue[window], 1), np.pad(self.start[window], 1), self.spacing)

    def faces(self):
        """Per axis, D over h² on the face to the next voxel."""
        pairs = [(self.tissue, np.roll(self.tissue, -1, axis)) for axis in range(3)]
        scale = PARAMS["diffusivity"] / self.spacing**2
        return [scale * np.where((a > 0) & (b > 0), (a + b) / 2, 0) for a, b in pairs]


def atlas(data, spacing):
    labels = np.asarray(nib.load(data / "atlas" / "mni152_tissue_labels.nii.gz").dataobj)
    white, grey = ((labels == label).astype(float) for label in (3, 2))
    if spacing != 1:
        white, grey = (ndimage.zoom(share, 1 / spacing, order=1) for share in (white, grey))
    tissue = np.where(white + grey >= 0.1, white + grey / 10, 0)
    axes = np.ogrid[tuple(map(slice, tissue.shape))]
    squared = sum((at * spacing - mm) ** 2 for at, mm in zip(axes, (72, 168, 78), strict=True))
    start = 250 * (20 * np.pi) ** -1.5 * np.exp(-squared / 20)
    return Brain(tissue, np.where(start > 0.1, start, 0), spacing)


def numpy_euler(brain, steps, days=DAYS):
    """The tumor's volume after explicit Euler steps."""
    u, step = brain.start.copy(), days / steps
    sides = [[(slice(None),) * a + (part,) for part in np.s_[:-1, 1:]] for a in range(3)]
    faces = [step * face[low] for face, (low, _) in zip(brain.faces(), sides, strict=True)]
    for _ in range(steps):
        change = step * PARAMS["growth_rate"] * u * (1 - u)
        for face, (low, high) in zip(faces, sides, strict=True):
            flux = face * (u[high] - u[low])
            change[low] += flux
            change[high] -= flux
        u += change
    return u.sum() * brain.spacing**3

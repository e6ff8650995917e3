"""A simulated rat, whose tumor follows the phase-field model PF01."""

from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.io.images import read_image
from difftumor.models.glioma import Glioma, Scenario
from difftumor.studies.opal.analysis import OpalDetails, run_opal
from difftumor.studies.result import Result

DAYS = (10, 12, 14, 15, 16, 18, 20)
SPACING = 0.25
_TRUTH = {"mobility": 0.7, "well_height": 0.25, "interface_scale": 0.6, "growth_rate": 1.2}
_NOISE = 0.02


def simulated_rat(seed: int = 0) -> tuple[np.ndarray, dict[float, np.ndarray]]:
    """A brain mask, and a tumor mask for each of `DAYS`."""
    x, y = np.meshgrid(np.arange(-20, 21) * SPACING, np.arange(-30, 31) * SPACING, indexing="ij")
    brain = (x / 4.8) ** 2 + (y / 7) ** 2 < 1
    start = ((x - 0.8) / 1.5) ** 2 + ((y - 2) / 2) ** 2 < 1
    scenario = Scenario(brain, start, SPACING, [day - DAYS[0] for day in DAYS[1:]], mechanics=False)
    fields = np.asarray(Glioma(code="PF01").fields(_TRUTH, scenario))
    errors = np.random.default_rng(seed).normal(1, _NOISE, len(fields))
    # A mask of the densest voxels, as many as make the model's area.
    counts = (fields.sum((1, 2)) * errors).astype(int)
    masks = [f >= np.sort(f, None)[-count] for f, count in zip(fields, counts, strict=True)]
    return brain, dict(zip(DAYS, [start, *masks], strict=True))


def write_example(folder: Path, seed: int) -> str:
    brain, tumors = simulated_rat(seed)
    grid = read_image(brain, spacing=SPACING)
    grid.like_input(brain).to_filename(folder / "brain.nii.gz")
    names = {day: f"day{day}.nii.gz" for day in tumors}
    for day, tumor in tumors.items():
        grid.like_input(tumor).to_filename(folder / names[day])
    pd.DataFrame(names.items(), columns=["day", "image"]).to_csv(folder / "visits.csv", index=False)
    return "difftumor opal visits.csv --brain brain.nii.gz"


def demo(folder: Path, seed: int) -> Result[OpalDetails]:
    return run_opal(folder / "visits.csv", folder / "brain.nii.gz", seed=seed)

"""A simulated slice of a patient's brain, with white and grey matter."""

from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.io.images import read_image
from difftumor.io.tissue import relative_diffusivity
from difftumor.studies.forecast.analysis import ForecastDetails, run_forecast
from difftumor.studies.forecast.synthetic import grown_densities, imaged
from difftumor.studies.phantom import brain_labels
from difftumor.studies.result import Result

TRUTH = {"diffusivity": 0.6, "growth_rate": 0.04}
DAYS = (90, 120, 150, 180)
SPACING = 2.0


def write_example(folder: Path, seed: int) -> str:
    labels = read_image(brain_labels(SPACING, 2), spacing=SPACING)
    densities = grown_densities(relative_diffusivity(labels), SPACING, (44, 100), TRUTH, DAYS)
    names = {day: f"day{day}.nii.gz" for day in DAYS}
    images = dict(zip(names.values(), imaged(densities, np.random.default_rng(seed)), strict=True))
    images |= {"brain.nii.gz": labels.values > 0, "tissue.nii.gz": labels.values.astype(np.uint8)}
    for name, values in images.items():
        labels.like_input(values).to_filename(folder / name)
    pd.DataFrame(names.items(), columns=["day", "image"]).to_csv(folder / "visits.csv", index=False)
    return "difftumor forecast visits.csv --brain brain.nii.gz --tissue tissue.nii.gz --day 210"


def demo(folder: Path, seed: int) -> Result[ForecastDetails]:
    visits, brain, tissue = (folder / n for n in ("visits.csv", "brain.nii.gz", "tissue.nii.gz"))
    return run_forecast(visits, brain, tissue=tissue, day=210, seed=seed)

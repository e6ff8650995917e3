"""Diffusivity and growth rate from three simulated 3-D visits.

A tumor grows from a seed in the MNI152 brain on 1 mm voxels. It is averaged to 2 mm, given Gaussian
noise of 0.02 and cut off at a detection limit of 0.05; full tumor is 0.8. `difftumor forecast` runs
on three visits with an empty compilation cache, and forecasts a fourth. Brackets are 90% intervals.
"""

import nibabel as nib
import numpy as np
import pandas as pd

from benchmarks.harness import SCRATCH, Row, data, time_command
from difftumor.io.images import read_image
from difftumor.io.tissue import relative_diffusivity
from difftumor.studies.forecast.synthetic import grown_densities, imaged

SEED_MM = 52, 126, 96
# Whether tissue matters, D, k, the days, the noise and the detection limit.
CASES = {
    "white and grey matter": (True, 0.6, 0.04, (90, 120, 150, 180), 0.02, 0.05),
    "uniform brain": (False, 0.3, 0.04, (100, 130, 160, 190), 0.02, 0.05),
    "white and grey matter, noise 0.01, limit 0.025": (
        True,
        0.6,
        0.04,
        (90, 120, 150, 180),
        0.01,
        0.025,
    ),
    "uniform brain, noise 0.04, limit 0.15": (False, 0.3, 0.04, (100, 130, 160, 190), 0.04, 0.15),
}


def write_visits(folder, labels, images, days):
    folder.mkdir(parents=True, exist_ok=True)
    names = [f"day{day}.nii.gz" for day in days]
    files = dict(zip(names, images, strict=True))
    for name, values in (
        files | {"brain.nii": labels.values > 0, "tissue.nii": labels.values}
    ).items():
        labels.like_input(values).to_filename(folder / name)
    pd.DataFrame({"day": days, "image": names}).to_csv(folder / "visits.csv", index=False)


def coarse_labels():
    fine = np.asarray(nib.load(data("atlas", "mni152_tissue_labels.nii.gz")).dataobj)
    return read_image(fine[40:200:2, 20:220:2, :150:2], spacing=2)


def run():
    labels = coarse_labels()
    for number, (case, (by_tissue, *rates, days, noise, limit)) in enumerate(CASES.items()):
        truth = dict(zip(("diffusivity", "growth_rate"), rates, strict=True))
        tissue = relative_diffusivity(labels) if by_tissue else (labels.values > 0) * 1.0
        densities = grown_densities(tissue, 2.0, SEED_MM, truth, days)
        folder = SCRATCH / f"recovery-{number}"
        images = imaged(densities, np.random.default_rng(number), noise, limit)
        write_visits(folder, labels, images, days)
        cost = time_command(
            *("forecast", folder / "visits.csv", "--brain", folder / "brain.nii"),
            *(("--tissue", folder / "tissue.nii") if by_tissue else ()),
            *("--day", days[-1], "--out", folder / "out"),
        )
        found = pd.read_csv(folder / "out" / "parameters.csv", index_col="parameter")
        for name, value in truth.items():
            errors = found.loc[name, ["estimate", "lower", "upper"]] / value - 1
            text = "{:+.1%} [{:+.1%}, {:+.1%}]".format(*errors)
            yield Row(f"{case}: error of the {name.replace('_', ' ')}", text, "within 5%")
        size = pd.read_csv(folder / "out" / "forecasts.csv").iloc[0]
        yield Row(f"{case}: next volume, Dice", f"{size.error:+.1%}, {size.dice:.3f}")
        yield Row(f"{case}: time", f"{cost} ({cost.cpu_seconds:.0f} CPU s)", "2 minutes")

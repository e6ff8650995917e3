"""Simulated inputs for each feature, at its usual size or a multiple.

Each writer fills the current folder and returns the command's arguments. The seed draws the true
parameters as well as the noise, so that no two runs are alike.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.io.folders import write_table
from difftumor.io.images import read_image
from difftumor.models.invasion import PAPER_VALUES, Assay, Haptotaxis
from difftumor.studies.forecast.synthetic import grown_densities, imaged
from difftumor.studies.glioblastoma.example import simulate_tables, write_case
from difftumor.studies.invasion.example import with_noise
from difftumor.studies.radiotherapy.example import simulate_cohort
from difftumor.studies.xenograft.simulation import simulate_study


def visits(brain, images, spacing):
    grid = read_image(brain, spacing=spacing)
    for name, values in {"brain": brain, **images}.items():
        grid.like_input(values).to_filename(f"{name}.nii.gz")
    table = pd.DataFrame({"day": list(images), "image": [f"{day}.nii.gz" for day in images]})
    table.to_csv("visits.csv", index=False)
    return "visits.csv --brain brain.nii.gz"


def opal(scale, rng):
    """The same voxels in a larger brain, so that the steps stay the same."""
    width, length = np.sqrt(scale) * np.array([4.8, 7.0])
    x, y = np.meshgrid(*(np.arange(-half, half, 0.25) for half in (width, length)), indexing="ij")
    brain, distance = np.hypot(x / width, y / length) < 1, np.hypot(x - rng.uniform(-1, 1), y / 1.2)
    radii = {day: 1.5 + 0.2 * (day - 10) + rng.normal(0, 0.02) for day in range(10, 21, 2)}
    images = {day: distance < radius for day, radius in radii.items()}
    return f"opal {visits(brain, images, 0.25)} --models RD01,MD01 --exhaustive"


def forecast(scale, rng):
    """As many tumors, side by side."""
    truth = {"diffusivity": rng.uniform(0.4, 0.5), "growth_rate": rng.uniform(0.04, 0.05)}
    days = 60, 85, 110
    one = grown_densities(np.ones((31, 31, 31)), 2.0, rng.uniform(29, 33, 3), truth, days)
    images = imaged(np.tile(one, (1, scale, 1, 1)), rng)
    inputs = visits(np.ones(images.shape[1:]), dict(zip(days, images, strict=True)), 2)
    return f"forecast {inputs} --day 135"


def simulate(scale, rng):
    Path("run.toml").write_text(
        f'model = "RD01"\n[time]\nend = 120\n[parameters]\ngrowth_rate = 0.05\n'
        f"diffusivity = {rng.uniform(0.25, 0.3)}\n[domain]\nshape = [{60 * scale}, 70, 60]\n"
        "spacing = 2\n[start]\nradius = 5\n"
    )
    return "simulate run.toml"


def xenograft(scale, rng):
    write_table(simulate_study(seed=rng.integers(10**6), mice=6 * scale), Path("volumes.csv"))
    return "xenograft volumes.csv"


def radiotherapy(scale, rng):
    tables = simulate_cohort(50 * scale + rng.integers(-3, 4), rng.integers(10**6))
    for name, table in zip(("volumes.csv", "doses.csv"), tables, strict=True):
        write_table(table, Path(name))
    return "radiotherapy backtest volumes.csv --doses doses.csv"


def invasion(scale, rng):
    truth = {name: value * rng.uniform(0.85, 1.15) for name, value in PAPER_VALUES.items()}
    assay = Assay(points=np.linspace(0, 1, 80 * scale), cells=240)
    values = np.hstack(list(np.asarray(Haptotaxis(refine=2)(truth, assay)))).T
    index = pd.MultiIndex.from_product([assay.times, np.ravel(assay.points)], names=["time", "x"])
    table = pd.DataFrame(values, index, list(assay.fields)).reset_index()
    write_table(with_noise(table, 0.05, rng.integers(10**6)), Path("profiles.csv"))
    return "invasion profiles.csv"


def extent(scale, rng):
    for number in range(2 * scale):
        write_case(Path("cases", f"case{number}"), rng.integers(10**6))
    return "glioblastoma extent cases"


def regress(scale, rng):
    tables = simulate_tables(rng.integers(10**6), 120 * scale + rng.integers(-3, 4))
    for name, table in zip(("features.csv", "survival.csv"), tables, strict=True):
        write_table(table, Path(name))
    return "glioblastoma regress features.csv --join survival.csv"


# Each feature's writer, and what is multiplied.
WORKLOADS = {
    "opal": (opal, "voxels"),
    "forecast": (forecast, "voxels"),
    "simulate": (simulate, "voxels"),
    "xenograft": (xenograft, "mice"),
    "radiotherapy backtest": (radiotherapy, "patients"),
    "invasion": (invasion, "positions"),
    "glioblastoma extent": (extent, "cases"),
    "glioblastoma regress": (regress, "patients"),
}

"""Configurations for a treated glioma in a simulated brain, and for a vascular tumor."""

from pathlib import Path

import numpy as np

from difftumor.io.images import read_image
from difftumor.studies.phantom import brain_labels
from difftumor.studies.result import Result
from difftumor.studies.simulate.analysis import run_simulate
from difftumor.studies.simulate.common import Simulation

_SPACING = 2.0
_CENTRE = (44, 104, 66)
_WEEKDAYS = [100 + 7 * week + day for week in range(6) for day in range(5)]

GLIOMA = f"""\
# A glioma in a simulated brain, with six weeks of radiotherapy and then a cycle of chemotherapy.
model = "RD01"

[time]
end = 240  # days
reports = 20

[parameters]
diffusivity = 0.3  # mm²/day, in white matter
growth_rate = 0.045  # 1/day
radiosensitivity = 0.04  # 1/Gy
alpha_beta = 10  # Gy
drug_kill_rate = 0.3  # 1/day, just after a dose of 1
drug_half_life = 0.3  # days

[domain]
tissue = "tissue.nii.gz"  # 1 cerebrospinal fluid, 2 grey matter, 3 white matter

[start]
centre = {list(_CENTRE)}  # mm
radius = 5  # mm

[radiotherapy]
days = {_WEEKDAYS}
dose = 2  # Gy
dose_map = "dose.nii.gz"
full_dose = 60  # the value in the map where each fraction gives all of `dose`

[chemotherapy]
days = [170, 171, 172, 173, 174]
dose = 1
"""

VASCULAR = """\
# A tumor that outgrows its nutrient and recruits vessels from the walls. All is dimensionless.
model = "mixture"

[time]
end = 32
reports = 16

[parameters]
proliferation_rate = 2.0
tip_speed = 1.0

[domain]
shape = [128, 128]
spacing = 0.1

[start]
radius = 0.6
"""


def write_example(folder: Path, seed: int) -> str:
    labels = brain_labels(_SPACING, 3)
    grid = read_image(labels, spacing=_SPACING)
    distance = np.linalg.norm(
        np.moveaxis(np.indices(labels.shape), 0, -1) * _SPACING - _CENTRE, axis=-1
    )
    dose = 60 * np.clip((42 - distance) / 12, 0, 1)
    grid.like_input(labels).to_filename(folder / "tissue.nii.gz")
    grid.like_input(dose.astype(np.float32)).to_filename(folder / "dose.nii.gz")
    (folder / "glioma.toml").write_text(GLIOMA, "utf-8")
    (folder / "vascular.toml").write_text(VASCULAR, "utf-8")
    return "difftumor simulate glioma.toml\ndifftumor simulate vascular.toml"


def demo(folder: Path, seed: int) -> Result[Simulation]:
    return run_simulate(folder / "glioma.toml", seed=seed)

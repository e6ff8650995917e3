"""Simulated cases and tables, and the chain of steps on them."""

from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage

from difftumor.imaging.regions import ED, ET, NET
from difftumor.report.page import Page
from difftumor.studies.result import Result

SHAPE = (64, 76, 60)
VOXEL_MM = 2.0
# Each modality's signal in white matter, grey matter, fluid, edema, enhancing tumor and necrosis.
_SIGNALS = {
    "t1": (420, 340, 160, 330, 320, 240),
    "t1ce": (420, 350, 160, 340, 680, 240),
    "t2": (300, 390, 800, 620, 560, 760),
    "flair": (300, 350, 120, 560, 500, 470),
}


def simulate_case(seed: int = 0) -> dict[str, np.ndarray]:
    """Four modalities and the true mask of a ring-enhancing tumor, in voxels of `VOXEL_MM`."""
    rng = np.random.default_rng(seed)

    def ripple(voxels: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.standard_normal(SHAPE), voxels, mode="wrap")
        return field / field.std()

    def radius(centre: tuple[float, ...], axes: tuple[float, ...]) -> np.ndarray:
        return np.linalg.norm((mm - centre) / axes, axis=-1)

    mm = (np.moveaxis(np.indices(SHAPE), 0, -1) - np.subtract(SHAPE, 1) / 2) * VOXEL_MM
    depth = radius((0, 0, 0), (58, 70, 54))
    brain, tissue = depth < 1, (depth + 0.06 * ripple(1.5) > 0.8).astype(int)
    for side in (-1, 1):
        tissue[radius((7 * side, -4, 4), (4, 20, 7)) < 1] = 2
    centre = (float(rng.choice([-28, 28])), rng.uniform(-18, 18), rng.uniform(-8, 8))
    reach = radius(centre, tuple(rng.uniform(11, 15, 3))) + 0.08 * ripple(2.5)
    mask = np.select([reach < 0.65, reach < 1, reach + 0.15 * ripple(3) < 1.55], [NET, ET, ED])
    for index, label in enumerate((ED, ET, NET), 3):
        tissue[mask == label] = index
    case: dict[str, np.ndarray] = {"seg": (mask * brain).astype(np.uint8)}
    for name, signals in _SIGNALS.items():
        clean = ndimage.gaussian_filter(np.array(signals, float)[tissue], 0.5)
        noisy = clean * (1 + 0.04 * ripple(3)) + rng.normal(0, 20, SHAPE)
        case[name] = (np.maximum(noisy, 1) * brain).astype(np.int16)
    return case


def write_case(folder: Path, seed: int = 0) -> None:
    """A simulated case, with file names as in BraTS."""
    folder.mkdir(parents=True)
    for name, values in simulate_case(seed).items():
        image = nib.Nifti1Image(values, np.diag([VOXEL_MM] * 3 + [1]))
        image.header.set_xyzt_units("mm")
        image.to_filename(folder / f"{folder.name}_{name}.nii.gz")


def simulate_tables(seed: int = 0, patients: int = 120) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Features, and survival that shortens with age and with the texture factor."""
    rng = np.random.default_rng(seed)
    names = [f"patient{number:03}" for number in range(1, patients + 1)]
    size, texture, shape, brightness = rng.standard_normal((4, patients))

    def measure(factor: np.ndarray) -> np.ndarray:
        return 0.85 * factor + 0.5 * rng.standard_normal(patients)

    features = {"ID": names}
    features |= {
        f"VOLUME_{r}": v * np.exp(0.4 * measure(size)) for r, v in (("ED", 6e4), ("ET", 3e4))
    }
    lobes = 100 * rng.dirichlet([0.8] * 4, patients).T
    lobe_names = ("Frontal", "Temporal", "Parietal", "Occipital")
    features |= {f"SPATIAL_{name}": share for name, share in zip(lobe_names, lobes, strict=True)}
    for modality in ("T1", "T1Gd", "T2", "FLAIR"):
        features[f"HISTO_ED_{modality}_Bin1"] = np.exp(0.4 * measure(0.9 * brightness + 0.4 * size))
        features[f"GLCM_ET_{modality}_contrast"] = 20 + 4 * measure(texture)
    features |= {f"SOLIDITY_{region}": 0.5 + 0.1 * measure(shape) for region in ("ED", "ET", "NET")}
    age = rng.normal(60, 12, patients).round()
    days = 420 * np.exp(-0.03 * (age - 60) - 0.45 * texture + rng.normal(0, 0.55, patients))
    followed = rng.uniform(200, 2000, patients)
    survival = {"patient": names, "age": age, "survival_days": np.ceil(np.minimum(days, followed))}
    return pd.DataFrame(features), pd.DataFrame(survival | {"event": 1 * (days <= followed)})


def write_example(folder: Path, seed: int) -> str:
    """Write two cases, a feature table and a survival table; return a command for them."""
    for number in (1, 2):
        write_case(folder / "cases" / f"case{number}", 2 * seed + number)
    for name, table in zip(("features", "survival"), simulate_tables(seed), strict=True):
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.7g")
    return "difftumor glioblastoma segment cases/case1"


def demo(folder: Path, seed: int) -> Result:
    """Every step but `features`, which needs an extra, as one result."""
    from difftumor.studies import glioblastoma as steps

    first = steps.run_glioblastoma_segment(folder / "cases" / "case1", seed=seed)
    table, survival = folder / "features.csv", folder / "survival.csv"
    results: list[Result] = [
        first,
        steps.run_glioblastoma_extent({"case1": {"mask": first.details}}, seed=seed),
        steps.run_glioblastoma_associate(table, seed=seed),
        steps.run_glioblastoma_regress(table, join=survival, seed=seed),
    ]

    def page() -> Page:
        pages = [result.page() for result in results]
        sections = [
            section._replace(title=f"{own.title}: {section.title.lower()}")
            for own in pages
            for section in own.sections
        ]
        return Page("Glioblastoma", sections, " ".join(own.methods for own in pages))

    lists = {
        name: [item for result in results for item in getattr(result, name)]
        for name in ("answer", "inputs", "failures", "cautions")
    }
    tables = {name: table for result in results for name, table in result.tables.items()}
    seconds = sum(result.seconds for result in results)
    return replace(
        results[-1], tables=tables, page=page, files=first.files, seconds=seconds, **lists
    )

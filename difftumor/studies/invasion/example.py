"""Simulated profiles of the paper's reference problem."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from difftumor.models.invasion import PAPER_VALUES, Assay, Haptotaxis
from difftumor.studies.invasion.analysis import run_invasion
from difftumor.studies.invasion.tables import InvasionDetails
from difftumor.studies.result import Result

_CV = 0.05


def simulated_profiles(
    params: Mapping[str, float] = PAPER_VALUES, cells: int = 240
) -> pd.DataFrame:
    """All three fields without noise, from a finer grid than a fit begins with."""
    assay = Assay(cells=cells)
    values = np.asarray(Haptotaxis(refine=2)(params, assay))
    axes = np.asarray(assay.times), np.ravel(assay.points)
    index = pd.MultiIndex.from_product(axes, names=["time", "x"])
    return pd.DataFrame(np.hstack(list(values)).T, index, list(assay.fields)).reset_index()


def with_noise(profiles: pd.DataFrame, cv: float, seed: int) -> pd.DataFrame:
    """The paper's noise: gamma, with each value as its mean."""
    means = profiles.filter(["n", "f", "m"]).clip(lower=1e-12)
    noisy = profiles.copy()
    noisy[means.columns] = np.random.default_rng(seed).gamma(cv**-2, means * cv**2)
    return noisy


def write_example(folder: Path, seed: int) -> str:
    table = with_noise(simulated_profiles(), _CV, seed)
    table.to_csv(folder / "profiles.csv", index=False, float_format="%.6g")
    return "difftumor invasion profiles.csv"


def demo(folder: Path, seed: int) -> Result[InvasionDetails]:
    return run_invasion(folder / "profiles.csv", seed=seed)

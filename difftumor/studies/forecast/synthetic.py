"""Simulated visits, grown on a finer grid than they are imaged on."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np

from difftumor.core.model import Params
from difftumor.models.glioma import Glioma, Scenario

CAPACITY = 0.8


def grown_densities(
    tissue: np.ndarray,
    spacing: float,
    centre: Sequence[float],
    params: Params,
    days: Sequence[float],
) -> np.ndarray:
    """A tumor from a small seed at `centre` (mm), grown on voxels of half the size and averaged."""
    fine = np.kron(tissue, np.ones((2,) * tissue.ndim))
    places = [(at - 0.5) * spacing / 2 for at in np.ogrid[tuple(map(slice, fine.shape))]]
    squared = sum((at - mm) ** 2 for at, mm in zip(places, centre, strict=True))
    seed = 0.5 * np.exp(-squared / (5 * spacing**2))
    start = np.where((fine > 0) & (seed > 0.01), seed, 0)
    scenario = Scenario(fine > 0, start, spacing / 2, days, tissue=fine, mechanics=False)
    model = Glioma("RD01", refine=2)
    fields = eqx.filter_jit(Glioma.fields)(model, params, model.within_reach(params, scenario))
    blocks = np.reshape(fields, (len(days), *(n for size in tissue.shape for n in (size, 2))))
    return CAPACITY * np.asarray(blocks).mean(tuple(range(2, blocks.ndim, 2)))


def imaged(
    densities: np.ndarray, rng: np.random.Generator, noise: float = 0.02, limit: float = 0.05
) -> np.ndarray:
    """With noise, and 0 below the detection limit."""
    noisy = densities + noise * rng.standard_normal(densities.shape) * (densities > 0.01)
    return np.where(noisy > limit, np.minimum(noisy, 1), 0).astype(np.float32)

"""Radiomic features as the IBSI defines them (Zwanenburg et al., 2020), through pictologics.

Texture matrices are 3-D and merged over directions. A feature's name ends in its IBSI code.
"""

import importlib
import importlib.util
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from difftumor.errors import InputError
from difftumor.imaging.regions import box, region_masks, resampled

MIN_VOXELS = 8
_TEXTURES = ("glcm", "glrlm", "glszm", "ngtdm")
_BANDS = tuple(map("".join, itertools.product("LH", repeat=3)))
_WAVELET = "coif1"
_WAVELET_REACH = 6  # voxels
_COARSE_BINS = 10


@dataclass(frozen=True)
class FeatureSettings:
    """How images are prepared.

    Attributes:
        voxel_size: The side of the cubes to resample to, in mm; 0 keeps the stored voxels.
        bins: Grey levels of equal width between a region's lowest and highest value.
        normalize: Whether to turn each modality into z-scores over the brain.
    """

    voxel_size: float = 1.0
    bins: int = 32
    normalize: bool = True

    def __post_init__(self) -> None:
        if not (self.voxel_size == 0 or 0.4 <= self.voxel_size <= 10):
            raise InputError(f"The voxel size must be 0, or 0.4 to 10 mm; not {self.voxel_size}.")
        if not 2 <= self.bins <= 256:
            raise InputError(f"The number of bins must be from 2 to 256, not {self.bins}.")


def library_is_installed() -> bool:
    return importlib.util.find_spec("pictologics") is not None


def require_library() -> None:
    if not library_is_installed():
        raise InputError(
            "Radiomic features need the pictologics package. In difftumor's folder, run: "
            "pip install '.[radiomics]'"
        )


@contextmanager
def _one_thread() -> Iterator[None]:
    """Cases run side by side, and kernels for one thread compile sooner."""
    threads = _library().get_num_threads()
    _library().set_num_threads(1)
    try:
        yield
    finally:
        _library().set_num_threads(threads)


@_one_thread()
def compile_kernels(shape: bool) -> None:
    """Fill Numba's disk cache for the shape features, or for all others, from a ball of noise.

    After installation this takes a minute in all, so two processes should share it.
    """
    ball = np.linalg.norm(np.indices((64,) * 3) - 31.5, axis=0) < 30
    if shape:
        _morphology(ball, np.ones(3))
        _wavelet_features(ball.astype(float), {"ball": ball}, "")
    else:
        _intensity_families(np.random.default_rng(0).random(ball.shape), ball, 32)


@_one_thread()
def extract_features(
    scans: Mapping[str, np.ndarray],
    signal: Mapping[str, np.ndarray],
    labels: np.ndarray,
    spacing: Sequence[float],
    settings: FeatureSettings,
) -> dict[str, float]:
    """Every feature of each region with at least `MIN_VOXELS` voxels, in each modality.

    `signal` marks the voxels that each modality covers; only those are measured.
    """
    if not labels.any():
        return {}
    sides = np.full(3, settings.voxel_size) if settings.voxel_size else np.asarray(spacing)
    scale = sides / spacing
    window = box(labels > 0, np.ceil(_WAVELET_REACH * scale).astype(int).tolist())
    masks = region_masks(resampled(labels[window], scale))
    found = {}
    for region, mask in masks.items():
        if mask.sum() >= MIN_VOXELS:
            found |= _named(f"MORPHOLOGY_{region}", _morphology(mask, sides))
    for modality, scan in scans.items():
        values = scan[window].astype(float, order="C")
        if settings.normalize:
            brain = scan[signal[modality]].astype(float)
            values = (values - brain.mean()) / (brain.std() or 1.0)
        values, covered = resampled(values, scale), resampled(signal[modality][window], scale)
        inside = {r: m & covered for r, m in masks.items() if (m & covered).sum() >= MIN_VOXELS}
        for region, mask in inside.items():
            for family, own in _intensity_families(values, mask, settings.bins).items():
                found |= _named(f"{family}_{region}_{modality}", own)
        found |= _wavelet_features(values, inside, modality)
    return found


def _library() -> Any:
    # At import it would compile every kernel that it has, which takes minutes.
    os.environ.setdefault("PICTOLOGICS_DISABLE_WARMUP", "1")
    return importlib.import_module("pictologics")


def _morphology(mask: np.ndarray, sides: np.ndarray) -> dict[str, float]:
    library, cropped = _library(), np.pad(mask[box(mask)], 1).astype(np.uint8, order="C")
    image = library.Image(cropped, tuple(map(float, sides)), (0.0, 0.0, 0.0))
    return library.features.calculate_morphology_features(image)


def _intensity_families(
    values: np.ndarray, mask: np.ndarray, bins: int
) -> dict[str, dict[str, float]]:
    library, inside = _library(), values[mask]
    levels = np.zeros(mask[box(mask)].shape, np.int32)
    levels[mask[box(mask)]] = binned = _binned(inside, bins)
    texture = library.features.calculate_all_texture_features(
        levels, (levels > 0).astype(np.uint8), bins, families=_TEXTURES
    )
    shares = np.bincount(_binned(inside, _COARSE_BINS), minlength=_COARSE_BINS + 1) / len(inside)
    names = library.features.FEATURE_NAMES
    return {
        "INTENSITY": library.features.calculate_intensity_features(inside),
        "HISTO": {f"Bin{level}": 100 * shares[level] for level in range(1, _COARSE_BINS + 1)},
        "HISTOGRAM": library.features.calculate_intensity_histogram_features(binned, bins),
        **{t.upper(): {name: texture.get(name, np.nan) for name in names[t]} for t in _TEXTURES},
    }


def _binned(values: np.ndarray, bins: int) -> np.ndarray:
    """The IBSI's fixed bin number."""
    share = (values - values.min()) / (np.ptp(values) or 1.0)
    return np.minimum(bins * share, bins - 1).astype(np.int32) + 1


def _wavelet_features(
    values: np.ndarray, masks: Mapping[str, np.ndarray], modality: str
) -> dict[str, float]:
    library, found = _library(), {}
    for band in _BANDS if masks else ():
        response = library.filters.wavelet_transform(values, _WAVELET, 1, band, "mirror")
        for region, mask in masks.items():
            own = library.features.calculate_intensity_features(response[mask].astype(float))
            found |= _named(f"WAVELET_{region}_{modality}_{band}", own)
    return found


def _named(prefix: str, features: Mapping[str, float]) -> dict[str, float]:
    return {
        f"{prefix}_{name}": float(value) if np.isfinite(value) else np.nan
        for name, value in features.items()
    }

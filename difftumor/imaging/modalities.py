"""Detection of MRI modalities that were given under each other's names."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import ndimage, stats

from difftumor.imaging.regions import compute_z_scores

# The sign of the correlation over a brain. Pairs of T1 and FLAIR have no consistent sign.
_CORRELATION_SIGNS = {("T1", "T1Gd"): 1, ("T1", "T2"): -1, ("T1Gd", "T2"): -1, ("T2", "FLAIR"): 1}
_MIN_SAMPLE_COUNT = 1000
_MIN_SCORE_GAIN, _CERTAIN_SCORE_GAIN = 0.25, 0.6
_MIN_ENHANCEMENT_RATIO, _CERTAIN_ENHANCEMENT_RATIO = 1.3, 1.8
_MIN_ENHANCEMENT_Z = 3.0  # Gaussian noise gives 2.5


class Swap(NamedTuple):
    """The apparent modality of each misnamed image, and whether the evidence is conclusive."""

    apparent_modalities: dict[str, str]
    is_certain: bool


def find_duplicate(scans: Mapping[str, np.ndarray], brain: np.ndarray) -> tuple[str, str] | None:
    """Return the names of two `scans` that are equal up to a linear rescaling."""
    samples = {name: scan[brain][::7] for name, scan in scans.items()}
    varying = [name for name, sample in samples.items() if sample.size and np.ptp(sample)]
    for first, second in itertools.combinations(varying, 2):
        if np.corrcoef(samples[first], samples[second])[0, 1] > 0.9999:
            return first, second
    return None


def detect_swap(scans: Mapping[str, np.ndarray], brain: np.ndarray) -> Swap | None:
    """Compare the contrast of two or more co-registered `scans` with their modality names."""
    stride = (slice(None, None, max(round((np.count_nonzero(brain) / 1e5) ** (1 / 3)), 1)),) * 3
    interior = np.asarray(ndimage.binary_erosion(brain[stride], iterations=2), bool)
    if len(scans) < 2 or np.count_nonzero(interior) < _MIN_SAMPLE_COUNT:
        return None
    stacked = np.stack([scan[stride] for scan in scans.values()])
    z_scores = compute_z_scores(stacked, interior)[:, interior]
    return _detect_weighting_swap(list(scans), z_scores) or _detect_contrast_swap(
        dict(zip(scans, z_scores, strict=True))
    )


def _detect_weighting_swap(names: list[str], z_scores: np.ndarray) -> Swap | None:
    """Find the swap of two `names` that best fits the correlations and the signal of fluid."""
    correlations = np.corrcoef(stats.rankdata(z_scores, axis=1))
    # Fluid is darkest in FLAIR and bright in T2; what is darkest in T2 is not bright in FLAIR.
    darkest = z_scores <= np.quantile(z_scores, 0.01, axis=1, keepdims=True)
    fluid_scores = np.array([np.quantile(z_scores[:, mask], 0.8, axis=1) for mask in darkest])

    def compute_score(order: list[str]) -> float:
        score = sum(
            sign * correlations[order.index(first), order.index(second)]
            for (first, second), sign in _CORRELATION_SIGNS.items()
            if first in order and second in order
        )
        if "T2" in order and "FLAIR" in order:
            score += fluid_scores[order.index("FLAIR"), order.index("T2")].clip(-4, 4) / 6
        return float(score)

    swaps = [{first: second, second: first} for first, second in itertools.combinations(names, 2)]
    scores = [compute_score([swap.get(name, name) for name in names]) for swap in swaps]
    gain = max(scores) - compute_score(names)
    if not gain >= _MIN_SCORE_GAIN:
        return None
    return Swap(swaps[np.argmax(scores)], gain >= _CERTAIN_SCORE_GAIN)


def _detect_contrast_swap(z_scores: Mapping[str, np.ndarray]) -> Swap | None:
    """Vessels and enhancing tumor are bright in T1Gd alone; blood is bright in T1 too."""
    if "T1" not in z_scores or "T1Gd" not in z_scores:
        return None
    t1_excess, t1gd_excess = (
        np.quantile(z_scores[first] - 2 * z_scores[second].clip(0), 0.997)
        for first, second in (("T1", "T1Gd"), ("T1Gd", "T1"))
    )
    if t1_excess < max(_MIN_ENHANCEMENT_Z, _MIN_ENHANCEMENT_RATIO * t1gd_excess):
        return None
    is_certain = bool(t1_excess > _CERTAIN_ENHANCEMENT_RATIO * t1gd_excess)
    return Swap({"T1": "T1Gd", "T1Gd": "T1"}, is_certain)

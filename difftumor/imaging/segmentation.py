"""Glioma sub-regions from four co-registered, skull-stripped MRI modalities, without training.

Intensities are z-scores within the patient's own brain, so scanner units do not matter. After
`segment` has rotated a tilted head, the first axis of every array runs between left and right.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage, special
from skimage import filters, measure, morphology
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from difftumor.imaging.regions import ED, ET, NET, box, compute_z_scores, resampled
from difftumor.imaging.symmetry import find_upright_rotation, rotate_image

T1, T1GD, T2, FLAIR = range(4)

_SAMPLE = 3000  # voxels that a mixture or k-means is fitted to
_ROUNDS = 2  # with more, the tumor's mixture learns the cortex beside it
_REACH_MM = 12
_MIN_FOCUS_SHARE = 0.25  # of the strongest focus
_CLUSTERS = 6
_MIN_ENHANCEMENT = 0.75
_MIN_ENHANCING_MM3 = 50
_CORE_CLOSING_MM = 8
_FOCAL_CONTRAST_Z = 1.5
_MIN_SECOND_FOCUS_MM3 = 2000  # smaller bright spots are common outside tumors
_MIN_ASYMMETRY_Z = 0.8
_MIN_SYMMETRIC_LESION_Z = 1.2  # cortex is about 1 in T2 and FLAIR
_CORTEX_DEPTH_MM = 10
_MIN_CAVITY_MM3 = 500


def segment(
    scans: Sequence[np.ndarray],
    brain: np.ndarray,
    spacing: Sequence[float],
    method: str = "mixture",
    seed: int = 0,
) -> tuple[np.ndarray, list[str]]:
    """Return labels 1 (NET), 2 (ED) and 4 (ET) on the grid of the scans, and warnings.

    Args:
        scans: T1, T1 with contrast, T2 and FLAIR.
        brain: The voxels in which all four have a signal.
    """
    window, scale = box(brain), 1 / np.asarray(spacing)
    inside = resampled(brain[window], scale)
    fine = np.stack([resampled(scan[window].astype(np.float32), scale) for scan in scans])
    scores, fine_shape = compute_z_scores(fine, inside), inside.shape
    if (rotation := find_upright_rotation(inside)) is not None:
        scores = np.stack([rotate_image(score, rotation) for score in scores])
        inside = rotate_image(inside, rotation)
    labels = np.zeros(brain.shape, np.uint8)
    # k-means outlines the brightest tissue even in a healthy brain, so it needs this test too.
    tumor, messages = _detect_lesions(scores, inside, seed)
    if tumor.any() and method != "mixture":
        tumor = METHODS[method](scores, inside, np.random.default_rng(seed))
    if (cavity := _find_cavity(scores, tumor)).any():
        tumor &= ~cavity
        messages.append(
            f"{cavity.sum() / 1000:.1f} mL inside the lesion has the signal of cerebrospinal "
            "fluid, as a resection cavity, a cyst or a ventricle has. It is not counted as tumor."
        )
    if not tumor.any():
        return labels, [
            "No lesion stands out from healthy tissue in T2 and FLAIR, so the mask is empty. "
            "This does not exclude a small or faint tumor."
        ]
    divided = _sub_regions(scores, tumor)
    if not (divided == ET).any():
        messages.append(
            "Nothing enhances, so no core was found: the whole lesion is labelled edema."
        )
    if rotation is not None:
        divided = rotate_image(divided, rotation.T, fine_shape)
    labels[window] = resampled(divided, 1 / scale, brain[window].shape)
    return labels, messages


def _detect_lesions(
    scores: np.ndarray, brain: np.ndarray, seed: int
) -> tuple[np.ndarray, list[str]]:
    """Return the default method's lesions, and warnings.

    Bright cortex or a large lesion can outweigh a small one, so a second pass seeds only where
    the contrast is high, away from what the first pass has kept.
    """
    outline = _by_mixtures(scores, brain, np.random.default_rng(seed))
    tumor, messages = _select_lesions(scores, brain, outline)
    scores = scores * ~tumor  # else the known tumor hides a focus at its mirror position
    outline = _by_mixtures(scores, brain, np.random.default_rng(seed), tumor)
    foci, focus_messages = _select_lesions(scores, brain, outline & ~tumor)
    if not tumor.any():
        return foci, focus_messages
    if foci.any() and not focus_messages:
        components = np.asarray(measure.label(foci, connectivity=1))
        tumor |= foci & (np.bincount(components.ravel()) >= _MIN_SECOND_FOCUS_MM3)[components]
    return tumor, messages


def _select_lesions(
    scores: np.ndarray, brain: np.ndarray, outline: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Keep the components of `outline` that differ from healthy tissue; return warnings.

    A lesion is brighter than its mirror image, or else both brighter and deeper than cortex.
    """
    if not outline.any():
        return outline, []
    components = np.asarray(measure.label(outline, connectivity=1))
    coarse, inside = scores[:, ::2, ::2, ::2], brain[::2, ::2, ::2]
    coarse_components = components[::2, ::2, ::2]
    brightness = np.minimum((coarse[T2] + coarse[FLAIR]) / 2, coarse[FLAIR] + 1)
    smoothed = _smooth(brightness, inside, 2)
    asymmetry = smoothed - _mirrored(smoothed, inside)
    healthy = inside & _mirrored(inside, inside) & (coarse_components == 0)
    for plane, mask in zip(asymmetry, healthy, strict=True):  # remove a left-right bias field
        plane -= np.median(plane[mask]) if mask.any() else 0
    depth = 2 * np.asarray(ndimage.distance_transform_edt(np.pad(inside, 1)))[1:-1, 1:-1, 1:-1]
    asymmetric, symmetric = [], []
    for index in np.unique(coarse_components[coarse_components > 0]):
        voxels = coarse_components == index
        if np.median(asymmetry[voxels]) >= _MIN_ASYMMETRY_Z:
            asymmetric.append(index)
        elif (
            np.median(brightness[voxels]) >= _MIN_SYMMETRIC_LESION_Z
            and np.median(depth[voxels]) >= _CORTEX_DEPTH_MM
        ):
            symmetric.append(index)
    message = (
        "The lesion is equally bright in both hemispheres. Check that it is a bilateral tumor, "
        "and not healthy tissue or white matter disease."
    )
    return np.isin(components, asymmetric + symmetric), [message] * bool(
        symmetric and not asymmetric
    )


def _find_cavity(scores: np.ndarray, tumor: np.ndarray) -> np.ndarray:
    """Return the fluid in `tumor`: bright in T2, dark in T1 and, unlike necrosis, in FLAIR."""
    cavity = np.zeros_like(tumor)
    if tumor.any():
        window = box(tumor)
        t1, _, t2, flair = scores[(slice(None), *window)]
        fluid = tumor[window] & (t1 < -1) & (t2 > 1) & (flair < -1)
        core = ndimage.binary_opening(ndimage.binary_closing(fluid), iterations=2)
        if core.sum() >= _MIN_CAVITY_MM3:
            edge = ndimage.binary_dilation(core, iterations=2) & (flair < 0)
            cavity[window] = ndimage.binary_fill_holes(core | edge) & tumor[window]
    return cavity


def _by_mixtures(
    scores: np.ndarray,
    brain: np.ndarray,
    rng: np.random.Generator,
    known_tumor: np.ndarray | None = None,
) -> np.ndarray:
    """Outline the lesion at half its contrast, then let it and the healthy tissue compete.

    With `known_tumor`, search only for foci of high contrast away from it.
    """
    coarse = np.stack([measure.block_reduce(score, 2, np.mean) for score in scores])
    inside = measure.block_reduce(brain, 2, np.min)
    contrast, allowed = _contrast(coarse, inside, 0.5), inside
    if known_tumor is not None:
        is_near = ndimage.binary_dilation(known_tumor[::2, ::2, ::2], iterations=_REACH_MM // 2)
        allowed = inside & np.logical_not(is_near) & (contrast > _FOCAL_CONTRAST_Z)
    tumor = _first_outline(coarse, inside, contrast, allowed)
    if not (tumor & inside).any():
        return np.zeros_like(brain)
    # Once more, trusting T2 and FLAIR by how well each shows this lesion.
    t2, flair = np.median(coarse[[T2, FLAIR]][:, tumor & inside], axis=1) ** 2
    contrast = _contrast(coarse, inside, t2 / (t2 + flair))
    tumor = _first_outline(coarse, inside, contrast, allowed)
    for last in np.arange(_ROUNDS) == _ROUNDS - 1:
        near = ndimage.binary_dilation(tumor, iterations=_REACH_MM // 2) & inside
        healthy = (near | _mirrored(near, inside)) & inside & ~tumor
        if not (tumor & inside).any() or not healthy.any():
            return np.zeros_like(brain)
        mixtures = _mixture(coarse, tumor & inside, 4, rng), _mixture(coarse, healthy, 5, rng)
        prior = np.minimum(4 * (contrast / np.median(contrast[tumor & inside]) - 1 / 3), 2)
        if last:
            prior, near, tumor = (_doubled(x, brain.shape) for x in (prior, near, tumor))
            coarse, inside, near = scores, brain, near & brain
        voxels = coarse[:, near].T
        evidence = mixtures[0].score_samples(voxels) - mixtures[1].score_samples(voxels)
        chance = np.zeros(near.shape, np.float32)
        chance[near] = special.expit(evidence.clip(-4, 4) + prior[near])
        likely = ndimage.binary_opening((_smooth(chance, inside, 2 if last else 1) > 0.5) & inside)
        tumor = _filled(_touching(likely, tumor))
    return tumor


def _contrast(scores: np.ndarray, brain: np.ndarray, t2_share: float) -> np.ndarray:
    """How much brighter T2 and FLAIR are than both the whole brain and the other hemisphere."""
    bright = t2_share * scores[T2] + (1 - t2_share) * scores[FLAIR]
    bright = np.minimum(bright, scores[FLAIR] + 1)  # fluid is bright in T2 alone
    broad = _smooth(bright, brain, 2)
    asymmetry = (broad - _mirrored(broad, brain)) * _mirrored(brain, brain)
    return (_smooth(bright, brain, 1) + asymmetry.clip(0)) / 2 * brain


def _first_outline(
    scores: np.ndarray, brain: np.ndarray, contrast: np.ndarray, allowed: np.ndarray
) -> np.ndarray:
    both = _smooth(np.minimum(scores[FLAIR] + 0.5, scores[T2]).clip(-1, 3), brain, 1.5) * brain
    seeds = tumor = _strongest(ndimage.binary_opening((both > 1) & allowed, iterations=2), contrast)
    for _ in range(8):
        if not tumor.any():
            break
        above_half = (contrast > np.median(contrast[tumor]) / 2) & allowed
        tumor = _filled(_touching(ndimage.binary_opening(above_half, iterations=2), seeds))
    return tumor


def _by_k_means(scores: np.ndarray, brain: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The cluster that is brightest in FLAIR, cleaned by morphology (Das et al., 2023)."""
    voxels = scores[:, brain].T
    clusters = KMeans(_CLUSTERS, n_init=4, random_state=rng.integers(2**31))  # pyright: ignore[reportArgumentType]
    clusters.fit(rng.choice(voxels, 10 * _SAMPLE))
    bright = np.zeros_like(brain)
    bright[brain] = clusters.predict(voxels) == clusters.cluster_centers_[:, FLAIR].argmax()
    focus = _strongest(ndimage.binary_opening(bright, iterations=2), bright)
    return _filled(focus | ndimage.binary_closing(focus, iterations=3))


METHODS: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], np.ndarray]] = {
    "mixture": _by_mixtures,
    "k-means": _by_k_means,
}


def _sub_regions(scores: np.ndarray, tumor: np.ndarray) -> np.ndarray:
    """What gains signal with contrast is ET, what that encloses is NET, and the rest is ED."""
    labels = ED * tumor.astype(np.uint8)
    window = box(tumor)
    inside = tumor[window]
    gain = ndimage.gaussian_filter(scores[T1GD][window] - scores[T1][window] / 2, 0.5)
    gain -= min(np.median(gain[inside]), 0)
    threshold = max(filters.threshold_otsu(gain[inside].clip(0, 3)), _MIN_ENHANCEMENT)
    enhancing = inside & (gain > threshold)
    enhancing = _strongest(enhancing, enhancing, 0.1)
    if enhancing.sum() < _MIN_ENHANCING_MM3:
        return labels
    margin = _CORE_CLOSING_MM + 1
    closed = morphology.isotropic_closing(np.pad(enhancing, margin), _CORE_CLOSING_MM)
    core = closed[(slice(margin, -margin),) * 3]
    for axis in range(3):  # a rim with a gap still closes in most slices
        core |= ndimage.binary_fill_holes(core, axes=[a for a in range(3) if a != axis])
    labels[window][core & inside] = NET
    labels[window][enhancing] = ET
    return labels


def _mixture(
    scores: np.ndarray, mask: np.ndarray, components: int, rng: np.random.Generator
) -> GaussianMixture:
    mixture = GaussianMixture(
        components, reg_covar=0.02, init_params="k-means++", random_state=rng.integers(2**31)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.fit(rng.choice(scores[:, mask].T.astype(float), _SAMPLE))


def _smooth(values: np.ndarray, brain: np.ndarray, voxels: float) -> np.ndarray:
    weight = brain.astype(np.float32)
    blurred = ndimage.gaussian_filter(values * weight, voxels)
    return blurred / np.maximum(ndimage.gaussian_filter(weight, voxels), 1e-3)


def _mirrored(values: np.ndarray, brain: np.ndarray) -> np.ndarray:
    middle = brain.nonzero()[0].mean()
    return values.take(np.round(2 * middle - np.arange(len(values))).astype(int), 0, mode="clip")


def _doubled(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return values[np.ix_(*(np.arange(size) // 2 for size in shape))]


def _strongest(mask: np.ndarray, weight: np.ndarray, share: float = _MIN_FOCUS_SHARE) -> np.ndarray:
    """The connected parts whose summed weight comes near the greatest."""
    parts = np.asarray(measure.label(mask, connectivity=1))
    strength = np.bincount(parts[mask], weight[mask], minlength=1)
    return mask & (strength >= share * strength.max())[parts]


def _touching(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    return _strongest(mask, seeds, 0.1) if (mask & seeds).any() else mask & seeds


def _filled(mask: np.ndarray) -> np.ndarray:
    if mask.any():
        window = box(mask)
        mask[window] = ndimage.binary_fill_holes(mask[window])
    return mask

import numpy as np

from difftumor.imaging.regions import ED, ET, NET, resampled
from difftumor.imaging.shells import count_shells

RADIUS = np.linalg.norm(np.indices((51, 51, 51)) - 25, axis=0)
LABELS = np.select([RADIUS <= 10, RADIUS <= 16, RADIUS <= 23], [NET, ET, ED]).astype(np.uint8)


def test_shells_of_a_ball_have_their_exact_volumes():
    shells = count_shells(LABELS, (1, 1, 1), 2)
    exact = np.diff(4 / 3 * np.pi * np.arange(0, 17, 2) ** 3)
    np.testing.assert_allclose(shells["TC"].counts, exact, rtol=0.07)
    assert shells["WT"].inside == shells["TC"].counts.sum()
    assert shells["ED"].counts.sum() == np.sum(LABELS == ED)
    assert len(shells["ED"].counts) == 4


def test_without_a_core_the_shells_start_at_the_deepest_voxel():
    shells = count_shells(ED * (LABELS > 0), (1, 1, 1), 2)
    assert (len(shells["WT"].counts), len(shells["ET"].counts)) == (12, 0)


def test_resampling_keeps_volume_and_returns_to_the_same_voxels():
    scale = np.array([0.5, 1 / 3, 1])
    fine = resampled(LABELS, scale)
    assert np.sum(fine == ET) == 6 * np.sum(LABELS == ET)
    assert np.array_equal(resampled(fine, 1 / scale, LABELS.shape), LABELS)

"""Segmentation.

Dice against the experts' labels of six BraTS 2018 cases. The default's constants were chosen on
these same cases, so its figures are optimistic for new ones.
"""

import numpy as np

from benchmarks.harness import Row, data
from difftumor.studies.glioblastoma import run_glioblastoma_segment


def dice_scores(method, seed=0):
    """Shaped (case, region), for WT, TC and ET."""
    cases = sorted(data("glioblastoma", "brats").iterdir())
    results = (run_glioblastoma_segment(case, method=method, seed=seed) for case in cases)
    return np.array([result.tables["volumes"]["dice"][:3] for result in results])


def run():
    for method in ("mixture", "k-means"):
        for region, scores in zip(("WT", "TC", "ET"), dice_scores(method).T, strict=True):
            each = ", ".join(f"{score:.2f}" for score in scores)
            target = "at least 0.85" if (method, region) == ("mixture", "WT") else ""
            yield Row(f"{method}, mean {region} Dice", f"{scores.mean():.3f} ({each})", target)
    means = [f"{dice_scores('mixture', seed)[:, 0].mean():.3f}" for seed in (1, 2)]
    yield Row("mixture, mean WT Dice with seeds 1 and 2", ", ".join(means))

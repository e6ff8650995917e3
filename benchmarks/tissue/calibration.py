"""Calibration of `forecast` on random simulated tumors.

Each grows from a seed on 1 mm voxels of the MNI152 brain or of one slice, every other one with
diffusivity by tissue. Its rates, its visits, the noise (0.01 to 0.04, where full tumor is 0.8) and
the detection limit (2 to 4 times the noise) are drawn at random. Three visits at 2 mm are fitted,
and a fourth is forecast. The truth is outside the fitted model, so coverage stands in for ranks.
"""

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from benchmarks.tissue.recovery import SEED_MM, coarse_labels
from difftumor import run_forecast
from difftumor.io.images import read_image
from difftumor.io.tissue import relative_diffusivity
from difftumor.studies.forecast.synthetic import grown_densities, imaged


def trial(labels, number):
    """The estimate and interval of each quantity, over its truth."""
    rng, brain = np.random.default_rng([2, number]), labels > 0
    rate, width, noise = rng.uniform(0.03, 0.08), rng.uniform(2.6, 4.0), rng.uniform(0.01, 0.04)
    truth = {"diffusivity": rate * width**2, "growth_rate": rate}
    days = np.round(np.cumsum([rng.uniform(2.5, 3.5), *rng.uniform(0.7, 1.3, 3)]) / rate)
    labels = labels if number % 2 else 3 * brain
    tissue = relative_diffusivity(read_image(labels, spacing=2))
    densities = grown_densities(tissue, 2.0, SEED_MM[: labels.ndim], truth, days)
    visits = dict(zip(days, imaged(densities, rng, noise, noise * rng.uniform(2, 4)), strict=True))
    result = run_forecast(visits, brain, tissue=labels, day=days[-1], spacing=2)
    found = result.tables["parameters"].set_index("parameter")[["estimate", "lower", "upper"]]
    size = result.tables["forecasts"].iloc[0]
    found.loc["next_size"] = size[["predicted", "lower", "upper"]].to_numpy(float)
    truth = pd.Series(truth | {"next_size": size.observed})
    return found.loc[truth.index].div(truth, axis=0).assign(converged=result.converged)


def run():
    labels = coarse_labels().values
    for brain, count in ((labels[:, :, SEED_MM[2] // 2], 40), (labels, 12)):
        trials = pd.concat(trial(brain, number) for number in range(count))
        for name, rows in trials.groupby(level=0):
            errors, covered = rows.estimate - 1, sum((rows.lower < 1) & (rows.upper > 1))
            text = (
                f"{covered} of {count} covered; error {errors.median():+.1%} at the median, "
                f"{errors.abs().median():.1%} in size, {errors.abs().max():.0%} at worst; "
                f"width {(rows.upper - rows.lower).median():.0%}"
            )
            yield Row(f"{brain.ndim}-D: {name.replace('_', ' ')}", text, "90% covered")
        yield Row(f"{brain.ndim}-D: converged", f"{rows.converged.sum()} of {count}")

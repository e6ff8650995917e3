"""Accuracy without noise.

The error of a fit is that of the worst of the six parameters. The two other truths lie far from the
centre of the prior, and their data come from 640 finite volumes. ABC-BCD has 1,000 particles there.
"""

import jax
import numpy as np

from benchmarks.harness import Row, data
from benchmarks.invasion.reference import NAMES, as_array, bcd_errors, converged, errors, worst
from difftumor import Problem, batch_map, noise
from difftumor.methods.abc import prior_draws
from difftumor.models.invasion import PAPER_VALUES, Assay, Haptotaxis
from difftumor.studies.invasion import run_invasion
from difftumor.studies.invasion.example import simulated_profiles

FAR_TRUTHS = (0.004, 0.12, 8.0, 16.0, 0.025, 0.16), (0.017, 0.02, 4.0, 8.0, 0.004, 0.08)
SCRATCH_ESTIMATES = {"10k": (310, 0.044), "14k": (730, 0.048), "20k": (1039, 0.064)}


def sound(params, model, assay):
    fields = model.fields(params, assay)
    return jax.numpy.all(jax.numpy.isfinite(fields) & (fields >= 0))


def predict(params, model, assay):
    return model(params, assay)


def solver_rows(clean):
    model, assay = Haptotaxis(), Assay()
    gap = np.abs(model(PAPER_VALUES, assay) - as_array(clean)).max()
    yield Row("solver against `converged.csv`", f"{gap:.4f}", "within 0.003; the paper's 0.053")
    problem = Problem(model, assay, as_array(clean), noise.Normal(sd=1.0))
    failed = np.sum(
        ~batch_map(sound, prior_draws(problem, jax.random.key(0), 10_000), model, assay)
    )
    yield Row(
        "negative or failed solves in 10,000 prior draws", str(failed), "none; the paper's 20%"
    )
    draws = prior_draws(problem, jax.random.key(1), 512)
    found, expected = (batch_map(predict, draws, m, assay) for m in (model, Haptotaxis(refine=8)))
    gaps = np.abs(found - expected).max((1, 2, 3)) / expected.max((1, 2, 3))
    yield Row(
        "max-norm error against `refine=8` in 512 prior draws: median; 90%; 99%; largest",
        "; ".join(f"{gap:.2%}" for gap in np.quantile(gaps, [0.5, 0.9, 0.99, 1])),
    )


def fit_rows(label, profiles, truth, targets):
    for name, target, options in zip(
        ("MAP", "gradient matching, weak form", "gradient matching, spline form"),
        targets,
        [{"method": "map"}]
        + [{"method": "gradient-matching", "form": f} for f in ("weak", "spline")],
        strict=True,
    ):
        estimate = run_invasion(profiles, **options).details.fit.estimate
        yield Row(f"{label}: {name}", worst(errors(estimate, truth)), target)


def run():
    clean = converged()
    yield from solver_rows(clean)
    targets = "at most 1%", "at most 2%", "the paper's 8.7%"
    yield from fit_rows("`converged.csv`", clean, PAPER_VALUES, targets)
    for values in FAR_TRUTHS:
        truth, label = dict(zip(NAMES, values, strict=True)), ", ".join(f"{v:g}" for v in values)
        profiles = simulated_profiles(truth, cells=640)
        yield from fit_rows(f"truth {label}", profiles, truth, [""] * 3)
        fit = run_invasion(profiles, method="abc-bcd", particles=1000).details.fit
        published, polished = bcd_errors(fit, truth)
        measured = f"{worst(polished)}; before the polish {worst(published)}"
        yield Row(f"truth {label}: ABC-BCD", measured)
    for seeded, (spread, growth) in SCRATCH_ESTIMATES.items():
        path = data("invasion", f"scratch_pc3_{seeded}.csv")
        found = run_invasion(path, priors={"K": 1.7e-3}).details.fit.estimate
        yield Row(
            f"scratch assay, {seeded} cells, K = 0.0017/µm², NUTS: D (µm²/h), λ (1/h)",
            f"{found['D']:.0f}, {found['lambda']:.4f}",
            f"within 5% of least squares: {spread}, {growth}",
        )

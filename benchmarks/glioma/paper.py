"""Beside the paper's Tables 5 and 6.

From the exhaustive run on rat09. Each row has a model's plausibility and AIC weight within its
category, its D_KL/σ² on days 16 and 18, and here also its worst validation error. Within a category
BIC weights equal AIC weights. The last column is the paper's, which selects PF04 and misses day 20
by 9.75%. Its likelihood is not published, so the two are not expected to agree.
"""

from benchmarks.glioma.command import opal
from benchmarks.harness import SCRATCH, Row
from difftumor import load_result

PUBLISHED = {
    "RD01": "1; 1; 0.92, 0.70",
    "PF01": "1; 1; 0.65, 0.74",
    "RD02": "0.22; 0.41; 0.95, 0.72",
    "RD03": "0.14; 0.25",
    "MD01": "0.64; 0.34; 0.93, 0.72",
    "RD04": "0.02; 0.02",
    "MD02": "0.06; 0.08",
    "MD03": "0.02; 0.05",
    "PF02": "0.90; 0.85; 0.68, 0.76",
    "MD04": "0.02; 0.02",
    "PF03": "0.34; 0.52; 0.64, 0.70",
    "PF04": "0.64; 0.46; 0.70, 0.66",
    "PF05": "1; 1",
}


def run():
    timed = SCRATCH / "rat09--exhaustive"
    tables = (load_result(timed) if timed.exists() else opal("rat09", "--exhaustive")[1]).tables
    models, checks = (tables[name].set_index("model") for name in ("models", "validation"))
    for name, published in PUBLISHED.items():
        own, scaled = models.loc[name], ", ".join(f"{x:.2f}" for x in checks.loc[name, "scaled_kl"])
        weights = f"{own['plausibility']:.2f}; {own['aic_weight']:.2f}"
        yield Row(
            name, f"{weights}; {scaled}; {own['validation_score']:.1%}", f"paper: {published}"
        )

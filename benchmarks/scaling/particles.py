"""A million particles.

Prior draws of the haptotaxis model, each solved on 80 cells to time 1 and reduced to its distance
from simulated data, in a new process per count. Times are warm; memory is the process's peak.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Row, time_python


def work(count, report):
    import jax
    import numpy as np

    import difftumor as dt

    dt.configure()
    model, assay = dt.Haptotaxis(), dt.Assay([1.0])
    observed = model({name: p.prior.mean for name, p in model.parameters.items()}, assay)
    problem = dt.Problem(model, assay, observed, dt.noise.Normal(0.01))

    def distance(key):
        params = problem.sample_prior(key)
        return params, ((problem.predict(params) - observed) ** 2).sum()

    keys = jax.random.split(jax.random.key(0), int(count))
    dt.batch_map(distance, keys[:4096])
    started = time.perf_counter()
    assert np.isfinite(dt.batch_map(distance, keys)[1]).all()
    Path(report).write_text(json.dumps(time.perf_counter() - started))


def run():
    times = []
    with tempfile.NamedTemporaryFile() as report:
        for count in (100_000, 1_000_000):
            cost = time_python("-m", __name__, count, report.name)
            times.append(json.loads(Path(report.name).read_text()))
            yield Row(f"{count:,} particles", f"{times[-1]:.1f} s, {cost.peak_gb:.2f} GB", "2 GB")
    yield Row("ten times the particles", f"{times[1] / times[0]:.1f} times the time", "12")


if __name__ == "__main__":
    work(*sys.argv[1:])

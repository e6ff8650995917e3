"""Every feature: cold, warm, and at ten times the size.

Each run has new simulated data, from `benchmarks/scaling/workloads.py`, and writes its report. Cold
is the command with an empty compilation cache. Warm is the command again, with that cache;
compiling is the time that JAX spends in XLA or in loading from the cache. Python is a further call
in that same process. The large run is cold.

![The times below, on a logarithmic axis](scaling_features.svg)
"""

import contextlib
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import PAGES, Row, data, time_command, time_python

RUNS = "cold", "warm", "Python", "ten times the size"


def work(report, *folders):
    """Commands in one process, each given as the folder that holds its inputs."""
    import jax

    from difftumor.cli import main

    started, compiling, found = psutil.Process().create_time(), [], []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * ("backend_compile" in event))
    )
    for folder in folders:
        sys.argv[1:] = shlex.split(Path(folder, "command").read_text())
        with contextlib.chdir(folder):
            try:
                main()
            except SystemExit as stop:
                assert not stop.code
        seconds, started = time.time() - started, time.time()
        found.append([seconds, sum(compiling) / seconds])
    Path(report).write_text(json.dumps(found))


def inputs(folder, write, *arguments):
    folder.mkdir()
    with contextlib.chdir(folder):
        Path("command").write_text(write(*arguments))
    return folder


def cold(folder, cache=None):
    with contextlib.chdir(folder):
        return time_command(*shlex.split(Path("command").read_text()), cache=cache)


def warm(root, *folders):
    """Each command's time, and the first one's share of compiling."""
    time_python("-m", __name__, root / "report", *folders, cache=root / "cache")
    times, shares = zip(*json.loads((root / "report").read_text()), strict=True)
    return *times, shares[0]


def measure(write, root):
    import numpy as np

    first, *later, large = (
        inputs(root / str(seed), write, scale, np.random.default_rng([8, seed]))
        for seed, scale in enumerate((1, 1, 1, 10))
    )
    return cold(first, root / "cache"), *warm(root, *later), cold(large)


def another_rat(root):
    def write(rat):
        visits, brain = (str(data("rat_glioma", rat, n)) for n in ("visits.csv", "brain.nii.gz"))
        return shlex.join(["opal", visits, "--brain", brain])

    cold(inputs(root / "first", write, "rat09"), root / "cache")
    return warm(root, inputs(root / "second", write, "rat05"))


def draw(times):
    from difftumor.report import plots

    with plots.style():
        figure, (axes,) = plots.panels(height=3.6)
        for column, (run, marker) in enumerate(zip(RUNS, "os^D", strict=True)):
            axes.plot([row[column] for row in times.values()], list(times), marker, label=run)
        axes.set(xscale="log", xlabel="time (s)")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", alpha=0.3)
        axes.invert_yaxis()
        plots.legend_above(figure, axes)
        (PAGES / "scaling_features.svg").write_bytes(plots.to_svg(figure))


def run():
    from benchmarks.scaling.workloads import WORKLOADS

    times = {}
    for name, (write, multiplied) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as root:
            first, second, python, share, large = measure(write, Path(root))
        times[name] = first.seconds, second, python, large.seconds
        text = f"cold {first}; warm {second:.1f} s, {share:.0%} compiling; Python {python:.1f} s"
        yield Row(f"`{name}`", text, "under 20% compiling")
        text = f"{large}: {large.seconds / first.seconds:.1f} times"
        yield Row(f"the same with ten times the {multiplied}", text, "12 times")
    draw(times)
    with tempfile.TemporaryDirectory() as root:
        text = "{:.1f} s, {:.0%} compiling".format(*another_rat(Path(root)))
    yield Row("`opal` on rat05 after rat09: another mask, other days", text, "under 20% compiling")


if __name__ == "__main__":
    work(*sys.argv[1:])

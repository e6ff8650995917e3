"""The opal command.

Whole commands, with an empty compilation cache unless warm. Errors are those of the selected
model's forecast for the last visit.
"""

import tempfile

from benchmarks.glioma import rat
from benchmarks.harness import SCRATCH, Row, time_command
from difftumor import load_result


def opal(name, *options, cache=None):
    visits, brain = rat.files(name)
    out = SCRATCH / "".join([name, *options])
    cost = time_command("opal", visits, "--brain", brain, "--out", out, *options, cache=cache)
    return cost, load_result(out)


def finding(result):
    name, passed = result.run["selected"], result.run["validated"]
    last = result.tables["areas"].query("model == @name").iloc[-1]
    verdict = "passed" if passed else "not validated"
    area = f"{last.predicted:.1f} mm² ({last.lower:.1f} to {last.upper:.1f})"
    error = last.predicted / last.observed - 1
    return f"{name}, {verdict}; day {last.day:g}: {area}, error {error:+.1%}"


def run():
    yield Row("`demo`", str(time_command("demo", "--out", SCRATCH / "demo")), "120 s")
    with tempfile.TemporaryDirectory() as cache:
        yield Row("rat09", str(opal("rat09", cache=cache)[0]))
        yield Row("rat09, warm", str(opal("rat09", cache=cache)[0]))
    cost, result = opal("rat09", "--exhaustive")
    yield Row("rat09, `--exhaustive`", str(cost), "600 s, 4 GB; aim 300 s")
    yield Row("its result", finding(result))
    yield Row(
        "its largest standard error of a log evidence",
        f"{result.run['max_log_evidence_se']:.3f}",
        "0.05",
    )

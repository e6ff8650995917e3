"""Time and convergence of the command.

`difftumor xenograft TABLE` with no options, each in a new process, from start to finished report.
Cold runs have an empty compilation cache. R-hat and ESS are the worst of all reported arm features.
"""

import json
import tempfile
from pathlib import Path

from benchmarks.harness import Row, data, time_command
from difftumor.studies.xenograft.simulation import simulate_study

PUBLIC = ["gdc0084_temozolomide", "melanoma", "vismodegib", "CR1197_wide"]
CONVERGED = "R-hat at most 1.01, ESS at least 400"


def measured(table, directory, cache):
    out = directory / f"out-{table.stem}"
    cost = time_command("xenograft", table, "--out", out, cache=cache)
    run = json.loads((out / "run.json").read_text())
    checks = f"R-hat {run['max_r_hat']:.4f}, ESS {run['min_ess']:.0f}"
    return f"{cost}; {cost.cpu_seconds:.0f} CPU s; {checks}"


def run():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        table, cache = directory / "volumes.csv", directory / "cache"
        simulate_study().to_csv(table, index=False)
        yield Row("the example, cold", measured(table, directory, cache), f"60 s; {CONVERGED}")
        simulate_study(seed=1).to_csv(table, index=False)
        yield Row("another such study, warm", measured(table, directory, cache))
        for i, study in enumerate(PUBLIC):
            table = data("xenograft", f"{study}.csv")
            what = f"`{table.name}`, {'cache kept' if i else 'cold'}"
            yield Row(what, measured(table, directory, cache), CONVERGED)

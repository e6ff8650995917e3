"""A dosed population, beside nlmixr2.

Koch's ODE with four independent random effects, on 32 mice with 424 volumes. Times are CPU
seconds. nlmixr2 (conda-forge's `r-nlmixr2`, with `Rscript` on the path) runs FOCEi on one thread,
and gives an optimum with standard errors; difftumor gives posterior draws and the evidence. A cold
run includes compilation, and for difftumor the start of Python too.
"""

import subprocess
import tempfile
import time
from pathlib import Path

import pandas as pd

import difftumor as dt
from benchmarks.harness import Row, best_time, time_python
from benchmarks.populations.models import build_erlotinib_problem, read_erlotinib

COLD_SCRIPT = """
import difftumor as dt
dt.configure(devices=1)
from benchmarks.populations.models import build_erlotinib_problem
assert dt.fit_mixed_effects(build_erlotinib_problem()).converged
"""


def time_nlmixr2(run_count=2):
    """The CPU seconds of each run in one R process."""
    rows = []
    for mouse, (regimen, volumes) in enumerate(zip(*read_erlotinib(), strict=True), 1):
        visits = zip(regimen.observation_times, volumes, strict=True)
        rows += [(mouse, day, 0, 0, volume, "volume") for day, volume in visits]
        doses = zip(regimen.dose_times, regimen.dose_amounts, strict=True)
        rows += [(mouse, day, 1, amount, None, "drug") for day, amount in doses]
    table = pd.DataFrame(rows, columns=["ID", "TIME", "EVID", "AMT", "DV", "CMT"])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        table.sort_values(["ID", "TIME", "EVID"]).to_csv(path, index=False)
        command = ["Rscript", Path(__file__).with_name("koch.R"), path, str(run_count)]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(output)
    return [float(line.split()[1]) for line in output.splitlines() if line.startswith("seconds")]


def run():
    peer_cold, peer_warm = time_nlmixr2()
    cold = time_python("-c", COLD_SCRIPT).cpu_seconds
    problem, fits = build_erlotinib_problem(), []
    warm = best_time(lambda: fits.append(dt.fit_mixed_effects(problem)), 1, time.process_time)
    for what, own, peer, target in [("warm", warm, peer_warm, 5), ("cold", cold, peer_cold, 2)]:
        measured = f"{own:.1f} s against {peer:.1f} s: {peer / own:.1f} times as fast"
        yield Row(f"`fit_mixed_effects`, {what}", measured, f"{target} times")
    mice = zip(*read_erlotinib(), strict=True)
    seconds = best_time(lambda: dt.fit_new_subject(fits[0], *next(mice)), clock=time.process_time)
    yield Row("`fit_new_subject` for another mouse, warm", f"{seconds:.2f} s", "under 1 s")

"""Speed of the command.

Wall time and peak memory of `difftumor invasion` in a new process, with its report. Cold is with an
empty compilation cache. Warm is on other data of the same size.
"""

import tempfile
from pathlib import Path

from benchmarks.harness import Row, time_command
from benchmarks.invasion.reference import converged
from difftumor.studies.invasion.example import with_noise


def run():
    clean = converged()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def cost(profiles, method, cache=None):
            profiles.to_csv(folder / "profiles.csv", index=False)
            arguments = folder / "profiles.csv", "--method", method, "--out", folder / "out"
            return str(time_command("invasion", *arguments, cache=cache))

        yield Row("gradient matching, cold", cost(clean, "gradient-matching"))
        yield Row("MAP without noise, cold", cost(clean, "map"), "20 s")
        yield Row(
            "ABC-BCD, 10,000 particles, cold", cost(clean, "abc-bcd"), "120 s; the paper's 4.2 h"
        )
        first, second = (with_noise(clean, 0.05, seed) for seed in (0, 1))
        yield Row("NUTS at CV 0.05, cold", cost(first, "nuts", folder / "cache"), "180 s")
        yield Row("the same, warm", cost(second, "nuts", folder / "cache"))

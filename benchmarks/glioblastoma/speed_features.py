"""Speed of features.

The whole command, for all regions and modalities of the BraTS case with the largest tumor. The cold
run compiles the Numba kernels of pictologics, as the first run after installation does.
"""

from benchmarks.glioblastoma.speed import LARGEST, time_commands
from benchmarks.harness import data


def run():
    cohort = data("glioblastoma", "brats")
    yield from time_commands(
        ("one case, cold", ("features", cohort / LARGEST), "at most 60 s"),
        ("one case, warm", ("features", cohort / LARGEST), "at most 60 s"),
        ("six cases, warm", ("features", cohort), ""),
    )

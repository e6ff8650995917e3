"""A simulated study of 12 arms, with censored volumes and cures."""

from pathlib import Path

from difftumor.studies.result import Result
from difftumor.studies.xenograft.findings import Findings
from difftumor.studies.xenograft.run import run_xenograft
from difftumor.studies.xenograft.simulation import simulate_study

_TABLE = "volumes.csv"


def write_example(directory: Path, seed: int) -> str:
    simulate_study(seed=seed).to_csv(directory / _TABLE, index=False)
    return f"difftumor xenograft {_TABLE}"


def demo(directory: Path, seed: int) -> Result[Findings]:
    return run_xenograft(directory / _TABLE, seed=seed)

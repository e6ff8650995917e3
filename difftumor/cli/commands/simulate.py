"""`simulate`: a forward run of any model."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from difftumor.cli.options import Devices, Out, Seed
from difftumor.cli.running import run_study

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def register(app: Typer) -> None:
    app.command()(simulate)


def simulate(
    config: Annotated[Path, Argument(help="A TOML file; `example simulate` writes two.")],
    model: Annotated[
        str | None, Option(metavar="FILE.py:CLASS", help="Your own PDE or ODE. This runs the file.")
    ] = None,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Run any model forward, from a configuration."""

    def call() -> Result:
        from difftumor.studies.simulate import run_simulate

        return run_simulate(config, model=model, seed=seed)

    run_study("simulate", call, out, devices)

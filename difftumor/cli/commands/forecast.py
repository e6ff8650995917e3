"""`forecast`: a tumor's outline and size, from a series of images."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from difftumor.cli import options
from difftumor.cli.options import Columns, Devices, Level, Out, Seed
from difftumor.cli.running import run_study

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def register(app: Typer) -> None:
    app.command()(forecast)


def forecast(
    visits: Annotated[Path, Argument(help="A table with a day and an image in each row.")],
    brain: Annotated[Path, Option(metavar="MASK", help="The brain, as a NIfTI mask.")],
    tissue: Annotated[
        Path | None, Option(metavar="LABELS", help="1 fluid, 2 grey matter, 3 white matter.")
    ] = None,
    day: Annotated[
        str | None, Option(metavar="D", help="The day to forecast, or several with commas.")
    ] = None,
    backtest: Annotated[
        bool, Option("--backtest", help="Forecast each visit from the fourth on, and score it.")
    ] = False,
    models: Annotated[
        str | None, Option(metavar="A,B", help="Glioma models to average; RD01 by default.")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="The density up to which a voxel is no tumor.")
    ] = None,
    grey_ratio: Annotated[float, Option(help="Diffusivity in grey over white matter.")] = 0.1,
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Forecast where a tumor will be, and how large, from 2-D or 3-D images."""

    def call() -> Result:
        from difftumor.studies.forecast import run_forecast

        return run_forecast(
            visits,
            brain,
            day=options.numbers("--day", day),
            backtest=backtest,
            tissue=tissue,
            grey_ratio=grey_ratio,
            models=options.words(models),
            threshold=threshold,
            columns=options.pairs("--column", column),
            level=level,
            seed=seed,
        )

    run_study("forecast", call, out, devices)

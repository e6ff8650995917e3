"""`growth`: population models of tumor size over time."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from difftumor.cli import options
from difftumor.cli.options import Columns, Devices, Level, Out, Priors, Seed, Sheet, Where
from difftumor.cli.running import run_study

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def register(app: Typer) -> None:
    app.command()(growth)


def growth(
    table: Annotated[Path, Argument(help="Sizes over time; also a NONMEM or Monolix table.")],
    models: Annotated[
        str | None,
        Option(metavar="A,B", help="Names or FILE.py:CLASS; by default all that suit the table."),
    ] = None,
    backtest: Annotated[
        bool, Option("--backtest", help="Forecast later visits from each subject's first three.")
    ] = False,
    prior: Priors = None,
    random_effects: Annotated[
        str | None, Option(metavar="A,B", help="The parameters that vary between subjects.")
    ] = None,
    covariance: Annotated[
        Literal["full", "diagonal"] | None,
        Option(help="Of the random effects; by default full for up to three without doses."),
    ] = None,
    noise: Annotated[
        Literal["walk", "independent"],
        Option(help="Normal errors in log size, with or without a random walk."),
    ] = "independent",
    start_day: Annotated[
        float | None,
        Option(metavar="DAY", help="Of the initial state: a subject's first; 0 for your model."),
    ] = None,
    compartment: Annotated[
        str | None, Option(metavar="STATE", help="The state of your ODE that receives the doses.")
    ] = None,
    column: Columns = None,
    sheet: Sheet = None,
    where: Where = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Fit and compare population models of growth and of a drug's effect."""

    def call() -> Result:
        from difftumor.studies.growth import run_growth

        return run_growth(
            table,
            models=options.words(models),
            backtest=backtest,
            priors=options.priors(prior),
            random_effects=options.words(random_effects),
            covariance=covariance,
            noise=noise,
            start_day=start_day,
            compartment=compartment,
            columns=options.pairs("--column", column),
            sheet=sheet,
            where=options.pairs("--where", where),
            level=level,
            seed=seed,
        )

    run_study("growth", call, out, devices)

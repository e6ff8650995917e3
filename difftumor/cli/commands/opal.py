"""`opal`: glioma model selection."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from difftumor.cli import options
from difftumor.cli.options import Columns, Devices, Level, Out, Priors, Seed
from difftumor.cli.running import run_study

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def register(app: Typer) -> None:
    app.command()(opal)


def opal(
    visits: Annotated[Path, Argument(help="A table with a day and an image in each row.")],
    brain: Annotated[Path, Option(metavar="MASK", help="The brain, as a NIfTI mask.")],
    calibrate: Annotated[
        str | None, Option(metavar="DAYS", help="Such as 10,12,14,15; the first is the start.")
    ] = None,
    validate: Annotated[
        str | None, Option(metavar="DAYS", help="By default a third of the visits.")
    ] = None,
    predict: Annotated[
        str | None, Option(metavar="DAYS", help="By default the last visit. It needs no image.")
    ] = None,
    models: Annotated[
        str | None,
        Option(
            metavar="A,B",
            help="Of RD01–04, MD01–04 and PF01–05 (all by default), or FILE.py:CLASS.",
        ),
    ] = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Calibrate and validate every model.")
    ] = False,
    criterion: Annotated[
        Literal["plausibility", "aic", "bic"], Option(help="What ranks a category's models.")
    ] = "plausibility",
    rule: Annotated[
        Literal["error", "kl"], Option(help="Validate by prediction error, or by D_KL/σ².")
    ] = "error",
    tolerance: Annotated[
        float | None, Option(help="Of the rule: by default 0.1 for error, and 0.7 for kl.")
    ] = None,
    threshold: Annotated[
        float, Option(help="Drop a model whose added parameters all have a lower μ*.")
    ] = 0.0,
    noise: Annotated[float, Option(help="The SD of a measured area, as a share of it.")] = 0.1,
    sampler: Annotated[
        Literal["importance", "smc"], Option(help="Importance sampling falls back on SMC.")
    ] = "importance",
    trajectories: Annotated[int, Option(help="Of the Morris screening.")] = 50,
    levels: Annotated[int, Option(help="Of the Morris screening; an even number.")] = 4,
    prior: Priors = None,
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Find the simplest glioma model that predicts a series of images."""

    def call() -> Result:
        from difftumor.studies.opal import run_opal

        return run_opal(
            visits,
            brain,
            calibrate=options.numbers("--calibrate", calibrate),
            validate=options.numbers("--validate", validate),
            predict=options.numbers("--predict", predict),
            models=options.words(models),
            priors=options.priors(prior),
            noise=noise,
            columns=options.pairs("--column", column),
            exhaustive=exhaustive,
            criterion=criterion,
            rule=rule,
            tolerance=tolerance,
            threshold=threshold,
            sampler=sampler,
            trajectories=trajectories,
            levels=levels,
            level=level,
            seed=seed,
        )

    run_study("opal", call, out, devices)

"""`invasion`: parameters of cell spreading, from density profiles."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from difftumor.cli import options
from difftumor.cli.options import Columns, Devices, Level, Out, Priors, Seed
from difftumor.cli.running import run_study
from difftumor.errors import InputError

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def register(app: Typer) -> None:
    app.command()(invasion)


def invasion(
    profiles: Annotated[Path, Argument(help="A table of time, position and a column per field.")],
    model: Annotated[
        str | None,
        Option(
            metavar="haptotaxis|fisher|FILE.py:CLASS",
            help="By default haptotaxis for n, f, m; fisher for density.",
        ),
    ] = None,
    method: Annotated[
        Literal["nuts", "map", "abc-bcd", "abc-smc", "gradient-matching"],
        Option(case_sensitive=False, help="ABC-BCD and gradient matching give no intervals."),
    ] = "nuts",
    fix: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Hold a parameter. Can be repeated.")
    ] = None,
    prior: Priors = None,
    start: Annotated[
        Literal["auto", "paper", "data"],
        Option(help="The paper's cluster, or the first profile; auto checks the data."),
    ] = "auto",
    box: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="The walls; by default around the data.")
    ] = None,
    noise: Annotated[
        Literal["mixed", "absolute"] | None,
        Option(help="Mixed has a relative part too. By default mixed; absolute for fisher."),
    ] = None,
    form: Annotated[Literal["weak", "spline"], Option(help="Of gradient matching.")] = "weak",
    particles: Annotated[
        int | None, Option(metavar="N", help="By default 10,000 for ABC-BCD, 500 for ABC-SMC.")
    ] = None,
    polish: Annotated[
        bool, Option(help="After ABC-BCD's published stages, go on to the least distance.")
    ] = True,
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Estimate how cells spread and grow, from density profiles."""

    def call() -> Result:
        from difftumor.studies.invasion import run_invasion

        return run_invasion(
            profiles,
            model=model if model is None or ".py" in model else model.lower(),
            method=method,
            priors=_with_fixed(options.priors(prior), fix),
            start=start,
            box=options.numbers("--box", box),
            noise=noise,
            form=form,
            particles=particles,
            polish=polish,
            columns=options.pairs("--column", column),
            level=level,
            seed=seed,
        )

    run_study("invasion", call, out, devices)


def _with_fixed(priors: dict[str, Any], fix: list[str] | None) -> dict[str, Any]:
    for name, text in options.pairs("--fix", fix).items():
        values = options.numbers(f"--fix {name}", text) or []
        if len(values) != 1 or name in priors:
            raise InputError(f"--fix {name}={text}: give one number, such as 0.01, and no --prior.")
        priors[name] = values[0]
    return priors

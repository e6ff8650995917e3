"""`xenograft`: what each treatment did in a mouse study."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from difftumor.cli.options import (
    By,
    Columns,
    Devices,
    Level,
    Out,
    Seed,
    Sheet,
    Where,
    numbers,
    pairs,
    words,
)
from difftumor.cli.running import run_study


def register(app: typer.Typer) -> None:
    app.command()(xenograft)


def xenograft(
    table: Annotated[
        Path,
        Argument(metavar="TABLE", help="Volumes or calipers: CSV, TSV, xlsx, xls, ods or pzfx."),
    ],
    preview: Annotated[
        bool, Option("--preview", help="Only write the table as it is read, with its plots.")
    ] = False,
    sheet: Sheet = None,
    by: By = None,
    where: Where = None,
    limit: Annotated[
        float | None, Option(metavar="MM3", help="Limit of quantitation; by default the table's.")
    ] = None,
    control: Annotated[
        str | None, Option(metavar="ARM", help="The control; by default the arm named like one.")
    ] = None,
    start: Annotated[
        str | None,
        Option(
            metavar="DAY|first", help="When treatment starts; 'first' is each mouse's first day."
        ),
    ] = None,
    until: Annotated[
        float | None, Option(metavar="DAY", help="Days after the start for T/C, slopes and areas.")
    ] = None,
    pieces: Annotated[
        int | None,
        Option(metavar="2|3", min=2, max=3, help="Of the curve; by default what predicts better."),
    ] = None,
    priors: Annotated[
        Literal["default", "paper"],
        Option(help="'paper' is the model of Zhao et al. as published."),
    ] = "default",
    slopes_per_tumor: Annotated[
        bool, Option("--slopes-per-tumor", help="Let a mouse's tumors have different rates.")
    ] = False,
    borrow: Annotated[
        list[str] | None,
        Option(metavar="all|A,B,…", help="Similar arms that share information. Can be repeated."),
    ] = None,
    sensitivity: Annotated[
        bool, Option("--sensitivity", help="Fit again with vaguer priors, and show what moves.")
    ] = False,
    combination: Annotated[
        list[str] | None,
        Option(metavar="ARM=A,B", help="An arm that combines two others. Can be repeated."),
    ] = None,
    power: Annotated[
        bool, Option("--power", help="Compute the mice per arm that the next study needs.")
    ] = False,
    effect: Annotated[
        str | None,
        Option(metavar="PERCENT,…", help="The reductions for --power; by default 25,50,75."),
    ] = None,
    duplicates: Annotated[
        Literal["refuse", "mean"], Option(help="What to do with two volumes on one day.")
    ] = "refuse",
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Estimate regression and regrowth in a xenograft study."""

    def call() -> Any:
        from difftumor.studies.xenograft import run_xenograft

        day: Any = start if start in (None, "first") else numbers("--start", start)
        combined = pairs("--combination", combination)
        parsed: dict[str, Any] = {
            "start": day[0] if isinstance(day, list) and len(day) == 1 else start,
            "pieces": pieces,
            "borrow": "all" if borrow == ["all"] else [words(group) for group in borrow or []],
            "combinations": {arm: words(parts) for arm, parts in combined.items()},
        }
        return run_xenograft(
            table,
            limit=limit,
            control=control,
            until=until,
            priors=priors,
            slopes_per_tumor=slopes_per_tumor,
            sensitivity=sensitivity,
            power=power,
            effects=numbers("--effect", effect),
            preview=preview,
            sheet=sheet,
            by=by,
            where=pairs("--where", where),
            duplicates=duplicates,
            columns=pairs("--column", column),
            level=level,
            seed=seed,
            **parsed,
        )

    run_study("xenograft", call, out, devices)

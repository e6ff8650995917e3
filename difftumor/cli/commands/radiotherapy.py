"""`radiotherapy fit`, `forecast`, `backtest` and `plan`."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from difftumor.cli.options import (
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

if TYPE_CHECKING:
    from difftumor.studies.result import Result


def _option(metavar: str, help_text: str) -> Any:
    return Option(metavar=metavar, help=help_text)


Volumes = Annotated[Path, Argument(metavar="VOLUMES", help="Table of patient, time and volume.")]
Doses = Annotated[Path | None, _option("TABLE", "Patient, time and, if known, dose per fraction.")]
Gy = Annotated[float | None, _option("D", "Dose of fractions that state none; 2 by default.")]
Laws = Annotated[
    str | None, _option("A,B", "exponential, logistic, gompertz, bertalanffy or FILE.py:CLASS.")
]
Compartments = Annotated[int, _option("1|2", "With 2, killed volume stays until it is cleared.")]
AlphaBeta = Annotated[float, _option("GY", "α/β of the tumor.")]
Duplicates = Annotated[str, _option("refuse|mean", "For two volumes of one tumor on one day.")]
Patients = Annotated[str | None, _option("A,B", "Only these patients.")]
Population = Annotated[
    Path | None, _option("FILE", "From `fit`; by default one is fitted to VOLUMES.")
]

# How the text of an option becomes the argument of the same name.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "laws": words,
    "patients": words,
    "days": lambda text: numbers("--days", text),
    "origins": lambda text: numbers("--origins", text),
    "columns": lambda given: pairs("--column", given),
    "where": lambda given: pairs("--where", given),
}


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Fit and forecast tumor volume during radiotherapy.",
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    for command in (fit, forecast, backtest, plan):
        group.command()(command)
    app.add_typer(group, name="radiotherapy")


def fit(
    volumes: Volumes,
    doses: Doses = None,
    gy: Gy = None,
    laws: Laws = None,
    compartments: Compartments = 2,
    alpha_beta: AlphaBeta = 10.0,
    columns: Columns = None,
    duplicates: Duplicates = "refuse",
    sheet: Sheet = None,
    where: Where = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Compare models on each patient, and save a population to forecast from."""
    _run("fit", **locals())


def forecast(
    volumes: Volumes,
    doses: Doses = None,
    population: Population = None,
    days: Annotated[
        str | None, _option("A,B", "From the first fraction; weekly by default.")
    ] = None,
    patients: Patients = None,
    gy: Gy = None,
    laws: Laws = None,
    compartments: Compartments = 2,
    alpha_beta: AlphaBeta = 10.0,
    columns: Columns = None,
    duplicates: Duplicates = "refuse",
    sheet: Sheet = None,
    where: Where = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Forecast the rest of each patient's course."""
    _run("forecast", **locals())


def backtest(
    volumes: Volumes,
    doses: Doses = None,
    origins: Annotated[
        str | None, _option("A,B", "Days to forecast from; with doses 9,16,23,30.")
    ] = None,
    hold_out: Annotated[
        int | None, _option("N", "Or hide the last N scans; without doses 2.")
    ] = None,
    min_scans: Annotated[
        int | None, _option("N", "With --hold-out; by default 4 more than it.")
    ] = None,
    gy: Gy = None,
    laws: Laws = None,
    compartments: Compartments = 2,
    alpha_beta: AlphaBeta = 10.0,
    columns: Columns = None,
    duplicates: Duplicates = "refuse",
    sheet: Sheet = None,
    where: Where = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Score forecasts of known scans, beside two rules of thumb."""
    _run("backtest", **locals())


def plan(
    volumes: Volumes,
    schedules: Annotated[
        Path, _option("TABLE", "Schedule, days from the first fraction, and dose.")
    ],
    doses: Doses = None,
    population: Population = None,
    patients: Patients = None,
    from_day: Annotated[
        float | None, _option("D", "Schedules take over; by default as they start.")
    ] = None,
    day: Annotated[
        float | None, _option("D", "When to compare; by default after the longest.")
    ] = None,
    bed_cap: Annotated[
        float | None, _option("GY", "On normal tissue; by default the current BED.")
    ] = None,
    max_gy: Annotated[float, _option("D", "The largest optimised fraction.")] = 3.0,
    normal_alpha_beta: Annotated[float, _option("GY", "α/β of normal tissue.")] = 3.0,
    gy: Gy = None,
    laws: Laws = None,
    compartments: Compartments = 2,
    alpha_beta: AlphaBeta = 10.0,
    columns: Columns = None,
    duplicates: Duplicates = "refuse",
    sheet: Sheet = None,
    where: Where = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Compare schedules and optimise doses. A research tool, not a medical device."""
    _run("plan", **locals())


def _run(command: str, out: Path | None, devices: int | None, **options: Any) -> None:
    def call() -> Result:
        parsed = {name: parse(options[name]) for name, parse in _PARSERS.items() if name in options}
        study = importlib.import_module("difftumor.studies.radiotherapy")
        return getattr(study, f"run_radiotherapy_{command}")(**options | parsed)

    run_study(f"radiotherapy-{command}", call, out, devices)

"""`glioblastoma segment`, `features`, `extent`, `associate` and `regress`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from difftumor.cli.options import Columns, Devices, Level, Out, Seed, pairs, words
from difftumor.cli.running import run_study
from difftumor.studies import glioblastoma as steps

_CASES = Argument(metavar="CASE_DIR...", help="Case folders, or one folder that holds them.")
Table = Annotated[Path, Argument(metavar="TABLE", help="Features, one row per patient.")]
Modality = Annotated[Path | None, Option(metavar="FILE", help="In place of the folder's.")]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        metavar="VALUE=REGION",
        help="What a mask's value means, if not as in BraTS: NET, ED, ET or none. Can be repeated.",
    ),
]


def _text(metavar: str, description: str) -> Any:
    return Option(metavar=metavar, help=description)


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        help="Glioblastoma MRI to sub-regions, features, unseen extent and regression.",
        no_args_is_help=True,
        rich_markup_mode=None,
    )
    commands: list[Callable[..., None]] = [segment, features, extent, associate, regress]
    for command in commands:
        group.command()(command)
    app.add_typer(group, name="glioblastoma")


def segment(
    case: Annotated[
        Path | None, Argument(metavar="CASE_DIR", help="A folder with four NIfTI modalities.")
    ] = None,
    method: Annotated[str, _text("NAME", "mixture or k-means.")] = "mixture",
    t1: Modality = None,
    t1ce: Modality = None,
    t2: Modality = None,
    flair: Modality = None,
    reference: Annotated[Path | None, _text("FILE", "A mask to compare with.")] = None,
    label: Labels = None,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Find the tumor's sub-regions and their volumes."""
    given = {"t1": t1, "t1ce": t1ce, "t2": t2, "flair": flair, "mask": reference}
    images = {kind: path for kind, path in given.items() if path}
    run_study(
        "glioblastoma-segment",
        lambda: steps.run_glioblastoma_segment(
            case, images=images, method=method, labels=pairs("--label", label), seed=seed
        ),
        out,
        devices,
    )


def features(
    cases: Annotated[list[Path], _CASES],
    atlas: Annotated[
        Path | None, _text("FILE", "Labels in the cases' space, for location.")
    ] = None,
    voxel_size: Annotated[float, _text("MM", "Resample to this; 0 keeps the voxels.")] = 1.0,
    bins: Annotated[int, _text("N", "Grey levels for histogram and texture.")] = 32,
    normalize: Annotated[bool, Option(help="Turn intensities into z-scores of the brain.")] = True,
    label: Labels = None,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Compute IBSI radiomic features for a cohort."""
    run_study(
        "glioblastoma-features",
        lambda: steps.run_glioblastoma_features(
            cases,
            atlas=atlas,
            voxel_size=voxel_size,
            bins=bins,
            normalize=normalize,
            labels=pairs("--label", label),
            workers=devices,
            seed=seed,
        ),
        out,
        devices,
    )


def extent(
    cases: Annotated[list[Path] | None, _CASES] = None,
    counts: Annotated[Path | None, _text("TABLE", "Your own step and count, for cases.")] = None,
    shell_width: Annotated[float, _text("MM", "Thickness of each shell.")] = 2.0,
    constant: Annotated[bool, Option("--constant", help="Keep detection constant.")] = False,
    label: Labels = None,
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Estimate how much of each region is unseen. This is no forecast in time."""
    run_study(
        "glioblastoma-extent",
        lambda: steps.run_glioblastoma_extent(
            cases or None,
            counts=counts,
            shell_width=shell_width,
            constant=constant,
            labels=pairs("--label", label),
            columns=pairs("--column", column),
            level=level,
            seed=seed,
        ),
        out,
        devices,
    )


def associate(
    table: Table,
    group: Annotated[
        list[str] | None,
        _text("NAME=PATTERNS", "Columns to test, as in 'shape=SOLIDITY_*'. Can be repeated."),
    ] = None,
    column: Columns = None,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Correlate each region's volume with groups of features."""
    run_study(
        "glioblastoma-associate",
        lambda: steps.run_glioblastoma_associate(
            table,
            groups={name: words(text) or [] for name, text in pairs("--group", group).items()},
            columns=pairs("--column", column),
            seed=seed,
        ),
        out,
        devices,
    )


def regress(
    table: Table,
    join: Annotated[Path | None, _text("TABLE", "A second table, matched by patient.")] = None,
    outcome: Annotated[
        str | None, _text("COLUMN", "By default the eventual volume, or else the survival time.")
    ] = None,
    event: Annotated[str | None, _text("COLUMN", "1 for an event, 0 if censored.")] = None,
    region: Annotated[str, _text("NAME", "Whose eventual volume to take.")] = "WT",
    predictors: Annotated[str | None, _text("A,B*", "Use only these columns.")] = None,
    exclude: Annotated[str | None, _text("A,B*", "Leave these columns out.")] = None,
    covariates: Annotated[str | None, _text("A,B*", "Keep these apart from the factors.")] = None,
    factors: Annotated[int | None, _text("N", "By default as the correlations suggest.")] = None,
    folds: Annotated[int, _text("N", "Folds of the cross-validation.")] = 5,
    column: Columns = None,
    level: Level = 0.9,
    out: Out = None,
    seed: Seed = 0,
    devices: Devices = None,
) -> None:
    """Regress an outcome or survival on latent factors of the features, beside a GLM."""
    run_study(
        "glioblastoma-regress",
        lambda: steps.run_glioblastoma_regress(
            table,
            join=join,
            outcome=outcome,
            event=event,
            region=region,
            predictors=words(predictors),
            exclude=words(exclude) or [],
            covariates=words(covariates) or [],
            factors=factors,
            folds=folds,
            columns=pairs("--column", column),
            level=level,
            seed=seed,
        ),
        out,
        devices,
    )

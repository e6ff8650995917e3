"""Radiomic features of a cohort, one row per case."""

import os
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.core import checkpoint
from difftumor.imaging import regions
from difftumor.imaging.features import (
    MIN_VOXELS,
    FeatureSettings,
    compile_kernels,
    extract_features,
    require_library,
)
from difftumor.imaging.labels import (
    LabelNames,
    detect_skull,
    parse_label_names,
    read_checked_scans,
    read_mask_labels,
    read_or_segment_labels,
)
from difftumor.imaging.location import locate_tumor, read_atlas
from difftumor.io.cases import MODALITIES, Case, Cohort, find_cases
from difftumor.io.images import Image, ImageSource
from difftumor.io.paths import is_file
from difftumor.report import plots
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.studies.glioblastoma import cohort
from difftumor.studies.result import Result, study


@study("glioblastoma")
def run_glioblastoma_features(
    cases: Cohort,
    *,
    atlas: ImageSource | None = None,
    voxel_size: float = 1.0,
    bins: int = 32,
    normalize: bool = True,
    labels: LabelNames | None = None,
    spacing: Any = None,
    workers: int | None = None,
    seed: int = 0,
) -> Result[None]:
    """IBSI features of each region in each modality. Needs the `radiomics` extra.

    Args:
        cases: Case folders, a folder of them, or a mapping from names to cases. A case without
            a mask is segmented.
        atlas: A label image in the space of the cases; adds the tumor's share in each label.
        voxel_size: The side of the cubes to resample to, in mm; 0 keeps the stored voxels.
        bins: Grey levels for histogram and texture features.
        normalize: Whether to turn each modality into z-scores over the brain.
        labels: The region (NET, ED, ET or none) of each value in the masks, if not as in BraTS.
        spacing: The voxel size in mm, for arrays.
        workers: Cases to work on at once; by default one per core.
    """
    require_library()
    settings, mapping = FeatureSettings(voxel_size, bins, normalize), parse_label_names(labels)
    sources = find_cases(cases, spacing)
    parcels = None if atlas is None else read_atlas(atlas, spacing)
    if len(sources) == 1:  # reject a lone bad case before anything compiles
        mask, _ = read_mask_labels(sources[0], read_checked_scans(sources[0]), mapping)
        if mask is None:
            sources[0].require_modalities()
    if (worker_count := workers or joblib.cpu_count()) > 1:
        progress.status("Loading the feature kernels; the first time, they compile")
        list(
            cohort.start_jobs(
                map(joblib.delayed(compile_kernels), (True, False)), min(worker_count, 2)
            )
        )
    arguments, keys = (settings, mapping, parcels, seed), None
    if checkpoint.is_enabled():
        common = joblib.hash([arguments, *map(metadata.version, ("difftumor", "pictologics"))])
        keys = {case.name: _compute_checkpoint_key(case, common) for case in sources}
    rows = cohort.run_cases(
        _extract_case, sources, *arguments, worker_count=worker_count, checkpoint_keys=keys
    )
    height, width = rows.tables["features"].shape
    answer = f"features.csv has {width - 1:,} features for {height} of {len(sources)} cases."
    return Result(
        [answer],
        rows.tables,
        lambda: _build_page(rows.tables, settings),
        None,
        inputs=rows.inputs + ([parcels] if parcels else []),
        cautions=rows.warnings,
        settings={"pictologics": metadata.version("pictologics")},
    )


def _compute_checkpoint_key(case: Case, *settings: Any) -> str:
    paths = [Path(x) for _, x in case.sources if isinstance(x, str | os.PathLike) and is_file(x)]
    return str(joblib.hash([settings, case, *(path.read_bytes() for path in paths)]))


def _extract_case(
    case: Case,
    settings: FeatureSettings,
    mapping: Mapping[int, int] | None,
    atlas: Image | None,
    seed: int,
) -> cohort.CaseRows:
    """One case's row. It depends on nothing but its arguments."""
    scans = read_checked_scans(case)
    labels, record = read_or_segment_labels(case, scans, mapping, seed)
    grid, notes = scans.grid, list(record.notes)
    if settings.normalize and detect_skull(scans):
        notes.append("The skull or background noise is present, and enters the z-scores.")
    if missing := [kind for kind in MODALITIES if kind not in scans.values]:
        notes.append(f"It has no {' or '.join(missing)} image, so those features are missing.")
    counts = {region: mask.sum() for region, mask in regions.region_masks(labels).items()}
    row = {f"VOLUME_{region}": float(count * grid.voxel_size) for region, count in counts.items()}
    if atlas and labels.any():
        location, warnings = locate_tumor(grid.with_values(labels), atlas)
        notes += [warning for warning in warnings if warning not in notes]
        row |= location
    row |= extract_features(scans.values, scans.signal, labels, grid.spacing, settings)
    if small := [r for r in counts if f"MORPHOLOGY_{r}_volume_RNU0" not in row]:
        notes.append(f"Empty or under {MIN_VOXELS} voxels, so only measured: {', '.join(small)}.")
    return cohort.CaseRows({"features": [row]}, record.inputs, notes)


def _build_page(tables: Mapping[str, pd.DataFrame], settings: FeatureSettings) -> Page:
    table = tables["features"]
    volumes = table.filter(regex="^VOLUME_").rename(columns=lambda c: c.removeprefix("VOLUME_"))
    figure, (axes,) = plots.panels(height=3)
    offsets = np.linspace(-0.2, 0.2, len(table) + 2)[1:-1]
    for index, region in enumerate(volumes):
        axes.plot(index + offsets, volumes[region] / 1000, "o", color=plots.BLUE, alpha=0.7)
    axes.set_xticks(range(volumes.shape[1]), volumes.columns)
    axes.set(xlabel="region", ylabel="volume (mL)", ylim=(0, None))
    missing = table.drop(columns="case").isna().sum().groupby(lambda name: name.split("_")[0])
    families = missing.agg(["size", "sum"]).reset_index()
    sections = [
        Section("Volumes", [Plot("volumes", figure, "One point per case.")]),
        Section(
            "Feature families",
            [Listing(families, {"index": "family", "size": "columns", "sum": "empty cells"})],
        ),
        Section("Cases", [Listing(tables["cases"], {c: c for c in ("case", "used", "note")})]),
    ]
    grid = (
        f"resampled linearly to {settings.voxel_size:g} mm" if settings.voxel_size else "as stored"
    )
    methods = (
        f"Features were computed with pictologics {metadata.version('pictologics')}, following the "
        f"IBSI (Zwanenburg et al., 2020), on images {grid}"
        f"{' and standardised over the brain' * settings.normalize}. Each region was discretised "
        f"to {settings.bins} levels, and texture matrices were merged over the 13 directions in "
        "3-D. Wavelet features are intensity statistics of the eight bands of an undecimated "
        "Coiflet-1 transform."
    )
    return Page("Radiomic features", sections, methods)

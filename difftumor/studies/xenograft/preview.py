"""The table as it was read, with plots that need no model."""

import pandas as pd

from difftumor.errors import InputError
from difftumor.io.volumes import TUMOR_KEYS, Volumes
from difftumor.report.page import Listing, Page, Plot, Section
from difftumor.studies.result import Result
from difftumor.studies.xenograft import data_plots
from difftumor.studies.xenograft.data import Start, prepare

_MAX_MEANS_ARMS = 12  # a second figure with more panels would take seconds to draw
MEANS_CAPTION = (
    "Mean ± SEM of the mice, each of which averages its tumors; a missed visit is interpolated. An "
    "open marker means that mice have left, so the mean is that of survivors. A curve ends when "
    "half have left."
)


def build_volume_table(volumes: Volumes) -> pd.DataFrame:
    """The measurements as read: in the table's own days, and in mm³."""
    table = volumes.frame[[*TUMOR_KEYS, "day", "volume", "below", "row"]]
    table = table.assign(arm=table["arm"].replace("", "all"))
    return table.rename(columns={"below": "below_limit", "row": "source_row"})


def describe_counts(frame: pd.DataFrame) -> str:
    """How many arms, mice, tumors and volumes `frame` holds."""
    arms, mice, tumors = (len(frame.drop_duplicates(TUMOR_KEYS[:n])) for n in (1, 2, 3))
    arm_text = f"{arms} arms" if arms > 1 else "one arm"
    return f"{len(frame):,} volumes of {tumors:,} tumors in {mice:,} mice and {arm_text}"


def build_preview(volumes: Volumes, limit: float | None, start: Start) -> Result[Volumes]:
    """A result with `volumes.csv` and its plots, even for a table that an analysis would reject."""
    table = build_volume_table(volumes)
    try:
        data = prepare(volumes, limit, start)
        notes, warnings = data.notes, data.cautions
    except InputError as error:
        notes, warnings = volumes.notes, (*volumes.cautions, f"An analysis would stop: {error}")
    return Result(
        answer=[f"The table holds {describe_counts(table)}. Nothing was fitted."],
        tables={"volumes": table},
        page=lambda: _build_page(table, notes),
        details=volumes,
        inputs=[volumes.table],
        cautions=warnings,
    )


def _build_page(table: pd.DataFrame, notes: tuple[str, ...]) -> Page:
    arms = table.groupby("arm", sort=False)
    counts = arms.agg(
        mice=("subject", "nunique"),
        volumes=("day", "size"),
        first_day=("day", "min"),
        last_day=("day", "max"),
        smallest=("volume", "min"),
        largest=("volume", "max"),
    )
    counts.insert(1, "tumors", table.drop_duplicates(TUMOR_KEYS).groupby("arm").size())
    headings = {str(name): str(name).replace("_", " ") for name in ("arm", *counts)}
    headings |= {name: f"{name} (mm³)" for name in ("smallest", "largest")}
    listing = Listing(counts.reset_index(), headings, "Every measurement is in volumes.csv.")
    sections = [Section("How the table was read", [listing, *notes])]
    is_positive = table["volume"] > 0
    if is_positive.any():
        frame = table.assign(below=table["below_limit"] | ~is_positive)
        plotted = frame.assign(
            volume=frame["volume"].where(is_positive, frame["volume"][is_positive].min())
        )
        caption = (
            "Each tumor, in the table's own days. Dashed: their median. ▼: under a limit, or 0."
        )
        blocks = [Plot("curves", data_plots.plot_spiders(plotted)[0], caption)]
        if len(counts) <= _MAX_MEANS_ARMS:
            recorded = plotted.assign(volume=table["volume"].fillna(plotted["volume"]))
            blocks.append(Plot("means", data_plots.plot_means(recorded, {}), MEANS_CAPTION))
        sections.append(Section("Growth curves", blocks))
    return Page("Xenograft table", sections, "The table was read with difftumor, and not analysed.")

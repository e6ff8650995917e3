"""Tables with one row per patient and many columns, and tables of counts per step."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from difftumor import progress
from difftumor.io import values
from difftumor.io.labels import read_labels, refuse_summaries
from difftumor.io.tables import Table, TableSource, read_table

SUBJECT_NAMES = (
    *("id", "case", "case_id", "patient", "patient_id", "subject_id", "bcr_patient_barcode"),
    *("submitter_id", "participant_id", *(f"brats{year}id" for year in range(17, 26))),
)
MAX_STEPS = 1000
# What a spreadsheet or a feature extractor writes where a formula has no value.
_UNDEFINED = rf"(?i){values.FORMULA_ERROR}|[+-]?inf(?:inity)?"
_COUNT_ROLES = {
    "subject": SUBJECT_NAMES,
    "region": ("roi",),
    "step": ("t", "shell", "pass"),
    "count": ("counts", "cells", "found", "detected", "voxels"),
}


@dataclass(frozen=True)
class Patients:
    """A table's columns by kind, indexed by their row in the file.

    Attributes:
        numbers: NaN where a cell is empty or undefined.
        texts: The other columns, with "" where a cell is empty.
    """

    table: Table
    numbers: pd.DataFrame
    texts: pd.DataFrame
    notes: list[str]

    @property
    def subjects(self) -> pd.Series:
        """Each row's patient; without such a column, the row's number."""
        if "subject" in self.table.mapping:
            return self.table.text("subject")
        return "row " + self.numbers.index.to_series().astype(str)

    def require_one_row_each(self) -> None:
        if "subject" in self.table.mapping:
            self.table.check(self.subjects == "", "subject", "names no patient. Name one.")
            repeated = self.subjects.str.casefold().duplicated()
            self.table.check(repeated, "subject", "has an earlier row. Give one row per patient.")


def read_patients(
    source: TableSource, columns: Mapping[str, str] | None = None, label: str = "table"
) -> Patients:
    """Read a feature or clinical table. A column that is mostly numbers may hold nothing else."""
    table = read_table(source, {"subject": SUBJECT_NAMES}, columns=columns, label=label)
    if table.cells.shape[1] < 2:
        raise table.refusal("it has one column only. Give one per feature, side by side.")
    first = table.cells.columns[0]
    # R and pandas write the patients' names, or the rows' numbers, in a column without a heading.
    unnamed = [first] if first == "column 1" else []
    if unnamed and not table.mapping:
        table = replace(table, mapping={"subject": first})
    refuse_summaries(table, "subject")
    cells = table.cells.drop(columns=[*table.mapping.values(), *unnamed])
    flat = pd.Series(cells.to_numpy().ravel(), cells.index.repeat(cells.shape[1]), dtype=str)
    headings = pd.Series(np.tile(cells.columns, len(cells)), flat.index)
    undefined = flat.str.fullmatch(_UNDEFINED)
    notes = [f"{table.name}: {note}" for note in table.notes]
    if undefined.any():
        notes.append(
            f"{table.name}: {undefined.sum()} cells such as {flat[undefined].iloc[0]} (row "
            f"{flat[undefined].index[0]}, column {headings[undefined].iloc[0]!r}) hold no number, "
            "and count as missing."
        )
    flat = flat.mask(undefined | values.is_missing(flat), "")
    flat = flat.str.replace(r"^([-+\d.,]+) ?%$", r"\1", regex=True)
    present = (flat != "").to_numpy().reshape(cells.shape)
    number_like = flat.str.fullmatch(r"['+\-−]*(?:[\d ,'’]*\.?\d*|[\d.]*,\d*)(?:[eE][+-]?\d+)?")
    numeric = (number_like.to_numpy().reshape(cells.shape) & present).sum(0) >= present.sum(0) / 2
    chosen = np.tile(numeric, len(cells))
    located = pd.DataFrame({"text": flat, "row": flat.index, "column": headings})
    parsed = table.numbers(located[chosen]).to_numpy().reshape(len(cells), -1)
    texts = flat.to_numpy().reshape(cells.shape)[:, ~numeric]
    return Patients(
        table,
        pd.DataFrame(parsed, cells.index, cells.columns[numeric]),
        pd.DataFrame(texts, cells.index, cells.columns[~numeric], dtype=str),
        notes,
    )


def read_counts(
    source: TableSource, columns: Mapping[str, str] | None = None
) -> tuple[Table, dict[tuple[str, str], np.ndarray]]:
    """The newly found cells at each step, for each subject and region."""
    table = read_table(source, _COUNT_ROLES, required=("step", "count"), columns=columns)
    refuse_summaries(table, "subject", "region", "step")
    rows = pd.DataFrame({role: table.numbers(role, required=True) for role in ("step", "count")})
    wrong = (rows["count"] < 0) | (rows["count"] % 1 != 0) | (rows["count"] > 1e12)
    table.check(wrong, "count", "is no count. Give whole numbers from 0 to 10¹².")
    notes: list[str] = []
    for role, default in (("subject", "counts"), ("region", "WT")):
        rows[role] = read_labels(table, role, notes) if role in table.mapping else default
    for note in notes:
        progress.note(f"{table.name}: {note}")
    series = {}
    for (subject, region), own in rows.sort_values("step").groupby(["subject", "region"]):
        gaps = own["step"].diff().dropna()
        table.check(gaps == 0, "step", "is the step of another row. Give one count per step.")
        uneven = gaps > 1.001 * gaps.min()
        table.check(uneven, "step", "follows a gap. Give every step, with 0 if nothing was found.")
        if len(own) > MAX_STEPS:
            raise table.refusal(f"{subject} has over {MAX_STEPS} steps. Merge neighbouring steps.")
        series[str(subject), str(region)] = own["count"].to_numpy()
    return table, series

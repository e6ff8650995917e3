"""Step 3 of reading sizes: volumes or calipers, their units, marks for limits, and weights."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from difftumor.io import events, units, values
from difftumor.io.headers import SIDES, heading_key
from difftumor.io.measurements import TUMOR_KEYS, Measurements
from difftumor.io.messages import format_list
from difftumor.io.tables import Table

BELOW, ABOVE = -1, 1
_BOUND = r"^(?:[<>]=?|[≤≥])\s*(?=[\d.,])"
_TIMES = r"(?<=[\dm]) ?[xX×*] ?(?=\d)"
_CELL_COLUMNS = ["text", "unit", "row", "column"]


class Sizes(NamedTuple):
    """The measured sizes.

    Attributes:
        frame: One row of the measurements per size, with `volume`, and `censoring` as `BELOW`, 0
            or `ABOVE`. A censored `volume` is its limit, or NaN for `BLQ`.
        unit: That of `volume`; empty if the table states none.
    """

    frame: pd.DataFrame
    unit: str


def read_sizes(data: Measurements, frame: pd.DataFrame, unit: str | None) -> Sizes:
    """Read the volumes in `frame`, or else compute them from its calipers.

    Args:
        unit: That of the result, and of volumes that state none. With None the table's unit is
            kept, even if it is one of length or area.
    """
    table, notes = data.table, data.notes
    rows = _drop_excluded(frame[frame["is_size"]], notes)
    keys = [*TUMOR_KEYS, "day"]
    # The n-th length of a tumor and day belongs to its n-th width.
    rows = rows.assign(repeat=rows.groupby([*keys, "measure"]).cumcount())
    slot = rows.groupby([*keys, "repeat"], sort=False).ngroup()
    slots = rows[~slot.duplicated()]
    cells = {
        str(measure): own[_CELL_COLUMNS]
        .set_axis(slot[own.index])
        .reindex(range(len(slots)))
        .set_axis(slots.index)
        .fillna({"text": "", "unit": "", "row": slots["row"], "column": slots["column"]})
        .astype({"row": int})
        for measure, own in rows.groupby("measure")
    }
    has_calipers = {"length", "width"} <= set(cells)
    if "volume" in cells and has_calipers:
        if values.is_missing(cells["volume"]["text"].replace(values.UNCALCULATED, "")).all():
            del cells["volume"]
        else:
            cells["volume"] = _drop_formula_zeros(cells, notes)
    if "volume" in cells and cells["volume"]["text"].str.contains(_TIMES).any():
        cells = _split_sides(cells["volume"])
    if "volume" in cells:
        volume, censoring, unit = _read_volumes(table, cells["volume"], unit, notes)
    elif {"length", "width"} <= set(cells):
        volume, censoring = _compute_caliper_volumes(table, cells, notes)
        unit = unit or "mm3"
        volume /= units.MM3[unit]
    else:
        raise table.refusal(f"it has only a {' and a '.join(cells)}. Give a length and a width.")
    if "cens" in table.mapping:
        flags = events.read_event_column(table, "cens")[slots.index]
        table.check(~flags.isin([-1, 0, 1]), "cens", "is not -1, 0 or 1. Correct it.")
        censoring = censoring.mask((flags != 0) & volume.notna(), -flags).astype(int)
    source = cells["volume" if "volume" in cells else "length"]
    slots = slots.assign(
        volume=volume, censoring=censoring, row=source["row"], column=source["column"]
    )
    kept = slots[volume.notna() | (censoring != 0)]
    if kept.empty:
        raise table.refusal("it holds no volume. Check that the right columns were found.")
    if empty_count := len(slots) - len(kept):
        notes.append(f"Cells with no volume count as not measured: {empty_count} of them.")
    named = slots[slots["tumor"].isin(kept["tumor"])]
    names, kept_names = (
        set(map(" ".join, part[TUMOR_KEYS].drop_duplicates().to_numpy())) for part in (named, kept)
    )
    if never := sorted(name.strip() for name in names - kept_names):
        notes.append(f"Left out, because never measured: {format_list(never)}.")
    return Sizes(kept, unit)


def read_weights(data: Measurements, frame: pd.DataFrame) -> pd.DataFrame:
    """`arm`, `subject`, `day` and `weight`, in the smallest unit that the table uses."""
    rows = frame[(frame["measure"] == "weight") & ~values.is_missing(frame["text"])]
    text, grams = units.split_cells(rows["text"], units.GRAMS)
    weight, unclear = values.parse_numbers(text, data.table.separator, data.table.decimal_mark)
    is_valid = (weight > 0) & ~unclear
    if (is_invalid := ~is_valid & ~text.str.fullmatch(values.NOT_MEASURED)).any():
        data.notes.append(f"Cells left out as no body weight: {_format_cells(rows[is_invalid])}.")
    rows = rows.assign(weight=weight * (grams / grams.min()).fillna(1))[is_valid]
    return rows.groupby(["arm", "subject", "day"], as_index=False)[["weight"]].mean()


def _format_cells(cells: pd.DataFrame) -> str:
    first = cells.head(10)[["text", "row", "column"]].to_numpy()
    listed = ", ".join(f"{text!r} (row {row}, column {column!r})" for text, row, column in first)
    return listed + f" and {len(cells) - len(first)} more" * (len(cells) > len(first))


def _drop_excluded(rows: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """Empty the cells that say that nothing was measured, or that Prism marks as excluded."""
    texts = rows["text"].drop_duplicates()
    words = texts[~texts.str.fullmatch(values.NUMBER) & ~values.is_missing(texts)]
    is_starred = rows["text"].isin(words[words.str.fullmatch(r".*\d ?\*")])
    is_absent = rows["text"].isin(words[words.str.fullmatch(values.NOT_MEASURED)])
    if is_starred.any():
        notes.append(
            f"Left out, because a star marks an excluded value: {_format_cells(rows[is_starred])}. "
            "Delete a star to keep its value."
        )
    if is_absent.any():
        notes.append(f"These texts count as not measured: {format_list(rows['text'][is_absent])}.")
    return rows.assign(text=rows["text"].mask(is_starred | is_absent, ""))


def _drop_formula_zeros(cells: dict[str, pd.DataFrame], notes: list[str]) -> pd.DataFrame:
    """A formula for the volume gives 0 beside empty calipers."""
    volume = cells["volume"]
    is_empty = values.is_missing(cells["length"]["text"]) & values.is_missing(
        cells["width"]["text"]
    )
    is_zero = is_empty & volume["text"].str.fullmatch(r"0(?:[.,]0*)?")
    if is_empty.all():
        return volume
    if is_zero.any():
        notes.append(
            f"{is_zero.sum()} volumes of 0 stand beside empty calipers, and count as not "
            f"measured: {_format_cells(volume[is_zero])}."
        )
    if (is_absent := ~is_empty & values.is_missing(volume["text"])).any():
        notes.append(
            f"Calipers without a volume are left out: {_format_cells(cells['length'][is_absent])}."
        )
    return volume.assign(text=volume["text"].mask(is_zero, ""))


def _read_volumes(
    table: Table, cells: pd.DataFrame, unit: str | None, notes: list[str]
) -> tuple[pd.Series, pd.Series, str]:
    stated = list(dict.fromkeys(map(units.word_key, filter(None, cells["unit"].unique()))))
    unit = unit or (stated[0] if stated else "mm3")
    scales = units.MM3 if unit in units.MM3 else {unit: 1.0}
    volume, censoring, sizes = _parse_cells(table, cells, scales, scales[unit])
    factors = sizes.fillna(scales[unit]) / scales[unit]
    if (factors != 1).any():
        first = int((factors != 1).argmax())
        notes.append(
            f"The volumes under {cells['column'].iloc[first]!r} are multiplied by "
            f"{factors.iloc[first]:g} for their unit."
        )
    return volume * factors, censoring, unit if sizes.notna().any() else ""


def _parse_cells(
    table: Table, cells: pd.DataFrame, scales: units.Sizes, default_scale: float
) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Each cell's number, its censoring, and the scale of its unit; NaN if it states none."""
    text = cells["text"]
    words = [word for word in text.unique() if not word[:1].isdigit()]
    bounds = {w: ABOVE if w[0] in ">≥" else BELOW for w in words if re.match(_BOUND, w)}
    unstated = dict.fromkeys(filter(values.BELOW_LIMIT.fullmatch, words), BELOW)
    censoring = text.map(bounds | unstated).fillna(0).astype(int)
    if bounds or unstated:
        text = text.mask(text.isin(list(unstated)), "").str.replace(_BOUND, "", regex=True)
    text, sizes = units.split_cells(text, scales)
    numbers = table.numbers(cells, text)
    table.check(numbers < 0, cells, "is negative. Correct it, or leave it empty.")
    stated = cells["unit"].map({u: scales.get(units.word_key(u)) for u in cells["unit"].unique()})
    for unit, column in cells.loc[stated.isna() & (cells["unit"] != ""), ["unit", "column"]][
        :1
    ].values:
        cause = f"the unit {unit!r} is unknown here. Use one of: {', '.join(scales)}."
        raise table.refusal(cause, column=column)
    sizes = sizes.fillna(stated.astype(float))
    # A unit that only some cells state cannot be told from a slip.
    if scales is not units.MM and (sizes.dropna() != default_scale).any():
        table.check(sizes.isna() & (numbers > 0), cells, units.UNLIKE_OTHERS)
    return numbers, censoring, sizes


def _split_sides(cells: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Cells such as `10 x 5`, as those of each side. A unit at the end holds for all."""
    parts = cells["text"].str.split(_TIMES, n=2, expand=True, regex=True).fillna("")
    unit = cells["text"].str.extract(r"\d ?([cm]m)$")[0].fillna("")
    return {
        side: cells.assign(text=parts[index] + unit.where(parts[index].str.contains(r"\d$"), ""))
        for index, side in enumerate(SIDES[: parts.shape[1]])
    }


def _compute_caliper_volumes(
    table: Table, cells: dict[str, pd.DataFrame], notes: list[str]
) -> tuple[pd.Series, pd.Series]:
    sides, flags = {}, []
    for side in SIDES:
        if side in SIDES[:2] or (
            side in cells and not values.is_missing(cells[side]["text"]).all()
        ):
            numbers, censoring, scales = _parse_cells(table, cells[side], units.MM, 1.0)
            sides[side] = numbers * scales.fillna(1.0)
            flags.append(censoring)
    censoring = pd.Series(np.sign(np.sum(flags, axis=0)), flags[0].index)
    is_measured = np.any([size > 0 for size in sides.values()], axis=0)
    for side, size in sides.items():
        cause = f"gives no {side}, but there is another side. Give all sides or none."
        table.check(size.isna() & is_measured & (censoring == 0), cells[side], cause)
    length, width, *height = sides.values()
    # A clinical table can have the patient's height.
    if height and heading_key(heading := cells["height"]["column"].iloc[0]) == "height":
        ratio = (height[0] / np.maximum(length, width)).median()
        if not 0.1 < ratio < 1.5:
            cause = "it does not fit length and width. Delete it, or head it 'tumor height'."
            raise table.refusal(cause, column=heading)
    formula = "length × width × height" if height else "long × short²"
    notes.append(f"Volumes are π/6 × {formula}, from the calipers.")
    volume = np.pi / 6 * length * width * (height[0] if height else np.minimum(length, width))
    return volume.mask(length == 0, 0.0), censoring

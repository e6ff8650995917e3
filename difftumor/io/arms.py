"""Step 3 of reading sizes: each animal's arm, from the columns that divide the animals."""

import re

import numpy as np
import pandas as pd

from difftumor.io import headers, units, values
from difftumor.io.headers import heading_key, match_default_role
from difftumor.io.labels import unify_spellings
from difftumor.io.layout.blocks import BLOCK, CAGE, PANEL
from difftumor.io.measurements import Measurements, find_column, list_unused
from difftumor.io.messages import format_list
from difftumor.io.roles import HOUSING, count_groups

_SITE_NAME = (
    r"(?i)(?:t|tumou?r|lesion|site)?\W*\w?|.*(?:left|right|flank|prim|second|dist|lateral).*"
)
_NUMBERED_NAME = r"^(.*?)(?:[\W_]*(?:mouse|animal|rat|rep|no|#)?[\W_]*\d+|$)$"
_NUMBERED_TREATMENT = re.compile(r"(?i)(?:treatment|trt|drug|agent)[ _.]?[1-4ab]")
_OUTCOME = re.compile(
    r"(?i)note|comment|remark|status|respon|death|dead|event|cens|reason|surviv|end"
)
_COLUMNS = ["arm", "subject", "stratum", "treatment", "dose"]


def assign_arms(
    data: Measurements, by: str | None, *, compare_arms: bool
) -> tuple[pd.DataFrame, str]:
    """`data.frame` with its final `arm` and `subject`, and `stratum`, `treatment` and `dose`.

    Rows that belong to no animal with a size are dropped. Also returns the unit of the doses.

    Args:
        by: The column of strata, "none", or None to use a column that names tumor models.
        compare_arms: Whether to divide the arms by strata and doses, and to caution about the
            columns that would divide them further.
    """
    table, frame = data.table, data.frame
    by_column = find_column(table, by, "--by") if by and by.lower() != "none" else None
    qualifiers = list(dict.fromkeys([*data.qualifiers, *filter(None, [by_column])]))
    if by is None and compare_arms and _is_model_column(data):
        qualifiers.append(table.mapping["tumor"])
    cells = table.cells.assign(
        **{name: unify_spellings(table.cells[name], name, data.notes) for name in qualifiers}
    )
    keys = frame[["arm", "subject"]].add_prefix("\0").join(cells[qualifiers])
    animal_index = _match_animals(keys, frame["has_size"])
    _describe_unmatched(data, animal_index.isna())
    frame, animal_index = frame[animal_index.notna()], animal_index.dropna().astype(int)
    animals = frame[frame["has_size"]].groupby(animal_index)
    animals = animals[["arm", "subject"]].first().assign(stratum="", dose=np.nan)
    candidates = [*list_unused(table), *qualifiers, *filter(None, [table.mapping.get("dose")])]
    attributes = get_constant_columns(
        cells.loc[frame.index[frame["is_size"]], list(dict.fromkeys(candidates))],
        animal_index,
    ).reindex(animals.index, fill_value="")
    used, dose_unit = {table.mapping.get("dose", "")}, ""
    animals["treatment"] = animals["arm"]
    if compare_arms:
        before = set(attributes)
        if by_column:
            animals["stratum"] = attributes.pop(by_column) if by_column in attributes else ""
        if not animals["arm"].any():
            _infer_arms(data, animals, attributes)
        _name_numbered_arms(animals, attributes)
        if by is None:
            _infer_strata(data, animals, attributes)
        dose_unit = _divide_arms(data, animals, attributes)
        if by_column or animals["stratum"].any():
            _check_strata(data, animals)
            animals["arm"] = (animals["stratum"] + ": " + animals["arm"]).str.removesuffix(": ")
        _describe_dividing(data, animals, attributes)
        _describe_moved(data, frame)
        used = before - set(attributes)
    used |= _qualify_subjects(data, animals, keys.loc[frame.index].groupby(animal_index).first())
    if unused := [heading for heading in dict.fromkeys(candidates) if heading not in used]:
        data.notes.append(f"These columns are not used: {format_list(unused)}.")
    labels = animals.loc[animal_index, _COLUMNS].set_axis(frame.index)
    return frame.assign(**{name: labels[name] for name in _COLUMNS}), dose_unit


def get_constant_columns(cells: pd.DataFrame, groups: pd.Series) -> pd.DataFrame:
    """For each group, its label in those columns that have at most one per group."""
    stated = cells.mask(cells.isin(("", "."))).groupby(groups)
    constant = stated.first().loc[:, (stated.nunique() <= 1).all()]
    return constant.loc[:, constant.notna().any()].fillna("")


def _is_model_column(data: Measurements) -> bool:
    """Whether a column headed `Tumor` names tumor models, and not the tumors of one animal."""
    if heading_key(data.table.mapping.get("tumor", "")) not in ("tumor", "tumour"):
        return False
    rows = data.frame[data.frame["is_size"]]
    names = rows["tumor"].drop_duplicates()
    is_shared = 1 < len(names) <= count_groups(rows, ["arm", "subject", "tumor"]) / 3
    return is_shared and not names.str.fullmatch(_SITE_NAME).any()


def _match_animals(keys: pd.DataFrame, has_size: pd.Series) -> pd.Series:
    """Number the animals with a size. Other rows match one by those of their keys that are set."""
    animals = keys[has_size].drop_duplicates()
    animals = animals.assign(**{"\0index": np.arange(len(animals))})
    index = keys.merge(animals, how="left")["\0index"].set_axis(keys.index)
    unmatched = keys[index.isna()]
    is_set = (unmatched != "") & (unmatched != ".")
    for _, rows in unmatched.groupby([is_set[name] for name in keys]):
        names = list(keys.columns[is_set.loc[rows.index[0]]])
        if "\0subject" in names:
            unique = animals.drop_duplicates(names, keep=False)[[*names, "\0index"]]
            index[rows.index] = rows[names].merge(unique, how="left")["\0index"].to_numpy()
    return index


def _describe_unmatched(data: Measurements, is_unmatched: pd.Series) -> None:
    if is_unmatched.all():
        raise data.table.refusal("it holds no volume. Check that the right columns were found.")
    rows = data.frame[is_unmatched & (data.frame["subject"] != "")]
    names = (rows["arm"] + " " + rows["subject"]).str.strip()
    is_weight = (rows["measure"] == "weight") & ~names.isin(names[rows["measure"] != "weight"])
    if (~is_weight).any():
        data.notes.append(f"Left out, because never measured: {format_list(names[~is_weight])}.")
    if is_weight.any():
        listed = format_list(names[is_weight])
        data.notes.append(f"Weights left out, because they match no animal with a tumor: {listed}.")


def _find_dividing(animals: pd.DataFrame, attributes: pd.DataFrame) -> list[str]:
    """The columns that divide an arm, and whose values animals share."""
    groups = animals[["stratum", "arm"]].add_prefix("\0").join(attributes)
    count = count_groups(groups, ["\0stratum", "\0arm"])
    return [
        heading
        for heading in attributes.columns
        if count_groups(groups, ["\0stratum", "\0arm", heading]) > count
        and attributes[heading].nunique() <= len(animals) / 2
    ]


def _infer_arms(data: Measurements, animals: pd.DataFrame, attributes: pd.DataFrame) -> None:
    """Without a column named like the arm: a column that divides the animals, or their names."""
    dividing = [
        heading
        for heading in _find_dividing(animals, attributes)
        if attributes[heading].all() and not _OUTCOME.search(heading)
    ]
    with_control = [heading for heading in dividing if headers.has_control(attributes[heading])]
    others = [heading for heading in dividing if not HOUSING.search(heading)]
    stems = animals["subject"].str.extract(_NUMBERED_NAME, flags=re.IGNORECASE)[0]
    # pandas reads `IL-2, IL-2` as `IL-2, IL-2.1`.
    stems = stems.mask((animals["subject"] + ".1").isin(animals["subject"]), animals["subject"])
    has_stems = 1 < stems.nunique() <= len(stems) / 2 and stems.all()
    if numbered := list(filter(_NUMBERED_TREATMENT.fullmatch, dividing)):
        arms, source = attributes.pop(numbered[0]), f"the column {numbered[0]!r}"
    elif len(with_control) == 1:
        arms, source = attributes.pop(with_control[0]), f"the column {with_control[0]!r}"
    elif has_stems and (headers.has_control(stems) or not others):
        arms, source = stems, "the beginnings of the animals' names"
    elif headers.has_control(animals["subject"]) and len(animals) > 1 and stems.nunique() > 1:
        arms, source = animals["subject"], "the names of the series"
        data.cautions.append(
            "Each arm has one series. If these are means, give each animal's values."
        )
    elif len(others) == 1 and others[0] != data.table.mapping.get("dose"):
        arms, source = attributes.pop(others[0]), f"the column {others[0]!r}"
    elif len(others) > 1:
        raise data.table.refusal(
            f"no column is named like the arm, and {format_list(others)} each divide the animals. "
            "Choose one with --column arm=NAME."
        )
    else:
        return
    animals["arm"] = animals["treatment"] = arms
    (data.notes if headers.has_control(arms) else data.cautions).append(
        f"No column is named like the arm, so the arms are taken from {source}: "
        f"{format_list(arms)}."
    )


def _name_numbered_arms(animals: pd.DataFrame, attributes: pd.DataFrame) -> None:
    """Add to arms such as `G1` the description that names one of them a control."""
    if not animals["arm"].str.fullmatch(r"(?i)(?:group|grp|g)?\W*\d+").all():
        return
    for heading in attributes.columns:
        labels = attributes[heading]
        if headers.has_control(labels) and labels.groupby(animals["arm"]).nunique().eq(1).all():
            names = (animals["arm"] + " " + attributes.pop(heading)).str.strip()
            animals["arm"] = animals["treatment"] = names
            return


def _infer_strata(data: Measurements, animals: pd.DataFrame, attributes: pd.DataFrame) -> None:
    """Use the columns that name tumor models or experiments, if each has arms to compare."""
    for heading in sorted(attributes, key=lambda own: own in (BLOCK, PANEL)):
        labels = attributes[heading]
        is_model = match_default_role(heading)[0] in ("stratum", "tumor", "subject")
        if not (is_model or heading in (BLOCK, PANEL)) or not labels.all():
            continue
        strata = (animals["stratum"] + ", " + labels).str.removeprefix(", ")
        arms = animals["arm"].groupby(strata)
        is_divided = heading == PANEL or heading in _find_dividing(animals, attributes[[heading]])
        is_divided |= arms.agg(headers.has_control).all()
        is_replicated = len(animals) >= 1.5 * arms.nunique().sum()
        has_comparisons = (arms.nunique() > 1).mean() >= (0.5 if is_model else 1)
        if heading == BLOCK:
            has_comparisons &= not labels.str.contains(CAGE).any()
        is_new = strata.nunique() > animals["stratum"].nunique()
        if is_new and is_divided and is_replicated and (has_comparisons or heading == PANEL):
            animals["stratum"] = strata
            del attributes[heading]
            data.notes.append(
                f"Each {heading!r} is analysed apart: {format_list(labels)}. Use --by none to pool "
                f"them, or --where to select one."
            )


def _check_strata(data: Measurements, animals: pd.DataFrame) -> None:
    if not animals["stratum"].all():
        names = format_list(animals["subject"][animals["stratum"] == ""], 5)
        raise data.table.refusal(f"the column of --by is empty for {names}. Fill it in.")


def _divide_arms(data: Measurements, animals: pd.DataFrame, attributes: pd.DataFrame) -> str:
    """Add a second treatment or a dose to the names of the arms it divides. Return its unit."""
    dose_heading, dose_unit = data.table.mapping.get("dose", ""), ""
    treatments = [
        heading
        for heading in attributes.columns
        if match_default_role(heading)[0] == "arm" or _NUMBERED_TREATMENT.fullmatch(heading)
    ]
    for heading in [h for h in treatments if not HOUSING.search(h)] + [dose_heading]:
        if heading not in attributes:
            continue
        labels = attributes[heading].str.replace(r"^(\d+)\.0$", r"\1", regex=True)
        is_divided = labels.groupby(animals["arm"]).transform("nunique") > 1
        is_number = labels.str.fullmatch(values.NUMBER.pattern)
        if heading == dose_heading:
            parts = labels.str.extract(r"^(\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?) ?([^\W\d].*)?$")
            dose_unit = units.split_heading(heading)[1] or "".join(parts[1].dropna()[:1])
            dose_unit = dose_unit or "mg/kg" * heading_key(heading).endswith(("mgkg", "mpk"))
            if heading not in _find_dividing(animals, attributes[[heading]]) and is_divided.any():
                continue  # each animal's own amount, from its weight
            if parts[1].nunique() < 2:
                animals["dose"] = parts[0].str.replace(",", ".").astype(float)
            suffixes = labels.mask(
                is_number, labels + f" {dose_unit}" if dose_unit else "dose " + labels
            )
        elif heading in _find_dividing(animals, attributes[[heading]]):
            suffixes = "+ " + labels.mask(
                is_number | (labels.str.len() < 2), f"{heading} " + labels
            )
        else:
            continue
        is_divided &= labels != ""
        animals["arm"] = animals["arm"].mask(
            is_divided, (animals["arm"] + " " + suffixes).str.strip()
        )
        if heading != dose_heading or not animals["treatment"].any():
            animals["treatment"] = animals["arm"]
        del attributes[heading]
        if is_divided.any():
            data.notes.append(
                f"{heading!r} divides arms: {format_list(animals['arm'][is_divided])}."
            )
    return dose_unit


def _describe_dividing(data: Measurements, animals: pd.DataFrame, attributes: pd.DataFrame) -> None:
    for heading in _find_dividing(animals, attributes):
        (data.notes if _OUTCOME.search(heading) else data.cautions).append(
            f"The column {heading!r} divides the animals of an arm "
            f"({format_list(attributes[heading], 4)}), and is not used. Analyse its values apart "
            f"with --by {heading!r}, or select one with --where."
        )


def _describe_moved(data: Measurements, frame: pd.DataFrame) -> None:
    """Caution about a name that is in two arms, but never on the same day."""
    rows = frame[frame["has_size"]]
    visits = rows[["subject", "arm", "day"]].drop_duplicates().groupby("subject")
    is_moved = (visits["arm"].nunique() > 1) & (visits["day"].nunique() == visits.size())
    if is_moved.any():
        data.cautions.append(
            f"{format_list(is_moved.index[is_moved], 10)}: the arm changes from one day to "
            "another, and each arm counts as an animal of its own. If it is one animal, give it "
            "one arm."
        )


def _qualify_subjects(data: Measurements, animals: pd.DataFrame, keys: pd.DataFrame) -> set[str]:
    """Prefix the names that several animals of one arm share. Return the columns used for that."""
    used = set()
    for heading in keys.columns[2:]:
        names = animals[["arm", "subject"]]
        if count_groups(names.assign(label=keys[heading]), [*names, "label"]) > count_groups(
            names, list(names)
        ):
            animals["subject"] = keys[heading] + " / " + animals["subject"]
            data.notes.append(f"Subjects are told apart by {heading!r} as well as by name.")
            used.add(heading)
    return used

"""What the rows and columns of labels around a cross table mean."""

import re
from dataclasses import dataclass, field

import numpy as np

from difftumor.io import headers
from difftumor.io.headers import OTHER, SIZES, Header, match_role
from difftumor.io.layout import blocks

PARTS = ("measure", "site", "unit")
_ANIMAL = re.compile(r"(?i)(?:m|mouse|mice|animal|rat|#|no)\W*\d+")
_DECIMAL = re.compile(r"[-+]?\d+[.,]\d+")


@dataclass(eq=False)
class Level:
    """One row or column of labels, with a text for each row or column of values.

    Attributes:
        name: Its heading, or else its coordinate or the role that its position gives it.
        role: The role that its heading names.
        is_identifier: Whether it tells single animals apart.
        texts: As written; `filled` has each label carried forward.
    """

    name: str
    has_heading: bool
    role: str
    texts: np.ndarray
    is_identifier: bool = False
    filled: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.filled = self.texts


@dataclass
class Side:
    """The labels along one side of a cross table, with an entry per row or column of values.

    Attributes:
        levels: Those that hold names, from the outermost to the innermost.
        parts: The `PARTS` that the other levels state.
        is_summary: Whether an entry is a statistic of others, or a measure that is not read.
    """

    levels: list[Level]
    parts: dict[str, np.ndarray]
    is_summary: np.ndarray
    titles: list[str]


def build_level(
    headings: list[str], coordinate: str, texts: np.ndarray, selected: dict[str, str]
) -> Level:
    """A level under the one of `headings` that names a role, or else under the last."""
    candidates = [part.strip() for text in headings for part in (text, *re.split(r"[/\\]", text))]
    for heading in [coordinate, *candidates]:
        if (role := match_role(heading, selected)[0]) not in ("", "time"):
            return Level(heading, True, role, texts)
    return Level(headings[-1] if headings else coordinate, bool(headings), "", texts)


def interpret_side(
    levels: list[Level], has_value: np.ndarray, is_gap: np.ndarray, initial: list[Header]
) -> Side:
    """Separate the measures, sites and summaries in `levels` from the names.

    Args:
        is_gap: Whether an entry is an empty row or column.
        initial: What each entry's own header states, where it has one.
    """
    count = len(has_value)
    parts = {p: np.array([getattr(h, p) for h in initial] or [""] * count, object) for p in PARTS}
    side = Side([], parts, np.zeros(count, bool), [])
    has_outer_label = is_gap.copy()
    for level in levels:
        is_own = level.texts != ""
        if summaries := _find_summary_labels(level):
            # The name of a statistic holds until the next label in this level or an outer one.
            marked = np.where(~is_own & has_outer_label, "-", level.texts)
            is_summary = np.isin(blocks.fill_forward(marked), list(summaries))
            side.is_summary |= is_summary
            level.texts = np.where(is_summary, "", level.texts)
        has_outer_label |= is_own
        is_used = has_value & ~side.is_summary
        level.filled = _fill_level(level.texts, is_gap)
        if not _extract_parts(level, side, is_used) and level.texts[~side.is_summary].any():
            side.levels.append(level)
    side.is_summary |= side.parts["measure"] == OTHER
    is_used = has_value & ~side.is_summary
    # Each animal's first entry: that with the first measure and site.
    kind = side.parts["measure"] + side.parts["site"]
    is_lead = is_used & (kind == kind[is_used.argmax()])
    for level in list(side.levels):
        _classify_level(level, is_lead, is_used)
        distinct = set(level.texts[~side.is_summary]) - {""}
        is_title = len(distinct) == 1 and level.texts[: is_used.argmax() + 1].any()
        if is_title and not level.role and not level.has_heading:
            side.levels.remove(level)
            side.titles.extend(distinct)
    return side


def find_unlabelled_means(side: Side, numbers: np.ndarray) -> np.ndarray:
    """The entries without a name that hold the mean of those before them, or follow such."""
    is_mean = np.zeros(len(numbers), bool)
    identifiers = [level for level in side.levels if level.is_identifier]
    if len(set(side.parts["measure"] + side.parts["site"])) > 1:
        return is_mean
    groups = [level.filled for level in side.levels if not level.is_identifier]
    total, count = np.zeros((2, numbers.shape[1]))
    previous, previous_group, follows_mean = numbers[0], None, False
    for index in np.flatnonzero(np.isfinite(numbers).any(axis=1) & ~side.is_summary):
        row, group = numbers[index], [labels[index] for labels in groups]
        is_named = any(level.texts[index] for level in identifiers)
        if group != previous_group or (follows_mean and is_named):
            total, count, follows_mean = total * 0, count * 0, False
        is_compared = np.isfinite(row) & (count >= (2 if identifiers else 3))
        if not is_named and is_compared.sum() > 1 and not follows_mean:
            values, means = row[is_compared], (total / np.maximum(count, 1))[is_compared]
            tolerance = 0.51 if (values % 1 == 0).all() else np.minimum(0.051, 0.005 * means)
            is_distinct = (np.abs(values - previous[is_compared]) > 2 * tolerance).any()
            follows_mean = bool(is_distinct and (np.abs(values - means) <= tolerance).all())
        is_mean[index] = follows_mean
        total, count = total + np.nan_to_num(row), count + np.isfinite(row)
        previous, previous_group = row, group
    return is_mean


def assign_roles(series: Side, times: Side, replicate_count: int) -> None:
    """Give roles to the levels whose headings name none.

    Args:
        replicate_count: The usual number of values with one time, measure and site in a series.
    """
    levels = [level for level in (*times.levels, *series.levels) if not _is_remark_level(level)]
    has_subject = any(level.role == "subject" for level in levels)
    # With replicates under each time, they are the animals and each series is an arm.
    is_pair = replicate_count == 2 and not _has_arm(series)
    for side in [series] if replicate_count == 1 else [times, series] if is_pair else [times]:
        identifiers = [
            level
            for level in side.levels[::-1]
            if level in levels
            and level.is_identifier
            and (level.role in ("", "tumor") or (level.role == "arm" and _is_numbered(level)))
        ]
        if identifiers and not has_subject:
            subject = max(identifiers, key=_rank_as_subject)
            subject.role = subject.name = "subject"
            has_subject = True
    groups = [
        level
        for level in levels
        if not level.role
        and (
            headers.has_control(level.texts)
            or not (level.has_heading or _is_numeric(level, has_subject))
        )
    ]
    if groups and all(level.role != "arm" for level in levels):
        arm = max(reversed(groups), key=lambda level: headers.has_control(level.texts))
        arm.role = arm.name = "arm"
    # Another level without a heading names a tumor model over the arms, or a treatment under them.
    arm_index = next((index for index, level in enumerate(levels) if level.role == "arm"), 0)
    for level in groups:
        if not (level.role or level.has_heading or level.is_identifier) and all(level.filled[1:-1]):
            level.name = blocks.BLOCK if levels.index(level) < arm_index else "treatment 2"


def _rank_as_subject(level: Level) -> tuple[bool, bool, int]:
    return not level.role, not headers.has_control(level.texts), len(set(level.texts))


def _find_summary_labels(level: Level) -> set[str]:
    """The labels of entries that are no animals: statistics, and doses or weights among names."""
    is_statistic_column = level.has_heading and headers.find_statistics([level.name])
    if level.role in ("dose", "stratum") or _is_remark_level(level) or is_statistic_column:
        return set()
    summaries = headers.find_statistics(level.texts)
    for text in set(level.texts) if level.role or level.has_heading else ():
        header = headers.parse_header(text) if not text.isdigit() else Header()
        is_weight = bool(level.role) and header.measure == "weight" and not header.remainder
        if is_weight or headers.match_default_role(text)[0] == "dose":
            summaries.add(text)
    return summaries


def _has_arm(side: Side) -> bool:
    return any(level.role == "arm" or headers.has_control(level.texts) for level in side.levels)


def _is_numbered(level: Level) -> bool:
    """Whether the labels are like `Vehicle 1`, `Vehicle 2` or `M1`, and not like `Group 1`."""
    labels = [text for text in level.texts if text]
    stems = [re.sub(r"[\W_]*\d+$", "", text) for text in labels]
    is_animal = all(map(_ANIMAL.fullmatch, labels))
    return is_animal or (
        1 < len(set(stems)) <= len(stems) / 2
        and headers.has_control(stems)
        and sum(headers.has_control([stem]) for stem in stems) > 1
    )


def _is_numeric(level: Level, has_subject: bool) -> bool:
    """Whether a level is a row index or holds measurements, which name no arm."""
    labels = [text for text in level.texts if text]
    is_index = level.is_identifier and has_subject and len(set(labels)) == len(labels)
    return is_index or len(set(filter(_DECIMAL.fullmatch, labels))) > 0.8 * len(level.texts)


def _is_remark_level(level: Level) -> bool:
    return bool(re.search(r"(?i)note|comment|remark|observation", level.name))


def _fill_level(texts: np.ndarray, is_gap: np.ndarray) -> np.ndarray:
    """Carry labels forward. The only label between two gaps also holds for those before it."""
    filled = blocks.fill_forward(texts)
    for indices in np.split(np.arange(len(texts)), np.flatnonzero(is_gap)):
        labels = set(texts[indices]) - {""}
        if len(labels) == 1 and (is_gap.any() or texts[: len(texts) // 2 + 1].any()):
            filled[indices] = labels.pop()
    return filled


def _extract_parts(level: Level, side: Side, is_used: np.ndarray) -> bool:
    """Move a level's measures, sites and units to `side.parts`. Return whether no name remains."""
    if level.role or _is_remark_level(level):
        return False
    distinct = list(dict.fromkeys(filter(None, level.filled[is_used])))
    parsed = dict(zip(distinct, headers.parse_headers(distinct), strict=True))
    pure = [h for h in parsed.values() if not (h.remainder or h.time)]
    measures = [h.measure for h in parsed.values() if h.measure]
    # An arm's name can hold a word such as `weight`, so a part of the labels is not enough.
    is_caption = not level.has_heading and 2 * (level.texts[is_used] == "").sum() >= is_used.sum()
    has_measures = any(header.measure in (*SIZES, "weight") for header in pure) or (
        sum(measure in SIZES for measure in measures) >= len(distinct) / 3 > 0
        or (bool(measures) and is_caption and not headers.has_control(distinct))
    )
    has_sites = len({h.site for h in parsed.values()}) > 1 and all(h.site for h in parsed.values())
    if re.search(r"(?i)ear|mark|notch|punch", level.name):
        has_sites = False
    is_units = bool(distinct) and all(
        headers.parse_header(f"({t})").remainder == "" for t in distinct
    )
    if not (has_measures or has_sites or (is_units and any(map(str.isalpha, "".join(distinct))))):
        return False
    if is_units and not has_measures and not has_sites:
        parsed = {text: headers.parse_header(f"({text.strip('()[]')})") for text in distinct}
    is_pure = len(pure) >= len(distinct) / 2 or is_units
    if is_pure and has_measures:
        parsed = {t: h if h.measure else h._replace(measure=OTHER) for t, h in parsed.items()}
    for part in PARTS:
        stated = np.array([getattr(parsed.get(t, Header()), part) for t in level.filled], object)
        if part == "measure":  # `Volume` over `Length` is a length; `Relative` over any is OTHER
            is_generic = np.isin(side.parts[part], ("", "volume"))
            stated = np.where(is_generic | (stated == OTHER), stated, "")
        side.parts[part] = np.where(stated != "", stated, side.parts[part])
    names = {text: header.remainder or header.time for text, header in parsed.items()}
    level.texts, level.filled = (
        np.array([names.get(text, "") for text in texts], object)
        for texts in (level.texts, level.filled)
    )
    return is_pure


def _classify_level(level: Level, is_lead: np.ndarray, is_used: np.ndarray) -> None:
    """Decide whether a level names single animals, and keep the fill only where it applies."""
    leads = level.texts[is_lead]
    labels = [text for text in leads if text]
    has_repeats = bool(((leads[1:] == leads[:-1]) & (leads[1:] != "")).any())
    is_dense = len(labels) > 0.6 * len(leads) and not has_repeats
    is_measured = level.has_heading and not level.role and any(map(_DECIMAL.fullmatch, labels))
    # `Vehicle, Drug, Vehicle, Drug` are arms, and `Vehicle 1, Drug 1, Vehicle 2` animals.
    controls = [text for text in labels if headers.has_control([text])]
    is_interleaved = len(set(controls)) < len(controls)
    is_animals = bool(labels) and all(map(_ANIMAL.fullmatch, labels))
    level.is_identifier = (
        level.role == "subject"
        or is_animals
        or (is_dense and not is_measured and not is_interleaved)
    )
    if level.is_identifier and (is_dense or len(labels) > 0.5 * len(leads)):
        level.filled = np.where(is_lead | ~is_used, level.texts, level.filled)
    elif not blocks.is_sparse(level.texts[is_used]) or (
        level.has_heading and not (level.role or blocks.CAGE.search(level.name) or controls)
    ):
        level.filled = level.texts

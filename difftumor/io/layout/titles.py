"""What the titles of blocks say of their measure, arm and tumor model."""

import itertools
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from difftumor.io import headers, units
from difftumor.io.headers import SIDES, Header, heading_key, match_role, parse_header
from difftumor.io.layout.blocks import BLOCK, PANEL, Block, find_role_headings
from difftumor.io.layout.time_axes import is_time_caption
from difftumor.io.messages import format_list

_NOT_A_WEIGHT = re.compile(r"(?i)(?:low|high|molecular)[ -]weight")
_ARM_PREFIX = re.compile(r"(?i)^(?:group|arm|treatment|mouse|animal)(?: id)? ?[:=] ?")


class _Context(NamedTuple):
    block: Block
    header: Header
    is_own: bool


def get_labels(block: Block, role: str, selected: dict[str, str]) -> np.ndarray:
    """The labels of the column that best matches `role`; none without such a column."""
    matches = find_role_headings(block.labels, role, selected)
    return block.labels[matches[0]] if matches else np.array([], object)


def apply_title_measures(found: list[Block], selected: dict[str, str]) -> list[Block]:
    """Give each block of a sheet the measure, unit and panel of its titles, or of a neighbor's."""
    contexts: list[_Context] = []
    for block in found:
        own = _parse_titles(block.titles, selected)
        panel = next(filter(None, map(headers.find_panel, reversed(block.titles))), "")
        donor = None if panel else _find_donor(block, contexts)
        header = own
        if donor and not own.measure and _continues_block(block, donor.block, selected):
            header = donor.header
        elif donor and own.measure == donor.header.measure:
            header = own._replace(unit=own.unit or donor.header.unit)
        if not block.sheet.is_cropped:
            outer = _parse_titles((block.sheet.name,), selected)
            if not header.measure or (header.measure == outer.measure and not header.unit):
                header = outer
        measures, stated = block.values["measure"], block.values["unit"]
        measures = np.where(measures == "", header.measure, measures)
        is_side_unit = np.isin(measures, SIDES) & (units.word_key(header.unit) in units.MM)
        takes_unit = (stated == "") & ((measures == header.measure) | is_side_unit)
        values = {"measure": measures, "unit": np.where(takes_unit, header.unit, stated)}
        values["site"] = np.where(block.values["site"] == "", own.site, block.values["site"])
        panel = donor.block.panel if donor else panel
        block = replace(block, values=block.values | values, panel=panel)
        contexts.append(_Context(block, header, bool(own.measure or (panel and not donor))))
    return [context.block for context in contexts]


def add_title_labels(found: list[Block], selected: dict[str, str], notes: list[str]) -> list[Block]:
    """Turn the titles that tell blocks apart into labels: a subject, an arm, and the rest."""
    has_sheets = len({block.sheet for block in found}) > 1
    names = [_list_names(block, has_sheets, selected) for block in found]
    counts = Counter(name for own in names for name in set(own))
    names = [[name for name in own if counts[name] < len(found)] for own in names]
    if not any(names):
        return found
    for role in ("subject", "arm"):
        if any(len(get_labels(block, role, selected)) for block in found):
            continue
        texts = _pop_nearest(names, role)
        if len(set(texts)) > 1:
            found = [b.add_label(role, text) for b, text in zip(found, texts, strict=True)]
            notes.append(f"The {role}s are the titles of the blocks: {format_list(texts)}.")
    # An outer title stands over the first of its blocks only.
    outer, texts = "", []
    for own in names:
        texts.append(outer := " ".join(own) or outer)
    if len(set(texts)) < 2:
        return found
    heading = PANEL if len({block.panel for block in found}) > 1 else BLOCK
    return [block.add_label(heading, text) for block, text in zip(found, texts, strict=True)]


def _parse_titles(titles: tuple[str, ...], selected: dict[str, str]) -> Header:
    """The measure and site of the nearest titles that state them, and that measure's unit."""
    parsed = [parse_header(title) for title in reversed(titles) if not _NOT_A_WEIGHT.search(title)]
    if heading_key(selected.get("volume", "")) in set(map(heading_key, titles)) - {""}:
        return Header(measure="volume")
    measure = next((header.measure for header in parsed if header.measure), "")
    unit = next((h.unit for h in parsed if h.unit and h.measure in ("", measure)), "")
    site = next((header.site for header in parsed if header.site), "")
    return Header("", measure, site, unit if measure else "")


def _find_donor(block: Block, contexts: list[_Context]) -> _Context | None:
    """The block whose titles also hold for `block`: the one to its left, or the one above."""
    bounds, left, above = block.bounds, None, None
    for context in reversed(contexts[-200:]):
        other = context.block.bounds
        if other.bottom >= bounds.top and other.left < bounds.left:
            left = left or context
        elif other.left <= bounds.right and bounds.left <= other.right:
            above = above or context
    return left if left and (left.is_own or not above) else above


def _continues_block(block: Block, donor: Block, selected: dict[str, str]) -> bool:
    """A titled block with arms does only if `donor` has such a title under that of its measure."""
    has_arms = len(set(get_labels(block, "arm", selected))) > 1
    if not (has_arms and _list_names(block, False, selected)):
        return True
    names = itertools.takewhile(lambda title: not parse_header(title).measure, donor.titles[::-1])
    return any(map(_remove_panel, _list_names(replace(donor, titles=(*names,)), False, selected)))


def _list_names(block: Block, has_sheets: bool, selected: dict[str, str]) -> list[str]:
    """What remains of a block's titles without times, measures and headings."""
    names = []
    for title in [block.sheet.name] * has_sheets + list(block.titles):
        header = parse_header(title)
        is_timed = (
            "time" in block.labels and headers.find_title_time(title) == block.labels["time"][0]
        )
        if is_timed or (is_time_caption(title, selected) and not header.measure):
            continue
        has_parts = (header.measure or header.site or header.unit) and not _NOT_A_WEIGHT.search(
            title
        )
        name = header.remainder if has_parts else title
        name = _ARM_PREFIX.sub("", headers.remove_sample_size(name)).strip(" :,")
        if name and (match_role(name, selected)[0] != "subject" and name.lower() != "group"):
            names.append(name)
    return names


def _pop_nearest(names: list[list[str]], role: str) -> list[str]:
    """Remove each block's name for `role` from `names`. Blocks without one continue the last."""
    controls = [
        index - len(own)
        for own in names
        for index, name in enumerate(own)
        if headers.has_control([name])
    ]
    # The control's name shows which of several title rows names the arm.
    index = max(controls, default=-1) if role == "arm" else -1
    texts, previous = [], ""
    for own in names:
        text = _remove_panel(own[max(index, -len(own))]) if own else ""
        if text:
            del own[max(index, -len(own)) :]
        texts.append(previous := text or (previous if role == "arm" else ""))
    return texts


def _remove_panel(name: str) -> str:
    return headers.PANEL_TAG.sub("", name).strip(" .:,-–") if headers.find_panel(name) else name

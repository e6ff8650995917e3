"""Arms from a separate table that assigns the animals to them."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from difftumor.io.headers import match_role
from difftumor.io.layout.blocks import TEXT, Block, Grid, map_cells
from difftumor.io.layout.titles import get_labels


def add_assigned_arms(
    found: list[Block], grids: list[Grid], selected: dict[str, str], notes: list[str]
) -> list[Block]:
    """Label the blocks from the first table in `grids` that gives each subject one arm."""
    subjects = [get_labels(block, "subject", selected) for block in found]
    names = {name for own in subjects for name in own} - {""}
    if not all(map(len, subjects)) or any("subject" in block.labels for block in found):
        return found  # animals that are numbered by position have no name to look up
    for grid in grids:
        for heading, pairs in _list_assignments(grid, selected):
            arms = dict(pairs)
            if len(arms) == len(pairs) and names <= set(arms):
                source = f"the sheet {grid.sheet.name!r}" if grid.sheet.name else "another block"
                notes.append(f"The arms are from the column {heading!r} of {source}.")
                labels = [
                    np.array([arms.get(name, "") for name in own], object) for own in subjects
                ]
                return [
                    replace(block, labels=block.labels | {heading: own})
                    for block, own in zip(found, labels, strict=True)
                ]
    return found


def _list_assignments(
    grid: Grid, selected: dict[str, str]
) -> Iterator[tuple[str, set[tuple[str, str]]]]:
    """For each header with a subject and an arm: the arm's heading, and the pairs under them."""
    texts = np.where(grid.kinds == TEXT, grid.cells, "")
    roles = map_cells(texts, lambda text: match_role(text, selected)[0])
    for row in np.flatnonzero((roles == "subject").any(axis=1) & (roles == "arm").any(axis=1))[:20]:
        for arm in np.flatnonzero(roles[row] == "arm")[::-1]:
            subject = min(np.flatnonzero(roles[row] == "subject"), key=lambda c: abs(c - arm))
            rows = itertools.takewhile(all, grid.labels[row + 1 :, [subject, arm]])
            yield str(grid.cells[row, arm]), set(map(tuple, rows))

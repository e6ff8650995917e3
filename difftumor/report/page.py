"""The report page: one HTML file that works offline. All text on it is escaped."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from difftumor.report.plots import to_svg
from difftumor.report.text import escape_control_characters

_MAX_ROWS = 300


class Plot(NamedTuple):
    """A figure, which is also saved as `figures/<name>.svg`."""

    name: str
    figure: Figure
    caption: str


class Picture(NamedTuple):
    """A finished image, such as an animation."""

    content: bytes
    media_type: str
    caption: str


class Listing(NamedTuple):
    """A table. `headings` picks the columns to show, and names each with its unit."""

    frame: pd.DataFrame
    headings: Mapping[str, str]
    caption: str = ""


class Section(NamedTuple):
    """A heading over paragraphs, plots, pictures and tables."""

    title: str
    blocks: Sequence[str | Plot | Picture | Listing]


@dataclass(frozen=True)
class Page:
    """What a report has below its answer. `methods` is a paragraph to paste into a paper."""

    title: str
    sections: Sequence[Section]
    methods: str

    def render(self, answer: Sequence[str], run: Mapping[str, Any]) -> tuple[str, dict[str, bytes]]:
        """The HTML, and each plot as SVG. `run` is the content of `run.json`."""
        blocks = [block for section in self.sections for block in section.blocks]
        figures = {block.name: to_svg(block.figure) for block in blocks if isinstance(block, Plot)}
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("difftumor.report", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        environment.filters |= {
            "cell": cell_text,
            "kind": lambda block: type(block).__name__,
            "base64": lambda content: base64.b64encode(content).decode(),
        }
        environment.tests["numeric"] = lambda column: column.dtype.kind in "iuf"
        html = environment.get_template("page.html").render(
            page=self, answer=answer, run=run, figures=figures, max_rows=_MAX_ROWS
        )
        return escape_control_characters(html), figures


def cell_text(value: Any) -> str:
    """A value as a page shows it: three significant digits, and no exponent in everyday sizes."""
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, float | np.floating):
        return str(value)
    whole = 100 <= abs(value) < 1e9 or (value == np.round(value) and abs(value) < 100)
    return (f"{value + 0.0:,.0f}" if whole else f"{value:#.3g}".removesuffix(".")).replace("-", "−")

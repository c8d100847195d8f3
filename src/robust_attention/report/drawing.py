"""What all plots share: their size, their colours, and the files that they become."""

import base64
import io
import math
import textwrap
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

CREATOR = "robust-attention report"

COLUMN_INCHES, PAGE_INCHES = 3.15, 6.45  # of a two-column article
FEW_SEEDS = 5  # With fewer, an interval is several times as wide as the seeds lie apart, so they are drawn instead.
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "X": "✖"}
_LEGEND_CHARACTERS = 56  # in one line of a plot's width
# Users' text is never mathematics; a fixed salt makes equal pages equal files.
_PLOT_SETTINGS: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "report", "svg.fonttype": "none"}
_PLOT_SETTINGS["pdf.fonttype"] = 42  # Conferences refuse the default, Type 3.


class Style(NamedTuple):
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return _MARKERS[self.marker]


def plot_style() -> AbstractContextManager[None]:
    return mpl.rc_context(_PLOT_SETTINGS)


def style(index: int) -> Style:
    return Style(to_hex(mpl.colormaps["tab10"](index % 10)), list(_MARKERS)[index % len(_MARKERS)])


def small_axes() -> Axes:
    axes = Figure(figsize=(3.6, 2.6), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def draw_seeds(axes: Axes, x: Sequence[float], y: Sequence[float], colour: str) -> None:
    axes.plot(x, y, ".", color=colour, markersize=3, alpha=0.6, markeredgewidth=0.3)


def with_legend(axes: Axes) -> Figure:
    """The legend goes below, and the figure grows to hold it."""
    figure: Any = axes.figure
    figure.set_size_inches(COLUMN_INCHES, 2.4)
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        labels = [textwrap.fill(label, _LEGEND_CHARACTERS - 8) for label in labels]
        columns = max(1, _LEGEND_CHARACTERS // (max(map(len, labels)) + 8))
        lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
        figure.set_figheight(figure.get_figheight() + 0.155 * lines)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=7)
    return figure


def wrapped(text: str) -> str:
    return textwrap.fill(text, 30)


def as_file(figure: Any, format: str) -> bytes:
    """A PDF or a PNG. Equal plots make equal files."""
    metadata = {"Creator": CREATOR, "CreationDate": None} if format == "pdf" else None
    figure.savefig(content := io.BytesIO(), format=format, dpi=100, metadata=metadata)
    return content.getvalue()


def data_url(figure: Any) -> str:
    figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()

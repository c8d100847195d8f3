"""A report as one HTML page that needs no other file, and no script."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.ticker import MaxNLocator

from robust_attention.report import curves
from robust_attention.report.comparison import Row, mean_of
from robust_attention.report.document import Report
from robust_attention.report.html import data_url, plot_style, render, small_axes

_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "X": "✖"}
_MOST_MARKERS = 12


class Style(NamedTuple):
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return _MARKERS[self.marker]


def as_html(report: Report) -> str:
    sections = []
    for comparison in report.comparisons:
        markers = list(_MARKERS)
        styles = {
            row: Style(to_hex(mpl.colormaps["tab10"](index % 10)), markers[index % len(markers)])
            for index, row in enumerate(comparison.rows)
        }
        galleries = {
            "Accuracy against severity": curves.severity_curves(comparison),
            "Accuracy against budget": curves.budget_curves(comparison),
            "Training curves": curves.training_curves(comparison),
        }
        sections.append(
            {
                "tables": list(report.tables(comparison)),
                "styles": styles,
                "galleries": {heading: _draw_all(plots, styles) for heading, plots in galleries.items()},
                "heat_maps": list(curves.heat_maps(comparison)),
                "class_maps": list(curves.class_maps(comparison)),
            }
        )
    return render(__package__, sections=sections, notes=report.notes())


def _draw_all(plots: Iterable[curves.Curves], styles: Mapping[Row, Style]) -> dict[str, str]:
    with plot_style():
        return {plot.title: _draw(plot, styles) for plot in plots}


def _draw(plot: curves.Curves, styles: Mapping[Row, Style]) -> str:
    """The mean over seeds in its 95% band, as a data URL."""
    axes = small_axes()
    for row, points in plot.points.items():
        x = sorted(points)
        estimates = [mean_of(points[at]) for at in x]
        y = np.array([estimate.value for estimate in estimates])
        margin = np.array([estimate.margin or 0 for estimate in estimates])
        colour, marker = styles[row]
        axes.plot(x, y, color=colour, marker=marker, markersize=4, markevery=len(x) // _MOST_MARKERS + 1)
        axes.fill_between(x, y - margin, y + margin, color=colour, alpha=0.15, linewidth=0)
    if any(word in plot.y_label for word in ("top", "%", "miou", "accuracy")):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -1), min(high, 101))
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return data_url(axes.figure)

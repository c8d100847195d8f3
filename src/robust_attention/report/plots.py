"""Draws a report's plots, each about as wide as one column of a paper."""

import io
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from robust_attention.report import curves
from robust_attention.report.document import Report, row_cost
from robust_attention.report.experiments import Comparison, Row
from robust_attention.report.html import small_axes
from robust_attention.report.statistics import Estimate, mean_of
from robust_attention.report.sweep_curves import SweepCurves, is_number, sweep_curves
from robust_attention.runs.settings import spell
from robust_attention.runs.titles import spell_budget

CREATOR = "robust-attention report"
COLUMN_INCHES, PAGE_INCHES = 3.15, 6.45  # of a two-column article

_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", "X": "✖"}
_MOST_MARKERS = 12
_LEGEND_CHARACTERS = 56  # in one line of a plot's width


class Style(NamedTuple):
    colour: str
    marker: str

    @property
    def symbol(self) -> str:
        return _MARKERS[self.marker]


class Plot(NamedTuple):
    gallery: str
    title: str
    draw: Callable[[], Axes]
    by_row: bool = True  # whether its lines have the rows' styles; otherwise it needs a legend of its own


def style_of(index: int) -> Style:
    return Style(to_hex(mpl.colormaps["tab10"](index % 10)), list(_MARKERS)[index % len(_MARKERS)])


def row_styles(comparison: Comparison) -> dict[Row, Style]:
    return {row: style_of(index) for index, row in enumerate(comparison.rows)}


def plots_of(report: Report, comparison: Comparison) -> Iterator[Plot]:
    styles = row_styles(comparison)

    def lines(gallery: str, found: Iterator[curves.Curves]) -> Iterator[Plot]:
        return (Plot(gallery, one.title, partial(_draw_curves, one, styles)) for one in found)

    yield from lines("Accuracy against severity", curves.severity_curves(comparison))
    yield from lines("Accuracy against budget", curves.budget_curves(comparison))
    for sweep in sweep_curves(report, comparison):
        yield Plot(f"Scores against {sweep.setting}", sweep.title, partial(_draw_sweep, sweep), by_row=False)
    yield from _trade_offs(report, comparison, styles)
    yield from lines("Training curves", curves.training_curves(comparison))


def _draw_curves(plot: curves.Curves, styles: Mapping[Row, Style]) -> Axes:
    """The mean over seeds, in its 95% band."""
    axes = small_axes()
    for row, points in plot.points.items():
        x = sorted(points)
        estimates = [mean_of(points[at]) for at in x]
        y = np.array([estimate.value for estimate in estimates])
        margin = np.array([estimate.margin or 0 for estimate in estimates])
        colour, marker = styles[row]
        every = len(x) // _MOST_MARKERS + 1
        axes.plot(x, y, color=colour, marker=marker, markersize=4, markevery=every, label=row.label)
        axes.fill_between(x, y - margin, y + margin, color=colour, alpha=0.15, linewidth=0)
    if any(word in plot.y_label for word in ("top", "%", "miou", "accuracy")):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, -1), min(high, 101))
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    return axes


def _draw_sweep(plot: SweepCurves) -> Axes:
    """Numbers stand at their places. Beside ∞ or a name, the values are evenly spaced."""
    axes = small_axes()
    values = list({spell(value): value for points in plot.lines.values() for value, _ in points}.values())
    are_numbers = all(map(is_number, values))
    values.sort(key=float if are_numbers else spell)
    is_to_scale = are_numbers and "inf" not in values
    places = values if is_to_scale else list(range(len(values)))
    for index, (label, points) in enumerate(plot.lines.items()):
        x, estimates = zip(*sorted((places[values.index(value)], one) for value, one in points), strict=True)
        _error_bars(axes, x, estimates, style_of(index), label, linestyle="-" if are_numbers else "none")
    if is_to_scale and values[0] > 0 and values[-1] / values[0] >= 16:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    name = spell_budget if plot.setting == "adversarial.eps" else spell
    axes.set_xticks(places, ["∞" if value == "inf" else name(value) for value in values])
    axes.set(xlabel=plot.setting, ylabel=_wrapped(plot.title))
    return axes


def _error_bars(axes: Axes, x: Sequence[float], y: Sequence[Estimate], style: Style, label: str, **more: Any) -> None:
    margins = [one.margin or 0 for one in y]
    more |= {"color": style.colour, "marker": style.marker, "markersize": 4, "elinewidth": 0.6, "label": label}
    axes.errorbar(x, [one.value for one in y], yerr=margins, **more)


def _trade_offs(report: Report, comparison: Comparison, styles: Mapping[Row, Style]) -> Iterator[Plot]:
    """Each score of robustness against the clean one, and against the cost of a forward pass."""
    grid, columns = report.grids[comparison], report.columns(comparison)
    means = [[entry and entry.mean for entry in entries] for entries in zip(*grid.entries, strict=True)]
    clean = [place for place, (score, _) in enumerate(columns) if score.key[0] == "clean"]
    costs = [Estimate(float(row_cost(row)["macs"] or 0) / 1e6, None) for row in comparison.rows]
    x_axes: dict[str, tuple[str, Sequence[Estimate | None]]] = {}
    if clean:
        fullest = max(clean, key=lambda place: sum(map(bool, means[place])))
        x_axes["Robustness against the clean score"] = grid.columns[fullest].title, means[fullest]
    x_axes["Robustness against cost"] = "forward MACs (millions)", costs
    for gallery, (x_label, xs) in x_axes.items():
        for place, column in enumerate(grid.columns):
            points = {row: (x, y) for row, x, y in zip(comparison.rows, xs, means[place], strict=True) if x and y}
            if place not in clean and len(points) > 1:
                yield Plot(gallery, column.title, partial(_draw_points, points, x_label, column.title, styles))


def _draw_points(
    points: Mapping[Row, tuple[Estimate, Estimate]], x_label: str, y_label: str, styles: Mapping[Row, Style]
) -> Axes:
    axes = small_axes()
    for row, (x, y) in points.items():
        _error_bars(axes, [x.value], [y], styles[row], row.label, xerr=x.margin, linestyle="none")
    axes.set(xlabel=x_label, ylabel=_wrapped(y_label))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    return axes


def draw_heat_map(heat_map: curves.HeatMap) -> Figure:
    names, rows = heat_map.names, list(heat_map.values)
    figure = Figure(figsize=(PAGE_INCHES, 1.6 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    values = [[heat_map.values[row].get(name, math.nan) for name in names] for row in rows]
    figure.colorbar(axes.pcolormesh(values), label="%")
    axes.set_xticks(np.arange(len(names)) + 0.5, names, rotation=60, ha="right", rotation_mode="anchor", size=7)
    axes.set_yticks(np.arange(len(rows)) + 0.5, [row.label for row in rows], size=7)
    axes.invert_yaxis()
    return figure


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


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 30)


def as_file(figure: Any, format: str) -> bytes:
    """A PDF or a PNG. Equal plots make equal files."""
    metadata = {"Creator": CREATOR, "CreationDate": None} if format == "pdf" else None
    figure.savefig(content := io.BytesIO(), format=format, dpi=100, metadata=metadata)
    return content.getvalue()

"""Draws every row's difference from the baseline, with a panel for each column."""

import math
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator

from robust_attention.report.drawing import (
    COLUMN_INCHES,
    FEW_SEEDS,
    PAGE_INCHES,
    as_file,
    draw_seeds,
    plot_style,
    style,
    wrapped,
)
from robust_attention.report.statistics import deviation
from robust_attention.report.table import Entry, Table

_PANELS_IN_A_ROW = 5
_BARS = {"ci95": "; bars: 95% intervals", "std": "; bars: standard deviations", "none": ""}


def difference_files(tables: Sequence[Table]) -> dict[str, bytes]:
    """One picture of every row's difference from the baseline, by its format. Empty if there is nothing to compare."""
    strips = []
    for table in tables:
        compared = table.compared_places
        if table.spec.baseline and (count := len(compared)):
            each = math.ceil(count / math.ceil(count / _PANELS_IN_A_ROW))
            strips += [(table, compared[start : start + each]) for start in range(0, count, each)]
    if not strips:
        return {}
    labels = [wrapped(name) for table in tables for name in table.names]
    longest = max(len(line) for label in labels for line in label.splitlines())
    most_lines = 1 + max(label.count("\n") for label in labels)
    heights = [1 + (0.04 + 0.15 * most_lines) * len(table.names) for table, _ in strips]
    width = 0.4 + 0.07 * longest + 1.4 * max(len(places) for _, places in strips)
    with plot_style():
        figure = Figure(figsize=(min(max(width, COLUMN_INCHES), PAGE_INCHES), sum(heights)), layout="constrained")
        parts = figure.subfigures(len(strips), 1, height_ratios=heights, squeeze=False)[:, 0]
        for part, (table, places) in zip(parts, strips, strict=True):
            _draw_differences(part, table, places)
        return {format: as_file(figure, format) for format in ("png", "pdf")}


def _draw_differences(figure: SubFigure, table: Table, places: Sequence[int]) -> None:
    """A panel for each of those columns."""
    short = [row for row, entries in enumerate(table.entries) if any(one and one.seeds.lost for one in entries)]
    entries = table.all_entries
    remarks = {
        _BARS[table.spec.spread]: table.most_seeds != 2 or table.spec.spread == "std",
        "; dots: seeds": any(1 < len(entry.values) < FEW_SEEDS for entry in entries),
        "; * significant": any(entry.significant for entry in entries),
        "; hollow: an interval over the test set alone": any(entry.over_samples for entry in entries),
        "; § lost seeds": short,
    }
    title = f"difference from {table.spec.baseline}" + "".join(text for text, applies in remarks.items() if applies)
    figure.supxlabel(f"{table.spec.task}: {title}" if table.spec.is_plain else title, size=8, wrap=True)
    panels = figure.subplots(1, len(places), sharey=True, squeeze=False)[0]
    for axes, place in zip(panels, places, strict=True):
        axes.axvline(0, color="0.5", linewidth=1)
        baseline = table.entries[table.baseline][place]
        for row, own in enumerate(table.entries):
            if baseline and (entry := own[place]):
                _draw_entry(axes, row, entry, baseline, table.spec.spread)
        axes.set_title(textwrap.fill(table.columns[place].title, 16), size=8)
        axes.tick_params(labelsize=7.5)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
    labels = [wrapped(name) + (" §" if row in short else "") for row, name in enumerate(table.names)]
    panels[0].set_yticks(range(len(labels)), labels)
    panels[0].set_ylim(len(labels) - 0.5, -0.5)


def _draw_entry(axes: Axes, row: int, entry: Entry, baseline: Entry, spread: str) -> None:
    """The baseline's own row shows how far its seeds lie apart."""
    colour, marker = style(row)
    value, margin = (0, None) if entry.difference is None else entry.difference[:2]
    if spread == "none":
        margin = None
    elif spread == "std" and not entry.over_samples:
        margin = deviation(entry.values)
    elif min(len(entry.values), len(baseline.values)) == 2:  # Its interval would dwarf the panel.
        margin = None
    inside = "white" if entry.over_samples else colour
    axes.errorbar(value, row, xerr=margin, fmt=marker, ms=4, color=colour, mfc=inside, elinewidth=1)
    if 1 < len(entry.values) < FEW_SEEDS:
        draw_seeds(axes, [one - baseline.mean.value for one in entry.values], [row + 0.25] * len(entry.values), colour)
    if entry.significant:
        axes.annotate("*", (value, row), (3, 0), textcoords="offset points")

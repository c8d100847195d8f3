"""Some grids as one picture: every row's difference from the baseline, on every score."""

import math
import textwrap
from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from robust_attention.report.html import plot_style
from robust_attention.report.plots import COLUMN_INCHES, PAGE_INCHES, as_file
from robust_attention.report.table import Grid

_PANELS_IN_A_ROW = 5
_LABEL_WIDTH = 30


def overview_files(grids: Mapping[str, Grid]) -> dict[str, bytes]:
    """The picture by its format, or nothing if there is nothing to compare. Each grid is under its heading."""
    strips = []
    for heading, grid in grids.items():
        compared = grid.compared_places
        if count := len(compared):
            each = math.ceil(count / math.ceil(count / _PANELS_IN_A_ROW))
            strips += [(heading, grid, compared[start : start + each]) for start in range(0, count, each)]
    if not strips:
        return {}
    labels = {name: textwrap.fill(name, _LABEL_WIDTH) for grid in grids.values() for name in grid.names}
    lines = [line for label in labels.values() for line in label.splitlines()]
    most_lines = 1 + max(label.count("\n") for label in labels.values())
    heights = [1 + (0.04 + 0.15 * most_lines) * len(grid.names) for _, grid, _ in strips]
    width = 0.4 + 0.07 * max(map(len, lines)) + 1.4 * max(len(places) for *_, places in strips)
    with plot_style():
        figure = Figure(figsize=(min(max(width, COLUMN_INCHES), PAGE_INCHES), sum(heights)), layout="constrained")
        parts = figure.subfigures(len(strips), 1, height_ratios=heights, squeeze=False)[:, 0]
        for part, (heading, grid, places) in zip(parts, strips, strict=True):
            rows = [row for row in range(len(grid.names)) if row != grid.baseline]
            title = f"{heading}difference from {grid.names[grid.baseline]}, with 95% intervals; orange: significant"
            if any(entry.over_samples for entry in grid.all_entries):
                title += "; hollow: an interval over the test set alone"
            short = [row for row, entries in enumerate(grid.entries) if any(one and one.lost for one in entries)]
            if short:
                title += f"; § lost seeds{', as did the baseline' * (grid.baseline in short)}"
            part.supxlabel(title, size=8, wrap=True)
            panels = part.subplots(1, len(places), sharey=True, squeeze=False)[0]
            for axes, place in zip(panels, places, strict=True):
                axes.axvline(0, color="0.5", linewidth=1)
                for y, row in enumerate(rows):
                    if (entry := grid.entries[row][place]) and (found := entry.difference):
                        colour = "C1" if entry.significant else "C0"
                        inside = "white" if entry.over_samples else colour
                        axes.errorbar(found.value, y, xerr=found.margin, fmt="o", ms=4, color=colour, mfc=inside)
                axes.set_title(textwrap.fill(grid.columns[place].title, 16), size=8)
                axes.tick_params(labelsize=7.5)
                axes.spines[["top", "right"]].set_visible(False)
                axes.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
            panels[0].set_yticks(range(len(rows)), [labels[grid.names[row]] + " §" * (row in short) for row in rows])
            panels[0].set_ylim(len(rows) - 0.5, -0.5)
        return {format: as_file(figure, format) for format in ("png", "pdf")}

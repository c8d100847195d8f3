"""A report as one picture: every row's difference from the baseline, on every score."""

import io
import textwrap

from matplotlib.figure import Figure

from robust_attention.report.document import Report, column_title
from robust_attention.report.html import plot_style

_PANELS_IN_A_ROW = 6
_LABEL_WIDTH = 40


def as_png(report: Report) -> bytes | None:
    """None if there is nothing to compare."""
    strips = [
        (comparison, columns[start : start + _PANELS_IN_A_ROW])
        for comparison in report.comparisons
        if len(comparison.rows) > 1 and (columns := report.columns(comparison))
        for start in range(0, len(columns), _PANELS_IN_A_ROW)
    ]
    if not strips:
        return None
    labels = {row: textwrap.fill(row.label, _LABEL_WIDTH) for comparison, _ in strips for row in comparison.rows}
    lines = 1 + max(label.count("\n") for label in labels.values())
    heights = [1 + (0.08 + 0.16 * lines) * len(comparison.rows) for comparison, _ in strips]
    with plot_style():
        figure = Figure(
            figsize=(3 + 1.7 * max(len(columns) for _, columns in strips), sum(heights)), layout="constrained"
        )
        parts = figure.subfigures(len(strips), 1, height_ratios=heights, squeeze=False)[:, 0]
        for part, (comparison, columns) in zip(parts, strips, strict=True):
            rows = [row for row in comparison.rows if row is not comparison.baseline]
            title = f"{comparison.task}: difference from {comparison.baseline.label}, with 95% intervals"
            part.supxlabel(title, size=9, wrap=True)
            panels = part.subplots(1, len(columns), sharey=True, squeeze=False)[0]
            for axes, column in zip(panels, columns, strict=True):
                axes.axvline(0, color="0.5", linewidth=1)
                for place, row in enumerate(rows):
                    if (entry := comparison.entry(row, *column)) and (found := entry.difference):
                        axes.errorbar(
                            found.value, place, xerr=found.margin, fmt="o", ms=4, color=f"C{int(found.excludes_zero)}"
                        )
                axes.set_title(textwrap.fill(column_title(*column), 22), size=8)
                axes.spines[["top", "right"]].set_visible(False)
            panels[0].set_yticks(range(len(rows)), [labels[row] for row in rows])
            panels[0].set_ylim(len(rows) - 0.5, -0.5)
        figure.savefig(content := io.BytesIO(), format="png", dpi=100)
    return content.getvalue()

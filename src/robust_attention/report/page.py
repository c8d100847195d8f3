"""Writes the plain report as one HTML page that needs no other file and no script, and its plots as PDF files."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.colors import to_hex

from robust_attention.report import drawing, plots
from robust_attention.report.document import Report
from robust_attention.report.table import Table


class Page(NamedTuple):
    html: str
    pdfs: dict[str, bytes]  # by file name


def as_page(report: Report, against: str | None = None, with_pdfs: bool = False) -> Page:
    """`against` is the setting to plot scores against; by default each number that was swept."""
    sections, pdfs = [], dict[str, bytes]()
    for table in report.tables:
        (view,) = plots.views_of(table)
        galleries: dict[str, dict[str, str]] = defaultdict(dict)
        with drawing.plot_style():
            for plot in plots.plots_of(view, against):
                galleries[plot.gallery][plot.title] = drawing.data_url(plot.axes.figure)
                if with_pdfs:
                    _add_plot(pdfs, table.task.name, plot)
            if with_pdfs:
                _add_heat_maps(pdfs, table.task.name, view)
        sections.append(
            {
                "tables": report.text_tables(table),
                "models": view.rows,
                "galleries": galleries,
                "heat_maps": list(plots.corruption_maps(view)),
                "class_maps": list(plots.class_maps(view)),
            }
        )
    return Page(render(__package__, sections=sections, notes=report.sections), pdfs)


def pdfs_of(table: Table) -> dict[str, bytes]:
    """The plots of a table file, by file name."""
    pdfs: dict[str, bytes] = {}
    with drawing.plot_style():
        for view in plots.views_of(table):
            for plot in plots.plots_of(view, None):
                _add_plot(pdfs, view.name, plot)
            _add_heat_maps(pdfs, view.name, view)
    return pdfs


def _add_plot(pdfs: dict[str, bytes], prefix: str, plot: plots.Plot) -> None:
    pdfs[pdf_name(pdfs, prefix, plot.gallery, plot.title)] = drawing.as_file(drawing.with_legend(plot.axes), "pdf")


def _add_heat_maps(pdfs: dict[str, bytes], prefix: str, view: plots.View) -> None:
    for heat_map in plots.corruption_maps(view):
        name = pdf_name(pdfs, prefix, "heat map", heat_map.title.rpartition(": ")[0])
        pdfs[name] = drawing.as_file(plots.draw_heat_map(heat_map), "pdf")


def pdf_name(taken: dict[str, bytes], *parts: str) -> str:
    """Of letters, digits and hyphens, which LaTeX takes as they are."""
    stem = re.sub(r"[^a-z0-9]+", "-", " ".join(parts).lower()).strip("-")[:150]
    names = (f"{stem}.pdf" if number == 1 else f"{stem}-{number}.pdf" for number in range(1, len(taken) + 2))
    return next(name for name in names if name not in taken)


def render(package: str, **values: Any) -> str:
    """Fills in that package's `page.html.jinja`, which may extend `frame.html.jinja`."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(one, "") for one in (package, __package__)])
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template("page.html.jinja").render(shade=_shade, **values)


def _shade(percent: float) -> str:
    background = to_hex(mpl.colormaps["viridis"](percent / 100))
    return f"background:{background};color:{'#000' if percent > 55 else '#fff'}"

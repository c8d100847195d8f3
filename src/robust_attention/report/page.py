"""Writes the plain report as one HTML page that needs no other file and no script, and its plots as PDF files."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import jinja2
import matplotlib as mpl
from matplotlib.colors import to_hex

from robust_attention.report import plots
from robust_attention.report.document import Report


class Page(NamedTuple):
    html: str
    pdfs: dict[str, bytes]  # by file name


def as_page(report: Report, against: str | None = None, with_pdfs: bool = False) -> Page:
    """`against` is the setting to plot scores against; by default each number that was swept."""
    sections, pdfs = [], dict[str, bytes]()
    for table in report.tables:
        task = table.task
        galleries: dict[str, dict[str, str]] = defaultdict(dict)
        heat_maps = list(plots.corruption_maps(task))
        with plots.plot_style():
            for gallery, title, axes, by_row in plots.plots_of(table, against):
                galleries[gallery][title] = plots.data_url(axes.figure if by_row else plots.with_legend(axes))
                if with_pdfs:
                    figure = plots.with_legend(axes) if by_row else axes.figure
                    pdfs[pdf_name(pdfs, task.name, gallery, title)] = plots.as_file(figure, "pdf")
            if with_pdfs:
                for heat_map in heat_maps:
                    name = pdf_name(pdfs, task.name, "heat map", heat_map.title.rpartition(": ")[0])
                    pdfs[name] = plots.as_file(plots.draw_heat_map(heat_map), "pdf")
        sections.append(
            {
                "tables": report.text_tables(table),
                "styles": plots.row_styles(task),
                "galleries": galleries,
                "heat_maps": heat_maps,
                "class_maps": list(plots.class_maps(task)),
            }
        )
    return Page(render(__package__, sections=sections, notes=report.sections), pdfs)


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

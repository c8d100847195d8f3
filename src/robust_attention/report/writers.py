"""A report for a terminal, and as Markdown."""

import re
from collections.abc import Mapping, Sequence

from robust_attention.printing import aligned
from robust_attention.report.document import Report
from robust_attention.report.tables import ABSENT, Table, Text


def as_terminal(report: Report) -> str:
    """A line for each score and model, since a column for each score soon outgrows a screen."""
    parts = []
    for comparison in report.comparisons:
        means, differences = report.score_tables(comparison)
        differences.rows.insert(report.grids[comparison].baseline, [Text(ABSENT)] * len(means.head))
        lines = [["score", "model", "mean ± 95%", f"difference from {comparison.baseline.label}"]]
        for place, title in enumerate(means.head[1:], 1):
            pairs = [pair for pair in zip(means.rows, differences.rows, strict=True) if pair[0][place].text != ABSENT]
            for number, (mean, difference) in enumerate(pairs):
                lines.append(["" if number else title, mean[0].text, mean[place].text, difference[place].text])
        parts += [f"{comparison.task}\n{aligned(lines)}", *map(terminal_table, report.other_tables(comparison))]
    notes = {heading: texts for heading, texts in report.notes().items() if heading != "Protocols"}
    return "\n\n".join(parts + terminal_notes(notes)) + "\n"


def terminal_table(table: Table) -> str:
    return f"{table.title}\n{aligned([table.head, *([cell.text for cell in row] for row in table.rows)])}".lstrip("\n")


def terminal_notes(notes: Mapping[str, Sequence[str]]) -> list[str]:
    return ["\n  ".join([heading, *texts]) for heading, texts in notes.items() if texts]


def as_markdown(report: Report) -> str:
    parts = [markdown_table(table) for comparison in report.comparisons for table in report.tables(comparison)]
    for heading, texts in report.notes().items():
        parts += [f"## {heading}", markdown_list(texts)]
    return "\n\n".join(parts) + "\n"


def markdown_table(table: Table) -> str:
    def line(cells: Sequence[Text]) -> str:
        texts = (f"**{markdown_text(text)}**" if bold else markdown_text(text) for text, bold in cells)
        return f"| {' | '.join(texts)} |"

    rule = "| --- |" + " ---: |" * (len(table.head) - 1)
    head = line([Text(title) for title in table.head])
    title = [f"## {markdown_text(table.title)}", ""] if table.title else []
    return "\n".join([*title, head, rule, *map(line, table.rows)])


def markdown_list(texts: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(text)}" for text in texts)


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)

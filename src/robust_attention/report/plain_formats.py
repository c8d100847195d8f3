"""A report for a terminal, as Markdown, and as CSV."""

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from robust_attention.core.printing import aligned
from robust_attention.report.document import (
    Report,
    Table,
    Text,
    column_title,
    cost_table,
    difference_text,
    mean_text,
    row_cost,
    statistics_table,
)


def as_terminal(report: Report) -> str:
    """A line for each score and model, since a column for each score soon outgrows a screen."""
    parts = []
    for comparison in report.comparisons:
        lines = [["score", "model", "mean ± 95%", f"difference from {comparison.baseline.label}"]]
        for column in report.columns(comparison):
            title = column_title(*column)
            for row in comparison.rows:
                if entry := comparison.entry(row, *column):
                    lines.append([title, row.label, mean_text(row, entry).text, difference_text(entry).text])
                    title = ""
        parts.append(f"{comparison.task}\n{aligned(lines)}")
        for table in (statistics_table(comparison), cost_table(comparison)):
            if table.rows:
                parts.append(aligned([table.head, *([cell.text for cell in row] for row in table.rows)]))
    notes = {heading: texts for heading, texts in report.notes().items() if heading != "Protocols"}
    parts += ["\n  ".join([heading, *texts]) for heading, texts in notes.items()]
    return "\n\n".join(parts) + "\n"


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
    return "\n".join([f"## {markdown_text(table.title)}", "", head, rule, *map(line, table.rows)])


def markdown_list(texts: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(text)}" for text in texts)


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def as_csv(report: Report) -> str:
    """A row for each model, score and metric, at full precision, and one for each thing left out."""
    rows: list[dict[str, Any]] = []
    for comparison in report.comparisons:
        for score, metric in ((one, metric) for one in comparison.scores for metric in one.metrics):
            for row in comparison.rows:
                if (entry := comparison.entry(row, score, metric)) is None:
                    continue
                difference, margin = entry.difference or (None, None)
                warnings = dict.fromkeys(text for record in row.records(score.key) for text in record["warnings"])
                rows.append(
                    {
                        "task": comparison.task,
                        "model": row.label,
                        "suite": score.key[0],
                        "score": score.title,
                        "protocol": f"#{score.key[1]}",  # A spreadsheet would take 1e345678 for a number.
                        "metric": metric,
                        "mean": entry.mean.value,
                        "margin_95": entry.mean.margin,
                        "seeds": entry.seeds,
                        "baseline": comparison.baseline.label,
                        "difference": difference,
                        "difference_margin_95": margin,
                        "winner": entry.winner,
                        "samples": score.example["samples"],
                        "partial": score.example["partial"],
                        "chosen_on_scored_split": entry.chosen_on_scored_split,
                        **row_cost(row),
                        "runs": "; ".join(run.name for run in row.runs),
                        "notes": " ".join(warnings),
                    }
                )
    rows += [{"notes": f"Left out: {text}"} for text in report.left_out]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _never_a_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _never_a_formula(value: Any) -> Any:
    """Also after a semicolon, where some locales' spreadsheets start a new cell."""
    return re.sub(r"(^|;)(\s*[=+\-@\t\r])", r"\1'\2", value) if isinstance(value, str) else value

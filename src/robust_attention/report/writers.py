"""Writes a report for a terminal, as Markdown, and as CSV."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from robust_attention.printing import aligned
from robust_attention.report.corruptions import by_corruption, corruptions_of
from robust_attention.report.document import RANK_NOTE, CellText, Report, TextTable, why_empty
from robust_attention.report.selection import Selector
from robust_attention.report.spec import plain_column
from robust_attention.report.statistics import deviation
from robust_attention.report.table import Entry, Table
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell


def as_terminal(report: Report) -> str:
    """It has no bold, and so marks a winner with *, and ranks with words."""
    by_rank = report.tables[0].spec.emphasis == "rank"
    bold, underlined = (" (1st)", " (2nd)") if by_rank else (" *", "")
    parts = []
    for table in report.text_tables(for_terminal=True):
        lines = [[one.text + bold * one.bold + underlined * one.underlined for one in line] for line in table.lines()]
        notes = [note.replace("in bold", "with *") for note in table.notes if note != RANK_NOTE]
        parts.append("\n".join(filter(None, [table.title, aligned(lines), *notes])))
    for heading, texts in report.sections.items():
        if heading != "Protocols" or not report.is_plain:  # The plain report has too many for a screen.
            parts.append("\n  ".join([heading, *texts]))
    return "\n\n".join(parts) + "\n"


def as_markdown(report: Report) -> str:
    parts = [markdown_table(table, title_is_heading=report.is_plain) for table in report.text_tables()]
    if report.is_plain:
        for heading, texts in report.sections.items():
            parts += [f"## {heading}", markdown_list(texts)]
    return "\n\n".join(parts) + "\n"


def markdown_table(table: TextTable, title_is_heading: bool = True) -> str:
    lines = []
    for cells in table.lines():
        lines.append(f"| {' | '.join(map(_markdown_cell, cells))} |")
    lines.insert(1, "| --- |" + " ---: |" * len(table.names))
    title = f"## {markdown_text(table.title)}" if title_is_heading else markdown_text(table.title)
    return "\n\n".join(filter(None, [title, "\n".join(lines), markdown_text(" ".join(table.notes))]))


def _markdown_cell(cell: CellText) -> str:
    text = markdown_text(cell.text)
    return f"**{text}**" if cell.bold else f"<u>{text}</u>" if cell.underlined else text


def markdown_list(texts: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(text)}" for text in texts)


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", text)


def as_csv(report: Report) -> str:
    """A line for each row and column, at full precision. The plain report adds all other metrics."""
    if not report.is_plain:
        return csv_text(_named_lines(report.tables[0]))
    lines: list[dict[str, Any]] = []
    for table in report.tables:
        for one in (table, *_other_metrics(table)):
            lines += _plain_lines(one)
    return csv_text(lines + [{"notes": f"Left out: {text}"} for text in report.left_out])


def _other_metrics(table: Table) -> Iterator[Table]:
    """The metrics that a generated table leaves out, and then each corruption. Each table has its own correction."""
    scores = table.task.scores
    every = [plain_column(score, name) for score in scores for name in score.metrics]
    corruptions = [
        replace(plain_column(score, score.example["main_metric"]), name=name, corruption=name)
        for score in scores
        for name in corruptions_of(score.example)
    ]
    for columns in ([column for column in every if column not in table.spec.columns], corruptions):
        yield Table(Selector(replace(table.spec, columns=columns), [table.task]).select(), table.paired)


def _plain_lines(table: Table) -> Iterator[dict[str, Any]]:
    for place, column in enumerate(table.columns):
        for name, entries in zip(table.names, table.entries, strict=True):
            if entry := entries[place]:
                yield {
                    "task": table.spec.task,
                    "model": name,
                    "suite": column.score.suite,
                    "score": column.score.title,
                    "protocol": f"#{column.score.protocol_hash}",  # A spreadsheet would take 1e345678 for a number.
                    "metric": column.full_metric_name,
                    **_mean_fields(table, entry),
                    "samples": column.example["samples"],
                    "partial": column.score.example["partial"],
                    "chosen_on_scored_split": entry.seeds.chosen_on_scored_split,
                    **entry.experiment.cost(),
                    "runs": "; ".join(run.name for run in entry.experiment.runs),
                    "notes": " ".join(entry.seeds.warnings),
                    **_test_fields(entry),
                }


def _named_lines(table: Table) -> list[dict[str, Any]]:
    """The measured values under the names of a table file, then the quoted ones, and then the empty cells."""
    measured, quoted, empty = [], [], []
    for row, (name, entries) in enumerate(zip(table.names, table.entries, strict=True)):
        for entry, column in zip(entries, table.columns, strict=True):
            line: dict[str, Any] = {"row": name, "column": column.title, "metric": column.full_metric_name}
            if entry is None:
                empty.append(line | {"notes": why_empty(table, row, column)})
            else:
                line |= _mean_fields(table, entry) | _test_fields(entry) | {"quoted": None}
                line["chosen_on_scored_split"] = entry.seeds.chosen_on_scored_split
                measured.append(line | {"notes": " ".join(entry.seeds.warnings), "rank": entry.rank})
    metrics = {column.title: column.full_metric_name for column in table.columns}
    for spec in table.spec.quoted_rows:
        for title, (value, spread) in spec.values.items():
            if title in metrics:  # Its column may have been skipped.
                line = {"row": spec.name, "column": title, "metric": metrics[title]}
                quoted.append(line | {"mean": value, "quoted": spec.quoted, "quoted_spread": spread})
    return measured + quoted + empty


def _mean_fields(table: Table, entry: Entry) -> dict[str, Any]:
    return {
        "mean": entry.mean.value,
        "margin_95": entry.mean.margin,
        "seeds": len(entry.values),
        "baseline": table.names[table.baseline],
        "difference": entry.difference and entry.difference.value,
        "difference_margin_95": entry.difference and entry.difference.margin,
        "winner": entry.winner,
    }


def _test_fields(entry: Entry) -> dict[str, Any]:
    fields = {"std": deviation(entry.values), "interval_over": None, "p_value": None, "significant": None}
    fields |= {f"seeds_{state}": entry.seeds.lost.count(state) for state in ("diverged", "failed")}
    if entry.difference is None or entry.difference.margin is None:
        return fields
    significant = entry.significant if entry.is_tested else None
    over = "samples" if entry.over_samples else "seeds"
    return fields | {"interval_over": over, "p_value": entry.difference.p_value, "significant": significant}


def as_seeds_csv(report: Report) -> str:
    """A line for each seed of each experiment, with a column for each setting and for each score."""
    lines = []  # each in three parts, whose columns stay together
    for task in report.tasks:
        for one in task.experiments:
            for run in one.one_run_per_seed():
                seed = run.results["seed"]
                head = {"task": task.name, "model": one.label, "seed": seed, "weights": one.weights or "last"}
                scores = {
                    f"{score.title}: {name}": float(value)
                    for score in task.scores
                    if seed in one.records(score)
                    for name, value in _all_metrics(one.records(score)[seed]).items()
                }
                lines.append((head | {"run": run.name}, _setting_fields(one.settings), scores))
        for one in task.all_experiments:
            if not one.weights:
                for seed, state in one.lost.items():
                    head = {"task": task.name, "model": one.label, "seed": seed, "state": state}
                    lines.append((head, _setting_fields(one.settings), {}))
    empty = dict.fromkeys(key for parts in zip(*lines, strict=True) for part in parts for key in part)
    return csv_text([empty | head | settings | scores for head, settings, scores in lines])


def _all_metrics(record: Record) -> dict[str, float]:
    main = record["main_metric"]
    return record["metrics"] | {name: part["metrics"][main] for name, part in by_corruption(record).items()}


def _setting_fields(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat = flatten(settings).items()
    return {key: spell(value) if isinstance(value, list | bool) else value for key, value in flat if key != "task"}


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    keys, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_never_a_formula, line) for line in lines)
    return text.getvalue()


def _never_a_formula(value: Any) -> Any:
    """Also after a semicolon, where some locales' spreadsheets start a new cell."""
    return re.sub(r"(^|;)(\s*[=+\-@\t\r])", r"\1'\2", value) if isinstance(value, str) else value

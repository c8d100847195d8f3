"""A report as CSV, at full precision: by model and score, or by seed."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from robust_attention.report.document import Report, row_cost
from robust_attention.report.experiments import Comparison, Score
from robust_attention.report.statistics import deviation
from robust_attention.report.table import Entry, Grid
from robust_attention.runs.settings import flatten, spell


def as_csv(report: Report) -> str:
    """A row for each model, score and metric, and one for each thing left out."""
    rows: list[dict[str, Any]] = []
    for comparison, grid in report.grids.items():
        shown = report.columns(comparison)
        names = {(score.key, metric) for score, metric in shown}
        rest = [(one, name) for one in comparison.scores for name in one.metrics if (one.key, name) not in names]
        rows += _score_rows(comparison, shown, grid)
        rows += _score_rows(comparison, rest, report.grid_of(comparison, rest))  # These are corrected among themselves.
    return csv_text(rows + [{"notes": f"Left out: {text}"} for text in report.left_out])


def _score_rows(comparison: Comparison, columns: Sequence[tuple[Score, str]], grid: Grid) -> Iterator[dict[str, Any]]:
    for place, (score, metric) in enumerate(columns):
        for row, entries in zip(comparison.rows, grid.entries, strict=True):
            if (entry := entries[place]) is None:
                continue
            warnings = dict.fromkeys(text for record in row.records(score.key) for text in record["warnings"])
            yield {
                "task": comparison.task,
                "model": row.label,
                "suite": score.key[0],
                "score": score.title,
                "protocol": f"#{score.key[1]}",  # A spreadsheet would take 1e345678 for a number.
                "metric": metric,
                **entry_fields(entry, comparison.baseline.label),
                "samples": score.example["samples"],
                "partial": score.example["partial"],
                "chosen_on_scored_split": entry.chosen_on_scored_split,
                **row_cost(row),
                "runs": "; ".join(run.name for run in row.runs),
                "notes": " ".join(warnings),
                **significance_fields(entry),
            }


def entry_fields(entry: Entry, baseline: str) -> dict[str, Any]:
    return {
        "mean": entry.mean.value,
        "margin_95": entry.mean.margin,
        "seeds": len(entry.values),
        "baseline": baseline,
        "difference": entry.difference and entry.difference.value,
        "difference_margin_95": entry.difference and entry.difference.margin,
        "winner": entry.winner,
    }


def significance_fields(entry: Entry) -> dict[str, Any]:
    fields = {"std": deviation(entry.values), "interval_over": None, "p_value": None, "significant": None}
    fields |= {f"seeds_{state}": entry.lost.count(state) for state in ("diverged", "failed")}
    if entry.difference is None or entry.difference.margin is None:
        return fields
    significant = entry.significant if entry.is_tested else None
    over = "samples" if entry.over_samples else "seeds"
    return fields | {"interval_over": over, "p_value": entry.difference.p_value, "significant": significant}


def as_seeds_csv(report: Report) -> str:
    """A row for each seed of each model, with a column for each setting and for each score."""
    heads, settings, scores = [], [], []
    for comparison in report.comparisons:
        for row in comparison.rows:
            for run in row.one_run_per_seed():
                seed = run.results["seed"]
                weights = row.weights or "last"
                heads.append(
                    {"task": comparison.task, "model": row.label, "seed": seed, "weights": weights, "run": run.name}
                )
                settings.append({key: _cell(value) for key, value in flatten(row.settings).items() if key != "task"})
                records = ((score, row.scores.get(score.key, {}).get(seed)) for score in comparison.scores)
                scores.append(
                    {
                        f"{score.title}: {name}": float(value)
                        for score, record in records
                        if record is not None
                        for name, value in record["metrics"].items()
                    }
                )
        for row in (row for row in (*comparison.rows, *comparison.lost_rows) if not row.weights):
            for seed, state in row.lost.items():
                heads.append({"task": comparison.task, "model": row.label, "seed": seed, "state": state})
                settings.append({key: _cell(value) for key, value in flatten(row.settings).items() if key != "task"})
                scores.append({})
    empty = dict.fromkeys(key for part in (heads, settings, scores) for row in part for key in row)
    return csv_text([empty | head | own | found for head, own, found in zip(heads, settings, scores, strict=True)])


def _cell(value: Any) -> Any:
    return spell(value) if isinstance(value, list | bool) else value


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    keys, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    lines: list[list[Any]] = [keys, *([row.get(key) for key in keys] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_never_a_formula, line) for line in lines)
    return text.getvalue()


def _never_a_formula(value: Any) -> Any:
    """Also after a semicolon, where some locales' spreadsheets start a new cell."""
    return re.sub(r"(^|;)(\s*[=+\-@\t\r])", r"\1'\2", value) if isinstance(value, str) else value

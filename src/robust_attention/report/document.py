"""The whole report on some runs: its tables and notes, as plain text."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Self

from robust_attention.errors import UserError
from robust_attention.report import tables
from robust_attention.report.experiments import Comparison, Row, Score
from robust_attention.report.load import collect
from robust_attention.report.statistics import mean_of
from robust_attention.report.table import Grid
from robust_attention.report.tables import ABSENT, NumberStyle, Table, Text
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

_LAYER_STATISTIC = re.compile(r"train/(?:decoder/)?layer\d+/(.+)")


def compare_runs(patterns: Sequence[str], row_per_seed: bool = False) -> tuple[list[Comparison], list[str]]:
    """A comparison for each task, and a sentence on everything that is left out."""
    runs, lost, left_out = collect(patterns)
    by_task = defaultdict(list)
    for run in runs:
        by_task[run.results["task"]].append(run)
    comparisons = [
        Comparison(task, members, row_per_seed, [run for run in lost if run.results["task"] == task])
        for task, members in sorted(by_task.items())
    ]
    return comparisons, left_out + [text for one in comparisons for text in one.left_out]


@dataclass(frozen=True)
class Report:
    comparisons: list[Comparison]
    left_out: list[str]
    metrics: Sequence[str] | None  # None: the headline ones
    paired: bool = False  # whether differences are paired by seed
    resolve: float = 1  # the difference for which it says how many seeds are needed
    against: str | None = None  # the setting to plot scores against; None: each number that was swept

    @classmethod
    def of(
        cls,
        patterns: Sequence[str],
        baseline: str | None = None,
        metrics: Sequence[str] | None = None,
        *,
        row_per_seed: bool = False,
        **options: Any,
    ) -> Self:
        comparisons, left_out = compare_runs(patterns, row_per_seed)
        if baseline is not None and not sum(one.choose_baseline(baseline) for one in comparisons):
            labels = "; ".join(row.label for one in comparisons for row in one.rows)
            raise UserError(f"No row fits the baseline '{baseline}'; the rows are {labels}.")
        known = sorted({metric for one in comparisons for score in one.scores for metric in score.metrics})
        if unknown := [name for name in metrics or () if name not in known]:
            raise UserError(f"No score has the metric '{unknown[0]}'; choose from {', '.join(known)}.")
        return cls(comparisons, left_out, metrics or None, **options)

    def columns(self, comparison: Comparison) -> list[tuple[Score, str]]:
        columns = []
        for score in comparison.scores:
            if self.metrics is None:
                names = [name for name, metric in score.metrics.items() if metric.headline]
                names = names or [score.example["main_metric"]]
            else:
                names = [name for name in score.metrics if name in self.metrics]
            columns += [(score, name) for name in names]
        return columns

    def grid_of(self, comparison: Comparison, columns: Sequence[tuple[Score, str]]) -> Grid:
        rows = comparison.rows
        chosen = [score.column(metric, rows) for score, metric in columns]
        return Grid([row.label for row in rows], chosen, rows.index(comparison.baseline), self.paired)

    @cached_property
    def grids(self) -> dict[Comparison, Grid]:
        return {one: self.grid_of(one, self.columns(one)) for one in self.comparisons}

    def score_tables(self, comparison: Comparison) -> tuple[Table, Table]:
        """The means, and the differences from the baseline."""
        grid, task = self.grids[comparison], comparison.task
        head = ["model", *(column.title for column in grid.columns)]
        means = []
        for row, entries in zip(comparison.rows, grid.entries, strict=True):
            cells, seeds = zip(entries, grid.columns, strict=True), len(row.one_run_per_seed())
            means.append([Text(row.label), *(tables.mean_text(entry, column, seeds) for entry, column in cells)])
        differences = tables.difference_rows(grid, NumberStyle())
        return (
            Table(f"{task}: mean ± 95% interval over seeds", head, means),
            Table(f"{task}: difference from {comparison.baseline.label} ± 95% interval", head, differences),
        )

    def other_tables(self, comparison: Comparison) -> list[Table]:
        seeds = tables.seeds_table(self.grids[comparison], self.resolve, f"{comparison.task}: ")
        return [table for table in (seeds, statistics_table(comparison), cost_table(comparison)) if table.rows]

    def tables(self, comparison: Comparison) -> list[Table]:
        return [table for table in self.score_tables(comparison) if table.rows] + self.other_tables(comparison)

    def notes(self) -> dict[str, list[str]]:
        """Sentences under headings."""
        sections = {
            "Left out": self.left_out,
            "Warnings": [text for one in self.comparisons for text in _warnings(one)],
            "Reading the tables": self._legend(),
            "Protocols": [
                protocol_note(score.title, score.example) for one in self.comparisons for score in one.scores
            ],
            "Runs": [
                f"{row.full_label}: {', '.join(run.name for run in row.runs)}"
                for one in self.comparisons
                for row in one.rows
            ],
        }
        return {heading: list(dict.fromkeys(texts)) for heading, texts in sections.items() if texts}

    def _legend(self) -> list[str]:
        legend = ["Built-in scores other than perplexity are in percent. A mean has Student's interval over seeds."]
        for comparison, grid in self.grids.items():
            entries, notes = grid.all_entries, tables.range_notes(grid)
            if any(entry.winner for entry in entries):
                notes.append(f"A mean with * is a winner: it {tables.winner_rule(grid)}.")
            elif grid.could_have_winner:
                notes.append(f"No column has a winner: no row {tables.winner_rule(grid)}.")
            if any(len(entry.values) == 1 for entry in entries):
                notes.append("With one seed there is no interval over seeds, and so no winner.")
            for name in dict.fromkeys(one.name for one in grid.columns if one.metric.lower_is_better is None):
                notes.append(f"{name} has no winner, since its direction is unknown; declare it with register_metric.")
            notes += tables.difference_notes(grid) + tables.doubt_notes(grid)
            if any(entry is None for row in grid.entries for entry in row):
                notes.append(f"{ABSENT} in place of a mean: that model has not been scored under that protocol.")
            legend += [f"{comparison.task}: {note}" for note in notes] if len(self.grids) > 1 else notes
        return legend


def statistics_table(comparison: Comparison) -> Table:
    """What the variants logged, such as RPC's shrinkage share, as a mean over their layers."""
    found: dict[Row, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in comparison.rows:
        for run in () if row.weights else row.one_run_per_seed():
            layers = defaultdict(list)
            history = [] if row.is_swap else run.results.get("training", {}).get("history")
            for key, value in (history or [{}])[-1].items():
                if logged := _LAYER_STATISTIC.fullmatch(key):
                    layers[logged[1]].append(float(value))
            for name, values in layers.items():
                found[row][name].append(fmean(values))
    names = sorted({name for own in found.values() for name in own})

    def cell(values: list[float]) -> Text:
        if not values or not all(map(math.isfinite, values)):
            return Text(ABSENT if not values else "not finite")
        mean, margin, _ = mean_of(values)
        return Text(f"{mean:.3g}" + ("" if margin is None else f" ± {margin:.2g}"))

    rows = [[Text(row.label), *(cell(own[name]) for name in names)] for row, own in found.items()]
    return Table(
        f"{comparison.task}: the variants' statistics in the last stretch of training", ["model", *names], rows
    )


def row_cost(row: Row) -> dict[str, float | str | None]:
    """Means over seeds. Throughput leaves validation out; hours include it."""
    runs = row.one_run_per_seed()
    trainings = [run.results["training"] for run in runs if "training" in run.results]
    peaks = [one["peak_memory_mib"] for one in trainings if one["peak_memory_mib"]]
    rates = [one["samples"] / (one["seconds"] - one["validation_seconds"]) for one in trainings]
    return {
        **runs[0].results["cost"],
        "peak_memory_mib": fmean(peaks) if peaks else None,
        "samples_per_second": fmean(rates) if rates else None,
        "training_hours": fmean(one["seconds"] for one in trainings) / 3600 if trainings else None,
        "hardware": ", ".join(sorted({one["hardware"] for one in trainings})) or None,
    }


def cost_table(comparison: Comparison) -> Table:
    formats = {
        "parameters": ("parameters", ","),
        "macs": ("forward MACs", ","),
        "peak_memory_mib": ("peak training memory (MiB)", ",.1f"),
        "samples_per_second": ("training samples/s", ",.0f"),
        "training_hours": ("training hours", ",.3f"),
        "hardware": ("hardware", ""),
    }
    rows = []
    for row in comparison.rows:
        cost = row_cost(row)
        cells = (ABSENT if cost[key] is None else format(cost[key], style) for key, (_, style) in formats.items())
        rows.append([Text(cell) for cell in (row.label, str(len(row.one_run_per_seed())), *cells)])
    return Table(f"{comparison.task}: cost", ["model", "seeds", *(title for title, _ in formats.values())], rows)


def _code_of(results: dict[str, Any]) -> list[str]:
    """The hashes of the source. A run that has none has its commit."""
    training = results.get("training", {})
    return training.get("code") or list(filter(None, [training.get("environment", {}).get("commit")]))


def _warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.other_baselines:
        yield f"Several rows could be the baseline, and {comparison.baseline.label} came first; choose with --baseline."
    for row in comparison.rows:
        yield from row_warnings(row, comparison.scores)


def row_warnings(row: Row, scores: Sequence[Score]) -> Iterator[str]:
    code = {run.results["seed"]: _code_of(run.results) for run in row.one_run_per_seed()}
    if len({one for versions in code.values() for one in versions}) > 1:
        listed = "; ".join(f"seed {seed}: {' then '.join(versions)}" for seed, versions in code.items())
        yield f"{row.label}: its seeds ran different code ({listed}). See each run's commit and code/."
    if "scored_code" in row.settings:
        yield f"{row.label}: these scores were made with other code than the weights were trained with."
    for score in scores:
        for seed, record in row.scores.get(score.key, {}).items():
            who = row.label if seed is None else f"{row.label}, seed {seed}"
            yield from (f"{who}, {score.title}: {text}" for text in record["warnings"])


def protocol_note(title: str, record: Record) -> str:
    details = {key: value for key, value in record["protocol"].items() if key not in ("threat", "parts")}
    if isinstance(details.get("eps"), int | float):
        details["eps"] = spell_budget(details["eps"])
    words = ", ".join(f"{key}={spell(value)}" for key, value in flatten(details).items())
    missing = [f"Partial: {'; '.join(record['missing'])}."] if record["partial"] else []
    return " ".join([f"{title}: {record['samples']:,} samples; {words}.", *missing, *record["notes"]])

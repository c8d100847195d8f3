"""A report's tables and notes as plain text, for each format to escape in its own way."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple, Self

from robust_attention.core.settings import flatten, spell
from robust_attention.errors import UserError
from robust_attention.report.collect import collect
from robust_attention.report.comparison import Comparison, Entry, Estimate, Row, Score, mean_of
from robust_attention.robustness.results import Record

ABSENT = "–"

_LAYER_STATISTIC = re.compile(r"train/(?:decoder/)?layer\d+/(.+)")


class Text(NamedTuple):
    text: str
    bold: bool = False


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[Text]]


@dataclass(frozen=True)
class Report:
    comparisons: list[Comparison]
    left_out: list[str]
    metrics: Sequence[str] | None  # None: the headline ones

    @classmethod
    def of(cls, patterns: Sequence[str], baseline: str | None = None, metrics: Sequence[str] | None = None) -> Self:
        runs, left_out = collect(patterns)
        by_task = defaultdict(list)
        for run in runs:
            by_task[run.results["task"]].append(run)
        comparisons = [Comparison(task, members) for task, members in sorted(by_task.items())]
        if baseline is not None and not sum(one.choose_baseline(baseline) for one in comparisons):
            labels = "; ".join(row.label for one in comparisons for row in one.rows)
            raise UserError(f"No row fits the baseline '{baseline}'; the rows are {labels}.")
        known = sorted({metric for one in comparisons for score in one.scores for metric in score.metrics})
        if unknown := [name for name in metrics or () if name not in known]:
            raise UserError(f"No score has the metric '{unknown[0]}'; choose from {', '.join(known)}.")
        left_out += [text for one in comparisons for text in one.left_out]
        return cls(comparisons, left_out, metrics or None)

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

    def tables(self, comparison: Comparison) -> Iterator[Table]:
        columns, task = self.columns(comparison), comparison.task
        head = ["model", *(column_title(score, metric) for score, metric in columns)]
        entries = {row: [comparison.entry(row, *column) for column in columns] for row in comparison.rows}
        means = [[Text(row.label), *(mean_text(row, entry) for entry in entries[row])] for row in comparison.rows]
        yield Table(f"{task}: mean ± 95% interval over seeds", head, means)
        others = [row for row in comparison.rows if row is not comparison.baseline]
        if others:
            differences = [[Text(row.label), *map(difference_text, entries[row])] for row in others]
            yield Table(f"{task}: difference from {comparison.baseline.label} ± 95% interval", head, differences)
        if (statistics := statistics_table(comparison)).rows:
            yield statistics
        yield cost_table(comparison)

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
                f"{row.label}: {', '.join(run.name for run in row.runs)}"
                for one in self.comparisons
                for row in one.rows
            ],
        }
        return {heading: list(dict.fromkeys(texts)) for heading, texts in sections.items() if texts}

    def _legend(self) -> list[str]:
        found = [
            entry
            for one in self.comparisons
            for row in one.rows
            for column in self.columns(one)
            if (entry := one.entry(row, *column))
        ]
        shown = [(name, score.metrics[name]) for one in self.comparisons for score, name in self.columns(one)]
        undeclared = ", ".join(dict.fromkeys(name for name, metric in shown if metric.lower_is_better is None))
        legend = {
            "Built-in scores other than perplexity are in percent. Intervals are Student's over seeds, "
            "and Welch's for differences; they are not widened for the number of columns.": True,
            "* marks a winner: its 95% interval against every other row excludes zero.": any(e.winner for e in found),
            "No column has a winner: no row's 95% interval against every other excludes zero.": not any(
                entry.winner for entry in found
            ),
            "With one seed there is no interval, and so no winner.": any(entry.seeds == 1 for entry in found),
            "† These weights were chosen on the scored split, which flatters them; they cannot win.": any(
                entry.chosen_on_scored_split for entry in found
            ),
            f"{undeclared} has no winner, since its direction is unknown; declare it with register_metric.": undeclared,
            "! This score has a warning.": any(entry.warned for entry in found),
        }
        return [text for text, applies in legend.items() if applies]


def column_title(score: Score, metric: str) -> str:
    partial = ", partial" if score.example["partial"] else ""
    arrow = " ↓" if score.metrics[metric].lower_is_better else ""
    return f"{score.title}{partial}: {score.metrics[metric].title}{arrow}"


def mean_text(row: Row, entry: Entry | None) -> Text:
    if entry is None:
        return Text(ABSENT)
    text = _spell(entry.mean, "")
    if entry.seeds == 1:
        text += " (1 seed)"
    elif entry.seeds < len(row.one_run_per_seed()):
        text += f" ({entry.seeds} seeds)"
    if entry.winner:
        text += " *"
    return Text(text + _doubts(entry), entry.winner)


def _doubts(entry: Entry) -> str:
    return (" †" if entry.chosen_on_scored_split else "") + (" !" if entry.warned else "")


def difference_text(entry: Entry | None) -> Text:
    if entry is None or entry.difference is None:
        return Text(ABSENT)
    text = _spell(entry.difference, "+")
    if entry.difference.margin is None:
        text += " (no interval)"
    return Text(text + _doubts(entry))


def _spell(estimate: Estimate, sign: str) -> str:
    return f"{estimate.value:{sign}z.2f}" + ("" if estimate.margin is None else f" ± {estimate.margin:.2f}")


def statistics_table(comparison: Comparison) -> Table:
    """What the variants logged, such as RPC's shrinkage share, as a mean over their layers."""
    found: dict[Row, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in comparison.rows:
        for run in () if row.weights else row.one_run_per_seed():
            layers = defaultdict(list)
            history = [] if "swap" in row.settings else run.results.get("training", {}).get("history")
            for key, value in (history or [{}])[-1].items():
                if logged := _LAYER_STATISTIC.fullmatch(key):
                    layers[logged[1]].append(float(value))
            for name, values in layers.items():
                found[row][name].append(fmean(values))
    names = sorted({name for own in found.values() for name in own})

    def cell(values: list[float]) -> Text:
        if not values or not all(map(math.isfinite, values)):
            return Text(ABSENT if not values else "not finite")
        mean, margin = mean_of(values)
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
        "training_hours": ("training hours", ".3g"),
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
        code = {run.results["seed"]: _code_of(run.results) for run in row.one_run_per_seed()}
        if len({one for versions in code.values() for one in versions}) > 1:
            listed = "; ".join(f"seed {seed}: {' then '.join(versions)}" for seed, versions in code.items())
            yield f"{row.label}: its seeds ran different code ({listed}). See each run's commit and code/."
        for score in comparison.scores:
            for seed, record in row.scores.get(score.key, {}).items():
                who = row.label if seed is None else f"{row.label}, seed {seed}"
                yield from (f"{who}, {score.title}: {text}" for text in record["warnings"])


def protocol_note(title: str, record: Record) -> str:
    details = {key: value for key, value in record["protocol"].items() if key not in ("threat", "parts", "eps")}
    words = ", ".join(f"{key}={spell(value)}" for key, value in flatten(details).items())
    missing = [f"Partial: {'; '.join(record['missing'])}."] if record["partial"] else []
    return " ".join([f"{title}: {record['samples']:,} samples; {words}.", *missing, *record["notes"]])

"""Makes a report, and puts its tables, legend and notes into plain text, for each writer to escape in its own way."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean
from string import ascii_lowercase
from typing import NamedTuple, Self

from robust_attention.report import statistics
from robust_attention.report.columns import MEASURED_COSTS, Column, Seeds
from robust_attention.report.experiments import Experiment, Score, TaskResults, group_by_task
from robust_attention.report.load import collect
from robust_attention.report.selection import Selector
from robust_attention.report.spec import UNITS, QuotedRowSpec, RowSpec, TableSpec, plain_specs
from robust_attention.report.table import Entry, Table
from robust_attention.report.tunings import budget_notes
from robust_attention.runs.records import Record
from robust_attention.runs.settings import flatten, spell
from robust_attention.runs.titles import spell_budget

ABSENT = "–"
RANK_NOTE = "The best mean is in bold, and the second underlined."
_SCALE = 100  # of a score in percent
_LETTERS = [first + second for first in ("", *ascii_lowercase) for second in ascii_lowercase]
_LAYER_STATISTIC = re.compile(r"train/(?:decoder/)?layer\d+/(.+)")
_COSTS = {
    "parameters": ("parameters", ","),
    "macs": ("forward MACs", ","),
    "peak_memory_mib": ("peak training memory (MiB)", ",.1f"),
    "samples_per_second": ("training samples/s", ",.0f"),
    "training_hours": ("training hours", ",.3f"),
    "hardware": ("hardware", ""),
}


class CellText(NamedTuple):
    text: str
    bold: bool = False
    underlined: bool = False
    padding: str = ""  # LaTeX leaves room for this after it, so that the baseline's mean lines up with the others


class Heading(NamedTuple):
    text: str
    latex: str = ""  # the user's own, to be written as it is


class TextRow(NamedTuple):
    name: str
    cells: list[CellText]
    cite: str = ""  # a BibTeX key
    source: str = ""  # of a quoted row: the letter under which the notes name its source
    latex: str = ""  # in place of its name
    group: str = ""
    rule: bool = False

    @classmethod
    def of(cls, spec: RowSpec | QuotedRowSpec, cells: list[CellText], source: str = "") -> Self:
        return cls(spec.name, cells, spec.cite, source, spec.latex, spec.group, spec.rule)


@dataclass(frozen=True)
class TextTable:
    title: str
    corner: str  # above the rows' names
    names: list[Heading]  # of the columns
    groups: list[Heading]  # above each column's name
    rows: list[TextRow]
    notes: Sequence[str] = ()
    label: str = ""  # for LaTeX
    title_latex: str = ""

    @classmethod
    def of(cls, title: str, head: Sequence[str], lines: Sequence[Sequence[str]]) -> Self:
        rows = [TextRow(name, list(map(CellText, texts))) for name, *texts in lines]
        return cls(title, head[0], list(map(Heading, head[1:])), [Heading("")] * len(head[1:]), rows)

    def with_columns(self, places: Sequence[int]) -> Self:
        names, groups = [self.names[place] for place in places], [self.groups[place] for place in places]
        rows = [row._replace(cells=[row.cells[place] for place in places]) for row in self.rows]
        return replace(self, names=names, groups=groups, rows=rows)

    def lines(self) -> list[list[CellText]]:
        """The head and the rows, for a format that has no headings over columns and no footnote marks."""
        pairs = zip(self.groups, self.names, strict=True)
        titles = (f"{group.text}: {name.text}" if group.text else name.text for group, name in pairs)
        lines = [list(map(CellText, [self.corner, *titles]))]
        for row in self.rows:
            name = f"{row.group}: {row.name}" if row.group else row.name
            lines.append([CellText(f"{name} (quoted, {row.source})" if row.source else name), *row.cells])
        return lines


@dataclass(frozen=True)
class Report:
    tables: list[Table]  # the one of a table file, or in the plain report one for each task
    tasks: list[TaskResults]
    left_out: list[str]
    resolve: float = 1  # the difference for which it says how many seeds are needed

    @classmethod
    def of(
        cls,
        patterns: Sequence[str],
        spec: TableSpec | None = None,
        baseline: str | None = None,
        metrics: Sequence[str] | None = None,
        *,
        row_per_seed: bool = False,
        paired: bool = False,
        resolve: float = 1,
    ) -> Self:
        """Without `spec` it is the plain report, whose tables are generated from `baseline` and `metrics`."""
        runs, left_out = collect(patterns)
        tasks = group_by_task(runs, row_per_seed)
        specs = plain_specs(tasks, baseline, metrics) if spec is None else [spec]
        selections = [Selector(one, tasks).select() for one in specs]
        left_out += [text for task in tasks for text in task.left_out]
        left_out += [text for selection in selections for text in selection.skipped]
        return cls([Table(selection, paired) for selection in selections], tasks, left_out, resolve)

    @property
    def is_plain(self) -> bool:
        """The plain report stands alone. A table file's goes into a paper, with its legend under each table."""
        return self.tables[0].spec.is_plain

    def text_tables(self, of: Table | None = None, for_terminal: bool = False) -> list[TextTable]:
        """What is shown of all its tables, or of one."""
        shown = []
        for table in self.tables if of is None else [of]:
            found = [_line_by_line(table)] if self.is_plain and for_terminal else _means_and_differences(table)
            further = [_seeds_needed(table, self.resolve)] if self.is_plain or for_terminal else []
            if self.is_plain:
                further += [_logged_statistics(table.task), _costs(table.task)]
            shown += found + [one for one in further if one.rows]
        return shown

    @cached_property
    def sections(self) -> dict[str, list[str]]:
        """Sentences under headings. Those of a table file are for its author, and stay out of the paper."""
        sections = {"Left out": self.left_out}
        if self.is_plain:
            experiments = [one for task in self.tasks for one in task.experiments]
            scores = [score for task in self.tasks for score in task.scores]
            sections["Warnings"] = [text for table in self.tables for text in _warnings(table)]
            sections["Reading the tables"] = [
                "Built-in scores other than perplexity are in percent. A mean has Student's interval over seeds.",
                *(
                    f"{table.spec.task}: {note}" if len(self.tables) > 1 else note
                    for table in self.tables
                    for note in _legend(table)
                ),
            ]
            sections["Protocols"] = [protocol_note(score.title, score.example) for score in scores]
            sections["Runs"] = [f"{one.full_label}: {', '.join(run.name for run in one.runs)}" for one in experiments]
        else:
            (table,) = self.tables
            shown = [table.experiments_of(row) for row in range(len(table.names))]
            unused = [one for one in table.selection.experiments if not any(one in row for row in shown)]
            sections["Not in this table"] = [one.full_label for one in unused]
            sections["Warnings"] = list(_warnings(table))
            sections["Protocols"] = [protocol_note(column.title, column.example) for column in table.score_columns]
            sections["Rows"] = [
                f"{name}: {'; '.join(one.full_label for one in row)}"
                for name, row in zip(table.names, shown, strict=True)
            ]
        return {heading: list(dict.fromkeys(texts)) for heading, texts in sections.items() if texts}


def _means_and_differences(table: Table) -> list[TextTable]:
    spec, means, differences = table.spec, [], []
    for at, (row, entries) in enumerate(zip(spec.rows, table.entries, strict=True)):
        pairs = list(zip(entries, table.columns, strict=True))
        means.append(TextRow.of(row, [_mean_cell(table, *pair) for pair in pairs]))
        if at != table.baseline:
            differences.append(TextRow.of(row, [_difference_cell(table, *pair) for pair in pairs])._replace(cite=""))
    for quoted in spec.quoted_rows:
        cells = [_quoted_cell(table, quoted, column) for column in table.columns]
        means.append(TextRow.of(quoted, cells, _source_letters(spec)[quoted.quoted]))
    groups = [Heading(column.group, column.group_latex) for column in spec.columns]
    names = list(map(_heading, table.columns))
    if spec.is_plain:
        first = TextTable(f"{spec.task}: mean ± 95% interval over seeds", "model", names, groups, means)
        second = replace(first, title=f"{spec.task}: difference from {spec.baseline} ± 95% interval", rows=differences)
        return [first, second] if differences else [first]
    first = TextTable(spec.caption, "Model", names, groups, means, _legend(table), spec.label, spec.caption_latex)
    if not spec.baseline or not table.compared_places or spec.differences == "cell":
        return [first]
    second = replace(
        first,
        title=f"Differences from {spec.baseline}, with 95% intervals.",
        rows=differences,
        notes=_difference_notes(table) + _doubt_notes(table),
        label=f"{spec.label}-differences" if spec.label else "",
        title_latex="",
    )
    return [first, second.with_columns(table.compared_places)]


def _line_by_line(table: Table) -> TextTable:
    """A line for each score and model, since a column for each score soon outgrows a screen."""
    lines = []
    for place, column in enumerate(table.columns):
        title = column.title
        for name, entries in zip(table.names, table.entries, strict=True):
            if entry := entries[place]:
                mean, difference = _mean_cell(table, entry, column), _difference_cell(table, entry, column)
                lines.append([title, name, mean.text, difference.text])
                title = ""
    head = ["score", "model", "mean ± 95%", f"difference from {table.spec.baseline}"]
    return TextTable.of(table.spec.task, head, lines)


def _heading(column: Column) -> Heading:
    name = column.spec.name
    if column.metric.lower_is_better and "↓" not in name:
        name += " ↓"
    if column.spec.cost == "peak_memory" and "MiB" not in name:
        name += " (MiB)"
    return Heading(name, column.spec.latex)


def _quoted_cell(table: Table, row: QuotedRowSpec, column: Column) -> CellText:
    figures = (_number(one, table, column) for one in row.values.get(column.title, ()) if one is not None)
    return CellText(" ± ".join(figures) or ABSENT)


def _mean_cell(table: Table, entry: Entry | None, column: Column) -> CellText:
    if entry is None:
        return CellText(ABSENT)
    spec, count, number = table.spec, len(entry.values), partial(_number, table=table, column=column)
    words = [number(entry.mean.value)]
    if column.spec.cost:
        return CellText(words[0])
    margin = {"ci95": entry.mean.margin, "std": statistics.deviation(entry.values), "none": None}[spec.spread]
    if _is_too_wide(margin, column):
        words.append(f"({number(min(entry.values))} to {number(max(entry.values))})")
    elif margin is not None:
        words.append(f"± {number(margin)}")
    in_cell = spec.differences == "cell" and bool(spec.baseline)
    if in_cell and entry.difference is not None:
        words.append(f"({number(entry.difference.value, sign='+')}{'*' if entry.significant else ''})")
    if not spec.is_plain:
        if count < table.most_seeds:
            words.append(f"(n = {count})")
    elif count == 1:
        words.append("(1 seed)")
    elif count < len(entry.experiment.one_run_per_seed()):
        words.append(f"({count} seeds)")
    if entry.winner and (spec.is_plain or spec.emphasis != "significant"):
        words.append("*")
    text = " ".join(words + _doubts(entry.seeds))
    padding = f" ({number(0, sign='+')})" if in_cell and entry.difference is None else ""
    if spec.emphasis == "rank":
        return CellText(text, entry.rank == 1, entry.rank == 2, padding)
    return CellText(text, entry.winner and spec.emphasis == "significant", padding=padding)


def _difference_cell(table: Table, entry: Entry | None, column: Column) -> CellText:
    if entry is None or entry.difference is None:
        return CellText(ABSENT)
    words, margin = [_number(entry.difference.value, table, column, sign="+")], entry.difference.margin
    if margin is None or (column.metric.in_percent and margin > _SCALE):
        words.append("(no interval)")
    else:
        words.append(f"± {_number(margin, table, column)}")
    marks = {f"(n = {entry.pairs})": entry.pairs, "*": entry.significant, "‡": entry.over_samples}
    words += [mark for mark, applies in marks.items() if applies]
    return CellText(" ".join(words + _doubts(entry.seeds)))


def _number(value: float, table: Table, column: Column, sign: str = "") -> str:
    """Parameters and MACs are in the unit that suits the column's largest, unless a quoted one needs a larger."""
    unit, commas = "", "," if column.spec.cost else ""
    if column.spec.cost and column.spec.cost not in MEASURED_COSTS:
        largest = max((one for seeds in column.seeds for one in seeds.values.values()), default=value)
        unit = next((name for name in reversed(UNITS) if max(largest, value) >= UNITS[name]), "")
    return f"{value / UNITS.get(unit, 1):{sign}z{commas}.{table.decimals(column)}f}{unit}".replace("-", "−")


def _is_too_wide(margin: float | None, column: Column) -> bool:
    return margin is not None and column.metric.in_percent and 2 * margin > _SCALE


def _doubts(seeds: Seeds) -> list[str]:
    marks = {"†": seeds.chosen_on_scored_split, "§": seeds.lost, "?": seeds.is_at_chance}
    marks["!"] = seeds.warnings and not seeds.is_at_chance
    return [mark for mark, applies in marks.items() if applies]


def _source_letters(spec: TableSpec) -> dict[str, str]:
    return dict(zip(dict.fromkeys(row.quoted for row in spec.quoted_rows), _LETTERS, strict=False))


def _legend(table: Table) -> list[str]:
    """Explains each mark that the table has."""
    spec = table.spec
    notes = _mean_notes(table) if spec.notes else []
    if spec.is_plain:  # Its differences have no notes of their own.
        notes += _difference_notes(table)
    if spec.notes:
        rows = {name: table.experiments_of(row) for row, name in enumerate(table.names)}
        notes += budget_notes(
            {name: [one for each in own for one in each.tunings] for name, own in rows.items() if own}
        )
    notes += _doubt_notes(table) + _empty_notes(table)
    if spec.quoted_rows:
        notes.append("Quoted rows were not run here, and their protocols may differ.")
    if any(column.title not in row.values for row in spec.quoted_rows for column in table.columns):
        notes.append(f"In those, {ABSENT} is a figure that is not quoted.")
    return notes + [f"({letter}) {source.rstrip('.')}." for source, letter in _source_letters(spec).items()]


def _mean_notes(table: Table) -> list[str]:
    spec, entries, notes = table.spec, table.all_entries, []
    if not spec.is_plain:
        spread = {"ci95": " ± 95% interval", "std": " ± standard deviation", "none": ""}[spec.spread]
        fewer = ", or over n" if any(len(entry.values) < table.most_seeds for entry in entries) else ""
        over_seeds = f"Mean{spread} over {table.most_seeds} seeds{fewer}."
        notes.append(over_seeds if table.most_seeds > 1 else "Each score is of one model.")
    if spec.emphasis == "rank" and any(entry.rank for entry in entries):
        notes.append(RANK_NOTE)
    if spec.differences == "cell" and table.compared_places and spec.baseline:
        notes += [f"In brackets is the difference from {spec.baseline}.", *_significance_notes(table)]
    if any(column.spec.cost in MEASURED_COSTS for column in table.columns):
        hardware = {one.cost()["hardware"] for column in table.columns if column.spec.cost for one in _shown(column)}
        notes.append(f"Speed and memory are of training, on {' or '.join(sorted(filter(None, hardware))) or 'no run'}.")
    pairs = (pair for row in table.entries for pair in zip(row, table.columns, strict=True))
    if spec.spread == "ci95" and any(entry and _is_too_wide(entry.mean.margin, column) for entry, column in pairs):
        notes.append("(a to b) is the seeds' range, shown where their interval would be wider than 100 points.")

    correction = f", Bonferroni-corrected for {table.contested_columns} columns" if table.contested_columns > 1 else ""
    wins = f"beats every other row (p < 0.05{correction})"
    if any(entry.winner for entry in entries):
        has_star = spec.is_plain or spec.emphasis != "significant"
        notes.append(f"A mean with * is a winner: it {wins}." if has_star else f"A score in bold {wins}.")
    elif table.could_have_winner:
        notes.append(f"No column has a winner: no row {wins}." if spec.is_plain else f"No row {wins}.")

    if spec.is_plain:
        if any(len(entry.values) == 1 for entry in entries):
            notes.append("With one seed there is no interval over seeds, and so no winner.")
        for name in dict.fromkeys(one.metric_name for one in table.columns if one.metric.lower_is_better is None):
            notes.append(f"{name} has no winner, since its direction is unknown; declare it with register_metric.")
    else:  # A generated column says so in its title.
        limited = defaultdict(list)
        for column in table.score_columns:
            if column.score.example["partial"]:
                limited[max(cell["samples"] for cell in column.score.example["cells"].values())].append(column.title)
        notes += [f"Partial, on {count:,} samples: {'; '.join(titles)}." for count, titles in limited.items()]
    return notes


def _difference_notes(table: Table) -> list[str]:
    entries, notes = [entry for entry in table.all_entries if entry.difference], []
    if any(not entry.over_samples for entry in entries):
        kind = "are paired by seed, over the seeds that both rows have" if table.paired else "have Welch's interval"
        notes.append(f"Differences {kind}.")
    if any(entry.over_samples for entry in entries):
        notes.append("‡ This interval is paired by sample. It covers the choice of the test set, and not the training.")
    if any(entry.over_samples and not entry.is_tested for entry in entries):
        notes.append("Separately trained models with one seed each are not tested for significance.")
    return notes + _significance_notes(table)


def _shown(column: Column) -> list[Experiment]:
    return [seeds.experiment for seeds in column.seeds if seeds.experiment and seeds.values]


def _significance_notes(table: Table) -> list[str]:
    entries, notes = table.all_entries, []
    if count := len(table.tested):
        correction = f"p < 0.05, Holm-corrected for {count} comparisons" if count > 1 else "p < 0.05"
        if any(entry.significant for entry in entries):
            notes.append(f"A difference with * is significant ({correction}).")
        else:
            notes.append(f"No difference is significant ({correction}).")
    return notes


def _doubt_notes(table: Table) -> list[str]:
    marks, notes = {mark for entry in table.all_entries for mark in _doubts(entry.seeds)}, []
    if "§" in marks:
        rows = zip(table.names, table.entries, strict=True)
        lost = [f"{name}: {_lost_text(one.seeds)}" for name, row in rows for one in row if one and one.seeds.lost]
        notes.append(f"§ {'; '.join(dict.fromkeys(lost))}. The mean is over the others, and cannot win.")
    if "?" in marks:
        notes.append("? The labels were matched by a guess, and the score is at chance, so it is no result.")
    if "†" in marks:
        notes.append("† These weights were chosen on the scored split, which flatters them; they cannot win.")
    if "!" in marks:
        notes.append(
            "! This score may mislead, as with masked gradients or a random model; the report's warnings say why."
        )
    if any(entry.seeds.is_flattered for entry in table.all_entries):
        notes[-1] += " A score that is known to be flattered cannot win."
    return notes


def _lost_text(seeds: Seeds) -> str:
    """As in "2 of 5 seeds diverged"."""
    return f"{len(seeds.lost)} of {len(seeds.lost) + len(seeds.values)} seeds {' or '.join(sorted(set(seeds.lost)))}"


def _empty_notes(table: Table) -> list[str]:
    if all(entry for row in table.entries for entry in row):
        return []
    if table.spec.is_plain:
        return [f"{ABSENT} in place of a mean: that model has not been scored under that protocol."]
    notes = []
    for row, name in enumerate(table.names):
        by_reason = defaultdict(list)
        for column in table.columns:
            if not column.seeds[row].values:
                by_reason[why_empty(table, row, column)].append(column.title)
        for reason, titles in by_reason.items():
            where = "" if len(titles) == len(table.columns) else f" in {', '.join(titles)}"
            notes.append(f"{name}{where}: {reason}")
    return [f"{ABSENT} {'; '.join(notes)}."]


def why_empty(table: Table, row: int, column: Column) -> str:
    seeds = column.seeds[row]
    if seeds.experiment is None:
        return "no run"
    if seeds.lost and not seeds.experiment.scores:
        return _lost_text(seeds)
    if not column.spec.suite:
        return "not measured" if column.spec.cost else "not every column of the mean is scored"
    if any(suite == column.score.suite for suite, _ in seeds.experiment.scores):
        return "scored only under another protocol"
    edited = [one for one in table.selection.experiments if one.is_edited and one.records(column.score)]
    if any(run in seeds.experiment.runs for one in edited for run in one.runs):
        return "scored only with edited code"
    return "not scored"


def _seeds_needed(table: Table, difference: float) -> TextTable:
    """How many seeds each model needs, if seeds go on to differ as these do."""
    tests, lines = max(len(table.tested), 1), []
    for column in table.columns:
        if spread := table.spread(column):
            counts = (statistics.seeds_needed(difference, spread, one, table.paired) for one in (1, tests))
            texts = (f"over {statistics.MOST_SEEDS:,}" if count is None else str(count) for count in counts)
            lines.append([column.title, f"{spread:.2f}", *texts])
    title = f"seeds needed to detect a difference of {difference:g} with 80% power"
    spread_title = "deviation of paired differences" if table.paired else "deviation between seeds"
    head = ["score", spread_title, "seeds, uncorrected", f"seeds, corrected for {tests}"]
    return TextTable.of(f"{table.spec.task}: {title}" if table.spec.is_plain else title, head, lines)


def _logged_statistics(task: TaskResults) -> TextTable:
    """What the variants logged, such as RPC's shrinkage share, as a mean over their layers."""
    found: dict[Experiment, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for experiment in task.experiments:
        if experiment.weights or experiment.is_swap:
            continue
        for run in experiment.one_run_per_seed():
            layers = defaultdict(list)
            history = run.results.get("training", {}).get("history") or [{}]
            for key, value in history[-1].items():
                if logged := _LAYER_STATISTIC.fullmatch(key):
                    layers[logged[1]].append(float(value))
            for name, values in layers.items():
                found[experiment][name].append(fmean(values))
    names = sorted({name for own in found.values() for name in own})

    def text(values: list[float]) -> str:
        if not values:
            return ABSENT
        if not all(map(math.isfinite, values)):
            return "not finite"
        mean, margin, _ = statistics.mean_of(values)
        return f"{mean:.3g}" if margin is None else f"{mean:.3g} ± {margin:.2g}"

    lines = [[experiment.label, *(text(own[name]) for name in names)] for experiment, own in found.items()]
    title = f"{task.name}: the variants' statistics in the last stretch of training"
    return TextTable.of(title, ["model", *names], lines)


def _costs(task: TaskResults) -> TextTable:
    lines = []
    for experiment in task.experiments:
        cost = experiment.cost()
        texts = (ABSENT if cost[key] is None else format(cost[key], style) for key, (_, style) in _COSTS.items())
        lines.append([experiment.label, str(len(experiment.one_run_per_seed())), *texts])
    return TextTable.of(f"{task.name}: cost", ["model", "seeds", *(title for title, _ in _COSTS.values())], lines)


def _warnings(table: Table) -> Iterator[str]:
    spec = table.spec
    if spec.baseline_is_guess:
        yield f"Several rows could be the baseline, and {spec.baseline} came first; choose with --baseline."
    yield from table.selection.warnings
    shown: list[tuple[Experiment, Score]]
    if spec.is_plain:  # Also of the scores that `--metrics` leaves to the CSV file.
        shown = [(experiment, score) for experiment in table.task.experiments for score in table.task.scores]
    else:
        shown = [(one.experiment, column.score) for column in table.columns for one in column.seeds if one.experiment]
    for experiment, score in shown:
        label, code = experiment.label, experiment.code_by_seed
        if len({one for versions in code.values() for one in versions}) > 1:
            listed = "; ".join(f"seed {seed}: {' then '.join(versions)}" for seed, versions in code.items())
            yield f"{label}: its seeds ran different code ({listed}). See each run's commit and code/."
        if experiment.is_edited:
            yield f"{label}: these scores were made with other code than the weights were trained with."
        for seed, record in experiment.records(score).items():
            who = label if seed is None else f"{label}, seed {seed}"
            yield from (f"{who}, {score.title}: {text}" for text in record["warnings"])


def protocol_note(title: str, record: Record) -> str:
    details = {key: value for key, value in record["protocol"].items() if key not in ("threat", "parts")}
    if isinstance(details.get("eps"), int | float):
        details["eps"] = spell_budget(details["eps"])
    words = ", ".join(f"{key}={spell(value)}" for key, value in flatten(details).items())
    missing = [f"Partial: {'; '.join(record['missing'])}."] if record["partial"] else []
    return " ".join([f"{title}: {record['samples']:,} samples; {words}.", *missing, *record["notes"]])

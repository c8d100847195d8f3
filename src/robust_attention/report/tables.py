"""A grid's tables and legend as plain text, for each format to escape in its own way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from robust_attention.report import statistics
from robust_attention.report.table import Column, Entry, Grid

ABSENT = "–"
_SCALE = 100  # of a score in percent


class Text(NamedTuple):
    text: str
    bold: bool = False


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[Text]]


@dataclass(frozen=True)
class NumberStyle:
    spread: str = "ci95"  # or "std", or "none"
    decimals: int = 2

    def number(self, value: float, signed: bool = False) -> str:
        return f"{value:{'+' if signed else ''}z.{self.decimals}f}".replace("-", "−")

    def mean(self, entry: Entry, column: Column) -> str:
        mean = self.number(entry.mean.value)
        margin = {"ci95": entry.mean.margin, "std": statistics.deviation(entry.values), "none": None}[self.spread]
        if margin is None:
            return mean
        if column.metric.in_percent and 2 * margin > _SCALE:
            return f"{mean} ({self.number(min(entry.values))} to {self.number(max(entry.values))})"
        return f"{mean} ± {self.number(margin)}"

    def difference(self, entry: Entry | None, column: Column) -> Text:
        if entry is None or entry.difference is None:
            return Text(ABSENT)
        text, margin = self.number(entry.difference.value, signed=True), entry.difference.margin
        if margin is None or (column.metric.in_percent and margin > _SCALE):
            text += " (no interval)"
        else:
            text += f" ± {self.number(margin)}"
        if entry.pairs:
            text += f" (n = {entry.pairs})"
        marks = {"*": entry.significant, "‡": entry.over_samples}
        return Text(" ".join([text, *(mark for mark, applies in marks.items() if applies), *doubts(entry)]))


def doubts(entry: Entry) -> list[str]:
    marks = {"†": entry.chosen_on_scored_split, "§": entry.lost, "?": entry.is_at_chance}
    marks["!"] = entry.warned and not entry.is_at_chance
    return [mark for mark, applies in marks.items() if applies]


def lost_text(lost: Sequence[str], survivors: int) -> str:
    """As in "2 of 5 seeds diverged"."""
    return f"{len(lost)} of {len(lost) + survivors} seeds {' or '.join(sorted(set(lost)))}"


def mean_text(entry: Entry | None, column: Column, seeds: int) -> Text:
    """`seeds` is the number that its row has on any score."""
    if entry is None:
        return Text(ABSENT)
    words = [NumberStyle().mean(entry, column)]
    if len(entry.values) == 1:
        words.append("(1 seed)")
    elif len(entry.values) < seeds:
        words.append(f"({len(entry.values)} seeds)")
    if entry.winner:
        words.append("*")
    return Text(" ".join(words + doubts(entry)), entry.winner)


def difference_rows(grid: Grid, style: NumberStyle) -> list[list[Text]]:
    return [
        [Text(name), *map(style.difference, entries, grid.columns)]
        for row, (name, entries) in enumerate(zip(grid.names, grid.entries, strict=True))
        if row != grid.baseline
    ]


def seeds_table(grid: Grid, difference: float, prefix: str = "") -> Table:
    """How many seeds each model needs, if seeds go on to differ as these do."""
    tests = max(grid.tested_differences, 1)
    rows = []
    for column in grid.columns:
        if spread := grid.spread(column):
            counts = (statistics.seeds_needed(difference, spread, one, grid.paired) for one in (1, tests))
            texts = (f"over {statistics.MOST_SEEDS:,}" if count is None else str(count) for count in counts)
            rows.append([Text(text) for text in (column.title, f"{spread:.2f}", *texts)])
    spread_title = "deviation of paired differences" if grid.paired else "deviation between seeds"
    head = ["score", spread_title, "seeds, uncorrected", f"seeds, corrected for {tests}"]
    return Table(f"{prefix}seeds needed to detect a difference of {difference:g} with 80% power", head, rows)


def doubt_notes(grid: Grid) -> list[str]:
    entries, notes = grid.all_entries, []
    rows = zip(grid.names, grid.entries, strict=True)
    lost = [f"{name}: {lost_text(one.lost, len(one.values))}" for name, row in rows for one in row if one and one.lost]
    if lost:
        notes.append(f"§ {'; '.join(dict.fromkeys(lost))}. The mean is over the others, and cannot win.")
    if any(entry.is_at_chance for entry in entries):
        notes.append("? The labels were matched by a guess, and the score is at chance, so it is no result.")
    if any(entry.chosen_on_scored_split for entry in entries):
        notes.append("† These weights were chosen on the scored split, which flatters them; they cannot win.")
    if any("!" in doubts(entry) for entry in entries):
        notes.append(
            "! This score may mislead, as with masked gradients or a random model; the report's warnings say why."
        )
    if any(entry.is_flattered for entry in entries):
        notes[-1] += " A score that is known to be flattered cannot win."
    return notes


def range_notes(grid: Grid) -> list[str]:
    for entries in grid.entries:
        for entry, column in zip(entries, grid.columns, strict=True):
            if entry and column.metric.in_percent and 2 * (entry.mean.margin or 0) > _SCALE:
                return ["(a to b) is the seeds' range, shown where their interval would be wider than 100 points."]
    return []


def difference_notes(grid: Grid) -> list[str]:
    entries, notes = [entry for entry in grid.all_entries if entry.difference], []
    if any(not entry.over_samples for entry in entries):
        kind = "are paired by seed, over the seeds that both rows have" if grid.paired else "have Welch's interval"
        notes.append(f"Differences {kind}.")
    if any(entry.over_samples for entry in entries):
        notes.append("‡ This interval is paired by sample. It covers the choice of the test set, and not the training.")
    if any(entry.over_samples and not entry.is_tested for entry in entries):
        notes.append("Separately trained models with one seed each are not tested for significance.")
    if count := grid.tested_differences:
        correction = f"p < 0.05, Holm-corrected for {count} comparisons" if count > 1 else "p < 0.05"
        if any(entry.significant for entry in entries):
            notes.append(f"A difference with * is significant ({correction}).")
        else:
            notes.append(f"No difference is significant ({correction}).")
    return notes


def winner_rule(grid: Grid) -> str:
    count = grid.contested_columns
    return f"beats every other row (p < 0.05{f', Bonferroni-corrected for {count} columns' if count > 1 else ''})"

"""The table that a table file describes, with its notes, for a terminal, Markdown and CSV."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string import ascii_lowercase
from typing import Any, Self

from robust_attention.report import tables
from robust_attention.report.csv_formats import csv_text, entry_fields, significance_fields
from robust_attention.report.document import compare_runs, protocol_note, row_warnings
from robust_attention.report.experiments import Row
from robust_attention.report.selection import Chosen, Missing, Selection
from robust_attention.report.spec import RowSpec, TableSpec
from robust_attention.report.table import Column, Entry, Grid
from robust_attention.report.tables import ABSENT, NumberStyle, Table, Text
from robust_attention.report.writers import markdown_table, markdown_text, terminal_notes, terminal_table


@dataclass(frozen=True)
class Panel:
    """One table of the paper."""

    caption: str
    label: str
    groups: list[str]  # above each column's name
    names: list[str]
    rows: list[list[Text]]
    quoted: list[tuple[str, list[Text]]]  # each with the letter of its source
    notes: list[str]
    cites: list[str]  # for each of `rows`, and then each of `quoted`

    def as_table(self, title: str) -> Table:
        titles = [f"{group}: {name}" if group else name for group, name in zip(self.groups, self.names, strict=True)]
        quoted = [[Text(f"{row[0].text} (quoted, {letter})"), *row[1:]] for letter, row in self.quoted]
        return Table(title, ["Model", *titles], self.rows + quoted)


@dataclass(frozen=True)
class PaperTable:
    spec: TableSpec
    chosen: list[Chosen]
    grid: Grid
    rows: list[RowSpec]  # the measured ones
    all_rows: list[Row]
    left_out: list[str]
    warnings: list[str]
    resolve: float

    @classmethod
    def of(cls, patterns: Sequence[str], spec: TableSpec, *, paired: bool = False, resolve: float = 1) -> Self:
        comparisons, left_out = compare_runs(patterns)
        while True:
            selection = Selection(spec, comparisons)
            try:
                rows = selection.rows()
                chosen = selection.columns(rows)
                break
            except Missing as error:
                rest = spec.without(error.part)
                if not spec.skip_missing or not rest.columns or all(row.quoted for row in rest.rows):
                    raise
                spec = rest
                left_out.append(str(error).partition(";")[0] + ".")
        names = [row.name for row in rows]
        baseline = 0 if spec.baseline is None else names.index(spec.baseline)
        grid = Grid(names, [one.column for one in chosen], baseline, paired)
        all_rows, warnings = selection.all_rows(), list(selection.warnings(rows, chosen))
        return cls(spec, chosen, grid, rows, all_rows, left_out, warnings, resolve)

    @property
    def _style(self) -> NumberStyle:
        return NumberStyle(self.spec.spread, self.spec.decimals)

    @property
    def _quoted(self) -> list[RowSpec]:
        return [row for row in self.spec.rows if row.quoted is not None]

    @cached_property
    def _most_seeds(self) -> int:
        return max(len(entry.values) for entry in self.grid.all_entries)

    def panels(self) -> list[Panel]:
        """The scores, and with a `baseline` the differences from it."""
        spec, grid = self.spec, self.grid
        sources = dict(zip(dict.fromkeys(row.quoted for row in self._quoted), _letters(), strict=False))
        scores = Panel(
            spec.caption,
            spec.label,
            [column.group for column in spec.columns],
            [
                f"{column.name} ↓" if found.metric.lower_is_better and "↓" not in column.name else column.name
                for column, found in zip(spec.columns, grid.columns, strict=True)
            ],
            [
                [Text(name), *map(self._mean, entries, grid.columns)]
                for name, entries in zip(grid.names, grid.entries, strict=True)
            ],
            [(sources[row.quoted], [Text(row.name), *self._values(row)]) for row in self._quoted],
            self._score_notes()
            + self._empty_notes()
            + self._quoting_note()
            + [f"({letter}) {source.rstrip('.')}." for source, letter in sources.items() if source],
            [row.cite for row in (*self.rows, *self._quoted)],
        )
        compared = grid.compared_places
        if spec.baseline is None or not compared:
            return [scores]
        differences = replace(
            scores,
            caption=f"Differences from {spec.baseline}, with 95% intervals.",
            label=spec.label and f"{spec.label}-differences",
            groups=[scores.groups[place] for place in compared],
            names=[scores.names[place] for place in compared],
            rows=[
                [name, *(cells[place] for place in compared)]
                for name, *cells in tables.difference_rows(grid, self._style)
            ],
            quoted=[],
            cites=[""] * (len(grid.names) - 1),
            notes=tables.difference_notes(grid) + tables.doubt_notes(grid),
        )
        return [scores, differences]

    def _mean(self, entry: Entry | None, column: Column) -> Text:
        if entry is None:
            return Text(ABSENT)
        count = [f"(n = {len(entry.values)})"] if len(entry.values) < self._most_seeds else []
        return Text(" ".join([self._style.mean(entry, column), *count, *tables.doubts(entry)]), entry.winner)

    def _values(self, row: RowSpec) -> list[Text]:
        places = range(len(self.spec.columns))
        return [Text(self._style.number(row.values[at]) if at in row.values else ABSENT) for at in places]

    def _score_notes(self) -> list[str]:
        grid, seeds = self.grid, self._most_seeds
        if not self.spec.notes:
            return tables.doubt_notes(grid)
        spread = {"ci95": " ± 95% interval", "std": " ± standard deviation", "none": ""}[self.spec.spread]
        fewer = ", or over n" if any(len(entry.values) < seeds for entry in grid.all_entries) else ""
        notes = [f"Mean{spread} over {seeds} seeds{fewer}." if seeds > 1 else "Each score is of one model."]
        if self.spec.spread == "ci95":
            notes += tables.range_notes(grid)
        if any(entry.winner for entry in grid.all_entries):
            notes.append(f"A score in bold {tables.winner_rule(grid)}.")
        elif grid.could_have_winner:
            notes.append(f"No row {tables.winner_rule(grid)}.")
        partial = defaultdict(list)
        for one in (one for one in self.chosen if one.score.example["partial"]):
            partial[max(cell["samples"] for cell in one.score.example["cells"].values())].append(one.column.title)
        notes += [f"Partial, on {count:,} samples: {'; '.join(titles)}." for count, titles in partial.items()]
        notes += tables.doubt_notes(grid)
        return notes

    def why_empty(self, row: int, place: int) -> str | None:
        """None for a cell that has a score."""
        chosen = self.chosen[place]
        found, lost = chosen.rows[row], chosen.column.lost_seeds(row)
        if self.grid.entries[row][place] is not None:
            return None
        if found is None:
            return "no run"
        if lost and not found.scores:
            return tables.lost_text(lost, 0)
        has_suite = any(suite == chosen.score.key[0] and records for (suite, _), records in found.scores.items())
        if has_suite:
            return "scored only under another protocol"
        edited = (one for one in self.all_rows if "scored_code" in one.settings and one.scores.get(chosen.score.key))
        return (
            "scored only with edited code"
            if any(run in found.runs for one in edited for run in one.runs)
            else "not scored"
        )

    def _empty_notes(self) -> list[str]:
        notes = []
        for row, name in enumerate(self.grid.names):
            by_reason = defaultdict(list)
            for place, column in enumerate(self.grid.columns):
                if reason := self.why_empty(row, place):
                    by_reason[reason].append(column.title)
            for reason, titles in by_reason.items():
                where = "" if len(titles) == len(self.chosen) else f" in {', '.join(titles)}"
                notes.append(f"{name}{where}: {reason}")
        return [f"{ABSENT} {'; '.join(notes)}."] if notes else []

    def _quoting_note(self) -> list[str]:
        notes = ["Quoted rows were not run here, and their protocols may differ."] if self._quoted else []
        if any(len(row.values) < len(self.chosen) for row in self._quoted):
            notes.append(f"In those, {ABSENT} is a figure that is not quoted.")
        return notes

    def checks(self) -> dict[str, list[str]]:
        """What the author should read, and the paper need not show."""
        warnings = [text for one in self.chosen for row in one.rows if row for text in row_warnings(row, [one.score])]
        experiments = [dict.fromkeys(one.rows[at] for one in self.chosen) for at in range(len(self.grid.names))]
        shown = {row for rows in experiments for row in rows}
        sections = {
            "Left out": self.left_out,
            "Not in this table": [row.full_label for row in self.all_rows if row not in shown],
            "Warnings": self.warnings + warnings,
            "Protocols": [protocol_note(one.column.title, one.score.example) for one in self.chosen],
            "Rows": [
                f"{name}: {'; '.join(row.full_label for row in rows if row)}"
                for name, rows in zip(self.grid.names, experiments, strict=True)
            ],
        }
        return {heading: list(dict.fromkeys(texts)) for heading, texts in sections.items() if texts}


def _letters() -> list[str]:
    return [first + second for first in ("", *ascii_lowercase) for second in ascii_lowercase]


def as_terminal(paper: PaperTable) -> str:
    parts = []
    for panel in paper.panels():
        rows = [[Text(f"{text} *" if bold else text) for text, bold in row] for row in panel.rows]
        notes = [note.replace("in bold", "with *") for note in panel.notes]
        parts.append("\n".join([terminal_table(replace(panel, rows=rows).as_table(panel.caption)), *notes]))
    if (seeds := tables.seeds_table(paper.grid, paper.resolve)).rows:
        parts.append(terminal_table(seeds))
    return "\n\n".join(parts + terminal_notes(paper.checks())) + "\n"


def as_markdown(paper: PaperTable) -> str:
    parts = []
    for panel in paper.panels():
        parts += [
            markdown_text(panel.caption),
            markdown_table(panel.as_table("")),
            markdown_text(" ".join(panel.notes)),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_csv(paper: PaperTable) -> str:
    grid, rows = paper.grid, list[dict[str, Any]]()
    empty = []
    for at, (name, entries) in enumerate(zip(grid.names, grid.entries, strict=True)):
        for place, (entry, column) in enumerate(zip(entries, grid.columns, strict=True)):
            head = {"row": name, "column": column.title, "metric": column.name}
            if entry is None:
                empty.append(head | {"notes": paper.why_empty(at, place)})
            else:
                fields = entry_fields(entry, grid.names[grid.baseline]) | significance_fields(entry)
                warnings = dict.fromkeys(text for record in column.seeds[at].values() for text in record["warnings"])
                marks = {"chosen_on_scored_split": entry.chosen_on_scored_split, "notes": " ".join(warnings)}
                rows.append(head | fields | {"quoted": None} | marks)
    for row in paper.spec.rows:
        for place, value in row.values.items():
            column = grid.columns[place]
            rows.append(
                {"row": row.name, "column": column.title, "metric": column.name, "mean": value, "quoted": row.quoted}
            )
    return csv_text(rows + empty)

"""Groups one task's runs into rows, and their scores into columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from robust_attention.errors import UserError
from robust_attention.report.defaults import GROUPS, IMPLIED, has_choice, is_same
from robust_attention.report.labels import attention_words, column_titles, row_labels
from robust_attention.report.load import ScoredRun, weights_name
from robust_attention.report.table import Column
from robust_attention.runs.metrics import Metric, metric_of
from robust_attention.runs.records import Record, protocol_hash
from robust_attention.runs.settings import flatten, rounded, settings_hash

ScoreKey = tuple[str, str]  # a suite, and the hash of its protocol

_USUAL_BASELINES = ("symmetric", "softmax")


@dataclass(eq=False)
class Row:
    """One experiment's seeds, with one kind of weights."""

    settings: dict[str, Any]
    weights: str
    label: str = ""
    full_label: str = ""  # never cut short
    runs: list[ScoredRun] = field(default_factory=list)
    scores: dict[ScoreKey, dict[Any, Record]] = field(default_factory=lambda: defaultdict(dict))  # by seed
    lost: dict[Any, str] = field(default_factory=dict)  # for each seed that has no scores: "diverged" or "failed"

    @property
    def is_swap(self) -> bool:
        """Whether its attention was changed after training."""
        return "swap" in self.settings

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Its settings as a person would name them. `attention` is the one that it was scored with."""
        facts = {**IMPLIED, "task": self.runs[0].results["task"], "weights": self.weights.lower() or "last"}
        facts |= flatten(self.settings)
        if self.is_swap:
            facts = {re.sub(r"^attention\.", "trained.", key): value for key, value in facts.items()}
            facts |= flatten(self.settings["swap"], "attention.")
        names = {"attention": "attention.name", "attention.others": "attention.others.name", "swap": "swap.name"}
        names |= {"trained": "trained.name", "checkpoint": "pretrained", "model": "backbone"}
        results = self.runs[0].results
        facts["steps"] = results.get("training", results).get("total_steps")
        return facts | {short: facts[key] for short, key in names.items() if key in facts}

    @cached_property
    def attention(self) -> list[str]:
        return attention_words(self.runs[0].results)

    def has(self, key: str, value: str) -> bool:
        """`value` is as it is typed. A setting that is unset is null, false or 0."""
        if key in GROUPS and has_choice(self.facts, key, value):
            return True
        if self.facts.get(key) is None:
            return value in ("null", "false", "0")
        return is_same(self.facts[key], value)

    def records(self, key: ScoreKey) -> list[Record]:
        return list(self.scores.get(key, {}).values())

    def one_run_per_seed(self) -> list[ScoredRun]:
        return list({run.results["seed"]: run for run in self.runs}.values())


@dataclass(frozen=True)
class Score:
    """One suite under one protocol."""

    key: ScoreKey
    title: str
    example: Record
    metrics: dict[str, Metric]

    def column(self, metric: str, rows: Sequence[Row]) -> Column:
        partial = ", partial" if self.example["partial"] else ""
        arrow = " ↓" if self.metrics[metric].lower_is_better else ""
        title = f"{self.title}{partial}: {self.metrics[metric].title}{arrow}"
        seeds = [row.scores.get(self.key, {}) for row in rows]
        return Column(title, metric, self.metrics[metric], seeds, [row.lost for row in rows])


class Comparison:
    def __init__(
        self, task: str, runs: Sequence[ScoredRun], row_per_seed: bool = False, lost: Sequence[ScoredRun] = ()
    ) -> None:
        self.task, self._row_per_seed = task, row_per_seed
        self.left_out: list[str] = []
        self.rows = self._group(runs)
        self.lost_rows = [] if row_per_seed else self._count_lost(lost)  # experiments that have no seed left
        self.scores = self._find_scores()
        named = (row for name in _USUAL_BASELINES for row in self.rows if _variant(row) == name)
        # A swap to softmax leaves a published model as it is.
        published = (row for row in self.rows if "pretrained" in row.settings and row.attention in ([], ["softmax"]))
        self.baseline = next(named, None) or next(published, self.rows[0])
        # Rows that had as good a claim to be the baseline, until the user chooses.
        self.other_baselines = [
            row
            for row in self.rows
            if row is not self.baseline
            and not row.weights
            and not row.is_swap
            and "scored_code" not in row.settings
            and _variant(row) == _variant(self.baseline)
        ]

    def choose_baseline(self, wanted: str) -> bool:
        """By a row's label, a run's folder, a variant, or `key=value` words. False if no row fits."""
        fitting = [row for row in self.rows if row.label == wanted] or [
            row for row in self.rows if not row.weights and _fits(row, wanted)
        ]
        fitting = [row for row in fitting if not row.is_swap] or fitting
        if len(fitting) > 1:
            labels = "; ".join(row.label for row in fitting)
            raise UserError(f"The baseline '{wanted}' fits several rows ({labels}); give one of those labels.")
        if fitting:
            self.baseline, self.other_baselines = fitting[0], []
        return bool(fitting)

    def _group(self, runs: Sequence[ScoredRun]) -> list[Row]:
        rows: dict[tuple[Any, ...], Row] = {}
        owners: dict[tuple[Any, ...], tuple[str, str]] = {}
        for run in runs:
            seed = run.results["seed"]
            for settings, record in _with_settings(run):
                group = settings_hash(rounded(settings)), weights_name(record), seed if self._row_per_seed else None
                row = rows.setdefault(group, Row(settings, group[1]))
                # Folders with the same weights add up; another training of one seed is no further seed.
                weights, owner = owners.setdefault((*group, seed), (record["weights"]["hash"], run.name))
                if weights != record["weights"]["hash"]:
                    self.left_out.append(f"{run.name}: repeats the settings and the seed of {owner}.")
                    continue
                row.scores[record["suite"], protocol_hash(record)][seed] = record
                if run not in row.runs:
                    row.runs.append(run)
        self.left_out = list(dict.fromkeys(self.left_out))
        results = [row.runs[0].results | {"settings": row.settings} for row in rows.values()]
        labels = zip(row_labels(results), row_labels(results, short=False), strict=True)
        for ((_, weights, seed), row), (short, full) in zip(rows.items(), labels, strict=True):
            ending = ("" if seed is None else f" seed={seed}") + (f" ({weights} weights)" if weights else "")
            row.label, row.full_label = short + ending, full + ending
        return sorted(rows.values(), key=lambda row: (_variant(row) not in _USUAL_BASELINES, row.label))

    def _count_lost(self, lost: Sequence[ScoredRun]) -> list[Row]:
        """Notes each lost seed in its rows. Returns a row for each experiment that has none."""
        alone: dict[str, Row] = {}
        for run in lost:
            settings, seed = run.results["settings"], run.results["seed"]
            rows = [row for row in self.rows if _training(row.settings) == _training(settings)]
            if not rows:
                label = " ".join(attention_words(run.results))
                rows = [alone.setdefault(_training(settings), Row(settings, "", label, label, [run]))]
            for row in rows:
                if all(one.lost or one.results["seed"] != seed for one in row.runs):  # Another folder may have it.
                    row.lost[seed] = str(run.lost)
        return list(alone.values())

    def _find_scores(self) -> list[Score]:
        found: dict[ScoreKey, list[Record]] = defaultdict(list)
        for row in self.rows:
            for key in row.scores:
                found[key] += row.records(key)
        keys = sorted((key for key in found if not self._outgrown(key, found)), key=lambda key: _order(found[key][0]))
        titles = column_titles([found[key][0] for key in keys])
        return [
            Score(
                key,
                title,
                found[key][0],
                {name: metric_of(record, name) for record in found[key] for name in record["metrics"]},
            )
            for key, title in zip(keys, titles, strict=True)
        ]

    def _outgrown(self, key: ScoreKey, found: dict[ScoreKey, list[Record]]) -> bool:
        """A worst case over some attacks, where the same runs have one over more on the same images."""
        parts = set(found[key][0]["protocol"].get("parts", ()))
        return bool(parts) and any(
            parts < set(records[0]["protocol"].get("parts", ()))
            and records[0]["protocol"]["data"] == found[key][0]["protocol"]["data"]
            and all(row.scores.get(key, {}).keys() <= row.scores.get(other, {}).keys() for row in self.rows)
            for other, records in found.items()
        )


def _with_settings(run: ScoredRun) -> Iterator[tuple[dict[str, Any], Record]]:
    """Scores that edited code has made go into a row of their own, under the same columns."""
    for record in run.records:
        protocol, settings = dict(record["protocol"]), run.results["settings"]
        if edit := protocol.pop("edited_variant", None):
            settings = settings | {"scored_code": run.edits.get(edit, edit)}
        yield settings, record | {"protocol": protocol}


def _training(settings: dict[str, Any]) -> str:
    """Equal for the rows that come from one experiment's runs."""
    later = "swap", "swap_code", "scored_code", "plugin_helpers"
    return settings_hash(rounded({key: value for key, value in settings.items() if key not in later}))


def _variant(row: Row) -> str | None:
    """None for a published model, and for one whose attention was changed after training."""
    return None if row.is_swap else row.settings.get("attention", {}).get("name")


def _fits(row: Row, wanted: str) -> bool:
    def fits(word: str) -> bool:
        key, equals, value = word.partition("=")
        if key == "attention":
            return value == _variant(row)
        if f"attention.{key}" in row.facts:  # A label names a variant's options without that prefix.
            key = f"attention.{key}"
        return word in row.label.split() or (bool(equals) and row.has(key, value))

    place = Path(wanted).expanduser().resolve()
    return all(map(fits, wanted.split())) or any(run.path.is_relative_to(place) for run in row.runs)


def _order(record: Record) -> tuple[Any, ...]:
    """Clean first, then other images, then attacks."""
    protocol, suite = record["protocol"], record["suite"]
    budget = protocol.get("eps", protocol.get("threat", {}).get("budget"))
    return suite != "clean", budget is not None, suite, budget or 0, -record["samples"], protocol_hash(record)

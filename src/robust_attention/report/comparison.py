"""Groups one task's runs into rows and their scores into columns, and gives each entry its 95% interval."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt
from pathlib import Path
from statistics import fmean, variance
from typing import Any, NamedTuple

from scipy.special import stdtrit  # the quantiles of Student's t; scipy.stats takes a second to import

from robust_attention.core.settings import flatten, settings_hash, spell
from robust_attention.errors import UserError
from robust_attention.report.collect import ScoredRun, weights_name
from robust_attention.report.labels import column_titles, row_labels
from robust_attention.robustness.metrics import Metric, metric_of
from robust_attention.robustness.results import HIDDEN_GRADIENTS, Record, protocol_hash


class Estimate(NamedTuple):
    value: float
    margin: float | None  # half the interval's width; None if the seeds give none

    @property
    def excludes_zero(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin


def mean_of(values: Sequence[float]) -> Estimate:
    count = len(values)
    margin = float(stdtrit(count - 1, 0.975)) * sqrt(variance(values) / count) if count > 1 else None
    return Estimate(fmean(values), margin)


def difference_of(values: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """Welch's interval, which assumes neither equal spreads nor paired seeds."""
    difference = fmean(values) - fmean(baseline)
    if min(len(values), len(baseline)) < 2:
        return Estimate(difference, None)
    parts = [(variance(side) / len(side), len(side) - 1) for side in (values, baseline)]
    total = sum(part for part, _ in parts)
    if total == 0:  # Seeds that tie on a small set do not show that there is no spread.
        return Estimate(difference, None)
    freedom = total**2 / sum(part**2 / degrees for part, degrees in parts)
    return Estimate(difference, float(stdtrit(freedom, 0.975)) * sqrt(total))


ScoreKey = tuple[str, str]  # a suite, and the hash of its protocol

_USUAL_BASELINES = ("symmetric", "softmax")


@dataclass(eq=False)
class Row:
    """One experiment's seeds, with one kind of weights."""

    settings: dict[str, Any]
    weights: str
    label: str = ""
    runs: list[ScoredRun] = field(default_factory=list)
    scores: dict[ScoreKey, dict[Any, Record]] = field(default_factory=lambda: defaultdict(dict))  # by seed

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


@dataclass(frozen=True)
class Entry:
    mean: Estimate
    seeds: int
    difference: Estimate | None  # from the baseline
    winner: bool
    chosen_on_scored_split: bool
    warned: bool


class Comparison:
    def __init__(self, task: str, runs: Sequence[ScoredRun]) -> None:
        self.task = task
        self.left_out: list[str] = []
        self.rows = self._group(runs)
        self.scores = self._find_scores()
        named = (row for name in _USUAL_BASELINES for row in self.rows if _variant(row) == name)
        self.baseline = next(named, self.rows[0])
        # Rows that had as good a claim to be the baseline, until the user chooses.
        self.other_baselines = [
            row
            for row in self.rows
            if row is not self.baseline
            and not row.weights
            and "swap" not in row.settings
            and _variant(row) == _variant(self.baseline)
        ]

    def choose_baseline(self, wanted: str) -> bool:
        """By a row's label, a run's folder, a variant, or `key=value` words. False if no row fits."""
        fitting = [row for row in self.rows if row.label == wanted] or [
            row for row in self.rows if not row.weights and _fits(row, wanted)
        ]
        fitting = [row for row in fitting if "swap" not in row.settings] or fitting
        if len(fitting) > 1:
            labels = "; ".join(row.label for row in fitting)
            raise UserError(f"The baseline '{wanted}' fits several rows ({labels}); give one of those labels.")
        if fitting:
            self.baseline, self.other_baselines = fitting[0], []
        return bool(fitting)

    def entry(self, row: Row, score: Score, metric: str) -> Entry | None:
        values, base = _values(row, score, metric), _values(self.baseline, score, metric)
        if not values:
            return None
        return Entry(
            mean=mean_of(values),
            seeds=len(values),
            difference=difference_of(values, base) if base and row is not self.baseline else None,
            winner=self._wins(row, score, metric),
            chosen_on_scored_split=_chosen_here(row, score),
            warned=any(record["warnings"] for record in row.records(score.key)),
        )

    def _wins(self, row: Row, score: Score, metric: str) -> bool:
        """Its interval against every other row excludes zero. Weights picked on these images do not compete."""
        field = [other for other in self.rows if _values(other, score, metric) and not _chosen_here(other, score)]
        flattered = any(text.startswith(HIDDEN_GRADIENTS) for one in row.records(score.key) for text in one["warnings"])
        lower_is_better = score.metrics[metric].lower_is_better
        if row not in field or len(field) < 2 or flattered or lower_is_better is None:
            return False
        own = _values(row, score, metric)
        leads = (difference_of(own, _values(other, score, metric)) for other in field if other is not row)
        return all(lead.excludes_zero and (lead.value < 0) == lower_is_better for lead in leads)

    def _group(self, runs: Sequence[ScoredRun]) -> list[Row]:
        rows: dict[tuple[str, str], Row] = {}
        owners: dict[tuple[Any, ...], tuple[str, str]] = {}
        for run in runs:
            settings, seed = run.results["settings"], run.results["seed"]
            for record in run.records:
                group = settings_hash(settings), weights_name(record)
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
        results = [row.runs[0].results for row in rows.values()]
        for row, label in zip(rows.values(), row_labels(results), strict=True):
            row.label = f"{label} ({row.weights} weights)" if row.weights else label
        return sorted(rows.values(), key=lambda row: (_variant(row) not in _USUAL_BASELINES, row.label))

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


def _variant(row: Row) -> str | None:
    """None for a published model, and for one whose attention was changed after training."""
    return None if "swap" in row.settings else row.settings.get("attention", {}).get("name")


def _fits(row: Row, wanted: str) -> bool:
    known = {f"{key}={spell(value)}" for key, value in flatten(row.settings).items()}
    known |= {f"attention={_variant(row)}", *row.label.split()}
    place = Path(wanted).expanduser().resolve()
    return set(wanted.split()) <= known or any(run.path.is_relative_to(place) for run in row.runs)


def _values(row: Row, score: Score, metric: str) -> list[float]:
    return [record["metrics"][metric] for record in row.records(score.key) if metric in record["metrics"]]


def _chosen_here(row: Row, score: Score) -> bool:
    return any(record["weights"]["chosen_on_scored_split"] for record in row.records(score.key))


def _order(record: Record) -> tuple[Any, ...]:
    """Clean first, then other images, then attacks."""
    protocol, suite = record["protocol"], record["suite"]
    budget = protocol.get("eps", protocol.get("radius"))
    return suite != "clean", budget is not None, suite, budget or 0, -record["samples"], protocol_hash(record)

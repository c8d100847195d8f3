"""What a table's column holds for each row: a score or a part of one, a cost, or a mean of other columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from robust_attention.errors import UserError
from robust_attention.report.corruptions import CORRUPTION_GROUPS, choose_cells, grid_of, part_of
from robust_attention.report.experiments import Experiment, Score, cost_of
from robust_attention.report.spec import ColumnSpec, Where
from robust_attention.runs.metrics import Metric
from robust_attention.runs.records import AT_CHANCE, Record, has_warning, is_flattered

MEASURED_COSTS = ("samples_per_second", "peak_memory")


@dataclass(frozen=True)
class Seeds:
    """What one row has in one column."""

    experiment: Experiment | None
    metric: str
    records: dict[Any, Record]  # by seed
    lost: list[str] = field(default_factory=list)  # "diverged" or "failed", for each seed that has no score

    @cached_property
    def values(self) -> dict[Any, float]:
        records = self.records.items()
        return {seed: float(one["metrics"][self.metric]) for seed, one in records if self.metric in one["metrics"]}

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for record in self.records.values() for text in record["warnings"]))

    @cached_property
    def chosen_on_scored_split(self) -> bool:
        weights = [record["weights"] for record in self.records.values()]
        return any(one["chosen_on_scored_split"] or self.metric in one.get("chosen_on_metrics", ()) for one in weights)

    @cached_property
    def is_at_chance(self) -> bool:
        """Whether the score rests on a guess at the labels, and is no better than chance."""
        return any(has_warning(record, AT_CHANCE) for record in self.records.values())

    @property
    def is_flattered(self) -> bool:
        """Whether a warning says that the score is too good."""
        return any(map(is_flattered, self.records.values()))


@dataclass(frozen=True)
class Column:
    spec: ColumnSpec
    score: Score
    metric_name: str
    seeds: list[Seeds]  # for each row

    @property
    def title(self) -> str:
        return self.spec.title

    @property
    def metric(self) -> Metric:
        return self.score.metrics[self.metric_name]

    @property
    def example(self) -> Record:
        """One of its records."""
        return next((record for seeds in self.seeds for record in seeds.records.values()), self.score.example)

    @property
    def full_metric_name(self) -> str:
        """With the part that it is narrowed to, as in `top1/fog` or `top1/noise/5`."""
        parts = ("+".join(map(str, one)) for one in self.spec.part or () if one)
        return "/".join([self.metric_name, *parts])


class Missing(UserError):
    """The runs have nothing for a row or a column. The message has the cause, a semicolon, and the fix."""


def can_fill(score: Score, column: ColumnSpec) -> bool:
    if score.suite != column.suite or (column.protocol_hash and column.protocol_hash != score.protocol_hash):
        return False
    if column.part is not None:
        cells = choose_cells(score.example, *column.part)
        return (
            bool(cells) and (column.metric or score.example["main_metric"]) in part_of(score.example, cells)["metrics"]
        )
    return not column.metric or column.metric in score.metrics


def why_no_score(column: ColumnSpec, scores: Sequence[Score]) -> str:
    metrics = {name for score in scores for name in score.metrics}
    if column.part is not None:
        parts = [part_of(one.example, cells) for one in scores if (cells := choose_cells(one.example, *column.part))]
        grid = [cell for score in scores for cell in grid_of(score.example)]
        if not grid:
            return f"The suite of the column '{column.title}' has no corruptions; remove `corruption` and `severity`."
        if not parts:
            names = ", ".join(dict.fromkeys(cell.corruption for cell in grid))
            levels = ", ".join(f"{level:g}" for level in sorted({cell.severity for cell in grid}))
            return (
                f"No score has all that the column '{column.title}' asks for; choose from the corruptions {names} and "
                f"the severities {levels}, or score the rest with eval. The groups are {', '.join(CORRUPTION_GROUPS)}."
            )
        metrics = {name for part in parts for name in part["metrics"]}
    hint = " A single corruption goes under `corruption`." if "/" in column.metric else ""
    return f"The column '{column.title}' has metric: {column.metric}; choose from {', '.join(sorted(metrics))}.{hint}"


def seeds_in(experiment: Experiment | None, where: Where, score: Score, metric: str, column: ColumnSpec) -> Seeds:
    if experiment is None:
        return Seeds(None, metric, {})
    records = {seed: record for seed, record in experiment.records(score).items() if has_seed(where, seed)}
    if column.part is not None:
        records = {seed: part_of(one, choose_cells(one, *column.part)) for seed, one in records.items()}
    lost = [state for seed, state in experiment.lost.items() if has_seed(where, seed)]
    return Seeds(experiment, metric, records, lost)


def cost_column(column: ColumnSpec, found: Sequence[tuple[Experiment | None, Where]]) -> Column:
    name, seeds = str(column.cost), []
    for experiment, where in found:
        values = {}
        if experiment is not None and not (experiment.is_swap and name in MEASURED_COSTS):  # It was not trained so.
            runs = [run for run in experiment.one_run_per_seed() if not run.lost]
            costs = {run.results["seed"]: cost_of([run]) for run in runs if has_seed(where, run.results["seed"])}
            key = "peak_memory_mib" if name == "peak_memory" else name
            values = {seed: cost[key] for seed, cost in costs.items() if cost[key] is not None}
        seeds.append(Seeds(experiment, name, {seed: _derived_record(name, one, []) for seed, one in values.items()}))
    return _derived_column(column, name, Metric(name, None), seeds)


def mean_column(column: ColumnSpec, others: Mapping[str, Column]) -> Column:
    """Each seed's mean, for the seeds that all those columns have."""
    for title in column.mean or ():
        if title not in others:
            raise Missing(f"The column '{column.title}' is a mean of '{title}', which is left out; score that.")
    parts = [others[title] for title in column.mean or ()]
    if len({(part.metric.lower_is_better, part.metric.in_percent) for part in parts}) > 1:
        metrics = " and ".join(dict.fromkeys(part.metric.title for part in parts))
        raise UserError(f"The column '{column.title}' would average {metrics}; keep those of one scale and direction.")
    seeds = []
    for own in zip(*(part.seeds for part in parts), strict=True):
        shared = [seed for seed in own[0].values if all(seed in one.values for one in own)]
        records = {seed: _derived_record("mean", fmean(one.values[seed] for one in own), own) for seed in shared}
        seeds.append(Seeds(own[0].experiment, "mean", records, max((one.lost for one in own), key=len)))
    return _derived_column(column, "mean", parts[0].metric, seeds)


def _derived_column(column: ColumnSpec, name: str, metric: Metric, seeds: list[Seeds]) -> Column:
    return Column(column, Score("", "", column.title, _derived_record(name, 0, []), {name: metric}), name, seeds)


def _derived_record(metric: str, value: float, parts: Sequence[Seeds]) -> Any:
    """The few fields of a record that a table reads. A doubt about one part is a doubt about the whole."""
    weights = {"chosen_on_scored_split": any(one.chosen_on_scored_split for one in parts)}
    warnings = [text for one in parts for text in one.warnings]
    return {"metrics": {metric: value}, "weights": weights, "warnings": warnings, "partial": False}


def has_seed(where: Where, seed: int | None) -> bool:
    return "seed" not in where or str(seed) in re.split(r"[\[\], ]", where["seed"])

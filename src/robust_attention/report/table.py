"""The numbers of a table: each entry's mean, its difference from the baseline, and whether it wins."""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from robust_attention.report import statistics
from robust_attention.report.columns import MEASURED_COSTS, Column, Seeds
from robust_attention.report.experiments import Experiment, TaskResults
from robust_attention.report.selection import Selection
from robust_attention.report.statistics import Estimate
from robust_attention.runs.records import Record


@dataclass
class Entry:
    seeds: Seeds
    values: list[float]
    mean: Estimate
    winner: bool
    rank: int | None = None  # 1 for the best mean; equal printed means share a rank
    difference: Estimate | None = None  # from the baseline
    over_samples: bool = False  # whether that difference's interval is over the test set, and not over seeds
    pairs: int | None = None  # the seeds behind a paired difference, if some have no partner
    is_tested: bool = False  # whether that interval can show that the models differ
    significant: bool = False  # whether the difference stands after the correction

    @property
    def experiment(self) -> Experiment:
        assert self.seeds.experiment is not None  # It has scores.
        return self.seeds.experiment


class Table:
    """Rows by columns. The corrections for many comparisons cover all of its columns."""

    def __init__(self, selection: Selection, paired: bool = False) -> None:
        self.selection, self.spec, self.columns = selection, selection.spec, selection.columns
        self.paired = paired  # by seed
        self.names = [row.name for row in self.spec.rows]
        self.baseline = self.names.index(self.spec.baseline) if self.spec.baseline else 0
        self.contested_columns = sum(len(_rivals(column)) > 1 for column in self.columns)
        # By row and then by column, with None where a row has no score.
        self.entries = [[self._entry(row, column) for column in self.columns] for row in range(len(self.names))]
        self.all_entries = [entry for row in self.entries for entry in row if entry]
        self.most_seeds = max((len(entry.values) for entry in self.all_entries), default=0)
        self.tested = [entry for entry in self.all_entries if entry.is_tested]
        p_values = [entry.difference.p_value for entry in self.tested if entry.difference]
        for entry, stands in zip(self.tested, statistics.holm(p_values), strict=True):
            entry.significant = stands

    @property
    def task(self) -> TaskResults:
        """Of a generated table, whose rows are that task's experiments."""
        (task,) = self.selection.tasks
        return task

    @property
    def score_columns(self) -> list[Column]:
        """Those that show a suite's score, or a part of one."""
        return [column for column in self.columns if column.spec.suite]

    def experiments_of(self, row: int) -> list[Experiment]:
        return [one for one in dict.fromkeys(column.seeds[row].experiment for column in self.columns) if one]

    @property
    def compared_places(self) -> list[int]:
        """The places of the columns in which some row has a difference from the baseline."""
        by_column = zip(*self.entries, strict=True)
        return [place for place, entries in enumerate(by_column) if any(one and one.difference for one in entries)]

    @property
    def could_have_winner(self) -> bool:
        """Whether the rows of some column all have two seeds or more."""
        by_column = map(_rivals, self.columns)
        return any(len(rivals) > 1 and all(len(one.values) > 1 for one in rivals) for rivals in by_column)

    def spread(self, column: Column) -> float | None:
        """The standard deviation between seeds, pooled over the rows; or that of their paired differences."""
        baseline = column.seeds[self.baseline]
        if column.spec.cost:
            return None
        if self.paired:
            groups = [_differences_by_seed(seeds, baseline) for seeds in column.seeds if seeds is not baseline]
        else:
            groups = [list(seeds.values.values()) for seeds in column.seeds]
        parts = [(spread, len(one) - 1) for one in groups if (spread := statistics.deviation(one)) is not None]
        if not parts:
            return None
        return math.sqrt(sum(spread**2 * weight for spread, weight in parts) / sum(weight for _, weight in parts))

    def _entry(self, row: int, column: Column) -> Entry | None:
        own, baseline = column.seeds[row], column.seeds[self.baseline]
        values = list(own.values.values())
        if not values:
            return None
        entry = Entry(own, values, statistics.mean_of(values), self._wins(own, column), self._rank(own, column))
        if own is baseline or not baseline.values or column.spec.cost:
            return entry
        over_samples = _difference_over_samples(own, baseline)
        entry.difference = over_samples or self._difference_over_seeds(own, baseline)
        entry.over_samples = over_samples is not None
        pairs = len(_differences_by_seed(own, baseline))
        if self.paired and not entry.over_samples and pairs < max(len(values), len(baseline.values)):
            entry.pairs = pairs
        # Two trainings of one model also differ on a test set, so only a swap is tested on that alone.
        can_tell = not entry.over_samples or _is_one_training(own, baseline)
        # Nor is a mean over the seeds that survived, or a score that is no result.
        is_sound = not any(seeds.lost or seeds.is_at_chance for seeds in (own, baseline))
        entry.is_tested = can_tell and is_sound and bool(entry.difference.margin)
        return entry

    def _difference_over_seeds(self, own: Seeds, other: Seeds) -> Estimate:
        values, other_values = list(own.values.values()), list(other.values.values())
        if not self.paired:
            return statistics.difference_of(values, other_values)
        if differences := _differences_by_seed(own, other):
            return statistics.paired_difference_of(differences)
        return Estimate(fmean(values) - fmean(other_values), None)

    def decimals(self, column: Column) -> int:
        if column.spec.decimals is not None:
            return column.spec.decimals
        return 0 if column.spec.cost in MEASURED_COSTS else self.spec.decimals

    def _rank(self, own: Seeds, column: Column) -> int | None:
        """Among the rows that could win."""
        ranked = [one for one in _rivals(column) if not one.lost and not one.is_flattered]
        if column.metric.lower_is_better is None or len(ranked) < 2 or not any(one is own for one in ranked):
            return None

        def printed(seeds: Seeds) -> float:
            return round(fmean(seeds.values.values()), self.decimals(column))

        return 1 + sorted(set(map(printed, ranked)), reverse=not column.metric.lower_is_better).index(printed(own))

    def _wins(self, own: Seeds, column: Column) -> bool:
        """Whether it leads every other row. The columns share the 5% level, and each has at most one winner."""
        others, lower_is_better = [one for one in _rivals(column) if one is not own], column.metric.lower_is_better
        if not _competes(own) or not others or own.lost or own.is_flattered or lower_is_better is None:
            return False
        level = statistics.LEVEL / self.contested_columns
        leads = (self._difference_over_seeds(own, other) for other in others)
        return all(lead.p_value < level and (lead.value < 0) == lower_is_better for lead in leads)


def _competes(seeds: Seeds) -> bool:
    """Weights that were picked on these images do not compete, and nor does a score that is no result."""
    return bool(seeds.values) and not seeds.chosen_on_scored_split and not seeds.is_at_chance


def _rivals(column: Column) -> list[Seeds]:
    return [] if column.spec.cost else list(filter(_competes, column.seeds))


def _is_one_training(own: Seeds, other: Seeds) -> bool:
    weights = [record["weights"] for seeds in (own, other) for record in seeds.records.values()]
    return len({one.get("trained_hash", one["hash"]) for one in weights}) == 1


def _differences_by_seed(own: Seeds, other: Seeds) -> list[float]:
    return [value - other.values[seed] for seed, value in own.values.items() if seed in other.values]


def _difference_over_samples(own: Seeds, other: Seeds) -> Estimate | None:
    """For two single models, from the answers that they gave on the same samples."""
    if own.metric != "top1" or len(own.records) > 1 or len(other.records) > 1:
        return None
    right, other_right = (_accuracy_by_sample(*seeds.records.values()) for seeds in (own, other))
    if right is None or other_right is None or right.shape != other_right.shape:
        return None
    return statistics.sample_difference_of(right - other_right)


def _accuracy_by_sample(record: Record) -> np.ndarray | None:
    """Over the record's cells. An image's corruptions are not independent, so they count as one sample."""
    cells = [record["per_sample"].get(name, {}) for name, one in record["cells"].items() if not one.get("reference")]
    if not all(one.get("correct") for one in cells) or len({len(one["correct"]) for one in cells}) != 1:
        return None
    accuracy = np.mean([np.frombuffer(one["correct"].encode(), np.uint8) == ord("1") for one in cells], axis=0)
    # A plug-in's suite may make its top-1 in another way.
    return accuracy if math.isclose(100 * accuracy.mean(), record["metrics"]["top1"], abs_tol=1e-6) else None

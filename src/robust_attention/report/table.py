"""Models by scores: each entry's mean, its difference from the baseline, and whether it wins."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from robust_attention.report import statistics
from robust_attention.report.statistics import Estimate
from robust_attention.runs.metrics import Metric
from robust_attention.runs.records import AT_CHANCE, Record, has_warning, is_flattered

Seeds = Mapping[Any, Record]  # one model's records of one score, by seed


@dataclass(frozen=True)
class Column:
    title: str
    name: str  # of the metric
    metric: Metric
    seeds: Sequence[Seeds]  # for each row
    lost: Sequence[Mapping[Any, str]] = ()  # for each row, why each of its other seeds has no score

    def lost_seeds(self, row: int) -> list[str]:
        return list(self.lost[row].values()) if self.lost else []

    def is_chosen_here(self, row: int) -> bool:
        weights = [record["weights"] for record in self.seeds[row].values()]
        return any(one["chosen_on_scored_split"] or self.name in one.get("chosen_on_metrics", ()) for one in weights)

    def is_at_chance(self, row: int) -> bool:
        """Whether the score rests on a guess at the labels, and is no better than chance."""
        return any(has_warning(record, AT_CHANCE) for record in self.seeds[row].values())

    def values(self, row: int) -> dict[Any, float]:
        records = self.seeds[row].items()
        return {seed: float(one["metrics"][self.name]) for seed, one in records if self.name in one["metrics"]}


@dataclass(frozen=True)
class Entry:
    values: list[float]
    mean: Estimate
    difference: Estimate | None  # from the baseline
    over_samples: bool  # whether that difference's interval is over the test set, and not over seeds
    winner: bool
    chosen_on_scored_split: bool
    warned: bool
    is_flattered: bool  # whether a warning says that it is too good
    is_at_chance: bool
    lost: list[str]  # "diverged" or "failed", for each seed that the mean lacks
    is_tested: bool  # whether that interval can show that the models differ
    pairs: int | None  # the seeds behind a paired difference, if some have no partner
    significant: bool = False  # whether the difference stands after the correction


@dataclass(frozen=True)
class Grid:
    """The corrections cover all of its columns."""

    names: Sequence[str]  # of the rows
    columns: Sequence[Column]
    baseline: int
    paired: bool = False  # by seed

    @cached_property
    def entries(self) -> list[list[Entry | None]]:
        """By row, and then by column."""
        entries = [[self._entry(row, column) for column in self.columns] for row in range(len(self.names))]
        tested = [
            (row, place, entry, entry.difference.p_value)
            for row in entries
            for place, entry in enumerate(row)
            if entry and entry.difference and entry.is_tested
        ]
        for (row, place, entry, _), stands in zip(tested, statistics.holm([test[3] for test in tested]), strict=True):
            row[place] = replace(entry, significant=stands)
        return entries

    @property
    def all_entries(self) -> list[Entry]:
        return [entry for row in self.entries for entry in row if entry]

    @property
    def compared_places(self) -> list[int]:
        """The places of the columns in which some row has a difference from the baseline."""
        by_column = zip(*self.entries, strict=True)
        return [place for place, entries in enumerate(by_column) if any(one and one.difference for one in entries)]

    @property
    def tested_differences(self) -> int:
        return sum(entry.is_tested for entry in self.all_entries)

    @cached_property
    def contested_columns(self) -> int:
        return sum(len(self._rivals(column)) > 1 for column in self.columns)

    @property
    def could_have_winner(self) -> bool:
        """Whether the rows of some column all have two seeds or more."""
        rivals = ([column.values(row) for row in self._rivals(column)] for column in self.columns)
        return any(len(values) > 1 and min(map(len, values)) > 1 for values in rivals)

    def spread(self, column: Column) -> float | None:
        """The standard deviation between seeds, pooled over the rows; or that of their paired differences."""
        groups = [list(column.values(row).values()) for row in range(len(self.names))]
        if self.paired:
            groups = [_by_seed(column, row, self.baseline) for row in range(len(self.names)) if row != self.baseline]
        parts = [(spread, len(one) - 1) for one in groups if (spread := statistics.deviation(one)) is not None]
        if not parts:
            return None
        return math.sqrt(sum(spread**2 * weight for spread, weight in parts) / sum(weight for _, weight in parts))

    def _entry(self, row: int, column: Column) -> Entry | None:
        values = list(column.values(row).values())
        if not values:
            return None
        difference = over_samples = None
        if row != self.baseline and column.values(self.baseline):
            over_samples = _over_samples(column, row, self.baseline)
            difference = over_samples or self._over_seeds(column, row, self.baseline)
        # Two trainings of one model also differ on a test set, so only a swap is tested on that alone.
        is_tested = over_samples is None or len(_trainings(column.seeds[row], column.seeds[self.baseline])) == 1
        # Nor is a mean over the seeds that survived, or a score that is no result.
        is_tested &= not any(column.lost_seeds(one) or column.is_at_chance(one) for one in (row, self.baseline))
        pairs = len(_by_seed(column, row, self.baseline))
        has_odd_seeds = pairs < max(len(values), len(column.values(self.baseline)))
        return Entry(
            is_tested=is_tested and bool(difference and difference.margin),
            pairs=pairs if self.paired and has_odd_seeds and over_samples is None else None,
            values=values,
            mean=statistics.mean_of(values),
            difference=difference,
            over_samples=over_samples is not None,
            winner=self._wins(row, column),
            chosen_on_scored_split=column.is_chosen_here(row),
            is_flattered=any(map(is_flattered, column.seeds[row].values())),
            is_at_chance=column.is_at_chance(row),
            lost=column.lost_seeds(row),
            warned=any(record["warnings"] for record in column.seeds[row].values()),
        )

    def _over_seeds(self, column: Column, row: int, other: int) -> Estimate:
        own, theirs = list(column.values(row).values()), list(column.values(other).values())
        if not self.paired:
            return statistics.difference_of(own, theirs)
        if differences := _by_seed(column, row, other):
            return statistics.paired_difference_of(differences)
        return Estimate(fmean(own) - fmean(theirs), None)

    def _rivals(self, column: Column) -> list[int]:
        """Weights that were picked on these images do not compete, and nor does a score that is no result."""
        scored = (row for row in range(len(column.seeds)) if column.values(row))
        return [row for row in scored if not column.is_chosen_here(row) and not column.is_at_chance(row)]

    def _wins(self, row: int, column: Column) -> bool:
        """It must lead every other row. The columns share the 5% level, and one column has at most one winner."""
        rivals, lower_is_better = self._rivals(column), column.metric.lower_is_better
        is_doubtful = bool(column.lost_seeds(row)) or any(map(is_flattered, column.seeds[row].values()))
        if row not in rivals or len(rivals) < 2 or is_doubtful or lower_is_better is None:
            return False
        level = statistics.LEVEL / self.contested_columns
        leads = (self._over_seeds(column, row, other) for other in rivals if other != row)
        return all(lead.p_value < level and (lead.value < 0) == lower_is_better for lead in leads)


def _trainings(*rows: Seeds) -> set[str]:
    weights = [record["weights"] for seeds in rows for record in seeds.values()]
    return {one.get("trained_hash", one["hash"]) for one in weights}


def _by_seed(column: Column, row: int, other: int) -> list[float]:
    own, theirs = column.values(row), column.values(other)
    return [value - theirs[seed] for seed, value in own.items() if seed in theirs]


def _over_samples(column: Column, row: int, other: int) -> Estimate | None:
    """For two single models, from the answers that they gave on the same samples."""
    if column.name != "top1" or len(column.seeds[row]) > 1 or len(column.seeds[other]) > 1:
        return None
    own, theirs = (_accuracy_by_sample(*column.seeds[one].values()) for one in (row, other))
    if own is None or theirs is None or own.shape != theirs.shape:
        return None
    return statistics.sample_difference_of(own - theirs)


def _accuracy_by_sample(record: Record) -> np.ndarray | None:
    """Over the record's cells. An image's corruptions are not independent, so they count as one sample."""
    cells = [record["per_sample"].get(name, {}) for name, one in record["cells"].items() if not one.get("reference")]
    if not all(one.get("correct") for one in cells) or len({len(one["correct"]) for one in cells}) != 1:
        return None
    accuracy = np.mean([np.frombuffer(one["correct"].encode(), np.uint8) == ord("1") for one in cells], axis=0)
    # A plug-in's suite may make its top-1 in another way.
    return accuracy if math.isclose(100 * accuracy.mean(), record["metrics"]["top1"], abs_tol=1e-6) else None

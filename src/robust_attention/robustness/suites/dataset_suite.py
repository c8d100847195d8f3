"""A base for the suites of a plug-in's task: each metric is a mean over the samples of a dataset."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from robust_attention.data.sampling import SeededSamples, hash_samples
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.options import Count, CountOrZero
from robust_attention.plugins.loading import wrap_plugin_errors
from robust_attention.robustness.suites.base import Suite
from robust_attention.robustness.trials import Cell, EvalContext, Outcome, Trial


@dataclass(frozen=True, kw_only=True)
class MeanOutcome(Outcome):
    count: int
    sums: dict[str, float]

    @property
    def samples(self) -> int:
        return self.count

    @property
    def metrics(self) -> dict[str, float]:
        return {name: total / self.count for name, total in self.sums.items()}


@dataclass(frozen=True, kw_only=True, eq=False)
class DatasetCell(Cell):
    outcome_type = MeanOutcome
    unit = "samples"

    dataset: SeededSamples
    draws: Sequence[tuple[int, int]]  # each sample's index and seed
    score_batch: Callable[[Any, Any], Mapping[str, Tensor]]

    @cached_property
    def _data_hash(self) -> str:
        return hash_samples(self.dataset[draw] for draw in self.draws)

    def identity(self, model: Any) -> Any:
        return self._data_hash

    def samples(self, model: Any) -> SeededSamples:
        return self.dataset

    def indices(self) -> Sequence[tuple[int, int]]:
        return self.draws

    def step(self, model: Any, inputs: Any, context: EvalContext) -> dict[str, Tensor]:
        return {name: values.double().flatten() for name, values in self.score_batch(model, inputs).items()}

    def outcome(self, values: Mapping[str, Any], title: str) -> MeanOutcome:
        sums = {name: float(one.sum()) for name, one in values.items()}
        for name, total in sums.items():
            if not math.isfinite(total):
                raise UserError(f"{title} gives a value of {name} that is not finite; handle that in score_batch.")
        return MeanOutcome(data=self._data_hash, non_finite=0, count=len(self.draws), sums=sums)


@dataclass(frozen=True, kw_only=True)
class DatasetSuite(Suite):
    """A subclass sets `tasks`, and defines `dataset` and `score_batch`. Its further fields are its options."""

    samples: Count | None = None
    seed: CountOrZero = 0

    def dataset(self, subject: Any) -> Any:
        """A map-style dataset. The global random generators are seeded for each sample, so it may corrupt at random."""
        raise NotImplementedError

    def score_batch(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """For each metric, a tensor with a value for each sample. The first is the main one."""
        raise NotImplementedError

    def trials(self, subject: Any) -> list[Trial]:
        dataset = self.dataset(subject)
        if not len(dataset):
            raise UserError(f"The dataset of the suite {self.name} is empty; check its data.* options.")
        protocol, missing = self.limits(len(dataset))
        draws = [(index, derive_seed("suite", self.seed, index)) for index in self.chosen(len(dataset))]
        cell = DatasetCell(name=self.name, dataset=SeededSamples(dataset), draws=draws, score_batch=self._score_batch)
        return [Trial(suite=self.name, protocol=protocol, cells=[cell], missing=missing, on_chosen_split=True)]

    def _score_batch(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        with wrap_plugin_errors(type(self)):
            return self.score_batch(model, batch)

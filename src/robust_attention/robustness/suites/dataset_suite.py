"""A base for the suites of a plug-in's task: each metric is a mean over the samples of a dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from robust_attention.data.sampling import SeededSamples, hash_samples
from robust_attention.errors import UserError
from robust_attention.hashing import derive_seed
from robust_attention.plugins.loading import blaming
from robust_attention.robustness.passes import Subset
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

    def score(self, model: Any, context: EvalContext, title: str) -> MeanOutcome:
        sums: dict[str, float] = {}
        for share in context.ranks.all_gather(lambda: self._run(model, context, title)):
            sums |= {name: sums.get(name, 0) + total for name, total in share.items()}
        return MeanOutcome(data=self._data_hash, non_finite=0, count=len(self.draws), sums=sums)

    def _run(self, model: Any, context: EvalContext, title: str) -> dict[str, float]:
        device = context.ranks.device
        sums: dict[str, Tensor] = {}
        count: dict[str, int] = {}
        for batch in context.own_batches(self.dataset, self.draws, title):
            with torch.no_grad(), torch.autocast(device.type, context.dtype, enabled=context.dtype != torch.float32):
                found = self.score_batch(model, apply_to_collection(batch, Tensor, Tensor.to, device))
            for name, values in found.items():
                sums[name] = sums.get(name, 0) + values.double().sum()
                count[name] = count.get(name, 0) + values.numel()
        own = len(self.draws[context.ranks.index :: context.ranks.count])
        for name, total in sums.items():
            if count[name] != own:
                raise UserError(
                    f"{title} gives {count[name]:,} values of {name} for {own:,} samples; give one for each."
                )
            if not total.isfinite():
                raise UserError(f"{title} gives a value of {name} that is not finite; handle that in score_batch.")
        return {name: total.item() for name, total in sums.items()}


@dataclass(frozen=True, kw_only=True)
class DatasetSuite(Suite):
    """A subclass sets `tasks`, and defines `dataset` and `score_batch`. Its further fields are its options."""

    samples: int | None = None
    seed: int = 0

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
        indices, protocol, missing = list(range(len(dataset))), {}, []
        if self.samples is not None and self.samples < len(dataset):
            subset = Subset(self.samples, self.seed)
            indices, protocol = subset.indices(len(dataset)).tolist(), {"subset": subset._asdict()}
            missing = [f"a limit of {self.samples:,} of {len(dataset):,} samples"]
        draws = [(index, derive_seed("suite", self.seed, index)) for index in indices]
        cell = DatasetCell(name=self.name, dataset=SeededSamples(dataset), draws=draws, score_batch=self._score_batch)
        return [Trial(suite=self.name, protocol=protocol, cells=[cell], missing=missing, on_chosen_split=True)]

    def _score_batch(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        with blaming(type(self)):
            return self.score_batch(model, batch)

"""The scoring loop. It divides the samples among the ranks, sets the precision, and shows progress.

Many cells and models can share one pass, in which each image is decoded and distorted once.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from robust_attention.data.images.cropping import distorted
from robust_attention.data.loading import make_loader
from robust_attention.errors import UserError
from robust_attention.hardware import allowing_tf32, autocast
from robust_attention.hashing import derive_seed
from robust_attention.printing import with_progress
from robust_attention.robustness.trials import Cell, EvalContext, Outcome
from robust_attention.seeding import seed_all


class Request(NamedTuple):
    cell: Cell
    model: Any
    title: str
    is_random: bool = False  # whether the model draws random numbers
    progress: Path | None = None  # a folder for the cell's unfinished work


def score_cells(
    groups: Sequence[Sequence[Request]],
    context: EvalContext,
    title: str,
    seed: int = 0,
    on_progress: Callable[[float], None] = lambda share: None,
) -> list[Outcome]:
    """The outcome of each request, in order. Every rank calls it, and gets the same.

    Args:
        groups: all requests have the same samples, and those of one group also the same inputs.
        seed: of the random numbers that a model draws.
        on_progress: is told on rank 0 what share of the pass is done.
    """
    requests, outcomes = [request for group in groups for request in group], []
    for request, values in zip(requests, _one_pass(groups, context, title, seed, on_progress), strict=True):
        while (cell := request.cell.next_pass(values)) is not None:
            request = request._replace(cell=cell)
            (values,) = _one_pass([[request]], context, f"{request.title}, {cell.name}", seed, lambda share: None)
        outcomes.append(request.cell.outcome(values, request.title))
    return outcomes


def _one_pass(
    groups: Sequence[Sequence[Request]],
    context: EvalContext,
    title: str,
    seed: int,
    on_progress: Callable[[float], None],
) -> list[dict[str, Any]]:
    """Each request's values, from all ranks."""
    try:
        by_rank = context.ranks.all_gather(lambda: _score_own_samples(groups, context, title, seed, on_progress))
    except torch.OutOfMemoryError as error:
        size = context.batch_size
        fix = f"run eval with batch_size={size // 2}" if size > 1 else "run eval with trainer.precision=bf16-mixed"
        raise UserError(
            f"The device ran out of memory in {title}; {fix}. The weights and the finished cells are kept."
        ) from error
    cells = [request.cell for group in groups for request in group]
    return [_join_ranks(cell, values) for cell, values in zip(cells, zip(*by_rank, strict=True), strict=True)]


def _score_own_samples(
    groups: Sequence[Sequence[Request]],
    context: EvalContext,
    title: str,
    seed: int,
    on_progress: Callable[[float], None],
) -> list[dict[str, Any]]:
    first, ranks = groups[0][0], context.ranks
    own = first.cell.indices()[ranks.index :: ranks.count]  # No sample is repeated to even out the ranks.
    cells = [group[0].cell for group in groups]
    models = [[_wrapped(request, context) for request in group] for group in groups]
    collected = [[_GatheredValues(request, len(own)) for request in group] for group in groups]

    # The groups that the workers do not distort all take one and the same batch.
    takers = [[number] for number, cell in enumerate(cells) if cell.distort is not None]
    if undistorted := [number for number, cell in enumerate(cells) if cell.distort is None]:
        takers.append(undistorted)
    distortions = [cells[numbers[0]].distort for numbers in takers]
    batches = _Batches(first.cell.samples(first.model), own, first.cell.batch_size or context.batch_size, distortions)
    loader: Any = make_loader(batches, None, None, context.workers if first.cell.uses_workers else 0, ranks.device)
    if ranks.index == 0:
        loader = with_progress(loader, title, batches.count)

    with allowing_tf32(context.tf32), torch.no_grad():
        for done, (start, end, distortion, batch) in enumerate(loader, 1):
            seed_all(derive_seed("scoring", seed, ranks.index, done), ranks.device)
            batch = first.cell.to_device(batch, ranks.device)
            for number in takers[distortion]:
                inputs = cells[number].inputs(batch)
                for request, model, values in zip(groups[number], models[number], collected[number], strict=True):
                    with autocast(ranks.device, context.dtype):
                        found = request.cell.step(model, inputs, context)
                    values.add(found, start, end)
            if ranks.index == 0:
                on_progress(done / batches.count)
        return [
            values.on_cpu() | dict(request.cell.finish(model))
            for together in zip(groups, models, collected, strict=True)
            for request, model, values in zip(*together, strict=True)
        ]


def _wrapped(request: Request, context: EvalContext) -> Any:
    return request.cell.wrap(request.model, replace(context, is_random=request.is_random, progress=request.progress))


@dataclass(frozen=True)
class _Batches(IterableDataset[tuple[int, int, int, Any]]):
    """Each batch under each distortion, after its start, its end and that distortion's number.

    One worker makes all forms of a batch.
    """

    samples: Any
    indices: Sequence[Any]
    size: int
    distortions: list[Callable[[Tensor, int], Tensor] | None]

    @property
    def count(self) -> int:
        return math.ceil(len(self.indices) / self.size) * len(self.distortions)

    def __iter__(self) -> Iterator[tuple[int, int, int, Any]]:
        starts, worker = range(0, len(self.indices), self.size), get_worker_info()
        for start in starts if worker is None else starts[worker.id :: worker.num_workers]:
            samples = [self.samples[index] for index in self.indices[start : start + self.size]]
            for number, distort in enumerate(self.distortions):
                batch = default_collate([distorted_sample(sample, distort) for sample in samples])
                yield start, start + len(samples), number, batch


def distorted_sample(sample: Any, distort: Callable[[Tensor, int], Tensor] | None) -> Any:
    if distort is None:
        return sample
    pixels, target, index, *details = sample
    return distorted(distort, pixels.clone(), index), target, index, *details  # It may work in place.


class _GatheredValues:
    """What one request's `step` has returned on this rank.

    Tensors stay on their device, so that no batch waits for it. Each is made at its full size at once, because small
    tensors that are kept between large batches fragment the heap until it holds them all.
    """

    def __init__(self, request: Request, count: int) -> None:
        self._request, self._count = request, count
        self._values: dict[str, Any] = {}

    def add(self, found: Mapping[str, Any], start: int, end: int) -> None:
        for name in {**self._values, **found}:
            values = found.get(name, ())
            if name in self._request.cell.summed:
                self._values[name] = self._values.get(name, 0) + values
                continue
            if len(values) != end - start or (start > 0 and name not in self._values):
                raise UserError(
                    f"{self._request.title} gives {len(values):,} values of {name} for a batch of {end - start:,} "
                    "samples; give one for each, in every batch."
                )
            if name not in self._values:
                is_tensor = isinstance(values, Tensor)
                self._values[name] = values.new_empty(self._count) if is_tensor else [None] * self._count
            self._values[name][start:end] = values

    def on_cpu(self) -> dict[str, Any]:
        return {name: one.cpu().numpy() if isinstance(one, Tensor) else one for name, one in self._values.items()}


def _join_ranks(cell: Cell, by_rank: Sequence[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name, first in by_rank[0].items():
        parts = [values[name] for values in by_rank if values]  # The last ranks may have had no sample.
        if name in cell.summed:
            joined[name] = sum(parts)
            continue
        count = sum(map(len, parts))
        joined[name] = [None] * count if isinstance(first, list) else np.empty(count, first.dtype)
        for rank, part in enumerate(parts):
            joined[name][rank :: len(by_rank)] = part
    return joined

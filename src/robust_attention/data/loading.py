"""Data loaders, and how many workers they get."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from robust_attention.options import require_integer
from robust_attention.placement import cores_per_rank
from robust_attention.stopping import leave_signals_to_parent

_MOST_WORKERS = 16


def count_workers(workers: int | str, device: torch.device, processes: int) -> int:
    """`auto` shares this machine's cores among its `processes`. A model on the CPU needs them itself."""
    if workers != "auto":
        return require_integer("data.workers (a number, or auto)", workers, minimum=0)
    share = cores_per_rank(processes)
    return min(_MOST_WORKERS, share // 4 if device.type == "cpu" else max(share - 1, 1))


class TimedLoader(DataLoader[Any]):
    """Counts the seconds for which its reader has waited."""

    waited = 0.0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._timed(super().__iter__())

    def _timed(self, batches: Iterator[Any]) -> Iterator[Any]:
        asked = time.monotonic()
        for batch in batches:
            self.waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()


def make_loader(
    dataset: Dataset[Any],
    order: Iterable[Any],
    batch_size: int,
    workers: int,
    device: torch.device,
    *,
    reused: bool = False,
    collate: Callable[[Any], Any] | None = None,
) -> TimedLoader:
    return TimedLoader(
        dataset,
        batch_size,
        sampler=order,
        num_workers=workers,
        collate_fn=collate,
        pin_memory=device.type == "cuda",
        worker_init_fn=leave_signals_to_parent,
        persistent_workers=reused and workers > 0,
    )

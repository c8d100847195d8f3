"""Data loaders, and how many workers they get."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from robust_attention.options import require_integer

_MOST_WORKERS = 16


def count_workers(workers: int | str, device: torch.device, processes: int) -> int:
    """`auto` shares this machine's cores among its `processes`. A model on the CPU needs them itself."""
    if workers != "auto":
        return require_integer("data.workers (a number, or auto)", workers, minimum=0)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    share = cores // processes
    return min(_MOST_WORKERS, share // 4 if device.type == "cpu" else max(share - 1, 1))


def make_loader(
    dataset: Dataset[Any],
    order: Iterable[Any],
    batch_size: int,
    workers: int,
    device: torch.device,
    *,
    reused: bool = False,
) -> DataLoader[Any]:
    return DataLoader(
        dataset,
        batch_size,
        sampler=order,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        persistent_workers=reused and workers > 0,
    )

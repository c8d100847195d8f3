"""Joins the other ranks before anything else is done, so that every later error can be shared with them."""

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from torch import Tensor, distributed

from robust_attention import stopping
from robust_attention.placement import MEETING_FILE, Placement


@contextmanager
def joined(placement: Placement | None, trainer: Mapping[str, Any]) -> Iterator[None]:
    """The group lasts for the process, since a sweep under torchrun or srun has the same ranks for every job."""
    if placement is None or placement.ranks == 1:
        yield
        return
    if not distributed.is_initialized():
        _join(placement, trainer)
    atexit.unregister(distributed.destroy_process_group)
    yield
    # Not after an error, when it would wait for ranks that never come.
    atexit.register(distributed.destroy_process_group)


def _join(placement: Placement, trainer: Mapping[str, Any]) -> None:
    os.environ.update(placement.variables() | placement.meeting_point())
    on_gpus = trainer.get("accelerator") != "cpu" and torch.cuda.is_available()
    meeting = f"file://{os.environ[MEETING_FILE]}" if MEETING_FILE in os.environ else "env://"
    with stopping.ending_at_once():
        distributed.init_process_group(
            "nccl" if on_gpus else "gloo", meeting, rank=placement.rank, world_size=placement.ranks
        )


def cluster_plugins() -> list[Any]:
    """Lightning would take any process inside a SLURM job for one of its tasks."""
    if distributed.is_initialized() and "GROUP_RANK" in os.environ:
        return [TorchElasticEnvironment()]
    return [LightningEnvironment()] if Placement.given() is None else []


def mean_in_rank_order(_state: object, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:
    """A DDP hook. The library's order of addition follows its buckets, which are laid out anew after each start."""
    own = bucket.buffer()
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    work: Any = distributed.all_gather(parts, own, async_op=True)
    return work.get_future().then(lambda done: (done.wait(), sum(parts[1:], parts[0]) / len(parts))[1])

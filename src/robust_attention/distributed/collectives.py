"""The processes that share a job."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import distributed

from robust_attention.distributed import signals
from robust_attention.distributed.env import CONNECT_TIMEOUT, STEP_TIMEOUT, WORK_TIMEOUT, TimeoutSetting
from robust_attention.errors import ReportedElsewhere, UserError, explain, first_line

T = TypeVar("T")


@contextmanager
def connecting_gloo(rank: int) -> Iterator[None]:
    """Turn a failure to make a Gloo group into one line. Each rank prints its own, as it cannot tell the others."""
    try:
        yield
    except RuntimeError as error:
        if signals.received():
            raise signals.Stopped(signals.received()) from error
        interface = os.environ.get("GLOO_SOCKET_IFNAME") or "unset"
        raise UserError(
            f"Rank {rank} cannot connect to the other ranks through Gloo ({first_line(error)}); set "
            f"GLOO_SOCKET_IFNAME (now {interface}) to a network interface that links the nodes, as `ip link` lists "
            f"them. On a slow network, raise {CONNECT_TIMEOUT.variable}."
        ) from error


def cpu_group() -> Any:
    """The Gloo group beside the default one, which the first call connects.

    Its collectives never wait for a GPU, and fail at once when a rank dies.
    """
    return _cpu_group_of(distributed.group.WORLD)


@cache
def _cpu_group_of(world: object) -> Any:
    with connecting_gloo(distributed.get_rank()):
        return distributed.new_group(backend="gloo", timeout=CONNECT_TIMEOUT.read())


@contextmanager
def _collective(timeout: TimeoutSetting) -> Iterator[Any]:
    """Yield the Gloo group for one collective, and explain its failure."""
    group, limit, start = cpu_group(), timeout.read(), time.monotonic()
    group.set_timeout(limit)
    try:
        yield group
    except RuntimeError as error:
        if signals.received():
            raise signals.Stopped(signals.received()) from error
        # Gloo raises the same class for a timeout and for a closed connection.
        if time.monotonic() - start >= limit.total_seconds():
            raise timeout.error(distributed.get_rank()) from error
        raise ReportedElsewhere("Another rank has failed.") from error


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1

    @classmethod
    def current(cls, device: torch.device) -> Self:
        if distributed.is_available() and distributed.is_initialized():
            return cls(device, distributed.get_rank(), distributed.get_world_size())
        return cls(device)

    @classmethod
    def of_job(cls) -> Self:
        """Before the device is known."""
        return cls.current(torch.device("cpu"))

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. One rank's bad input stops them all, where it would leave the others waiting."""
        if self.count == 1:
            return [work()]
        result = problem = None
        try:
            result = work()
        except (UserError, OSError) as error:
            problem = explain(error)
        gathered: list[Any] = [None] * self.count
        with _collective(WORK_TIMEOUT) as group:
            distributed.all_gather_object(gathered, (result, problem), group)
        for rank, (_, problem) in enumerate(gathered):
            if problem:
                message = f"On rank {rank}: {problem}" if rank else problem
                raise UserError(message) if self.index == 0 else ReportedElsewhere(message)
        return [result for result, _ in gathered]

    def run_and_sync_errors(self, work: Callable[[], T]) -> T:
        """This rank's own result, once all have theirs."""
        own: list[T] = []
        self.all_gather(lambda: own.append(work()))
        return own[0]

    def broadcast(self, work: Callable[[], T]) -> T:
        """Done by rank 0, and known to all."""
        results: list[Any] = self.all_gather(lambda: work() if self.index == 0 else None)
        return results[0]

    def all_reduce_max(self, *values: int) -> list[int]:
        """Of each value, over the ranks. Cheap enough for every step."""
        found = torch.tensor(values, dtype=torch.int64)
        if self.count > 1:
            with _collective(STEP_TIMEOUT) as group:
                distributed.all_reduce(found, distributed.ReduceOp.MAX, group)
        return found.tolist()

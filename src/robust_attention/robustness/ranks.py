"""The processes that share a job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import distributed

from robust_attention import stopping
from robust_attention.errors import ReportedElsewhere, UserError, explain

T = TypeVar("T")


@cache
def _cpu_group(world: object) -> Any:
    """Talking through it never waits for a GPU, and it fails at once when a rank dies.

    So it can be patient: under an attack, one rank's images may take hours longer than another's.
    """
    return distributed.new_group(backend="gloo", timeout=timedelta(days=7))


@contextmanager
def _talking() -> Iterator[Any]:
    try:
        yield _cpu_group(distributed.group.WORLD)
    except RuntimeError as error:
        if stopping.received():
            raise stopping.Stopped(stopping.received()) from error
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

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. One rank's bad input stops them all, where it would leave the others waiting."""
        if self.count == 1:
            return [work()]
        result = problem = None
        try:
            result = work()
        except (UserError, OSError) as error:
            problem = explain(error)
        gathered: list[Any] = [None] * self.count
        with _talking() as group:
            distributed.all_gather_object(gathered, (result, problem), group)
        for rank, (_, problem) in enumerate(gathered):
            if problem:
                raise (ReportedElsewhere if self.index else UserError)(f"On rank {rank}: " * bool(rank) + problem)
        return [result for result, _ in gathered]

    def together(self, work: Callable[[], T]) -> T:
        """This rank's own result, once all have theirs."""
        own: list[T] = []
        self.on_each(lambda: own.append(work()))
        return own[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Done by rank 0, and known to all."""
        results: list[Any] = self.on_each(lambda: work() if self.index == 0 else None)
        return results[0]

    def largest(self, *values: int) -> list[int]:
        """Of each value, over the ranks. Cheap enough for every step."""
        found = torch.tensor(values, dtype=torch.int64)
        if self.count > 1:
            with _talking() as group:
                distributed.all_reduce(found, distributed.ReduceOp.MAX, group)
        return found.tolist()

"""The processes that share an evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import distributed

from robust_attention.errors import ReportedElsewhere, UserError, explain

T = TypeVar("T")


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
        distributed.all_gather_object(gathered, (result, problem))
        for _, problem in gathered:
            if problem:
                raise (ReportedElsewhere if self.index else UserError)(problem)
        return [result for result, _ in gathered]

    def on_first(self, work: Callable[[], T]) -> T:
        """Done by rank 0, and known to all."""
        results: list[Any] = self.on_each(lambda: work() if self.index == 0 else None)
        return results[0]

"""How the kernels divide their work. Nothing is autotuned; `robust-attention bench schedules` times other ways."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Tiles(NamedTuple):
    """A causal kernel needs `columns` to divide `rows`."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2

    def settings(self) -> dict[str, Any]:
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": self.stages}

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}, {self.warps} warps, {self.stages} stages"


class Schedule(NamedTuple):
    """The last two fields are RPC's."""

    forward: Tiles
    backward: Tiles
    resident: bool = False  # one program runs all of a head's iterations, in place of a launch for each
    narrow_sums: bool = True  # the gradients' running sums are kept in the input's type, not in float32


_forced: list[Schedule] = []


@contextmanager
def forced(schedule: Schedule) -> Iterator[None]:
    """For every launch of this process, since a backward pass runs on a thread of its own."""
    _forced.append(schedule)
    try:
        yield
    finally:
        _forced.pop()


def rpc_schedule(like: Tensor) -> Schedule:
    """These fit the shared memory of every GPU from sm_80 on."""
    if _forced:
        return _forced[-1]
    warps = 8 if like.shape[-1] > 64 else 4
    if like.dtype == torch.float32:
        return Schedule(Tiles(32, 32, warps, 1), Tiles(32, 32, warps, 1))
    return Schedule(Tiles(64, 64, warps), Tiles(64, 32, warps))


def fourier_schedule() -> Schedule:
    """The sines bound the speed, not the products, so small tiles serve."""
    return _forced[-1] if _forced else Schedule(Tiles(32, 32, stages=1), Tiles(32, 32, stages=1))

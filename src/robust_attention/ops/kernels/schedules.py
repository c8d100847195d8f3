"""How the kernels divide their work. A run autotunes nothing; `robust-attention doctor` times other schedules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from robust_attention.ops.kernels.calls import Case


class Tiles(NamedTuple):
    """A causal kernel needs `columns` to divide `rows`."""

    rows: int
    columns: int
    warps: int = 4
    stages: int = 2
    registers: int | None = None  # a limit for each thread, which lets more programs run at once

    def settings(self) -> dict[str, Any]:
        return {
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.registers,
        }

    def __str__(self) -> str:
        limit = f", {self.registers} registers" if self.registers else ""
        return f"{self.rows}×{self.columns}, {self.warps} warps, {self.stages} stages{limit}"


class Schedule(NamedTuple):
    """The last field is RPC's."""

    forward: Tiles
    backward: Tiles
    resident: bool = False  # one program runs all of a head's iterations, in place of a launch for each


# What `doctor` found to be fastest on this GPU. A job fills it in at its start.
tuned: dict[Case, Schedule] = {}
_forced: list[Schedule] = []


@contextmanager
def forced(schedule: Schedule) -> Iterator[None]:
    """For every launch of this process, since a backward pass runs on a thread of its own."""
    _forced.append(schedule)
    try:
        yield
    finally:
        _forced.pop()


def schedule_for(case: Case) -> Schedule:
    if _forced:
        return _forced[-1]
    return tuned.get(case) or shipped_schedule(case)


def shipped_schedule(case: Case) -> Schedule:
    """These fit the shared memory of every GPU from sm_80 on."""
    operator, dtype, width, *_ = case
    if operator == "Fourier":  # The sines bound its speed, not the products, so small tiles serve.
        return Schedule(Tiles(32, 32, stages=1), Tiles(32, 32, stages=1))
    warps = 8 if width > 64 else 4
    if dtype == torch.float32:
        return Schedule(Tiles(32, 32, warps, 1), Tiles(32, 32, warps, 1))
    stages = 2 if width > 64 else 3  # Loads overlap the products only from three on.
    return Schedule(Tiles(64, 64, warps, stages), Tiles(64, 32, warps, stages))

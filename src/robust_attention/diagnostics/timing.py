"""Times implementations in turns, so that a machine's changing speed falls on all alike."""

import gc
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robust_attention.diagnostics.setting import Setting
from robust_attention.errors import UserError, explain

Work = Callable[[], object]

FAILURE_PREFIX = "failed: "
OFF_ITS_REFERENCE = "off its reference"

# Fourier attention on a CPU takes so long for one step that it gets fewer rounds.
_ENOUGH_SECONDS = 15


class Implementation(NamedTuple):
    clock: Callable[[], float]  # the seconds of one call or one batch
    work: Work | None = None  # whose peak memory counts
    error: float | None = None  # relative; None if it computes something else than the others


class CannotRun(Exception):
    """The implementation stays in the table, with this reason."""


@dataclass
class Measurement:
    """One implementation's row in a benchmark."""

    name: str
    seconds: list[float] = field(default_factory=list)  # one for each round
    peak_mib: float | None = None
    error: float | None = None
    not_run: str | None = None
    accuracy: float | None = None  # that an attack leaves, in percent

    @property
    def median(self) -> float:
        """Infinite if it was not timed."""
        return float(np.median(self.seconds)) if self.seconds else math.inf

    @property
    def has_failed(self) -> bool:
        """Whether it raised an error or disagreed with its reference. Lack of memory or of a library is no failure."""
        return self.not_run is not None and self.not_run.startswith(FAILURE_PREFIX)

    def as_data(self) -> dict[str, Any]:
        spread = np.percentile(self.seconds, [50, 20, 80]).tolist() if self.seconds else [None] * 3
        return vars(self) | dict(zip(("median", "p20", "p80"), spread, strict=True))


class Benchmark(NamedTuple):
    """Implementations that were timed in turns. The JSON file lists these under `comparisons`."""

    key: str  # the part first, as in "operator/images/both"
    title: str
    samples: int | None  # in one call, if a rate means something
    rows: list[Measurement]

    def as_data(self) -> dict[str, Any]:
        return self._asdict() | {"rows": [row.as_data() for row in self.rows]}


def compare(
    implementations: Mapping[str, Callable[[], Implementation]], setting: Setting, *, whole_loops: bool = False
) -> list[Measurement]:
    """Every implementation is built, which checks its results, before any is timed."""
    torch.compiler.reset()  # A full cache would leave a "compiled" implementation eager.
    rows = {name: Measurement(name) for name in implementations}
    clocks: dict[str, Callable[[], float]] = {}

    def build(name: str) -> None:
        implementation = implementations[name]()
        rows[name].error = implementation.error
        if implementation.work is not None:
            rows[name].peak_mib = _peak_mib(implementation.work, setting)
        clocks[name] = implementation.clock

    def time_once(name: str) -> None:
        if whole_loops or sum(rows[name].seconds) < _ENOUGH_SECONDS:
            rows[name].seconds.append(clocks[name]())

    rounds = min(setting.size.rounds, 3) if whole_loops else setting.size.rounds
    for stage in [build] + [time_once] * rounds:
        for row in [row for row in rows.values() if row.not_run is None]:
            try:
                stage(row.name)
            except Exception as cause:  # The others are still timed, and the command fails at its end.
                row.seconds, row.not_run = [], _reason(cause)
                clocks.pop(row.name, None)
    return list(rows.values())


def _reason(cause: Exception) -> str:
    if isinstance(cause, torch.OutOfMemoryError):
        return "out of memory"
    return str(cause) if isinstance(cause, CannotRun) else FAILURE_PREFIX + explain(cause)


def agreed(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    """The largest relative error among some results."""
    pairs = ((one.detach().double(), other.detach().double()) for one, other in zip(found, expected, strict=True))
    error = torch.stack([(one - other).norm() / other.norm() for one, other in pairs]).max().item()
    if not error <= tolerance:
        raise UserError(
            f"'{name}' is {error:.2%} {OFF_ITS_REFERENCE}, so its time would mean nothing; "
            "please report this, with your hardware and versions."
        )
    return error


def repeated(work: Work, setting: Setting, error: float | None = None, *, graphed: bool = False) -> Implementation:
    """`graphed` takes the launches out of a GPU's time."""

    def clock() -> float:
        if graphed and setting.on_gpu:
            from triton.testing import do_bench_cudagraph

            return do_bench_cudagraph(work, rep=20, return_mode="median") / 1000
        setting.wait()
        calls, start = 0, setting.clock()
        while not calls or setting.clock() - start < setting.size.round_seconds:
            work()
            calls += 1
        setting.wait()
        return (setting.clock() - start) / calls

    for _ in range(3 if setting.on_gpu else 1):  # A CUDA graph is recorded at the second call.
        work()
    return Implementation(clock, work, error)


def looped(
    batches: Callable[[], Iterable[Any]], step: Callable[[Any], object], setting: Setting, error: float | None = None
) -> Implementation:
    """Each round starts the loop afresh, and leaves its start out."""

    def clock() -> float:
        marks, steps = [], setting.timed_steps
        for done, batch in enumerate(islice(batches(), setting.warm_steps + steps), 1 - setting.warm_steps):
            step(batch)
            if done in (0, steps):
                setting.wait()
                marks.append(time.perf_counter())
        return (marks[1] - marks[0]) / steps

    return Implementation(clock, error=error)


def _peak_mib(work: Work, setting: Setting) -> float:
    """Beyond what is held between calls."""
    gc.collect()
    if setting.on_gpu:
        torch.cuda.reset_peak_memory_stats(setting.device)
        before = torch.cuda.memory_allocated(setting.device)
        work()
        return (torch.cuda.max_memory_allocated(setting.device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces every start and stop.
    # The profiler hears of every allocation, those inside compiled code and library kernels too.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(accumulate(size for _, size in events), default=0) / 2**20

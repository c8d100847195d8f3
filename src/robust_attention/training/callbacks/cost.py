"""Measures a run's peak memory, its throughput, and the time that it waits for data."""

import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

log = logging.getLogger(__name__)


_MIB = 2**20
# The second step is the first to have the optimiser's state beside its activations.
_COUNTED_STEPS = 2


class TensorCounter(TorchDispatchMode):
    """A CPU has no allocator to ask, and a process's size depends on what ran in it before."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._live = self.peak = 0

    def count(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            self._live += storage.nbytes()
            self.peak = max(self.peak, self._live)
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key: int) -> None:
        self._live -= self._sizes.pop(key)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor) and output.layout == torch.strided:
                self.count(output)
        return result


class PeakMemory:
    """From CUDA's allocator, or else counted over the first steps. A compiled step hides its tensors, and gives 0."""

    def __init__(self, model: nn.Module, device: torch.device, first_step: int, compiled: bool = False) -> None:
        self._device, self._last_step = device, 0 if compiled else first_step + _COUNTED_STEPS
        self._counter, self._counting = TensorCounter(), False
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        for weight in () if compiled else model.parameters():
            self._counter.count(weight)

    def start_batch(self, step: int) -> None:
        if self._device.type != "cuda" and step < self._last_step:
            self._counter.__enter__()
            self._counting = True

    def end_batch(self) -> None:
        if self._counting:
            self._counter.__exit__(None, None, None)
            self._counting = False

    @property
    def mib(self) -> float:
        on_gpu = self._device.type == "cuda"
        return (torch.cuda.max_memory_allocated(self._device) if on_gpu else self._counter.peak) / _MIB


_HIGH_SHARE = 0.2
# Long enough that a slow epoch start, or a cold file cache, is no reason for advice.
_WATCHED_SECONDS = 60


class Throughput:
    """The wait is the host's. A GPU may work through its queue meanwhile, so a small share costs nothing."""

    def __init__(self, advice: Callable[[], str]) -> None:
        self._advice: Callable[[], str] | None = advice
        self._since = time.monotonic()
        self._watched: tuple[float, float] | None = None  # The first stretch holds the start, and is left out.

    def restart(self) -> None:
        """The time since the last reading was not spent on training."""
        self._since = time.monotonic()

    def read(self, samples: int, waited: float) -> dict[str, float]:
        """From the samples, and the seconds of waiting, since the last reading."""
        seconds, self._since = time.monotonic() - self._since, time.monotonic()
        waited = min(waited, seconds)
        self._watched = (self._watched[0] + seconds, self._watched[1] + waited) if self._watched else (0, 0)
        if self._watched[0] >= _WATCHED_SECONDS:
            share, self._watched = self._watched[1] / self._watched[0], (0, 0)
            if share > _HIGH_SHARE and self._advice is not None:
                log.warning("The run waits for data %.0f%% of the time; %s.", 100 * share, self._advice())
                self._advice = None
        return {"speed/samples_per_second": samples / seconds, "speed/data_wait_share": waited / seconds}

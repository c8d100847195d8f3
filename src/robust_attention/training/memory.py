"""The peak memory of a run's tensors."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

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

"""Peak memory: of tensors on a GPU, and of the whole process on a CPU under Linux."""

import re
from contextlib import suppress
from pathlib import Path

import torch

_MIB = 2**20


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    # Without this, a sweep's later jobs would inherit the peak of its earlier ones.
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory_mib(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / _MIB
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak and device.type == "cpu" else None

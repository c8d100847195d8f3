"""The software and hardware that a number came from."""

import importlib.util
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from robust_attention.code_version import code_version

_PACKAGES = ("robust-attention", "torch", "torchvision", "timm", "lightning", "numpy", "pillow")


def environment(device: torch.device) -> dict[str, Any]:
    return {
        "versions": {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}},
        "commit": code_version().commit,
        "source": code_version().source,
        "hardware": hardware_name(device),
    }


def triton_version() -> str | None:
    """Asks the module, because some builds of PyTorch ship it under another package name."""
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    return triton.__version__


def now() -> str:
    """Sorts as text."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    return device.type

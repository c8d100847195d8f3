"""The choice between a Triton kernel and its PyTorch reference."""

import importlib.util
import os
from typing import NamedTuple

import torch

from robust_attention.errors import UserError

BACKENDS = ("auto", "reference", "triton")
MAX_HEAD_WIDTH = 128

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Backend(NamedTuple):
    name: str
    reason: str


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, unsupported: str | None = None) -> Backend:
    """`unsupported` says why this call is beyond the kernel, if it is."""
    if requested == "reference":
        return Backend("reference", "asked for")
    obstacle = unsupported or _obstacle(device, dtype)
    if requested == "triton":
        if obstacle:
            raise UserError(f"The triton back end cannot run: {obstacle}. Use backend=auto or reference.")
        return Backend("triton", "asked for" if device.type == "cuda" else "asked for, in the interpreter")
    if device.type != "cuda":
        return Backend("reference", f"the device is {device.type}, and the kernel needs CUDA")
    if obstacle:
        return Backend("reference", obstacle)
    return Backend("triton", "the device is a CUDA GPU that runs the fused kernel")


def backend_for_width(requested: str, device: torch.device, dtype: torch.dtype, width: int) -> Backend:
    too_wide = f"the kernel takes heads up to {MAX_HEAD_WIDTH} wide"
    return choose_backend(requested, device, dtype, too_wide if width > MAX_HEAD_WIDTH else None)


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if not _TRITON_INSTALLED:
        return "Triton is not installed"
    if dtype not in _KERNEL_DTYPES:
        return f"the kernel takes float32, float16 and bfloat16, not {dtype}"
    if device.type == "cuda":
        too_old = torch.cuda.get_device_properties(device).major < 8
        return "Triton needs a GPU of compute capability 8.0 or later" if too_old else None
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    return f"the device is {device.type}, and the kernel needs CUDA (or TRITON_INTERPRET=1 on a CPU)"

"""The choice between a Triton kernel and its PyTorch reference."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.ops.kernels.calls import Case, KernelCall, case_of

BACKENDS = ("auto", "reference", "triton")
MAX_HEAD_WIDTH = 128

_TRITON_INSTALLED = importlib.util.find_spec("triton") is not None
_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Backend(NamedTuple):
    name: str
    reason: str


# The cases in which `auto` takes the reference although the kernel could run, and why. A job fills it in at its start.
avoided: dict[Case, str] = {}
_recordings: list[dict[KernelCall, str]] = []


def choose_backend(requested: str, device: torch.device, dtype: torch.dtype, unsupported: str | None = None) -> Backend:
    """`unsupported` says why this call is beyond the kernel, if it is."""
    if requested == "reference":
        return Backend("reference", "asked for")
    obstacle = unsupported or _obstacle(device, dtype)
    if requested == "triton":
        if obstacle:
            raise UserError(f"The triton backend cannot run: {obstacle}. Use backend=auto or reference.")
        return Backend("triton", "asked for" if device.type == "cuda" else "asked for, in the interpreter")
    if device.type != "cuda":
        return Backend("reference", f"the device is {device.type}, and the kernel needs CUDA")
    if obstacle:
        return Backend("reference", obstacle)
    return Backend("triton", "the device is a CUDA GPU that runs the fused kernel")


def backend_for_width(requested: str, device: torch.device, dtype: torch.dtype, width: int) -> Backend:
    too_wide = f"the kernel takes heads up to {MAX_HEAD_WIDTH} wide"
    return choose_backend(requested, device, dtype, too_wide if width > MAX_HEAD_WIDTH else None)


def backend_for_case(requested: str, device: torch.device, case: Case) -> Backend:
    """`backend_for_width`, with what this job has found out about the kernel."""
    _, dtype, width, *_ = case
    backend = backend_for_width(requested, device, dtype, width)
    if avoided and requested == "auto" and backend.name == "triton" and case in avoided:
        return Backend("reference", avoided[case])
    return backend


def takes_kernel(
    operator: str, requested: str, v: Tensor, *, causal: bool, key_padding_mask: Tensor | None, dropout: float
) -> bool:
    """Whether a call with these values runs on the fused kernel."""
    _, heads, tokens, width = v.shape
    if _recordings:
        if backend_for_width(requested, v.device, v.dtype, width).name == "triton":
            call = KernelCall(operator, v.dtype, heads, tokens, width, causal, key_padding_mask is not None, dropout)
            if _recordings[-1].get(call) != "triton":
                _recordings[-1][call] = requested
        return False
    return backend_for_case(requested, v.device, case_of(operator, v.dtype, width, tokens, causal)).name == "triton"


@contextmanager
def recording_calls() -> Iterator[dict[KernelCall, str]]:
    """Collects the calls that a kernel could serve, with the backend that each asks for. All run on the reference."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def can_run_kernels(device: torch.device) -> bool:
    return _obstacle(device, torch.float32) is None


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

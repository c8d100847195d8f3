"""Compiles the kernels for a GPU that need not be there, and reads what they would take of it."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from robust_attention.diagnostics.operators import (
    OperatorShape,
    task_shape,
)
from robust_attention.diagnostics.schedules import shipped_for
from robust_attention.diagnostics.setting import Setting
from robust_attention.errors import UserError
from robust_attention.ops.fourier import fused as fourier_fused
from robust_attention.ops.fourier import launch as fourier_launch
from robust_attention.ops.kernels import launching
from robust_attention.ops.kernels.schedules import forced
from robust_attention.ops.rpc import fused as rpc_fused
from robust_attention.ops.rpc import launch as rpc_launch

_CAPABILITIES = (80, 90)
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.int64: "*i64",
}


class KernelUsage(NamedTuple):
    kernel: str
    registers: int  # of each thread, which has at most 255
    spilled_bytes: int
    shared_bytes: int


class _Compiler:
    """Stands in for a kernel, so that the real launcher supplies its arguments."""

    def __init__(self, kernel: Any, capability: int, found: list[KernelUsage]) -> None:
        self._kernel, self._target, self._found = kernel, GPUTarget("cuda", capability, 32), found

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self._compile

    def _compile(self, *arguments: Any, **settings: Any) -> None:
        options = {key: settings.pop(key) for key in ("num_warps", "num_stages", "maxnreg") if key in settings}
        values = dict(zip(self._kernel.arg_names, arguments, strict=False))
        # As a launch does: None and 1 become constants, and multiples of 16 are marked.
        free = set(self._kernel.do_not_specialize)
        constants = settings | {name: x for name, x in values.items() if x is None or (_is_one(x) and name not in free)}
        free.update(self._kernel.do_not_specialize_on_alignment)
        signature, aligned = {}, {}
        for index, name in enumerate(self._kernel.arg_names):
            if name in constants:
                signature[name] = "constexpr"
                continue
            value = values[name]
            signature[name] = _POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            if name not in free and (torch.is_tensor(value) or value % 16 == 0):
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self._kernel, signature, constants, aligned)
        compiled = triton.compile(source, target=self._target, options=options)
        usage = _usage(compiled.asm["cubin"])
        self._found.append(KernelUsage(self._kernel.__name__, usage["REG"], usage["STACK"], compiled.metadata.shared))


def _is_one(value: object) -> bool:
    return type(value) is int and value == 1


def _usage(cubin: bytes) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", printed)}


@contextmanager
def compiling_for(capability: int) -> Iterator[list[KernelUsage]]:
    """Every launch is then compiled and listed, and none is run."""
    if triton.knobs.runtime.interpret:
        raise UserError("Triton's interpreter compiles nothing; unset TRITON_INTERPRET.")
    found: list[KernelUsage] = []

    def launch(kernel: Any, *arguments: Any, **settings: Any) -> None:
        launching.launch(_Compiler(kernel, capability, found), *arguments, **settings)

    with ExitStack() as stack:
        for launcher in (rpc_launch, fourier_launch):
            stack.enter_context(mock.patch.object(launcher, "launch", launch))
        yield found


def _launch_rpc(x: torch.Tensor, shape: OperatorShape) -> None:
    masks = shape.causal, None, 0.0, None
    out, _, *saved = rpc_fused.rpc_forward(x, x, torch.ones(x.shape[:3]), 4, True, *masks)
    rpc_fused.rpc_backward(out, x, *saved, *masks)


def _launch_fourier(x: torch.Tensor, shape: OperatorShape) -> None:
    masks, wide = (shape.causal, None, 0.0, None), x.float()
    out, normalisers = fourier_fused.fourier_forward(wide, wide, x, 0.0, *masks)
    fourier_fused.fourier_backward(out, wide, wide, x, out, normalisers, *masks)


def resources(setting: Setting) -> Iterator[dict[str, Any]]:
    """The most that any launch of a pass takes, in bfloat16 at the image model's shape."""
    shape = task_shape("images", setting)._replace(batch=1)
    x = torch.zeros(shape[:4], dtype=torch.bfloat16)
    for name, schedule, launch in (
        ("RPC", shipped_for("RPC", x.dtype, shape), _launch_rpc),
        ("RPC, resident", shipped_for("RPC", x.dtype, shape)._replace(resident=True), _launch_rpc),
        ("Fourier", shipped_for("Fourier", x.dtype, shape), _launch_fourier),
    ):
        for capability in _CAPABILITIES:
            with forced(schedule), compiling_for(capability) as launches:
                launch(x, shape)
            for direction in ("forward", "backward"):
                own = [one._asdict() for one in launches if one.kernel.endswith(direction)]
                most = {key: max(one[key] for one in own) for key in ("registers", "spilled_bytes", "shared_bytes")}
                yield {"kernel": name, "pass": direction, "gpu": f"sm_{capability}", **most}

"""Compiles the launches of a forward and backward pass for one GPU, without a GPU. Prints JSON.

Usage: compile_kernels.py OPERATOR CAPABILITY DTYPE WIDTH..., in a process without TRITON_INTERPRET.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from robust_attention.ops import fourier_kernels, rpc_kernels
from robust_attention.ops.fourier_fused import fourier_backward, fourier_forward
from robust_attention.ops.rpc_fused import rpc_backward, rpc_forward

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int8: "*i8",
    torch.int64: "*i64",
}


class Compiler:
    """Stands in for a kernel, so that the real launcher supplies its arguments."""

    def __init__(self, kernel, capability, report):
        self.kernel, self.target, self.report = kernel, GPUTarget("cuda", capability, 32), report

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **settings):
        options = {key: settings.pop(key) for key in ("num_warps", "num_stages") if key in settings}
        values = dict(zip(self.kernel.arg_names, arguments, strict=False))
        # As a launch does: None and 1 become constants, and multiples of 16 are marked.
        constants = settings | {k: v for k, v in values.items() if v is None or (type(v) is int and v == 1)}
        signature, aligned = {}, {}
        for index, name in enumerate(self.kernel.arg_names):
            if name in constants:
                signature[name] = "constexpr"
                continue
            value = values[name]
            signature[name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or value % 16 == 0:
                aligned[index,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, aligned)
        compiled = triton.compile(source, target=self.target, options=options)
        self.report.append(
            {"kernel": self.kernel.__name__, "shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
        )


PLAIN = False, None, 0.0, None
MASKED = True, torch.zeros(1, 197, dtype=torch.bool), 0.1, torch.tensor([0])


def launch_rpc(k):
    tau = torch.ones(1, 3, 197)
    rpc_forward(k, k, tau, 1, False, *PLAIN)
    for iterations, options in ((3, PLAIN), (1, MASKED)):
        out, _, *saved = rpc_forward(k, k, tau, iterations, True, *options)
        rpc_backward(out, k, *saved, *options)


def launch_fourier(v):
    for eps, options in ((0.0, PLAIN), (1e-6, MASKED)):
        out, normalisers = fourier_forward(v.float(), v.float(), v, eps, *options)
        fourier_backward(out, v.float(), v.float(), v, out, normalisers, *options)


OPERATORS = {
    "rpc": (launch_rpc, rpc_kernels, ("start_forward", "step_forward", "start_backward", "step_backward")),
    "fourier": (launch_fourier, fourier_kernels, ("forward", "backward")),
}


def main(operator, capability, dtype, *widths):
    (launch, module, kernels), report = OPERATORS[operator], []
    for name in kernels:
        setattr(module, name, Compiler(getattr(module, name), int(capability), report))
    for width in widths:
        launch(torch.zeros(1, 3, 197, int(width), dtype=getattr(torch, dtype)))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compiles the launches of a forward and backward pass for one GPU, without a GPU. Prints JSON.

Usage: compile_kernels.py OPERATOR CAPABILITY DTYPE WIDTH..., in a process without TRITON_INTERPRET.
"""

import json
import sys

import torch

from robust_attention.diagnostics.registers import compiling_for
from robust_attention.ops.fourier.fused import fourier_backward, fourier_forward
from robust_attention.ops.kernels.calls import case_of
from robust_attention.ops.kernels.schedules import forced, shipped_schedule
from robust_attention.ops.rpc.fused import rpc_backward, rpc_forward
from robust_attention.ops.rpc.threshold import threshold_backward, threshold_forward

PLAIN = False, None, 0.0, None
MASKED = True, torch.zeros(1, 197, dtype=torch.bool), 0.1, torch.tensor([0])


def launch_rpc(k):
    tau = torch.ones(1, 3, 197)
    rpc_forward(k, k, tau, 1, False, *PLAIN)
    for causal, padding, *_ in (PLAIN, MASKED):
        threshold_backward(tau, k, threshold_forward(k, 1.0, not causal, causal, padding)[1], causal)
    for iterations, options in ((3, PLAIN), (1, MASKED)):
        out, _, *saved = rpc_forward(k, k, tau, iterations, True, *options)
        rpc_backward(out, k, *saved, *options)


def launch_fourier(v):
    for eps, options in ((0.0, PLAIN), (1e-6, MASKED)):
        out, normalisers = fourier_forward(v.float(), v.float(), v, eps, *options)
        fourier_backward(out, v.float(), v.float(), v, out, normalisers, *options)


def launch_resident(k):
    with forced(shipped_schedule(case_of("RPC", k.dtype, k.shape[3], 197, False))._replace(resident=True)):
        out, _, *saved = rpc_forward(k, k, torch.ones(1, 3, 197), 2, True, *PLAIN)
        rpc_backward(out, k, *saved, *PLAIN)


OPERATORS = {"rpc": launch_rpc, "resident": launch_resident, "fourier": launch_fourier}


def main(operator, capability, dtype, *widths):
    with compiling_for(int(capability)) as launches:
        for width in widths:
            OPERATORS[operator](torch.zeros(1, 3, 197, int(width), dtype=getattr(torch, dtype)))
    print(json.dumps([launch._asdict() for launch in launches]))


if __name__ == "__main__":
    main(*sys.argv[1:])

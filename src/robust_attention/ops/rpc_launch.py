"""Launches the RPC kernels, one for each iteration, and chooses their tiles."""

from typing import Any

import torch
from torch import Tensor

from robust_attention.ops import rpc_kernels
from robust_attention.ops.launching import Masks, launch, product_precision


def forward(
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    iterations: int,
    keep: bool,
    masks: Masks,
    out: Tensor,
    shrunk: Tensor,
    cleaned: Tensor,
    low_rank: Tensor,
    normalisers: Tensor,
    signs: Tensor,
) -> None:
    """Fill `out` and the tensors after it. Without `keep`, X takes turns between two buffers."""
    if k.numel() == 0:
        return
    tau = tau.contiguous()
    keys, values = _strided(k), _strided(v)
    w = k.new_empty(k.shape, dtype=torch.float32) if iterations > 1 else None
    launch(rpc_kernels.start_forward, k, *keys, tau, cleaned[0], signs[0] if keep else None, shrunk, KEEP=keep)
    for t in range(iterations):
        last = t == iterations - 1
        launch(
            rpc_kernels.step_forward, k,
            *keys, *values, out, *out.stride()[:3],
            tau, cleaned[t % len(cleaned)], w, low_rank[t] if keep else None, normalisers[t] if keep else None,
            cleaned[(t + 1) % len(cleaned)], signs[t + 1] if keep and not last else None, shrunk,
            *masks.arguments(last),
            FIRST=t == 0, LAST=last, KEEP=keep, **masks.settings(last), **_step_settings(k, backward=False),
        )  # fmt: skip


def backward(
    grad_out: Tensor,
    v: Tensor,
    cleaned: Tensor,
    low_rank: Tensor,
    normalisers: Tensor,
    signs: Tensor,
    masks: Masks,
    grad_k: Tensor,
    grad_v: Tensor,
    grad_tau: Tensor,
) -> None:
    """Fill the three gradients. Every program reads all rows of gL and δ, so those have two buffers."""
    if v.numel() == 0:
        return
    iterations = len(low_rank)
    values = _strided(v)
    grad_l = [v.new_empty(v.shape) for _ in range(2)]
    delta = [torch.empty_like(grad_tau) for _ in range(2)]
    sums = [v.new_empty(v.shape, dtype=torch.float32) if iterations > 1 else None for _ in range(3)]
    launch(rpc_kernels.start_backward, v, *_strided(grad_out), low_rank[-1], grad_l[0], delta[0])
    for t in reversed(range(iterations)):
        last = t == iterations - 1
        launch(
            rpc_kernels.step_backward, v,
            *values, cleaned[t], normalisers[t], signs[t], grad_l[0], delta[0],
            low_rank[t - 1], grad_l[1], delta[1], *sums, grad_k, grad_v, grad_tau, *masks.arguments(last),
            FIRST=t == 0, LAST=last, **masks.settings(last), **_step_settings(v, backward=True),
        )  # fmt: skip
        grad_l.reverse()
        delta.reverse()


def _step_settings(like: Tensor, backward: bool) -> dict[str, Any]:
    """Tiles that fit the shared memory of every GPU from sm_80 on. The causal kernel needs COLUMNS to divide ROWS."""
    width = like.shape[-1]
    float32 = like.dtype == torch.float32
    if float32:
        rows, columns = 32, 32
    else:
        rows, columns = 64, 32 if backward else 64
    return {
        "SCALE": width**-0.5,
        "PRECISION": product_precision(like),
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": 8 if width > 64 else 4,
        "num_stages": 1 if float32 else 2,
    }


def _strided(x: Tensor) -> tuple[Any, ...]:
    """x and its outer strides. The kernels need adjacent features, and 32-bit offsets within a head."""
    if x.stride(3) != 1 or x.stride(2) * x.shape[2] >= 2**31:
        x = x.contiguous()
    return x, *x.stride()[:3]

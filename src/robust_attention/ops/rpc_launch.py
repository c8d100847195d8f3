"""Launches the RPC kernels: once for each iteration, or once for all."""

from typing import Any

import torch
from torch import Tensor

from robust_attention.ops import rpc_kernels, rpc_resident
from robust_attention.ops.launching import Masks, launch, product_precision
from robust_attention.ops.schedules import Tiles, rpc_schedule

_SMALLEST_TILE = 16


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
    schedule = rpc_schedule(k)
    w, settings = _state(k, iterations, narrow=False), _step_settings(k, schedule.forward, masks)
    inputs = *keys, *values, out, *out.stride()[:3], tau
    if schedule.resident:
        # Without `keep` these are empty, and nothing is written to them; but their addresses are added to.
        kept = (one if keep else cleaned for one in (low_rank, normalisers, signs))
        launch(
            rpc_resident.forward, k, *inputs, cleaned, w, *kept, shrunk, *masks.arguments(), resident=True,
            ITERATIONS=iterations, BUFFERS=len(cleaned), KEEP=keep, **masks.settings(), **settings,
        )  # fmt: skip
        return
    launch(rpc_kernels.start_forward, k, None, *keys, tau, cleaned[0], signs[0] if keep else None, shrunk, KEEP=keep)
    for t in range(iterations):
        last = t == iterations - 1
        launch(
            rpc_kernels.step_forward, k, None, *inputs,
            cleaned[t % len(cleaned)], w, low_rank[t] if keep else None, normalisers[t] if keep else None,
            cleaned[(t + 1) % len(cleaned)], signs[t + 1] if keep and not last else None, shrunk,
            *masks.arguments(last), FIRST=t == 0, LAST=last, KEEP=keep, **masks.settings(last), **settings,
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
    schedule = rpc_schedule(v)
    grad_l, delta = v.new_empty(2, *v.shape), grad_tau.new_empty(2, *grad_tau.shape)
    gradients = *(_state(v, iterations, schedule.narrow_sums) for _ in range(3)), grad_k, grad_v, grad_tau
    settings = _step_settings(v, schedule.backward, masks)
    if schedule.resident:
        launch(
            rpc_resident.backward, v, *_strided(grad_out), *values, cleaned, normalisers, signs, low_rank,
            grad_l, delta, *gradients, *masks.arguments(),
            resident=True, ITERATIONS=iterations, **masks.settings(), **settings,
        )  # fmt: skip
        return
    launch(rpc_kernels.start_backward, v, None, *_strided(grad_out), low_rank[-1], grad_l[0], delta[0])
    for done, t in enumerate(reversed(range(iterations))):
        last, own, other = done == 0, done % 2, 1 - done % 2
        launch(
            rpc_kernels.step_backward, v, None, *values, cleaned[t], normalisers[t], signs[t], grad_l[own], delta[own],
            low_rank[t - 1], grad_l[other], delta[other], *gradients, *masks.arguments(last),
            FIRST=t == 0, LAST=last, **masks.settings(last), **settings,
        )  # fmt: skip


def _state(like: Tensor, iterations: int, narrow: bool) -> Tensor | None:
    """Room for what one iteration hands to the next."""
    dtype = like.dtype if narrow else torch.float32
    return like.new_empty(like.shape, dtype=dtype) if iterations > 1 else None


def _step_settings(like: Tensor, tiles: Tiles, masks: Masks) -> dict[str, Any]:
    _, _, tokens, width = like.shape
    short_edge = not masks.causal and tokens % tiles.columns <= _SMALLEST_TILE
    edge = _SMALLEST_TILE if short_edge else tiles.columns
    return {"SCALE": width**-0.5, "PRECISION": product_precision(like), "EDGE": edge, **tiles.settings()}


def _strided(x: Tensor) -> tuple[Any, ...]:
    """x and its outer strides. The kernels need adjacent features, and 32-bit offsets within a head."""
    if x.stride(3) != 1 or x.stride(2) * x.shape[2] >= 2**31:
        x = x.contiguous()
    return x, *x.stride()[:3]

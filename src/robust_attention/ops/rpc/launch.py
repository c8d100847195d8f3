"""Launches the RPC kernels: once for each iteration, or once for all."""

from typing import Any

import torch
import triton
from torch import Tensor

from robust_attention.ops.kernels.launching import Masks, launch, product_precision, schedule_of
from robust_attention.ops.kernels.schedules import Tiles
from robust_attention.ops.rpc import kernels, resident, threshold_kernels
from robust_attention.ops.rpc.reference import SMALLEST_MAGNITUDE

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
    changes: Tensor,
    normalisers: Tensor,
    signs: Tensor,
) -> None:
    """Fill `out` and the tensors after it. Without `keep`, X takes turns between two buffers."""
    if k.numel() == 0:
        return
    tau = tau.contiguous()
    keys, values = _strided(k), _strided(v)
    schedule = schedule_of("RPC", k, masks)
    w = k.new_empty(k.shape if iterations > 2 else 0, dtype=torch.float32)
    settings = _step_settings(k, schedule.forward, masks)
    inputs = *keys, *values, out, *out.stride()[:3], tau
    if schedule.resident and not masks.dropout:
        # Without `keep` these are empty, and nothing is written to them; but their addresses are added to.
        kept = (one if keep else cleaned for one in (changes, normalisers, signs))
        launch(
            resident.forward, k, *inputs, cleaned, w, *kept, shrunk, masks.arguments()[0], per_head=True,
            iterations=iterations, buffers=len(cleaned), KEEP=keep, CAUSAL=masks.causal, **settings,
        )  # fmt: skip
        return
    launch(kernels.start_forward, k, None, *keys, tau, cleaned[0], signs[0] if keep else None, shrunk, KEEP=keep)
    for t in range(iterations):
        last = t == iterations - 1
        launch(
            kernels.step_forward, k, None, *inputs,
            cleaned[t % len(cleaned)], w, changes[t] if keep else None, normalisers[t] if keep else None,
            cleaned[(t + 1) % len(cleaned)], signs[(t + 1) % iterations] if keep else None, shrunk,
            *masks.arguments(last), t, iterations - 1 - t, KEEP=keep, **masks.settings(last), **settings,
        )  # fmt: skip


def backward(
    grad_out: Tensor,
    v: Tensor,
    cleaned: Tensor,
    changes: Tensor,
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
    iterations = len(changes)
    values = _strided(v)
    schedule = schedule_of("RPC", v, masks)
    grad_l, delta = v.new_empty(2, *v.shape), grad_tau.new_empty(2, *grad_tau.shape)
    gradients = v.new_empty(v.shape), grad_k, grad_v, grad_tau
    settings = _step_settings(v, schedule.backward, masks)
    if schedule.resident and not masks.dropout:
        launch(
            resident.backward, v, *_strided(grad_out), *values, cleaned, normalisers, signs, changes,
            grad_l, delta, *gradients, masks.arguments()[0],
            per_head=True, iterations=iterations, CAUSAL=masks.causal, **settings,
        )  # fmt: skip
        return
    launch(kernels.start_backward, v, None, *_strided(grad_out), *values, changes[-1], grad_l[0], delta[0])
    for done, t in enumerate(reversed(range(iterations))):
        last, own, other = done == 0, done % 2, 1 - done % 2
        launch(
            kernels.step_backward, v, None, *values, cleaned[t], normalisers[t], signs[t], grad_l[own], delta[own],
            changes[t - 1], grad_l[other], delta[other], *gradients, *masks.arguments(last),
            done, t, **masks.settings(last), **settings,
        )  # fmt: skip


def threshold_forward(k: Tensor, factor: float, inverse: bool, masks: Masks, tau: Tensor, slope: Tensor) -> None:
    """Fill `tau` and `slope`."""
    if k.numel():
        launch(
            threshold_kernels.forward, k, *_strided(k), tau, slope, masks.arguments()[0], factor, per_head=True,
            INVERSE=inverse, SMALLEST=SMALLEST_MAGNITUDE, CAUSAL=masks.causal, ROWS=256, num_warps=8,
        )  # fmt: skip


def threshold_backward(grad_tau: Tensor, k: Tensor, slope: Tensor, causal: bool, grad_k: Tensor) -> None:
    """Fill `grad_k`."""
    if k.numel():
        tensors = *_strided(k), grad_tau.contiguous(), slope, grad_k
        launch(threshold_kernels.backward, k, *tensors, CAUSAL=causal, ROWS=64, COLUMNS=512)


def _step_settings(like: Tensor, tiles: Tiles, masks: Masks) -> dict[str, Any]:
    _, _, tokens, width = like.shape
    rest = tokens % tiles.columns
    if masks.causal:
        edge = tiles.columns
    elif rest:
        edge = max(_SMALLEST_TILE, triton.next_power_of_2(rest))
    else:
        edge = 0
    return {"SCALE": width**-0.5, "PRECISION": product_precision(like), "EDGE": edge, **tiles.settings()}


def _strided(x: Tensor) -> tuple[Any, ...]:
    """x and its outer strides. The kernels need adjacent features, and 32-bit offsets within a head."""
    if x.stride(3) != 1 or x.stride(2) * x.shape[2] >= 2**31:
        x = x.contiguous()
    return x, *x.stride()[:3]

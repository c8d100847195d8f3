"""The fused RPC kernels as PyTorch operators, so that autograd and `torch.compile` know them.

τ comes in as a tensor with a value for each row, and gets a gradient. The kernels therefore serve
every threshold rule, and autograd carries τ's gradient back to the keys.
"""

from typing import Any

import torch
from torch import Tensor


def pursue(
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    iterations: int,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The fused twin of `rpc_reference.pursue`."""
    keep = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    seed = torch.randint(2**62, (1,), device=k.device) if dropout > 0 else None
    out, shrunk, *_ = rpc_forward(k, v, tau, iterations, keep, causal, key_padding_mask, dropout, seed)
    return out, shrunk


def _forward_outputs(
    k: Tensor, v: Tensor, tau: Tensor, iterations: int, keep: bool, *masks: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    batch, heads, tokens, width = k.shape
    kept = iterations if keep else 0
    # Token-major, so that the output projection reads it without a copy.
    out = k.new_empty(batch, tokens, heads, width).transpose(1, 2)
    shrunk = k.new_empty(batch, heads, tokens, dtype=torch.float32)
    cleaned = k.new_empty(iterations if keep else min(iterations, 2), *k.shape)
    # L − V. The backward pass subtracts gL·L from nearly equal numbers, which a 16-bit L would ruin.
    changes = k.new_empty(kept, *k.shape)
    # Each row's log₂ Σexp, and in float32 its largest score apart from that.
    normalisers = k.new_empty(kept, batch, heads, 2, tokens, dtype=torch.float32)
    signs = k.new_empty(kept, *k.shape, dtype=torch.int8)
    return out, shrunk, cleaned, changes, normalisers, signs


def _backward_outputs(grad_out: Tensor, v: Tensor, *saved: Any) -> tuple[Tensor, Tensor, Tensor]:
    return v.new_empty(v.shape), v.new_empty(v.shape), v.new_empty(v.shape[:3], dtype=torch.float32)


@torch.library.custom_op("robust_attention::rpc_forward", mutates_args=())
def rpc_forward(
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    iterations: int,
    keep: bool,
    causal: bool,
    padding: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, each row's count of shrunk entries and, if `keep`, what the backward pass needs."""
    from robust_attention.ops.rpc import launch as rpc_launch

    outputs = _forward_outputs(k, v, tau, iterations, keep)
    rpc_launch.forward(k, v, tau, iterations, keep, rpc_launch.Masks(causal, padding, dropout, seed), *outputs)
    return outputs


@torch.library.custom_op("robust_attention::rpc_backward", mutates_args=())
def rpc_backward(
    grad_out: Tensor,
    v: Tensor,
    cleaned: Tensor,
    changes: Tensor,
    normalisers: Tensor,
    signs: Tensor,
    causal: bool,
    padding: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of k (τ held fixed), v and τ."""
    from robust_attention.ops.rpc import launch as rpc_launch

    gradients = _backward_outputs(grad_out, v)
    masks = rpc_launch.Masks(causal, padding, dropout, seed)
    rpc_launch.backward(grad_out, v, cleaned, changes, normalisers, signs, masks, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, v, _, _, _, ctx.causal, padding, ctx.dropout, seed = inputs
    ctx.save_for_backward(v, *output[2:], padding, seed)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * 9
    *saved, padding, seed = ctx.saved_tensors
    return *rpc_backward(grad_out, *saved, ctx.causal, padding, ctx.dropout, seed), *(None,) * 6


rpc_forward.register_fake(_forward_outputs)
rpc_backward.register_fake(_backward_outputs)
rpc_forward.register_autograd(_differentiate, setup_context=_save)

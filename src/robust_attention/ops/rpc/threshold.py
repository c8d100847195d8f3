"""The fused kernels of RPC's threshold τ as PyTorch operators, so that autograd and `torch.compile` know them."""

import math
from typing import Any

import torch
from torch import Tensor

from robust_attention.ops.rpc import reference


def shrinkage_threshold(
    k: Tensor, lam: float, threshold: str, *, causal: bool = False, key_padding_mask: Tensor | None = None
) -> Tensor:
    """The fused twin of `reference.shrinkage_threshold`."""
    if lam == math.inf:
        return reference.shrinkage_threshold(k, lam, threshold)
    inverse = threshold == "released"
    factor = lam * k.shape[1] / 4 if inverse else 4 * lam
    return threshold_forward(k, factor, inverse, causal, key_padding_mask)[0]


def _forward_outputs(k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return k.new_empty(k.shape[:3], dtype=torch.float32), k.new_empty(k.shape[:3], dtype=torch.float32)


def _backward_output(grad_tau: Tensor, k: Tensor, *_: Any) -> Tensor:
    return k.new_empty(k.shape)


@torch.library.custom_op("robust_attention::rpc_threshold_forward", mutates_args=())
def threshold_forward(
    k: Tensor, factor: float, inverse: bool, causal: bool, padding: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's τ, and its derivative with respect to the sum of |K| that it comes from."""
    from robust_attention.ops.rpc import launch as rpc_launch

    outputs = _forward_outputs(k)
    rpc_launch.threshold_forward(k, factor, inverse, rpc_launch.Masks(causal, padding, 0.0, None), *outputs)
    return outputs


@torch.library.custom_op("robust_attention::rpc_threshold_backward", mutates_args=())
def threshold_backward(grad_tau: Tensor, k: Tensor, slope: Tensor, causal: bool) -> Tensor:
    from robust_attention.ops.rpc import launch as rpc_launch

    grad_k = _backward_output(grad_tau, k)
    rpc_launch.threshold_backward(grad_tau, k, slope, causal, grad_k)
    return grad_k


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    k, _, _, ctx.causal, _ = inputs
    ctx.save_for_backward(k, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_tau: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_k = None if grad_tau is None else threshold_backward(grad_tau, *ctx.saved_tensors, ctx.causal)
    return grad_k, None, None, None, None


threshold_forward.register_fake(_forward_outputs)
threshold_backward.register_fake(_backward_output)
threshold_forward.register_autograd(_differentiate, setup_context=_save)

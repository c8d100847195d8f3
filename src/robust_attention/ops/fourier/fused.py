"""The fused Fourier kernels as PyTorch operators, so that autograd and `torch.compile` know them."""

from typing import Any

import torch
from torch import Tensor


def attend(
    q: Tensor, k: Tensor, v: Tensor, eps: float, *, causal: bool, key_padding_mask: Tensor | None, dropout: float
) -> Tensor:
    """The fused twin of `fourier_reference.attend`."""
    seed = torch.randint(2**62, (1,), device=q.device) if dropout > 0 else None
    return fourier_forward(q, k, v, eps, causal, key_padding_mask, dropout, seed)[0].to(v.dtype)


def _forward_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output in float32, which the backward pass needs; and each row's largest score and 1/Σexp."""
    return q.new_empty(q.shape), q.new_empty(*q.shape[:2], 2, q.shape[2])


def _backward_outputs(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.custom_op("robust_attention::fourier_forward", mutates_args=())
def fourier_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float,
    causal: bool,
    padding: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor]:
    from robust_attention.ops.fourier import launch as fourier_launch

    outputs = _forward_outputs(q)
    fourier_launch.forward(q, k, v, eps, fourier_launch.Masks(causal, padding, dropout, seed), *outputs)
    return outputs


@torch.library.custom_op("robust_attention::fourier_backward", mutates_args=())
def fourier_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    normalisers: Tensor,
    causal: bool,
    padding: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    from robust_attention.ops.fourier import launch as fourier_launch

    gradients = _backward_outputs(grad_out, q, k, v)
    masks = fourier_launch.Masks(causal, padding, dropout, seed)
    fourier_launch.backward(grad_out, q, k, v, out, normalisers, masks, *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, _, ctx.causal, padding, ctx.dropout, seed = inputs
    ctx.save_for_backward(q, k, v, *output, padding, seed)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad_out: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    *saved, padding, seed = ctx.saved_tensors
    return *fourier_backward(grad_out, *saved, ctx.causal, padding, ctx.dropout, seed), *(None,) * 5


fourier_forward.register_fake(_forward_outputs)
fourier_backward.register_fake(_backward_outputs)
fourier_forward.register_autograd(_differentiate, setup_context=_save)

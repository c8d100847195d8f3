"""Elliptical Attention (arXiv:2406.13770): softmax attention under a diagonal metric."""

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.ops.arguments import at_least_float32, prepare
from robust_attention.ops.softmax import softmax_attention


def elliptical_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    prev_v: Tensor | None,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale · (q ⊙ m) kᵀ) v, where m is large for the features whose values changed most in this layer.

    Args:
        prev_v: the values of the layer before. No gradient flows through m, to these or to v.
        causal: each query has its own m, from the tokens up to it.
        scale: by default 1/√D.
    """
    q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)
    stretched = (q * estimated_metric(v, prev_v, causal, key_padding_mask, scale)).to(q.dtype)
    return softmax_attention(stretched, k, v, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)


def estimated_metric(
    v: Tensor, prev_v: Tensor | None, causal: bool, key_padding_mask: Tensor | None, scale: float | None
) -> Tensor:
    """m, for each sample and head, and if `causal` for each query. It includes the ratio of `scale` to 1/√D."""
    if prev_v is None:
        raise UserError("Elliptical attention needs the values of the layer before it; use it from layer 1 on.")
    v, prev_v = prepare(key_padding_mask, v=v, prev_v=prev_v)
    change = (at_least_float32(v.detach()) - prev_v.detach()).abs()
    # Sums serve for means, since the count cancels; and padding adds 0.
    change = change.cumsum(2) if causal else change.sum(2, keepdim=True)
    largest = change.amax(3, keepdim=True)
    metric = torch.where(largest > 0, change / largest, 1.0)
    return metric if scale is None else metric * (scale * v.shape[3] ** 0.5)

"""Softmax attention on PyTorch's fused kernels."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q kᵀ / √D) v."""
    # With any other layout PyTorch quietly writes the N×N scores out.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    if key_padding_mask is None:
        return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
    visible = ~key_padding_mask[:, None, None, :]
    if causal:
        visible = visible & torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=k.device).tril()
    # Not all of the library's kernels give zeros for a row with nothing to attend to.
    blind = ~visible.any(-1, keepdim=True)
    return scaled_dot_product_attention(q, k, v, attn_mask=visible | blind, dropout_p=dropout).masked_fill(blind, 0)

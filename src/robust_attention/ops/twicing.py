"""Twicing attention (arXiv:2503.00687): what softmax attention smooths away is smoothed too, and added back."""

from torch import Tensor

from robust_attention.ops.arguments import prepare
from robust_attention.ops.softmax import attention_weights, softmax_attention


def twicing_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """A v + A (v − A v), with A = softmax(q kᵀ/√D). Both products share one dropout mask."""
    q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)
    if dropout:  # Two fused products would draw two masks.
        weights = attention_weights(q, k, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)
        return weights @ (2 * v - weights @ v)
    smoothed = softmax_attention(q, k, v, causal=causal, key_padding_mask=key_padding_mask)
    return softmax_attention(q, k, 2 * v - smoothed, causal=causal, key_padding_mask=key_padding_mask)

"""Softmax attention on PyTorch's fused kernels, and its weights written out."""

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention

from robust_attention.ops import cpu
from robust_attention.ops.arguments import at_least_float32, follow_autocast, prepare


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale · q kᵀ) v. By default `scale` is 1/√D.

    With more keys than queries, `causal` lines the last query up with the last key, so extra keys go in front.
    """
    if _is_faster_written_out(q, k):
        return _written_out(q, k, v, causal, key_padding_mask, dropout, scale)
    # With any other layout PyTorch quietly writes the N×N scores out.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    # PyTorch's `is_causal` lines the first query up with the first key.
    if key_padding_mask is None and (not causal or q.shape[2] == k.shape[2]):
        return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=scale)
    visible = visible_keys(q.shape[2], k, causal, key_padding_mask)
    # Not all of the library's kernels give zeros for a row with nothing to attend to.
    blind = ~visible.any(-1, keepdim=True)
    out = scaled_dot_product_attention(q, k, v, attn_mask=visible | blind, dropout_p=dropout, scale=scale)
    return out.masked_fill(blind, 0)


def _is_faster_written_out(q: Tensor, k: Tensor) -> bool:
    """PyTorch's fused attention on a CPU is slow in bfloat16, where plain products are fast."""
    if not cpu.HAS_BFLOAT16 or q.device.type != "cpu" or max(q.shape[2], k.shape[2]) > cpu.MOST_TOKENS:
        return False
    return follow_autocast(q).dtype == torch.bfloat16


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, key_padding_mask: Tensor | None, dropout: float, scale: float | None
) -> Tensor:
    scores = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.mT
    if causal or key_padding_mask is not None:
        weights = _masked_softmax(scores, visible_keys(q.shape[2], k, causal, key_padding_mask))
    else:
        weights = scores.softmax(-1)
    return drop(weights, dropout) @ v


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale · q kᵀ) as [B, H, N, N], so that `attention_weights(q, k) @ v` is softmax attention.

    Hidden keys get exactly 0, as does a whole row that has nothing to attend to. By default `scale` is 1/√D.
    """
    (q,), (k,) = prepare(None, q=q), prepare(key_padding_mask, k=k)
    is_masked = causal or key_padding_mask is not None
    visible = visible_keys(q.shape[2], k, causal, key_padding_mask) if is_masked else None
    return drop(masked_weights(q, k, visible, scale), dropout).to(q.dtype)


def visible_keys(
    queries: int, k: Tensor, causal: bool, key_padding_mask: Tensor | None, first: int | None = None
) -> Tensor:
    """Which keys each query may see, broadcastable to [B, H, queries, N].

    The queries start at token `first`. By default they are the last tokens.
    """
    visible = torch.ones(1, 1, queries if causal else 1, k.shape[2], dtype=torch.bool, device=k.device)
    if causal:
        visible = visible.tril(k.shape[2] - queries if first is None else first)
    return visible if key_padding_mask is None else visible & ~key_padding_mask[:, None, None, :]


def masked_weights(q: Tensor, k: Tensor, visible: Tensor | None, scale: float | None = None) -> Tensor:
    """The weights in float32 or wider, whatever autocast says."""
    with torch.autocast(q.device.type, enabled=False):
        scores = (at_least_float32(q) * (q.shape[3] ** -0.5 if scale is None else scale)) @ at_least_float32(k).mT
    return scores.softmax(-1) if visible is None else _masked_softmax(scores, visible)


def _masked_softmax(scores: Tensor, visible: Tensor) -> Tensor:
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible

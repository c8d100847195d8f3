"""Softmax attention on PyTorch's fused kernels, and its weights written out."""

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop
from torch.nn.functional import scaled_dot_product_attention

from robust_attention.errors import UserError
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
    bias: Tensor | None = None,
) -> Tensor:
    """softmax(scale · q kᵀ + bias) v. By default `scale` is 1/√D.

    `bias` is broadcast to [B, H, queries, keys], and gets gradients. Where it is −∞, the key is hidden.
    With more keys than queries, `causal` lines the last query up with the last key, so extra keys go in front.
    """
    if _is_faster_written_out(q, k):
        scores = (q * (q.shape[3] ** -0.5 if scale is None else scale)) @ k.mT
        weights = _softmax(scores, _visible_if_masked(q, k, causal, key_padding_mask, bias), bias)
        return drop(weights, dropout) @ v
    # With any other layout PyTorch quietly writes the N×N scores out.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    # PyTorch's `is_causal` lines the first query up with the first key.
    if key_padding_mask is None and bias is None and (not causal or q.shape[2] == k.shape[2]):
        return scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal, scale=scale)
    visible = _visible_if_masked(q, k, causal, key_padding_mask, bias)
    assert visible is not None
    # Not all of the library's kernels give zeros for a row with nothing to attend to.
    blind = ~visible.any(-1, keepdim=True)
    mask = visible | blind
    if bias is not None:
        mask = torch.where(visible, bias, 0).masked_fill(~mask, -torch.inf).to(follow_autocast(q).dtype)
    out = scaled_dot_product_attention(q, k, v, attn_mask=mask, dropout_p=dropout, scale=scale)
    return out.masked_fill(blind, 0)


def _is_faster_written_out(q: Tensor, k: Tensor) -> bool:
    """PyTorch's fused attention on a CPU is slow in bfloat16, where plain products are fast."""
    if not cpu.HAS_BFLOAT16 or q.device.type != "cpu" or max(q.shape[2], k.shape[2]) > cpu.MOST_TOKENS:
        return False
    return follow_autocast(q).dtype == torch.bfloat16


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """softmax(scale · q kᵀ + bias) as [B, H, N, N], so that `attention_weights(q, k) @ v` is softmax attention.

    Hidden keys get exactly 0, as does a whole row that has nothing to attend to. By default `scale` is 1/√D.
    """
    (q,), (k,) = prepare(None, q=q), prepare(key_padding_mask, k=k)
    visible = _visible_if_masked(q, k, causal, key_padding_mask, bias)
    return drop(masked_weights(q, k, visible, scale, bias), dropout).to(q.dtype)


def visible_keys(
    q: Tensor, k: Tensor, *, causal: bool = False, key_padding_mask: Tensor | None = None, first: int | None = None
) -> Tensor:
    """True where a query may see a key. It can be broadcast to [B, H, queries, keys].

    Args:
        first: the token at which the queries start. By default they are the last tokens.
    """
    queries, keys = q.shape[2], k.shape[2]
    visible = torch.ones(1, 1, queries if causal else 1, keys, dtype=torch.bool, device=k.device)
    if causal:
        visible = visible.tril(keys - queries if first is None else first)
    return visible if key_padding_mask is None else visible & ~key_padding_mask[:, None, None, :]


def _visible_if_masked(
    q: Tensor, k: Tensor, causal: bool, key_padding_mask: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    if not causal and key_padding_mask is None and bias is None:
        return None
    visible = visible_keys(q, k, causal=causal, key_padding_mask=key_padding_mask)
    if bias is None:
        return visible
    shape = [*q.shape[:3], k.shape[2]]
    fits = bias.ndim <= 4 and all(own in (1, full) for own, full in zip(bias.shape[::-1], shape[::-1], strict=False))
    if not fits or not bias.is_floating_point():
        raise UserError(
            f"bias is {bias.dtype} {list(bias.shape)}; give floats that can be broadcast to "
            f"[B, H, queries, keys] = {shape}, with -inf to hide a key."
        )
    return visible & (bias != -torch.inf)


def masked_weights(
    q: Tensor, k: Tensor, visible: Tensor | None, scale: float | None = None, bias: Tensor | None = None
) -> Tensor:
    """The weights in float32 or wider, whatever autocast says."""
    with torch.autocast(q.device.type, enabled=False):
        scores = (at_least_float32(q) * (q.shape[3] ** -0.5 if scale is None else scale)) @ at_least_float32(k).mT
    return _softmax(scores, visible, bias)


def _softmax(scores: Tensor, visible: Tensor | None, bias: Tensor | None) -> Tensor:
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if visible is None:
        return scores.softmax(-1)
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible

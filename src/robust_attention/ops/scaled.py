"""Scaled Attention (Teo and Nguyen, arXiv:2406.13762): softmax attention on values that are centred first."""

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.ops.arguments import prepare
from robust_attention.ops.softmax import softmax_attention


def scaled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    matrix: Tensor | None = None,
    alpha: Tensor | float | None = None,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(q kᵀ/√D) (I − S) v.

    Args:
        matrix: S itself, [H, N, N]. A causal one may be larger; the lower triangle of its leading block is used.
        alpha: one number, in place of `matrix`, for S = α · softmax(k kᵀ/√D).
        dropout: on the outer softmax alone.
    """
    q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)
    if matrix is not None and alpha is None:
        centre = apply_matrix(matrix, v, causal, key_padding_mask)
    elif alpha is not None and matrix is None:
        if isinstance(alpha, Tensor) and alpha.numel() != 1:
            raise UserError(f"alpha is {list(alpha.shape)}; give one number.")
        centre = alpha * softmax_attention(k, k, v, causal=causal, key_padding_mask=key_padding_mask)
    else:
        raise UserError("Scaled attention has two forms; give either matrix or alpha.")
    return softmax_attention(
        q, k, (v - centre).to(v.dtype), causal=causal, key_padding_mask=key_padding_mask, dropout=dropout
    )


def apply_matrix(matrix: Tensor, v: Tensor, causal: bool, key_padding_mask: Tensor | None) -> Tensor:
    _, heads, tokens, _ = v.shape
    size = matrix.shape[-1]
    if matrix.shape != (heads, size, size) or size < tokens or (size > tokens and not causal):
        raise UserError(
            f"The matrix of Scaled attention is {list(matrix.shape)}, and the input has {heads} heads of {tokens} "
            f"tokens; give {'at most ' * causal}as many tokens as it has rows, or use the scalar form."
        )
    matrix = matrix.to(v.dtype)
    if causal:
        matrix = matrix[:, :tokens, :tokens].tril()
    if not causal or key_padding_mask is None:
        return torch.einsum("hij,bhjd->bhid", matrix, v)
    # In text, a token's row is its place among the real tokens, so that padding on the left moves nothing.
    real_first = key_padding_mask.to(torch.uint8).argsort(dim=1, stable=True)[:, None, :, None].expand_as(v)
    centre = torch.einsum("hij,bhjd->bhid", matrix, v.gather(2, real_first))
    return torch.zeros_like(centre).scatter(2, real_first, centre)

"""RPC-Attention in plain PyTorch: the definition that the kernels are tested against.

Principal Attention Pursuit is from Teo and Nguyen, arXiv:2406.13762. docs/attention.md derives this
form, in which the dual variable is divided by μ, so that μ matters only through the threshold.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from robust_attention.ops.softmax import softmax_attention

THRESHOLDS = ("released", "pcp")

# All-zero keys would give an infinite threshold. Its derivative, which goes as 1/x², still fits float32 here.
SMALLEST_MAGNITUDE = 1e-12


def shrinkage_threshold(
    k: Tensor, lam: float, threshold: str, *, causal: bool = False, key_padding_mask: Tensor | None = None
) -> Tensor:
    """τ for each row, as [B, H, N], in float32 or wider. A causal row sees only its own prefix."""
    batch, heads, tokens, width = k.shape
    wide = torch.promote_types(k.dtype, torch.float32)
    if lam == math.inf:
        return k.new_full((), math.inf, dtype=wide).expand(batch, heads, tokens)

    row_sums = k.abs().sum(-1, dtype=wide)
    counted = row_sums.new_ones(1, 1, tokens)
    if key_padding_mask is not None:
        row_sums = row_sums.masked_fill(key_padding_mask[:, None], 0)
        counted = counted.masked_fill(key_padding_mask[:, None], 0)
    if causal:
        total, rows = row_sums.cumsum(-1), counted.cumsum(-1)
    else:
        total, rows = row_sums.sum(-1, keepdim=True), counted.sum(-1, keepdim=True)
    magnitude = (total / (rows.clamp_min(1) * width)).clamp_min(SMALLEST_MAGNITUDE)

    tau = lam * heads / (4 * magnitude) if threshold == "released" else 4 * lam * magnitude
    return tau.expand(batch, heads, tokens)


def sweeps(
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    iterations: int,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    q: Tensor | None = None,
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each iteration's low-rank part L, sparse part S, and cleaned keys X. Without `q`, X is also the queries."""
    k, tau = k.to(tau.dtype), tau[..., None]
    low_rank = dual = torch.zeros_like(k)
    for iteration in range(1, iterations + 1):
        residual = k - low_rank + dual
        sparse = residual - residual.clamp(-tau, tau)
        cleaned = (k - sparse - dual).to(v.dtype)
        low_rank = softmax_attention(
            cleaned if q is None else q,
            cleaned,
            v,
            causal=causal,
            key_padding_mask=key_padding_mask,
            dropout=dropout if iteration == iterations else 0.0,
        )
        dual = dual + k - low_rank - sparse
        yield low_rank, sparse, cleaned


def pursue(
    k: Tensor,
    v: Tensor,
    tau: Tensor,
    iterations: int,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    q: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The last low-rank part, and how many entries of each row were shrunk over all iterations."""
    out, shrunk = v, torch.zeros_like(tau)
    for low_rank, sparse, _ in sweeps(
        k, v, tau, iterations, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout, q=q
    ):
        out, shrunk = low_rank, shrunk + (sparse != 0).sum(-1)
    return out, shrunk

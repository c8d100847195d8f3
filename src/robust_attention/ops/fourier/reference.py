"""Fourier attention in plain PyTorch: the definition that the kernels are tested against.

The weights underflow even float32, so they are kept as logarithms. q and k arrive multiplied by r.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout as drop

# How many of the N × N × D differences exist at once. On a CPU, few enough to stay in its cache.
_CHUNK = {"cpu": 2**18}
_CHUNK_ELSEWHERE = 2**26
# Below these, cot z − 1/z cancels badly, and three terms of its series are exact to rounding.
SERIES_BELOW = {torch.float32: 0.25, torch.float64: 0.02}


def attend(
    q: Tensor, k: Tensor, v: Tensor, eps: float, *, causal: bool, key_padding_mask: Tensor | None, dropout: float
) -> Tensor:
    return drop(weights(q, k, eps, causal, key_padding_mask), dropout).to(v.dtype) @ v


def weights(q: Tensor, k: Tensor, eps: float, causal: bool, key_padding_mask: Tensor | None) -> Tensor:
    tokens = q.shape[2]
    hidden = torch.ones(tokens, tokens, dtype=torch.bool, device=q.device).triu(1 if causal else tokens)
    if key_padding_mask is not None:
        hidden = hidden | key_padding_mask[:, None, None]
    scores = log_weights(q, k).masked_fill(hidden, -math.inf)
    # `eps` is the weight of one more key, whose value is 0. A row that sees no other key attends to that one.
    spare = scores.new_full((*scores.shape[:3], 1), math.log(eps) if eps else -math.inf)
    return torch.cat([scores, spare.masked_fill(hidden.all(-1, keepdim=True), 0)], -1).softmax(-1)[..., :-1]


def _chunks(q: Tensor, k: Tensor) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Places among [B·H, N] queries, and their differences from all keys, [heads, queries, N, D]."""
    q, k = q.flatten(0, 1), k.flatten(0, 1)
    heads, tokens, width = q.shape
    rows = max(1, _CHUNK.get(q.device.type, _CHUNK_ELSEWHERE) // max(tokens * width, 1))
    group = max(1, rows // max(tokens, 1))
    for head, row in product(range(0, heads, group), range(0, tokens, rows)):
        place = slice(head, head + group), slice(row, row + rows)
        yield place, q[place][:, :, None] - k[place[0], None]


@torch.library.custom_op("robust_attention::fourier_log_weights", mutates_args=())
def log_weights(q: Tensor, k: Tensor) -> Tensor:
    """4 Σ_d log|sinc(q_d − k_d)|, [B, H, N, N]. At the sinc's zeros, it stops falling at one rounding error."""
    out, limits = _empty_scores(q, k), torch.finfo(q.dtype)
    for place, z in _chunks(q, k):
        z = z.abs_().clamp_min_(limits.tiny)
        out.flatten(0, 1)[place] = 4 * z.sin().div_(z).abs_().clamp_min_(limits.eps).log_().sum(-1)
    return out


@torch.library.custom_op("robust_attention::fourier_log_weights_backward", mutates_args=())
def _log_weights_backward(upstream: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    """The differences are formed again; autograd would keep every one of them several times."""
    grad_q, grad_k = (gradient.zero_() for gradient in _empty_gradients(upstream, q, k))
    upstream = 4 * upstream.flatten(0, 1)
    for place, z in _chunks(q, k):
        terms = _slope(z).mul_(upstream[place][..., None])
        grad_q.flatten(0, 1)[place] = terms.sum(2)
        grad_k.flatten(0, 1)[place[0]] -= terms.sum(1)
    return grad_q, grad_k


def _slope(z: Tensor) -> Tensor:
    """The derivative of log|sinc z|: cot z − 1/z, and 0 where the logarithm has stopped falling."""
    # The masks are floats, and `lerp` chooses, because on a CPU booleans and `where` take several times as long.
    tangent, inverse, limit = z.tan(), z.reciprocal(), SERIES_BELOW[z.dtype] ** 2
    is_falling = (tangent * inverse).abs_().ge_(torch.finfo(z.dtype).eps)
    direct = tangent.reciprocal_().sub_(inverse).mul_(is_falling).nan_to_num_(0, 0, 0)
    square = z.square().clamp_max_(limit)
    series = torch.mul(square, -2 / 945, out=inverse).sub_(1 / 45).mul_(square).sub_(1 / 3).mul_(z)
    return direct.lerp_(series, square.lt_(limit * (1 - 1e-6)))


def _empty_scores(q: Tensor, k: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:3], k.shape[2])


def _empty_gradients(upstream: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


log_weights.register_fake(_empty_scores)
_log_weights_backward.register_fake(_empty_gradients)
log_weights.register_autograd(lambda ctx, grad: _log_weights_backward(grad, *ctx.saved_tensors), setup_context=_save)

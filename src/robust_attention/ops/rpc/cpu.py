"""RPC-Attention on a CPU for short sequences, with a hand-written backward pass. `rpc_reference` is the definition.

All iterations of a few heads run before the next heads start, so that their tensors stay in the cache. With the
reference's dual variable U, an iteration is

    A = K − L + U,   W = clamp(A, −τ, τ) + L,   X = W − 2U,   L = softmax(X Xᵀ / √D) V,   U = W − L.

In bfloat16 only the products' operands have that type. The sums above stay in float32, as in the reference.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from robust_attention.ops import cpu

_ENTRIES_IN_A_GROUP = 300_000
# Smaller weights change no result, and their products would be subnormal, which a CPU computes many times slower.
_SMALLEST_WEIGHT = 1e-20


def applies(k: Tensor, v: Tensor, key_padding_mask: Tensor | None, dropout: float) -> bool:
    """Whether this is the faster way for a call. Without gradients, the reference is."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    # Choosing PyTorch's math backend is how a caller asks for second derivatives, which only the reference then has.
    if not torch.backends.cuda.flash_sdp_enabled():
        return False
    needs_gradients = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    is_plain = (
        v.device.type == "cpu"
        and v.dtype in (torch.float32, torch.bfloat16)
        and key_padding_mask is None
        and not dropout
    )
    return needs_gradients and is_plain and v.numel() > 0 and v.shape[2] <= cpu.MOST_TOKENS


def pursue(k: Tensor, v: Tensor, tau: Tensor, iterations: int, *, causal: bool) -> tuple[Tensor, Tensor]:
    """As `rpc_reference.pursue`."""
    products = v.dtype if cpu.HAS_BFLOAT16 else tau.dtype
    inputs = k.flatten(0, 1).to(tau.dtype), v.flatten(0, 1).to(products), tau.flatten(0, 1)[..., None]
    with torch.autocast("cpu", enabled=False):
        out, shrunk = _Pursuit.apply(*inputs, iterations, causal)
    return out.view(v.shape).to(v.dtype), shrunk.view(tau.shape)


class _Pursuit(torch.autograd.Function):
    """The products have the type of `v`, and all else that of `k`."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, k: Tensor, v: Tensor, tau: Tensor, iterations: int, causal: bool) -> tuple[Tensor, Tensor]:
        _, tokens, width = k.shape
        ctx.heads, ctx.iterations = max(1, _ENTRIES_IN_A_GROUP // (tokens * (tokens + 2 * width))), iterations
        ctx.sums = k.dtype
        mask = v.new_full((tokens, tokens), -torch.inf).triu(1) if causal else None
        out, shrunk = v.new_empty(v.shape), k.new_empty(k.shape[:2])
        kept = [v]
        for start in range(0, len(k), ctx.heads):
            group = slice(start, start + ctx.heads)
            kept += _forward(k[group], v[group], tau[group], out[group], shrunk[group], iterations, mask)
        ctx.save_for_backward(*kept)
        ctx.mark_non_differentiable(shrunk)
        return out, shrunk

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        v, *kept = ctx.saved_tensors
        dk, dv, dtau = (v.new_zeros(shape, dtype=ctx.sums) for shape in (v.shape, v.shape, (*v.shape[:2], 1)))
        each = 3 * ctx.iterations
        for number, start in enumerate(range(0, len(v), ctx.heads)):
            group, saved = slice(start, start + ctx.heads), kept[number * each : (number + 1) * each]
            _backward(upstream[group], v[group], dk[group], dv[group], dtau[group], saved)
        return dk, dv.to(v.dtype), dtau, None, None


def _forward(
    k: Tensor, v: Tensor, tau: Tensor, out: Tensor, shrunk: Tensor, iterations: int, mask: Tensor | None
) -> list[Tensor]:
    """Fills `out` and `shrunk`. Returns each iteration's X, its attention weights, and the sign of what was shrunk."""
    kept: list[Tensor] = []
    scores, lowest = v.new_empty(*k.shape[:2], k.shape[1]), -tau
    a, counts = k, torch.zeros_like(k)
    low_rank = dual = None
    for iteration in range(iterations):
        x = w = torch.maximum(a, lowest).clamp_max_(tau)
        side = (a - w).sign_()
        counts.addcmul_(side, side)
        if low_rank is not None and dual is not None:
            x = torch.sub(w.add_(low_rank), dual, alpha=2)
        x = x.to(v.dtype)
        scores.baddbmm_(x, x.mT, beta=0, alpha=k.shape[2] ** -0.5)
        if mask is not None:
            scores += mask
        weights = torch.threshold_(scores.softmax(-1), _SMALLEST_WEIGHT, 0)
        torch.bmm(weights, v, out=out)
        kept += x, weights, side
        if iteration < iterations - 1:
            low_rank = out.to(k.dtype)
            dual = w - low_rank
            a = (k - low_rank).add_(dual)
    torch.sum(counts, -1, out=shrunk)
    return kept


def _backward(
    grad_low: Tensor, v: Tensor, grad_k: Tensor, grad_v: Tensor, grad_tau: Tensor, kept: list[Tensor]
) -> None:
    """Fills the three gradients, which start as zeros."""
    grad_dual, toward_tau = torch.zeros_like(grad_k), torch.zeros_like(grad_k)
    scale, is_mixed = v.shape[2] ** -0.5, v.dtype != grad_k.dtype
    for start in reversed(range(0, len(kept), 3)):
        x, weights, side = kept[start : start + 3]
        grad_low = grad_low.to(v.dtype)
        grad_scores = torch._softmax_backward_data(torch.bmm(grad_low, v.mT), weights, -1, weights.dtype)
        if is_mixed:
            grad_v += torch.bmm(weights.mT, grad_low)
            unscaled = torch.bmm(grad_scores, x).baddbmm_(grad_scores.mT, x).to(grad_k.dtype)
        else:  # A float32 product costs more than adding a transpose.
            grad_v.baddbmm_(weights.mT, grad_low)
            unscaled = torch.bmm(grad_scores + grad_scores.mT, x)
        grad_w = grad_dual.add_(unscaled, alpha=scale)  # The gradient of X is `scale * unscaled`.
        signed = grad_w * side
        grad_a = torch.addcmul(grad_w, signed, side, value=-1)
        toward_tau += signed
        grad_k += grad_a
        if start:
            grad_dual = torch.sub(grad_a, unscaled, alpha=2 * scale)
            grad_low = grad_w.sub_(grad_a).sub_(grad_dual)
    torch.sum(toward_tau, -1, keepdim=True, out=grad_tau)

"""RPC-Attention's public functions: they check the arguments and pick a backend."""

import math
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from robust_attention import limits
from robust_attention.ops.arguments import prepare
from robust_attention.ops.kernels.backends import BACKENDS, Backend, backend_for_case, choose_backend, takes_kernel
from robust_attention.ops.kernels.calls import case_of
from robust_attention.ops.rpc import cpu, fused, reference
from robust_attention.ops.rpc import threshold as rpc_threshold
from robust_attention.options import Count, ShareBelowOne, require, require_choice

ASYMMETRIC = "the kernel has only the symmetric form"


def rpc_attention(
    k: Tensor,
    v: Tensor,
    *,
    iterations: int = 4,
    lam: float = 4.0,
    threshold: str = "released",
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    q: Tensor | None = None,
) -> Tensor:
    """Robust-PCA iterations in place of softmax attention.

    Args:
        k, v: [B, H, N, D], with any strides.
        iterations: how many attention products are taken.
        lam: scales the shrinkage threshold τ; `inf` switches shrinkage off.
        threshold: "released" (τ = λμ, μ from the model width) or "pcp" (τ = λ/μ, μ from the head width).
        causal: no output depends on a later token, not even through τ.
        key_padding_mask: [B, N], true at padding. A row with nothing to attend to gives zeros.
        dropout: on the attention weights of the last iteration.
        backend: "auto" takes the kernel on CUDA where it applies, and on a CPU a faster backward pass for short
            sequences; "triton" raises where the kernel does not apply; "reference" is always the definition.
        q: queries for the asymmetric form, which has no kernel. Without them, the cleaned keys are the queries.
    """
    return _attend(k, v, iterations, lam, threshold, causal, key_padding_mask, dropout, backend, q)[0]


def rpc_attention_with_shrinkage(
    k: Tensor,
    v: Tensor,
    *,
    iterations: int = 4,
    lam: float = 4.0,
    threshold: str = "released",
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    q: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`rpc_attention`, and the share of key entries that shrinkage acted on, averaged over iterations."""
    out, shrunk = _attend(k, v, iterations, lam, threshold, causal, key_padding_mask, dropout, backend, q)
    share = shrunk / (iterations * k.shape[-1])
    if key_padding_mask is None:
        return out, share.mean()
    real = ~key_padding_mask[:, None]
    return out, (share * real).sum() / (real.sum() * k.shape[1]).clamp_min(1)


def _attend(
    k: Tensor,
    v: Tensor,
    iterations: int,
    lam: float,
    threshold: str,
    causal: bool,
    key_padding_mask: Tensor | None,
    dropout: float,
    backend: str,
    q: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output, and how many entries of each row were shrunk over all iterations."""
    check_rpc_options(iterations, lam, threshold, backend)
    if not torch.compiler.is_compiling():
        require("dropout", dropout, ShareBelowOne)
    if q is not None:
        choose_backend(backend, k.device, k.dtype, ASYMMETRIC)
        q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)
        tau = reference.shrinkage_threshold(k, lam, threshold, causal=causal, key_padding_mask=key_padding_mask)
        return reference.pursue(
            k, v, tau, iterations, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout, q=q
        )
    k, v = prepare(key_padding_mask, k=k, v=v)
    if takes_kernel("RPC", backend, v, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout):
        find_threshold, pursue = rpc_threshold.shrinkage_threshold, fused.pursue
    else:
        find_threshold, pursue = reference.shrinkage_threshold, reference.pursue
    tau = find_threshold(k, lam, threshold, causal=causal, key_padding_mask=key_padding_mask)
    if backend == "auto" and cpu.applies(k, v, key_padding_mask, dropout):
        return cpu.pursue(k, v, tau, iterations, causal=causal)
    return pursue(k, v, tau, iterations, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)


def check_rpc_options(iterations: int, lam: float, threshold: str, backend: str, prefix: str = "") -> None:
    # The compiler may hand numbers over as symbols, which cannot be inspected.
    if not torch.compiler.is_compiling():
        require(f"{prefix}iterations", iterations, Count)
        limits.require_at_most(f"{prefix}iterations", iterations, limits.ITERATIONS, "the published models use 1 to 6")
        require(f"{prefix}lam", lam, Annotated[float, Interval(gt=0, le=math.inf)])
    require_choice(f"{prefix}threshold", threshold, reference.THRESHOLDS)
    require_choice(f"{prefix}backend", backend, BACKENDS)


def rpc_backend(
    requested: str, device: torch.device, dtype: torch.dtype, width: int, tokens: int = 1, causal: bool = False
) -> Backend:
    """The backend that such a call runs on, and why."""
    return backend_for_case(requested, device, case_of("RPC", dtype, width, tokens, causal))

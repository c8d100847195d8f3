"""RPC-Attention's public functions: they check the arguments and pick a back end."""

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.ops import rpc_fused, rpc_reference
from robust_attention.ops.backends import BACKENDS, Backend, choose_backend
from robust_attention.options import require_choice, require_integer, require_number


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
) -> Tensor:
    """Robust-PCA iterations in place of softmax attention. The keys are also the queries.

    Args:
        k, v: [B, H, N, D], with any strides.
        iterations: how many attention products are taken.
        lam: scales the shrinkage threshold τ; `inf` switches shrinkage off.
        threshold: "released" (τ = λμ, μ from the model width) or "pcp" (τ = λ/μ, μ from the head width).
        causal: no output depends on a later token, not even through τ.
        key_padding_mask: [B, N], true at padding. A row with nothing to attend to gives zeros.
        dropout: on the attention weights of the last iteration.
        backend: "auto" takes the kernel on CUDA where it applies; "triton" raises where it does not.
    """
    return rpc_attention_with_shrinkage(
        k,
        v,
        iterations=iterations,
        lam=lam,
        threshold=threshold,
        causal=causal,
        key_padding_mask=key_padding_mask,
        dropout=dropout,
        backend=backend,
    )[0]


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
) -> tuple[Tensor, Tensor]:
    """`rpc_attention`, and the share of key entries that shrinkage acted on, averaged over iterations."""
    check_rpc_options(iterations, lam, threshold, backend)
    if not torch.compiler.is_compiling():
        require_number("dropout", dropout, "[0, 1)")
    k, v = _autocast(k), _autocast(v)
    _check_tensors(k, v, key_padding_mask)

    if key_padding_mask is not None:
        # Whatever lies there, a NaN included, must not reach a product.
        k, v = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (k, v))

    tau = rpc_reference.shrinkage_threshold(k, lam, threshold, causal=causal, key_padding_mask=key_padding_mask)
    fused = rpc_backend(backend, k.device, k.dtype, k.shape[-1]).name == "triton"
    pursue = rpc_fused.pursue if fused else rpc_reference.pursue
    out, shrunk = pursue(k, v, tau, iterations, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)

    share = shrunk / (iterations * k.shape[-1])
    if key_padding_mask is None:
        return out, share.mean()
    real = ~key_padding_mask[:, None]
    return out, (share * real).sum() / (real.sum() * k.shape[1]).clamp_min(1)


def check_rpc_options(iterations: int, lam: float, threshold: str, backend: str, prefix: str = "") -> None:
    # The compiler may hand numbers over as symbols, which cannot be inspected.
    if not torch.compiler.is_compiling():
        require_integer(f"{prefix}iterations", iterations)
        require_number(f"{prefix}lam", lam, "(0, inf]")
    require_choice(f"{prefix}threshold", threshold, rpc_reference.THRESHOLDS)
    require_choice(f"{prefix}backend", backend, BACKENDS)


def rpc_backend(requested: str, device: torch.device, dtype: torch.dtype, width: int) -> Backend:
    """The back end that such a call runs on, and why."""
    too_wide = f"the kernel takes heads up to {rpc_fused.MAX_HEAD_WIDTH} wide"
    return choose_backend(requested, device, dtype, too_wide if width > rpc_fused.MAX_HEAD_WIDTH else None)


def _autocast(x: Tensor) -> Tensor:
    """Both back ends follow autocast as PyTorch's own attention does."""
    device = x.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _check_tensors(k: Tensor, v: Tensor, key_padding_mask: Tensor | None) -> None:
    if k.ndim != 4 or k.shape != v.shape:
        raise UserError(f"k is {list(k.shape)} and v is {list(v.shape)}; give both one shape, [B, H, N, D].")
    if k.dtype != v.dtype or k.device != v.device or not k.is_floating_point():
        raise UserError(
            f"k is {k.dtype} on {k.device} and v is {v.dtype} on {v.device}; "
            "give both one floating-point type and one device."
        )
    if key_padding_mask is not None and (
        key_padding_mask.dtype != torch.bool or key_padding_mask.shape != (k.shape[0], k.shape[2])
    ):
        raise UserError(
            f"key_padding_mask is {key_padding_mask.dtype} {list(key_padding_mask.shape)}; "
            f"give booleans of shape [B, N] = {[k.shape[0], k.shape[2]]}, true at padding."
        )

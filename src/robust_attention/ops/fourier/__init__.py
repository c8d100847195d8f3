"""Fourier attention's public function (FourierFormer, arXiv:2206.00206): it checks arguments and picks a backend."""

import torch
from torch import Tensor

from robust_attention.errors import UserError
from robust_attention.ops.arguments import at_least_float32, prepare
from robust_attention.ops.fourier import fused, reference
from robust_attention.ops.kernels.backends import BACKENDS, takes_kernel
from robust_attention.options import NonNegative, ShareBelowOne, require, require_choice


def fourier_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    r: Tensor | float,
    *,
    causal: bool = False,
    key_padding_mask: Tensor | None = None,
    eps: float = 0.0,
    dropout: float = 0.0,
    backend: str = "auto",
) -> Tensor:
    """Attention with the weights w = Π_d sinc(r_d (q_d − k_d))⁴, each row divided by its sum plus `eps`.

    Args:
        r: one number, or one for each of the D features.
        eps: the authors' 1e-6 switches a head off when its weights are small, as they soon are.
        backend: "auto" takes the kernel on CUDA where it applies; "triton" raises where it does not.
    """
    require_choice("backend", backend, BACKENDS)
    if not torch.compiler.is_compiling():
        require("eps", eps, NonNegative)
        require("dropout", dropout, ShareBelowOne)
    q, k, v = prepare(key_padding_mask, q=q, k=k, v=v)
    if isinstance(r, Tensor) and r.shape not in ((), (1,), (q.shape[3],)):
        raise UserError(f"r is {list(r.shape)}; give one number, or one for each of the {q.shape[3]} features.")

    # r (q − k) = rq − rk, so the backends never see r, and autograd finds its gradient from theirs.
    q, k = at_least_float32(q), at_least_float32(k)
    r = r.to(q.dtype) if isinstance(r, Tensor) else r
    is_fused = takes_kernel("Fourier", backend, v, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)
    attend = fused.attend if is_fused else reference.attend
    return attend(r * q, r * k, v, eps, causal=causal, key_padding_mask=key_padding_mask, dropout=dropout)

"""Launches the Fourier kernels."""

import math
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from robust_attention.ops.fourier import kernels
from robust_attention.ops.fourier.kernels import FEATURES_AT_ONCE
from robust_attention.ops.kernels.launching import Masks, launch, product_precision, schedule_of
from robust_attention.ops.kernels.schedules import Tiles


def forward(q: Tensor, k: Tensor, v: Tensor, eps: float, masks: Masks, out: Tensor, normalisers: Tensor) -> None:
    if q.numel():
        tensors = _by_feature(q), _by_feature(k), v.contiguous(), out, normalisers
        log_eps = math.log2(eps) if eps else None
        launch(
            kernels.forward,
            v,
            *tensors,
            *masks.arguments(),
            LOG_EPS=log_eps,
            **_settings(v, masks, schedule_of("Fourier", v, masks).forward),
        )


def backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    normalisers: Tensor,
    masks: Masks,
    grad_q: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
) -> None:
    """One pass owns queries and the other keys, so there is no atomic addition, and every run gives the same bits."""
    if q.numel():
        delta = (grad_out * out).sum(-1).contiguous()
        shared = _by_feature(q), _by_feature(k), v.contiguous(), grad_out.to(v.dtype).contiguous(), normalisers, delta
        for gradients in ((grad_q, None), (grad_k, grad_v)):
            arguments = *shared, *gradients, *masks.arguments()
            launch(
                kernels.backward,
                v,
                *arguments,
                OWNS_KEYS=gradients[1] is not None,
                **_settings(v, masks, schedule_of("Fourier", v, masks).backward),
            )


def _by_feature(x: Tensor) -> Tensor:
    """[B, H, D, N], for the kernels read one feature of many tokens. An added feature has sinc 0 = 1."""
    return pad(x.mT, (0, 0, 0, -x.shape[3] % FEATURES_AT_ONCE.value)).contiguous()


def _settings(like: Tensor, masks: Masks, tiles: Tiles) -> dict[str, Any]:
    return {**masks.settings(), "PRECISION": product_precision(like), **tiles.settings()}

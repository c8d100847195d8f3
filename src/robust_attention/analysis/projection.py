"""The loss of projecting the queries' features on the axes that the values define, term by term.

φ is the normalised feature, and h the output. The axes are u_d = Σ_j V_jd g_j φ(k_j), and r = Σ_d h_d u_d.
"""

import math

import torch
from torch import Tensor

from robust_attention.analysis.kernel_pca import LN10, Values, logits


def _log_mean(logs: Tensor) -> Tensor:
    return (logs.logsumexp(1) - math.log(logs.shape[1])).flatten()


def projection_terms(q: Tensor, k: Tensor, values: Values, output: Tensor | None = None) -> dict[str, Tensor]:
    """Means over the tokens, [H]; all but `short_sign` and `explained` as log10. The output defaults to softmax's."""
    scores, root = logits(q, k), math.sqrt(k.shape[2])
    log_feature = q.square().sum(2, keepdim=True) / root - 2 * scores.logsumexp(2, keepdim=True)

    # ⟨φ(q), u_d⟩ is softmax attention's output, whatever the layer returns.
    log_weights = scores.log_softmax(2) + values.log_rows.mT
    log_p = log_weights.amax(2, keepdim=True)
    p = (log_weights - log_p).exp() @ values.matrix
    h, log_h = (p, log_p) if output is None else (output, torch.zeros_like(log_p))

    # exp(kᵢ·kⱼ/√D) = δᵢ δⱼ exp(−‖kᵢ − kⱼ‖²/2√D), and the last factor is at most 1.
    log_delta = k.square().sum(2, keepdim=True) / (2 * root)
    axes, log_axes = values.rescaled(log_delta)
    overlaps = axes.mT @ (logits(k, k) - log_delta - log_delta.mT).exp() @ axes
    log_reconstruction = ((h @ overlaps) * h).sum(2, keepdim=True).clamp_min(0).log() + 2 * (log_axes + log_h)
    log_output = h.square().sum(2, keepdim=True).log() + 2 * log_h
    cross = (h * p).sum(2, keepdim=True)
    log_cross = cross.abs().log() + log_h + log_p

    unit = log_feature.maximum(log_reconstruction)
    full = (log_feature - unit).exp() - 2 * cross.sign() * (log_cross - unit).exp() + (log_reconstruction - unit).exp()
    log_short = log_feature.maximum(log_output).amax(1, keepdim=True)
    short = (log_feature - log_short).exp() - (log_output - log_short).exp()
    logs = {
        "feature_norm": _log_mean(log_feature),
        "output_norm": _log_mean(log_output),
        "reconstruction_norm": _log_mean(log_reconstruction),
        "short": (short.mean(1).abs().log() + log_short[:, 0]).flatten(),
        "short_absolute": (short.abs().mean(1).log() + log_short[:, 0]).flatten(),
        "full": _log_mean(full.clamp_min(torch.finfo(full.dtype).eps).log() + unit),
    }
    # cos² between φ(q) and r: the share that the reconstruction would explain at its best length.
    explained = (2 * log_cross - log_feature - log_reconstruction).exp().where(cross != 0, 0).mean(1).flatten()
    return {f"log10_{name}": value / LN10 for name, value in logs.items()} | {
        "short_sign": short.mean(1).sign().flatten(),
        "explained": explained,
    }

"""Robust kernel-density attention (Han et al., arXiv:2210.05794), from the paper's formulas.

Attention is a ratio of two density estimates, of the keys with their values and of the keys alone. Each point's
share in an estimate falls with its distance from that estimate, in the kernel's feature space.
"""

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import softmax_attention
from robust_attention.ops.arguments import at_least_float32, prepare, unit_length
from robust_attention.ops.softmax import masked_weights, visible_keys
from robust_attention.options import Positive, require, require_choice

_SMALLEST_HAMPEL = 0.01  # The paper has 0, which can leave no point at all.
_EXTRA_FEATURES = 8  # The fused kernels want a multiple of 8.


@register("rkde")
class RKDE(Variant):
    works_with_cache = True

    def __init__(self, site: Site, loss: str = "huber", a: float = 0.2) -> None:
        super().__init__(site)
        self.loss = require_choice("attention.loss", loss, ("huber", "hampel"))
        self.a = require("attention.a", a, Positive)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        q, k, v = prepare(context.key_padding_mask, q=q, k=k, v=v)
        if self.site.causal:  # Each query has shares of its own, which no fused kernel takes.
            return dropout(self.attention_map(q, k, v, context), context.dropout) @ v
        k, width = unit_length(k), v.shape[3]
        marginal, joint = (shares.mT for shares in self._shares_of(k, v, context))
        # One more feature adds log ω to each key's scores.
        scaled_v = pad((v * (joint / marginal)).to(v.dtype), (0, _EXTRA_FEATURES))
        k = torch.cat([k, pad(marginal.log() * width**0.5, (0, _EXTRA_FEATURES - 1)).to(k.dtype)], 3)
        q = pad(q, (0, _EXTRA_FEATURES), value=1)
        return softmax_attention(q, k, scaled_v, scale=width**-0.5, **self.masks(context))[..., :width]

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        k = unit_length(k)
        marginal, joint = self._shares_of(k, v, context)
        kernel = masked_weights(
            q, k, visible_keys(q, k, causal=self.site.causal, key_padding_mask=context.key_padding_mask)
        )
        return (kernel * joint / (kernel * marginal).sum(-1, keepdim=True).clamp_min(1e-12)).to(v.dtype)

    def _shares_of(self, k: Tensor, v: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        visible = visible_keys(k, k, causal=self.site.causal, key_padding_mask=context.key_padding_mask)
        with torch.autocast(k.device.type, enabled=False):
            k, v = at_least_float32(k), at_least_float32(v)
            return self._shares(k, visible), self._shares(torch.cat([k, v], 3), visible)

    def _shares(self, points: Tensor, visible: Tensor) -> Tensor:
        """ω after one step from uniform shares, scaled to a mean of 1. [B, H, 1, N], or a row for each causal query."""
        c, halves = self.site.head_dim**-0.5, points.square().sum(-1, keepdim=True) / 2
        gram = (c * (points @ points.mT - halves - halves.mT)).exp()
        count = visible.sum(-1, keepdim=True).clamp_min(1)

        def mean(x: Tensor) -> Tensor:
            return (x * visible).sum(-1, keepdim=True) / count

        if self.site.causal:
            density = (gram * visible[:, :, -1:].mT).cumsum(2) / count
        else:
            density = visible.to(gram.dtype) @ gram / count
        distance = (1 - 2 * density + mean(density)).clamp_min(self.a**2).sqrt()  # Below a, ψ is 1 anyway.
        if self.loss == "huber":
            psi = self.a / distance
        else:
            psi = ((3 * self.a - distance).clamp_max(self.a) / distance).clamp_min(_SMALLEST_HAMPEL)
        return psi / torch.where(visible.any(-1, keepdim=True), mean(psi), 1)

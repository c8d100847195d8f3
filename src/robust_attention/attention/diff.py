"""Differential attention (arXiv:2410.05258): (1 − λ₀) RMSNorm((A₁ − λA₂) V), from the two halves of q and k."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.errors import UserError
from robust_attention.ops import attention_weights, softmax_attention


@register("diff")
class Differential(Variant):
    works_with_cache = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if site.head_dim % 2:
            raise UserError(f"diff splits each head in two, and they are {site.head_dim} wide; change model.heads.")
        self.half_width = site.head_dim // 2
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * site.layer)
        self.lambda_q1, self.lambda_k1, self.lambda_q2, self.lambda_k2 = (
            nn.Parameter(0.1 * torch.randn(self.half_width)) for _ in range(4)
        )
        self.sub_norm = nn.RMSNorm(site.head_dim, eps=1e-5)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        options, lam = self.masks(context) | {"scale": self.half_width**-0.5}, self._lambda()
        first, second = (softmax_attention(half, k, v, **options).to(lam.dtype) for half in self._halves(q))
        output = (1 - self.lambda_init) * self.sub_norm(first - lam * second)
        return Attended(output.to(v.dtype), {"lambda": lam})

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """A₁ − λA₂, before the norm."""
        options = self.masks(context) | {"scale": self.half_width**-0.5}
        first, second = (attention_weights(half, k, **options) for half in self._halves(q))
        return first - self._lambda() * second

    def _lambda(self) -> Tensor:
        first, second = (self.lambda_q1 * self.lambda_k1).sum(), (self.lambda_q2 * self.lambda_k2).sum()
        return first.exp() - second.exp() + self.lambda_init

    def _halves(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Each with zeros in place of the other, because the fused kernels want q, k and v equally wide."""
        first, second = q.chunk(2, 3)
        return pad(first, (0, self.half_width)), pad(second, (self.half_width, 0))

"""Fourier attention (FourierFormer, arXiv:2206.00206)."""

import torch
from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import fourier_attention
from robust_attention.ops.arguments import at_least_float32
from robust_attention.ops.fourier import reference as fourier_reference
from robust_attention.ops.kernels.backends import BACKENDS, backend_for_case
from robust_attention.ops.kernels.calls import case_of
from robust_attention.options import NonNegative, Positive, require, require_choice


@register("fourier")
class Fourier(Variant):
    works_with_cache = True

    def __init__(
        self, site: Site, r: float = 1.0, per_feature: bool = False, eps: float = 0.0, backend: str = "auto"
    ) -> None:
        super().__init__(site)
        count = site.head_dim if require("attention.per_feature", per_feature, bool) else 1
        self.r = nn.Parameter(torch.full((count,), require("attention.r", r, Positive)))
        self.eps = require("attention.eps", eps, NonNegative)
        self.backend = require_choice("attention.backend", backend, BACKENDS)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output = fourier_attention(q, k, v, self.r, eps=self.eps, backend=self.backend, **self.masks(context))
        return Attended(output, {"r": self.r.mean()})

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        q, k = self.r * at_least_float32(q), self.r * at_least_float32(k)
        return fourier_reference.weights(q, k, self.eps, self.site.causal, context.key_padding_mask).to(v.dtype)

    def describe(self, device: torch.device, dtype: torch.dtype) -> str:
        case = case_of("Fourier", dtype, self.site.head_dim, self.site.tokens, self.site.causal)
        backend = backend_for_case(self.backend, device, case)
        return f"Fourier backend: {backend.name} ({backend.reason})"

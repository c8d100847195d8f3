"""Scaled Attention (Teo and Nguyen, arXiv:2406.13762). Both forms start as softmax attention."""

import torch
from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.core.validation import require_choice
from robust_attention.ops import scaled_attention


@register("scaled")
class Scaled(Variant):
    position_bound = ("matrix",)

    def __init__(self, site: Site, form: str = "scalar") -> None:
        super().__init__(site)
        scalar = require_choice("attention.form", form, ("scalar", "matrix")) == "scalar"
        self.alpha = nn.Parameter(torch.zeros(1)) if scalar else None
        self.matrix = None if scalar else nn.Parameter(torch.zeros(site.heads, site.tokens, site.tokens))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output = scaled_attention(q, k, v, matrix=self.matrix, alpha=self.alpha, **self.masks(context))
        return Attended(output, None if self.alpha is None else {"alpha": self.alpha[0]})

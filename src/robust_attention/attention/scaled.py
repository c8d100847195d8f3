"""Scaled Attention (Teo and Nguyen, arXiv:2406.13762). Both forms start as softmax attention."""

import torch
from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, scaled_attention
from robust_attention.ops.scaled import apply_matrix
from robust_attention.options import require_choice


@register("scaled")
class Scaled(Variant):
    works_with_cache = True
    position_bound = ("matrix",)

    def __init__(self, site: Site, form: str = "scalar") -> None:
        super().__init__(site)
        scalar = require_choice("attention.form", form, ("scalar", "matrix")) == "scalar"
        self.alpha = nn.Parameter(torch.zeros(1)) if scalar else None
        self.matrix = None if scalar else nn.Parameter(torch.zeros(site.heads, site.tokens, site.tokens))

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Attended:
        output = scaled_attention(q, k, v, matrix=self.matrix, alpha=self.alpha, **self.masks(context))
        return Attended(output, None if self.alpha is None else {"alpha": self.alpha[0]})

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """softmax(q kᵀ/√D) (I − S), which has negative entries."""
        weights, padding = attention_weights(q, k, **self.masks(context)), context.key_padding_mask
        if self.alpha is not None:
            return weights - self.alpha * weights @ attention_weights(k, k, **self.masks(context))
        assert self.matrix is not None
        identity = torch.eye(v.shape[2], dtype=v.dtype, device=v.device).expand_as(weights)
        if padding is not None:
            identity = identity * ~padding[:, None, :, None]
        return weights - weights @ apply_matrix(self.matrix, identity, self.site.causal, padding)

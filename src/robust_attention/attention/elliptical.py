"""Elliptical Attention (arXiv:2406.13770), without its language model's view of the future."""

import torch
from torch import Tensor

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, elliptical_attention, softmax_attention
from robust_attention.ops.elliptical import estimated_metric
from robust_attention.options import Positive, require, require_choice


@register("elliptical")
class Elliptical(Variant):
    works_with_cache = True
    first_layer = 1
    detached_inputs = ("v", "previous_values")
    added_options = ("metric",)

    def __init__(self, site: Site, scale: float | None = None, metric: str = "estimated") -> None:
        super().__init__(site)
        self.scale = None if scale is None else require("attention.scale", scale, Positive)
        self.is_random = require_choice("attention.metric", metric, ("estimated", "random")) == "random"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if self.is_random:
            metric = torch.rand(*q.shape[:2], 1, q.shape[3], dtype=q.dtype, device=q.device)
            return softmax_attention(q * metric, k, v, scale=self.scale, **self.masks(context))
        return elliptical_attention(q, k, v, context.previous_values, scale=self.scale, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor | None:
        if self.is_random:  # Another draw would not be the one that the output has.
            return None
        metric = estimated_metric(v, context.previous_values, self.site.causal, context.key_padding_mask, self.scale)
        return attention_weights((q * metric).to(q.dtype), k, **self.masks(context))

"""Softmax attention (Vaswani et al., arXiv:1706.03762)."""

import math
from typing import Annotated

from annotated_types import Interval
from torch import Tensor

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import require


@register("softmax")
class Softmax(Variant):
    works_with_cache = True
    added_options = ("temperature",)

    def __init__(self, site: Site, temperature: float = 1.0) -> None:
        super().__init__(site)
        self._temperature = require("attention.temperature", temperature, Annotated[float, Interval(gt=0, le=math.inf)])

    def scaled(self, q: Tensor) -> Tensor:
        """Dividing the queries divides the logits. An infinite temperature gives every key the same weight."""
        return q if self._temperature == 1 else q / self._temperature

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return softmax_attention(self.scaled(q), k, v, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return attention_weights(self.scaled(q), k, **self.masks(context))

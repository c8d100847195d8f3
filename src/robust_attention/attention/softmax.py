"""Softmax attention (Vaswani et al., arXiv:1706.03762)."""

from torch import Tensor

from robust_attention.attention.interface import Context, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention


@register("softmax")
class Softmax(Variant):
    works_with_cache = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return softmax_attention(q, k, v, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return attention_weights(q, k, **self.masks(context))

"""Twicing attention (arXiv:2503.00687)."""

from torch import Tensor

from robust_attention.attention.interface import Context, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, twicing_attention


@register("twicing")
class Twicing(Variant):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return twicing_attention(q, k, v, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        weights = attention_weights(q, k, **self.masks(context))
        return 2 * weights - weights @ weights

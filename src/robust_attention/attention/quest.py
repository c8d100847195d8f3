"""QUEST (arXiv:2604.00199): keys of unit length, so that no token wins attention by its size."""

from torch import Tensor

from robust_attention.attention.interface import Context, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.ops.arguments import unit_length


@register("quest")
class Quest(Variant):
    works_with_cache = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return softmax_attention(q, unit_length(k), v, scale=1.0, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return attention_weights(q, unit_length(k), scale=1.0, **self.masks(context))

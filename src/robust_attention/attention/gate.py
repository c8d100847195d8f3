"""Gated attention (arXiv:2505.06708): AV ⊙ sigmoid(XW), where X is the layer's input."""

from torch import Tensor, nn

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import require


@register("gate")
class Gate(Variant):
    works_with_cache = True

    def __init__(self, site: Site, per_head: bool = False, start_as_softmax: bool = False) -> None:
        super().__init__(site)
        width = site.heads * site.head_dim
        self.gate = nn.Linear(width, site.heads if require("attention.per_head", per_head, bool) else width)
        self.is_doubled = require("attention.start_as_softmax", start_as_softmax, bool)
        if self.is_doubled:  # 2 · sigmoid(0) is 1.
            nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        gate = self.gate(context.layer_input).sigmoid().unflatten(2, (self.site.heads, -1)).transpose(1, 2)
        return softmax_attention(q, k, v, **self.masks(context)) * (2 * gate if self.is_doubled else gate)

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """A, before the gate."""
        return attention_weights(q, k, **self.masks(context))

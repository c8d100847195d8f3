"""The host layer: the projections around a variant, under timm's parameter names."""

from typing import Any

from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Carry, Site, call_variant
from robust_attention.attention.plan import AttentionPlan


class AttentionLayer(nn.Module):
    """`qkv` holds q, k and v in that order, or only k and v where q is tied to k."""

    def __init__(self, site: Site, plan: AttentionPlan, *, bias: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        self.site = site
        self.dropout = dropout
        self.variant = plan.build(site)
        self._is_other = site.layer not in plan.layers
        self.share_qk = plan.share_qk or not self.variant.uses_queries
        width = site.heads * site.head_dim
        self.qkv = nn.Linear(width, (2 if self.share_qk else 3) * width, bias=bias)
        self.proj = nn.Linear(width, width, bias=bias)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, previous_values: Carry | Tensor | None = None
    ) -> tuple[Attended, Any]:
        """The projected output [B, N, C], and what to give the next layer as its `previous_values`.

        Start with `Carry()`, which every variant can work with. From None, only the values are handed on.
        """
        projected = self.qkv(x).unflatten(-1, (-1, self.site.heads, self.site.head_dim))
        parts = projected.permute(2, 0, 3, 1, 4).unbind(0)
        result, carry = call_variant(
            self.variant,
            self._is_other,
            (parts[0], parts[-2], parts[-1]),
            previous_values if isinstance(previous_values, Carry) else Carry(previous_values),
            key_padding_mask=key_padding_mask,
            dropout=self.dropout if self.training else 0.0,
            layer_input=x,
        )
        output = self.proj(result.output.transpose(1, 2).flatten(2))
        attended = Attended(output, result.statistics, result.auxiliary_loss)
        return attended, carry if isinstance(previous_values, Carry) else carry.previous_values

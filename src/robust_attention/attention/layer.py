"""The host layer: the projections around a variant, under timm's parameter names."""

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
        self, x: Tensor, key_padding_mask: Tensor | None = None, carry: Carry | None = None
    ) -> tuple[Attended, Carry]:
        """The projected output [B, N, C], and the `carry` to give the next layer."""
        projected = self.qkv(x).unflatten(-1, (-1, self.site.heads, self.site.head_dim))
        parts = projected.permute(2, 0, 3, 1, 4).unbind(0)
        result, carry = call_variant(
            self.variant,
            self._is_other,
            (parts[0], parts[-2], parts[-1]),
            Carry() if carry is None else carry,
            key_padding_mask=key_padding_mask,
            dropout=self.dropout if self.training else 0.0,
            layer_input=x,
        )
        output = self.proj(result.output.transpose(1, 2).flatten(2))
        return Attended(output, result.statistics, result.auxiliary_loss), carry

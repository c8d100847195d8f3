"""The host layer: the projections around a variant, under timm's parameter names."""

from torch import Tensor, nn

from robust_attention.attention.interface import Attended, Context, Site
from robust_attention.attention.plan import AttentionPlan


class AttentionLayer(nn.Module):
    """`qkv` holds q, k and v in that order, or only k and v where q is tied to k."""

    def __init__(self, site: Site, plan: AttentionPlan, *, bias: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        self.site = site
        self.dropout = dropout
        self.variant = plan.build(site)
        self.share_qk = plan.share_qk or not self.variant.uses_queries
        width = site.heads * site.head_dim
        self.qkv = nn.Linear(width, (2 if self.share_qk else 3) * width, bias=bias)
        self.proj = nn.Linear(width, width, bias=bias)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, previous_values: Tensor | None = None
    ) -> tuple[Attended, Tensor]:
        """The projected output [B, N, C], and this layer's values [B, H, N, D] for the next layer.

        Values kept on the module instead would go stale under activation checkpointing.
        """
        projected = self.qkv(x).unflatten(-1, (-1, self.site.heads, self.site.head_dim))
        parts = projected.permute(2, 0, 3, 1, 4).unbind(0)
        q, k, v = parts[0], parts[-2], parts[-1]
        context = Context(key_padding_mask, self.dropout if self.training else 0.0, previous_values)
        result = self.variant(q, k, v, context)
        if isinstance(result, Tensor):
            result = Attended(result)
        output = self.proj(result.output.transpose(1, 2).flatten(2))
        return Attended(output, result.statistics, result.auxiliary_loss), v

"""QK-norm (arXiv:2302.05442): softmax attention after a LayerNorm of each head's queries and keys."""

from torch import Tensor, nn

from robust_attention.attention.interface import Context, Site, Variant
from robust_attention.attention.registry import register
from robust_attention.ops import attention_weights, softmax_attention
from robust_attention.options import require_choice


@register("qk_norm")
class QKNorm(Variant):
    works_with_cache = True

    def __init__(self, site: Site, norm: str = "layer") -> None:
        super().__init__(site)
        kind = nn.LayerNorm if require_choice("attention.norm", norm, ("layer", "rms")) == "layer" else nn.RMSNorm
        self.q_norm, self.k_norm = kind(site.head_dim, eps=1e-6), kind(site.head_dim, eps=1e-6)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return softmax_attention(*self._normalised(q, k), v, **self.masks(context))

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return attention_weights(*self._normalised(q, k), **self.masks(context))

    def _normalised(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        dtype = self.q_norm.weight.dtype
        return self.q_norm(q.to(dtype)).to(q.dtype), self.k_norm(k.to(dtype)).to(k.dtype)

"""No attention at all: each token keeps its own value. A control for RPC, with its layers and its tied keys."""

import torch
from torch import Tensor

from robust_attention.attention.interface import Context, Variant
from robust_attention.attention.registry import register


@register("identity")
class IdentityAttention(Variant):
    works_with_cache = True
    default_layers = (0,)
    default_share_qk = True
    uses_queries = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return v + 0 * k  # DistributedDataParallel refuses a projection that gets no gradient.

    def attention_map(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        return torch.diag_embed(torch.ones_like(v[..., 0]))

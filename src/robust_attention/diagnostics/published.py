"""The baselines in the RPC authors' style: written-out attention, eager, and a wait for the device in every step."""

from collections.abc import Callable
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer as TimmViT
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from robust_attention.models import VisionTransformer

Attend = Callable[[Tensor, Tensor, bool], Tensor]

ITERATIONS, LAMBDA = 4, 4.0


def written_out(x: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = x @ x.mT * x.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def library(x: Tensor, v: Tensor, causal: bool) -> Tensor:
    return scaled_dot_product_attention(x, x, v, is_causal=causal)


def pursuit(k: Tensor, v: Tensor, causal: bool, attend: Attend) -> Tensor:
    """The loop with its μ, S and Y. A causal row takes μ from its prefix, as ours does."""
    _, heads, tokens, width = k.shape
    if causal:
        norm = k.abs().sum(3, keepdim=True, dtype=torch.float32).cumsum(2)
        mu = torch.arange(1, tokens + 1, device=k.device)[:, None] * heads * width / (4 * norm)
    else:
        mu = tokens * heads * width / (4 * k.abs().sum((2, 3), keepdim=True, dtype=torch.float32))
    low_rank = multiplier = torch.zeros_like(k)
    for _ in range(ITERATIONS):
        residual = k - low_rank + multiplier / mu
        sparse = residual.sign() * (residual.abs() - LAMBDA * mu).relu()
        low_rank = attend((k - sparse - multiplier / mu).to(v.dtype), v, causal)
        multiplier = multiplier + mu * (k - low_rank - sparse)
    return low_rank


class _SymmetricAttention(nn.Module):
    def __init__(self, width: int, heads: int, robust: bool) -> None:
        super().__init__()
        self.heads, self.robust = heads, robust
        self.qkv, self.proj = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        k, v = self.qkv(x).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        out = pursuit(k, v, False, written_out) if self.robust else written_out(k, v, False)
        return self.proj(out.transpose(1, 2).flatten(2))


def timm_twin(ours: VisionTransformer) -> nn.Module:
    """timm's ViT with those weights: as timm has it for softmax, and in the published style for RPC."""
    shape = ours.shape
    twin: Any = TimmViT(
        shape.image_size,
        shape.patch_size,
        num_classes=len(ours.state_dict()["head.bias"]),
        embed_dim=shape.width,
        depth=shape.depth,
        num_heads=shape.heads,
        drop_path_rate=shape.drop_path,
    )
    for layer, block in enumerate(twin.blocks if ours.plan.name == "rpc" else ()):
        block.attn = _SymmetricAttention(shape.width, shape.heads, robust=layer == 0)
    twin.load_state_dict(ours.state_dict())
    return twin.to(ours.pos_embed.device)

"""The transformer block, and the loop that hands values, states and statistics from block to block."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robust_attention.attention import Attended, AttentionLayer, Carry, Variant

NORM_EPS = 1e-6


class Extras(NamedTuple):
    """The variants' statistics, as `layer<i>/<name>`, and the sum of their auxiliary losses."""

    statistics: dict[str, Tensor]
    auxiliary_loss: Tensor | None


class Block(nn.Module):
    """timm's block, pre-norm by default, which also passes on what attention returns beside its output."""

    def __init__(
        self,
        attention: AttentionLayer,
        mlp_ratio: float,
        dropout: float,
        drop_path: float = 0.0,
        *,
        post_norm: bool = False,
        activation: type[nn.Module] = nn.GELU,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        width = attention.proj.out_features
        self.post_norm = post_norm
        self.recompute = False  # activation checkpointing
        self.norm1 = nn.LayerNorm(width, eps=norm_eps)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width, eps=norm_eps)
        self.mlp = Mlp(width, int(width * mlp_ratio), act_layer=activation, drop=dropout)
        self.drop = nn.Dropout(dropout)
        self.drop_path = DropPath(drop_path)

    def forward(
        self, x: Tensor, key_padding_mask: Tensor | None = None, carry: Carry | None = None
    ) -> tuple[Attended, Any]:
        attended, carry = self.attn(x if self.post_norm else self.norm1(x), key_padding_mask, carry)
        x = x + self.drop_path(self.drop(attended.output))
        if self.post_norm:
            x = self.norm1(x)
            x = self.norm2(x + self.drop_path(self.mlp(x)))
        else:
            x = x + self.drop_path(self.mlp(self.norm2(x)))
        return Attended(x, attended.statistics, attended.auxiliary_loss), carry


def host_modules(module: nn.Module) -> Iterator[nn.Module]:
    """All but the variants, whose parameters keep the start that their authors chose."""
    if not isinstance(module, Variant):
        yield module
        for child in module.children():
            yield from host_modules(child)


def run_blocks(blocks: Iterable[nn.Module], x: Tensor, key_padding_mask: Tensor | None = None) -> tuple[Tensor, Extras]:
    carry, auxiliary_loss = Carry(), None
    statistics = {}
    for index, block in enumerate(blocks):
        recompute = getattr(block, "recompute", False) and torch.is_grad_enabled()
        run: Any = partial(checkpoint, block, use_reentrant=False) if recompute else block
        (x, named, loss), carry = run(x, key_padding_mask, carry)
        for name, value in (named or {}).items():
            statistics[f"layer{index}/{name}"] = value.detach().clone()  # It may be a parameter itself.
        if loss is not None:
            auxiliary_loss = loss if auxiliary_loss is None else auxiliary_loss + loss
    return x, Extras(statistics, auxiliary_loss)


def set_activation_checkpointing(model: nn.Module, enabled: bool = True) -> None:
    """Each block's activations are then computed again in the backward pass, and not kept."""
    for module in model.modules():
        if isinstance(module, Block):
            module.recompute = enabled


def describe_attention(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[str]:
    """What the model's variants have to say about running there, each line once."""
    lines = (module.describe(device, dtype) for module in model.modules() if isinstance(module, Variant))
    return [line for line in dict.fromkeys(lines) if line]

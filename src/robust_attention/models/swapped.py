"""The modules that `swap_attention` puts into a timm ViT. They hold timm's own layers, under their old names."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robust_attention.attention import Attended, Context, Variant
from robust_attention.errors import UserError


class _LostValues:
    """Stands for the previous values where timm calls a block by itself. A variant that touches them is told."""

    def __getattr__(self, name: str) -> NoReturn:
        self.__torch_function__()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "This variant needs the values of the layer before, which are lost where blocks are called one by one, "
            "as forward_intermediates does; call the model or forward_features, and hook the blocks."
        )


def _without_queries(projection: nn.Linear) -> nn.Linear:
    third = projection.out_features // 3
    narrow = nn.Linear(projection.in_features, 2 * third, bias=projection.bias is not None, device="meta")
    for name, weight in projection.named_parameters():
        setattr(narrow, name, nn.Parameter(weight.detach()[third:].clone(), weight.requires_grad))
    return narrow.train(projection.training)


class SwappedAttention(nn.Module):
    def __init__(self, host: Any, variant: Variant, share_qk: bool) -> None:
        super().__init__()
        self.training, self.share_qk = host.training, share_qk
        self.num_heads, self.head_dim = host.num_heads, host.head_dim
        self.qkv = _without_queries(host.qkv) if share_qk else host.qkv
        self.q_norm, self.k_norm = None if share_qk else host.q_norm, host.k_norm
        self.attn_drop, self.norm, self.gate = host.attn_drop, host.norm, getattr(host, "gate", None)
        self.proj, self.proj_drop = host.proj, host.proj_drop
        self.variant = variant

    def forward(self, x: Tensor, previous_values: Any) -> tuple[Tensor, Tensor]:
        parts = self.qkv(x).unflatten(-1, (-1, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4).unbind(0)
        k, v = self.k_norm(parts[-2]), parts[-1]
        q = k if self.q_norm is None else self.q_norm(parts[0])
        result = self.variant(q, k, v, Context(None, self.attn_drop.p if self.training else 0.0, previous_values))
        if isinstance(result, Attended):
            if result.auxiliary_loss is not None and self.training:
                raise UserError(
                    "A timm model cannot return this variant's auxiliary loss; use train.py init_from=timm/<name>."
                )
            result = result.output
        output = self.norm(result.transpose(1, 2).flatten(2))
        if self.gate is not None:
            output = output * self.gate(x).sigmoid()
        return self.proj_drop(self.proj(output)), v


class SwappedBlock(nn.Module):
    def __init__(self, host: Any, attention: SwappedAttention) -> None:
        super().__init__()
        self.training, self.recompute = host.training, False
        self.norm1, self.attn, self.ls1, self.drop_path1 = host.norm1, attention, host.ls1, host.drop_path1
        self.norm2, self.mlp, self.ls2, self.drop_path2 = host.norm2, host.mlp, host.ls2, host.drop_path2

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, values: list[Any] | None = None
    ) -> Tensor:
        """Returns one tensor, as timm's block does. `values` holds the previous values, and is given this layer's."""
        if attn_mask is not None or is_causal:
            raise UserError("A model with swapped attention takes neither attn_mask nor is_causal; leave them out.")
        values = values or [None]
        lost = values[0] is None and self.attn.variant.site.layer > 0
        previous = _LostValues() if lost else values[0]
        if self.recompute and torch.is_grad_enabled():
            x, values[0] = checkpoint(lambda inputs: self._step(inputs, previous), x, use_reentrant=False)
        else:
            x, values[0] = self._step(x, previous)
        return x

    def _step(self, x: Tensor, previous_values: Any) -> tuple[Tensor, Tensor]:
        attended, values = self.attn(self.norm1(x), previous_values)
        x = x + self.drop_path1(self.ls1(attended))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x)))), values


class SwappedBlocks(nn.Sequential):
    def set_checkpointing(self, enable: bool = True) -> None:
        for block in self.modules():
            if isinstance(block, SwappedBlock):
                block.recompute = enable

    def forward(self, x: Tensor) -> Tensor:
        values = [None]
        for block in self:
            x = block(x, values=values)
        return x

"""Puts a variant into one timm ViT, with the model's own layers under their old names. timm itself is not patched."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from robust_attention.attention import AttentionPlan, Carry, Site, Variant
from robust_attention.attention.interface import call_variant
from robust_attention.errors import UserError
from robust_attention.models.transfer import Transfer


class _LostValues:
    """Stands for the earlier layers, where timm calls a block by itself. A variant that uses it is told."""

    def __getattr__(self, *_: Any) -> NoReturn:
        self.__torch_function__()

    __getitem__ = __iter__ = __neg__ = __pow__ = __matmul__ = __getattr__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __getattr__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            "This variant needs the values of earlier layers, which are lost where blocks are called one by one, "
            "as forward_intermediates does; call the model or forward_features, and hook the blocks."
        )


def _without_queries(projection: nn.Linear) -> nn.Linear:
    third = projection.out_features // 3
    narrow = nn.Linear(projection.in_features, 2 * third, bias=projection.bias is not None, device="meta")
    for name, weight in projection.named_parameters():
        setattr(narrow, name, nn.Parameter(weight.detach()[third:].clone(), weight.requires_grad))
    return narrow.train(projection.training)


class SwappedAttention(nn.Module):
    def __init__(self, host: Any, variant: Variant, share_qk: bool, is_other: bool) -> None:
        super().__init__()
        self.training, self.share_qk, self._is_other = host.training, share_qk, is_other
        self.num_heads, self.head_dim = host.num_heads, host.head_dim
        self.qkv = _without_queries(host.qkv) if share_qk else host.qkv
        self.q_norm, self.k_norm = None if share_qk else host.q_norm, host.k_norm
        self.attn_drop, self.norm, self.gate = host.attn_drop, host.norm, getattr(host, "gate", None)
        self.proj, self.proj_drop = host.proj, host.proj_drop
        self.variant = variant

    def forward(self, x: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
        parts = self.qkv(x).unflatten(-1, (-1, self.num_heads, self.head_dim)).permute(2, 0, 3, 1, 4).unbind(0)
        k, v = self.k_norm(parts[-2]), parts[-1]
        q = k if self.q_norm is None else self.q_norm(parts[0])
        gate = None if self.gate is None else self.gate(x).sigmoid()
        dropout = self.attn_drop.p if self.training else 0.0
        result, carry = call_variant(self.variant, self._is_other, (q, k, v), carry, dropout=dropout, layer_input=x)
        if result.auxiliary_loss is not None and self.training:
            raise UserError(
                "A timm model cannot return this variant's auxiliary loss; use our ViT with init_from=timm/<name>."
            )
        output = self.norm(result.output.transpose(1, 2).flatten(2))
        return self.proj_drop(self.proj(output if gate is None else output * gate)), carry


class SwappedBlock(nn.Module):
    def __init__(self, host: Any, attention: SwappedAttention) -> None:
        super().__init__()
        self.training, self.recompute = host.training, False
        self.norm1, self.attn, self.ls1, self.drop_path1 = host.norm1, attention, host.ls1, host.drop_path1
        self.norm2, self.mlp, self.ls2, self.drop_path2 = host.norm2, host.mlp, host.ls2, host.drop_path2

    def forward(
        self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, carried: list[Carry] | None = None
    ) -> Tensor:
        """Returns one tensor, as timm's block does. `carried` holds the last `Carry`, and is given the next."""
        if attn_mask is not None or is_causal:
            raise UserError("A model with swapped attention takes neither attn_mask nor is_causal; leave them out.")
        if carried is None:
            lost = _LostValues() if self.attn.variant.site.layer > 0 else None
            carried = [Carry(lost, lost, (lost, lost))]
        carry = carried[0]
        if self.recompute and torch.is_grad_enabled():
            x, carried[0] = checkpoint(lambda inputs: self._step(inputs, carry), x, use_reentrant=False)
        else:
            x, carried[0] = self._step(x, carry)
        return x

    def _step(self, x: Tensor, carry: Carry) -> tuple[Tensor, Carry]:
        attended, carry = self.attn(self.norm1(x), carry)
        x = x + self.drop_path1(self.ls1(attended))
        return x + self.drop_path2(self.ls2(self.mlp(self.norm2(x)))), carry


class SwappedBlocks(nn.Sequential):
    def set_checkpointing(self, enable: bool = True) -> None:
        for block in self.modules():
            if isinstance(block, SwappedBlock):
                block.recompute = enable

    def forward(self, x: Tensor) -> Tensor:
        carried = [Carry()]
        for block in self:
            x = block(x, carried=carried)
        return x


def swap_timm_attention(host: Any, attention: Mapping[str, Any]) -> Transfer:
    """`swap_attention` for a timm `VisionTransformer`."""
    require_swappable(host)
    plan = AttentionPlan(len(host.blocks), **attention)
    blocks = []
    for layer, block in enumerate(host.blocks):
        weight = block.attn.proj.weight
        variant = plan.build(site_in(host, layer))
        is_other, tied = layer not in plan.layers, plan.ties_queries(variant, attention.get("share_qk"))
        variant.to(weight.device, weight.dtype).train(block.training)
        blocks.append(SwappedBlock(block, SwappedAttention(block.attn, variant, tied, is_other)))

    before = {name: tensor.shape for name, tensor in host.state_dict().items()}
    swapped = SwappedBlocks(*blocks)
    swapped.training = host.blocks.training
    swapped.set_checkpointing(host.grad_checkpointing)
    # timm would checkpoint the blocks one by one, and lose the values between them.
    host.blocks, host.grad_checkpointing, host.set_grad_checkpointing = swapped, False, swapped.set_checkpointing
    after = {name: tensor.shape for name, tensor in host.state_dict().items()}
    return Transfer(
        kept=[name for name in after if name in before],
        dropped=[f"{name}[q]" if name in after else name for name in before if before[name] != after.get(name)],
        added=[name for name in after if name not in before],
    )


def site_in(host: Any, layer: int) -> Site:
    attention, tokens = host.blocks[layer].attn, host.patch_embed.num_patches + host.num_prefix_tokens
    grid = tuple(host.patch_embed.grid_size)
    return Site(attention.num_heads, attention.head_dim, tokens, layer, grid=grid, prefix_tokens=host.num_prefix_tokens)


def require_swappable(host: nn.Module) -> None:
    """Exact classes, since a subclass may compute anything."""
    if not isinstance(host, VisionTransformer):
        raise UserError(
            f"The attention of a {type(host).__module__}.{type(host).__name__} cannot be changed; "
            "give a model of ours, a timm VisionTransformer, or a transformer of Hugging Face."
        )
    if isinstance(host.blocks, SwappedBlocks):
        raise UserError("This model's attention has been swapped before; create the model again, and swap once.")
    replaced: list[tuple[str, Any, Any]] = [("blocks", host.blocks, nn.Sequential)]
    for index, block in enumerate(host.blocks):
        attention = getattr(block, "attn", None)
        replaced += [(f"blocks.{index}", block, Block), (f"blocks.{index}.attn", attention, Attention)]
        replaced += [(f"blocks.{index}.attn.qkv", getattr(attention, "qkv", None), nn.Linear)]
    for name, module, known in replaced:
        if type(module) is not known:
            raise UserError(
                f"The model's {name} is a {type(module).__name__}, whose mathematics swap_attention does not know; "
                f"choose a model in which it is a plain {known.__name__}."
            )
        if known is Attention and not math.isclose(module.scale, module.head_dim**-0.5):
            raise UserError(
                f"The model's {name} has a scale of its own, {module.scale:g}; fold it into the queries' weights."
            )
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            raise UserError(
                f"The model's {name} has hooks or a patched forward, which would be lost; add them afterwards."
            )

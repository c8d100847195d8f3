"""Puts a variant into one timm ViT, with the model's own weights. Nothing of timm itself is patched."""

import math
from collections.abc import Sequence
from typing import Any

from timm.layers import Attention
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

from robust_attention.attention import AttentionPlan, Site
from robust_attention.errors import UserError
from robust_attention.models.classifier import ImageClassifier
from robust_attention.models.swapped import SwappedAttention, SwappedBlock, SwappedBlocks
from robust_attention.models.transfer import Transfer


def swap_attention(
    model: nn.Module,
    name: str,
    *,
    layers: Sequence[int] | int | str | None = None,
    share_qk: bool | None = None,
    **options: Any,
) -> Transfer:
    """Changes `model` in place, or not at all. Make the optimiser afterwards.

    Args:
        model: a timm `VisionTransformer`, alone or as `load_model` returns it.
        name, layers, options: as `attention`, `attention.layers` and the variant's other `attention.*` keys.
        share_qk: true ties q to k in every layer. By default the other layers keep their queries.

    Returns:
        The names of the tensors that were `kept`, `dropped` and `added`.
    """
    host: Any = model.network if isinstance(model, ImageClassifier) else model
    _require_known_parts(host)
    plan, tokens = AttentionPlan(len(host.blocks), name, layers, share_qk, **options), _count_tokens(host)
    blocks = []
    for layer, block in enumerate(host.blocks):
        weight = block.attn.proj.weight
        variant = plan.build(Site(block.attn.num_heads, block.attn.head_dim, tokens, layer))
        tied = (plan.share_qk or not variant.uses_queries) if layer in plan.layers else bool(share_qk)
        attention = SwappedAttention(block.attn, variant.to(weight.device, weight.dtype).train(block.training), tied)
        blocks.append(SwappedBlock(block, attention))

    before = {name: tensor.shape for name, tensor in host.state_dict().items()}
    swapped = SwappedBlocks(*blocks)
    swapped.training = host.blocks.training
    swapped.set_checkpointing(host.grad_checkpointing)
    # timm would checkpoint the blocks one by one, and lose the values between them.
    host.blocks, host.grad_checkpointing, host.set_grad_checkpointing = swapped, False, swapped.set_checkpointing
    after = {name: tensor.shape for name, tensor in host.state_dict().items()}
    return Transfer(
        kept=[name for name in after if name in before],
        dropped=[name + "[q]" * (name in after) for name in before if before[name] != after.get(name)],
        added=[name for name in after if name not in before],
    )


def _count_tokens(host: Any) -> int:
    return host.patch_embed.num_patches + host.num_prefix_tokens


def _require_known_parts(host: nn.Module) -> None:
    """Exact classes, since a subclass may compute anything."""
    if not isinstance(host, VisionTransformer):
        raise UserError(
            f"swap_attention takes a timm VisionTransformer, not a {type(host).__module__}.{type(host).__name__}; "
            "to change the attention of a trained run, train with init_from=<run>."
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

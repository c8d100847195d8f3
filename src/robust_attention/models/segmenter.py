"""Segmenter (Strudel et al., arXiv:2105.05633): our ViT, and a mask transformer on the same attention layer."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize

from robust_attention.attention import AttentionLayer, AttentionPlan, Site
from robust_attention.attention.plan import EncoderDecoderPlan
from robust_attention.models.blocks import Block, Extras, run_blocks
from robust_attention.models.vit import VisionTransformer, ViTShape, initialise_linear_layers
from robust_attention.ops.arguments import at_least_float32
from robust_attention.options import require_integer, require_number


@dataclass(frozen=True, kw_only=True)
class SegmenterShape(ViTShape):
    """The `model.*` options. `image_size` is the side of a training crop, and of a window."""

    image_size: int = 512
    decoder_depth: int = 2
    decoder_dropout: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("model.decoder_depth", self.decoder_depth)
        require_number("model.decoder_dropout", self.decoder_dropout, "[0, 1)")

    def encoder(self) -> ViTShape:
        return ViTShape(**{field.name: getattr(self, field.name) for field in fields(ViTShape)})

    def plan(self, attention: Mapping[str, Any]) -> EncoderDecoderPlan:
        return EncoderDecoderPlan(self.depth, self.decoder_depth, **attention)


class MaskTransformer(nn.Module):
    """Patches attend together with one token for each class. A logit is their cosine, normalised over classes."""

    def __init__(self, shape: SegmenterShape, classes: int, plan: AttentionPlan) -> None:
        super().__init__()
        width, dropout, tokens = shape.width, shape.decoder_dropout, shape.grid**2 + classes
        self.input_proj = nn.Linear(width, width)
        self.class_tokens = nn.Parameter(trunc_normal_(torch.empty(1, classes, width), std=0.02))
        self.blocks = nn.ModuleList(
            Block(
                AttentionLayer(Site(shape.heads, width // shape.heads, tokens, layer), plan, dropout=dropout),
                shape.mlp_ratio,
                dropout,
                norm_eps=1e-5,
            )
            for layer in range(shape.decoder_depth)
        )
        self.norm = nn.LayerNorm(width)
        self.patch_proj = nn.Linear(width, width, bias=False)
        self.class_proj = nn.Linear(width, width, bias=False)
        self.mask_norm = nn.LayerNorm(classes)
        initialise_linear_layers(self)

    def forward(self, features: Tensor) -> tuple[Tensor, Extras]:
        """From [B, C, h, w] to logits [B, classes, h, w]."""
        patches = self.input_proj(features.flatten(2).transpose(1, 2))
        x, extras = run_blocks(self.blocks, torch.cat([patches, self.class_tokens.expand(len(patches), -1, -1)], 1))
        patches, classes = self.norm(x).tensor_split([patches.shape[1]], 1)
        cosines = normalize(self.patch_proj(patches), dim=-1) @ normalize(self.class_proj(classes), dim=-1).mT
        return self.mask_norm(cosines).mT.unflatten(2, features.shape[2:]), extras


def resize_bilinear(logits: Tensor, height: int, width: int) -> Tensor:
    """`interpolate`, as two matrix products where a gradient is needed.

    On a GPU the gradient of `interpolate` is four atomic additions for each output, which is slow and not repeatable.
    """
    if not logits.requires_grad:
        return interpolate(logits, (height, width), mode="bilinear")
    logits = at_least_float32(logits)

    def weights(before: int, after: int) -> Tensor:
        identity = torch.eye(before, dtype=logits.dtype, device=logits.device)
        return interpolate(identity[None], after, mode="linear")[0]

    with torch.autocast(logits.device.type, enabled=False):
        return weights(logits.shape[2], height).T @ logits @ weights(logits.shape[3], width)


class Segmenter(nn.Module):
    """From normalised windows [B, 3, S, S] to logits [B, classes, S, S]."""

    def __init__(self, shape: SegmenterShape, num_classes: int, attention: Mapping[str, Any]) -> None:
        super().__init__()
        self.shape = shape
        self.plan = shape.plan(attention)
        self.encoder = VisionTransformer(shape.encoder(), 0, self.plan.encoder_settings())
        self.decoder = MaskTransformer(shape, num_classes, self.plan.decoder)

    def no_weight_decay(self) -> set[str]:
        return {"decoder.class_tokens", *(f"encoder.{name}" for name in self.encoder.no_weight_decay())}

    def forward_with_extras(self, images: Tensor) -> tuple[Tensor, Extras]:
        features, encoder = self.encoder.feature_map(images)
        logits, decoder = self.decoder(features)
        statistics = encoder.statistics | {f"decoder/{name}": value for name, value in decoder.statistics.items()}
        losses = [part.auxiliary_loss for part in (encoder, decoder) if part.auxiliary_loss is not None]
        extras = Extras(statistics, torch.stack(losses).sum(0) if losses else None)
        return resize_bilinear(logits, *images.shape[2:]), extras

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_with_extras(images)[0]

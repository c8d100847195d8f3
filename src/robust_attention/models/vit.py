"""The vision transformer of DeiT (Touvron et al., arXiv:2012.12877), from timm's parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from timm.layers import PatchEmbed, resample_abs_pos_embed, trunc_normal_
from torch import Tensor, nn
from torch.nn.functional import pad

from robust_attention import limits
from robust_attention.attention import AttentionLayer, Site
from robust_attention.models.base import Backbone, BackboneConfig, register_backbone
from robust_attention.models.blocks import NORM_EPS, Block, Extras, host_modules, run_blocks
from robust_attention.models.classifier import ImageClassifier
from robust_attention.options import (
    Count,
    Positive,
    ShareBelowOne,
    require_multiple,
)


@dataclass(frozen=True, kw_only=True)
class ViTConfig(BackboneConfig):
    """The `model.*` options; the defaults are DeiT-tiny's."""

    image_size: Count = 224
    patch_size: Count = 16
    width: Count = 192
    depth: Count = 12
    heads: Count = 3
    mlp_ratio: Positive = 4.0
    dropout: ShareBelowOne = 0.0
    attention_dropout: ShareBelowOne = 0.0
    drop_path: ShareBelowOne = 0.1
    init: Literal["timm", "torch"] = "timm"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_multiple("model.width", self.width, "model.heads", self.heads)
        require_multiple("model.image_size", self.image_size, "model.patch_size", self.patch_size)
        fix = "lower model.image_size, or raise model.patch_size"
        limits.require_at_most("An image's number of tokens", self.grid**2, limits.TOKENS, fix)

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size

    def site(self, layer: int) -> Site:
        return Site(
            self.heads, self.width // self.heads, self.grid**2 + 1, layer, grid=(self.grid, self.grid), prefix_tokens=1
        )


def initialise_linear_layers(model: nn.Module) -> None:
    for module in host_modules(model):
        if isinstance(module, nn.Linear):
            trunc_normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


@register_backbone("vit")
class VisionTransformer(Backbone):
    """Takes normalised images. With softmax attention it is timm's model, parameter names included."""

    config_class = ViTConfig
    model_class = ImageClassifier

    def __init__(self, shape: ViTConfig, num_classes: int, attention: Mapping[str, Any]) -> None:
        super().__init__(shape, num_classes, attention)
        self.patch_embed = PatchEmbed(shape.image_size, shape.patch_size, embed_dim=shape.width)
        self.cls_token = nn.Parameter(torch.empty(1, 1, shape.width))
        self.pos_embed = nn.Parameter(torch.empty(1, shape.site(0).tokens, shape.width))
        self.pos_drop = nn.Dropout(shape.dropout)
        self.blocks = nn.ModuleList(
            Block(
                AttentionLayer(shape.site(layer), self.plan, dropout=shape.attention_dropout),
                shape.mlp_ratio,
                shape.dropout,
                drop_path=shape.drop_path * layer / max(shape.depth - 1, 1),
            )
            for layer in range(shape.depth)
        )
        self.norm = nn.LayerNorm(shape.width, eps=NORM_EPS)
        self.head = nn.Linear(shape.width, num_classes) if num_classes else nn.Identity()

        trunc_normal_(self.pos_embed, std=0.02)
        if shape.init == "timm":
            nn.init.normal_(self.cls_token, std=1e-6)
            initialise_linear_layers(self)
        else:
            trunc_normal_(self.cls_token, std=0.02)

    def no_weight_decay(self) -> set[str]:
        return {"pos_embed", "cls_token"}

    def head_names(self) -> list[str]:
        return ["head.weight", "head.bias"] if self.outputs else []

    def encode(self, images: Tensor) -> tuple[Tensor, Extras]:
        """The last block's tokens, the class token first."""
        return self._run(self.patch_embed(images), self.pos_embed)

    def feature_map(self, images: Tensor) -> tuple[Tensor, Extras]:
        """The patches' final features, [B, C, h, w]. Positions are resized for images of another size."""
        shape, (height, width) = self.shape, images.shape[2:]
        patches = self.patch_embed.proj(pad(images, (0, -width % shape.patch_size, 0, -height % shape.patch_size)))
        grid = list(patches.shape[2:])
        x, extras = self._run(patches.flatten(2).mT, resample_abs_pos_embed(self.pos_embed, grid))
        return self.norm(x[:, 1:]).mT.unflatten(2, grid), extras

    def _run(self, patches: Tensor, positions: Tensor) -> tuple[Tensor, Extras]:
        x = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        return run_blocks(self.blocks, self.pos_drop(x + positions))

    def forward_with_extras(self, images: Tensor) -> tuple[Tensor, Extras]:
        x, extras = self.encode(images)
        return self.head(self.norm(x[:, 0])), extras

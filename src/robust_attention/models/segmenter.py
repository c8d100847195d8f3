"""Segmenter (Strudel et al., arXiv:2105.05633): our ViT, and a mask transformer on the same attention layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import reduce
from itertools import product
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import trunc_normal_
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize, pad
from torch.utils.checkpoint import checkpoint

from robust_attention.attention import AttentionLayer, AttentionPlan
from robust_attention.attention.plan import EncoderDecoderPlan
from robust_attention.errors import UserError
from robust_attention.models.base import Backbone, register_backbone
from robust_attention.models.blocks import Block, Extras, run_blocks
from robust_attention.models.classifier import ImageModel
from robust_attention.models.vit import VisionTransformer, ViTConfig, initialise_linear_layers
from robust_attention.ops.arguments import at_least_float32
from robust_attention.options import (
    Count,
    OneOrMore,
    Positive,
    ShareBelowOne,
    as_list,
    require,
)

_Scales = OneOrMore[Positive]


@dataclass(frozen=True, kw_only=True)
class SegmenterConfig(ViTConfig):
    """The `model.*` options. `image_size` is the side of a training crop, and of a window."""

    image_size: Count = 512
    decoder_depth: Count = 2
    decoder_dropout: ShareBelowOne = 0.1

    def encoder(self) -> ViTConfig:
        return ViTConfig(**{field.name: getattr(self, field.name) for field in fields(ViTConfig)})

    def plan(self, attention: Mapping[str, Any]) -> EncoderDecoderPlan:
        return EncoderDecoderPlan(self.depth, self.decoder_depth, **attention)


class MaskTransformer(nn.Module):
    """Patches attend together with one token for each class. A logit is their cosine, normalised over classes."""

    def __init__(self, shape: SegmenterConfig, classes: int, plan: AttentionPlan) -> None:
        super().__init__()
        width, dropout, tokens = shape.width, shape.decoder_dropout, shape.grid**2 + classes
        self.input_proj = nn.Linear(width, width)
        self.class_tokens = nn.Parameter(trunc_normal_(torch.empty(1, classes, width), std=0.02))
        self.blocks = nn.ModuleList(
            Block(
                AttentionLayer(replace(shape.site(layer), tokens=tokens, prefix_tokens=0), plan, dropout=dropout),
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


# The published 2,048 px beside a window of 512.
_LONGEST_SIDE_IN_WINDOWS = 4


@dataclass(frozen=True)
class WindowPreprocessing:
    """Resize until the short side is `image_size`, or the long one `longest_side`, and normalise."""

    image_size: int
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD

    # How `analyze` cuts one window out of an image.
    crop_fraction, interpolation, crop_mode = 1, "bicubic", "center"

    @property
    def longest_side(self) -> int:
        return _LONGEST_SIDE_IN_WINDOWS * self.image_size

    def resized(self, size: Sequence[int], scale: float = 1.0) -> list[int]:
        factor = scale * min(self.image_size / min(size), self.longest_side / max(size))
        return [max(1, int(side * factor + 0.5)) for side in size]


def slide(predict: Callable[[Tensor], Tensor], images: Tensor, window: int, stride: int) -> Tensor:
    """The mean of the windows' logits. The last window lies flush with the edge.

    An image smaller than the window is filled up with zeros, as a training crop is.
    """
    height, width = images.shape[2:]
    images = pad(images, (0, max(window - width, 0), 0, max(window - height, 0)))
    starts = [[*range(0, side - window, stride), side - window] for side in images.shape[2:]]
    total, count = None, torch.zeros_like(images[:1, :1])
    for top, left in product(*starts):
        place = ..., slice(top, top + window), slice(left, left + window)
        logits = predict(images[place]).to(images.dtype)
        if total is None:
            # Classes last in memory: resizing and the argmax are then several times faster on a CPU.
            shape = *logits.shape[:2], *images.shape[2:]
            total = torch.empty(
                shape, dtype=logits.dtype, device=logits.device, memory_format=torch.channels_last
            ).zero_()
        total[place].add_(logits)
        count[place] += 1
    assert total is not None
    return (total / count)[..., :height, :width]


class SegmentationModel(ImageModel):
    """From RGB in [0, 1], [B, 3, H, W] of any size, to logits [B, classes, H, W]."""

    default_task = "ade20k"
    preprocessing_class = WindowPreprocessing
    preprocessing: WindowPreprocessing

    def forward(
        self, images: Tensor, *, stride: int | None = None, scales: float | Sequence[float] = (1.0,), flip: bool = False
    ) -> Tensor:
        """With several scales or `flip`, the logits are the logarithm of the views' mean probabilities."""
        window = self.preprocessing.image_size
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise UserError(f"The images are {images.dtype} {list(images.shape)}; give floats of shape [B, 3, H, W].")
        if stride is not None and require("stride", stride, Count) > window:
            raise UserError(f"stride is {stride}, which would skip pixels; give at most the window, {window}.")
        factors = list(dict.fromkeys(as_list(require("scales", scales, _Scales))))
        views = list(product(factors, [False, True] if flip else [False]))
        if len(views) == 1:
            return self._view(images, stride or window, *views[0])

        def probabilities(images: Tensor, *view: Any) -> Tensor:
            return self._view(images, stride or window, *view).softmax(1)

        # Each view is computed again for a gradient, or an attack would hold all of them at the mask's size.
        total = reduce(torch.add, (checkpoint(probabilities, images, *view, use_reentrant=False) for view in views))
        return (total / len(views)).clamp_min(torch.finfo(total.dtype).tiny).log()

    def _view(self, images: Tensor, stride: int, scale: float, mirrored: bool) -> Tensor:
        size = images.shape[2:]
        inputs = self.normalise(interpolate(images, self.preprocessing.resized(size, scale), mode="bilinear"))
        logits = slide(self.network, inputs.flip(3) if mirrored else inputs, self.preprocessing.image_size, stride)
        logits = logits.flip(3) if mirrored else logits
        return interpolate(logits.contiguous(memory_format=torch.channels_last), size, mode="bilinear")


@register_backbone("segmenter")
class Segmenter(Backbone):
    """From normalised windows [B, 3, S, S] to logits [B, classes, S, S]."""

    config_class = SegmenterConfig
    model_class = SegmentationModel
    weights_prefix = "encoder."

    def __init__(self, shape: SegmenterConfig, num_classes: int, attention: Mapping[str, Any]) -> None:
        super().__init__(shape, num_classes, attention)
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

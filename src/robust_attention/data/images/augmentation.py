"""The crop that images are scored on, and DeiT's augmentation for training."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from timm.data.mixup import Mixup, mixup_target
from timm.data.transforms_factory import transforms_imagenet_train
from torch import Tensor
from torch.utils.data import Dataset

from robust_attention.data.images.cropping import Crop
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.errors import UserError
from robust_attention.options import require_integer, require_number, require_range


def distorted(distort: Callable[[Tensor, int], Tensor], pixels: Tensor, index: int) -> Tensor:
    result = distort(pixels, index)
    if not isinstance(result, Tensor) or (result.dtype, result.shape) != (pixels.dtype, pixels.shape):
        raise UserError(
            f"A suite's distort must return what it is given: a uint8 tensor of shape {list(pixels.shape)}."
        )
    return result


class CroppedImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: LabelledImages, crop: Crop) -> None:
        self._images, self._crop = images, crop

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._crop(self._images.decode(index)), int(self._images.labels[index])


_RAND_AUGMENT = re.compile(r"rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """The `augment.*` options; the defaults are DeiT's."""

    crop_scale: Sequence[float] = (0.08, 1.0)
    flip: float = 0.5
    rand_augment: str | None = "rand-m9-mstd0.5-inc1"
    color_jitter: float = 0.0
    erasing: float = 0.25
    mixup: float = 0.8
    cutmix: float = 1.0
    label_smoothing: float = 0.1
    repeats: int = 3

    def __post_init__(self) -> None:
        require_range("augment.crop_scale", self.crop_scale, "(0, 1]", "[0.08,1]")
        for name in ("flip", "erasing", "label_smoothing"):
            require_number(f"augment.{name}", getattr(self, name), "[0, 1]")
        for name in ("color_jitter", "mixup", "cutmix"):
            require_number(f"augment.{name}", getattr(self, name), "[0, inf)")
        require_integer("augment.repeats", self.repeats)
        # timm passes over the parts of this text that it does not understand.
        if self.rand_augment is not None and not _RAND_AUGMENT.fullmatch(str(self.rand_augment)):
            raise UserError(f"augment.rand_augment is {self.rand_augment!r}; give null, or as rand-m9-mstd0.5-inc1.")

    def transform(self, size: int, mean: Sequence[float], std: Sequence[float]) -> Callable[[Image.Image], Tensor]:
        """From an image to a normalised tensor. Erasing comes last, and fills in unit noise."""
        return self._timm_transform(size, mean, std=tuple(std), re_prob=self.erasing, re_mode="pixel")

    def transform_to_bytes(self, size: int, mean: Sequence[float]) -> Callable[[Image.Image], Tensor]:
        """`transform` up to the normalisation: uint8 is a quarter of the size on its way to the device."""
        return self._timm_transform(size, mean, normalize=False)

    def _timm_transform(self, size: int, mean: Sequence[float], **ending: Any) -> Callable[[Image.Image], Tensor]:
        return transforms_imagenet_train(
            size,
            scale=(self.crop_scale[0], self.crop_scale[1]),
            hflip=self.flip,
            color_jitter=self.color_jitter,
            force_color_jitter=self.color_jitter > 0,
            auto_augment=self.rand_augment,
            interpolation="bicubic",
            mean=tuple(mean),
            **ending,
        )

    def mix(self, images: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """Mixup or CutMix, and smoothed class probabilities as targets. Draws from NumPy's generator."""
        if not (self.mixup or self.cutmix):
            return images, mixup_target(labels, classes, smoothing=self.label_smoothing)
        mix = Mixup(self.mixup, self.cutmix, label_smoothing=self.label_smoothing, num_classes=classes)
        count = len(labels)
        if count % 2:  # timm pairs the first sample with the last, and so on inwards.
            images, labels = torch.cat([images, images[-1:]]), torch.cat([labels, labels[-1:]])
        images, targets = mix(images, labels)
        return images[:count], targets[:count]

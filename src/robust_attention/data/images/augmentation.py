"""DeiT's augmentation: its options, timm's transform, and the same random draws as data for the other pipelines."""

import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from annotated_types import Len
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from timm.data.mixup import Mixup, mixup_target
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from timm.data.transforms_factory import transforms_imagenet_train
from torch import Tensor
from torchvision.transforms import ColorJitter

from robust_attention.errors import UserError
from robust_attention.options import Count, NonNegative, Options, PositiveShare, Share

_ASPECTS = (3 / 4, 4 / 3)
_JITTERED = ("brightness", "contrast", "color")
_RAND_AUGMENT = re.compile(r"rand(-(m|n|mmax|inc)\d+|-(mstd|p)\d+(\.\d+)?)*")
_ShareRange = Annotated[Sequence[PositiveShare], Len(2, 2), "[least,most] within (0, 1], such as [0.08,1]"]


@dataclass(frozen=True, kw_only=True)
class Augmentation(Options):
    """The `augment.*` options; the defaults are DeiT's."""

    key_prefix = "augment"

    crop_scale: _ShareRange = (0.08, 1.0)
    flip: Share = 0.5
    rand_augment: Annotated[str | None, "null, or as rand-m9-mstd0.5-inc1"] = "rand-m9-mstd0.5-inc1"
    color_jitter: NonNegative = 0.0
    erasing: Share = 0.25
    mixup: NonNegative = 0.8
    cutmix: NonNegative = 1.0
    label_smoothing: Share = 0.1
    repeats: Count = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_scale[0] > self.crop_scale[1]:
            raise UserError(f"augment.crop_scale is {self.crop_scale}; give [least,most], such as [0.08,1].")
        # timm passes over the parts of this text that it does not understand.
        if self.rand_augment is not None and not _RAND_AUGMENT.fullmatch(self.rand_augment):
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


class Box(NamedTuple):
    top: int = 0
    left: int = 0
    height: int = 0
    width: int = 0


class Operation(NamedTuple):
    name: str  # of timm's function, or "flip"
    level: float = 0.0


def _note(name: str, noted: list[Operation], *level: float, **_: Any) -> list[Operation]:
    return [*noted, Operation(name, *level)]


class AugmentSampler:
    """Draws one image's augmentation. Call `crop`, `operations` and `erased` in that order, after seeding.

    timm makes the draws, in its own order, so a seed gives the same augmentation as in `Augmentation.transform`.
    """

    def __init__(self, augmentation: Augmentation, size: int) -> None:
        self._options, self._size = augmentation, size
        self._erasing = RandomErasing(augmentation.erasing)
        self._jitter = ColorJitter(*[augmentation.color_jitter] * 3) if augmentation.color_jitter else None
        self._rand_augment = None
        if augmentation.rand_augment is not None:
            self._rand_augment = rand_augment_transform(augmentation.rand_augment, {"img_mean": (0, 0, 0)})
            for operation in self._rand_augment.ops:
                operation.aug_fn = partial(_note, operation.aug_fn.__name__)
            self._rand_augment.ops = np.array(self._rand_augment.ops)  # Or NumPy would convert the list at each draw.

    def crop(self, image: Image.Image) -> Box:
        """Needs only the image's header."""
        return Box(*RandomResizedCropAndInterpolation.get_params(image, self._options.crop_scale, _ASPECTS))

    def operations(self) -> list[Operation]:
        noted = [Operation("flip")] if self._options.flip and torch.rand(1) < self._options.flip else []
        if self._rand_augment is not None:
            noted = self._rand_augment(noted)
        if (jitter := self._jitter) is not None:
            order, *factors = jitter.get_params(jitter.brightness, jitter.contrast, jitter.saturation, None)
            noted += [Operation(_JITTERED[index], factors[index]) for index in order.tolist() if index < len(_JITTERED)]
        return noted

    def erased(self) -> Box:
        """timm draws this box only while it fills it in, so its rule is restated here."""
        rule, size = self._erasing, self._size
        if rule.probability and random.random() <= rule.probability:
            for _ in range(10):
                area = random.uniform(rule.min_area, rule.max_area) * size**2
                aspect = math.exp(random.uniform(*rule.log_aspect_ratio))
                height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
                if max(height, width) < size:
                    return Box(random.randint(0, size - height), random.randint(0, size - width), height, width)
        return Box()


def fill_colour(mean: Sequence[float]) -> list[int]:
    """What a shear, shift or rotation leaves uncovered."""
    return [min(255, round(255 * channel)) for channel in mean]

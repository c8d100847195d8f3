"""One image's random augmentation, as data. timm makes the draws, in its own order, so a seed means the same here."""

import math
import random
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.auto_augment import rand_augment_transform
from timm.data.random_erasing import RandomErasing
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision.transforms import ColorJitter

from robust_attention.data.images.augmentation import Augmentation

_ASPECTS = (3 / 4, 4 / 3)
_JITTERED = ("brightness", "contrast", "color")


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
    """Call `crop`, `operations` and `erased` in that order, after seeding."""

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

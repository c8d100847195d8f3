"""A segmenter together with its classes, and the sliding window that applies it to images of any size."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torch.utils.checkpoint import checkpoint

from robust_attention.errors import UserError
from robust_attention.models.classifier import ImageModel
from robust_attention.models.segmenter import Segmenter
from robust_attention.options import distinct, require_integer, require_number

# The published 2,048 px beside a window of 512.
_LONGEST_SIDE_IN_WINDOWS = 4


@dataclass(frozen=True)
class WindowPreprocessing:
    """Resize until the short side is `image_size`, or the long one `longest_side`, and normalise."""

    image_size: int
    mean: Sequence[float] = IMAGENET_DEFAULT_MEAN
    std: Sequence[float] = IMAGENET_DEFAULT_STD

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

    network: Segmenter

    def __init__(self, network: Segmenter, classes: Sequence[str], preprocessing: WindowPreprocessing) -> None:
        super().__init__(network, classes, preprocessing.mean, preprocessing.std)
        self.preprocessing = preprocessing

    def forward(
        self, images: Tensor, *, stride: int | None = None, scales: float | Sequence[float] = (1.0,), flip: bool = False
    ) -> Tensor:
        """With several scales or `flip`, the logits are the logarithm of the views' mean probabilities."""
        window = self.preprocessing.image_size
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise UserError(f"The images are {images.dtype} {list(images.shape)}; give floats of shape [B, 3, H, W].")
        if stride is not None and require_integer("stride", stride) > window:
            raise UserError(f"stride is {stride}, which would skip pixels; give at most the window, {window}.")
        factors = distinct("scales", scales, lambda key, scale: require_number(key, scale, "(0, inf)"))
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

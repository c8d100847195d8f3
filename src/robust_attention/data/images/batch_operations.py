"""RandAugment and erasing for a whole batch on any device, with each image's own draws.

The libraries draw once for a batch, or take one image at a time. Here the images that drew the same operation go
through it together, each at its own level. The host knows the groups, so nothing waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample
from torchvision.transforms.v2.functional import autocontrast, equalize

from robust_attention.data.images.augmentation import Operation

_GREY_WEIGHTS = (19_595, 38_470, 7_471)  # Pillow's, in 65,536ths
_SOLARIZE_ADD_BELOW = 128


def _rotation(degrees: float) -> tuple[float, ...]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return cos, -sin, 0, sin, cos, 0


# From a place in the output to its source, where the image spans −1 to 1. A shear keeps the top or the left edge.
_MATRICES: dict[str, Callable[[float], tuple[float, ...]]] = {
    "rotate": _rotation,
    "shear_x": lambda shear: (1, shear, shear, 0, 1, 0),
    "shear_y": lambda shear: (1, 0, 0, shear, 1, shear),
    "translate_x_rel": lambda share: (1, 0, 2 * share, 0, 1, 0),
    "translate_y_rel": lambda share: (1, 0, 0, 0, 1, 2 * share),
}


def _bytes(x: Tensor) -> Tensor:
    return x.clamp(0, 255).to(torch.uint8)


def _warp(pixels: Tensor, matrices: Tensor, fill: Tensor) -> Tensor:
    grid = affine_grid(matrices.view(-1, 2, 3), list(pixels.shape), align_corners=False)
    sampled = grid_sample(pixels.float(), grid, "bicubic", "border", align_corners=False)
    # Pillow truncates; the small excess keeps a flat 100 from becoming 99.
    return torch.where((grid.abs().amax(-1) <= 1)[:, None], _bytes(sampled + 0.01), fill)


def _grey(pixels: Tensor) -> Tensor:
    red, green, blue = (weight * plane for weight, plane in zip(_GREY_WEIGHTS, pixels.int().unbind(1), strict=True))
    return ((red + green + blue + 0x8000) >> 16)[:, None].float()


def _smoothed(pixels: Tensor) -> Tensor:
    """The centre weighs 5 and each neighbour 1; the border stays."""
    x = pixels.float()
    if min(x.shape[2:]) > 2:
        x[..., 1:-1, 1:-1] = ((9 * avg_pool2d(x, 3, 1) + 4 * x[..., 1:-1, 1:-1]) / 13).round()
    return x


def _enhance(plain: Tensor, pixels: Tensor, factor: Tensor) -> Tensor:
    return _bytes(plain + factor * (pixels - plain))


# Each takes uint8 [n, 3, H, W] and levels [n, 1, 1, 1].
_POINT_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "flip": lambda x, _: x.flip(3),
    "auto_contrast": lambda x, _: autocontrast(x),
    "equalize": lambda x, _: equalize(x),
    "invert": lambda x, _: ~x,
    "posterize": lambda x, bits: x & (255 << (8 - bits.int()).clamp(0, 8)).to(torch.uint8),
    "solarize": lambda x, threshold: torch.where(x < threshold, x, ~x),
    "solarize_add": lambda x, amount: torch.where(x < _SOLARIZE_ADD_BELOW, _bytes(x + amount), x),
    "brightness": lambda x, factor: _bytes(x * factor),
    "color": lambda x, factor: _enhance(_grey(x), x, factor),
    "contrast": lambda x, factor: _enhance((_grey(x).mean((2, 3), keepdim=True) + 0.5).floor(), x, factor),
    "sharpness": lambda x, factor: _enhance(_smoothed(x), x, factor),
}


class BatchedOps(NamedTuple):
    """A batch's operations, in groups that follow one another in `rows` and `arguments`."""

    groups: list[tuple[str, int]]  # an operation, and how many images take it
    rows: Tensor
    arguments: Tensor  # [len(rows), 6]: a matrix, or a level

    @classmethod
    def of(cls, operations: Sequence[Sequence[Operation]]) -> Self:
        groups: dict[tuple[int, str], list[tuple[int, Sequence[float]]]] = defaultdict(list)
        for row, own in enumerate(operations):
            # A flip has a turn to itself, so that it does not push the other operations into further groups.
            for turn, (name, level) in enumerate(own, start=-1 if own and own[0].name == "flip" else 0):
                kind, arguments = ("warp", _MATRICES[name](level)) if name in _MATRICES else (name, (level,) * 6)
                groups[turn, kind].append((row, arguments))
        members = [member for key in sorted(groups) for member in groups[key]]
        return cls(
            [(key[1], len(groups[key])) for key in sorted(groups)],
            torch.tensor([row for row, _ in members], dtype=torch.int64),
            torch.tensor([arguments for _, arguments in members], dtype=torch.float32).view(-1, 6),
        )

    def run(self, pixels: Tensor, fill: Tensor) -> Tensor:
        """In place, on uint8 [B, 3, S, S]. `fill` is uint8 [3, 1, 1]."""
        counts = [count for _, count in self.groups]
        parts = (whole.to(pixels.device, non_blocking=True).split(counts) for whole in (self.rows, self.arguments))
        for (name, _), rows, arguments in zip(self.groups, *parts, strict=True):
            chosen = pixels.index_select(0, rows)
            if name == "warp":
                changed = _warp(chosen, arguments, fill)
            else:
                changed = _POINT_OPERATIONS[name](chosen, arguments[:, 0, None, None, None])
            pixels.index_copy_(0, rows, changed)
        return pixels


def erase(images: Tensor, boxes: Tensor) -> Tensor:
    """Unit noise in each normalised image's box; `boxes` is [B, 4], as `Box`."""
    top, left, height, width = boxes[:, :, None, None, None].unbind(1)
    y, x = (torch.arange(size, device=images.device) for size in images.shape[2:])
    inside = ((y[:, None] >= top) & (y[:, None] < top + height)) & ((x >= left) & (x < left + width))
    return torch.where(inside, torch.randn_like(images), images)

"""The two ways of generating a corruption: one image at a time by the library, or in batches on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robust_attention.hashing import derive_seed
from robust_attention.robustness.corruptions.definitions import DEFINITIONS
from robust_attention.robustness.corruptions.draws import Draws

SMALLEST_SIZE = 32
# These two ignore NumPy's global generator, and most others refuse a seed.
_TAKE_A_SEED = ("impulse_noise", "glass_blur")
# How many pixels are corrupted at once. On a CPU, few enough to stay in its cache.
_PIXELS_ON_A_CPU, _PIXELS_ELSEWHERE = 2**16, 2**23
# Results are truncated, as the published files were. This keeps a rounding error from costing a whole grey level.
_ROUNDING_ERROR = 1e-3


@dataclass(frozen=True)
class Corrupt:
    """Corrupts uint8 [3, H, W] with the `imagecorruptions` library."""

    name: str
    severity: int
    seed: int

    def __call__(self, pixels: Tensor, index: int) -> Tensor:
        from imagecorruptions import corrupt

        seed = derive_seed("corruption", self.seed, self.name, self.severity, index)
        np.random.seed(seed)
        options = {"seed": seed} if self.name in _TAKE_A_SEED else {}
        _, height, width = pixels.shape
        # The library refuses a smaller image, and a set of scenes may hold one.
        margins = [(0, max(SMALLEST_SIZE - side, 0)) for side in (height, width)]
        image = np.ascontiguousarray(np.pad(pixels.permute(1, 2, 0).numpy(), [*margins, (0, 0)], "symmetric"))
        try:
            with np.errstate(invalid="raise" if self.name == "spatter" else None):
                corrupted = corrupt(image, self.severity, self.name, **options)
            return torch.tensor(corrupted[:height, :width]).permute(2, 0, 1)
        except FloatingPointError:
            # No drop fell on a small image. The library would divide 0 by 0, and return it black.
            return pixels


def runs_in_torch(name: str, severity: int) -> bool:
    """JPEG needs a codec, and spatter's water needs OpenCV's edge detector and distance transform."""
    return name in DEFINITIONS and DEFINITIONS[name].levels[severity - 1] is not None


@dataclass(frozen=True)
class CorruptBatch:
    """Corrupts uint8 [B, 3, H, W] on its device. An image's draws depend on the seed and its index alone."""

    name: str
    severity: int
    seed: int

    def __call__(self, pixels: Tensor, indices: list[int]) -> Tensor:
        function, levels = DEFINITIONS[self.name]
        level, (height, width) = levels[self.severity - 1], pixels.shape[2:]
        assert level is not None
        seeds = [derive_seed("corruption", self.seed, self.name, self.severity, index) for index in indices]
        count = max(1, (_PIXELS_ON_A_CPU if pixels.device.type == "cpu" else _PIXELS_ELSEWHERE) // (height * width))
        out = pixels.new_empty(pixels.shape)
        for start in range(0, len(pixels), count):
            images = _at_least_smallest_size(pixels[start : start + count]).contiguous().float()
            corrupted = function(images, Draws(seeds[start : start + count], pixels.device), *level)
            out[start : start + count] = (corrupted[..., :height, :width] + _ROUNDING_ERROR).clamp_(0, 255)
        return out


def _at_least_smallest_size(pixels: Tensor) -> Tensor:
    """Mirrors a small image at its far edges, as `Corrupt` does."""
    for dim in (2, 3):
        while (side := pixels.shape[dim]) < SMALLEST_SIZE:
            pixels = torch.cat([pixels, pixels.flip(dim)], dim).narrow(dim, 0, min(2 * side, SMALLEST_SIZE))
    return pixels

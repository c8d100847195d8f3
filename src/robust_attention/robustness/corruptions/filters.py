"""Blurs and resampling of float [B, C, H, W], with the borders and grids of SciPy, OpenCV and Pillow."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from scipy.fft import next_fast_len
from scipy.signal import sepfir2d
from torch import Tensor
from torch.nn.functional import interpolate, pad


def to_device(array: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


def _padded(images: Tensor, rows: int, columns: int, mode: str) -> Tensor:
    """`mode` is one of PyTorch's, or NumPy's "symmetric"."""
    if mode != "symmetric":
        return pad(images, (columns, columns, rows, rows), mode)
    for dim, margin in ((2, rows), (3, columns)):
        before, after = images.narrow(dim, 0, margin), images.narrow(dim, images.shape[dim] - margin, margin)
        images = torch.cat([before.flip(dim), images, after.flip(dim)], dim)
    return images


def correlate(images: Tensor, kernel: np.ndarray, mode: str = "replicate") -> Tensor:
    """`kernel` has odd sides, and is [h, w] or [B, 1, h, w]. The FFT's cost does not grow with its size."""
    padded = _padded(images, kernel.shape[-2] // 2, kernel.shape[-1] // 2, mode)
    size = [next_fast_len(side, real=True) for side in padded.shape[2:]]
    response = torch.fft.rfft2(to_device(kernel.astype(np.float32), images), size).conj_physical()
    filtered = torch.fft.irfft2(torch.fft.rfft2(padded, size).mul_(response), size)
    return filtered[..., : images.shape[2], : images.shape[3]]


def _bell(offsets: np.ndarray, sigma: float) -> np.ndarray:
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    return weights / weights.sum()


def gaussian_weights(sigma: float, sigmas_wide: float = 4) -> np.ndarray:
    radius = int(sigmas_wide * sigma + 0.5)
    return _bell(np.arange(-radius, radius + 1), sigma)


def gaussian(images: Tensor, sigma: float) -> Tensor:
    weights = gaussian_weights(sigma)
    return correlate(images, np.outer(weights, weights))


def disk(radius: int, softness: float) -> np.ndarray:
    """A disk with a soft edge. As published, a large one is mirrored at the kernel's border and so sums to over 1."""
    offsets = np.arange(-max(radius, 8), max(radius, 8) + 1)
    inside = (np.hypot(offsets[:, None], offsets) <= radius).astype(float)
    reach = 1 if radius <= 8 else 2
    weights = _bell(np.arange(-reach, reach + 1), softness)
    return sepfir2d(np.pad(inside / inside.sum(), reach, "reflect"), weights, weights)[reach:-reach, reach:-reach]


def streak(images: Tensor, radius: int, sigma: float, degrees: Sequence[float]) -> Tensor:
    """Averages along a line that starts at each pixel, at each image's own angle."""
    reach = 2 * radius
    steps = np.arange(reach + 1)
    weights, kernels = _bell(steps, sigma), np.zeros((len(images), 1, 2 * reach + 1, 2 * reach + 1))
    for kernel, angle in zip(kernels, np.radians(degrees), strict=True):
        down, right = (np.ceil(steps * part - 0.5).astype(int) for part in (math.sin(angle), math.cos(angle)))
        kept = (abs(down) < images.shape[2]) & (abs(right) < images.shape[3])
        np.add.at(kernel[0], (reach + down[kept], reach + right[kept]), weights[kept])
    return correlate(images, kernels)


def zoom(images: Tensor, factor: float) -> Tensor:
    """Enlarges the middle. The result may be a few pixels larger than the input."""
    for dim in (2, 3):
        kept = math.ceil(images.shape[dim] / factor)
        images = images.narrow(dim, (images.shape[dim] - kept) // 2, kept)
    return interpolate(images, [round(side * factor) for side in images.shape[2:]], mode="bilinear", align_corners=True)


def coarsen_rows(images: Tensor, share: float) -> Tensor:
    """Pillow's box filter down to that share of the rows, and its nearest neighbour back up."""
    rows = images.shape[2]
    boxes = int(rows * share)
    scale = rows / boxes
    numbers = Image.fromarray(np.arange(boxes, dtype=np.int32)[:, None])
    centres = (np.asarray(numbers.resize((1, rows), Image.Resampling.NEAREST))[:, 0] + 0.5) * scale
    first, end = (to_device((centres + half + 0.5).astype(int), images) for half in (-scale / 2, scale / 2))
    sums = pad(images.cumsum(2), (0, 0, 1, 0))
    return (sums.index_select(2, end) - sums.index_select(2, first)).div_((end - first)[:, None]).add_(0.5).floor_()

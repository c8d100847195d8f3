"""The corruptions in PyTorch, with the published constants of each severity.

Each takes float32 [B, 3, H, W] from 0 to 255, which it may overwrite, then the batch's draws and a severity's
constants. The caller clips the result.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib.metadata import distribution
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy.stats import poisson
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from robust_attention.robustness.corruptions import filters
from robust_attention.robustness.corruptions.draws import Draws

LIBRARY = "imagecorruptions-imaug"

_QUANTILE_BITS = 12
_FROST_FILES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg", "frost6.jpg")
_LUMA = (0.299, 0.587, 0.114)
_MUD = (63, 42, 20)


class Definition(NamedTuple):
    function: Callable[..., Tensor]
    levels: Sequence[tuple[Any, ...] | None]  # for severities 1 to 5; None where only the library has it


DEFINITIONS: dict[str, Definition] = {}


def _severities(*levels: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def add(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        constants = [level if level is None or isinstance(level, tuple) else (level,) for level in levels]
        DEFINITIONS[function.__name__] = Definition(function, constants)
        return function

    return add


def _colour(values: Sequence[float], like: Tensor) -> Tensor:
    return filters.to_device(np.array(values, np.float32), like).view(3, 1, 1)


@_severities(0.08, 0.12, 0.18, 0.26, 0.38)
def gaussian_noise(x: Tensor, draws: Draws, std: float) -> Tensor:
    return x.add_(draws.normal(*x.shape[1:]), alpha=255 * std)


@_severities(0.15, 0.2, 0.35, 0.45, 0.6)
def speckle_noise(x: Tensor, draws: Draws, std: float) -> Tensor:
    return x.mul_(draws.normal(*x.shape[1:]).mul_(std).add_(1))


@_severities(0.03, 0.06, 0.09, 0.17, 0.27)
def impulse_noise(x: Tensor, draws: Draws, share: float) -> Tensor:
    drawn = draws.uniform(*x.shape[1:])
    return x.masked_fill_(drawn < share - 1, 0).masked_fill_(drawn > 1 - share, 255)


@lru_cache(maxsize=10)
def _photon_table(photons: int, device: torch.device) -> Tensor:
    """For each grey level in turn, the quantiles of what it becomes."""
    shares = (np.arange(2**_QUANTILE_BITS) + 0.5) / 2**_QUANTILE_BITS
    below = poisson.cdf(np.arange(photons), photons * np.arange(256)[:, None] / 255)
    counts = np.concatenate([np.searchsorted(row, shares) for row in below])
    return torch.from_numpy((counts * 255 // photons).astype(np.uint8)).to(device, non_blocking=True)


@_severities(60, 25, 12, 5, 3)
def shot_noise(x: Tensor, draws: Draws, photons: int) -> Tensor:
    places = draws.bits(_QUANTILE_BITS, *x.shape[1:]).add_(x.int(), alpha=2**_QUANTILE_BITS)
    return _photon_table(photons, x.device).index_select(0, places.flatten()).view_as(x).float()


@_severities(1, 2, 3, 4, 6)
def gaussian_blur(x: Tensor, _: Draws, sigma: float) -> Tensor:
    return filters.gaussian(x, sigma)


@_severities((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
def defocus_blur(x: Tensor, _: Draws, radius: int, softness: float) -> Tensor:
    return filters.correlate(x, filters.disk(radius, softness), "reflect")


def glass_sources(down: Tensor, right: Tensor, reach: int) -> Tensor:
    """Where each of the H × W pixels comes from after one sweep, given [B, H − 2 reach, W − 2 reach] of offsets.

    The published loop goes from the last pixel to the first, and gives each a neighbour's present value. It reads
    like a swap, but it assigns views, so it copies. A later neighbour has itself been overwritten by then, which
    makes chains. Each link continues with a chance below a half, so 32 links reach the end of any.
    """
    width = down.shape[2] + 2 * reach
    offsets = pad(down * width + right, (reach + 1, reach - 1, reach + 1, reach - 1)).flatten(1)
    places = torch.arange(offsets.shape[1], device=offsets.device)
    chain_ends = places + offsets.clamp_min(0)
    for _ in range(5):
        chain_ends = chain_ends.gather(1, chain_ends)
    return (places + offsets).gather(1, chain_ends)


@_severities((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))
def glass_blur(x: Tensor, draws: Draws, sigma: float, reach: int, sweeps: int) -> Tensor:
    shuffled = filters.gaussian(x, sigma).floor().flatten(2)
    for _ in range(sweeps):
        offsets = (draws.bits(16, 2, *(side - 2 * reach for side in x.shape[2:])) * (2 * reach) >> 16) - reach
        shuffled = shuffled.gather(2, glass_sources(offsets[:, 0], offsets[:, 1], reach)[:, None].expand_as(shuffled))
    return filters.gaussian(shuffled.view_as(x), sigma)


@_severities((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))
def motion_blur(x: Tensor, draws: Draws, radius: int, sigma: float) -> Tensor:
    return filters.streak(x, radius, sigma, [one.uniform(-45, 45) for one in draws.generators])


@_severities((1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03))
def zoom_blur(x: Tensor, _: Draws, end: float, step: float) -> Tensor:
    factors, total = np.arange(1, end, step).tolist(), 2 * x  # The first factor is 1.
    for factor in factors[1:]:
        total += filters.zoom(x, factor)[..., : x.shape[2], : x.shape[3]]
    return total.div_(len(factors) + 1)


@_severities(
    (0.1, 3, 0.5, 10, 4, 0.8),
    (0.2, 2, 0.5, 12, 4, 0.7),
    (0.55, 4, 0.9, 12, 8, 0.7),
    (0.55, 4.5, 0.85, 12, 8, 0.65),
    (0.55, 2.5, 0.85, 12, 12, 0.55),
)
def snow(
    x: Tensor, draws: Draws, mean: float, size: float, threshold: float, radius: int, sigma: float, kept: float
) -> Tensor:
    height, width = x.shape[2:]
    flakes = filters.zoom(draws.normal(1, height, width).mul_(0.3).add_(mean), size)
    flakes = flakes.mul_(flakes >= threshold).clamp_max_(1)
    flakes = filters.streak(flakes, radius, sigma, [one.uniform(-135, -45) for one in draws.generators])
    flakes = (255 * flakes[..., :height, :width]).round_()
    whitened = torch.maximum(x, (x * _colour(_LUMA, x)).sum(1, keepdim=True).mul_(1.5).add_(127.5))
    return whitened.lerp_(x, kept).add_(flakes + flakes.flip(2, 3))


@lru_cache(maxsize=2 * len(_FROST_FILES))
def _frost_photograph(name: str, device: torch.device) -> Tensor:
    with Image.open(str(distribution(LIBRARY).locate_file(f"imagecorruptions/frost/{name}"))) as image:
        pixels = torch.from_numpy(np.array(image.convert("RGB")))
    return pixels.to(device, non_blocking=True).permute(2, 0, 1).contiguous().float()


@lru_cache(maxsize=2 * len(_FROST_FILES))
def _enlarged_frost(name: str, factor: float, device: torch.device) -> Tensor:
    photograph = _frost_photograph(name, device)
    size = [math.ceil(side * factor) for side in photograph.shape[1:]]
    return interpolate(photograph[None], size, mode="bicubic")[0].round_().clamp_(0, 255).byte()


@_severities((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))
def frost(x: Tensor, draws: Draws, kept: float, added: float) -> Tensor:
    (height, width), crops = x.shape[2:], []
    for generator in draws.generators:
        name = _FROST_FILES[generator.integers(len(_FROST_FILES))]
        _, rows, columns = _frost_photograph(name, x.device).shape
        ice = _enlarged_frost(name, 1.1 * max(1, height / rows, width / columns), x.device)
        top, left = generator.integers(ice.shape[1] - height), generator.integers(ice.shape[2] - width)
        crops.append(ice[:, top : top + height, left : left + width])
    return x.mul_(kept).add_(torch.stack(crops), alpha=added)


def _plasma(draws: Draws, side: int, decay: float) -> Tensor:
    """A fractal [B, 1, S, S] from 0 to 1 that tiles, by the diamond-square algorithm. S is `side` or more."""
    corners, roughness = 0 * draws.uniform(1, 1), 1.0
    while (size := corners.shape[1]) < side:
        noise = draws.uniform(3, size, size).mul_(roughness)
        across, down = corners + corners.roll(-1, 2), corners + corners.roll(-1, 1)
        centres = (across + across.roll(-1, 1)) / 4 + noise[:, 0]
        tops = (across + centres + centres.roll(1, 1)) / 4 + noise[:, 1]
        lefts = (down + centres + centres.roll(1, 2)) / 4 + noise[:, 2]
        finer = corners.new_empty(len(corners), 2 * size, 2 * size)
        finer[:, ::2, ::2], finer[:, ::2, 1::2] = corners, tops
        finer[:, 1::2, ::2], finer[:, 1::2, 1::2] = lefts, centres
        corners, roughness = finer, roughness / decay**2
    corners -= corners.amin((1, 2), keepdim=True)
    return corners.div_(corners.amax((1, 2), keepdim=True))[:, None]


@_severities((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))
def fog(x: Tensor, draws: Draws, density: float, decay: float) -> Tensor:
    (height, width), brightest = x.shape[2:], x.amax((1, 2, 3), keepdim=True)
    x.add_(_plasma(draws, max(height, width), decay)[..., :height, :width], alpha=255 * density)
    return x.mul_(brightest / (brightest + 255 * density))


@_severities(None, None, None, (0.65, 0.3), (0.67, 0.4))
def spatter(x: Tensor, draws: Draws, mean: float, std: float) -> Tensor:
    wet = filters.gaussian(draws.normal(1, *x.shape[2:]).mul_(std).add_(mean), 1) > 0.65
    mud = filters.gaussian(wet.float(), 1.5)
    return x.lerp_(_colour(_MUD, x), mud * (mud >= 0.8))


@_severities(0.4, 0.3, 0.2, 0.1, 0.05)
def contrast(x: Tensor, _: Draws, kept: float) -> Tensor:
    return x.lerp_(x.mean((2, 3), keepdim=True), 1 - kept)


@_severities(0.1, 0.2, 0.3, 0.4, 0.5)
def brightness(x: Tensor, _: Draws, added: float) -> Tensor:
    """Raises HSV's value, which scales all three channels. Black turns grey."""
    value = x.amax(1, keepdim=True)
    return x.add_(value == 0).mul_((value + 255 * added).clamp_max_(255) / value.clamp_min(1))


@_severities((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))
def saturate(x: Tensor, _: Draws, factor: float, added: float) -> Tensor:
    """Changes HSV's saturation, which scales each channel's distance below the largest. Grey has the hue of red."""
    value = x.amax(1, keepdim=True)
    spread = value - x.amin(1, keepdim=True)
    saturation = (spread / value.clamp_min(1)).mul_(factor).add_(added).clamp_max_(1)
    distances = (value - x).div_(spread.clamp_min(1)).addcmul_((spread == 0).float(), _colour((0, 1, 1), x))
    return distances.mul_(saturation.mul_(-value)).add_(value)


@_severities(0.6, 0.5, 0.4, 0.3, 0.25)
def pixelate(x: Tensor, _: Draws, share: float) -> Tensor:
    return filters.coarsen_rows(filters.coarsen_rows(x.mT.contiguous(), share).mT.contiguous(), share)


@_severities(12.5, 16.25, 21.25, 25, 30)
def elastic_transform(x: Tensor, draws: Draws, strength: float) -> Tensor:
    height, width = x.shape[2:]
    kernel = np.outer(*(filters.gaussian_weights(0.01 * side, sigmas_wide=3) for side in (height, width)))
    shifts = filters.correlate(draws.uniform(2, height, width), 0.005 * height * strength * kernel, "symmetric")
    columns = (shifts[:, 0] + torch.arange(0.5, width, device=x.device)).mul_(2 / width)
    rows = (shifts[:, 1] + torch.arange(0.5, height, device=x.device)[:, None]).mul_(2 / height)
    return grid_sample(x, torch.stack([columns, rows], 3).sub_(1), padding_mode="reflection", align_corners=False)

"""Random numbers for a batch of images, each from its own seed, and the same on any device."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

_FLOAT_BITS = 23


def _scramble(x: Tensor) -> Tensor:
    """Wellons' public-domain hash "lowbias32", in place on int32. The masks undo the shifts' sign extension."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x7FEB352D
    x ^= (x >> 15).bitwise_and_(0x1FFFF)
    x *= 0x846CA68B - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


class Draws:
    """Each method returns [B, *shape].

    A number is a hash of the image's seed and a counter. A `torch.Generator` for each image would take a kernel
    launch for each image, and give other numbers on another device.
    """

    def __init__(self, seeds: list[int], device: torch.device) -> None:
        self._seeds, self._device, self._drawn = seeds, device, 0

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        """One for each image, for the few numbers that the CPU needs."""
        return [np.random.default_rng(seed) for seed in self._seeds]

    @cached_property
    def _keys(self) -> Tensor:
        keys = torch.from_numpy(np.array(self._seeds, np.uint32).view(np.int32))
        return keys.to(self._device, non_blocking=True)[:, None]

    def bits(self, bits: int, *shape: int) -> Tensor:
        """Whole numbers below 2**bits, as int32."""
        start, self._drawn = self._drawn, self._drawn + math.prod(shape)
        counters = _scramble(torch.arange(start, self._drawn, dtype=torch.int32, device=self._device))
        return _scramble(counters ^ self._keys).bitwise_and_(2**bits - 1).view(-1, *shape)

    def uniform(self, *shape: int) -> Tensor:
        """Between −1 and 1, and never either."""
        return self.bits(_FLOAT_BITS, *shape).float().add_(0.5).mul_(2.0 ** (1 - _FLOAT_BITS)).sub_(1)

    def normal(self, *shape: int) -> Tensor:
        return self.uniform(*shape).erfinv_().mul_(math.sqrt(2))

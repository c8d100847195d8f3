"""A small image set that is decoded once and kept on the device, for `data.pipeline=resident`."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.errors import UserError

_MOST_BYTES = 4 * 2**30


class ResidentImages:
    def __init__(self, images: LabelledImages, size: int) -> None:
        self._images, self._size = images, size
        self._pixels: Tensor | None = None  # uint8 [N, 3, H, W]

    def __getstate__(self) -> dict[str, Any]:
        """A loader's workers only draw random numbers, and need no pixels."""
        return vars(self) | {"_pixels": None}

    @cached_property
    def header(self) -> Image.Image:
        """The first image's, whose size all others have."""
        return self._images.header(0, self._images.read(0))

    def load(self) -> Tensor:
        if self._pixels is None:
            self._pixels = self._decode_all()
        return self._pixels

    def _decode_all(self) -> Tensor:
        images, (width, height) = self._images, self.header.size
        if max(width, height) > self._size or len(images) * 3 * width * height > _MOST_BYTES:
            raise UserError(
                f"data.pipeline=resident is for up to {_MOST_BYTES / 2**30:g} GiB of images that are no larger than "
                f"the model's {self._size} px, and these are {len(images):,} of {width}×{height}; "
                "use data.pipeline=fast."
            )
        pixels = np.empty((len(images), height, width, 3), dtype=np.uint8)
        for index in range(len(images)):
            image = images.decode(index)
            if image.size != (width, height):
                raise UserError(
                    f"data.pipeline=resident needs images of one size, but {images.name(0)} is {width}×{height} and "
                    f"{images.name(index)} is {image.width}×{image.height}; use data.pipeline=fast."
                )
            pixels[index] = np.asarray(image)
        return torch.from_numpy(pixels).permute(0, 3, 1, 2)

    def crops(self, rows: Tensor) -> Tensor:
        """uint8 [B, 3, S, S]. `rows` is [B, 5], on the device: an image's index, and then its `Box`."""
        self._pixels = self.load().to(rows.device)
        full_height, full_width = self._pixels.shape[2:]
        top, left, height, width = rows[:, 1:].float().unbind(1)
        zero = torch.zeros_like(top)
        # From a place in the crop to its place in the image, where both span −1 to 1.
        across = width / full_width, zero, (2 * left + width) / full_width - 1
        down = zero, height / full_height, (2 * top + height) / full_height - 1
        matrices = torch.stack([*across, *down], 1).view(-1, 2, 3)
        grid = affine_grid(matrices, [len(rows), 3, self._size, self._size], align_corners=False)
        chosen = self._pixels.index_select(0, rows[:, 0]).float()
        return grid_sample(chosen, grid, "bicubic", "border", align_corners=False).round().clamp(0, 255).to(torch.uint8)

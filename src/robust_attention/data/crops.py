"""Images as they are scored: resized and cropped, as bytes from 0 to 255."""

from collections.abc import Callable

from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import Dataset

from robust_attention.data.images import LabelledImages
from robust_attention.errors import UserError

Crop = Callable[[Image.Image], Tensor]


def evaluation_crop(size: int, crop_fraction: float, interpolation: str, crop_mode: str) -> Crop:
    """From an image to uint8 [3, size, size]."""
    return create_transform(
        size, crop_pct=crop_fraction, interpolation=interpolation, crop_mode=crop_mode, normalize=False
    )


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

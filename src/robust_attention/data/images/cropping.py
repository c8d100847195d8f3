"""The crop that a model's images are scored on."""

from collections.abc import Callable
from functools import partial

from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import InterpolationMode

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.errors import UserError

Crop = Callable[[Image.Image], Tensor]


def evaluation_crop(size: int, crop_fraction: float, interpolation: str, crop_mode: str) -> Crop:
    """From an image to uint8 [3, size, size]. `crop_mode` is one of timm's, or `hf_center` or `hf_squash`."""
    if crop_mode.startswith("hf_"):
        side = round(size / crop_fraction)
        return partial(_as_transformers, size, [side] if crop_mode == "hf_center" else [side, side], interpolation)
    return create_transform(
        size, crop_pct=crop_fraction, interpolation=interpolation, crop_mode=crop_mode, normalize=False
    )


def _as_transformers(size: int, resized: list[int], interpolation: str, image: Image.Image) -> Tensor:
    """It resizes a tensor, and rounds the crop's corner down, where timm rounds it to the nearest pixel."""
    from torchvision.transforms.v2.functional import pil_to_tensor, resize

    pixels = resize(pil_to_tensor(image), resized, InterpolationMode(interpolation))
    top, left = ((length - size) // 2 for length in pixels.shape[1:])
    return pixels[:, top : top + size, left : left + size]


class CroppedImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, images: LabelledImages, crop: Crop) -> None:
        self._images, self._crop = images, crop

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._crop(self._images.decode(index)), int(self._images.labels[index])


def distorted(distort: Callable[[Tensor, int], Tensor], pixels: Tensor, index: int) -> Tensor:
    result = distort(pixels, index)
    if not isinstance(result, Tensor) or (result.dtype, result.shape) != (pixels.dtype, pixels.shape):
        raise UserError(
            f"A suite's distort must return what it is given: a uint8 tensor of shape {list(pixels.shape)}."
        )
    return result

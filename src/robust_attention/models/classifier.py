"""An image model together with its classes and preprocessing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `image_size / crop_fraction`, crop the centre, and normalise. The names are timm's."""

    image_size: int
    crop_fraction: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)


class ImageModel(nn.Module):
    """Takes RGB in [0, 1] and normalises inside, so that an attack's budget is in pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, classes: Sequence[str], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.classes = tuple(classes)
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class ImageClassifier(ImageModel):
    def __init__(self, network: nn.Module, classes: Sequence[str], preprocessing: Preprocessing) -> None:
        super().__init__(network, classes, preprocessing.mean, preprocessing.std)
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))

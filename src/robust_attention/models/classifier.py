"""An image model together with its classes and preprocessing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from robust_attention.data.images.dataset import standard_spelling
from robust_attention.errors import UserError, first_line
from robust_attention.models.base import Backbone, Model


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `image_size / crop_fraction`, crop the centre, and normalise. The names are timm's."""

    image_size: int
    crop_fraction: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)


class ImageModel(Model):
    """Takes RGB in [0, 1] and normalises inside, so that an attack's budget is in pixels.

    `classes` has the data's own names. `class_ids` has their WordNet ids where those are known, and is what suites use.
    """

    reads = "images"
    preprocessing_class: ClassVar[type]
    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, classes: Sequence[str], preprocessing: Any, class_ids: Sequence[str] | None = None
    ) -> None:
        super().__init__(network)
        self.classes, self.preprocessing = standard_spelling(classes), preprocessing
        self.class_ids = self.classes if class_ids is None else standard_spelling(class_ids)
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(preprocessing.std).view(-1, 1, 1), persistent=False)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def normalisation(self) -> dict[str, Any]:
        return {"mean": self.preprocessing.mean, "std": self.preprocessing.std}

    def stored(self) -> dict[str, Any]:
        ids = {} if self.class_ids == self.classes else {"class_ids": list(self.class_ids)}
        return {"classes": list(self.classes), **ids, "preprocessing": asdict(self.preprocessing)}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], build: Callable[[int], Backbone]) -> Self:
        classes, view = stored["classes"], cls.preprocessing_class(**stored["preprocessing"])
        return cls(build(len(classes)), classes, view, stored.get("class_ids"))

    def run_example(self, device: torch.device) -> None:
        size = self.preprocessing.image_size
        self(torch.zeros(1, 3, size, size, device=device))

    def probe_input(self, device: torch.device) -> Tensor:
        size = self.preprocessing.image_size
        return torch.rand(2, 3, size, size).to(device)

    def head_rows(self, source: "ImageModel") -> list[int] | None:
        for own, theirs in ((self.classes, source.classes), (self.class_ids, source.class_ids)):
            known = {name: row for row, name in enumerate(theirs)}
            if known.keys() >= set(own):
                return [known[name] for name in own]
        return None


class ImageClassifier(ImageModel):
    """From RGB in [0, 1], [B, 3, S, S], to logits [B, classes]."""

    default_task = "imagenet"
    preprocessing_class = Preprocessing
    preprocessing: Preprocessing

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))

    def probe(self, device: torch.device) -> Tensor:
        """Also checks that a user's module gives a logit for each class."""
        size = self.preprocessing.image_size
        try:
            logits = super().probe(device)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UserError(
                f"The model fails on float32 images of shape [2, 3, {size}, {size}] ({first_line(error)}); "
                "check image_size."
            ) from error
        if not isinstance(logits, Tensor):
            raise UserError(
                f"The model returns a {type(logits).__name__}; wrap it in a module that returns the logits."
            )
        if logits.shape != (2, len(self.classes)):
            raise UserError(
                f"For 2 images the model returns {list(logits.shape)}, and classes names {len(self.classes):,}; "
                "give one class for each logit, in their order."
            )
        return logits

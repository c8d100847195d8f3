"""Cells of labelled images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from robust_attention.data.images.cropping import Crop
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.decoding import exif_orientation
from robust_attention.data.images.sources import ImageArray
from robust_attention.hardware import autocast
from robust_attention.models import ImageClassifier
from robust_attention.robustness.cells.pixels import PixelCell, data_hash
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.trials import ClassificationOutcome, EvalContext, Outcome, calibration_error
from robust_attention.runs.records import pack_predictions


class MaskedClassifier(nn.Module):
    """Float32 logits of some of a model's classes, so that the others are gone before any argmax or loss."""

    def __init__(self, model: ImageClassifier, classes: Sequence[str], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.classes, self.dtype = model, tuple(classes), dtype
        place = {name: index for index, name in enumerate(model.class_ids)}
        self.columns = torch.tensor([place[name] for name in classes], device=model.mean.device)

    def around(self, other: ImageClassifier) -> Self:
        return type(self)(other, self.classes, self.dtype)

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self.dtype):
            return self.model(images)[:, self.columns].float()


@dataclass(frozen=True)
class _ImageSamples(Dataset[tuple[Tensor, int, int, int, bool]]):
    """The pixels, the label, the index, a checksum, and whether a viewer would turn the image."""

    images: LabelledImages
    crop: Crop

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, int, bool]:
        images = self.images
        content = images.read(index)
        image = images.decode(index, content)
        pixels = self.crop(image)
        checksum = images.checksum(index, content, image)
        return pixels, int(images.labels[index]), index, checksum, exif_orientation(image) is not None


@dataclass(frozen=True)
class _ArraySamples(Dataset[tuple[Tensor, int, int, int, bool]]):
    """The same of an RGB array whose images need no crop, such as CIFAR's. Pillow would take five times as long."""

    images: LabelledImages
    array: ImageArray

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, int, bool]:
        images = self.images
        pixels = torch.from_numpy(self.array.pixels[images.positions[index]].transpose(2, 0, 1).copy())
        return pixels, int(images.labels[index]), index, images.checksum(index, images.read(index)), False


@dataclass(frozen=True, kw_only=True)
class ImageOutcome(ClassificationOutcome):
    """`data` covers the images and their classes, in any order."""

    top5_correct: int = 0
    zero_gradients: int | None = None
    confidence: list[float] | None = None  # for detection, where accuracy means nothing
    turned: int = 0  # as their EXIF tags say
    left_sideways: int = 0  # although they are no benchmark's

    @property
    def protocol(self) -> dict[str, Any]:
        return {"exif_rotation": True} if self.turned else {}

    def warnings(self) -> list[str]:
        sideways = (
            f"{self.left_sideways:,} images are scored as they are stored, though their EXIF tag turns them, since "
            "data.exif_rotation is false for this run or this command; data.exif_rotation=true turns them."
        )
        return super().warnings() + ([sideways] if self.left_sideways else [])

    @property
    def metrics(self) -> dict[str, float]:
        if self.confidence is not None:
            return {}
        top1, top5 = (100 * count / self.samples for count in (self.correct.count("1"), self.top5_correct))
        return {"top1": top1, "top5": top5, **self.calibration}

    def summary(self) -> dict[str, Any]:
        return super().summary() | ({} if self.zero_gradients is None else {"zero_gradients": self.zero_gradients})

    def per_sample(self) -> dict[str, Any]:
        if self.confidence is None:
            return super().per_sample()
        return {"confidence": self.confidence, "indices": self.indices, "population": self.population}


@dataclass(frozen=True, kw_only=True)
class ImageCell(PixelCell):
    """`options` must tell its crop, distortion and attack from any other."""

    outcome_type: ClassVar[type[Outcome]] = ImageOutcome

    images: Callable[[], LabelledImages]  # its classes are the logits that count
    keep_confidence: bool = False

    @cached_property
    def _place(self) -> str:
        return self.images().place()

    def identity(self, model: ImageClassifier) -> Any:
        view = asdict(model.preprocessing)
        return [model.class_ids, view, self._place, self.subset, self.options, self.keep_confidence]

    def data(self) -> LabelledImages:
        return self.images()

    def checksums(self) -> Callable[[int], int]:
        images = self.images()

        def checksum(index: int) -> int:
            content = images.read(index)
            return images.checksum(index, content, images.decode(index, content, reduction=8))

        return checksum

    def samples(self, model: ImageClassifier) -> _ImageSamples | _ArraySamples:
        images, view = self.images(), model.preprocessing
        source, is_whole = images.source, self.crop is None and view.crop_fraction == 1
        if (
            is_whole
            and isinstance(source, ImageArray)
            and source.pixels.shape[1:] == (view.image_size, view.image_size, 3)
        ):
            return _ArraySamples(images, source)
        return _ImageSamples(images, self.crop or model_crop(model))

    def samples_identity(self, model: ImageClassifier) -> Any:
        view = model.preprocessing
        crop = [view.image_size, view.crop_fraction, view.interpolation, view.crop_mode]
        return [self._place, self.subset, crop, None if self.crop is None else self.options]

    def wrap(self, model: ImageClassifier, context: EvalContext) -> MaskedClassifier:
        return MaskedClassifier(model, self.images().classes, context.dtype)

    def step(self, model: MaskedClassifier, inputs: Any, context: EvalContext) -> dict[str, Tensor]:
        """An image whose logits are not finite counts as wrong."""
        images, labels, indices, checksums, oriented = inputs
        images, no_gradient = self.attacked(model, images, labels, indices)
        logits = model(images)
        finite = logits.isfinite().all(1)
        correct = finite & (logits.argmax(1) == labels)
        best_five = logits.topk(min(5, logits.shape[1])).indices
        return {
            "finite": finite,
            "correct": correct,
            "prediction": logits.argmax(1).where(finite, -1),
            "top5": correct | (finite & (best_five == labels[:, None]).any(1)),
            "confidence": logits.softmax(1).amax(1).nan_to_num(0),
            "checksum": checksums,
            "oriented": oriented,
            **({} if no_gradient is None else {"no_gradient": no_gradient}),
        }

    def outcome(self, values: Mapping[str, Any], title: str) -> ImageOutcome:
        correct = values["correct"]
        return ImageOutcome(
            **self.shared_fields(values, values["prediction"]),
            correct="".join(np.where(correct, "1", "0")),
            top5_correct=int(values["top5"].sum()),
            ece=calibration_error(np.where(values["finite"], values["confidence"], np.nan), correct),
            non_finite=int((~values["finite"]).sum()),
            zero_gradients=int(values["no_gradient"].sum()) if "no_gradient" in values else None,
            confidence=values["confidence"].tolist() if self.keep_confidence else None,
        )

    def shared_fields(self, values: Mapping[str, Any], predictions: Iterable[int]) -> dict[str, Any]:
        """Those that every outcome of images has."""
        images, oriented = self.images(), int(values["oriented"].sum())
        return {
            "indices": None if len(values["checksum"]) == len(images) else self.indices(),
            "predictions": pack_predictions(images.classes, images.labels[self.indices()], predictions),
            "population": images.fingerprint(),
            "data": data_hash(values["checksum"]),
            "turned": oriented if images.exif_rotation else 0,
            "left_sideways": oriented if images.exif_rotation is False else 0,
        }

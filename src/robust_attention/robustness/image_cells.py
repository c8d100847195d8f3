"""Cells of labelled images: each is scored once, at any batch size, on any number of ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from robust_attention.data.images.cropping import Crop
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.decoding import exif_orientation
from robust_attention.models import ImageClassifier
from robust_attention.robustness.calibration import calibration_error
from robust_attention.robustness.passes import Attack, PixelCell
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.trials import ClassificationOutcome, EvalContext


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
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(images)[:, self.columns].float()


@dataclass(frozen=True)
class _Samples(Dataset[tuple[Tensor, int, int, int, bool]]):
    """The pixels, the label, the index, a checksum, and whether a viewer would turn the image."""

    images: LabelledImages
    crop: Crop

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, int, bool]:
        images = self.images
        content = images.read(index)
        image = images.decode(index, content)
        pixels = self.crop(image)
        mark = images.checksum(index, content, image)
        return pixels, int(images.labels[index]), index, mark, exif_orientation(image) is not None


@dataclass(frozen=True, kw_only=True)
class ImageOutcome(ClassificationOutcome):
    """`data` covers the images and their classes, in any order."""

    top5_correct: int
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
        found = {"correct": self.correct} if self.confidence is None else {"confidence": self.confidence}
        return {**found, "indices": self.indices, "population": self.population}


@dataclass(frozen=True, kw_only=True)
class ImageCell(PixelCell):
    """`options` must tell its crop, distortion and attack from any other."""

    outcome_type = ImageOutcome
    unit = "images"

    images: Callable[[], LabelledImages]  # its classes are the logits that count
    crop: Crop | None = None  # in place of the model's own
    keep_confidence: bool = False

    @cached_property
    def _place(self) -> str:
        return self.images().place()

    def identity(self, model: ImageClassifier) -> Any:
        return self._identity(model, self._place)

    def _identity(self, model: ImageClassifier, stamp: str) -> Any:
        return [model.class_ids, asdict(model.preprocessing), stamp, self.subset, self.options, self.keep_confidence]

    def data(self) -> LabelledImages:
        return self.images()

    def checksums(self) -> Callable[[int], int]:
        images = self.images()

        def checksum(index: int) -> int:
            content = images.read(index)
            return images.checksum(index, content, images.decode(index, content, reduction=8))

        return checksum

    def has_data_of(self, outcome: Mapping[str, Any]) -> bool:
        # A cell that does not say how many images it turned cannot give its protocol.
        return ("turned" in outcome or not self.images().exif_rotation) and super().has_data_of(outcome)

    def samples(self, model: ImageClassifier) -> _Samples:
        return _Samples(self.images(), self.crop or model_crop(model))

    def samples_identity(self, model: ImageClassifier) -> Any:
        view = model.preprocessing
        crop = [view.image_size, view.crop_fraction, view.interpolation, view.crop_mode]
        return [self._place, self.subset, crop, None if self.crop is None else self.options]

    def tally(self, model: ImageClassifier, context: EvalContext) -> "_Tally":
        masked = MaskedClassifier(model, self.images().classes, context.dtype)
        return _Tally(masked, self.attack, len(self.indices()))

    def outcome(self, shares: list[dict[str, np.ndarray]], title: str) -> ImageOutcome:
        images, parts = self.images(), [part for part in shares if part]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(columns["index"])
        certainty = np.where(columns["finite"], columns["confidence"], np.nan)
        oriented = int(columns["oriented"].sum())
        return ImageOutcome(
            correct="".join(np.where(columns["correct"][order], "1", "0")),
            indices=None if len(order) == len(images) else columns["index"][order].tolist(),
            population=images.fingerprint(),
            data=f"{columns['mark'].astype(np.uint64).sum():016x}",
            top5_correct=int(columns["top5"].sum()),
            ece=calibration_error(certainty[order], columns["correct"][order]),
            non_finite=int((~columns["finite"]).sum()),
            zero_gradients=int(columns["flat"].sum()) if "flat" in columns else None,
            confidence=columns["confidence"][order].tolist() if self.keep_confidence else None,
            turned=oriented if images.exif_rotation else 0,
            left_sideways=oriented if images.exif_rotation is False else 0,
        )


class _Tally:
    """A few numbers for each image.

    They are filled in on the device, so that no batch waits for it. Their tensors are made at once, because small
    ones kept between large batches fragment the heap until it holds them all.
    """

    def __init__(self, model: MaskedClassifier, attack: Attack | None, most: int) -> None:
        self._model, self._attack, self._most = model, attack, most
        self._columns: dict[str, Tensor] = {}
        self._done = 0

    def add(self, inputs: Tensor, targets: Tensor, *details: Tensor) -> None:
        found = dict(zip(("index", "mark", "oriented"), details, strict=True))
        if self._attack is not None:
            inputs, flat = self._attack(self._model, inputs, targets, found["index"].tolist())
            if flat is not None:
                found["flat"] = flat
        with torch.no_grad():
            found |= _judge(self._model(inputs), targets)
        for name, values in found.items():
            if name not in self._columns:
                self._columns[name] = values.new_empty(self._most)
            self._columns[name][self._done : self._done + len(targets)] = values
        self._done += len(targets)

    def result(self) -> dict[str, np.ndarray]:
        return {name: values[: self._done].cpu().numpy() for name, values in self._columns.items()}


def _judge(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """An image whose logits are not finite counts as wrong."""
    finite = logits.isfinite().all(1)
    best_five = logits.topk(min(5, logits.shape[1])).indices
    correct = finite & (logits.argmax(1) == labels)
    return {
        "finite": finite,
        "correct": correct,
        "top5": correct | (finite & (best_five == labels[:, None]).any(1)),
        "confidence": logits.softmax(1).amax(1).nan_to_num(0),
    }

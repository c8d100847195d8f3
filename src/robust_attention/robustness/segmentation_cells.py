"""Cells of images with masks. Corruptions, attacks and scoring all act at each image's own size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor, nn

from robust_attention.data.segmentation.dataset import SegmentationDataset, mmseg
from robust_attention.data.segmentation.transforms import WholeImages
from robust_attention.models import SegmentationModel
from robust_attention.robustness.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.robustness.passes import Attack, PixelCell
from robust_attention.robustness.trials import EvalContext, Outcome

_WIDTH, _TALLEST = 224, 320
_LEGEND_WIDTH, _LINE, _GAP = 140, 15, 4
_TITLES = ("image", "prediction", "truth")


def draw_row(
    image: Tensor, predicted: Tensor, targets: Tensor, classes: Sequence[str], palette: np.ndarray
) -> Image.Image:
    """From RGB [3, H, W] in [0, 1] and two maps of classes. Unlabelled pixels are black."""
    height, width = targets.shape
    factor = min(_WIDTH / width, _TALLEST / height)
    size = max(1, round(width * factor)), max(1, round(height * factor))
    colours = np.vstack([np.resize(palette, (len(classes), 3)), np.zeros((1, 3), np.uint8)])
    maps = [labels.masked_fill(labels < 0, len(classes)).cpu().numpy() for labels in (predicted, targets)]
    photo = (255 * image.clamp(0, 1)).round().to(torch.uint8).permute(1, 2, 0).cpu().numpy()
    panels = [Image.fromarray(photo).resize(size, Image.Resampling.LANCZOS)]
    panels += [Image.fromarray(colours[labels]).resize(size, Image.Resampling.NEAREST) for labels in maps]

    row = Image.new("RGB", (3 * (_WIDTH + _GAP) + _LEGEND_WIDTH, size[1] + _GAP), "white")
    for column, panel in enumerate(panels):
        row.paste(panel, (column * (_WIDTH + _GAP), 0))
    areas = np.bincount(np.concatenate(maps, axis=None), minlength=len(classes))[: len(classes)]
    largest = [label for label in np.argsort(-areas, kind="stable")[: size[1] // _LINE] if areas[label]]
    pen, left = ImageDraw.Draw(row), 3 * (_WIDTH + _GAP)
    for line, label in enumerate(largest):
        pen.rectangle((left, line * _LINE + 2, left + 10, line * _LINE + 12), tuple(colours[label]), "black")
        pen.text((left + 15, line * _LINE), classes[label], "black", ImageFont.load_default(11))
    return row


def stack_rows(rows: Sequence[Image.Image], title: str) -> Image.Image:
    top = 2 * _LINE + _GAP
    sheet = Image.new("RGB", (rows[0].width, top + sum(row.height for row in rows)), "white")
    pen = ImageDraw.Draw(sheet)
    pen.text((0, 0), title, "black", ImageFont.load_default(12))
    for column, heading in enumerate(_TITLES):
        pen.text((column * (_WIDTH + _GAP), _LINE), heading, "dimgray", ImageFont.load_default(12))
    for row in rows:
        sheet.paste(row, (0, top))
        top += row.height
    return sheet


_PICTURED_IMAGES = 3


class WindowedModel(nn.Module):
    """Float32 logits, by one way of sliding the window."""

    def __init__(self, model: SegmentationModel, inference: Mapping[str, Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.inference, self.dtype = model, inference, dtype

    def around(self, other: SegmentationModel) -> Self:
        """Its windows overlap by the same share."""
        stride = self.inference["stride"] * other.preprocessing.image_size // self.model.preprocessing.image_size
        return type(self)(other, {**self.inference, "stride": max(stride, 1)}, self.dtype)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(images, **self.inference).float()


@dataclass(frozen=True, kw_only=True)
class SegmentationOutcome(Outcome):
    main_metric = "miou"

    counts: dict[str, list[int]]  # a `ClassCounts`
    correct_pixels: list[int]  # for each image scored
    indices: list[int] | None  # those images' places among all; None if all were scored
    population: str  # the fingerprint of all
    zero_gradients: int | None = None

    @property
    def samples(self) -> int:
        return len(self.correct_pixels)

    @property
    def metrics(self) -> dict[str, float]:
        return ClassCounts(**self.counts).metrics()

    def iou(self) -> np.ndarray:
        return ClassCounts(**self.counts).iou()

    def summary(self) -> dict[str, Any]:
        flat = {} if self.zero_gradients is None else {"zero_gradients": self.zero_gradients}
        return super().summary() | {"classes_in_mean": int(np.isfinite(self.iou()).sum())} | flat

    def per_sample(self) -> dict[str, Any]:
        return {"correct_pixels": self.correct_pixels, "indices": self.indices, "population": self.population}


class _Scored(NamedTuple):
    place: int
    mark: int
    correct_pixels: int
    finite: bool
    flat: bool | None
    picture: Image.Image | None


@dataclass(frozen=True, kw_only=True)
class SegmentationCell(PixelCell):
    outcome_type = SegmentationOutcome
    unit = "images"
    batch_size = 1  # The images differ in size.

    scenes: SegmentationDataset
    inference: Mapping[str, Any]  # the model's `stride`, `scales` and `flip`

    def identity(self, model: SegmentationModel) -> Any:
        return self._identity(model, self.scenes.place())

    def _identity(self, model: SegmentationModel, stamp: str) -> Any:
        own = self.scenes.mask_classes.settings()
        return [asdict(model.preprocessing), stamp, self.inference, self.subset, self.options, *([own] if own else [])]

    def data(self) -> SegmentationDataset:
        return self.scenes

    def checksums(self) -> Callable[[int], int]:
        return lambda index: self.scenes.checksum(self.scenes.read(index))

    def samples(self, model: SegmentationModel) -> WholeImages:
        return WholeImages(self.scenes)

    def samples_identity(self, model: SegmentationModel) -> Any:
        return [self.scenes.place(), self.subset, self.scenes.mask_classes.settings()]

    def tally(self, model: SegmentationModel, context: EvalContext) -> "_Tally":
        indices = self.indices()
        pictured = indices[:: max(1, len(indices) // _PICTURED_IMAGES)][:_PICTURED_IMAGES]
        return _Tally(WindowedModel(model, self.inference, context.dtype), self.attack, pictured)

    def outcome(self, shares: list[tuple[Tensor, list[_Scored]]], title: str) -> SegmentationOutcome:
        count, indices = len(self.scenes), self.indices()
        scored = sorted((one for _, share in shares for one in share), key=lambda one: one.place)
        return SegmentationOutcome(
            counts=asdict(ClassCounts.of(torch.stack([matrix for matrix, _ in shares]).sum(0))),
            correct_pixels=[one.correct_pixels for one in scored],
            indices=None if len(indices) == count else indices,
            population=self.scenes.fingerprint(),
            data=f"{sum(one.mark for one in scored) % 2**64:016x}",
            non_finite=sum(not one.finite for one in scored),
            zero_gradients=None if scored[0].flat is None else sum(bool(one.flat) for one in scored),
            picture=stack_rows([one.picture for one in scored if one.picture], title),
        )


class _Tally:
    def __init__(self, model: WindowedModel, attack: Attack | None, pictured: list[int]) -> None:
        self._model, self._attack, self._pictured = model, attack, pictured
        self._classes = model.model.classes
        self._total = torch.zeros(len(self._classes), len(self._classes) + 1, dtype=torch.int64)
        self._scored: list[_Scored] = []

    def add(self, inputs: Tensor, targets: Tensor, *details: Tensor) -> None:
        (index, mark), flat = map(int, details), None
        if self._attack is not None:
            inputs, flat = self._attack(self._model, inputs, targets, [index])
        with torch.no_grad():
            predicted = predict(self._model(inputs))
        matrix = confusion_matrix(predicted, targets, len(self._classes)).cpu()
        self._total += matrix
        picture = None
        if index in self._pictured:
            picture = draw_row(inputs[0], predicted[0], targets[0], self._classes, mmseg().PALETTE)
        # An image without a label has no gradient, and hides none.
        no_gradient = None if flat is None else bool(flat) and bool(matrix.any())
        self._scored.append(_Scored(index, mark, int(matrix.trace()), not matrix[:, -1].any(), no_gradient, picture))

    def result(self) -> tuple[Tensor, list[_Scored]]:
        return self._total, self._scored

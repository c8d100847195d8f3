"""Cells of images with masks. Corruptions, attacks and scoring all act at each image's own size."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from robust_attention.data.segmentation.dataset import SegmentationDataset, mmseg
from robust_attention.data.segmentation.transforms import WholeImages
from robust_attention.hardware import autocast
from robust_attention.models import SegmentationModel
from robust_attention.robustness.cells.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.robustness.cells.pixels import PixelCell, data_hash
from robust_attention.robustness.cells.scene_pictures import draw_row, stack_rows
from robust_attention.robustness.trials import EvalContext, Outcome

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
        with autocast(images.device, self.dtype):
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


@dataclass(frozen=True, kw_only=True)
class SegmentationCell(PixelCell):
    outcome_type = SegmentationOutcome
    batch_size = 1  # The images differ in size.
    summed = ("confusion",)

    scenes: SegmentationDataset
    inference: Mapping[str, Any]  # the model's `stride`, `scales` and `flip`

    def identity(self, model: SegmentationModel) -> Any:
        return [asdict(model.preprocessing), self.samples_identity(model), self.inference, self.options]

    def data(self) -> SegmentationDataset:
        return self.scenes

    def checksums(self) -> Callable[[int], int]:
        return lambda index: self.scenes.checksum(self.scenes.read(index))

    def samples(self, model: SegmentationModel) -> WholeImages:
        return WholeImages(self.scenes)

    def samples_identity(self, model: SegmentationModel) -> Any:
        return [self.scenes.place(), self.subset, self.scenes.mask_classes.settings()]

    def wrap(self, model: SegmentationModel, context: EvalContext) -> WindowedModel:
        return WindowedModel(model, self.inference, context.dtype)

    def step(self, model: WindowedModel, inputs: Any, context: EvalContext) -> dict[str, Any]:
        images, targets, indices, checksums = inputs
        images, no_gradient = self.attacked(model, images, targets, indices)
        predicted, classes = predict(model(images)), model.model.classes
        matrix = confusion_matrix(predicted, targets, len(classes)).cpu()
        picture = None
        if int(indices) in self._pictured:
            picture = draw_row(images[0], predicted[0], targets[0], classes, mmseg().PALETTE)
        return {
            "confusion": matrix,
            "correct_pixels": [int(matrix.trace())],
            "finite": [not matrix[:, -1].any()],
            "checksum": checksums,
            "picture": [picture],
            # An image without a label has no gradient, and hides none.
            **({} if no_gradient is None else {"no_gradient": [bool(no_gradient) and bool(matrix.any())]}),
        }

    @cached_property
    def _pictured(self) -> list[int]:
        indices = self.indices()
        return indices[:: max(1, len(indices) // _PICTURED_IMAGES)][:_PICTURED_IMAGES]

    def outcome(self, values: Mapping[str, Any], title: str) -> SegmentationOutcome:
        indices = self.indices()
        return SegmentationOutcome(
            counts=asdict(ClassCounts.of(torch.from_numpy(values["confusion"]))),
            correct_pixels=values["correct_pixels"],
            indices=None if len(indices) == len(self.scenes) else indices,
            population=self.scenes.fingerprint(),
            data=data_hash(values["checksum"]),
            non_finite=values["finite"].count(False),
            zero_gradients=sum(values["no_gradient"]) if "no_gradient" in values else None,
            picture=stack_rows([row for row in values["picture"] if row is not None], title),
        )

"""Cells of images with masks. Corruptions, attacks and scoring all act at each image's own size."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from robust_attention.data.scene_crops import WholeScenes
from robust_attention.data.scenes import Scenes, mmseg
from robust_attention.models import SegmentationModel
from robust_attention.robustness.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.robustness.image_cells import Attack, Distortion, Subset
from robust_attention.robustness.old_cells import data_checksum, old_stamp
from robust_attention.robustness.pictures import draw_row, stack_rows
from robust_attention.robustness.scorer import Scorer
from robust_attention.robustness.trials import Cell, Outcome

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
class SceneOutcome(Outcome):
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
class SceneCell(Cell):
    """`options` must tell its distortion and attack from any other."""

    outcome_type = SceneOutcome
    unit = "images"

    scenes: Scenes
    inference: Mapping[str, Any]  # the model's `stride`, `scales` and `flip`
    subset: Subset | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    distort: Distortion | None = None
    attack: Attack | None = None

    def identity(self, model: SegmentationModel) -> Any:
        return self._identity(model, self.scenes.stamp())

    def old_identity(self, model: SegmentationModel, populations: Collection[str]) -> Any:
        return self._identity(model, old_stamp(self.scenes)) if self.scenes.fingerprint() in populations else None

    def _identity(self, model: SegmentationModel, stamp: str) -> Any:
        return [asdict(model.preprocessing), stamp, self.inference, self.subset, self.options]

    def has_data_of(self, outcome: Mapping[str, Any]) -> bool:
        scenes = self.scenes
        return outcome["data"] == data_checksum(scenes, self._indices(), lambda at: scenes.checksum(scenes.read(at)))

    def _indices(self) -> list[int]:
        count = len(self.scenes)
        return list(range(count)) if self.subset is None else self.subset.indices(count).tolist()

    def score(self, model: SegmentationModel, scorer: Scorer, title: str) -> SceneOutcome:
        count, indices = len(self.scenes), self._indices()
        shares = scorer.ranks.on_each(lambda: self._run(model, scorer, indices, title))
        scored = sorted((one for _, share in shares for one in share), key=lambda one: one.place)
        return SceneOutcome(
            counts=asdict(ClassCounts.of(torch.stack([matrix for matrix, _ in shares]).sum(0))),
            correct_pixels=[one.correct_pixels for one in scored],
            indices=None if len(indices) == count else indices,
            population=self.scenes.fingerprint(),
            data=f"{sum(one.mark for one in scored) % 2**64:016x}",
            non_finite=sum(not one.finite for one in scored),
            zero_gradients=None if scored[0].flat is None else sum(bool(one.flat) for one in scored),
            picture=stack_rows([one.picture for one in scored if one.picture], title),
        )

    def _run(
        self, model: SegmentationModel, scorer: Scorer, indices: Sequence[int], title: str
    ) -> tuple[Tensor, list[_Scored]]:
        device, classes = scorer.ranks.device, len(model.classes)
        windowed = WindowedModel(model, self.inference, scorer.dtype)
        pictured = indices[:: max(1, len(indices) // _PICTURED_IMAGES)][:_PICTURED_IMAGES]
        total, scored = torch.zeros(classes, classes + 1, dtype=torch.int64), []
        # One at a time, for their sizes differ.
        batches = replace(scorer, batch_size=1).own_batches(WholeScenes(self.scenes, self.distort), indices, title)
        for pixels, targets, index, mark in batches:
            inputs, targets, flat = pixels.to(device).float() / 255, targets.to(device), None
            if self.attack is not None:
                inputs, flat = self.attack(windowed, inputs, targets, index.tolist())
            with torch.no_grad():
                predicted = predict(windowed(inputs))
            matrix = confusion_matrix(predicted, targets, classes).cpu()
            total += matrix
            picture = None
            if int(index) in pictured:
                picture = draw_row(inputs[0], predicted[0], targets[0], model.classes, mmseg().PALETTE)
            # An image without a label has no gradient, and hides none.
            no_gradient = None if flat is None else bool(flat) and bool(matrix.any())
            scored.append(
                _Scored(int(index), int(mark), int(matrix.trace()), not matrix[:, -1].any(), no_gradient, picture)
            )
        return total, scored

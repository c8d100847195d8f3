"""Cells of labelled images: each is scored once, at any batch size, on any number of ranks."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from robust_attention.core.caching import cached_json
from robust_attention.data.images.dataset import LabelledImages, reading_threads, warn_of_exif_rotation
from robust_attention.data.images.transforms import Crop, distorted
from robust_attention.data.sampling import fixed_order
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.models import ImageClassifier
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.trials import Cell, EvalContext, Outcome

log = logging.getLogger(__name__)


# The last look at an image set's files, before a cell of format version 1 is adopted under today's key.
#
# The answers are cached, so a set is read once however many runs have scored it.


_WORTH_ANNOUNCING = 1000


def old_stamp(images: LabelledImages | SegmentationDataset) -> str:
    def compute() -> dict[str, str]:
        if len(images) >= _WORTH_ANNOUNCING:
            log.info("Checking %s files once, to reuse the scores that are stored for them.", f"{len(images):,}")
        return {"stamp": images.old_stamp()}

    return cached_json("old_cells", images.stamp(), "check the files", compute)["stamp"]


def data_checksum(
    images: LabelledImages | SegmentationDataset, indices: list[int], checksum: Callable[[int], int]
) -> str:
    """The `data` of an outcome on those images. An old key alone may stand for another folder, or other pixels."""

    def compute() -> dict[str, str]:
        with reading_threads() as pool:
            return {"data": f"{sum(pool.map(checksum, indices)) % 2**64:016x}"}

    return cached_json("old_cells", [images.stamp(), indices], "check the files", compute)["data"]


# From uint8 [3, H, W] and the image's index to uint8 [3, H, W]. Runs in the loader's workers.
Distortion = Callable[[Tensor, int], Tensor]
# From a model, images in [0, 1], labels and the images' indices to attacked images and, if gradients were
# taken, which images had none.
Attack = Callable[[nn.Module, Tensor, Tensor, list[int]], tuple[Tensor, Tensor | None]]


class Subset(NamedTuple):
    """The same images for every model. A smaller subset of one seed lies within a larger one."""

    samples: int
    seed: int

    def indices(self, count: int) -> np.ndarray:
        return np.sort(fixed_order(count, "subset", self.seed)[: self.samples])


class MaskedClassifier(nn.Module):
    """Float32 logits of some of a model's classes, so that the others are gone before any argmax or loss."""

    def __init__(self, model: ImageClassifier, classes: Sequence[str], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.classes, self.dtype = model, tuple(classes), dtype
        place = {name: index for index, name in enumerate(model.classes)}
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
    distort: Distortion | None

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, int, bool]:
        images = self.images
        content = images.read(index)
        image = images.decode(index, content)
        pixels = self.crop(image)
        if self.distort is not None:
            pixels = distorted(self.distort, pixels, index)
        mark = images.checksum(index, content, image)
        return pixels, int(images.labels[index]), index, mark, images.is_left_sideways(image)


@dataclass(frozen=True, kw_only=True)
class ImageOutcome(Outcome):
    """`data` covers the images and their classes, in any order."""

    main_metric = "top1"

    correct: str  # "1" or "0" for each image scored
    indices: list[int] | None  # those images' places among all; None if all were scored
    population: str  # the fingerprint of all
    top5_correct: int
    zero_gradients: int | None = None
    confidence: list[float] | None = None  # for detection, where accuracy means nothing

    @property
    def samples(self) -> int:
        return len(self.correct)

    @property
    def metrics(self) -> dict[str, float]:
        if self.confidence is not None:
            return {}
        return {"top1": 100 * self.correct.count("1") / self.samples, "top5": 100 * self.top5_correct / self.samples}

    def summary(self) -> dict[str, Any]:
        return super().summary() | ({} if self.zero_gradients is None else {"zero_gradients": self.zero_gradients})

    def per_sample(self) -> dict[str, Any]:
        found = {"correct": self.correct} if self.confidence is None else {"confidence": self.confidence}
        return {**found, "indices": self.indices, "population": self.population}


@dataclass(frozen=True, kw_only=True)
class ImageCell(Cell):
    """`options` must tell its crop, distortion and attack from any other."""

    outcome_type = ImageOutcome
    unit = "images"

    images: Callable[[], LabelledImages]  # its classes are the logits that count
    subset: Subset | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    crop: Crop | None = None  # in place of the model's own
    distort: Distortion | None = None
    attack: Attack | None = None
    keep_confidence: bool = False

    def identity(self, model: ImageClassifier) -> Any:
        return self._identity(model, self.images().stamp())

    def old_identity(self, model: ImageClassifier, populations: Collection[str]) -> Any:
        images = self.images()
        return self._identity(model, old_stamp(images)) if images.fingerprint() in populations else None

    def _identity(self, model: ImageClassifier, stamp: str) -> Any:
        return [model.classes, asdict(model.preprocessing), stamp, self.subset, self.options, self.keep_confidence]

    def has_data_of(self, outcome: Mapping[str, Any]) -> bool:
        images = self.images()

        def checksum(index: int) -> int:
            content = images.read(index)
            return images.checksum(index, content, images.decode(index, content, reduction=8))

        return outcome["data"] == data_checksum(images, self._indices(images).tolist(), checksum)

    def _indices(self, images: LabelledImages) -> np.ndarray:
        return np.arange(len(images)) if self.subset is None else self.subset.indices(len(images))

    def score(self, model: ImageClassifier, context: EvalContext, title: str) -> ImageOutcome:
        images = self.images()
        indices = self._indices(images)
        shares = context.ranks.all_gather(lambda: self._run(model, context, images, indices.tolist(), title))
        parts = [part for part in shares if part]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(columns["index"])
        if columns["sideways"].any():
            warn_of_exif_rotation()
        return ImageOutcome(
            correct="".join(np.where(columns["correct"][order], "1", "0")),
            indices=None if len(indices) == len(images) else indices.tolist(),
            population=images.fingerprint(),
            data=f"{columns['mark'].astype(np.uint64).sum():016x}",
            top5_correct=int(columns["top5"].sum()),
            non_finite=int((~columns["finite"]).sum()),
            zero_gradients=int(columns["flat"].sum()) if "flat" in columns else None,
            confidence=columns["confidence"][order].tolist() if self.keep_confidence else None,
        )

    def _run(
        self, model: ImageClassifier, context: EvalContext, images: LabelledImages, indices: list[int], title: str
    ) -> dict[str, np.ndarray]:
        device = context.ranks.device
        masked = MaskedClassifier(model, images.classes, context.dtype)
        samples = _Samples(images, self.crop or model_crop(model), self.distort)
        # Filled in on the device, so that no batch waits for it; and made at once, because small arrays kept between
        # large batches fragment the heap until it holds them all.
        columns: dict[str, Tensor] = {}
        done = 0
        for pixels, labels, index, mark, sideways in context.own_batches(samples, indices, title):
            inputs, labels = pixels.to(device, non_blocking=True).float() / 255, labels.to(device, non_blocking=True)
            found = {"index": index, "mark": mark, "sideways": sideways}
            if self.attack is not None:
                inputs, flat = self.attack(masked, inputs, labels, index.tolist())
                found |= {} if flat is None else {"flat": flat}
            with torch.no_grad():
                found |= _judge(masked(inputs), labels)
            for name, values in found.items():
                if name not in columns:
                    columns[name] = values.new_empty(len(indices))
                columns[name][done : done + len(labels)] = values
            done += len(labels)
        return {name: values[:done].cpu().numpy() for name, values in columns.items()}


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

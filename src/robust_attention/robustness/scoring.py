"""Scores one cell: each image once, at any batch size, on any number of ranks."""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from tqdm import tqdm

from robust_attention.data.crops import Crop
from robust_attention.data.images import LabelledImages
from robust_attention.data.loading import make_loader
from robust_attention.models import ImageClassifier
from robust_attention.robustness.ranks import Ranks
from robust_attention.robustness.subject import model_crop
from robust_attention.robustness.trials import Cell, Distortion, Outcome


class MaskedClassifier(nn.Module):
    """Float32 logits of some of a model's classes, so that the others are gone before any argmax or loss."""

    def __init__(self, model: ImageClassifier, classes: Sequence[str], dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.model, self.classes, self.dtype = model, tuple(classes), dtype
        place = {name: index for index, name in enumerate(model.classes)}
        self.columns = torch.tensor([place[name] for name in classes], device=model.mean.device)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(images)[:, self.columns].float()


@dataclass(frozen=True)
class _Samples(Dataset[tuple[Tensor, int, int, int]]):
    images: LabelledImages
    crop: Crop
    distort: Distortion | None

    def __getitem__(self, index: int) -> tuple[Tensor, int, int, int]:
        content, label = self.images.read(index), int(self.images.labels[index])
        pixels = self.crop(self.images.decode(index, content))
        if self.distort is not None:
            pixels = self.distort(pixels, index)
        mark = hashlib.sha256(content + self.images.classes[label].encode(errors="surrogateescape")).digest()
        return pixels, label, index, int.from_bytes(mark[:7])


@dataclass(frozen=True)
class Scorer:
    ranks: Ranks
    batch_size: int = 128
    workers: int = 0
    dtype: torch.dtype = torch.float32

    def score(self, model: ImageClassifier, cell: Cell, images: LabelledImages, title: str) -> Outcome:
        indices = np.arange(len(images)) if cell.subset is None else cell.subset.indices(len(images))
        own = indices[self.ranks.index :: self.ranks.count].tolist()
        parts = [part for part in self.ranks.on_each(lambda: self._run(model, cell, images, own, title)) if part]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(columns["index"])
        return Outcome(
            correct="".join(np.where(columns["correct"][order], "1", "0")),
            indices=None if len(indices) == len(images) else indices.tolist(),
            population=images.fingerprint(),
            data=f"{columns['mark'].astype(np.uint64).sum():016x}",
            top5_correct=int(columns["top5"].sum()),
            non_finite=int((~columns["finite"]).sum()),
            zero_gradients=int(columns["flat"].sum()) if "flat" in columns else None,
            confidence=columns["confidence"][order].tolist() if cell.keep_confidence else None,
        )

    def _run(
        self, model: ImageClassifier, cell: Cell, images: LabelledImages, indices: list[int], title: str
    ) -> dict[str, np.ndarray]:
        device = self.ranks.device
        masked = MaskedClassifier(model, images.classes, self.dtype)
        samples = _Samples(images, cell.crop or model_crop(model), cell.distort)
        loader = make_loader(samples, indices, self.batch_size, self.workers, device)
        # Lists, because small arrays kept between large batches fragment the heap until it holds them all.
        columns: dict[str, list[float]] = defaultdict(list)
        hidden = True if self.ranks.index else None  # None: only on a terminal
        for pixels, labels, index, mark in tqdm(loader, title, leave=False, disable=hidden, file=sys.stdout):
            inputs, labels = pixels.to(device, non_blocking=True).float() / 255, labels.to(device)
            found = {"index": index, "mark": mark}
            if cell.attack is not None:
                inputs, flat = cell.attack(masked, inputs, labels, index.tolist())
                found |= {} if flat is None else {"flat": flat}
            with torch.no_grad():
                found |= _judge(masked(inputs), labels)
            for name, values in found.items():
                columns[name] += values.tolist()
        return {name: np.array(values) for name, values in columns.items()}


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

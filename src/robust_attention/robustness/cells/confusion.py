"""Segmentation's metrics, from one confusion matrix over all pixels of a set. All in percent."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from robust_attention.errors import UserError

ABSENT_CLASSES = (
    "mIoU leaves out a class that is in neither the masks nor the predictions, "
    "and mean accuracy one that is not in the masks."
)


def predict(logits: Tensor) -> Tensor:
    """Each pixel's class. Where the logits are not finite it is one past the last, and so wrong."""
    best, classes = logits.max(1)
    return classes.masked_fill(~best.isfinite(), logits.shape[1])


def confusion_matrix(predicted: Tensor, targets: Tensor, classes: int) -> Tensor:
    """Pixel counts, [true class, predicted class or none]. Negative targets are ignored."""
    labelled = targets >= 0
    pairs = targets[labelled] * (classes + 1) + predicted[labelled]
    return torch.bincount(pairs, minlength=classes * (classes + 1)).view(classes, classes + 1)


@dataclass(frozen=True)
class ClassCounts:
    """The diagonal and the margins of a confusion matrix."""

    correct: list[int]
    labelled: list[int]
    predicted: list[int]

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        if not matrix.any():
            raise UserError("No pixel of the scored masks has a label; give masks with labels from 1 to 150.")
        return cls(matrix.diagonal().tolist(), matrix.sum(1).tolist(), matrix.sum(0)[:-1].tolist())

    def iou(self) -> np.ndarray:
        """NaN for an absent class."""
        return _percent(self.correct, np.add(self.labelled, self.predicted) - self.correct)

    def metrics(self) -> dict[str, float]:
        return {
            "miou": float(np.nanmean(self.iou())),
            "mean_accuracy": float(np.nanmean(_percent(self.correct, np.array(self.labelled)))),
            "pixel_accuracy": 100 * sum(self.correct) / sum(self.labelled),
        }


def _percent(parts: list[int], wholes: np.ndarray) -> np.ndarray:
    return np.divide(100 * np.array(parts), wholes, out=np.full(len(parts), np.nan), where=wholes > 0)

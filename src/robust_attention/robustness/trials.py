"""What a suite asks to have scored. A trial becomes one record; a cell is one pass over some images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from robust_attention.data.crops import Crop
from robust_attention.data.images import LabelledImages
from robust_attention.data.subsets import fixed_order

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


@dataclass(frozen=True, kw_only=True)
class Cell:
    """`options` must hold all that the outcome depends on, the weights and the images aside."""

    name: str
    images: Callable[[], LabelledImages]  # its classes are the logits that count
    subset: Subset | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    crop: Crop | None = None  # in place of the model's own
    distort: Distortion | None = None
    attack: Attack | None = None
    keep_confidence: bool = False
    reference: bool = False  # scored for comparison, and left out of the trial's mean


@dataclass(frozen=True, kw_only=True)
class Outcome:
    correct: str  # "1" or "0" for each image scored
    indices: list[int] | None  # those images' places among all; None if all were scored
    population: str  # the fingerprint of all
    data: str  # a hash of the scored images and their classes, in any order
    top5_correct: int
    non_finite: int
    zero_gradients: int | None = None
    confidence: list[float] | None = None

    @property
    def samples(self) -> int:
        return len(self.correct)

    @property
    def accuracy(self) -> dict[str, float]:
        return {
            "top1": 100 * self.correct.count("1") / self.samples,
            "top5": 100 * self.top5_correct / self.samples,
        }


@dataclass(frozen=True, kw_only=True)
class Trial:
    """Scores are comparable when their suite and protocol are equal."""

    suite: str
    protocol: dict[str, Any]
    cells: list[Cell]
    missing: list[str] = field(default_factory=list)  # what keeps it from being the whole benchmark
    notes: list[str] = field(default_factory=list)
    on_validation: bool = False  # whether its images derive from the validation split

    def metrics(self, outcomes: Mapping[str, Outcome]) -> dict[str, float]:
        scored = [outcomes[cell.name].accuracy for cell in self.cells if not cell.reference]
        return {name: fmean(accuracy[name] for accuracy in scored) for name in scored[0]}

"""Semantic segmentation with Segmenter's recipe."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robust_attention.data.sampling import EpochOrder, seed_cpu
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import AugmentedCrops, SegmentationAugmentation, WholeImages
from robust_attention.hashing import derive_seed
from robust_attention.models.blocks import Extras
from robust_attention.models.parents import Parent, normalisation
from robust_attention.models.segmenter import SegmentationModel, Segmenter, SegmenterConfig, WindowPreprocessing
from robust_attention.robustness.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.training.module import TaskModule
from robust_attention.training.optimiser import EmaOptions, RateOptions
from robust_attention.training.trainer import TrainerConfig


@dataclass(frozen=True, kw_only=True)
class SegmentationRecipe:
    """Making one checks every option, and reads no data."""

    task: str
    shape: SegmenterConfig
    attention: Mapping[str, Any]
    data: SegmentationData
    augmentation: SegmentationAugmentation
    optimiser: RateOptions
    ema: EmaOptions

    def __post_init__(self) -> None:
        self.shape.plan(self.attention).variants(self.shape.site)


class Segmentation(TaskModule):
    model: SegmentationModel
    monitored = "val/miou"
    validation_batch = 1  # The images differ in size.

    def __init__(self, recipe: SegmentationRecipe, launch: TrainerConfig, parent: Parent | None = None) -> None:
        train, validation = recipe.data.train(), recipe.data.validation()
        order = EpochOrder(len(train), launch.batch.size, launch.seed, step_limit=launch.step_limit)
        seed_cpu(derive_seed("weights", launch.seed))
        network = Segmenter(recipe.shape, len(train.classes), recipe.attention)
        view = WindowPreprocessing(recipe.shape.image_size, **normalisation(parent))
        super().__init__(
            SegmentationModel(network, train.classes, view),
            AugmentedCrops(train, recipe.augmentation, view.image_size, view.longest_side, view.mean, view.std),
            order,
            WholeImages(validation),
            len(validation),
            recipe.optimiser,
            recipe.ema,
            launch,
            parent,
        )
        self.summary = f"{len(train):,} training and {len(validation):,} validation images with masks"
        if parent is None:
            self.start = "random weights; the published recipe starts from an ImageNet run, which init_from names"
        self.settings |= {
            "task": recipe.task,
            "data": {"fingerprint": train.fingerprint(), "images": recipe.data.limit},
            "augment": asdict(recipe.augmentation),
        }
        self._start_validation()

    @staticmethod
    def objective(network: Segmenter, images: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        """Over all pixels, as in mmsegmentation: ignored ones add 0, and it does not matter how a batch is divided."""
        logits, extras = network.forward_with_extras(images)
        return cross_entropy(logits.float(), targets, reduction="none").mean(), extras

    def loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Extras]:
        return self.objective(self.model.network, *batch)

    def validation_step(self, batch: tuple[Tensor, ...], batch_idx: int) -> None:
        pixels, targets, *_ = batch
        logits = self.model(pixels.float() / 255).float()
        self._loss_sum += cross_entropy(logits, targets, reduction="sum").item()
        self._confusion += confusion_matrix(predict(logits), targets, len(self.model.classes)).cpu()

    def validation_metrics(self) -> dict[str, float]:
        totals = self._confusion.to(self.device), torch.tensor(self._loss_sum, device=self.device)
        confusion, loss = (self.trainer.strategy.reduce(total, reduce_op="sum") for total in totals)
        self._start_validation()
        metrics = {f"val/{name}": value for name, value in ClassCounts.of(confusion).metrics().items()}
        return metrics | {"val/loss": (loss / confusion.sum()).item()}

    def _start_validation(self) -> None:
        classes = len(self.model.classes)
        self._confusion, self._loss_sum = torch.zeros(classes, classes + 1, dtype=torch.int64), 0.0

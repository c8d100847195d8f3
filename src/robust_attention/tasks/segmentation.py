"""Semantic segmentation with Segmenter's recipe."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.transforms import AugmentedCrops, SegmentationAugmentation, WholeImages
from robust_attention.errors import UserError
from robust_attention.models import Backbone
from robust_attention.models.blocks import Extras
from robust_attention.models.parents import Parent
from robust_attention.models.segmenter import SegmentationModel, Segmenter, WindowPreprocessing
from robust_attention.robustness.cells.confusion import ClassCounts, confusion_matrix, predict
from robust_attention.robustness.subject import SceneSubject
from robust_attention.runs.identity import was_chosen_on
from robust_attention.tasks.base import Task, register_task, require_same_training_data
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig


class SegmentationDataModule(TaskDataModule):
    takes_seeds = True
    validation_batch = 1  # The images differ in size.

    def __init__(self, task: "Segmentation", config: TrainerConfig, view: WindowPreprocessing) -> None:
        self.options, self.view = task.data, view
        self.train_images, validation = task.data.train(), task.data.validation()
        train = self.train_images
        crops = AugmentedCrops(train, task.augmentation, view.image_size, view.longest_side, view.mean, view.std)
        super().__init__(
            config, crops, WholeImages(validation), len(train.classes), sizes=(len(train), len(validation))
        )
        self.summary = f"{len(train):,} training and {len(validation):,} validation images with masks"

    def settings(self) -> dict[str, Any]:
        train = self.train_images
        data = {"fingerprint": train.fingerprint(), "images": self.options.limit, **train.mask_classes.settings()}
        return {"data": data | {"holdout": self.options.holdout or None}}

    def train_hashes(self) -> np.ndarray:
        return self.train_images.hashes()


class SegmentationModule(TaskModule):
    model: SegmentationModel
    monitored = "val/miou"
    lower_is_better = False
    start = "random weights; the published recipe starts from an ImageNet run, which init_from names"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._start_validation()

    @staticmethod
    def objective(network: Segmenter, images: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        """Over all pixels, as in mmsegmentation: ignored ones add 0, and it does not matter how a batch is divided."""
        logits, extras = network.forward_with_extras(images)
        return cross_entropy(logits.float(), targets, reduction="none").mean(), extras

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


@register_task("ade20k")
class Segmentation(Task):
    backbone = "segmenter"
    data_config = SegmentationData
    augment_config = SegmentationAugmentation
    module_class = SegmentationModule
    eval_options = ("root", "val_split", "holdout", "images", "classes", "ignore_label")
    earlier_defaults: ClassVar[Mapping[str, Any]] = {"classes": "ade20k"}

    def datamodule(self, trainer: TrainerConfig, parent: Parent | None) -> SegmentationDataModule:
        levels = parent.model.normalisation() if parent else {}
        return SegmentationDataModule(self, trainer, WindowPreprocessing(self.shape.image_size, **levels))

    def model(self, network: Backbone, data: SegmentationDataModule) -> SegmentationModel:
        return SegmentationModel(network, data.train_images.classes, data.view)

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> SceneSubject:
        data = cls.data_config(**cls.data_options(trained, changes))
        assumes_ade20k = "classes" not in {**trained, **changes} and _was_taken_for_ade20k(data, trained)
        if assumes_ade20k:
            data = replace(data, **cls.earlier_defaults)
        if data.holdout:
            require_same_training_data(trained, data.train().fingerprint(), data.train().hashes)
        same_split = was_chosen_on(trained, lambda: data.validation().content_hashes())
        same_place = data.root == cls.data_options(trained, {})["root"]
        return SceneSubject(
            model,
            data,
            same_split,
            trained.get("fingerprint"),
            same_place and data.validates_on_training_split,
            assumes_ade20k,
        )

    @classmethod
    def validation_hashes(cls, subject: SceneSubject) -> np.ndarray:
        return subject.scenes.content_hashes()


def _was_taken_for_ade20k(data: SegmentationData, trained: Mapping[str, Any]) -> bool:
    """Whether the folder has the masks of a run that stores no classes, and does not show that they are ADE20K's."""
    with suppress(UserError):
        if data.validation().mask_classes.is_ade20k:
            return False
    try:
        own = replace(data, classes="ade20k", images=trained.get("images"))
        return own.train().fingerprint() == trained.get("fingerprint")
    except UserError:
        return False

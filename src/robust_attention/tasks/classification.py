"""Image classification with DeiT's recipe."""

import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from robust_attention.data.images import PIPELINES
from robust_attention.data.images.augmentation import Augmentation
from robust_attention.data.images.batch_operations import erase
from robust_attention.data.images.cropping import CroppedImages, evaluation_crop
from robust_attention.data.images.dataset import BrokenImage
from robust_attention.data.images.pipelines import AugmentedBatch, LoadedBatch, Pipeline
from robust_attention.data.images.splits import ImageData
from robust_attention.data.loading import FailedBatch
from robust_attention.errors import UserError
from robust_attention.models import Backbone, ImageClassifier, Preprocessing
from robust_attention.models.blocks import Extras
from robust_attention.models.parents import Parent
from robust_attention.options import PositiveShare, require, require_choice
from robust_attention.robustness.contamination import Contamination
from robust_attention.robustness.subject import Subject
from robust_attention.runs.identity import was_chosen_on
from robust_attention.tasks.base import Task, register_task, require_same_training_data
from robust_attention.training.adversarial import Adversary
from robust_attention.training.config import TaskConfig
from robust_attention.training.datamodule import TaskDataModule
from robust_attention.training.module import TaskModule
from robust_attention.training.trainer import TrainerConfig

log = logging.getLogger(__name__)


class ImageDataModule(TaskDataModule):
    takes_seeds = True

    def __init__(self, task: "ImageClassification", config: TrainerConfig, view: Preprocessing) -> None:
        self.options, self.augmentation, self.view = task.data, task.augmentation, view
        self.replace_broken, self._named_pipeline = task.replace_broken, task.pipeline
        self.contamination, self.adversarial = task.contamination, task.config.adversarial
        self._decoding_seconds = 0.0
        self.train_images, self.validation_images = train, validation = task.data.for_training()
        dirty = self.contamination.apply(train)
        self.pipeline = Pipeline(
            task.pipeline or "fast", dirty, self.augmentation, view.image_size, view.mean, self.replace_broken
        )
        crop = evaluation_crop(view.image_size, view.crop_fraction, view.interpolation, view.crop_mode)
        super().__init__(
            config,
            self.pipeline,
            CroppedImages(validation, crop),
            len(train.classes),
            sizes=(len(train), len(validation)),
            repeats=self.augmentation.repeats,
        )
        self.collate = self.pipeline.collate
        self._use_pipeline(self.pipeline.name)

    def _use_pipeline(self, name: str) -> None:
        self.pipeline.name = self.pipeline_name = name
        self.keeps_repeats = name == "fast"
        counts = f"{self.train_count:,} training and {self.validation_count:,} validation images"
        self.summary = f"{counts} of {self.outputs:,} classes"
        if lacking := self.outputs - len(np.unique(self.validation_images.labels)):
            self.summary += f", of which {lacking:,} have no validation image"
        if side := self.options.shorter_side:
            self.summary += f", the former shrunk to {side} px"
        if dirt := self.contamination.describe(self.train_count):
            self.summary += f"; of the former, {' and '.join(dirt)}"
        self.summary += f"; the {name} pipeline"
        if name in ("hybrid", "gpu", "resident") and self.config.devices.device.type == "cpu":
            self.summary += ", here on the CPU"

    def resume_on(self, pipeline: str | None) -> None:
        recorded = pipeline or "timm"
        if self._named_pipeline not in (None, recorded):
            raise UserError(
                f"This run began with data.pipeline={recorded}, and stays on it. Give that, or another runs_root "
                f"for a new run with data.pipeline={self._named_pipeline}."
            )
        self._use_pipeline(recorded)

    def settings(self) -> dict[str, Any]:
        data = {
            "fingerprint": self.train_images.fingerprint(),
            "classes": self.outputs,
            "fraction": self.options.fraction,
            "holdout": self.options.holdout,
            "crop_fraction": self.view.crop_fraction,
            "pipeline": None if self.pipeline.name in ("fast", "timm") else self.pipeline.name,
            "exif_rotation": self.options.exif_rotation or None,
            "shorter_side": self.options.shorter_side,
        }
        settings = {"data": data | self.contamination.settings()}
        if self.adversarial is not None:
            settings["adversarial"] = asdict(self.adversarial)
        return settings

    def train_hashes(self) -> np.ndarray:
        return self.train_images.hashes()

    def turns_images(self) -> bool:
        return self.train_images.has_turned_images()

    def check(self) -> None:
        self.pipeline.check()
        if self.train_images.naming and self.train_images.naming.guess:
            log.info("%s", self.train_images.naming.guess)
        if not self.replace_broken:
            # Replacing one of these later would change the run's hash, and so lose its steps.
            for index in self.train_images.probed:
                self.train_images.decode(index)
        self.validation_images.check_all()

    def advice(self) -> str:
        ways = []
        if self.pipeline.name in ("timm", "gpu"):
            ways.append("try data.pipeline=fast with another runs_root")
        elif self.pipeline.name == "fast" and self.config.devices.device.type == "cuda":
            ways.append("try data.pipeline=hybrid")
        if self.options.source == "files" and self.options.shorter_side is None:
            ways.append("pack and shrink the images with `robust-attention prepare`")
        return "; or ".join([super().advice(), *(f"{way}, which starts a new run" for way in ways)])

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, LoadedBatch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        self.replaced_samples.update(batch.replaced)
        start = time.monotonic()
        try:
            return self.pipeline.finish(batch, device)
        except BrokenImage as error:
            return FailedBatch(error)
        finally:
            if batch.encoded:
                self._decoding_seconds += time.monotonic() - start

    def take_waited_seconds(self) -> float:
        """With the time for which the `gpu` pipeline has held up the training thread."""
        decoding, self._decoding_seconds = self._decoding_seconds, 0.0
        return super().take_waited_seconds() + decoding


class ClassificationModule(TaskModule):
    model: ImageClassifier
    data: ImageDataModule
    monitored = "val/top1"
    lower_is_better = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        classes = self.data.outputs
        self._validation_loss = MeanMetric(nan_strategy="disable")
        self._accuracy = MetricCollection(
            {
                f"val/top{k}": MulticlassAccuracy(classes, k, "micro", validate_args=False)
                for k in (1, 5)
                if k < classes
            },
            compute_groups=False,
        )
        self._adversary = None
        if self.data.adversarial is not None:
            epochs = self.total_steps / self.data.steps_per_epoch
            self._adversary = Adversary(self.data.adversarial, self.model, self.config.devices.dtype, epochs)
            self.monitored = self.data.adversarial.monitor

    def on_train_start(self) -> None:
        super().on_train_start()
        if self._adversary is not None:
            log.info("Adversarial training: %s", self._adversary)
            if self.config.compilation.enabled:
                self._adversary.compile()

    @staticmethod
    def objective(network: Backbone, images: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        logits, extras = network.forward_with_extras(images)
        return cross_entropy(logits.float(), targets), extras

    def loss(self, batch: AugmentedBatch | tuple[Tensor, Tensor]) -> tuple[Tensor, Extras]:
        """Of a pipeline's batch, or of normalised images and their labels."""
        (images, labels), augmentation = batch[:2], self.data.augmentation
        if isinstance(batch, AugmentedBatch):
            images = self.model.normalise(images / 255)
            if augmentation.erasing:
                images = erase(images, batch.erased)
        images, targets = augmentation.mix(images, labels, len(self.model.classes))
        if self._adversary is not None:
            epochs_done = (self.global_step + 1) / self.data.steps_per_epoch
            images = self._adversary.for_training(images, targets, epochs_done)
        return self.objective(self.network, images, targets)

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Tensor] | None:
        pixels, labels = batch
        images = pixels.to(torch.float32) / 255
        logits = self.model(images).float()
        self._validation_loss.update(cross_entropy(logits, labels, reduction="none"))
        self._accuracy.update(logits, labels)
        if self._adversary is None:
            return None
        if self.diagnostics is not None:
            self.diagnostics.stop_recording()
        attacked = self.model(self._adversary.for_validation(images, labels))
        return {"val/robust_top1": 100 * (attacked.argmax(1) == labels)}

    def validation_metrics(self) -> dict[str, float]:
        metrics = {name: 100 * share.item() for name, share in self._accuracy.compute().items()}
        if self._adversary is not None:
            metrics |= super().validation_metrics()
        metrics["val/loss"] = self._validation_loss.compute().item()
        self._accuracy.reset()
        self._validation_loss.reset()
        return metrics


@register_task("imagenet")
class ImageClassification(Task):
    backbone = "vit"
    data_config = ImageData
    augment_config = Augmentation
    module_class = ClassificationModule
    loader_options = ("workers", "crop_fraction", "pipeline", "replace_broken", *Contamination.option_names())
    trains_adversarially = True
    eval_options = ("root", "val_split", "holdout", "exif_rotation")
    earlier_defaults: ClassVar[Mapping[str, Any]] = {"exif_rotation": False}

    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        self.pipeline = config.data.get("pipeline")
        if self.pipeline is not None:
            require_choice("data.pipeline", self.pipeline, PIPELINES)
        self.replace_broken = require("data.replace_broken", config.data.get("replace_broken", False), bool)
        self.crop_fraction = require("data.crop_fraction", config.data.get("crop_fraction"), PositiveShare)
        self.contamination = Contamination(**{key: config.data.get(key) for key in Contamination.option_names()})
        if not hasattr(self.shape, "image_size"):
            raise UserError(f"The config of the backbone {self.backbone_class.architecture} needs a field image_size.")

    def datamodule(self, trainer: TrainerConfig, parent: Parent | None) -> ImageDataModule:
        levels = parent.model.normalisation() if parent else {}
        return ImageDataModule(self, trainer, Preprocessing(self.shape.image_size, self.crop_fraction, **levels))

    def model(self, network: Backbone, data: ImageDataModule) -> ImageClassifier:
        return ImageClassifier(network, data.train_images.own_names, data.view, data.train_images.class_ids)

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> Subject:
        if is_trained_here := "fingerprint" in trained:
            trained = {**cls.earlier_defaults, **trained}
        data = cls.data_config(**cls.data_options(trained, changes))
        if data.holdout:
            train, _ = replace(data, classes=model.classes, exif_rotation=trained["exif_rotation"]).for_training()
            require_same_training_data(trained, train.fingerprint(), train.hashes)
        same_split = was_chosen_on(trained, lambda: data.validation().content_hashes())
        same_place = is_trained_here and data.root == cls.data_options(trained, {})["root"]
        training_split = same_place and data.val_split == data.train_split
        return Subject(
            model, data, same_split, bool(trained.get("holdout")), trained.get("fingerprint"), training_split
        )

    @classmethod
    def validation_hashes(cls, subject: Subject) -> np.ndarray:
        return subject.validation.images.content_hashes()


class _Cifar(ImageClassification):
    source: ClassVar[str]  # the `data.source` of a model that was not trained here

    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> Subject:
        return super().subject(model, trained or {"source": cls.source}, changes)


@register_task("cifar10")
class Cifar10(_Cifar):
    source = "cifar10"


@register_task("cifar100")
class Cifar100(_Cifar):
    source = "cifar100"


@register_task("digits")
class Digits(ImageClassification):
    @classmethod
    def subject(cls, model: Any, trained: Mapping[str, Any], changes: Mapping[str, Any]) -> Subject:
        if not trained and "root" not in changes:
            trained = {"source": "digits"}
        return super().subject(model, trained, changes)

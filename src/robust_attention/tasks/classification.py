"""Image classification with DeiT's recipe."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from robust_attention.core.validation import require_choice, require_flag, require_number
from robust_attention.data.images.batch_operations import erase
from robust_attention.data.images.dataset import BrokenImage, warn_of_exif_rotation
from robust_attention.data.images.pipelines import PIPELINES, AugmentedBatch, LoadedBatch, Pipeline
from robust_attention.data.images.splits import ImageData
from robust_attention.data.images.transforms import Augmentation, CroppedImages, evaluation_crop
from robust_attention.data.loading import FailedBatch
from robust_attention.data.sampling import EpochOrder, seed_cpu
from robust_attention.hashing import derive_seed
from robust_attention.models import ImageClassifier, Preprocessing, VisionTransformer
from robust_attention.models.blocks import Extras
from robust_attention.models.parents import Parent, normalisation
from robust_attention.models.vit import ViTConfig
from robust_attention.training.module import TaskModule
from robust_attention.training.optimiser import EmaOptions, RateOptions
from robust_attention.training.trainer import TrainerConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ClassificationRecipe:
    """Making one checks every option, and reads no data."""

    task: str
    shape: ViTConfig
    attention: Mapping[str, Any]
    data: ImageData
    crop_fraction: float
    augmentation: Augmentation
    optimiser: RateOptions
    ema: EmaOptions
    pipeline: str = "timm"
    replace_broken: bool = False

    def __post_init__(self) -> None:
        require_choice("data.pipeline", self.pipeline, PIPELINES)
        require_flag("data.replace_broken", self.replace_broken)
        require_number("data.crop_fraction", self.crop_fraction, "(0, 1]")
        self.shape.plan(self.attention).variants(self.shape.site)


class Classification(TaskModule):
    model: ImageClassifier
    network: VisionTransformer
    monitored = "val/top1"

    def __init__(self, recipe: ClassificationRecipe, launch: TrainerConfig, parent: Parent | None = None) -> None:
        train, validation = recipe.data.for_training()
        order = EpochOrder(len(train), launch.batch.size, launch.seed, recipe.augmentation.repeats, launch.step_limit)
        seed_cpu(derive_seed("weights", launch.seed))
        network = VisionTransformer(recipe.shape, len(train.classes), recipe.attention)
        view = Preprocessing(recipe.shape.image_size, recipe.crop_fraction, **normalisation(parent))
        pipeline = Pipeline(
            recipe.pipeline, train, recipe.augmentation, view.image_size, view.mean, recipe.replace_broken
        )
        crop = evaluation_crop(view.image_size, view.crop_fraction, view.interpolation, view.crop_mode)
        super().__init__(
            ImageClassifier(network, train.class_ids, view),
            pipeline,
            order,
            CroppedImages(validation, crop),
            len(validation),
            recipe.optimiser,
            recipe.ema,
            launch,
            parent,
        )
        self.recipe, self.pipeline, self.pipeline_name = recipe, pipeline, pipeline.name
        self.collate, self._validation_images = pipeline.collate, validation
        self._training_images = train
        self._guess = train.naming.guess if train.naming else None
        self.summary = (
            f"{len(train):,} training and {len(validation):,} validation images of {len(train.classes):,} classes"
            + (f", the former shrunk to {side} px" if (side := recipe.data.shorter_side) else "")
            + f"; the {pipeline.name} pipeline"
            + (", here on the CPU" if pipeline.name != "timm" and launch.devices.device.type == "cpu" else "")
        )
        self.settings |= {
            "task": recipe.task,
            "data": {
                "fingerprint": train.fingerprint(),
                "classes": len(train.classes),
                "fraction": recipe.data.fraction,
                "holdout": recipe.data.holdout,
                "crop_fraction": recipe.crop_fraction,
                "pipeline": None if pipeline.name == "timm" else pipeline.name,
                "exif_rotation": recipe.data.exif_rotation or None,
                "shorter_side": recipe.data.shorter_side,
            },
            "augment": asdict(recipe.augmentation),
        }

        classes = len(train.classes)
        self._validation_loss = MeanMetric(nan_strategy="disable")
        self._accuracy = MetricCollection(
            {f"val/top{k}": MulticlassAccuracy(classes, min(k, classes), "micro", validate_args=False) for k in (1, 5)},
            compute_groups=False,
        )

    @staticmethod
    def objective(network: VisionTransformer, images: Tensor, targets: Tensor) -> tuple[Tensor, Extras]:
        logits, extras = network.forward_with_extras(images)
        return cross_entropy(logits.float(), targets), extras

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        if not isinstance(batch, LoadedBatch):
            return super().transfer_batch_to_device(batch, device, dataloader_idx)
        self.replaced_samples.update(batch.replaced)
        if batch.sideways:
            warn_of_exif_rotation()
        try:
            return self.pipeline.finish(batch, device)
        except BrokenImage as error:
            return FailedBatch(error)

    def check_data(self) -> None:
        if self._guess:
            log.info("%s", self._guess)
        if not self.recipe.replace_broken:
            # Replacing one of these later would change the run's hash, and so lose its steps.
            for index in self._training_images.probed:
                self._training_images.decode(index)
        self._validation_images.check_all()

    def loss(self, batch: AugmentedBatch | tuple[Tensor, Tensor]) -> tuple[Tensor, Extras]:
        """Of a pipeline's batch, or of normalised images and their labels."""
        images, labels = batch[:2]
        if isinstance(batch, AugmentedBatch):
            images = self.model.normalise(images / 255)
            if self.recipe.augmentation.erasing:
                images = erase(images, batch.erased)
        return self.objective(self.network, *self.recipe.augmentation.mix(images, labels, len(self.model.classes)))

    def data_advice(self) -> str:
        faster = {"timm": "hybrid", "hybrid": "gpu"} if self.device.type == "cuda" else {}
        ways = [f"try data.pipeline={faster[self.pipeline.name]}"] if self.pipeline.name in faster else []
        if self.recipe.data.source == "files" and self.recipe.data.shorter_side is None:
            ways.append("pack and shrink the images with `robust-attention prepare`")
        return "; or ".join([super().data_advice(), *(f"{way}, which starts a new run" for way in ways)])

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        pixels, labels = batch
        logits = self.model(pixels.to(torch.float32) / 255).float()
        self._validation_loss.update(cross_entropy(logits, labels, reduction="none"))
        self._accuracy.update(logits, labels)

    def validation_metrics(self) -> dict[str, float]:
        metrics = {name: 100 * share.item() for name, share in self._accuracy.compute().items()}
        metrics["val/loss"] = self._validation_loss.compute().item()
        self._accuracy.reset()
        self._validation_loss.reset()
        return metrics

"""The model under test, as suites see it: with its data, its input and its classes."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from robust_attention.core.cropping import Crop, evaluation_crop
from robust_attention.data.corpus import Corpus
from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.splits import ImageData
from robust_attention.data.labelled_texts import TextData
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.errors import UserError, some_of
from robust_attention.hashing import digest
from robust_attention.models import ImageClassifier, LanguageModel, SegmentationModel, TextClassifier


@dataclass(frozen=True)
class Selection:
    """The images of a set that a model can be asked about."""

    images: LabelledImages
    notes: list[str]

    @property
    def protocol(self) -> dict[str, Any]:
        protocol = {"classes": len(self.images.classes), "class_list": digest(sorted(self.images.classes), 8)}
        return protocol | ({"exif_rotation": True} if self.images.exif_rotation else {})

    @property
    def class_guess(self) -> str | None:
        return self.images.naming.guess if self.images.naming else None


@dataclass(frozen=True)
class DataSubject:
    """For a plug-in's task: the model, and the task's `data_config`."""

    model: Any
    data: Any


@dataclass(frozen=True)
class Subject:
    model: ImageClassifier
    data: ImageData
    same_split: bool = True  # whether `data` validates on what the training run did

    @property
    def image_size(self) -> int:
        return self.model.preprocessing.image_size

    @cached_property
    def crop(self) -> Crop:
        return model_crop(self.model)

    @cached_property
    def validation(self) -> Selection:
        """Predictions range over all of the model's classes."""
        known = set(self.model.classes)
        images = self.data.validation().named_for(known)
        if self.data.classes is None and known & set(images.classes):
            require_known_classes(images, known | set(imagenet_classes()), "The validation split", "the model")
        return self.select(images, known | set(images.classes), "the validation split")

    def select(self, images: LabelledImages, classes: Collection[str], where: str) -> Selection:
        """Keep the logits of the `classes` that the model has, and the images that belong to those."""
        wanted = set(classes)
        shared = [name for name in self.model.classes if name in wanted]
        kept = images.with_classes(shared) if shared else None
        if kept is None or not len(kept):
            raise UserError(
                f"The model shares no class with {where}: it knows {some_of(list(self.model.classes))}, and the "
                f"images show {some_of(list(images.classes))}. Score it on data that has its classes, or rename "
                "the data's classes to the model's. ImageNet's are WordNet ids."
            )
        notes = [images.naming.guess] if images.naming and images.naming.guess else []
        if len(shared) < len(wanted):
            notes.append(
                f"The model has {len(shared):,} of the {len(wanted):,} classes of {where}, "
                f"so {len(kept):,} of {len(images):,} images count."
            )
        if len(shared) == 1:
            notes.append("With one class to choose from, every answer is right.")
        return Selection(kept, notes)


@dataclass(frozen=True)
class TextSubject:
    model: LanguageModel
    data: Corpus
    chosen_split: str | None = None  # the training run's `data.val_split`
    trained_on: str | None = None  # the fingerprint of its training text


@dataclass(frozen=True)
class SentenceSubject:
    model: TextClassifier
    data: TextData
    same_split: bool = True  # whether `data` validates on what the training run did
    trained_on: str | None = None  # the fingerprint of its training samples
    reads_pairs: bool | None = None  # None for a model that was not trained here

    @property
    def max_tokens(self) -> int:
        return self.data.max_tokens or self.model.max_tokens


@dataclass(frozen=True)
class SceneSubject:
    model: SegmentationModel
    data: SegmentationData
    same_split: bool = True  # whether `data` validates on what the training run did
    trained_on: str | None = None  # the fingerprint of its training images
    training_split: bool = False  # whether `data` validates on the split that it was trained on

    @property
    def image_size(self) -> int:
        return self.model.preprocessing.image_size

    @cached_property
    def scenes(self) -> SegmentationDataset:
        return self.data.validation()

    @cached_property
    def has_seen_them(self) -> bool:
        return self.training_split or self.scenes.fingerprint() == self.trained_on


def model_crop(model: ImageClassifier) -> Crop:
    view = model.preprocessing
    return evaluation_crop(view.image_size, view.crop_fraction, view.interpolation, view.crop_mode)


def require_known_classes(images: LabelledImages, known: Collection[str], where: str, owner: str) -> None:
    if unknown := sorted(set(images.classes) - set(known)):
        raise UserError(
            f"{where} has the class folder {some_of(unknown)}, which is no class of {owner}; "
            "move it away, or check that this is the right data."
        )

"""The model under test, as suites see it: with its data, its input and its classes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.cropping import Crop, evaluation_crop
from robust_attention.data.images.dataset import LabelledImages, Naming
from robust_attention.data.images.splits import ImageData
from robust_attention.data.segmentation.ade20k import SegmentationData
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.data.text.corpus import Corpus, Text
from robust_attention.data.text.labelled import TextData
from robust_attention.errors import UserError, some_of
from robust_attention.hashing import digest
from robust_attention.models import ImageClassifier, LanguageModel, SegmentationModel, TextClassifier
from robust_attention.robustness.trials import Trial

_BY_POSITION = "The model's classes have only numbers, so each is taken for the data's class of that number."
_POSITION_FIX = "Name its classes: by id2label in its config.json, or by classes= in `robust-attention import`."


@dataclass(frozen=True)
class ScoredImages:
    """The images of a set that a model can be asked about."""

    images: LabelledImages
    notes: list[str]
    guess_fix: str = Trial.guess_fix

    @property
    def protocol(self) -> dict[str, Any]:
        return {"classes": len(self.images.classes), "class_list": digest(sorted(self.images.classes), 8)}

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
    same_split: bool = True  # whether `data` validates on the samples that chose the weights
    held_out: bool = False  # whether the training run validated on a holdout
    trained_on: str | None = None  # the fingerprint of its training images; None for a model from elsewhere
    training_split: bool = False  # whether `data` validates on the split that it was trained on

    @cached_property
    def has_seen_them(self) -> bool:
        if self.trained_on is None:
            return False
        return self.training_split or self.data.validation().fingerprint() == self.trained_on

    @property
    def image_size(self) -> int:
        return self.model.preprocessing.image_size

    @cached_property
    def crop(self) -> Crop:
        return model_crop(self.model)

    @cached_property
    def validation(self) -> ScoredImages:
        """Predictions range over all of the model's classes, but on ImageNet over no more than its 1,000."""
        model, imagenet = self.model, set(imagenet_classes())
        known = set(model.class_ids)
        images = self.data.validation().named_for(dict(zip(model.classes, model.class_ids, strict=True)))
        if self.data.classes is None and known & set(images.classes):
            require_known_classes(images, known | imagenet, "The validation split", "the model")
        if self.trained_on is None and len(known) > len(imagenet) and imagenet.issuperset(images.classes):
            known &= imagenet
        if self._has_unnamed_classes:
            images = replace(images, naming=Naming(guess=_BY_POSITION))
        selection = self.select(images, known | set(images.classes), "the validation split")
        return replace(selection, guess_fix=_POSITION_FIX) if self._has_unnamed_classes else selection

    @property
    def _has_unnamed_classes(self) -> bool:
        """Whether it is a published or an imported model whose outputs are only numbered."""
        is_numbered = self.model.classes == tuple(map(str, range(len(self.model.classes))))
        return is_numbered and self.model.backbone is not None and self.trained_on is None

    def select(self, images: LabelledImages, classes: Collection[str], where: str) -> ScoredImages:
        """Keep the logits of the `classes` that the model has, and the images that belong to those."""
        wanted = set(classes)
        shared = [name for name in self.model.class_ids if name in wanted]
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
        return ScoredImages(kept, notes)


@dataclass(frozen=True)
class TextSubject:
    model: LanguageModel
    data: Corpus
    chosen_split: Callable[[Text], bool] | None = None  # says whether a text is the one that chose the weights
    trained_on: str | None = None  # the fingerprint of its training text

    def was_chosen_on(self, text: Text) -> bool:
        return self.chosen_split is not None and self.chosen_split(text)


@dataclass(frozen=True)
class SentenceSubject:
    model: TextClassifier
    data: TextData
    same_split: bool = True  # whether `data` validates on the samples that chose the weights
    trained_on: str | None = None  # the fingerprint of its training samples
    reads_pairs: bool | None = None  # None for a model that was not trained here
    is_own_data: bool = False  # whether `data` lies where the training run's did

    @property
    def max_tokens(self) -> int:
        return self.data.max_tokens or self.model.max_tokens


@dataclass(frozen=True)
class SceneSubject:
    model: SegmentationModel
    data: SegmentationData
    same_split: bool = True  # whether `data` validates on the samples that chose the weights
    trained_on: str | None = None  # the fingerprint of its training images
    training_split: bool = False  # whether `data` validates on the split that it was trained on
    assumes_ade20k: bool = False  # whether its run took masks of unknown classes for ADE20K's

    @property
    def image_size(self) -> int:
        return self.model.preprocessing.image_size

    @cached_property
    def scenes(self) -> SegmentationDataset:
        scenes = self.data.validation()
        if scenes.classes != self.model.classes:
            raise UserError(
                f"The masks have the classes {some_of(list(scenes.classes))} ({len(scenes.classes)} in all), and the "
                f"model {some_of(list(self.model.classes))} ({len(self.model.classes)}); give data.classes the "
                "model's names in its order, or score it on data of its own classes."
            )
        return scenes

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

"""Suites on published image sets with ImageNet's classes: ImageNet-A, -O, -R, -V2 and -Sketch."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from robust_attention.data.images.classes import identified, imagenet_classes
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.listing import subfolders
from robust_attention.errors import GETTING_THE_DATA, UserError
from robust_attention.options import Name
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.subject import ScoredImages, Subject, require_known_classes
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.image_suite import ImageSuite
from robust_attention.robustness.trials import Subset, Trial
from robust_attention.runs.metrics import detection_metrics

_INLIERS_PER_CLASS = 50


@dataclass(frozen=True, kw_only=True)
class PublishedSuite(ImageSuite):
    tasks: ClassVar[Collection[str]] = ("imagenet",)
    title: ClassVar[str]
    class_subset: ClassVar[str] = ""
    image_count: ClassVar[int]
    unpacked_names: ClassVar[Collection[str]]  # the folder that its archive makes

    root: Name | None

    def folder(self) -> Path:
        """`root` may be the unpacked folder, or the one that holds it."""
        if self.root is None:
            raise UserError(
                f"{self.key('root')} is not set; give {self.title}'s folder, or set DATA_ROOT. {GETTING_THE_DATA}"
            )
        folder = Path(str(self.root)).expanduser()
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}; set {self.key('root')} to {self.title}. {GETTING_THE_DATA}")
        while inner := [name for name in subfolders(folder) if name.lower() in self.unpacked_names]:
            folder /= inner[0]
        return folder

    def read(self, folder: Path) -> LabelledImages:
        return identified(read_class_folders(folder)).named_for({name: name for name in imagenet_classes()})

    def select(self, subject: Subject, folder: Path) -> tuple[ScoredImages, list[str]]:
        """The logits are those of the published classes, whichever folders are there. Also what is missing."""
        images, classes = self.read(folder), imagenet_classes(self.class_subset)
        require_known_classes(images, classes, str(folder), self.title)
        missing = []
        if (len(images), len(images.classes)) != (self.image_count, len(classes)):
            missing.append(
                f"{len(images):,} images in {len(images.classes):,} classes, "
                f"where {self.title} has {self.image_count:,} in {len(classes):,}"
            )
        return subject.select(images, classes, self.title), missing


class NaturalShift(PublishedSuite):
    def trials(self, subject: Subject) -> list[Trial]:
        selection, missing = self.select(subject, self.folder())
        images = selection.images
        limit, limited = self.limits(len(images))
        cell = ImageCell(name=self.name, images=lambda: images, subset=self.subset(len(images)))
        protocol = selection.protocol | limit
        return [
            Trial(
                suite=self.name,
                protocol=protocol,
                cells=[cell],
                missing=missing + limited,
                notes=selection.notes,
                class_guess=selection.class_guess,
            )
        ]


@register_suite("imagenet_a")
class ImageNetA(NaturalShift):
    title, class_subset, image_count = "ImageNet-A", "a", 7_500
    unpacked_names = ("imagenet-a",)


@register_suite("imagenet_r")
class ImageNetR(NaturalShift):
    title, class_subset, image_count = "ImageNet-R", "r", 30_000
    unpacked_names = ("imagenet-r",)


@register_suite("imagenet_sketch")
class ImageNetSketch(NaturalShift):
    title, image_count = "ImageNet-Sketch", 50_889
    unpacked_names = ("sketch", "imagenet-sketch")


@register_suite("imagenet_v2")
class ImageNetV2(NaturalShift):
    title, image_count = "ImageNet-V2", 10_000
    unpacked_names = ("imagenetv2-matched-frequency-format-val", "imagenetv2-matched-frequency")

    def read(self, folder: Path) -> LabelledImages:
        """A folder's name is its class's index, as a number: sorted as text, 10 would come before 2."""
        images = read_class_folders(folder)
        by_index = dict(enumerate(imagenet_classes()))
        names = (by_index.get(int(name), name) if name.isdecimal() else name for name in images.classes)
        return replace(images, classes=tuple(names))


class _Detection(Trial):
    def metrics(self, outcomes: Mapping[str, Any]) -> dict[str, float]:
        outliers, inliers = ([-value for value in outcomes[cell.name].confidence or ()] for cell in self.cells)
        return detection_metrics(outliers, inliers)


@register_suite("imagenet_o")
class ImageNetO(PublishedSuite):
    """Hendrycks et al., arXiv:1907.07174: does low confidence give away images of no known class?"""

    title, class_subset, image_count = "ImageNet-O", "o", 2_000
    unpacked_names = ("imagenet-o",)

    def trials(self, subject: Subject) -> list[Trial]:
        selection, missing = self.select(subject, self.folder())
        outliers = selection.images
        # Only validation images of the same classes: all of them would lower the chance level fourfold.
        inliers = subject.validation.images.with_classes(outliers.classes)
        if not len(inliers):
            raise UserError("The validation split has none of ImageNet-O's classes; set data.root to ImageNet.")
        if len(inliers) != (expected := _INLIERS_PER_CLASS * len(outliers.classes)):
            missing.append(f"{len(inliers):,} validation images of its classes, where ImageNet has {expected:,}")

        # A limit keeps the share of outliers, on which AUPR depends.
        total = len(outliers) + len(inliers)
        share = min(1, (self.samples or total) / total)
        counts = [max(1, round(share * len(images))) for images in (outliers, inliers)]
        subsets = [Subset(count, self.seed) if share < 1 else None for count in counts]
        cells = [
            ImageCell(name=name, images=images, subset=subset, keep_confidence=True)
            for name, images, subset in zip(
                ("outliers", "inliers"), (lambda: outliers, lambda: inliers), subsets, strict=True
            )
        ]
        limit, limited = self.limits(total)
        return [
            _Detection(
                suite=self.name,
                protocol={"score": "minus the largest softmax value", **selection.protocol, **limit},
                cells=cells,
                missing=missing + limited,
                notes=[*selection.notes, f"Guessing gives an AUPR of {100 * counts[0] / sum(counts):.2f}."],
                on_chosen_split=subject.same_split,
                class_guess=subject.validation.class_guess,
            )
        ]

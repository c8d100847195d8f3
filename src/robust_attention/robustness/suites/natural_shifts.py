"""ImageNet-A, -R, -V2 and -Sketch: other photographs and pictures of ImageNet's classes."""

from dataclasses import replace
from pathlib import Path

from robust_attention.data.folders import read_class_folders
from robust_attention.data.images import LabelledImages
from robust_attention.data.wordnet import imagenet_classes
from robust_attention.robustness.image_cells import ImageCell
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.published import PublishedSuite
from robust_attention.robustness.trials import Trial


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

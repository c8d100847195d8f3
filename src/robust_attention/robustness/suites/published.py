"""What the suites share that read a published set of images with ImageNet's classes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from robust_attention.data.classes import identified
from robust_attention.data.folders import read_class_folders
from robust_attention.data.images import LabelledImages
from robust_attention.data.listing import subfolders
from robust_attention.data.wordnet import imagenet_classes
from robust_attention.errors import UserError
from robust_attention.robustness.subject import Selection, Subject, require_known_classes
from robust_attention.robustness.suites.image_suite import ImageSuite


@dataclass(frozen=True, kw_only=True)
class PublishedSuite(ImageSuite):
    tasks: ClassVar[Collection[str]] = ("imagenet",)
    title: ClassVar[str]
    class_subset: ClassVar[str] = ""
    image_count: ClassVar[int]
    unpacked_names: ClassVar[Collection[str]]  # the folder that its archive makes

    root: str | None

    def folder(self) -> Path:
        """`root` may be the unpacked folder, or the one that holds it."""
        if self.root is None:
            raise UserError(f"{self.key('root')} is not set; give {self.title}'s folder, or set DATA_ROOT.")
        folder = Path(str(self.root)).expanduser()
        if not folder.is_dir():
            raise UserError(f"There is no folder {folder}; set {self.key('root')} to {self.title}.")
        while inner := [name for name in subfolders(folder) if name.lower() in self.unpacked_names]:
            folder /= inner[0]
        return folder

    def read(self, folder: Path) -> LabelledImages:
        return identified(read_class_folders(folder)).named_for(imagenet_classes())

    def select(self, subject: Subject, folder: Path) -> tuple[Selection, list[str]]:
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

"""What the suites of image classifiers share, and the clean suite."""

from collections.abc import Collection
from typing import Any, ClassVar

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import Suite, register_suite
from robust_attention.robustness.trials import Trial
from robust_attention.runs.records import SEEN_IMAGES


class ImageSuite(Suite):
    tasks: ClassVar[Collection[str]] = ("digits", "imagenet", "cifar10", "cifar100")
    model_title: ClassVar[str] = "image classifier"
    unit = "images"

    def validation_cell(self, subject: Subject, name: str, **settings: Any) -> ImageCell:
        return self.cell_of(subject.validation.images, name, **settings)

    def cell_of(
        self, images: LabelledImages, name: str, kind: type[ImageCell] = ImageCell, **settings: Any
    ) -> ImageCell:
        return kind(name=name, images=lambda: images, subset=self.subset(len(images)), **settings)

    def validation_trial(
        self, subject: Subject, protocol: dict[str, Any], cells: list[ImageCell], notes: Collection[str] = ()
    ) -> Trial:
        selection = subject.validation
        limit, missing = self.limits(len(selection.images))
        split = "holdout" if subject.data.holdout else subject.data.split
        return Trial(
            suite=self.name,
            protocol={"split": split, **selection.protocol, **protocol, **limit},
            cells=cells,
            missing=missing,
            notes=[*notes, *selection.notes],
            warnings=[SEEN_IMAGES] if subject.has_seen_them else [],
            on_chosen_split=subject.same_split,
            class_guess=selection.class_guess,
            guess_fix=selection.guess_fix,
        )


@register_suite("clean")
class Clean(ImageSuite):
    def trials(self, subject: Subject) -> list[Trial]:
        return [self.validation_trial(subject, {}, [self.validation_cell(subject, "clean")])]

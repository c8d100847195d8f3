"""ImageNet-O (Hendrycks et al., arXiv:1907.07174): does low confidence give away images of no known class?"""

from collections.abc import Mapping
from typing import Any

from robust_attention.errors import UserError
from robust_attention.robustness.image_cells import ImageCell
from robust_attention.robustness.passes import Subset
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.published import PublishedSuite
from robust_attention.robustness.trials import Trial
from robust_attention.runs.metrics import detection_metrics

_INLIERS_PER_CLASS = 50


class _Detection(Trial):
    def metrics(self, outcomes: Mapping[str, Any]) -> dict[str, float]:
        outliers, inliers = ([-value for value in outcomes[cell.name].confidence or ()] for cell in self.cells)
        return detection_metrics(outliers, inliers)


@register_suite("imagenet_o")
class ImageNetO(PublishedSuite):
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

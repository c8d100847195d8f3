"""The suites of ADE20K: those of the classifiers, scored on pixels through the sliding window."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from annotated_types import Interval

from robust_attention.data.hub import split_name
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.options import (
    Count,
    Name,
    OneOrMore,
)
from robust_attention.robustness.cells.confusion import ABSENT_CLASSES
from robust_attention.robustness.cells.scenes import SegmentationCell
from robust_attention.robustness.subject import SceneSubject
from robust_attention.robustness.suites import adversarial
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.corruptions import Corruptions
from robust_attention.robustness.suites.grid import Severity
from robust_attention.robustness.suites.image_suite import Clean, ImageSuite
from robust_attention.robustness.trials import Trial
from robust_attention.runs.records import SEEN_IMAGES

_PRESETS = {
    "full": ("all", [1, 2, 3, 4, 5]),
    "standard": ("standard", [1, 2, 3, 4, 5]),
    "elliptical": ("all", [1, 2, 3]),
}
_ASSUMED_CLASSES = (
    "This run took its masks for ADE20K's, though their files are named otherwise. If they are, confirm it with "
    "data.classes=ade20k. If not, the classes' names are wrong and 0 is not scored; train again with your own."
)


@dataclass(frozen=True, kw_only=True)
class _ClassTrial(Trial):
    classes: Sequence[str]

    def details(self, outcomes: Mapping[str, Any]) -> dict[str, Any]:
        """Each class's IoU, averaged over the cells in which it counts; None if it counts in none."""
        by_class = np.array([outcomes[cell.name].iou() for cell in self.cells if not cell.reference]).T
        counted = (values[np.isfinite(values)] for values in by_class)
        means = (float(values.mean()) if len(values) else None for values in counted)
        return {"class_iou": dict(zip(self.classes, means, strict=True))}


@dataclass(frozen=True, kw_only=True)
class SceneSuite(ImageSuite):
    tasks: ClassVar[Collection[str]] = ("ade20k",)

    stride: Count | None
    scales: OneOrMore[Annotated[float, Interval(gt=0, le=4)]]
    flip: bool

    def _inference(self, subject: SceneSubject) -> dict[str, Any]:
        if (self.stride or 0) > subject.image_size:
            raise UserError(
                f"{self.key('stride')} is {self.stride}, which would skip pixels; "
                f"give at most the window, {subject.image_size}."
            )
        return {"stride": self.stride or subject.image_size, "scales": sorted(self.each("scales")), "flip": self.flip}

    def validation_cell(self, subject: Any, name: str, **settings: Any) -> Any:
        scenes, inference = subject.scenes, self._inference(subject)
        return SegmentationCell(
            name=name, scenes=scenes, inference=inference, subset=self.subset(len(scenes)), **settings
        )

    def validation_trial(
        self, subject: Any, protocol: dict[str, Any], cells: list[Any], notes: Collection[str] = ()
    ) -> Trial:
        limit, missing = self.limits(len(subject.scenes))
        if subject.scenes.left_out:
            missing.append(f"data.images leaves out {subject.scenes.left_out:,} images")
        return _ClassTrial(
            suite=self.name,
            protocol={
                "split": "holdout" if subject.data.holdout else split_name(subject.data.val_split),
                "window": subject.image_size,
                **self._inference(subject),
                "absent_classes": "left out",
                **({"class_list": digest(own, 8)} if (own := subject.scenes.mask_classes.settings()) else {}),
                # The window's size says nothing of the images that were corrupted or attacked.
                **{key: value for key, value in protocol.items() if key != "image_size"},
                **limit,
            },
            cells=cells,
            missing=missing,
            notes=[*notes, ABSENT_CLASSES],
            warnings=[SEEN_IMAGES] * subject.has_seen_them + [_ASSUMED_CLASSES] * subject.assumes_ade20k,
            on_chosen_split=subject.same_split,
            classes=subject.model.classes,
        )


@register_suite("clean")
class SegmentationClean(SceneSuite, Clean):
    pass


class _SceneAttack(SceneSuite):
    source: Name | None
    model_title = "segmenter"

    def search(self, budget: float) -> None:
        """A scene does not fall at once, so its last step is scored."""

    def check_source(self, source: Any, subject: Any) -> None:
        """It takes images of any size, so only its classes have to fit."""
        if source.classes != subject.model.classes:
            raise UserError(f"{self.source} has other classes than the scored model; transfer from one with the same.")


@register_suite("fgsm")
@dataclass(frozen=True, kw_only=True)
class SegmentationFGSM(_SceneAttack, adversarial.FGSM):
    pass


@register_suite("noise")
@dataclass(frozen=True, kw_only=True)
class SegmentationNoise(_SceneAttack, adversarial.Noise):
    pass


@register_suite("pgd")
@dataclass(frozen=True, kw_only=True)
class SegmentationPGD(_SceneAttack, adversarial.PGD):
    pass


@register_suite("corruptions")
@dataclass(frozen=True, kw_only=True)
class SegmentationCorruptions(SceneSuite, Corruptions):
    """`corruptions` and `severities` are the preset's unless they are given."""

    preset: Literal["full", "standard", "elliptical"]
    corruptions: OneOrMore[str] | None  # type: ignore[assignment]
    severities: OneOrMore[Severity] | None  # type: ignore[assignment]

    def grid(self) -> tuple[list[str], list[int]]:
        corruptions, severities = _PRESETS[self.preset]
        return self.choose(
            corruptions if self.corruptions is None else self.corruptions,
            severities if self.severities is None else self.severities,
        )

    def require_size(self, subject: Any) -> None:
        """Images are corrupted at their own size, whatever the window's."""

    def trials(self, subject: Any) -> list[Trial]:
        (trial,) = super().trials(subject)
        for name, preset in _PRESETS.items():
            if self.grid() == self.choose(*preset):
                return [replace(trial, protocol=trial.protocol | {"preset": name})]
        corruptions, severities = self.grid()
        limit = f"a limit of {len(corruptions)} of 19 corruptions, at {len(severities)} of 5 severities"
        return [replace(trial, missing=[*trial.missing, limit])]

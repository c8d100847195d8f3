"""ImageNet-C (Hendrycks and Dietterich, arXiv:1903.12261), from the published files."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import center_crop, pil_to_tensor

from robust_attention.data.images.classes import imagenet_classes
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.listing import subfolders
from robust_attention.errors import UserError, explain, some_of
from robust_attention.robustness.cells.images import ImageCell
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.grid import EXTRA, SEVERITIES, STANDARD, GridSuite, absent_cells, grid_protocol
from robust_attention.robustness.suites.published import PublishedSuite
from robust_attention.robustness.trials import Outcome, Trial
from robust_attention.runs.metrics import mean_corruption_error, relative_corruption_error

_PUBLISHED_SIZE = 224
_GROUP_FOLDERS = ("noise", "blur", "weather", "digital", "extra")


@dataclass(frozen=True)
class AsPublished:
    """The files are cropped already, and resizing would smooth their corruption away."""

    size: int

    def __call__(self, image: Image.Image) -> Tensor:
        if image.size == (_PUBLISHED_SIZE, _PUBLISHED_SIZE) and self.size != _PUBLISHED_SIZE:
            image = image.resize((self.size, self.size), Image.Resampling.BICUBIC)
        if min(image.size) < self.size:
            raise UserError(
                f"ImageNet-C's images are 224 px, but one here is {image.width}×{image.height}; "
                "use the published files, or suite=corruptions."
            )
        return center_crop(pil_to_tensor(image), [self.size, self.size])


@dataclass(frozen=True, kw_only=True)
class _CorruptionErrors(Trial):
    whole: bool

    def metrics(self, outcomes: Mapping[str, Outcome]) -> dict[str, float]:
        metrics = super().metrics(outcomes)
        if self.whole:
            top1 = {name: outcome.metrics["top1"] for name, outcome in outcomes.items()}
            errors = {name: 100 - fmean(top1[f"{name}/{level}"] for level in SEVERITIES) for name in STANDARD}
            metrics["mce"] = mean_corruption_error(errors)
            if "clean" in top1:
                metrics["relative_mce"] = relative_corruption_error(errors, 100 - top1["clean"])
        return metrics


@register_suite("imagenet_c")
@dataclass(frozen=True, kw_only=True)
class ImageNetC(PublishedSuite, GridSuite):
    title, image_count = "ImageNet-C", 50_000
    unpacked_names = ("imagenet-c", "imagenet_c")

    def trials(self, subject: Subject) -> list[Trial]:
        corruptions, severities = self.grid()
        found = self._cell_folders()
        folders = {key: found[key] for name in corruptions for level in severities if (key := (name, level)) in found}
        if not folders:
            raise UserError(
                f"{self.folder()} has none of the chosen corruptions; it should hold <corruption>/<severity>/<class>/."
            )
        crop, cells, incomplete, most = AsPublished(subject.image_size), [], defaultdict(list), 0
        for (name, level), folder in folders.items():
            selection, missing = self.select(subject, folder)
            probe = selection.images.decode(0)
            crop(probe)
            if probe.size != (_PUBLISHED_SIZE, _PUBLISHED_SIZE):
                cut = "" if probe.size == (crop.size, crop.size) else f", of which the central {crop.size} px count"
                missing.append(f"files of another size than the published 224 px{cut}")
            most = max(most, len(selection.images))
            for text in missing:
                incomplete[text].append(f"{name}/{level}")
            cells.append(
                ImageCell(
                    name=f"{name}/{level}",
                    # Made again when it is scored: all cells together have 3.75 million images.
                    images=partial(self._images, subject, folder),
                    subset=self.subset(len(selection.images)),
                    options={"crop": "as published"},
                    crop=crop,
                )
            )

        limit, missing = self.limits(most)
        missing += absent_cells(folders, corruptions)
        missing += [f"{some_of(names)}: {text}" for text, names in incomplete.items()]
        protocol = grid_protocol(corruptions, severities) | selection.protocol | limit
        notes = list(selection.notes)
        if subject.image_size != _PUBLISHED_SIZE:
            protocol["image_size"] = subject.image_size
            notes.append(f"The model takes {subject.image_size} px, so published 224 px files are resized for it.")
        whole = not missing and set(selection.images.classes) == set(imagenet_classes())
        if not whole:
            notes.append(
                "There is no mCE: AlexNet's errors hold only for all 75 cells, 1,000 classes and 50,000 images."
            )
        elif obstacle := self._why_no_clean_error(subject):
            notes.append(f"Relative mCE needs ImageNet's validation split. {obstacle}")
        else:
            cells.append(self.validation_cell(subject, "clean", reference=True))
        return [
            _CorruptionErrors(
                suite=self.name,
                protocol=protocol,
                cells=cells,
                missing=missing,
                notes=notes,
                on_chosen_split=not subject.held_out,
                class_guess=selection.class_guess,
                whole=whole,
            )
        ]

    def _images(self, subject: Subject, folder: Path) -> LabelledImages:
        return self.select(subject, folder)[0].images

    def _cell_folders(self) -> dict[tuple[str, int], Path]:
        """With or without a level of groups, such as `noise/`, on top."""
        root = self.folder()
        found: dict[tuple[str, int], Path] = {}
        levels = {str(level): level for level in SEVERITIES}
        for parent in [root, *(root / name for name in subfolders(root) if name in _GROUP_FOLDERS)]:
            for name in subfolders(parent):
                if parent == root and name in _GROUP_FOLDERS:
                    continue
                if name not in STANDARD + EXTRA:
                    raise UserError(f"{parent / name} is no corruption of ImageNet-C; move it away, or mend its name.")
                for level in subfolders(parent / name):
                    folder = parent / name / level
                    if level not in levels:
                        raise UserError(f"{folder} is no severity from 1 to 5; move it away, or mend its name.")
                    if subfolders(folder) and found.setdefault((name, levels[level]), folder) != folder:
                        raise UserError(f"{root} holds {name}/{level} twice; remove one copy.")
        return found

    def _why_no_clean_error(self, subject: Subject) -> str | None:
        try:
            count = len(subject.validation.images)
        except UserError as error:
            return explain(error)
        return None if count == self.image_count and not subject.data.holdout else f"data.root has {count:,} images."

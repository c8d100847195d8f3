"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, arXiv:1903.12261), from the published arrays."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from robust_attention.data.images.cifar import CIFAR_SETS, PPM_HEADER, SIDE, CifarSet
from robust_attention.data.images.dataset import LabelledImages, Naming
from robust_attention.data.images.sources import ImageArray
from robust_attention.errors import GETTING_THE_DATA, UserError, first_line, some_of
from robust_attention.options import Name
from robust_attention.robustness.subject import Subject
from robust_attention.robustness.suites.base import register_suite
from robust_attention.robustness.suites.grid import EXTRA, SEVERITIES, STANDARD, GridSuite, absent_cells, grid_protocol
from robust_attention.robustness.trials import Trial

_PUBLISHED_COUNT = 10_000  # at each severity
_CIFAR10_CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def _open_array(file: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(
            f"{file} is cut short, or is no array of numbers ({first_line(error)}); unpack the archive again."
        ) from error


@register_suite("cifar_c")
@dataclass(frozen=True, kw_only=True)
class CifarC(GridSuite):
    tasks: ClassVar[Collection[str]] = tuple(CIFAR_SETS)

    root: Name | None

    def trials(self, subject: Subject) -> list[Trial]:
        if subject.data.source not in CIFAR_SETS:
            raise UserError(
                "cifar_c has to know which set the model is of; train with data.source=cifar10 or cifar100."
            )
        layout = CIFAR_SETS[subject.data.source]
        folder = self._folder(layout)
        labels, classes = self._labels(folder, layout), _published_classes(subject, layout)
        corruptions, severities = self.grid()
        cells, present = [], []
        for name, source in self._arrays(folder, corruptions, len(labels)).items():
            for level in severities:
                rows = (level - 1) * len(labels) + np.arange(len(labels))
                images = LabelledImages(source, rows, labels, classes, Naming())
                selection = subject.select(images, classes, f"{layout.title}-C")
                cells.append(self.cell_of(selection.images, f"{name}/{level}"))
                present.append((name, level))
        limit, missing = self.limits(len(selection.images))
        missing += absent_cells(present, corruptions)
        if len(labels) != _PUBLISHED_COUNT:
            missing.append(f"{len(labels):,} images at each severity, where {layout.title}-C has {_PUBLISHED_COUNT:,}")
        return [
            Trial(
                suite=self.name,
                protocol=grid_protocol(corruptions, severities) | selection.protocol | limit,
                cells=cells,
                missing=missing,
                notes=selection.notes,
                on_chosen_split=not subject.held_out,
            )
        ]

    def _folder(self, layout: CifarSet) -> Path:
        """`root` may be the unpacked folder, or the one that holds it."""
        name = f"{layout.title}-C"
        if self.root is None:
            raise UserError(
                f"{self.key('root')} is not set; give {name}'s folder, or set DATA_ROOT. {GETTING_THE_DATA}"
            )
        root = Path(str(self.root)).expanduser()
        # The other set is taken last, so that its labels can say what is wrong.
        for folder in (root / name, root, *(root / f"{other.title}-C" for other in CIFAR_SETS.values())):
            if (folder / "labels.npy").is_file():
                return folder
        raise UserError(f"There is no labels.npy in {root}; set {self.key('root')} to {name}. {GETTING_THE_DATA}")

    def _labels(self, folder: Path, layout: CifarSet) -> np.ndarray:
        """Those of one severity."""
        file = folder / "labels.npy"
        labels = np.array(_open_array(file))
        if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or labels.min() < 0:
            raise UserError(f"{file} is no list of class numbers; unpack the archive again.")
        fitting = next((one for one in CIFAR_SETS.values() if labels.max() < one.classes), None)
        if fitting is not layout:
            found = f"{fitting.title}-C" if fitting else "another set"
            raise UserError(
                f"{folder} is {found}, with labels up to {labels.max()}, and the model is of {layout.title}; "
                f"set {self.key('root')} to {layout.title}-C."
            )
        first = labels[: len(labels) // len(SEVERITIES)]
        if not np.array_equal(labels, np.tile(first, len(SEVERITIES))):
            raise UserError(
                f"{file} does not repeat the same labels for five severities, so it was cut; unpack the archive "
                "again. A smaller set needs the same images at each severity."
            )
        return first.astype(np.int64)

    def _arrays(self, folder: Path, corruptions: list[str], count: int) -> dict[str, ImageArray]:
        for file in folder.glob("[!.]*.npy"):
            if file.stem not in ("labels", *STANDARD, *EXTRA):
                raise UserError(f"{file} is no published corruption; move it away, or mend its name.")
        files = {name: file for name in corruptions if (file := folder / f"{name}.npy").is_file()}
        arrays = {name: ImageArray(_open_array(file), PPM_HEADER, str(file)) for name, file in files.items()}
        if not arrays:
            raise UserError(f"{folder} has none of the chosen corruptions; it should hold <corruption>.npy.")
        shape = (count * len(SEVERITIES), SIDE, SIDE, 3)
        for array in arrays.values():
            if (array.pixels.shape, array.pixels.dtype) != (shape, np.uint8):
                raise UserError(
                    f"{array.origin} holds {array.pixels.dtype} {list(array.pixels.shape)}, where labels.npy calls for "
                    f"uint8 {list(shape)}; unpack the archive again."
                )
        return arrays


def _published_classes(subject: Subject, layout: CifarSet) -> tuple[str, ...]:
    """The name of each label. Both sets number their classes in alphabetical order."""
    names = subject.model.class_ids
    if len(names) != layout.classes:
        names = subject.data.validation().classes
    if all(name.isdecimal() for name in names):
        return tuple(sorted(names, key=int))
    if layout.classes == len(_CIFAR10_CLASSES) and set(names) != set(_CIFAR10_CLASSES):
        raise UserError(
            f"cifar_c cannot tell which label {some_of(sorted(set(names) - set(_CIFAR10_CLASSES)))} has; "
            f"name the model's classes as CIFAR-10 does: {', '.join(_CIFAR10_CLASSES)}."
        )
    return tuple(sorted(names))

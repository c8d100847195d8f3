"""Labelled images, wherever their bytes are kept."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from robust_attention.errors import UserError, first_line
from robust_attention.hashing import digest

_PROBED_IMAGES = 16


class ImageSource(Protocol):
    def read(self, position: int) -> bytes:
        """The encoded image."""

    def name(self, position: int) -> str:
        """How a user finds that image."""

    def stamp(self, positions: np.ndarray) -> str:
        """Changes when any of those images does, without reading them."""


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Arrays, not lists: forked workers would each copy a list of a million objects."""

    source: ImageSource
    positions: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]

    @classmethod
    def of(cls, source: ImageSource, class_names: Sequence[str] | np.ndarray) -> Self:
        """All of a source, given each image's class. Classes are numbered in sorted order."""
        classes, labels = np.unique(class_names, return_inverse=True)
        return cls(source, np.arange(len(labels)), labels, tuple(map(str, classes)))

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, index: int) -> bytes:
        return self.source.read(int(self.positions[index]))

    def header(self, index: int, content: bytes) -> Image.Image:
        """Knows its size, mode and format, and has decoded nothing."""
        with self._naming_faults(index):
            return Image.open(io.BytesIO(content))

    def decode(self, index: int, content: bytes | None = None, reduction: int = 1) -> Image.Image:
        """RGB, whatever the file's mode, and by content, whatever its suffix.

        A JPEG's sides are divided by `reduction`, which is 1, 2, 4 or 8.
        """
        with self._naming_faults(index):
            image: Image.Image = Image.open(io.BytesIO(self.read(index) if content is None else content))
            if 1 < reduction <= min(image.size):
                image.draft(None, (image.width // reduction, image.height // reduction))
            if image.mode.startswith("I;16"):
                # Pillow would clip 16-bit grey to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image.load()
            return image if image.mode == "RGB" else image.convert("RGB")

    @contextmanager
    def _naming_faults(self, index: int) -> Iterator[None]:
        try:
            yield
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = "no known image format" if isinstance(error, UnidentifiedImageError) else first_line(error)
            name = self.source.name(int(self.positions[index]))
            raise UserError(
                f"{name} cannot be read as an image ({cause}); replace it. "
                "Removing it instead changes the data, so a training would be a new run."
            ) from error

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, positions=self.positions[indices], labels=self.labels[indices])

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The images of those classes, labelled by their place among them."""
        place = {name: index for index, name in enumerate(classes)}
        labels = np.array([place.get(name, -1) for name in self.classes])[self.labels]
        return replace(self, labels=labels, classes=tuple(classes)).take(labels >= 0)

    def fingerprint(self) -> str:
        """Tells data sets apart by their labels and a few images, wherever they are stored."""
        content = hashlib.sha256(self.labels.astype("<i8").tobytes())
        for index in np.linspace(0, len(self) - 1, min(_PROBED_IMAGES, len(self)), dtype=int):
            content.update(self.read(index))
        return digest([self.classes, content.hexdigest()])

    def stamp(self) -> str:
        """Changes when any image or label does, or their order. Taken once, for it may ask about every file."""
        return self._stamp

    @cached_property
    def _stamp(self) -> str:
        arrays = hashlib.sha256(np.stack([self.positions, self.labels]).astype("<i8").tobytes())
        return digest([self.classes, arrays.hexdigest(), self.source.stamp(self.positions)])

"""Labelled images, wherever their bytes are kept."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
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

    def decode(self, index: int, content: bytes | None = None) -> Image.Image:
        """RGB, whatever the file's mode, and by content, whatever its suffix."""
        try:
            image: Image.Image = Image.open(io.BytesIO(self.read(index) if content is None else content))
            if image.mode.startswith("I;16"):
                # Pillow would clip 16-bit grey to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("RGB")
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause = "no known image format" if isinstance(error, UnidentifiedImageError) else first_line(error)
            name = self.source.name(int(self.positions[index]))
            raise UserError(
                f"{name} cannot be read as an image ({cause}); replace it. "
                "Removing a training image instead starts a new run."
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
        """Changes when any image or label does, or their order."""
        arrays = hashlib.sha256(np.stack([self.positions, self.labels]).astype("<i8").tobytes())
        return digest([self.classes, arrays.hexdigest(), self.source.stamp(self.positions)])

"""Labelled images, wherever their bytes are kept."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from robust_attention.caching import cached_json
from robust_attention.data.images.decoding import (
    decode_image,
    decode_plain_jpeg,
    exif_orientation,
    is_oriented,
    is_plain_jpeg,
    open_image,
    was_adjusted,
)
from robust_attention.data.images.sources import ImageSource
from robust_attention.data.reading import read_all, sample_hashes
from robust_attention.errors import UserError, first_line
from robust_attention.hashing import digest
from robust_attention.runs.identity import hash_of, hashes_of

log = logging.getLogger(__name__)

_PROBED_IMAGES = 16
_IS_ORIENTED = np.uint64(1)  # the bit of an image's hash that says whether a viewer turns it


class BrokenImage(UserError):
    sample: int | None = None  # its index, if it stopped a training


class Naming(NamedTuple):
    """What is known about a data set's classes beyond their own names."""

    ids: Mapping[str, str] = {}  # each class's WordNet id, unless that is its name already
    guess: str | None = None  # a sentence that says how the ids were guessed, if they were
    names: Mapping[str, str] = {}  # the data's own name of each class that goes by its id


@dataclass(frozen=True, eq=False)
class LabelledImages:
    """Some images of a source, in some order, and the class of each. An index counts these images from 0."""

    source: ImageSource
    positions: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    naming: Naming | None = None  # None until the classes have been looked at
    exif_rotation: bool | None = None  # None for a benchmark whose protocol leaves its images as they are stored

    @classmethod
    def of(cls, source: ImageSource, class_names: Sequence[str] | np.ndarray, naming: Naming | None = None) -> Self:
        """All of a source, given each image's class. Classes are numbered in sorted order."""
        classes, labels = np.unique(class_names, return_inverse=True)
        return cls(source, np.arange(len(labels)), labels, tuple(map(str, classes)), naming)

    def __len__(self) -> int:
        return len(self.positions)

    def name(self, index: int) -> str:
        return self.source.name(int(self.positions[index]))

    def read(self, index: int) -> bytes:
        try:
            return self.source.read(int(self.positions[index]))
        except (FileNotFoundError, PermissionError) as error:  # Other errors may pass, and say nothing of the image.
            raise BrokenImage(f"{self.name(index)} cannot be opened ({error.strerror}); restore it.") from error

    def header(self, index: int, content: bytes) -> Image.Image:
        """Knows its size, mode and format. Only an image that has to be turned is decoded."""
        with self._naming_faults(index):
            image = open_image(content)
        return self.decode(index, content) if self.exif_rotation and exif_orientation(image) else image

    def decode(self, index: int, content: bytes | None = None, reduction: int = 1) -> Image.Image:
        """RGB, as a viewer shows it. A JPEG's sides are divided by `reduction`, which is 1, 2, 4 or 8."""
        content = self.read(index) if content is None else content
        with self._naming_faults(index):
            return decode_image(content, reduction, bool(self.exif_rotation))

    def decode_to_array(self, index: int, content: bytes, header: Image.Image, reduction: int = 1) -> np.ndarray:
        """`decode` as uint8 [H, W, 3], and sooner. Whether a flawed file is broken is still for Pillow to say."""
        if is_plain_jpeg(header):
            with suppress(ValueError):
                return decode_plain_jpeg(content, header, reduction)
        return np.array(self.decode(index, content, reduction))

    def checksum(self, index: int, content: bytes, image: Image.Image | None = None) -> int:
        """Of an image's file, its class and the way in which it was decoded to `image`, if it was."""
        name = self.classes[self.labels[index]].encode(errors="surrogateescape")
        adjusted = b"\0adjusted" if image is not None and was_adjusted(image) else b""
        return int.from_bytes(hashlib.sha256(content + name + adjusted).digest()[:7])

    @contextmanager
    def _naming_faults(self, index: int) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise all kinds.
            cause = "no known image format" if isinstance(error, UnidentifiedImageError) else first_line(error)
            raise BrokenImage(f"{self.name(index)} cannot be read as an image ({cause}); replace it.") from error

    def check_all(self) -> None:
        """Decodes every image, and names all broken ones. A set that has passed is not read again."""

        def problem(index: int) -> str | None:
            try:
                self.decode(index, reduction=8)
            except BrokenImage as error:
                return str(error)
            return None

        def check() -> dict[str, bool]:
            problems = read_all(problem, range(len(self)), "Checking %s validation images, once.")
            refuse_broken([text for text in problems if text])
            return {"passed": True}

        cached_json("checked", self.stamp(), "check the images", check)

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, positions=self.positions[indices], labels=self.labels[indices])

    def with_classes(self, classes: Sequence[str]) -> Self:
        """The images of those classes, labelled by their place among them."""
        place = {name: index for index, name in enumerate(classes)}
        labels = np.array([place.get(name, -1) for name in self.classes])[self.labels]
        return replace(self, labels=labels, classes=tuple(classes)).take(labels >= 0)

    @property
    def class_ids(self) -> tuple[str, ...]:
        """The classes by their WordNet ids where those are known, and otherwise by their own names."""
        ids = self.naming.ids if self.naming else {}
        return standard_spelling([ids.get(name, name) for name in self.classes])

    @property
    def own_names(self) -> tuple[str, ...]:
        """The classes as the data names them."""
        names = self.naming.names if self.naming else {}
        return standard_spelling([names.get(name, name) for name in self.classes])

    def named_for(self, ids: Mapping[str, str]) -> Self:
        """With the classes under a model's `class_ids`. `ids` has the id of each of the model's classes, by name.

        A class that has one of those names is that class. Otherwise the data's WordNet ids count.
        """
        if not ids.keys().isdisjoint(self.own_names):
            classes = tuple(ids.get(name, name) for name in self.own_names)
            guess = self.naming.guess if self.naming and classes != self.own_names else None
            return replace(self, classes=classes, naming=Naming(guess=guess))
        return replace(self, classes=self.class_ids, naming=Naming(guess=self.naming.guess if self.naming else None))

    @property
    def probed(self) -> np.ndarray:
        """The indices of the images in the fingerprint."""
        return np.linspace(0, len(self) - 1, min(_PROBED_IMAGES, len(self)), dtype=int)

    def fingerprint(self) -> str:
        """A hash of the labels and a few images, for a run's folder. `hashes` covers every image."""
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        content = hashlib.sha256(self.labels.astype("<i8").tobytes())
        for index in self.probed:
            content.update(self.read(index))
        return digest([self.classes, content.hexdigest()])

    def content_hashes(self) -> np.ndarray:
        """A hash of each image's file. The files are read again only after one has changed."""

        def hash_image(index: int) -> int:
            try:
                content = self.read(index)
            except BrokenImage:  # Whatever decodes it will name it.
                content = b""
            return hash_of(content) & ~1 | is_oriented(content)

        stamp = [self.source.stamp(self.positions), hashlib.sha256(self.positions.tobytes()).hexdigest()]
        return sample_hashes(stamp, len(self), hash_image)

    def has_turned_images(self) -> bool:
        return bool(self.exif_rotation) and bool((self.content_hashes() & _IS_ORIENTED).any())

    def hashes(self) -> np.ndarray:
        """A hash of each image with its class, and with whether it is turned."""
        content = self.content_hashes() if self.exif_rotation else self.content_hashes() & ~_IS_ORIENTED
        names = hashes_of(name.encode(errors="surrogateescape") for name in self.classes)
        return content * (names[self.labels] | np.uint64(1))

    def stamp(self) -> str:
        """Changes whenever an image may have, and with the labels, the order and the decoding."""
        return self._with_labels([self.source.stamp(self.positions), bool(self.exif_rotation)])

    def place(self) -> str:
        """Like `stamp`, without asking about each file: it notices an edit in place only in the fingerprint."""
        return self._with_labels([self.source.version, self.fingerprint(), bool(self.exif_rotation)])

    def file_stamp(self) -> str:
        """Changes when any of these images' files or labels does. `prepare` stores it for each shard."""
        return digest([self.labels.tolist(), self.source.file_stamp(self.positions)])

    def _with_labels(self, source_stamp: object) -> str:
        arrays = hashlib.sha256(np.stack([self.positions, self.labels]).astype("<i8").tobytes())
        return digest([self.classes, arrays.hexdigest(), source_stamp])


def standard_spelling(classes: Sequence[str]) -> tuple[str, ...]:
    """The names as the published archives spell them. The Hub's CIFAR-100 has `cra` for `crab`."""
    is_from_the_hub = len(classes) == 100 and {"aquarium_fish", "cra"} <= set(classes)
    return tuple("crab" if is_from_the_hub and name == "cra" else name for name in classes)


def refuse_broken(problems: list[str], advice: str = "") -> None:
    """Lists every broken image, if there are several, and raises one error for all."""
    if len(problems) > 1:
        log.info("%s", "\n".join(problems))
        raise UserError(f"{len(problems):,} images are broken, as listed above; replace or remove them.{advice}")
    if problems:
        raise UserError(problems[0] + advice)

"""Photographs with a label for each pixel, and the checks that a pair must pass."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from robust_attention.caching import cached_json
from robust_attention.data.images.decoding import decode_image, exif_orientation, open_image
from robust_attention.data.images.sources import ImageSource
from robust_attention.data.reading import read_all, sample_hashes
from robust_attention.data.segmentation.classes import IGNORED_IN_BYTES, MaskClasses
from robust_attention.errors import UserError, first_line
from robust_attention.hashing import digest
from robust_attention.runs.identity import hash_of

# Pixels without a class, once read. PyTorch's losses pass over this value unasked.
IGNORED = -100

_PROBED_PAIRS = 16
_MOST_OBLONG = 64
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def mmseg() -> ModuleType:
    """Loaded on first use, for it is an extra."""
    from robust_attention.openmmlab import pipeline

    return pipeline


def as_targets(labels: np.ndarray) -> np.ndarray:
    return np.where(labels == IGNORED_IN_BYTES, IGNORED, labels.astype(np.int64))


@dataclass(frozen=True, eq=False)
class SegmentationDataset:
    """An image and its mask have one position in the two sources."""

    images: ImageSource
    masks: ImageSource
    positions: np.ndarray
    mask_classes: MaskClasses
    left_out: int = 0  # by `take`

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.mask_classes.classes

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, positions=self.positions[indices], left_out=self.left_out + len(self) - len(indices))

    def read(self, index: int) -> tuple[bytes, bytes]:
        position = int(self.positions[index])
        return self.images.read(position), self.masks.read(position)

    def decode(self, index: int, content: tuple[bytes, bytes] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """RGB [H, W, 3] and labels [H, W], both uint8. Classes count from 0, and 255 is ignored."""
        image, mask = content or self.read(index)
        self._check(index, (image, mask))
        labels = self.mask_classes.labels(np.asarray(open_image(mask)))
        if _needs_own_decoding(image):
            with _opened(image, self.images.name(int(self.positions[index]))):
                return np.array(decode_image(image, rotate=True)), labels
        pixels = mmseg().load_image(image)
        if pixels is None:
            raise UserError(f"{self.images.name(int(self.positions[index]))} is cut short or damaged; replace it.")
        return pixels, labels

    def checksum(self, content: tuple[bytes, bytes]) -> int:
        """Of a pair's files, and the way in which its image is decoded."""
        adjusted = b"\0adjusted" if _needs_own_decoding(content[0]) else b""
        return int.from_bytes(hashlib.sha256(b"".join(content) + adjusted).digest()[:7])

    def check_all(self) -> Self:
        """So that a bad mask ends a run at its start. Files that have passed are not read again."""

        def check() -> dict[str, bool]:
            task = "Checking %s images and their masks, once."
            read_all(lambda index: self._check(index, self.read(index), whole=True), range(len(self)), task)
            return {"passed": True}

        cached_json("checked", self.stamp(), "check the images and masks", check)
        return self

    def fingerprint(self) -> str:
        """A hash of the size and a few pairs, for a run's folder. `hashes` covers every pair."""
        content = hashlib.sha256()
        for index in np.linspace(0, len(self) - 1, min(_PROBED_PAIRS, len(self)), dtype=int):
            content.update(b"".join(self.read(index)))
        return digest([len(self), content.hexdigest()])

    def content_hashes(self) -> np.ndarray:
        """A hash of each image's file. The files are read again only after one has changed."""
        return self._hashes_in(self.images)

    def hashes(self) -> np.ndarray:
        """A hash of each image with its mask."""
        return self.content_hashes() * (self._hashes_in(self.masks) | np.uint64(1))

    def _hashes_in(self, source: ImageSource) -> np.ndarray:
        stamp = ["scenes", source.stamp(self.positions), self.positions.tolist()]
        return sample_hashes(stamp, len(self), lambda index: hash_of(source.read(int(self.positions[index]))))

    def stamp(self) -> str:
        """Changes whenever an image or a mask may have, and with the classes."""
        stamps = [source.stamp(self.positions) for source in (self.images, self.masks)]
        return digest([self.positions.tolist(), *stamps, self.mask_classes.settings()])

    def place(self) -> str:
        """Changes with the place and the names of the images and masks, and with the fingerprint."""
        return digest([self.positions.tolist(), self.images.version, self.masks.version, self.fingerprint()])

    def _check(self, index: int, content: tuple[bytes, bytes], whole: bool = False) -> None:
        image_name, mask_name = (source.name(int(self.positions[index])) for source in (self.images, self.masks))
        with _opened(content[0], image_name) as image:
            sideways = exif_orientation(image) in _TURNED_SIDEWAYS
            size = image.size[::-1] if sideways else image.size
            if whole:
                decode_image(content[0], reduction=8)
        if min(size) < 2 or max(size) > _MOST_OBLONG * min(size):
            raise UserError(f"{image_name} is {size[0]}×{size[1]} px, too thin to be resized; remove it and its mask.")
        with _opened(content[1], mask_name) as mask:
            kind, mode, mask_size, labels = mask.format, mask.mode, mask.size, np.asarray(mask)
        if labels.ndim > 2:
            raise UserError(
                f"{mask_name} is a colour mask ({mode}), as pictures of masks and the full ADE20K release have; "
                "give masks with one channel of labels, as ADEChallengeData2016's are."
            )
        if kind == "JPEG":
            raise UserError(f"{mask_name} is a JPEG, whose compression changes labels; give the original PNG.")
        self.mask_classes.require_known(labels, mask_name)
        if mask_size != size:
            raise UserError(
                f"{mask_name} is {mask_size[0]}×{mask_size[1]} px and its image {size[0]}×{size[1]}"
                f"{', turned as its EXIF tag says' * sideways}; give both one size."
            )


def _needs_own_decoding(content: bytes) -> bool:
    """mmsegmentation's reader would drop the transparency, or misread the depth."""
    image = open_image(content)
    return image.has_transparency_data or image.mode in ("I", "F")


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    try:
        yield open_image(content)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = "no known image format" if isinstance(error, UnidentifiedImageError) else first_line(error)
        raise UserError(f"{name} cannot be read as an image ({cause}); replace it.") from error

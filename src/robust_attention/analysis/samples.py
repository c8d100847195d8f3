"""The images or passages that a model is analysed on. Each is read only when its turn comes."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageFiles
from robust_attention.data.listing import list_images
from robust_attention.data.segmentation.dataset import SegmentationDataset
from robust_attention.data.text.words import split_lines
from robust_attention.errors import UserError
from robust_attention.files import read_text


def _in_parts(words: list[str], most: int) -> list[str]:
    """Or a text without line breaks would be one passage."""
    return [" ".join(words[start : start + most]) for start in range(0, len(words) or 1, most)]


class Samples(NamedTuple):
    name: str
    available: int
    read: Callable[[int], Any]  # a Pillow image, or a text

    @classmethod
    def of_images(cls, name: str, images: LabelledImages | SegmentationDataset) -> Self:
        if isinstance(images, SegmentationDataset):
            return cls(name, len(images), lambda index: Image.fromarray(images.decode(index)[0]))
        return cls(name, len(images), images.decode)

    @classmethod
    def of_lines(cls, name: str, lines: Iterable[str], words: int) -> Self:
        """A passage is as many whole lines as hold that many words. A shorter text is one passage."""
        passages, pending, count = [], "", 0
        for line in (part for whole in lines for part in _in_parts(whole.split(), 2 * words)):
            if "\0" in line:  # UTF-16 without a byte-order mark is valid UTF-8.
                raise UserError(f"{name} is not UTF-8 text; save it as UTF-8.")
            pending, count = pending + line + "\n", count + len(line.split())
            if count >= words:
                passages.append(pending.lstrip())
                pending, count = "", 0
        if not passages and not count:
            raise UserError(f"{name} has no words; give a text file that has.")
        passages = passages or [pending.strip()]
        return cls(name, len(passages), passages.__getitem__)

    @classmethod
    def at(cls, path: Path, words: int | None) -> Self:
        """`words` is None for a model that reads images."""
        if words is not None:
            if not path.is_file():
                raise UserError(f"This model reads text, and {path} is no file; give a text file as data.")
            return cls.of_lines(str(path), split_lines(read_text(path)), words)
        if not path.is_dir() or not len(names := list_images(path)):
            raise UserError(f"This model reads images, and {path} is no folder that has some; give one as data.")
        return cls.of_images(str(path), LabelledImages.of(ImageFiles(path, names), np.full(len(names), "")))

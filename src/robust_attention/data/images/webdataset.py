"""WebDataset shards on disk: each image is `<key>.<any image suffix>`, and has its class in `<key>.cls`."""

import tarfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from robust_attention.data.hub import DatasetSplits
from robust_attention.data.images.classes import from_label_column, ids_in_file_names
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageFiles
from robust_attention.data.images.tars import TarImage, files_in, index_tars, opened_tar
from robust_attention.data.listing import IMAGE_SUFFIXES
from robust_attention.errors import UserError

# Of a sample's several images, the first of these is the one to classify.
_IMAGE_KEYS = tuple(dict.fromkeys(["image", "img", "jpg", "jpeg", "png", *(one[1:] for one in IMAGE_SUFFIXES)]))
_LONGEST_LABEL = 200


class WebDatasetReader:
    def __init__(self, root: Path, train_split: str) -> None:
        self._splits, self._train_split = DatasetSplits(str(root)), train_split

    def read(self, names: Sequence[str]) -> LabelledImages:
        split = self._splits.find(names, "train_split" if self._train_split in names else "val_split")
        images, labels = self._open(split)
        return from_label_column(images, labels, None, partial(self._training_ids, split))

    def _training_ids(self, split: str) -> dict[Any, str]:
        if split == self._train_split or not self._splits.has(self._train_split):
            return {}
        images, labels = self._open(self._train_split)
        return ids_in_file_names(images.file_names(), labels.tolist())

    def _open(self, split: str) -> tuple[ImageFiles, np.ndarray]:
        images, labels = index_tars(self._splits.checked_shards(split), _samples)
        if np.char.isdecimal(np.char.lstrip(labels, "-")).all():
            labels = labels.astype(np.int64)
            if labels.min() < 0:
                raise UserError(f"{self._splits.origin(split)} has images without a label; choose a labelled split.")
        return images, labels


def _samples(shard: Path) -> list[TarImage]:
    samples: list[dict[str, tarfile.TarInfo]] = []
    latest: dict[str, dict[str, tarfile.TarInfo]] = {}  # by key
    with opened_tar(shard) as archive:
        for member in files_in(archive, shard):
            folder, _, name = member.name.rpartition("/")
            stem, _, suffix = name.partition(".")
            key, suffix = f"{folder}/{stem}", suffix.lower()
            if key not in latest or suffix in latest[key]:
                latest[key] = {}
                samples.append(latest[key])
            latest[key][suffix] = member
        found = (_sample(parts, archive, shard) for parts in samples)
        return [image for image in found if image is not None]


def _sample(parts: dict[str, tarfile.TarInfo], archive: tarfile.TarFile, shard: Path) -> TarImage | None:
    """None for files that belong to no sample, such as a README."""
    image = next((parts[key] for key in _IMAGE_KEYS if key in parts), None)
    if image is None and "cls" not in parts:
        return None
    if image is None:
        raise UserError(f"{parts['cls'].name} in {shard} has no image with the same key, such as a jpg or png; add it.")
    stream = archive.extractfile(parts["cls"]) if "cls" in parts else None
    label = stream.read(_LONGEST_LABEL).decode("utf-8-sig", "surrogateescape").strip() if stream else ""
    if not label:
        raise UserError(
            f"{image.name} in {shard} has no class; a shard needs a <key>.cls file for each image. "
            "Unpack any other archive, and give its folder."
        )
    return TarImage(image.name, image.offset_data, image.size, label)

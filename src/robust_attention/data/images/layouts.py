"""Recognises how a data set is laid out, and reads its splits."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from robust_attention.data.hub import HUB_PREFIX, VALIDATION_NAMES, find_shards
from robust_attention.data.images import imagenet
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.folders import read_class_folders
from robust_attention.data.images.hub import DatasetReader
from robust_attention.data.images.prepared import MANIFEST, PreparedReader
from robust_attention.data.images.webdataset import WebDatasetReader
from robust_attention.data.listing import IMAGE_SUFFIXES, subfolders
from robust_attention.errors import GETTING_THE_DATA, UserError, some_of

# Where Kaggle's ImageNet and Tiny ImageNet keep `train/` and `val/`, from whichever level `data.root` names.
_INNER_FOLDERS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC", "tiny-imagenet-200")
_ILSVRC_NAMES = {"train": imagenet.TRAIN_NAME} | dict.fromkeys(VALIDATION_NAMES, imagenet.VALIDATION_NAME)


class SplitReader(Protocol):
    def read(self, names: Sequence[str]) -> LabelledImages:
        """The first split that has one of those names."""


class _FolderReader:
    """Reads folders of images, and ILSVRC's tar files at any stage of unpacking."""

    def __init__(self, root: Path, train_split: str) -> None:
        self._root, self._train_split = root, train_split

    def read(self, names: Sequence[str]) -> LabelledImages:
        published = _ILSVRC_NAMES.get(names[0])
        folders = [self._root / name for name in filter(None, (*names, published)) if (self._root / name).is_dir()]
        archives = [place / f"{published}.tar" for place in (self._root, *folders)]
        archive = next(filter(Path.is_file, archives), None)
        if archive is not None and not (folders and _is_unpacked(folders[0])):
            if published == imagenet.TRAIN_NAME:
                return imagenet.read_class_archives([archive])
            return imagenet.read_flat_archive(archive)
        if folders:
            return _read_folder(folders[0])
        # To be scored, one split's own folder will do.
        if tuple(names) != VALIDATION_NAMES or (self._root / self._train_split).is_dir():
            raise UserError(
                f"{self._root} has no folder '{names[0]}'; data.root should hold train/<class>/ and val/<class>/, "
                "ILSVRC's two tar files and its devkit, Kaggle's ILSVRC/, "
                "or parquet or tar shards. CIFAR's batches need task=cifar10 or cifar100. "
                f"{GETTING_THE_DATA}"
            )
        return _read_folder(self._root)


def _is_unpacked(folder: Path) -> bool:
    if subfolders(folder) or imagenet.class_archives(folder):
        return True
    return any(file.name.lower().endswith(IMAGE_SUFFIXES) for file in folder.iterdir())


def _read_folder(folder: Path) -> LabelledImages:
    archives, unpacked = imagenet.class_archives(folder), set(subfolders(folder))
    if packed := sorted({file.stem for file in archives} - unpacked):
        if unpacked - {file.stem for file in archives}:
            raise UserError(f"{folder} is half unpacked; unpack {some_of([f'{name}.tar' for name in packed])} too.")
        return imagenet.read_class_archives(archives)
    if archives:
        _require_fully_unpacked(folder, archives)
    return imagenet.read_flat_folder(folder) or read_class_folders(folder)


def _require_fully_unpacked(folder: Path, archives: list[Path]) -> None:
    """Unpacking that was interrupted leaves a class's folder with only some of the images in its tar file."""
    packed = imagenet.read_class_archives(archives)
    counts = zip(packed.classes, np.bincount(packed.labels), strict=True)
    if short := [f"{name}.tar" for name, count in counts if len(os.listdir(folder / name)) < count]:  # noqa: PTH208
        raise UserError(
            f"{folder} is half unpacked; unpack {some_of(short)} again. If you removed images on purpose, "
            "move the tar files away."
        )


def open_layout(root: str, train_split: str, val_names: Sequence[str]) -> SplitReader:
    if HUB_PREFIX.match(root):
        return DatasetReader(root, train_split)
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"There is no folder {folder}; set data.root to the data, or to hf:<name> for the Hub. {GETTING_THE_DATA}"
        )
    if (folder / MANIFEST).is_file():
        return PreparedReader(folder)
    splits = [folder / name for name in (train_split, *val_names)]
    for inner in _INNER_FOLDERS:
        if (folder / inner).is_dir() and (inner.endswith("CLS-LOC") or not any(map(Path.is_dir, splits))):
            return _FolderReader(folder / inner, train_split)
    # Class folders come first: the archives that they were unpacked from often lie beside them.
    if any(split.is_dir() and subfolders(split) for split in splits):
        return _FolderReader(folder, train_split)
    shards = [file for file in find_shards(folder) if not imagenet.is_ilsvrc_archive(file)]
    if not shards:
        return _FolderReader(folder, train_split)
    if all(shard.suffix == ".tar" for shard in shards) and not _is_compressed(shards[0]):
        return WebDatasetReader(folder, train_split)
    return DatasetReader(str(folder), train_split)


def _is_compressed(shard: Path) -> bool:
    with shard.open("rb") as stream:
        return stream.read(2) == b"\x1f\x8b"

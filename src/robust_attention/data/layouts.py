"""Recognises how a data set is laid out, and reads its splits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from robust_attention.data import kaggle
from robust_attention.data.folders import read_class_folders
from robust_attention.data.hub import HUB_PREFIX, VALIDATION_NAMES, find_shards
from robust_attention.data.hub_images import DatasetReader
from robust_attention.data.images import LabelledImages
from robust_attention.data.listing import subfolders
from robust_attention.data.prepared import MANIFEST, PreparedReader
from robust_attention.errors import UserError


class SplitReader(Protocol):
    def read(self, names: Sequence[str]) -> LabelledImages:
        """The first split that has one of those names."""


class _FolderReader:
    def __init__(self, root: Path, train_split: str) -> None:
        self._root, self._train_split = root, train_split

    def read(self, names: Sequence[str]) -> LabelledImages:
        folder = next((self._root / name for name in names if (self._root / name).is_dir()), None)
        if folder is None:
            # To be scored, one split's own folder will do.
            if tuple(names) != VALIDATION_NAMES or (self._root / self._train_split).is_dir():
                raise UserError(
                    f"{self._root} has no folder '{names[0]}'; data.root should hold train/<class>/ and "
                    "val/<class>/, Kaggle's ILSVRC/, or parquet or tar shards."
                )
            folder = self._root
        if not subfolders(folder) and (labels := kaggle.find_labels(folder)):
            return kaggle.read_flat_folder(folder, labels)
        return read_class_folders(folder)


def open_layout(root: str, train_split: str, val_names: Sequence[str]) -> SplitReader:
    if HUB_PREFIX.match(root):
        return DatasetReader(root, train_split)
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise UserError(f"There is no folder {folder}; set data.root to the data, or to hf:<name> for the Hub.")
    if (folder / MANIFEST).is_file():
        return PreparedReader(folder)
    folder = kaggle.splits_folder(folder)
    splits = [folder / name for name in (train_split, *val_names) if (folder / name).is_dir()]
    # Class folders come first: the archives that they were unpacked from often lie beside them.
    if not any(subfolders(split) for split in splits) and find_shards(folder):
        return DatasetReader(str(folder), train_split)
    return _FolderReader(folder, train_split)

"""Prepared data: WebDataset's tar shards, each with a table of where its images lie, so that any can be read alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robust_attention.data.images.classes import WORDNET_ID
from robust_attention.data.images.dataset import ImageSource, LabelledImages, Naming
from robust_attention.data.images.tars import archive_stamp, read_range
from robust_attention.errors import UserError
from robust_attention.hashing import digest
from robust_attention.runs.folder import read_versioned
from robust_attention.runs.schemas import PreparedManifest

MANIFEST = "prepared.json"
INDEX = np.dtype([("offset", "<i8"), ("length", "<i8"), ("label", "<i4")])


def shard_file(root: Path, split: str, number: int) -> Path:
    return root / f"{split}-{number:05}.tar"


def index_file(shard: Path) -> Path:
    return shard.with_suffix(".index.npy")


@dataclass(frozen=True, eq=False)
class _Shards(ImageSource):
    files: list[Path]
    numbers: np.ndarray  # each image's shard
    index: np.ndarray
    version: str

    def read(self, position: int) -> bytes:
        offset, length, _ = self.index[position].item()
        return read_range(self.files[self.numbers[position]], self.version, offset, length)

    def name(self, position: int) -> str:
        return f"Image {position:09} of {self.files[self.numbers[position]]}"

    def stamp(self, positions: np.ndarray) -> str:
        return self.version

    def file_stamp(self, positions: np.ndarray) -> str:
        return digest([positions.tolist(), self.old_stamp(positions)])

    def old_stamp(self, positions: np.ndarray) -> str:
        return digest([[status.st_size, status.st_mtime_ns] for status in map(Path.stat, self.files)])


class PreparedReader:
    def __init__(self, root: Path) -> None:
        self._root, self._manifest = root, read_versioned(root / MANIFEST, PreparedManifest)
        if not self._manifest["complete"]:
            raise UserError(f"{root} is only partly prepared; run the same `robust-attention prepare` again.")

    @property
    def shorter_side(self) -> int | None:
        """What the training images were shrunk to."""
        return self._manifest["shorter_side"]

    def is_imagenet(self, names: Sequence[str]) -> bool:
        """As `classes.is_imagenet` found of the original files. An older manifest can only tell by its classes."""
        split = self._manifest["splits"][self._find(names)]
        return split.get("is_imagenet", all(map(WORDNET_ID.fullmatch, split["classes"])))

    def _find(self, names: Sequence[str]) -> str:
        splits = self._manifest["splits"]
        split = next((name for name in names if name in splits), None)
        if split is None:
            raise UserError(f"{self._root} has no split '{names[0]}'; its splits are {' and '.join(splits)}.")
        return split

    def read(self, names: Sequence[str]) -> LabelledImages:
        splits, split = self._manifest["splits"], self._find(names)
        files = [shard_file(self._root, split, number) for number in range(splits[split]["shards"])]
        tables = [self._index_of(file) for file in files]
        index, numbers = np.concatenate(tables), np.repeat(np.arange(len(tables)), list(map(len, tables)))
        source = _Shards(files, numbers, index, digest(list(map(archive_stamp, files))))
        naming = Naming(**splits[split]["naming"]) if "naming" in splits[split] else None
        labels = index["label"].astype(np.int64)
        return LabelledImages(source, np.arange(len(index)), labels, tuple(splits[split]["classes"]), naming)

    def _index_of(self, shard: Path) -> np.ndarray:
        index = read_index(shard)
        if index is None:
            raise UserError(
                f"{shard} or its index is missing or cut short; copy both again, or rerun `robust-attention prepare`."
            )
        return index


def read_index(shard: Path) -> np.ndarray | None:
    """None unless both files are whole."""
    try:
        index = np.load(index_file(shard))
        return index if shard.stat().st_size >= index["offset"][-1] + index["length"][-1] else None
    except (FileNotFoundError, ValueError, EOFError, IndexError):
        return None

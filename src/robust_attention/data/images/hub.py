"""Labelled images from Hugging Face `datasets`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from robust_attention.data.hub import HUB_PREFIX, DatasetSplits, dataset_stamp, pick_column
from robust_attention.data.images.classes import from_label_column, ids_in_file_names, imagenet_classes
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageSource
from robust_attention.data.listing import files_stamp
from robust_attention.errors import UserError
from robust_attention.hashing import digest

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "JPEG")
_LABEL_COLUMNS = ("label", "cls", "labels", "fine_label")


@dataclass(frozen=True, eq=False)
class ImageRows(ImageSource):
    """The images in one column of a `datasets.Dataset`."""

    dataset: Any
    column: str
    origin: str

    @property
    def version(self) -> str:
        return dataset_stamp(self.dataset)

    def read(self, position: int) -> bytes:
        image = self.dataset[position][self.column]
        return image if isinstance(image, bytes) else image["bytes"] or Path(image["path"]).read_bytes()

    def name(self, position: int) -> str:
        row = self.dataset[position]
        image = row[self.column]
        name = row.get("__key__") or (image["path"] if isinstance(image, dict) else None)
        return f"Row {position} of {self.origin}" + (f" ({name})" if name else "")

    def file_names(self) -> Iterable[str]:
        import pyarrow
        import pyarrow.compute

        table = self.dataset.data
        if "__key__" in table.column_names:
            names = table.column("__key__")
        elif pyarrow.types.is_struct(table.column(self.column).type):
            names = pyarrow.compute.struct_field(table.column(self.column), "path")
        else:
            return ()
        return (name or "" for name in names.to_pylist())

    def stamp(self, positions: np.ndarray) -> str:
        """A row may hold only the path of its image."""
        paths = self._linked_files
        linked = files_stamp(Path(), paths, np.arange(len(paths))) if len(paths) else None
        return digest([self.version, self.column, linked])

    @cached_property
    def _linked_files(self) -> np.ndarray:
        import pyarrow
        import pyarrow.compute

        column, paths = self.dataset.data.column(self.column), []
        if pyarrow.types.is_struct(column.type):
            is_linked = pyarrow.compute.struct_field(column, "bytes").is_null()
            paths = pyarrow.compute.struct_field(column, "path").filter(is_linked).drop_null().to_pylist()
        return np.array(list(map(os.fsencode, paths)), dtype=bytes)


class DatasetReader:
    """Reads the splits of `hf:<name>`, or of a folder of shards that have their split in their path."""

    def __init__(self, root: str, train_split: str) -> None:
        self._splits, self._train_split = DatasetSplits(root), train_split
        self._has_read_train = False

    def read(self, names: Sequence[str]) -> LabelledImages:
        """The first split that has one of those names."""
        rows, label_column = self._open(names)
        labels = _column(rows.dataset, label_column)
        if labels.dtype.kind == "i" and labels.min() < 0:
            raise UserError(f"{rows.origin} has images without a label; choose a labelled split.")
        label_names = getattr(rows.dataset.features[label_column], "names", None)
        is_numbered = not label_names and np.array_equal(np.unique(labels), range(len(imagenet_classes())))
        # Fetching all of ImageNet to confirm a guess would be too much.
        stays_away = is_numbered and HUB_PREFIX.match(self._splits.root) and not self._has_read_train
        is_train = rows.origin == self._splits.origin(self._train_split)
        self._has_read_train |= is_train
        return from_label_column(rows, labels, label_names, dict if is_train or stays_away else self._training_ids)

    def _training_ids(self) -> dict[Any, str]:
        if not self._splits.has(self._train_split):
            return {}
        rows, label_column = self._open([self._train_split])
        return ids_in_file_names(rows.file_names(), _column(rows.dataset, label_column).tolist())

    def _open(self, names: Sequence[str]) -> tuple[ImageRows, str]:
        import datasets

        split = self._splits.find(names, "train_split" if self._train_split in names else "val_split")
        dataset, origin = self._splits.open(split), self._splits.origin(split)
        image, label = (pick_column(dataset, kind, origin) for kind in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
        if absent := dataset.data.column(image).null_count:
            raise UserError(
                f"{absent:,} rows of {origin} have no '{image}'; remove them. If these are shards that mix image "
                "formats, download them as uncompressed tar files, and give their folder."
            )
        if isinstance(dataset.features[image], datasets.Image):
            dataset = dataset.cast_column(image, datasets.Image(decode=False))
        wanted = [name for name in (image, label, "__key__") if name in dataset.column_names]
        return ImageRows(dataset.select_columns(wanted), image, origin), label


def _column(dataset: Any, name: str) -> np.ndarray:
    column = dataset.data.column(name)
    if column.null_count:
        raise UserError(f"{column.null_count} rows have no '{name}'; remove them from the data set.")
    values = column.to_numpy()
    if not len(values) or not isinstance(values[0], np.integer | np.bool_ | str):
        raise UserError(f"The column '{name}' has {len(values):,} rows of {column.type}; give each image one class.")
    return values

"""Labelled images from Hugging Face `datasets`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from timm.data import ImageNetInfo

from robust_attention.data.hub import DatasetSplits, dataset_stamp, pick_column
from robust_attention.data.images import LabelledImages
from robust_attention.data.wordnet import WORDNET_ID, imagenet_classes
from robust_attention.errors import UserError

log = logging.getLogger(__name__)

_IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp", "JPEG")
_LABEL_COLUMNS = ("label", "cls", "labels", "fine_label")


@dataclass(frozen=True, eq=False)
class ImageRows:
    dataset: Any
    column: str
    origin: str

    def read(self, position: int) -> bytes:
        image = self.dataset[position][self.column]
        return image if isinstance(image, bytes) else image["bytes"] or Path(image["path"]).read_bytes()

    def name(self, position: int) -> str:
        row = self.dataset[position]
        image = row[self.column]
        name = row.get("__key__") or (image["path"] if isinstance(image, dict) else None)
        return f"Row {position} of {self.origin}" + (f" ({name})" if name else "")

    def stamp(self, positions: np.ndarray) -> str:
        return dataset_stamp(self.dataset)


class DatasetReader:
    """Reads the splits of `hf:<name>`, or of a folder of shards that have their split in their path."""

    def __init__(self, root: str, train_split: str) -> None:
        self._splits, self._train_split = DatasetSplits(root), train_split
        self._train_ids: dict[Any, str] | None = None

    def read(self, names: Sequence[str]) -> LabelledImages:
        """The first split that has one of those names."""
        rows, label_column = self._open(names)
        values, labels = np.unique(_column(rows.dataset, label_column), return_inverse=True)
        if values.dtype.kind == "i" and values[0] < 0:
            raise UserError(f"{rows.origin} has images without a label; choose a labelled split.")
        class_of = self._name_classes(rows, label_column, values.tolist())
        return LabelledImages.of(rows, np.array([class_of[value] for value in values.tolist()])[labels])

    def _name_classes(self, rows: ImageRows, label_column: str, values: list[Any]) -> dict[Any, str]:
        """WordNet ids wherever the data gives them away, so that every suite finds the model's classes."""
        names = getattr(rows.dataset.features[label_column], "names", None)
        if names and all(WORDNET_ID.fullmatch(name) for name in names):
            return dict(enumerate(names))
        if names and _are_imagenet_names(names):
            return dict(enumerate(imagenet_classes()))
        whole_imagenet = not names and values == list(range(len(imagenet_classes())))
        ids = _ids_in_file_names(rows, label_column)
        if rows.origin == self._splits.origin(self._train_split):
            self._train_ids = ids
        elif not ids:
            if self._train_ids is None and not whole_imagenet and self._splits.has(self._train_split):
                self._train_ids = _ids_in_file_names(*self._open([self._train_split]))
            ids = self._train_ids or {}
        if ids.keys() >= set(values):
            return ids
        if whole_imagenet:
            log.info("%s numbers 1,000 classes without naming them; they are taken as ImageNet's.", rows.origin)
            return dict(enumerate(imagenet_classes()))
        return {value: names[value] if names else str(value) for value in values}

    def _open(self, names: Sequence[str]) -> tuple[ImageRows, str]:
        import datasets

        split = self._splits.find(names, "train_split" if self._train_split in names else "val_split")
        dataset, origin = self._splits.open(split), self._splits.origin(split)
        image, label = (pick_column(dataset, kind, origin) for kind in (_IMAGE_COLUMNS, _LABEL_COLUMNS))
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


def _ids_in_file_names(rows: ImageRows, label_column: str) -> dict[Any, str]:
    """Each label's WordNet id, if every file name holds one and they pair off."""
    import pyarrow
    import pyarrow.compute

    table = rows.dataset.data
    if "__key__" in table.column_names:
        names = table.column("__key__")
    elif pyarrow.types.is_struct(table.column(rows.column).type):
        names = pyarrow.compute.struct_field(table.column(rows.column), "path")
    else:
        return {}
    ids: dict[Any, str] = {}
    for name, label in zip(names.to_pylist(), _column(rows.dataset, label_column).tolist(), strict=True):
        found = WORDNET_ID.search(name or "")
        if not found or ids.setdefault(label, found[0]) != found[0]:
            return {}
    return ids if len(set(ids.values())) == len(ids) else {}


def _are_imagenet_names(names: Sequence[str]) -> bool:
    """Copies word a few of the English names differently."""
    known = ImageNetInfo().label_descriptions()
    same = sum(a.split(",")[0].lower() == b.split(",")[0].lower() for a, b in zip(names, known, strict=False))
    return len(names) == len(known) and same > len(known) / 2

"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) as their Python batches unpack."""

import codecs
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from robust_attention.data.hub import find_shards
from robust_attention.data.images.dataset import LabelledImages, Naming
from robust_attention.data.images.sources import ImageArray
from robust_attention.errors import GETTING_THE_DATA, UserError, first_line

SIDE = 32
PPM_HEADER = b"P6 %d %d 255\n" % (SIDE, SIDE)
_IMAGE_BYTES = 3 * SIDE * SIDE


class CifarSet(NamedTuple):
    title: str
    classes: int
    folder: str  # that its archive makes
    files: dict[str, Sequence[str]]  # of each split
    meta_file: str
    labels_key: str
    names_key: str


CIFAR_SETS = {
    "cifar10": CifarSet(
        "CIFAR-10",
        10,
        "cifar-10-batches-py",
        {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]},
        "batches.meta",
        "labels",
        "label_names",
    ),
    "cifar100": CifarSet(
        "CIFAR-100",
        100,
        "cifar-100-python",
        {"train": ["train"], "test": ["test"]},
        "meta",
        "fine_labels",
        "fine_label_names",
    ),
}


class CifarReader:
    def __init__(self, folder: Path, layout: CifarSet) -> None:
        self._folder, self._layout = folder, layout

    def read(self, names: Sequence[str]) -> LabelledImages:
        layout = self._layout
        if names[0] not in layout.files:
            raise UserError(f"{layout.title} has no split '{names[0]}'; choose train or test.")
        classes = self._entries(layout.meta_file).get(layout.names_key)
        if not (isinstance(classes, list) and len(classes) == layout.classes):
            raise self._damaged(layout.meta_file, f"it does not name {layout.classes} classes")
        pixels, labels = zip(*map(self._batch, layout.files[names[0]]), strict=True)
        source = ImageArray(np.concatenate(pixels), PPM_HEADER, f"the {names[0]} split of {self._folder}")
        return LabelledImages.of(source, np.array(list(map(_text, classes)))[np.concatenate(labels)], Naming())

    def _batch(self, name: str) -> tuple[np.ndarray, list[int]]:
        entries = self._entries(name)
        data, labels = entries.get("data"), entries.get(self._layout.labels_key)
        if not (isinstance(labels, list) and labels and all(one in range(self._layout.classes) for one in labels)):
            raise self._damaged(name, f"it has no list of labels below {self._layout.classes}")
        if not isinstance(data, _Array) or len(data.content) != len(labels) * _IMAGE_BYTES:
            raise self._damaged(name, f"it has no image for each of its {len(labels):,} labels")
        rows = np.frombuffer(data.content, np.uint8).reshape(len(labels), _IMAGE_BYTES, order=data.order)
        return np.ascontiguousarray(rows.reshape(-1, 3, SIDE, SIDE).transpose(0, 2, 3, 1)), labels

    def _entries(self, name: str) -> dict[str, Any]:
        if not (self._folder / name).is_file():
            raise self._damaged(name, "it is missing")
        with (self._folder / name).open("rb") as stream:
            try:
                return {_text(key): value for key, value in _PlainUnpickler(stream, encoding="bytes").load().items()}
            except Exception as error:  # A damaged pickle raises all kinds.
                raise self._damaged(name, first_line(error)) from error

    def _damaged(self, name: str, cause: str) -> UserError:
        return UserError(
            f"{self._folder / name} cannot be read as a file of {self._layout.title} ({cause}); "
            f"unpack the Python version again. {GETTING_THE_DATA}"
        )


def open_cifar(root: Path, source: str) -> CifarReader | None:
    """`root` is the unpacked folder, or holds it. None if it has no Python batches, and so may be another layout."""
    wanted = CIFAR_SETS[source]
    for name, layout in sorted(CIFAR_SETS.items(), key=lambda item: item[0] != source):
        for folder in (root / layout.folder, root):
            if any((folder / file).is_file() for file in (layout.meta_file, *layout.files["test"])):
                if layout is not wanted:
                    raise UserError(
                        f"{folder} is {layout.title}; set data.root to {wanted.title}, or train with task={name}."
                    )
                return CifarReader(folder, layout)
    if (archive := root / f"{wanted.title.lower()}-python.tar.gz").is_file():
        raise UserError(f"{archive} is still packed; run `tar xzf {archive.name}` in its folder.")
    if root.is_dir() and not (root / "train").is_dir() and not find_shards(root):
        raise UserError(
            f"{root} has no {wanted.folder}/; unpack {wanted.title}'s Python version there. {GETTING_THE_DATA}"
        )
    return None


def require_cifar_classes(count: int, source: str, root: str) -> None:
    wanted = CIFAR_SETS[source]
    if count != wanted.classes:
        raise UserError(
            f"{root} has {count:,} classes, and {wanted.title} has {wanted.classes}; set data.root to {wanted.title}, "
            "or train with the task of that data."
        )


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class _Array:
    """Stands in for NumPy's arrays and dtypes in a pickle, and keeps only an array's bytes."""

    content = b""
    order: Literal["C", "F"] = "C"

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if len(state) == 5 and isinstance(state[4], bytes):  # version, shape, dtype, Fortran order, bytes
            self.content, self.order = state[4], "F" if state[3] else "C"


def _from_buffer(content: bytes | bytearray, _dtype: _Array, _shape: Any, order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, None, None, order == "F", bytes(memoryview(content))))
    return array


def _latin1(text: str, _encoding: str) -> bytes:
    return codecs.encode(text, "latin1")


class _PlainUnpickler(pickle.Unpickler):
    """Builds lists, dicts, numbers and bytes. It imports nothing, and calls only the stand-ins above."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Array
        if module.partition(".")[0] == "numpy" and name == "_frombuffer":
            return _from_buffer
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes in the published files' protocol.
            return _latin1
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is never run")

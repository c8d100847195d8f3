"""Images as files, and one folder for each class."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from robust_attention.data.images.dataset import ImageSource, LabelledImages
from robust_attention.data.listing import files_stamp, folder_stamp, list_images, subfolders
from robust_attention.errors import UserError, some_of

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ImageFiles(ImageSource):
    root: Path
    names: np.ndarray

    def name(self, position: int) -> str:
        return f"{self.root}/{os.fsdecode(self.names[position])}"

    def read(self, position: int) -> bytes:
        return Path(self.name(position)).read_bytes()

    def file_names(self) -> Iterator[str]:
        return (os.fsdecode(name.rpartition(b"/")[2]) for name in self.names)

    def stamp(self, positions: np.ndarray) -> str:
        return files_stamp(self.root, self.names, positions)

    def place(self, positions: np.ndarray) -> str:
        return folder_stamp(self.root)

    def file_stamp(self, positions: np.ndarray) -> str:
        content = hashlib.sha256()
        for position in positions:
            with suppress(FileNotFoundError):  # A link that leads nowhere is named when it is read.
                status = Path(self.name(position)).stat()
                content.update(b"%s %d %d\n" % (self.names[position], status.st_size, status.st_mtime_ns))
        return content.hexdigest()


def read_class_folders(root: Path) -> LabelledImages:
    """`root/<class>/…/<image>`. Sorted WordNet ids are ImageNet's own order."""
    names = list_images(root)
    if not len(names):
        raise UserError(f"{root} holds no images; put them in {root / '<class>'}, or give another folder.")
    runs = _runs_of_one_folder(names, root)
    classes = sorted(runs)
    if empty := sorted(set(subfolders(root)) - set(classes)):
        log.warning("Left out of %s, as they hold no images: %s.", root, some_of(empty))
    place = {name: index for index, name in enumerate(classes)}
    labels = np.repeat([place[name] for name in runs], list(runs.values()))
    return LabelledImages(ImageFiles(root, names), np.arange(len(names)), labels, tuple(classes))


def _runs_of_one_folder(names: np.ndarray, root: Path) -> dict[str, int]:
    """Each top folder's number of images, in the order of the sorted `names`."""
    runs, start = {}, 0
    while start < len(names):
        folder, slash, _ = names[start].partition(b"/")
        if not slash:
            raise UserError(
                f"{root / os.fsdecode(folder)} lies in no class folder; move it into one. "
                "A flat validation folder needs its labels beside it: ILSVRC2012_devkit_t12.tar.gz, or Kaggle's "
                "LOC_val_solution.csv."
            )
        end = int(np.searchsorted(names, folder + b"0"))  # "0" follows "/".
        runs[os.fsdecode(folder)] = end - start
        start = end
    return runs

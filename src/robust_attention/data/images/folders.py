"""The layout with one folder of images for each class."""

import logging
import os
from pathlib import Path

import numpy as np

from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageFiles
from robust_attention.data.listing import list_images, subfolders
from robust_attention.errors import UserError, some_of

log = logging.getLogger(__name__)


def read_class_folders(root: Path) -> LabelledImages:
    """`root/<class>/…/<image>`. Sorted WordNet ids are ImageNet's own order."""
    source = ImageFiles(root, list_images(root))
    if not len(source.files):
        raise UserError(f"{root} holds no images; put them in {root / '<class>'}, or give another folder.")
    runs = _runs_of_one_folder(source.files, root)
    classes = sorted(runs)
    if empty := sorted(set(subfolders(root)) - set(classes)):
        log.warning("Left out of %s, as they hold no images: %s.", root, some_of(empty))
    place = {name: index for index, name in enumerate(classes)}
    labels = np.repeat([place[name] for name in runs], list(runs.values()))
    return LabelledImages(source, np.arange(len(labels)), labels, tuple(classes))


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

"""Validation images that lie in one folder or tar file and have their labels in a table, as Kaggle's ImageNet does."""

import csv
import logging
from pathlib import Path

from robust_attention.data.images import imagenet as ilsvrc
from robust_attention.data.images.dataset import ImageSource, LabelledImages
from robust_attention.data.images.folders import ImageFiles
from robust_attention.data.listing import list_images, subfolders
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.files import read_text

log = logging.getLogger(__name__)


_COLUMNS = ("imageid", "predictionstring")


def find_labels(flat_folder: Path) -> Path | None:
    """The CSV file lies beside `ILSVRC/`, four levels up, or anywhere between."""
    for folder in flat_folder.absolute().parents[:4]:
        for name in ("LOC_val_solution.csv", "LOC_val_solution.csv.gz"):
            if (folder / name).is_file():
                return folder / name
    return None


def read_labels(file: Path) -> dict[str, str]:
    """Each image's WordNet id: the first word of its `PredictionString`."""
    lines = read_text(file).splitlines()
    start = next((n for n, line in enumerate(lines) if all(c in line.lower() for c in _COLUMNS)), None)
    if start is None:
        raise UserError(f"{file} has no columns ImageId and PredictionString; use Kaggle's file.")
    rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    labels: dict[str, str] = {}
    try:
        header = [cell.strip().lower() for cell in next(rows)]
        columns = [header.index(name) for name in _COLUMNS]
        for row in rows:
            image, words = (row[column].strip() if column < len(row) else "" for column in columns)
            where = f"Line {start + rows.line_num} of {file}"
            if bool(image) != bool(words):
                raise UserError(f"{where} lacks its image or its label; mend or remove it.")
            if image and labels.setdefault(Path(image).stem, words.split()[0]) != words.split()[0]:
                raise UserError(f"{where} gives {image} a second class; keep one.")
    except UserError:
        raise
    except (csv.Error, ValueError) as error:
        raise UserError(f"{file} cannot be read as CSV ({first_line(error)}); use Kaggle's file.") from error
    return labels


_TINY_LABELS = "val_annotations.txt"


def read_flat_folder(folder: Path) -> LabelledImages | None:
    """None if the folder has class folders, or no file of labels."""
    if subfolders(folder) == ["images"] and (folder / _TINY_LABELS).is_file():
        file = folder / _TINY_LABELS
        return _labelled(_files(folder / "images"), _read_tiny_labels(file), file)
    if subfolders(folder) in ([], [ilsvrc.DEVKIT_NAME]) and (found := _find_labels(folder)):
        return _labelled(_files(folder), *found)
    return None


def read_flat_archive(file: Path) -> LabelledImages:
    found = _find_labels(file)
    if found is None:
        raise UserError(f"{file} has no labels; put {ilsvrc.DEVKIT_NAME}.tar.gz, from the same page, beside it.")
    return _labelled(ilsvrc.read_flat_archive(file), *found)


def _find_labels(images: Path) -> tuple[dict[str, str], Path] | None:
    if file := find_labels(images):
        return read_labels(file), file
    if devkit := ilsvrc.find_devkit(images):
        return ilsvrc.read_devkit_labels(devkit), devkit
    return None


def _files(folder: Path) -> ImageFiles:
    names = list_images(folder)
    if not len(names):
        raise UserError(f"{folder} holds no images; unpack the validation images there.")
    return ImageFiles(folder, names)


def _labelled(source: ImageSource, labels: dict[str, str], labels_file: Path) -> LabelledImages:
    """`labels` has each image's class under the image's name without its suffix."""
    stems = [Path(name).stem for name in source.file_names()]
    if unlabelled := [stem for stem in stems if stem not in labels]:
        raise UserError(f"{labels_file} has no row for {some_of(unlabelled)}; use the whole file, as it is published.")
    if absent := sorted(labels.keys() - set(stems)):
        log.warning("The validation split lacks images that %s lists: %s.", labels_file.name, some_of(absent))
    return LabelledImages.of(source, [labels[stem] for stem in stems])


def _read_tiny_labels(file: Path) -> dict[str, str]:
    """Each line has a file's name, its class and a box."""
    labels: dict[str, str] = {}
    for number, line in enumerate(read_text(file).splitlines(), 1):
        match line.split():
            case []:
                pass
            case [name, wnid, *_] if labels.setdefault(Path(name).stem, wnid) == wnid:
                pass
            case _:
                raise UserError(f"Line {number} of {file} must give a new image and its class; mend or remove it.")
    return labels

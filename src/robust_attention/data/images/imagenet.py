"""ImageNet as it downloads: ILSVRC's tar files, Kaggle's copy and Tiny ImageNet.

In all three the validation images lie in one folder or tar file, and a file beside them has their labels.
"""

import csv
import io
import logging
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from robust_attention.data.images.classes import WORDNET_ID
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.sources import ImageFiles
from robust_attention.data.images.tars import TarImage, files_in, index_tars, opened_tar
from robust_attention.data.listing import IMAGE_SUFFIXES, is_clutter, list_images, subfolders
from robust_attention.errors import UserError, first_line, some_of
from robust_attention.files import read_text

log = logging.getLogger(__name__)

TRAIN_NAME, VALIDATION_NAME = "ILSVRC2012_img_train", "ILSVRC2012_img_val"
_DEVKIT_NAME = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_KAGGLE_COLUMNS = ("imageid", "predictionstring")
_TINY_LABELS = "val_annotations.txt"


def is_ilsvrc_archive(file: Path) -> bool:
    return file.name.startswith("ILSVRC2012_") or WORDNET_ID.fullmatch(file.stem) is not None


def class_archives(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("n*.tar") if WORDNET_ID.fullmatch(file.stem))


def read_class_archives(files: Sequence[Path]) -> LabelledImages:
    """Reads a `<wnid>.tar` for each class, or the one file that holds those, in the order of unpacked folders."""
    return LabelledImages.of(*index_tars(files, _images_by_class))


def read_flat_folder(folder: Path) -> LabelledImages | None:
    """None if the folder has class folders, or no file of labels."""
    if subfolders(folder) == ["images"] and (folder / _TINY_LABELS).is_file():
        file = folder / _TINY_LABELS
        return _labelled(_folder_of_images(folder / "images"), _read_tiny_labels(file), file)
    if subfolders(folder) in ([], [_DEVKIT_NAME]) and (found := _find_labels(folder)):
        return _labelled(_folder_of_images(folder), *found)
    return None


def read_flat_archive(file: Path) -> LabelledImages:
    found = _find_labels(file)
    if found is None:
        raise UserError(f"{file} has no labels; put {_DEVKIT_NAME}.tar.gz, from the same page, beside it.")
    source, _ = index_tars([file], _unlabelled_images)
    return _labelled(source, *found)


def _images_by_class(file: Path) -> list[TarImage]:
    with opened_tar(file) as archive:
        if WORDNET_ID.fullmatch(file.stem):
            return _images(archive, file, file.stem)
        found = []
        for member in sorted(files_in(archive, file), key=lambda member: PurePosixPath(member.name).name):
            name = PurePosixPath(member.name)
            if name.suffix != ".tar" or not WORDNET_ID.fullmatch(name.stem):
                raise UserError(f"{file} holds {name}, and should hold one <wnid>.tar for each class; unpack it.")
            with opened_tar(file, archive.extractfile(member)) as inner:
                found += _images(inner, file, name.stem, member.offset_data)
        return found


def _unlabelled_images(file: Path) -> list[TarImage]:
    with opened_tar(file) as archive:
        return _images(archive, file, "")


def _images(archive: tarfile.TarFile, file: Path, label: str, start: int = 0) -> list[TarImage]:
    found = []
    for member in files_in(archive, file):
        if member.name.lower().endswith(IMAGE_SUFFIXES):
            found.append(TarImage(member.name, start + member.offset_data, member.size, label))
        elif not is_clutter(PurePosixPath(member.name).name):
            log.warning("Left out of %s, as it has no image suffix: %s.", file, member.name)
    return sorted(found)


def _folder_of_images(folder: Path) -> ImageFiles:
    source = ImageFiles(folder, list_images(folder))
    if not len(source.files):
        raise UserError(f"{folder} holds no images; unpack the validation images there.")
    return source


def _labelled(source: ImageFiles, labels: dict[str, str], labels_file: Path) -> LabelledImages:
    """`labels` has each image's class under the image's name without its suffix."""
    stems = [Path(name).stem for name in source.file_names()]
    if unlabelled := [stem for stem in stems if stem not in labels]:
        raise UserError(f"{labels_file} has no row for {some_of(unlabelled)}; use the whole file, as it is published.")
    if absent := sorted(labels.keys() - set(stems)):
        log.warning("The validation split lacks images that %s lists: %s.", labels_file.name, some_of(absent))
    return LabelledImages.of(source, [labels[stem] for stem in stems])


def _find_labels(images: Path) -> tuple[dict[str, str], Path] | None:
    """Each image's class, and the file that says so."""
    if file := _find_kaggle_labels(images):
        return read_kaggle_labels(file), file
    if devkit := _find_devkit(images):
        return _read_devkit_labels(devkit), devkit
    return None


def _find_kaggle_labels(flat_folder: Path) -> Path | None:
    """The CSV file lies beside `ILSVRC/`, four levels up, or anywhere between."""
    for folder in flat_folder.absolute().parents[:4]:
        for name in ("LOC_val_solution.csv", "LOC_val_solution.csv.gz"):
            if (folder / name).is_file():
                return folder / name
    return None


def read_kaggle_labels(file: Path) -> dict[str, str]:
    """Each image's WordNet id: the first word of its `PredictionString`."""
    lines = read_text(file).splitlines()
    start = next((n for n, line in enumerate(lines) if all(c in line.lower() for c in _KAGGLE_COLUMNS)), None)
    if start is None:
        raise UserError(f"{file} has no columns ImageId and PredictionString; use Kaggle's file.")
    rows = csv.reader(lines[start:], delimiter=max(",;\t|", key=lines[start].count), skipinitialspace=True)
    labels: dict[str, str] = {}
    try:
        header = [cell.strip().lower() for cell in next(rows)]
        columns = [header.index(name) for name in _KAGGLE_COLUMNS]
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


def _find_devkit(images: Path) -> Path | None:
    """Beside or within the validation images, or one folder further up; unpacked or not."""
    for folder in (images, *images.absolute().parents[:2]):
        if (folder / _DEVKIT_NAME / _DEVKIT_FILES[0]).is_file():
            return folder / _DEVKIT_NAME
        for suffix in (".tar.gz", ".tar"):
            if (file := folder / f"{_DEVKIT_NAME}{suffix}").is_file():
                return file
    return None


def _read_devkit_labels(devkit: Path) -> dict[str, str]:
    """Each validation image's WordNet id. The devkit numbers the classes in an order of its own."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        meta, ground_truth = _devkit_contents(devkit)
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(number): str(wnid) for number, wnid in zip(synsets["ILSVRC2012_ID"], synsets["WNID"], strict=True)}
        numbers = ground_truth.decode("utf-8-sig").split()
        return {f"ILSVRC2012_val_{place:08}": wnids[int(number)] for place, number in enumerate(numbers, 1)}
    except (tarfile.TarError, zlib.error, MatReadError, EOFError, OSError, LookupError, ValueError) as error:
        raise UserError(f"{devkit} is damaged or incomplete ({first_line(error)}); fetch it again.") from error


def _devkit_contents(devkit: Path) -> list[bytes]:
    if devkit.is_dir():
        return [(devkit / name).read_bytes() for name in _DEVKIT_FILES]
    with tarfile.open(devkit) as archive:
        members = {member.name.removeprefix("./"): member for member in archive if member.isreg()}
        streams = (archive.extractfile(members[f"{_DEVKIT_NAME}/{name}"]) for name in _DEVKIT_FILES)
        return [stream.read() for stream in streams if stream is not None]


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

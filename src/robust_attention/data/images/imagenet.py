"""ImageNet as image-net.org gives it: tar files of images, and a devkit that has the validation labels."""

import io
import logging
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from robust_attention.data.images.classes import WORDNET_ID
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.tars import Member, TarImages, files_in, index_tars, opened_tar
from robust_attention.data.listing import IMAGE_SUFFIXES, is_clutter
from robust_attention.errors import UserError, first_line

log = logging.getLogger(__name__)

TRAIN_NAME, VALIDATION_NAME, DEVKIT_NAME = "ILSVRC2012_img_train", "ILSVRC2012_img_val", "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")


def is_ilsvrc_archive(file: Path) -> bool:
    return file.name.startswith("ILSVRC2012_") or WORDNET_ID.fullmatch(file.stem) is not None


def class_archives(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("n*.tar") if WORDNET_ID.fullmatch(file.stem))


def read_class_archives(files: Sequence[Path]) -> LabelledImages:
    """Reads a `<wnid>.tar` for each class, or the one file that holds those, in the order of unpacked folders."""
    source = index_tars(files, _images_by_class)
    return LabelledImages.of(source, source.labels)


def read_flat_archive(file: Path) -> TarImages:
    return index_tars([file], _unlabelled_images)


def _images_by_class(file: Path) -> list[Member]:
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


def _unlabelled_images(file: Path) -> list[Member]:
    with opened_tar(file) as archive:
        return _images(archive, file, "")


def _images(archive: tarfile.TarFile, file: Path, label: str, start: int = 0) -> list[Member]:
    found = []
    for member in files_in(archive, file):
        if member.name.lower().endswith(IMAGE_SUFFIXES):
            found.append(Member(member.name, start + member.offset_data, member.size, label))
        elif not is_clutter(PurePosixPath(member.name).name):
            log.warning("Left out of %s, as it has no image suffix: %s.", file, member.name)
    return sorted(found)


def find_devkit(images: Path) -> Path | None:
    """Beside or within the validation images, or one folder further up; unpacked or not."""
    for folder in (images, *images.absolute().parents[:2]):
        if (folder / DEVKIT_NAME / _DEVKIT_FILES[0]).is_file():
            return folder / DEVKIT_NAME
        for suffix in (".tar.gz", ".tar"):
            if (file := folder / f"{DEVKIT_NAME}{suffix}").is_file():
                return file
    return None


def read_devkit_labels(devkit: Path) -> dict[str, str]:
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
        streams = (archive.extractfile(members[f"{DEVKIT_NAME}/{name}"]) for name in _DEVKIT_FILES)
        return [stream.read() for stream in streams if stream is not None]

"""Indexes the images in uncompressed tar files, once, so that they can be read in place."""

import logging
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

import numpy as np

from robust_attention.caching import cached, once
from robust_attention.data.images.sources import ImageFiles, Members, archives_version
from robust_attention.data.listing import is_hidden
from robust_attention.errors import UserError, first_line
from robust_attention.files import atomic_write, cache_folder
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

_WORTH_ANNOUNCING_BYTES = 2**30


class TarImage(NamedTuple):
    name: str
    offset: int
    length: int
    label: str = ""


class _Index(NamedTuple):
    files: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    names: np.ndarray
    labels: np.ndarray


def index_tars(files: Sequence[Path], find_images: Callable[[Path], list[TarImage]]) -> tuple[ImageFiles, np.ndarray]:
    """The images of these files, and the label of each as text.

    Args:
        find_images: gives one file's images, in their order, from the members' headers.
    """
    version = archives_version(files)
    cache = cache_folder() / "listings" / f"tars-{digest([find_images.__name__, version], 24)}.npz"

    def read() -> _Index | None:
        try:
            with np.load(cache) as arrays:
                return _Index(**arrays)
        except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
            return None

    def build() -> _Index:
        if sum(file.stat().st_size for file in files) >= _WORTH_ANNOUNCING_BYTES:
            log.info("Listing the images in %s, once.", files[0] if len(files) == 1 else files[0].parent)
        parts = [_as_arrays(number, find_images(file)) for number, file in enumerate(files)]
        return _Index._make(map(np.concatenate, zip(*parts, strict=True)))

    def write(index: _Index) -> None:
        with atomic_write(cache) as stream:
            np.savez(stream, **index._asdict())

    index = once(cache, lambda: cached(cache, f"list {files[0].parent}", read, build, write))
    if not len(index.names):
        raise UserError(f"{files[0]} holds no images; give a file that has some.")
    members = Members(index.files, index.offsets, index.lengths, index.names, version)
    return ImageFiles.in_archives(files, members), np.char.decode(index.labels, "utf-8", "surrogateescape")


def _as_arrays(number: int, images: list[TarImage]) -> _Index:
    return _Index(
        files=np.full(len(images), number),
        offsets=np.array([image.offset for image in images], dtype=np.int64),
        lengths=np.array([image.length for image in images], dtype=np.int64),
        names=np.array([os.fsencode(image.name) for image in images], dtype=bytes),
        labels=np.array([image.label.encode(errors="surrogateescape") for image in images], dtype=bytes),
    )


@contextmanager
def opened_tar(file: Path, inner: IO[bytes] | None = None) -> Iterator[tarfile.TarFile]:
    """Opens `file`, or the tar file `inner` that lies within it."""
    try:
        with tarfile.open(file, "r:", inner) as archive:
            yield archive
    except tarfile.TarError as error:
        raise UserError(f"{file} is cut short, compressed or damaged ({first_line(error)}); fetch it again.") from error


def files_in(archive: tarfile.TarFile, file: Path) -> Iterator[tarfile.TarInfo]:
    """The members that are neither folders nor hidden. An archive that ends early is refused."""
    for member in archive:
        if member.isdir() or any(map(is_hidden, PurePosixPath(member.name).parts)):
            continue
        if not member.isreg() or member.issparse():
            raise UserError(f"{member.name} in {file} is a link; pack it again with `tar -h --hard-dereference`.")
        yield member
    # tarfile takes a missing or damaged header for the end of the archive.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end mark")

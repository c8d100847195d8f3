"""Images that are read straight from uncompressed tar files, through an index that is made once."""

import logging
import os
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from robust_attention.caching import cached, once
from robust_attention.data.images.dataset import ImageSource
from robust_attention.data.listing import is_hidden
from robust_attention.errors import UserError, first_line
from robust_attention.files import atomic_write, cache_folder
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

_OPEN_FILES = 256
_WORTH_ANNOUNCING_BYTES = 2**30


class Member(NamedTuple):
    name: str
    offset: int
    length: int
    label: str = ""


class _Index(NamedTuple):
    numbers: np.ndarray  # each image's tar file
    names: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray


def read_range(file: Path, version: str, offset: int, length: int) -> bytes:
    """`version` must change when the file does, because the file is kept open."""
    stream = _opened(file, version)  # Held until the read ends: another thread may push it out of the cache.
    return os.pread(stream.fileno(), length, offset)


@lru_cache(_OPEN_FILES)
def _opened(file: Path, _version: str) -> Any:
    """Opening is what a cluster's file system is slow at. `pread` moves no position, so threads may share the file."""
    return file.open("rb", buffering=0)


def archive_stamp(file: Path) -> list[Any]:
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@dataclass(frozen=True, eq=False)
class TarImages(ImageSource):
    files: Sequence[Path]
    index: _Index
    version: str

    @property
    def labels(self) -> np.ndarray:
        return np.char.decode(self.index.labels, "utf-8", "surrogateescape")

    def read(self, position: int) -> bytes:
        index = self.index
        file = self.files[index.numbers[position]]
        return read_range(file, self.version, int(index.offsets[position]), int(index.lengths[position]))

    def name(self, position: int) -> str:
        return f"{os.fsdecode(self.index.names[position])} in {self.files[self.index.numbers[position]]}"

    def file_names(self) -> Iterator[str]:
        return map(os.fsdecode, self.index.names)

    def stamp(self, positions: np.ndarray) -> str:
        return self.version

    def file_stamp(self, positions: np.ndarray) -> str:
        statuses = [self.files[number].stat() for number in np.unique(self.index.numbers[positions])]
        return digest([self.index.offsets[positions].tolist(), [[one.st_size, one.st_mtime_ns] for one in statuses]])


def index_tars(files: Sequence[Path], find_images: Callable[[Path], list[Member]]) -> TarImages:
    """`find_images` gives one file's images, in their order. It reads only headers, and nothing is copied."""
    version = digest([find_images.__name__, *map(archive_stamp, files)], 24)
    cache = cache_folder() / "listings" / f"tars-{version}.npz"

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
    return TarImages(files, index, version)


def _as_arrays(number: int, members: list[Member]) -> _Index:
    return _Index(
        np.full(len(members), number),
        np.array([os.fsencode(member.name) for member in members], dtype=bytes),
        np.array([member.offset for member in members], dtype=np.int64),
        np.array([member.length for member in members], dtype=np.int64),
        np.array([member.label.encode(errors="surrogateescape") for member in members], dtype=bytes),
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

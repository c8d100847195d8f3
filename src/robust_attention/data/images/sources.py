"""Where the bytes of a set's images are: in files, which one reader serves for every layout, or in an array."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, NamedTuple, Protocol, Self

import numpy as np

from robust_attention.data.listing import files_stamp, folder_stamp
from robust_attention.hashing import digest

_OPEN_FILES = 256


class ImageSource(Protocol):
    """Encoded images, each known by its position."""

    @property
    def version(self) -> str:
        """Tells this source from others, and from itself with other files. It asks about no single image."""

    def read(self, position: int) -> bytes:
        """The encoded image."""

    def name(self, position: int) -> str:
        """How a user finds that image."""

    def file_names(self) -> Iterable[str]:
        """In the order of the positions. Nothing, if the images have no names."""
        return ()

    def stamp(self, positions: np.ndarray) -> str:
        """The cache key of these images: it changes whenever one may have. Every file that holds one counts."""
        return self.version

    def file_stamp(self, positions: np.ndarray) -> str:
        """Like `stamp`, but the same for a copy that keeps the files' times. `prepare` stores it for each shard."""
        return self.version


class Members(NamedTuple):
    """Where images lie within archives. Each array has a row for each image."""

    files: np.ndarray  # the number of its archive
    offsets: np.ndarray
    lengths: np.ndarray
    names: np.ndarray | None  # as bytes; prepared data keeps none
    version: str  # the `archives_version` that these places are valid for


@dataclass(frozen=True, eq=False)
class ImageFiles(ImageSource):
    """Reads each image as a range of bytes in a file.

    The index is arrays, not lists: a loader's workers share arrays, and would each copy a list of a million objects.
    """

    root: Path
    files: np.ndarray  # paths relative to `root`, as bytes
    members: Members | None = None  # None if each image is a whole file, so that a folder's index is only its names

    @classmethod
    def in_archives(cls, archives: Sequence[Path], members: Members) -> Self:
        return cls(Path(), np.array(list(map(os.fsencode, archives))), members)

    @property
    def version(self) -> str:
        return folder_stamp(self.root) if self.members is None else self.members.version

    def read(self, position: int) -> bytes:
        if self.members is None:
            return self._file(position).read_bytes()
        # This name keeps the file open during the read, also if another thread pushes it out of the cache.
        archive = _opened(self._file(self.members.files[position]), self.version)
        return os.pread(archive.fileno(), self.members.lengths[position], self.members.offsets[position])

    def name(self, position: int) -> str:
        if self.members is None:
            return str(self._file(position))
        archive = self._file(self.members.files[position])
        if self.members.names is None:
            return f"Image {position:09} of {archive}"
        return f"{os.fsdecode(self.members.names[position])} in {archive}"

    def file_names(self) -> Iterator[str]:
        if self.members is None:
            return (os.fsdecode(file.rpartition(b"/")[2]) for file in self.files)
        return map(os.fsdecode, () if self.members.names is None else self.members.names)

    def stamp(self, positions: np.ndarray) -> str:
        if self.members is None:
            return files_stamp(self.root, self.files, positions)
        return self.version  # It covers each archive's size and times.

    def file_stamp(self, positions: np.ndarray) -> str:
        if self.members is not None:
            statuses = [self._file(number).stat() for number in np.unique(self.members.files[positions])]
            sizes_and_times = [[status.st_size, status.st_mtime_ns] for status in statuses]
            return digest([self.members.offsets[positions].tolist(), sizes_and_times])
        content = hashlib.sha256()
        for position in positions:
            with suppress(FileNotFoundError):  # A link that leads nowhere is named when it is read.
                status = self._file(position).stat()
                content.update(b"%s %d %d\n" % (self.files[position], status.st_size, status.st_mtime_ns))
        return content.hexdigest()

    def _file(self, number: int) -> Path:
        return self.root / os.fsdecode(self.files[number])


@lru_cache(_OPEN_FILES)
def _opened(archive: Path, _version: str) -> IO[bytes]:
    """Opening is what a cluster's file system is slow at. `pread` moves no position, so threads may share the file."""
    return archive.open("rb", buffering=0)


def archives_version(archives: Iterable[Path]) -> str:
    """Changes when one of these files does."""
    statuses = [(str(file.resolve()), file.stat()) for file in archives]
    return digest([[name, one.st_size, one.st_mtime_ns, one.st_ctime_ns] for name, one in statuses], 24)


@dataclass(frozen=True, eq=False)
class ImageArray(ImageSource):
    """Serves each row of an array as a PPM or PGM file, which is uncompressed and so costs nothing to make."""

    pixels: np.ndarray  # uint8 [N, H, W, 3] or [N, H, W]; a loader's workers map a memmap's file and get no copy
    header: bytes  # of each file; a run's hash covers it
    origin: str

    @cached_property
    def version(self) -> str:
        if isinstance(self.pixels, np.memmap):
            return archives_version([Path(str(self.pixels.filename))])
        return hashlib.sha256(self.pixels.data).hexdigest()[:16]

    def read(self, position: int) -> bytes:
        return self.header + self.pixels[position].tobytes()

    def name(self, position: int) -> str:
        return f"Image {position} of {self.origin}"

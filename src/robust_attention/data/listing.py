"""Lists the image files below a folder, and notices when one changes. A list is kept until a folder in it changes."""

import hashlib
import logging
import os
import time
import zipfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from robust_attention.caching import cached, once
from robust_attention.data.reading import in_threads
from robust_attention.errors import some_of
from robust_attention.files import atomic_write, cache_folder
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = (".jpeg", ".jpg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_CLUTTER_FOLDERS = ("__MACOSX", "@eaDir")
_CLUTTER_STARTS = ("readme", "license", "licence", "thumbs.db", "desktop.ini")
_CLUTTER_ENDS = ("_boxes.txt",)  # Tiny ImageNet's
# A folder changed this recently may change again without getting a new time.
_SETTLED_SECONDS = 2
_STAT_THREADS, _SLOW_STAT_SECONDS = 16, 30e-6


class _Listing(NamedTuple):
    images: np.ndarray
    others: np.ndarray
    folders: np.ndarray
    folder_times: np.ndarray  # [folders, 2]: modified and changed


def subfolders(folder: Path) -> list[str]:
    def scan() -> list[str]:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if not is_hidden(entry.name) and entry.is_dir())

    return list(once(("subfolders", folder.absolute()), scan))


def list_images(root: Path) -> np.ndarray:
    """Paths relative to `root`, as sorted bytes."""
    listing = _listing_of(root)
    if len(listing.others):
        others = some_of([os.fsdecode(name) for name in listing.others])
        log.warning("Left out of %s, as they have no image suffix: %s.", root.resolve(), others)
    return listing.images


def folder_stamp(root: Path) -> str:
    """Differs between folders, and changes when a file below `root` is added, removed, renamed or saved anew."""
    listing = _listing_of(root)
    content = hashlib.sha256(listing.images.tobytes() + listing.folder_times.astype("<i8").tobytes())
    return digest([str(root.resolve()), content.hexdigest()])


def files_stamp(root: Path, names: np.ndarray, positions: np.ndarray) -> str:
    """Changes when one of those files does, or the target of a link. A command asks about each file once.

    Args:
        names: paths relative to `root`, as bytes. `positions` chooses among them.
    """
    listed = hashlib.sha256(names.tobytes()).hexdigest()
    marks = once(("files", root.absolute(), listed), lambda: np.zeros(len(names), np.int64))
    if len(unknown := positions[marks[positions] == 0]):
        folder = os.open(root, os.O_RDONLY)
        try:
            marks[unknown] = in_threads(partial(_mark, folder), names[unknown].tolist(), _threads_for(folder, names))
        finally:
            os.close(folder)
    return digest([str(root.resolve()), listed, hashlib.sha256(marks[positions].tobytes()).hexdigest()])


def _threads_for(folder: int, names: np.ndarray) -> int:
    """Threads hide a file server's delay, and only get in each other's way where the answers come from memory."""
    probed, start = names[:: max(1, len(names) // 32)].tolist(), time.perf_counter()
    for name in probed:
        _mark(folder, name)
    return _STAT_THREADS if time.perf_counter() - start > _SLOW_STAT_SECONDS * len(probed) else 1


def _mark(folder: int, name: bytes) -> int:
    """A hash of a file's size and times, which is never 0."""
    try:
        status = os.stat(name, dir_fd=folder)
    except OSError:  # It is named when it is read.
        return 1
    changed = status.st_ctime_ns
    # A file system that counts whole seconds would give a second edit the same time.
    if changed % 10**9 == 0 and abs(time.time() - changed / 1e9) < _SETTLED_SECONDS:
        changed = time.time_ns()
    return hash((status.st_size, status.st_mtime_ns, changed)) | 1


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER_FOLDERS


def is_clutter(name: str) -> bool:
    return name.lower().startswith(_CLUTTER_STARTS) or name.endswith(_CLUTTER_ENDS)


def _listing_of(root: Path) -> _Listing:
    def read_or_scan() -> _Listing:
        resolved = root.resolve()
        file = cache_folder() / "listings" / f"{digest(str(resolved))}.npz"
        listing = cached(
            file,
            f"list {root}",
            lambda: _still_valid(file, resolved),
            lambda: _scan(resolved),
            lambda found: _keep(file, found),
        )
        # ImageNet-C's 75 folders have the same 50,000 names, which are then held once.
        names = once(("names", hashlib.sha256(listing.images.tobytes()).digest()), lambda: listing.images)
        return listing._replace(images=names)

    return once(("listing", root.absolute()), read_or_scan)


def _times(folder: Path) -> list[int]:
    """Archives and copies restore the time of modification. Nothing can set the time of change."""
    status = folder.stat()
    return [status.st_mtime_ns, status.st_ctime_ns]


def _scan(root: Path) -> _Listing:
    images, others, folders, times = [], [], [], []
    pending = [""]
    while pending:
        prefix = pending.pop()
        folders.append(os.fsencode(prefix))
        times.append(_times(root / prefix))
        with os.scandir(root / prefix) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if is_hidden(entry.name):
                    continue
                is_image = entry.name.lower().endswith(IMAGE_SUFFIXES)
                # Asking whether a link leads to a folder costs a system call, so one with an image's name is trusted.
                if entry.is_dir(follow_symlinks=not is_image):
                    pending.append(f"{prefix}{entry.name}/")
                elif is_image:
                    images.append(os.fsencode(prefix + entry.name))
                elif not is_clutter(entry.name):
                    others.append(os.fsencode(prefix + entry.name))
    names = (np.array(found, dtype=bytes) for found in (sorted(images), sorted(others), folders))
    return _Listing._make([*names, np.array(times)])


def _still_valid(cache: Path, root: Path) -> _Listing | None:
    try:
        with np.load(cache) as arrays:
            listing = _Listing(**arrays)
        pairs = zip(listing.folders, listing.folder_times.tolist(), strict=True)
        return listing if all(_times(root / os.fsdecode(folder)) == times for folder, times in pairs) else None
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
        return None


def _keep(cache: Path, listing: _Listing) -> None:
    if abs(time.time() - listing.folder_times[:, 0] / 1e9).min() > _SETTLED_SECONDS:
        with atomic_write(cache) as stream:
            np.savez(stream, **listing._asdict())

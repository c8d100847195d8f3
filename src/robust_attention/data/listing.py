"""Lists the image files below a folder, once: the list is kept until a folder in it changes."""

import logging
import os
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from robust_attention.errors import first_line, some_of
from robust_attention.files import atomic_write, cache_folder
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

_IMAGE_SUFFIXES = (
    ".jpeg",
    ".jpg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_CLUTTER_FOLDERS = ("__MACOSX", "@eaDir")
_CLUTTER_FILES = ("readme", "license", "licence", "thumbs.db", "desktop.ini")
# A folder changed this recently may change again without getting a new time.
_SETTLED_SECONDS = 2


class _Listing(NamedTuple):
    images: np.ndarray
    others: np.ndarray
    folders: np.ndarray
    folder_times: np.ndarray


def subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if entry.is_dir() and not _is_hidden(entry.name))


def list_images(root: Path) -> np.ndarray:
    """Paths relative to `root`, as sorted bytes."""
    root = root.resolve()
    cache = cache_folder() / "listings" / f"{digest(str(root))}.npz"
    with ExitStack() as stack:
        try:
            cache.parent.mkdir(parents=True, exist_ok=True)
            # Ranks that start together wait for the first one's list.
            stack.enter_context(FileLock(cache.with_suffix(".lock")))
        except OSError as error:
            _warn_of_no_cache(error)
            listing = _scan(root)
        else:
            listing = _still_valid(cache, root) or _keep(cache, _scan(root))
    if len(listing.others):
        others = some_of([os.fsdecode(name) for name in listing.others])
        log.warning("Left out of %s, as they have no image suffix: %s.", root, others)
    return listing.images


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _CLUTTER_FOLDERS


def _scan(root: Path) -> _Listing:
    images, others, folders, times = [], [], [], []
    pending = [""]
    while pending:
        prefix = pending.pop()
        folders.append(os.fsencode(prefix))
        times.append((root / prefix).stat().st_mtime_ns)
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if _is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.name.lower().endswith(_IMAGE_SUFFIXES):
                    images.append(os.fsencode(prefix + entry.name))
                elif not entry.name.lower().startswith(_CLUTTER_FILES):
                    others.append(os.fsencode(prefix + entry.name))
    names = (np.array(found, dtype=bytes) for found in (sorted(images), sorted(others), folders))
    return _Listing._make([*names, np.array(times)])


def _still_valid(cache: Path, root: Path) -> _Listing | None:
    try:
        with np.load(cache) as arrays:
            listing = _Listing(**arrays)
        times = [(root / os.fsdecode(folder)).stat().st_mtime_ns for folder in listing.folders]
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile):
        return None
    return listing if times == listing.folder_times.tolist() else None


def _keep(cache: Path, listing: _Listing) -> _Listing:
    if abs(time.time() - listing.folder_times / 1e9).min() > _SETTLED_SECONDS:
        try:
            with atomic_write(cache) as stream:
                np.savez(stream, **listing._asdict())
        except OSError as error:
            _warn_of_no_cache(error)
    return listing


def _warn_of_no_cache(error: OSError) -> None:
    log.warning(
        "The list of images cannot be kept (%s), so each start makes it anew; "
        "set ROBUST_ATTENTION_CACHE to a folder that you can write to.",
        first_line(error),
    )

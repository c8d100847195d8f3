"""Work that is done once: within one command, or once for all commands that share the cache folder."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from robust_attention.errors import DamagedFile, first_line
from robust_attention.files import ABANDONED_SECONDS, cache_folder, read_json, remove_partial_files, write_json
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

T = TypeVar("T")

_SILENT_WAIT_SECONDS = 5
_scopes: list[dict[Hashable, Any]] = []


@contextmanager
def reading_data_once() -> Iterator[None]:
    """Within it, data is taken not to change, so `once` keeps what has been read. It may be nested."""
    _scopes.append(_scopes[-1] if _scopes else {})
    try:
        yield
    finally:
        _scopes.pop()


def once(key: Hashable, compute: Callable[[], T]) -> T:
    """Calls `compute`, unless it has been called for this key within `reading_data_once`."""
    if not _scopes:
        return compute()
    if key not in _scopes[-1]:
        _scopes[-1][key] = compute()
    return _scopes[-1][key]


@contextmanager
def cache_lock(file: Path, task: str) -> Iterator[None]:
    """Held while a cached file is made, so that ranks that start together wait for the first one's."""
    file.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(file.with_suffix(".lock"))
    try:
        lock.acquire(timeout=_SILENT_WAIT_SECONDS)
    except Timeout:
        log.info("Waiting for another process to %s.", task)
        lock.acquire()
    try:
        remove_partial_files(file.parent, ABANDONED_SECONDS)
        yield
    finally:
        lock.release()


def cached(
    file: Path, task: str, read: Callable[[], T | None], compute: Callable[[], T], write: Callable[[T], None]
) -> T:
    """Reads a cached result, or computes and writes it. A cache that cannot be written costs only time.

    Args:
        task: what `compute` does, as in "list /data/train".
        read: returns None if the file is missing, damaged or out of date.
    """
    if (found := read()) is not None:
        return found
    with ExitStack() as stack:
        with suppress(OSError):  # Writing will fail too, and say so.
            stack.enter_context(cache_lock(file, task))
        if (found := read()) is not None:
            return found
        result = compute()
        try:
            write(result)
        except OSError as error:
            log.warning(
                "%s cannot be written (%s), so every command lists and checks the data again; "
                "set ROBUST_ATTENTION_CACHE to a folder that you can write to.",
                cache_folder(),
                error.strerror or first_line(error),
            )
        return result


def cached_json(kind: str, key: Any, task: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """`cached` for a small result that `key` determines."""
    file = cache_folder() / kind / f"{digest(key, 24)}.json"

    def read() -> dict[str, Any] | None:
        try:
            return read_json(file).get("result")
        except (OSError, DamagedFile):
            return None

    return cached(file, task, read, compute, lambda result: write_json(file, {"result": result}))

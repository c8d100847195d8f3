"""Reads every sample of a set, in threads, and keeps what was found until one of its files changes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from robust_attention.caching import cached, once
from robust_attention.distributed.env import usable_cores
from robust_attention.files import atomic_write, cache_folder
from robust_attention.hashing import digest

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_THREADS = 16
_MOST_IN_A_CHUNK = 512
_WORTH_ANNOUNCING = 1000
_MOST_FOR_PLANNING = 200_000  # samples, in one command

_is_planning: list[bool] = []


class TooMuchToRead(Exception):
    """Raised only within `reading_little`."""


@contextmanager
def reading_little() -> Iterator[None]:
    """For a login node. Within it, a large set that is not in the cache raises `TooMuchToRead`."""
    _is_planning.append(True)
    try:
        yield
    finally:
        _is_planning.pop()


def in_threads(work: Callable[[Any], T], items: Sequence[Any], threads: int | None = None) -> list[T]:
    """`work` on each item, in order. By default there is a thread for each core."""
    threads = threads or min(usable_cores(), _MOST_THREADS)
    size = min(_MOST_IN_A_CHUNK, len(items) // threads + 1)
    pool = ThreadPoolExecutor(threads)
    try:
        chunks = pool.map(lambda start: list(map(work, items[start : start + size])), range(0, len(items), size))
        return [result for chunk in chunks for result in chunk]
    finally:
        pool.shutdown(cancel_futures=True)


def read_all(work: Callable[[Any], T], items: Sequence[Any], task: str, threads: int | None = None) -> list[T]:
    """`in_threads` for work whose result is cached. `task` announces it, as in "Checking %s images, once."."""
    if _is_planning:
        counts: list[int] = once("samples read in planning", list)
        if sum(counts) + len(items) > _MOST_FOR_PLANNING:
            raise TooMuchToRead
        counts.append(len(items))
    if len(items) >= _WORTH_ANNOUNCING:
        log.info(task, f"{len(items):,}")
    return in_threads(work, items, threads)


def sample_hashes(stamp: Any, count: int, hash_sample: Callable[[int], int], threads: int | None = None) -> np.ndarray:
    """The hash of each sample of a set. `stamp` changes whenever a sample may have; None keeps nothing."""
    file = cache_folder() / "hashes" / f"{digest(stamp, 24)}.npy"

    def read() -> np.ndarray | None:
        try:
            return np.load(file)
        except (OSError, ValueError, EOFError):
            return None

    def compute() -> np.ndarray:
        task = "Reading %s samples, to know them by their content."
        return np.array(read_all(hash_sample, range(count), task, threads), np.uint64)

    def write(hashes: np.ndarray) -> None:
        with atomic_write(file) as stream:
            np.save(stream, hashes)

    return compute() if stamp is None else once(file, lambda: cached(file, "read the data", read, compute, write))

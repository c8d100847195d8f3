"""Progress for a log file, where a progress bar would fill megabytes: a plain line every few minutes."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 300


def time_left(seconds: float, done: int, remaining: int) -> timedelta:
    return timedelta(seconds=round(seconds * remaining / done))


def with_progress(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Shows a bar on a terminal, and plain lines anywhere else."""
    if sys.stdout.isatty():
        yield from tqdm(items, title, total, leave=False, file=sys.stdout)
        return
    start = last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            log.info("%s: %.0f%%, %s left.", title, 100 * done / total, time_left(now - start, done, total - done))

"""Plain text for terminals and log files: aligned tables, and progress lines in place of a progress bar."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import TypeVar

from tqdm import tqdm

log = logging.getLogger(__name__)
T = TypeVar("T")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the head. No cell is ever cut short to fit a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


SECONDS_BETWEEN_LINES = 300


def time_left(seconds: float, done: float, remaining: float) -> timedelta:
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

"""The last look at an image set's files, before a cell of format version 1 is adopted under today's key.

The answers are cached, so a set is read once however many runs have scored it.
"""

import logging
from collections.abc import Callable

from robust_attention.caching import cached_json
from robust_attention.data.images import LabelledImages, reading_threads
from robust_attention.data.scenes import Scenes

log = logging.getLogger(__name__)

_WORTH_ANNOUNCING = 1000


def old_stamp(images: LabelledImages | Scenes) -> str:
    def compute() -> dict[str, str]:
        if len(images) >= _WORTH_ANNOUNCING:
            log.info("Checking %s files once, to reuse the scores that are stored for them.", f"{len(images):,}")
        return {"stamp": images.old_stamp()}

    return cached_json("old_cells", images.stamp(), "check the files", compute)["stamp"]


def data_checksum(images: LabelledImages | Scenes, indices: list[int], checksum: Callable[[int], int]) -> str:
    """The `data` of an outcome on those images. An old key alone may stand for another folder, or other pixels."""

    def compute() -> dict[str, str]:
        with reading_threads() as pool:
            return {"data": f"{sum(pool.map(checksum, indices)) % 2**64:016x}"}

    return cached_json("old_cells", [images.stamp(), indices], "check the files", compute)["data"]

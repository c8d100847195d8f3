"""Writes prepared data. A shard appears whole or not at all, so the work can be stopped and taken up again."""

import io
import logging
import sys
import tarfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image
from tqdm import tqdm

from robust_attention.data.images import LabelledImages
from robust_attention.data.prepared import INDEX, MANIFEST, index_file, read_index, shard_file
from robust_attention.errors import UserError
from robust_attention.files import atomic_write
from robust_attention.options import require_integer
from robust_attention.runs import read_versioned, write_versioned

log = logging.getLogger(__name__)

_LOCK = ".prepare.lock"
_JPEG_QUALITY = 90
_IMAGES_IN_FLIGHT = 256


def pack(
    splits: Mapping[str, LabelledImages],
    folder: Path,
    *,
    shorter_side: int | None = None,
    shard_images: int = 10_000,
    workers: int = 1,
) -> None:
    """Images keep their order, labels and bytes. Only those of `train` are shrunk, so scores stay comparable."""
    for name, value in (("shard_images", shard_images), ("workers", workers), ("shorter_side", shorter_side)):
        if value is not None or name != "shorter_side":
            require_integer(name, value)
    described = {
        name: {"classes": list(images.classes), "shards": -(-len(images) // shard_images), "source": images.stamp()}
        for name, images in splits.items()
    }
    manifest = {"shorter_side": shorter_side, "shard_images": shard_images, "splits": described}
    with _claim(folder, manifest), ThreadPoolExecutor(workers) as pool:
        for split, images in splits.items():
            load = partial(_content, images, shorter_side if split == "train" else None)
            shards = {
                shard_file(folder, split, number): range(start, min(start + shard_images, len(images)))
                for number, start in enumerate(range(0, len(images), shard_images))
            }
            missing = {file: members for file, members in shards.items() if read_index(file) is None}
            for file, members in tqdm(missing.items(), split, leave=False, disable=None, file=sys.stdout):
                parts = (members[at : at + _IMAGES_IN_FLIGHT] for at in range(0, len(members), _IMAGES_IN_FLIGHT))
                _write_shard(file, images, members, (one for part in parts for one in pool.map(load, part)))
            kept = len(shards) - len(missing)
            log.info(
                "%s: %s images in %d shard(s)%s.",
                *(split, f"{len(images):,}", len(shards), f", of which {kept} were there" * bool(kept)),
            )
        write_versioned(folder / MANIFEST, manifest | {"complete": True})


@contextmanager
def _claim(folder: Path, manifest: dict[str, Any]) -> Iterator[None]:
    file = folder / MANIFEST
    if not file.is_file() and folder.exists() and any(not one.name.startswith(".") for one in folder.iterdir()):
        raise UserError(f"{folder} holds other files; give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, timeout=0):
            before = read_versioned(file) if file.is_file() else manifest
            for key in (key for key in manifest if before.get(key, "?") != manifest[key]):
                if key == "splits" or key not in before:
                    raise UserError(f"{folder} was begun from other images, or they have changed; give a new folder.")
                spelled = "null" if before[key] is None else before[key]
                raise UserError(f"{folder} was begun with {key}={spelled}; give that again, or a new folder.")
            for leftover in folder.glob(".*.partial"):
                leftover.unlink()
            if not file.is_file():
                write_versioned(file, manifest | {"complete": False})
            yield
    except Timeout:
        raise UserError(f"Another process is preparing {folder}; wait for it, or stop it.") from None


def _content(images: LabelledImages, shorter_side: int | None, index: int) -> bytes:
    """Every image is decoded, so a broken one shows now, not in some epoch."""
    content = images.read(index)
    header = images.header(index, content)
    if shorter_side is None or min(header.size) <= shorter_side:
        images.decode(index, content, reduction=8)
        return content
    size = [round(side * shorter_side / min(header.size)) for side in header.size]
    shrunk = images.decode(index, content).resize((size[0], size[1]), Image.Resampling.BICUBIC)
    shrunk.save(stream := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return stream.getvalue()


def _write_shard(file: Path, images: LabelledImages, members: range, contents: Iterator[bytes]) -> None:
    index = np.zeros(len(members), INDEX)
    index_file(file).unlink(missing_ok=True)
    with atomic_write(file) as stream, tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row, (member, content) in enumerate(zip(members, contents, strict=True)):
            label = images.labels[member]
            index[row] = stream.tell() + tarfile.BLOCKSIZE, len(content), label
            # Readers want one suffix throughout, and go by content, as ImageNet's own PNG named .JPEG needs.
            for suffix, data in (("jpg", content), ("cls", b"%d" % label)):
                entry = tarfile.TarInfo(f"{member:09}.{suffix}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    with atomic_write(index_file(file)) as stream:
        np.save(stream, index)

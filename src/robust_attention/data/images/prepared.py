"""Prepared data: WebDataset's tar shards, each with a table of where its images lie, so that any can be read alone.

`pack` writes it. A shard appears whole or not at all, so the work can be stopped and taken up again.
"""

import io
import logging
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from PIL import ExifTags, Image

from robust_attention.data.images.classes import WORDNET_ID
from robust_attention.data.images.dataset import BrokenImage, LabelledImages, Naming, refuse_broken
from robust_attention.data.images.decoding import exif_orientation
from robust_attention.data.images.sources import ImageFiles, Members, archives_version
from robust_attention.errors import UserError
from robust_attention.files import atomic_write, remove_partial_files, visible_files
from robust_attention.options import Count, require
from robust_attention.printing import with_progress
from robust_attention.runs.folder import read_versioned, write_versioned
from robust_attention.runs.schemas import PreparedManifest

log = logging.getLogger(__name__)

MANIFEST = "prepared.json"
_INDEX = np.dtype([("offset", "<i8"), ("length", "<i8"), ("label", "<i4")])
_LOCK = ".prepare.lock"
_JPEG_QUALITY = 90
_IMAGES_IN_FLIGHT = 256


def _shard_file(root: Path, split: str, number: int) -> Path:
    return root / f"{split}-{number:05}.tar"


def _index_file(shard: Path) -> Path:
    return shard.with_suffix(".index.npy")


def _read_index(shard: Path) -> np.ndarray | None:
    """None unless both files are whole."""
    try:
        index = np.load(_index_file(shard))
        return index if shard.stat().st_size >= index["offset"][-1] + index["length"][-1] else None
    except (FileNotFoundError, ValueError, EOFError, IndexError):
        return None


class PreparedReader:
    def __init__(self, root: Path) -> None:
        self._root, self._manifest = root, read_versioned(root / MANIFEST, PreparedManifest)
        if not self._manifest["complete"]:
            raise UserError(f"{root} is only partly prepared; run the same `robust-attention prepare` again.")

    @property
    def shorter_side(self) -> int | None:
        """What the training images were shrunk to."""
        return self._manifest["shorter_side"]

    def is_imagenet(self, names: Sequence[str]) -> bool:
        """As `classes.is_imagenet` found of the original files. An older manifest can only tell by its classes."""
        split = self._manifest["splits"][self._find(names)]
        return split.get("is_imagenet", all(map(WORDNET_ID.fullmatch, split["classes"])))

    def _find(self, names: Sequence[str]) -> str:
        splits = self._manifest["splits"]
        split = next((name for name in names if name in splits), None)
        if split is None:
            raise UserError(f"{self._root} has no split '{names[0]}'; its splits are {' and '.join(splits)}.")
        return split

    def read(self, names: Sequence[str]) -> LabelledImages:
        splits, split = self._manifest["splits"], self._find(names)
        files = [_shard_file(self._root, split, number) for number in range(splits[split]["shards"])]
        tables = [self._index_of(file) for file in files]
        index, numbers = np.concatenate(tables), np.repeat(np.arange(len(tables)), list(map(len, tables)))
        # Workers share only contiguous arrays, which the table's columns are not.
        offsets, lengths = index["offset"].copy(), index["length"].copy()
        source = ImageFiles.in_archives(files, Members(numbers, offsets, lengths, None, archives_version(files)))
        naming = Naming(**splits[split]["naming"]) if "naming" in splits[split] else None
        labels = index["label"].astype(np.int64)
        return LabelledImages(source, np.arange(len(index)), labels, tuple(splits[split]["classes"]), naming)

    def _index_of(self, shard: Path) -> np.ndarray:
        index = _read_index(shard)
        if index is None:
            raise UserError(
                f"{shard} or its index is missing or cut short; copy both again, or rerun `robust-attention prepare`."
            )
        return index


def pack(
    splits: Mapping[str, LabelledImages],
    folder: Path,
    *,
    shorter_side: int | None = None,
    shard_images: int = 10_000,
    workers: int = 1,
    origin: str | None = None,
) -> None:
    """Writes the splits into `folder` as shards.

    Images keep their order, labels and bytes. Only those of `train` are shrunk, so scores stay comparable.
    A shard that is there already is kept, unless one of its images has changed. `origin` identifies the data's place.
    """
    require("shorter_side", shorter_side, Count | None)
    require("shard_images", shard_images, Count)
    require("workers", workers, Count)
    benchmarks = {split: images.exif_rotation is None for split, images in splits.items()}
    splits = {split: replace(images, exif_rotation=False) for split, images in splits.items()}  # The tags are kept.
    members = {
        split: [range(start, min(start + shard_images, len(images))) for start in range(0, len(images), shard_images)]
        for split, images in splits.items()
    }
    described = {
        split: _describe(images, members[split]) | {"is_imagenet": benchmarks[split]}
        for split, images in splits.items()
    }
    manifest = {"shorter_side": shorter_side, "shard_images": shard_images, "origin": origin, "splits": described}
    with _locked(folder), ThreadPoolExecutor(workers) as pool:
        if (folder / MANIFEST).is_file():
            _remove_outdated_shards(folder, manifest)
        write_versioned(folder / MANIFEST, manifest | {"complete": _has_all_shards(folder, members)})
        problems: list[str] = []
        for split, images in splits.items():
            load = partial(_content, images, shorter_side if split == "train" else None)
            shards = {_shard_file(folder, split, number): own for number, own in enumerate(members[split])}
            missing = {file: own for file, own in shards.items() if _read_index(file) is None}
            for file, own in with_progress(missing.items(), split, len(missing)):
                parts = (own[at : at + _IMAGES_IN_FLIGHT] for at in range(0, len(own), _IMAGES_IN_FLIGHT))
                contents = (one for part in parts for one in pool.map(load, part))
                with suppress(BrokenImage):
                    _write_shard(file, images, own, _until_broken(contents, problems))
            kept = len(shards) - len(missing)
            remark = f", of which {kept} were there" if kept else ""
            log.info("%s: %s images in %d shard(s)%s.", split, f"{len(images):,}", len(shards), remark)
        refuse_broken(problems, " The same command then makes only the shards that change.")
        write_versioned(folder / MANIFEST, manifest | {"complete": True})


def _describe(images: LabelledImages, members: list[range]) -> dict[str, Any]:
    return {
        "classes": list(images.classes),
        "naming": (images.naming or Naming())._asdict(),
        "shards": len(members),
        "sources": [images.take(np.array(own)).file_stamp() for own in members],
    }


def _has_all_shards(folder: Path, members: Mapping[str, list[range]]) -> bool:
    files = (_shard_file(folder, split, number) for split, shards in members.items() for number in range(len(shards)))
    return all(_read_index(file) is not None for file in files)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if not (folder / MANIFEST).is_file() and any(visible_files(folder)):
        raise UserError(f"{folder} holds other files; give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / _LOCK, timeout=0):
            remove_partial_files(folder)
            yield
    except Timeout:
        raise UserError(f"Another process is preparing {folder}; wait for it, or stop it.") from None


def _remove_outdated_shards(folder: Path, manifest: dict[str, Any]) -> None:
    """Refuses a folder that was made with other options, or from another data set."""
    before = read_versioned(folder / MANIFEST, PreparedManifest)
    if any("sources" not in split for split in before["splits"].values()):
        raise UserError(f"{folder} does not record each shard's images, so it cannot be updated; give a new folder.")
    for key in ("shorter_side", "shard_images"):
        if before[key] != manifest[key]:
            spelled = "null" if before[key] is None else before[key]
            raise UserError(f"{folder} was begun with {key}={spelled}; give that again, or a new folder.")
    outdated, kept = [], 0
    for split, old in before["splits"].items():
        new = manifest["splits"].get(split, {"sources": []})
        for number, source in enumerate(old["sources"]):
            if new["sources"][number : number + 1] == [source]:
                kept += 1
            else:
                outdated.append(_shard_file(folder, split, number))
    if not kept and (manifest["origin"] is None or before.get("origin") != manifest["origin"]):
        raise UserError(f"{folder} was begun from other images; give a new folder.")
    for shard in outdated:
        _index_file(shard).unlink(missing_ok=True)
        shard.unlink(missing_ok=True)


def _until_broken(contents: Iterator[bytes | BrokenImage], problems: list[str]) -> Iterator[bytes]:
    """At the first broken image, it looks for the others of that shard, and then raises."""
    for content in contents:
        if isinstance(content, BrokenImage):
            problems += [str(one) for one in (content, *filter(lambda one: isinstance(one, BrokenImage), contents))]
            raise content
        yield content


def _content(images: LabelledImages, shorter_side: int | None, index: int) -> bytes | BrokenImage:
    """Every image is decoded, so a broken one shows now, not in some epoch."""
    try:
        content = images.read(index)
        header = images.header(index, content)
        if shorter_side is None or min(header.size) <= shorter_side:
            images.decode(index, content, reduction=8)
            return content
        image = images.decode(index, content)
    except BrokenImage as error:
        return error
    size = [round(side * shorter_side / min(image.size)) for side in image.size]
    options: dict[str, Any] = {"quality": _JPEG_QUALITY}
    if orientation := exif_orientation(image):  # It is kept for `data.exif_rotation`.
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.resize((size[0], size[1]), Image.Resampling.BICUBIC).save(stream := io.BytesIO(), "JPEG", **options)
    return stream.getvalue()


def _write_shard(file: Path, images: LabelledImages, members: range, contents: Iterator[bytes]) -> None:
    index = np.zeros(len(members), _INDEX)
    _index_file(file).unlink(missing_ok=True)
    with atomic_write(file) as stream, tarfile.open(fileobj=stream, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for row, (member, content) in enumerate(zip(members, contents, strict=True)):
            label = images.labels[member]
            index[row] = stream.tell() + tarfile.BLOCKSIZE, len(content), label
            # Readers want one suffix throughout, and go by content, as ImageNet's own PNG named .JPEG needs.
            for suffix, data in (("jpg", content), ("cls", b"%d" % label)):
                entry = tarfile.TarInfo(f"{member:09}.{suffix}")
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    with atomic_write(_index_file(file)) as stream:
        np.save(stream, index)

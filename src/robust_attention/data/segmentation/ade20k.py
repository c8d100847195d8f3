"""The `data.*` options of segmentation, and ADE20K's two layouts: the challenge's folder, and parquet files."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from robust_attention.caching import once
from robust_attention.data.hub import HUB_PREFIX, VALIDATION_NAMES, DatasetSplits, find_shards, pick_column, split_name
from robust_attention.data.images.hub import ImageRows
from robust_attention.data.images.sources import ImageFiles, ImageSource
from robust_attention.data.listing import list_images, subfolders
from robust_attention.data.sampling import choose_holdout, fixed_order, require_one_validation
from robust_attention.data.segmentation.classes import MaskClasses, UnknownClasses, find_class_list
from robust_attention.data.segmentation.dataset import SegmentationDataset, mmseg
from robust_attention.errors import GETTING_THE_DATA, UserError, some_of
from robust_attention.options import Count, CountOrZero, Name, Options, ShareBelowOne

log = logging.getLogger(__name__)

_TRAINING_NAMES = ("training", "train")
_INNER_FOLDERS = ("ADEChallengeData2016", "scene_parsing")
# Its main branch is a script, which `datasets` no longer runs.
_HUB_OPTIONS = {"zhoubolei/scene_parse_150": {"revision": "refs/convert/parquet", "data_dir": "scene_parsing"}}
_FULL_RELEASE = "the full ADE20K release, with thousands of classes; give the benchmark, ADEChallengeData2016"
_Classes = Annotated[
    Sequence[Any] | Mapping[Any, Any] | str | None, "[background,car], {0:sky,255:car}, a file of names, or ade20k"
]


@dataclass(frozen=True, kw_only=True)
class SegmentationData(Options):
    key_prefix = "data"

    root: Name | None = None
    train_split: Name = "training"
    val_split: Name | None = None
    images: Count | Literal["all"] | None = None  # at most so many of each split
    classes: _Classes = None
    ignore_label: CountOrZero | None = None
    holdout: ShareBelowOne = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_validation(self.holdout, self.val_split)

    @property
    def limit(self) -> int | None:
        return None if self.images == "all" else self.images

    def train(self) -> SegmentationDataset:
        return self._part_of_train(held_out=False) if self.holdout else self._read(self.train_split, "train_split")

    def validation(self) -> SegmentationDataset:
        return self._part_of_train(held_out=True) if self.holdout else self._read(self.val_split, "val_split")

    def _part_of_train(self, held_out: bool) -> SegmentationDataset:
        scenes = self._read(self.train_split, "train_split")
        chosen = choose_holdout([0] * len(scenes), self.holdout) == held_out
        return replace(scenes, positions=scenes.positions[chosen])

    @property
    def validates_on_training_split(self) -> bool:
        return not self.holdout and bool({*_spellings(self.train_split)} & {*_spellings(self.val_split)})

    def _read(self, split: Name | None, key: str) -> SegmentationDataset:
        return once((repr(self), split), lambda: self._open(split, key))

    def _open(self, split: Name | None, key: str) -> SegmentationDataset:
        mmseg()  # A missing extra is named before missing data.
        if self.root is None:
            raise UserError(
                f"data.root is not set; give the ADEChallengeData2016 folder, or set DATA_ROOT. {GETTING_THE_DATA}"
            )
        root, names = self.root if HUB_PREFIX.match(self.root) else _find_data(self.root), _spellings(split)
        if isinstance(root, Path) and (root / "images").is_dir():
            images, masks, count = _read_folders(root, names, key)
        else:
            images, masks, count = _read_rows(DatasetSplits(str(root), hub_options=_HUB_OPTIONS), names, key)
        scenes = SegmentationDataset(images, masks, np.arange(count), self._mask_classes(root, images))
        if self.limit is not None:
            scenes = scenes.take(np.sort(fixed_order(len(scenes), "scenes")[: self.limit]))
        return scenes.check_all()

    def _mask_classes(self, root: Path | str, images: ImageSource) -> MaskClasses:
        given: Any = self.classes
        if given is None and _is_ade20k(root, images):
            given = "ade20k"
        if given is None and isinstance(root, Path):
            given = find_class_list(root)
        if given is None:
            raise UnknownClasses(
                f"The classes of the masks in {root} are unknown, since its files are not named as ADE20K's are. "
                "Name each value from 0, as in data.classes=[background,car,bus] or in a class_names.txt in that "
                "folder. If the masks have ADE20K's 150 classes, add data.classes=ade20k."
            )
        if given != "ade20k":
            return MaskClasses.given(given, self.ignore_label)
        if self.ignore_label not in (None, 0):
            raise UserError("ADE20K's ignored label is 0; leave data.ignore_label out.")
        return MaskClasses(dict(enumerate(mmseg().CLASSES, 1)), 0, is_ade20k=True)


def _is_ade20k(root: Path | str, images: ImageSource) -> bool:
    names = [Path(name).name for name in images.file_names()]
    if names and all(name.startswith(("ADE_train_", "ADE_val_")) for name in names):
        return True
    return isinstance(images, ImageRows) and (str(root).endswith("scene_parsing") or "/scene_parse_150" in str(root))


def _spellings(split: Name | None) -> Sequence[str]:
    if split_name(split) == "validation":
        return sorted(VALIDATION_NAMES, key=lambda name: name != (split or "validation"))
    return sorted(_TRAINING_NAMES, key=lambda name: name != split) if split in _TRAINING_NAMES else [str(split)]


def _find_data(root: str) -> Path:
    folder = Path(root).expanduser()
    if not folder.is_dir():
        raise UserError(
            f"There is no folder {folder}; set data.root to ADEChallengeData2016, or to its parent. {GETTING_THE_DATA}"
        )
    folder = next((folder / name for name in _INNER_FOLDERS if (folder / name).is_dir()), folder)
    signs = ("index_ade20k.*", "images/ADE", "ADE20K_20*")
    if not (folder / "annotations").is_dir() and (found := [path for sign in signs for path in folder.glob(sign)]):
        raise UserError(f"{found[0]} belongs to {_FULL_RELEASE}.")
    if not (folder / "images").is_dir() and not find_shards(folder):
        raise UserError(
            f"{folder} has neither images/ and annotations/ nor parquet files; "
            "set data.root to the unpacked ADEChallengeData2016, or to its parent."
        )
    return folder


def _read_folders(root: Path, names: Sequence[str], key: str) -> tuple[ImageSource, ImageSource, int]:
    split = next((name for name in names if (root / "images" / name).is_dir()), None)
    if split is None:
        found = some_of(subfolders(root / "images")) or "no folder"
        raise UserError(f"{root / 'images'} has {found}, and not '{names[0]}'; name a split with data.{key}.")
    image_folder, mask_folder = root / "images" / split, root / "annotations" / split
    images = _by_stem(image_folder)
    if not images:
        raise UserError(f"{image_folder} holds no images; unpack ADEChallengeData2016 again.")
    if coloured := [stem for stem in images if stem.endswith(b"_seg")]:
        raise UserError(f"{image_folder / os.fsdecode(images[coloured[0]])} belongs to {_FULL_RELEASE}.")
    masks = _by_stem(mask_folder) if mask_folder.is_dir() else {}
    if alone := [stem for stem in images if stem not in masks]:
        others = f", and nor have {len(alone) - 1:,} more" if len(alone) > 1 else ""
        raise UserError(
            f"{image_folder / os.fsdecode(images[alone[0]])} has no mask{others}; "
            f"add {mask_folder / os.fsdecode(alone[0])}.png, or remove the image."
        )
    if unused := [os.fsdecode(name) for stem, name in masks.items() if stem not in images]:
        log.warning("Left out of %s, as they have no image: %s.", mask_folder, some_of(unused))
    return (
        ImageFiles(image_folder, np.array(list(images.values()))),
        ImageFiles(mask_folder, np.array([masks[stem] for stem in images])),
        len(images),
    )


def _by_stem(folder: Path) -> dict[bytes, bytes]:
    found: dict[bytes, bytes] = {}
    for name in list_images(folder).tolist():
        if (other := found.setdefault(name.rpartition(b".")[0], name)) != name:
            raise UserError(f"{folder} has both {os.fsdecode(other)} and {os.fsdecode(name)}; keep one of them.")
    return found


def _read_rows(splits: DatasetSplits, names: Sequence[str], key: str) -> tuple[ImageSource, ImageSource, int]:
    import datasets

    split = splits.find(names, key)
    dataset, origin = splits.open(split), splits.origin(split)
    if "segmentations" in dataset.column_names:
        raise UserError(f"{splits.root} is {_FULL_RELEASE}, or hf:zhoubolei/scene_parse_150.")
    sources = []
    for candidates in (("image", "img", "jpg"), ("annotation", "mask", "label", "png")):
        column = pick_column(dataset, candidates, origin)
        rows = dataset.select_columns([column])
        if not isinstance(rows.features[column], datasets.Image) and str(rows.data.column(column).type) != "binary":
            raise UserError(f"The column '{column}' of {origin} holds no images; give ADE20K's scene_parsing.")
        if absent := rows.data.column(column).null_count:
            raise UserError(f"{absent:,} rows of {origin} have no '{column}'; choose a split that has masks.")
        if isinstance(rows.features[column], datasets.Image):
            rows = rows.cast_column(column, datasets.Image(decode=False))
        sources.append(ImageRows(rows, column, f"the column '{column}' of {origin}"))
    return sources[0], sources[1], len(dataset)

"""An image set's splits, as the `data.*` options choose them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from annotated_types import Interval

from robust_attention.caching import once
from robust_attention.data.hub import VALIDATION_NAMES, split_name
from robust_attention.data.images.cifar import CIFAR_SETS, open_cifar, require_cifar_classes
from robust_attention.data.images.classes import identified, is_imagenet
from robust_attention.data.images.dataset import LabelledImages
from robust_attention.data.images.digits import DigitsReader
from robust_attention.data.images.layouts import SplitReader, open_layout
from robust_attention.data.images.prepared import PreparedReader
from robust_attention.data.images.subsets import choose_classes, split_off
from robust_attention.data.sampling import require_one_validation
from robust_attention.errors import GETTING_THE_DATA, UserError, some_of
from robust_attention.options import Name, Options, PositiveShare, ShareBelowOne

_Classes = Annotated[
    Annotated[int, Interval(ge=2)] | str | Sequence[Name] | None,
    "a number of at least 2, a file, or a list such as [a,b]",
]


@dataclass(frozen=True, kw_only=True)
class ImageData(Options):
    """The `data.*` options that choose the images."""

    key_prefix = "data"

    source: Literal["files", "digits", "cifar10", "cifar100"] = "files"
    root: Name | None = None
    train_split: Name = "train"
    val_split: Name | None = None
    classes: _Classes = None
    fraction: PositiveShare = 1.0
    holdout: ShareBelowOne = 0.0
    exif_rotation: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.source == "digits" and self.root is not None:
            raise UserError("The digits need no data.root; for your own images, train with task=imagenet.")
        require_one_validation(self.holdout, self.val_split)

    def for_training(self) -> tuple[LabelledImages, LabelledImages]:
        """Training and validation images, with the same classes."""
        return once(repr(self), self._for_training)

    def _for_training(self) -> tuple[LabelledImages, LabelledImages]:
        train = self._chosen_train()
        if len(train.classes) < 2:
            raise UserError(f"The data has one class, {train.classes[0]}; a classifier needs two or more.")
        if self.holdout:
            validation, train = self._hold_out(train)
        else:
            validation = self._read(self._val_names)
            validation = self._with_classes_of(train, validation)
        if self.fraction < 1:
            train, _ = split_off(train, self.fraction, "fraction")
        return train, validation

    def validation(self) -> LabelledImages:
        """The validation images of every class. A class's holdout does not depend on the other classes."""
        if self.holdout:
            return split_off(self._read([self._train_name]), self.holdout, "holdout")[0]
        return self._read(self._val_names)

    @property
    def shorter_side(self) -> int | None:
        """What `prepare` shrank the training images to."""
        return self._reader.shorter_side if isinstance(self._reader, PreparedReader) else None

    @property
    def split(self) -> str:
        """The name of the split that is scored. CIFAR's test set is its validation split, by either name."""
        return split_name(None if self.source in CIFAR_SETS and self.val_split == "test" else self.val_split)

    @property
    def _train_name(self) -> str:
        return str(self.train_split)

    @property
    def _val_names(self) -> Sequence[str]:
        if self.val_split is not None:
            return [str(self.val_split)]
        return ("test", *VALIDATION_NAMES) if self.source in CIFAR_SETS else VALIDATION_NAMES

    @cached_property
    def _reader(self) -> SplitReader:
        if self.source == "digits":
            return DigitsReader()
        if self.root is None:
            raise UserError(
                f"data.root is not set; give the data's folder, or set DATA_ROOT to its parent. {GETTING_THE_DATA}"
            )
        if self.source in CIFAR_SETS:
            folder = Path(self.root).expanduser()
            if reader := once((self.source, folder), lambda: open_cifar(folder, self.source)):
                return reader
        layout = self.root, self._train_name, tuple(self._val_names)
        return once(layout, lambda: open_layout(*layout))

    def _read(self, names: Sequence[str]) -> LabelledImages:
        def other_split() -> LabelledImages | None:
            try:
                return self._unidentified(self._val_names if self._train_name in names else [self._train_name])
            except UserError:  # It may be absent. Whatever needs it says so.
                return None

        def read() -> LabelledImages:
            images = identified(self._unidentified(names), other_split)
            if self.source in CIFAR_SETS:
                require_cifar_classes(len(images.classes), self.source, str(self.root))
            return replace(images, exif_rotation=self._rotation(images, names))

        return once((self.source, self.root, self._train_name, self.val_split, self.exif_rotation, *names), read)

    def _rotation(self, images: LabelledImages, names: Sequence[str]) -> bool | None:
        if self.exif_rotation or self.source != "files":
            return self.exif_rotation or None
        reader = self._reader
        is_benchmark = reader.is_imagenet(names) if isinstance(reader, PreparedReader) else is_imagenet(images.source)
        return None if is_benchmark else self.exif_rotation is None

    def _unidentified(self, names: Sequence[str]) -> LabelledImages:
        return once((self._reader, *names), lambda: self._reader.read(names))

    def _chosen_train(self) -> LabelledImages:
        train = self._read([self._train_name])
        if self.classes is None:
            return train
        aliases = dict(zip(train.class_ids + train.own_names, 2 * train.classes, strict=True))
        return train.with_classes(choose_classes(self.classes, train.classes, aliases))

    def _hold_out(self, train: LabelledImages) -> tuple[LabelledImages, LabelledImages]:
        held_out, rest = split_off(train, self.holdout, "holdout")
        if len(emptied := np.setdiff1d(train.labels, rest.labels)):
            raise UserError(
                f"data.holdout={self.holdout} leaves no training image of "
                f"{some_of([train.classes[label] for label in emptied])}; lower it, or add images."
            )
        return held_out, rest

    def _with_classes_of(self, train: LabelledImages, validation: LabelledImages) -> LabelledImages:
        """A class may lack validation images. One that only they have is a mistake, unless `data.classes` drops it."""
        kept, unknown = validation.with_classes(train.classes), set(validation.classes) - set(train.classes)
        if unknown and (self.classes is None or not len(kept)):
            raise UserError(
                f"The training and validation classes of {self.root} differ: only validation has "
                f"{some_of(sorted(unknown))}. Give both the same classes, or list shared ones in data.classes."
            )
        return kept

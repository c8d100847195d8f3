"""An image set's splits, as the `data.*` options choose them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from robust_attention.caching import once
from robust_attention.data.hub import VALIDATION_NAMES, split_name
from robust_attention.data.images.cifar import CIFAR_SETS, open_cifar, require_cifar_classes
from robust_attention.data.images.classes import identified, is_imagenet
from robust_attention.data.images.dataset import ImageSource, LabelledImages, Naming
from robust_attention.data.images.layouts import SplitReader, open_layout
from robust_attention.data.images.prepared import PreparedReader
from robust_attention.data.sampling import choose_classes, split_off
from robust_attention.errors import GETTING_THE_DATA, UserError, some_of
from robust_attention.options import require_choice, require_flag, require_integer, require_number

# scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), served as 32 px RGB.


_SIZE = 32
_HELD_OUT = 0.2


@dataclass(frozen=True, eq=False)
class _Digits(ImageSource):
    files: list[bytes]

    def read(self, position: int) -> bytes:
        return self.files[position]

    def name(self, position: int) -> str:
        return f"Digit {position}"

    def stamp(self, positions: np.ndarray) -> str:
        return "digits"


class DigitsReader:
    def read(self, names: Sequence[str]) -> LabelledImages:
        held_out, train = _splits()
        if names[0] not in ("train", *VALIDATION_NAMES):
            raise UserError(f"The digits have no split '{names[0]}'; choose train or val.")
        return train if names[0] == "train" else held_out


@cache
def _splits() -> tuple[LabelledImages, LabelledImages]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    source = _Digits([_enlarge(pixels) for pixels in digits.images])
    return split_off(LabelledImages.of(source, digits.target.astype(str), Naming()), _HELD_OUT, "digits")


def _enlarge(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(np.round(pixels * 255 / 16).astype(np.uint8))
    file = io.BytesIO()
    # Uncompressed, so that the bytes, and with them a run's hash, do not depend on a library's version.
    image.resize((_SIZE, _SIZE), Image.Resampling.BILINEAR).save(file, "PPM")
    return file.getvalue()


@dataclass(frozen=True, kw_only=True)
class ImageData:
    source: str = "files"
    root: str | None = None
    train_split: str = "train"
    val_split: str | None = None
    classes: int | str | Sequence[str | int] | None = None
    fraction: float = 1.0
    holdout: float = 0.0
    exif_rotation: bool | None = None

    def __post_init__(self) -> None:
        require_choice("data.source", self.source, ("files", "digits", *CIFAR_SETS))
        require_number("data.fraction", self.fraction, "(0, 1]")
        require_number("data.holdout", self.holdout, "[0, 1)")
        if self.exif_rotation is not None:
            require_flag("data.exif_rotation", self.exif_rotation)
        if not isinstance(self.classes, Sequence | None):
            require_integer("data.classes", self.classes, minimum=2)
        if self.source == "digits" and self.root is not None:
            raise UserError("The digits need no data.root; for your own images, train with task=imagenet.")
        if self.holdout and self.val_split is not None:
            raise UserError("data.holdout takes the place of data.val_split; set only one of them.")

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
            return split_off(self._read([self.train_split]), self.holdout, "holdout")[0]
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
    def _val_names(self) -> Sequence[str]:
        if self.val_split is not None:
            return [self.val_split]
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
        layout = self.root, self.train_split, tuple(self._val_names)
        return once(layout, lambda: open_layout(*layout))

    def _read(self, names: Sequence[str]) -> LabelledImages:
        def other_split() -> LabelledImages | None:
            try:
                return self._unidentified(self._val_names if self.train_split in names else [self.train_split])
            except UserError:  # It may be absent. Whatever needs it says so.
                return None

        def read() -> LabelledImages:
            images = identified(self._unidentified(names), other_split)
            if self.source in CIFAR_SETS:
                require_cifar_classes(len(images.classes), self.source, str(self.root))
            return replace(images, exif_rotation=self._rotation(images, names))

        return once((self.source, self.root, self.train_split, self.val_split, self.exif_rotation, *names), read)

    def _rotation(self, images: LabelledImages, names: Sequence[str]) -> bool | None:
        if self.exif_rotation or self.source != "files":
            return self.exif_rotation or None
        reader = self._reader
        is_benchmark = reader.is_imagenet(names) if isinstance(reader, PreparedReader) else is_imagenet(images.source)
        return None if is_benchmark else self.exif_rotation is None

    def _unidentified(self, names: Sequence[str]) -> LabelledImages:
        return once((self._reader, *names), lambda: self._reader.read(names))

    def _chosen_train(self) -> LabelledImages:
        train = self._read([self.train_split])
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

"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), served as 32 px RGB."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from robust_attention.data.hub import VALIDATION_NAMES
from robust_attention.data.images import ImageSource, LabelledImages, Naming
from robust_attention.data.subsets import split_off
from robust_attention.errors import UserError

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

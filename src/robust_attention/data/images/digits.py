"""scikit-learn's 1,797 handwritten digits (Alpaydin and Kaynak, UCI), enlarged to 32 px."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image

from robust_attention.data.hub import VALIDATION_NAMES
from robust_attention.data.images.dataset import LabelledImages, Naming
from robust_attention.data.images.sources import ImageArray
from robust_attention.data.images.subsets import split_off
from robust_attention.errors import UserError

_SIDE = 32
_PGM_HEADER = b"P5\n%d %d\n255\n" % (_SIDE, _SIDE)
_HELD_OUT = 0.2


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
    source = ImageArray(np.stack([_enlarged(pixels) for pixels in digits.images]), _PGM_HEADER, "the digits")
    return split_off(LabelledImages.of(source, digits.target.astype(str), Naming()), _HELD_OUT, "digits")


def _enlarged(pixels: np.ndarray) -> np.ndarray:
    image = Image.fromarray(np.round(pixels * 255 / 16).astype(np.uint8))
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR))
